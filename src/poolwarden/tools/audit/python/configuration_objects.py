"""Models of the objects that hold a file's settings: `ConfigParser` and `Dynaconf`."""

import re
from functools import reduce
from pathlib import Path

from poolwarden.tools.audit.python.data_files import read_data_file
from poolwarden.tools.audit.python.libraries import Libraries, cast_value
from poolwarden.tools.audit.python.values import (
    MISSING,
    Call,
    Dictionary,
    External,
    Unresolved,
    Value,
    create_unresolved,
    format_value,
    get_reason,
    get_truth,
    iter_options,
    map_options,
    merge_values,
)
from poolwarden.tools.audit.settings import Location

_PARSER = re.compile(r"configparser\.(?:Raw)?ConfigParser\(\)")
_DYNACONF = "dynaconf.Dynaconf()"
_GETTER_TYPES = {"get": "", "getint": "int", "getfloat": "float", "getboolean": "bool"}


def is_configuration_object(name: str) -> bool:
    return name.startswith(("configparser.", "dynaconf.Dynaconf"))


class ConfigurationObjects:
    """An `External` whose name continues with keys stands for a section of such an object."""

    def __init__(self, libraries: Libraries) -> None:
        self._libraries = libraries
        self._contents: dict[Call, list[Value]] = {}
        """By constructor call, in ascending precedence."""

    def call_method(self, callee: External, call: Call) -> Value | None:
        """None if the call has no model."""
        owner_name, _, method = callee.name.rpartition(".")
        if callee.call is None or not call.arguments:
            return None
        if method == "read" and _PARSER.fullmatch(owner_name):
            self._contents.setdefault(callee.call, []).extend(self._read_files(call.arguments[0]))
        if method not in _GETTER_TYPES:
            return None
        key_count = 2 if _PARSER.fullmatch(owner_name) else 1
        keys = ".".join(map(format_value, call.arguments[:key_count]))
        default = call.get_argument(key_count, "fallback", "default") or Value(None, call.location)
        value = self.get_setting(External(owner_name, callee.call), keys, call.location, default)
        return value and cast_value(value, _GETTER_TYPES[method])

    def get_setting(
        self, owner: External, key: str, location: Location, default: Value | None = None
    ) -> Value | None:
        """None if `key` is a section or a method, or `owner` is not a modelled object."""
        constructor, (name, _, section) = owner.call, owner.name.partition("()")
        keys = f"{section}.{key}".lower().split(".")[1:]
        if constructor is None or constructor.name != name or key in (*_GETTER_TYPES, "read"):
            return None
        is_dynaconf = f"{name}()" == _DYNACONF
        if is_dynaconf and constructor not in self._contents:
            self._contents[constructor] = self._read_dynaconf_files(constructor)
        if constructor not in self._contents or (not is_dynaconf and constructor.keywords):
            return None
        missing = value = Value(MISSING, location)
        for content in self._contents[constructor]:
            value = _fill_missing(reduce(_get_entry, keys, content), value)
        if any(isinstance(option.data, Dictionary) for option in iter_options(value)):
            return None
        value = _fill_missing(value, default or missing)
        if is_dynaconf:
            prefix = constructor.keywords.get("envvar_prefix", Value("DYNACONF", location)).data
            variable = (f"{prefix}_" if prefix else "") + "__".join(keys).upper()
            value = self._libraries.get_variable(variable, value, location)
        return None if any(o.data is MISSING for o in iter_options(value)) else value

    def _read_files(self, names: Value) -> list[Value]:
        """Both libraries skip a missing file, but the deployment may supply it."""
        items = names.data if isinstance(names.data, list) else [names]
        return [read_data_file(name, self._libraries.tree) for name in items]

    def _read_dynaconf_files(self, call: Call) -> list[Value]:
        location = call.location
        names = call.get_argument(None, "settings_files", "settings_file")
        contents = self._read_files(names) if names else []
        if get_truth(call.keywords.get("load_dotenv", Value(False, location))):
            self._libraries.load_dotenv(Path(location.path))
        if get_truth(call.keywords.get("environments", Value(False, location))) is False:
            return contents
        switch = call.keywords.get("env_switcher", Value("ENV_FOR_DYNACONF", location))
        default = call.keywords.get("env", Value("development", location))
        current = self._libraries.get_variable(format_value(switch), default, location)
        sections = ("default", format_value(current).lower(), "global")
        layers = [_get_entry(content, section) for content in contents for section in sections]
        if reason := get_reason(current):
            layers.append(create_unresolved(reason, location))
        return layers


def _get_entry(table: Value, key: str) -> Value:
    """Keys are case-insensitive. An unresolved table may also lack the key."""

    def get_item(option: Value) -> Value:
        items = option.data.items() if isinstance(option.data, Dictionary) else ()
        return next((v for k, v in items if k.lower() == key), Value(MISSING, option.location))

    value = map_options(get_item, table)
    is_unresolved = isinstance(table.data, Unresolved)
    return merge_values([value, Value(MISSING, value.location)]) if is_unresolved else value


def _fill_missing(value: Value, fallback: Value) -> Value:
    return merge_values(fallback if o.data is MISSING else o for o in iter_options(value))
