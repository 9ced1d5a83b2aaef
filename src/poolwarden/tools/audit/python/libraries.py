"""Models of the library calls that settings use: environment readers, URLs and the CPU count."""

import ast
import json
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.environment import Environment
from poolwarden.tools.audit.parsers.dotenv import find_example, read_dotenv
from poolwarden.tools.audit.python.data_files import read_data_file
from poolwarden.tools.audit.python.operators import (
    FUNCTIONS,
    apply_function,
    fill_template,
    join_strings,
)
from poolwarden.tools.audit.python.sequences import SEQUENCE_FUNCTIONS, apply_sequence_function
from poolwarden.tools.audit.python.urls import URL_FUNCTIONS, apply_url_function
from poolwarden.tools.audit.python.values import (
    CPU_COUNT_REASON,
    Branches,
    Call,
    Dictionary,
    External,
    Unresolved,
    Value,
    create_dictionary,
    create_error,
    create_unresolved,
    format_value,
    get_reason,
    is_constant,
    is_error,
    iter_options,
    list_strings,
    map_options,
    merge_values,
)
from poolwarden.tools.audit.settings import Location
from poolwarden.tools.audit.source_tree import SourceTree
from poolwarden.tools.audit.targets import UNRESOLVED, get_server_kind, parse_target

URL_KEY = "database URL"
"""Holds the URL in a Django database dictionary that a library builds from one."""

_READER = re.compile(
    r"(?:os\.getenv|os\.environ\.get|decouple\.config|(?:environ|environs)\.\w*Env\(\)"
    r"|(?:starlette\.config|decouple)\.\w*Config\(\))(?:\.(\w+))?"
)
_URL_METHODS = ("db", "db_url", "dj_db_url")
_URL_BUILDER = re.compile(r".*(?:URL\.create|URL\.build|\.URL|Dsn\.build|Url\.build)")
_IDENTITY = re.compile(
    r".*\.(?:make_url|(?:un)?quote(?:_plus)?|SecretStr|Secret|\w*Dsn|DatabaseURL|AnyUrl)"
)
_DECODERS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(("json", "json.loads", "orjson.loads", "ujson.loads"), json.loads),
    "ast.literal_eval": ast.literal_eval,
}
"""By function name. `json` is the method of django-environ and environs."""
OPEN_FILE = "open()"
"""The name of an open file or its text. Its call's first argument is the file's path."""
_FILE_DECODER = re.compile(r"(?:yaml|json|toml|tomli|tomllib)\.(?:safe_|full_)?loads?")
_PATH_FUNCTIONS = ("os.path.join", "pathlib.Path")
_MODELLED_PREFIXES = (
    "os.",
    "environ",
    "decouple",
    "starlette.config",
    "dj_database_url",
    "pydantic",
    "dataclasses.field",
    "dotenv",
    "configurations.values",
)


def is_modelled(name: str) -> bool:
    """Whether the arguments of a call to `name` can affect a setting."""
    return (
        name in FUNCTIONS
        or name in SEQUENCE_FUNCTIONS
        or name in _DECODERS
        or name in URL_FUNCTIONS
        or name.endswith(".strtobool")
        or name.startswith(_MODELLED_PREFIXES)
        or name in ("range", "isinstance", "typing.cast")
        or name in ("copy.copy", "copy.deepcopy", "open", *_PATH_FUNCTIONS)
        or bool(_FILE_DECODER.fullmatch(name))
        or bool(_URL_BUILDER.fullmatch(name) or _IDENTITY.fullmatch(name))
    )


class Libraries:
    def __init__(self, environment: Environment, tree: SourceTree, cpu_count: int | None) -> None:
        self.environment = environment
        self.tree = tree
        self._cpu_count = cpu_count
        self._dotenv_requests: set[tuple[Path, str]] = set()
        self._examples: dict[str, Entry] = {}
        """From the examples of missing files. They fill only variables that have no default."""

    def get_variable(
        self, name: str, default: Value | None, location: Location, *, ignore_case: bool = False
    ) -> Value:
        """With no `default`, an unset variable is unresolved."""
        if UNRESOLVED in name:
            return create_unresolved("the environment variable's name is computed", location)
        entry = self.environment.get_variable(name)
        if entry is None and ignore_case:
            variables = self.environment.list_variables()
            entry = next((e for e in variables if e.name.upper() == name.upper()), None)
        if entry is None and (default is None or default.data is None):
            entry = self._examples.get(name)
        if entry:
            value, uncertainty = Value(entry.text, entry.location), entry.uncertainty
        elif default is None:
            if uncertainty := self.environment.get_uncertainty(name):
                return create_unresolved(uncertainty, location)
            return create_error(f"no file sets {name}", location)
        else:
            value, uncertainty = default, self.environment.get_uncertainty(name)
        if uncertainty:
            return merge_values([value, create_unresolved(uncertainty, value.location)])
        return value

    def load_dotenv(self, module: Path, name: str = ".env") -> None:
        """Add the variables of the nearest such file in a parent directory of `module`."""
        if (module, name) in self._dotenv_requests:
            return
        self._dotenv_requests.add((module, name))
        path = self.tree.find_file(name, module)
        if not (path and module.is_relative_to(path.parent)):
            paths = (directory / Path(name).name for directory in module.parents if Path(name).name)
            path = next((p for p in paths if self.tree.contains(p) and find_example(p)), None)
        if path is None:
            return
        file = read_dotenv(path, self.tree)
        if not file.missing_source:
            self.environment = self.environment.add_defaults(file.variables.values())
        elif not self.environment.missing_source:
            self._examples |= file.variables

    def evaluate_call(self, callee: External, call: Call) -> Value | None:
        """None if the call has no model."""
        name, location, first = call.name, call.location, call.get_argument(0)
        if name.endswith(("load_dotenv", ".read_env", "decouple.config", "config.Config")):
            self.load_dotenv(Path(location.path))
        if name == "min" and first:
            operands = first.data if isinstance(first.data, list) else call.arguments
            bounds = [
                value
                for value in operands
                if not (isinstance(value.data, Unresolved) or CPU_COUNT_REASON in get_reason(value))
            ]
            if len(operands) == 2 and len(bounds) == 1:
                reason = get_reason(merge_values(operands))
                reason = reason.replace(CPU_COUNT_REASON, "few CPUs may lower it; give --cpus")
                return merge_values([create_unresolved(reason, location), *bounds])
        if name.startswith("configurations.values."):
            return self._read_configurations_value(call)
        if name in SEQUENCE_FUNCTIONS:
            return apply_sequence_function(call)
        if name in URL_FUNCTIONS and first:
            return apply_url_function(call, first)
        if name in FUNCTIONS and first:
            return apply_function(FUNCTIONS[name], call.arguments, location)
        if _FILE_DECODER.fullmatch(name) and first:
            file = first.data
            if isinstance(file, External) and file.name == OPEN_FILE and file.call:
                return read_data_file(file.call.arguments[0], self.tree)
        if name == f"{OPEN_FILE}.read":
            return Value(External(OPEN_FILE, callee.call), location)
        if name == "open" and not first:
            return create_unresolved("its file was not found", location)
        if name in _PATH_FUNCTIONS and any(map(list_strings, call.arguments)):
            separators = ["", *["/"] * (len(call.arguments) - 1), ""]
            return fill_template(separators, call.arguments, location)
        if name in _DECODERS and first:
            return _decode_value(first, name, call.branches)
        if name.endswith(("cpu_count", "sched_getaffinity")):
            cpus = [Value(0, location)] * (self._cpu_count or 1)
            value = Value(len(cpus) if name.endswith("count") else cpus, location)
            if self._cpu_count:
                return value
            # One CPU gives a lower bound, which may already exceed a limit.
            return merge_values([value, create_unresolved(CPU_COUNT_REASON, location)])
        if name.endswith(".strtobool") and first:
            return cast_value(first, "bool")
        if name == "os.environ.copy":
            return Value(External("os.environ"), location)
        if name == "os.environ.items":
            return self._list_variables(location)
        if name == "os.environ.setdefault" and len(call.arguments) == 2:
            entry = Entry(format_value(first), format_value(call.arguments[1]), location, "", True)
            self.environment = self.environment.add_defaults([entry])
        if name.endswith(".db_url_config") and first:
            return _create_database(first, call)
        if (reader := _READER.fullmatch(name)) and reader[1] not in ("read_env", "prefixed"):
            return self._read_variable(callee, call, reader[1] or "")
        if name == "dj_database_url.config":
            variable = format_value(call.get_argument(0, "env") or Value("DATABASE_URL", location))
            url = self.get_variable(variable, call.get_argument(1, "default"), location)
            if is_error(url) and variable != "DATABASE_URL":  # an optional database is disabled
                return Value(create_dictionary({}, call.branches), location)
            return _create_database(url, call)
        if name == "dj_database_url.parse" and first:
            return _create_database(first, call)
        if _URL_BUILDER.fullmatch(name):
            return _build_url(call)
        if name == "isinstance" and len(call.arguments) == 2:
            return map_options(_check_type, *call.arguments)
        if name == "typing.cast":
            return call.get_argument(1)
        if name in ("copy.copy", "copy.deepcopy") and first:
            return copy_value(first, call)
        if name == "range" and first:
            return apply_function(_list_range, call.arguments, location)
        return first if _IDENTITY.fullmatch(name) else None

    def _list_variables(self, location: Location) -> Value:
        names = [entry.name for entry in self.environment.list_variables()]
        pairs = [[Value(n, location), self.get_variable(n, None, location)] for n in names]
        items = Value([Value(pair, location) for pair in pairs], location)
        if reason := self.environment.get_uncertainty("any variable"):
            return merge_values([items, create_unresolved(reason, location)])
        return items

    def _read_configurations_value(self, call: Call) -> Value:
        """A value of django-configurations."""
        location, is_database = call.location, call.name.endswith("DatabaseURLValue")
        value = call.get_argument(0, "default") or Value(None, location)
        prefix = call.keywords.get(
            "environ_prefix", Value("" if is_database else "DJANGO", location)
        )
        name = call.keywords.get("environ_name") or (
            Value("DATABASE_URL", location) if is_database else None
        )
        if name:
            variable = (f"{prefix.data}_" if prefix.data else "") + format_value(name)
            value = self.get_variable(variable, value, location)
        else:
            reason = "django-configurations may read it from the environment"
            value = merge_values([value, create_unresolved(reason, location)])
        if is_database and value.data is not None:
            return Value(create_dictionary({"default": _create_database(value, call)}), location)
        return cast_value(value, "bool" if "Boolean" in call.name else "")

    def _read_variable(self, callee: External, call: Call, method: str) -> Value:
        location = call.location
        key = call.get_argument(0, "key", "var", "name")
        if key is None and method in _URL_METHODS:
            key = Value("DATABASE_URL", location)
        if key is None or get_reason(key):
            return create_unresolved("the environment variable's name is computed", location)
        name = format_value(key)
        # In django-environ's env(...) and Starlette's config(...), the cast precedes the default.
        is_cast_first = not method and call.name.startswith(("environ.", "starlette."))
        default = call.get_argument(2 if is_cast_first else 1, "default")
        cast = call.get_argument(1 if is_cast_first else None, "cast")
        if declaration := callee.call and callee.call.keywords.get(name):
            parts = declaration.data if isinstance(declaration.data, list) else [declaration]
            cast, default = cast or parts[0], default or (parts[1] if len(parts) > 1 else None)
        if default is None and call.name.startswith("os."):
            default = Value(None, location)
        value = self.get_variable(name, default, location)
        if method in _URL_METHODS or (
            cast and getattr(cast.data, "name", "") == "dj_database_url.parse"
        ):
            return _create_database(value, call)
        if cast is None and default and call.name.startswith("environ.") and not method:
            method = type(default.data).__name__  # django-environ casts to the default's type
        return cast_value(
            value, cast.data.name if cast and isinstance(cast.data, External) else method
        )


def cast_value(value: Value, type_name: str) -> Value:
    if type_name in _DECODERS:
        return _decode_value(value, type_name, ())

    def cast_option(option: Value) -> Value:
        if isinstance(option.data, str) and type_name in ("list", "tuple", "decouple.Csv()"):
            items = filter(None, map(str.strip, option.data.split(",")))
            return replace(option, data=[replace(option, data=item) for item in items])
        if not isinstance(option.data, str) or type_name not in ("bool", "int", "float"):
            return option
        if type_name == "bool":
            return replace(option, data=option.data.lower() in ("1", "true", "yes", "on", "y", "t"))
        return apply_function(FUNCTIONS[type_name], [option], option.location)

    return map_options(cast_option, value)


def _decode_value(value: Value, decoder_name: str, branches: Branches) -> Value:
    """Each decoded item has the location of the text."""

    def convert_data(data: object, location: Location) -> Value:
        if isinstance(data, dict):
            items = {key: convert_data(item, location) for key, item in data.items()}
            return Value(create_dictionary(items, branches), location)
        if isinstance(data, list | tuple):
            return Value([convert_data(item, location) for item in data], location)
        if is_constant(data):
            return Value(data, location)
        return create_unresolved(f"the type {type(data).__name__} is not supported", location)

    def decode_option(option: Value) -> Value:
        if not isinstance(option.data, str):
            return option
        try:
            return convert_data(_DECODERS[decoder_name](option.data), option.location)
        except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
            return create_unresolved(f"{decoder_name}() cannot decode its text", option.location)

    return map_options(decode_option, value)


def copy_value(value: Value, call: Call) -> Value:
    """A deep copy for `copy.deepcopy`, and otherwise a shallow one."""

    def copy_option(option: Value) -> Value:
        if not isinstance(option.data, Dictionary):
            return option
        duplicate = create_dictionary(option.data, call.branches)
        if call.name == "copy.deepcopy":
            duplicate.update({key: copy_value(item, call) for key, item in duplicate.items()})
        return replace(option, data=duplicate)

    return map_options(copy_option, value)


def _check_type(value: Value, types: Value) -> Value:
    """`isinstance`, for built-in types."""
    options = types.data if isinstance(types.data, list) else [types]
    names = {getattr(option.data, "name", "") for option in options}
    is_builtin = is_constant(value.data) or isinstance(value.data, list | Dictionary)
    if is_builtin and not names.isdisjoint(cls.__name__ for cls in type(value.data).__mro__):
        return replace(value, data=True)
    if is_builtin and names <= {"str", "int", "float", "bool", "bytes", "dict", "list"}:
        return replace(value, data=False)
    return create_unresolved(get_reason(value) or "its type is not known", value.location)


def _list_range(*bounds: int) -> list[int]:
    if len(numbers := range(*bounds)) > 100:
        raise LookupError("the range is too long")
    return list(numbers)


def _create_database(url: Value, call: Call) -> Value:
    database = create_dictionary({URL_KEY: url}, call.branches)
    database["OPTIONS"] = Value(create_dictionary({}, call.branches), call.location)
    database["ENGINE"] = map_options(_get_engine, url)
    for name in ("engine", "conn_max_age"):
        if name in call.keywords:
            database[name.upper()] = call.keywords[name]
    return Value(database, call.location)


def _build_url(call: Call) -> Value:
    location = call.location
    parts = [call.get_argument(0, "drivername", "scheme") or Value("", location)]
    if len({get_server_kind(scheme) for scheme in list_strings(parts[0])} - {None}) > 1:
        return create_unresolved("the URL's scheme has several possible values", location)
    for separator, names in (("://", ["host"]), (":", ["port"]), ("/", ["database", "path"])):
        part = call.get_argument(None, *names)
        if part and separator == "/" and call.name.endswith("URL.build"):  # yarl's path has a slash
            separator = ""
        is_given = part and (list_strings(part) or any(o.data for o in iter_options(part)))
        parts += [Value(separator, location), part if part and is_given else Value("", location)]
    return join_strings(parts, location)


def _get_engine(url: Value) -> Value:
    kind = parse_target(format_value(url)).kind
    if kind in (None, "other"):
        return create_unresolved("the URL's scheme is not recognized", url.location)
    return replace(url, data=f"django.db.backends.{'sqlite3' if kind == 'embedded' else kind}")
