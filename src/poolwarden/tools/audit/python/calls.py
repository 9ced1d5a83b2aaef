"""Dispatches each call to a function, a built-in method or a library model."""

import ast
import re
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from poolwarden.tools.audit.python.configuration_objects import is_configuration_object
from poolwarden.tools.audit.python.functions import SIZE_NAME, UNPACKED, FunctionEvaluator
from poolwarden.tools.audit.python.libraries import OPEN_FILE, Libraries, copy_value, is_modelled
from poolwarden.tools.audit.python.modules import ModuleIndex
from poolwarden.tools.audit.python.operators import STRING_METHODS, apply_function, fill_template
from poolwarden.tools.audit.python.pydantic_settings import dump_fields
from poolwarden.tools.audit.python.values import (
    MISSING,
    Call,
    Class,
    Dictionary,
    External,
    Function,
    Import,
    Instance,
    Scope,
    Value,
    create_dictionary,
    create_namespace,
    create_unresolved,
    format_value,
    get_last_name,
    get_reason,
    iter_options,
    list_strings,
    map_options,
    merge_values,
)

_MAX_LIST_LENGTH = 1000
_WRAPPED_DRIVER = re.compile(r"(?!poolwarden)\w+\.((?:asyncpg|aiopg|aiomysql)\.create_pool)")
"""A driver that another package re-exports, as buildpg does."""
_METHODS = STRING_METHODS | {"get", "pop", "setdefault", "update", "copy", "items", "values"}
_MODEL_CONSTRUCTORS = ("model_validate", "parse_obj")
_MODEL_DUMPERS = ("model_dump", "dict")
FLASK_FILE_LOADERS = ("from_pyfile", "from_envvar")
_SPLIT_SETTINGS = "split_settings.tools."
_PARTIAL = "functools.partial()"
_PROVIDER = re.compile(r"dependency_injector\.providers\.(?:(?:ThreadSafe)?Singleton|Resource)")
"""Each calls its first argument once, with the other arguments."""
_OBJECT_FUNCTIONS = frozenset(
    {"dict", "setattr", "getattr", "hasattr", "dataclasses.asdict", "types.SimpleNamespace"}
)
_ABSENT_ATTRIBUTE = re.compile(r"the attribute \w+ was not found|.* does not define \w+")
_METHODS |= {"join", "keys", "format", "get_secret_value", "unicode_string", "render_as_string"}


class CallEvaluator(FunctionEvaluator):
    def __init__(
        self, index: ModuleIndex, libraries: Libraries, is_recorded: Callable[[str], object]
    ) -> None:
        """`is_recorded` selects the library calls to keep in `calls`, by dotted name."""
        super().__init__(index, libraries)
        self.calls: dict[ast.Call, list[Call]] = defaultdict(list)
        self.configurations: list[Value] = []
        """The objects that Flask's configuration is loaded from, in order."""
        self.default_configurations: list[tuple[str, Value]] = []
        """Those of the factories that were run without a caller, each with the factory's name."""
        self.configuration_loads: list[Call] = []
        """The calls to `FLASK_FILE_LOADERS`."""
        self._is_import_time = True
        self._has_default_arguments = False
        """The outermost function has parameters, and was run without its caller."""
        self._is_recorded = is_recorded

    @abstractmethod
    def _set_attribute(self, owner: Value, name: str, value: Value) -> None: ...

    @abstractmethod
    def _include_files(self, names: list[Value], scope: Scope) -> None: ...

    def _evaluate_call(self, node: ast.Call, scope: Scope) -> Value:
        location, name = scope.get_location(node), get_last_name(node)
        receiver = None
        if isinstance(node.func, ast.Attribute):
            receiver = self.evaluate_expression(node.func.value, scope)
            callee = self.get_attribute(receiver, name, location)
            if isinstance(receiver.data, External) and receiver.data.name == "super()":
                callee = self._find_inherited_method(name) or callee
        else:
            callee = self.evaluate_expression(node.func, scope)
        is_list_update = (
            name in ("append", "extend") and receiver and isinstance(receiver.data, list)
        )
        # Evaluating every argument would load most of the application's modules.
        needs_arguments = (
            name in _METHODS
            or is_list_update
            or name
            in ("from_mapping", "from_object", "configure", "add_middleware", *_MODEL_CONSTRUCTORS)
            or name in (*_MODEL_DUMPERS, *FLASK_FILE_LOADERS)
            or any(
                isinstance(option.data, Function | Class | Instance)
                or (isinstance(option.data, External) and self._needs_arguments(option.data.name))
                for option in iter_options(callee)
            )
        )
        call = Call(name, [], create_dictionary({}, self._branches), location, self._branches)
        for argument in node.args:
            if needs_arguments and isinstance(argument, ast.Starred):
                items = self._list_elements(self.evaluate_expression(argument.value, scope))
                call.arguments.extend([Value(UNPACKED, location)] if items is None else items)
            elif needs_arguments or isinstance(argument, ast.Call | ast.Lambda | ast.Await):
                call.arguments.append(self.evaluate_expression(argument, scope))
        for keyword in node.keywords:
            if needs_arguments or isinstance(keyword.value, ast.Call | ast.Constant):
                value = self.evaluate_expression(keyword.value, scope)
                if keyword.arg:
                    self.set_item(call.keywords, keyword.arg, value)
                else:
                    self.update_dictionary(call.keywords, value)

        if receiver and name in ("open", "read_text") and list_strings(receiver):  # pathlib
            return Value(External(OPEN_FILE, replace(call, arguments=[receiver])), location)
        if receiver and is_list_update and call.arguments:
            self._extend_list(receiver.data, call)
            return Value(None, location)
        if getattr(callee.data, "name", "") == f"{_SPLIT_SETTINGS}include":
            self._include_files(call.arguments, scope)
        if name in FLASK_FILE_LOADERS:
            self.configuration_loads.append(call)
        if name == "add_middleware" and (url := call.keywords.get("db_url")):
            self._create_middleware_engine(url, call, node)
        if name == "from_object" and call.arguments:
            self._record_configuration(call.arguments[0])

        def call_method(owner: Value) -> Value:
            if name in _MODEL_CONSTRUCTORS and isinstance(owner.data, Class) and call.arguments:
                self.update_dictionary(call.keywords, call.arguments[0])
                return self._create_instance(owner.data, replace(call, arguments=[]), location)
            if (
                name in _MODEL_DUMPERS
                and isinstance(owner.data, Instance)
                and not owner.data.cls.find_member(name)
            ):
                return dump_fields(owner, call, self)
            if name in _METHODS and isinstance(owner.data, str | Dictionary):
                return self._call_builtin_method(owner, call)
            method = callee if owner is receiver else self.get_attribute(owner, name, location)
            return map_options(lambda option: self._call_value(option, call, node), method)

        if receiver:
            return map_options(call_method, receiver)
        return map_options(lambda option: self._call_value(option, call, node), callee)

    def _create_middleware_engine(self, url: Value, call: Call, node: ast.Call) -> None:
        """FastAPI-SQLAlchemy and its async counterpart create an engine from their options."""
        if "sqlalchemy" in getattr(getattr(call.get_argument(0), "data", None), "name", ""):
            options = create_dictionary({}, self._branches)
            self.update_dictionary(
                options, call.keywords.get("engine_args", Value(None, url.location))
            )
            callee = Value(External("sqlalchemy.create_engine"), call.location)
            self._call_value(callee, replace(call, arguments=[url], keywords=options), node)

    def _extend_list(self, items: list[Value], call: Call) -> None:
        argument = call.arguments[0]
        added = [argument] if call.name == "append" else self._list_elements(argument)
        unknown = create_unresolved("a list's items are not all known", call.location)
        if self._branches and added:
            added = [merge_values([item, unknown]) for item in added]
        if len(items) < _MAX_LIST_LENGTH:
            items += [unknown] if added is None else added

    def _record_configuration(self, configuration: Value) -> None:
        """The argument of Flask's `from_object`: an object, or its import path."""
        location = configuration.location

        def import_object(option: Value) -> Value:
            if not isinstance(option.data, str):
                return option
            module, _, name = option.data.replace(":", ".").rpartition(".")
            reference = Import(module or name, Path(location.path), name if module else "")
            return self._resolve_import(Value(reference, location))

        configuration = map_options(import_object, configuration)
        if self._has_default_arguments and self._call_stack:
            factory = getattr(self._call_stack[0], "name", "")
            self.default_configurations.append((factory, configuration))
        else:
            self.configurations.append(configuration)

    def _needs_arguments(self, name: str) -> bool:
        name = wrapped[1] if (wrapped := _WRAPPED_DRIVER.fullmatch(name)) else name
        if name in _OBJECT_FUNCTIONS or name.startswith(("functools.partial", _SPLIT_SETTINGS)):
            return True
        if _PROVIDER.fullmatch(name):
            return True
        return bool(is_modelled(name) or is_configuration_object(name) or self._is_recorded(name))

    def _call_value(self, callee: Value, call: Call, node: ast.Call) -> Value:
        if isinstance(callee.data, Instance) and callee.data.cls.find_member("__call__"):
            callee = self.get_attribute(callee, "__call__", call.location)
        data = callee.data
        if isinstance(data, Function):
            outer = self._repetition
            if _may_cache_result(data):
                self._repetition = ()
            elif not self._call_stack:  # each call at the top of a module creates its own objects
                self._repetition = (*outer, node)
            result = self.call_function(data, call.arguments, call.keywords)
            self._repetition = outer
            return result
        if isinstance(data, Class):
            # A subclass of a pool class is that pool class, but its methods may set the size.
            for base in (base for cls in data.iter_hierarchy() for base in cls.bases):
                if isinstance(base.data, External) and self._is_recorded(base.data.name):
                    if any(_sets_pool_size(cls.node) for cls in data.iter_hierarchy()):
                        call = replace(call, keywords=create_dictionary(call.keywords))
                        reason = f"the class {data.node.name} may set it"
                        call.keywords.unresolved_keys = create_unresolved(reason, call.location)
                    return self._call_value(base, call, node)
            if data.has_library_base("TypedDict"):
                return self._call_value(Value(External("dict"), call.location), call, node)
            if data.has_library_base("Enum") and call.arguments:
                return call.arguments[0]
            callers = [getattr(caller, "name", "") for caller in self._call_stack[-1:]]
            is_distinct = callers in ([], ["__init__"]) and not _may_be_singleton(data)
            return self._create_instance(data, call, call.location, node if is_distinct else None)
        if not isinstance(data, External):
            return create_unresolved(f"it comes from {call.name}()", call.location)
        if data.name == _PARTIAL and data.call and data.call.arguments:
            function, *arguments = data.call.arguments
            keywords = create_dictionary(data.call.keywords, self._branches)
            self.update_dictionary(keywords, Value(call.keywords, call.location))
            bound = replace(call, arguments=[*arguments, *call.arguments], keywords=keywords)
            return map_options(lambda option: self._call_value(option, bound, node), function)
        if _PROVIDER.fullmatch(data.name) and call.arguments:
            provided = replace(call, arguments=call.arguments[1:])
            return map_options(lambda o: self._call_value(o, provided, node), call.arguments[0])
        if wrapped := _WRAPPED_DRIVER.fullmatch(data.name):
            data = replace(data, name=wrapped[1])
        call = replace(
            call,
            name=data.name,
            is_in_loop=self._is_in_loop,
            repetition=self._repetition,
            is_import_time=self._is_import_time,
            receiver=self._receiver and self._receiver.data,
        )
        if self._is_recorded(data.name):
            self.calls[node].append(call)
            self._recorded_count += 1
        if data.name in _OBJECT_FUNCTIONS and (value := self._call_object_function(call)):
            return value
        if is_configuration_object(data.name) and (value := self._objects.call_method(data, call)):
            return value
        return self.libraries.evaluate_call(data, call) or Value(
            External(f"{data.name}()", call), call.location
        )

    def _call_object_function(self, call: Call) -> Value | None:
        """One of `_OBJECT_FUNCTIONS`. None if its result is not modelled."""
        location = call.location
        match call.name, call.arguments:
            case "dict", sources:
                dictionary = create_dictionary({}, self._branches)
                for source in (*sources, Value(call.keywords, location)):
                    self.update_dictionary(dictionary, source)
                return Value(dictionary, location)
            case "types.SimpleNamespace", []:
                return create_namespace(call.keywords, location)
            case "dataclasses.asdict", [owner] if isinstance(owner.data, Instance):
                return dump_fields(owner, call, self)
            case "setattr", [owner, name, item]:
                self._set_attribute(owner, format_value(name), item)
            case "getattr" | "hasattr", [owner, name, *_]:
                return map_options(lambda o: self._look_up_attribute(owner, o, call), name)
        return None

    def _look_up_attribute(self, owner: Value, name: Value, call: Call) -> Value:
        """`getattr` or `hasattr`. An attribute is absent only if no code can assign it."""
        text, default = format_value(name), call.get_argument(2)
        value = self.get_attribute(owner, text, call.location)
        reason = get_reason(value)
        is_absent = _ABSENT_ATTRIBUTE.fullmatch(reason) and not self.index.search_text(
            f"{text} =", f"{text}=", f"{text}:", "setattr(", "__getattr__", "globals()"
        )
        if call.name == "hasattr":
            if reason and not is_absent:
                return create_unresolved(reason, call.location)
            return Value(not is_absent, call.location)
        return default if is_absent and default else value

    def _call_builtin_method(self, owner: Value, call: Call) -> Value:
        data, location = owner.data, call.location
        if isinstance(data, str):
            if call.name in STRING_METHODS:
                return apply_function(getattr(str, call.name), [owner, *call.arguments], location)
            if call.name == "join" and call.arguments:
                items = self._list_elements(call.arguments[0])
                if items is None:
                    return create_unresolved("its joined items were not found", location)
                return (
                    fill_template(["", *[data] * (len(items) - 1), ""], items, location)
                    if items
                    else Value("", location)
                )
            if call.name != "format":
                return owner
            parts = re.split(r"\{(\w*)\}", data)
            values = [
                call.get_argument(int(key) if key.isdecimal() else None if key else index, key)
                or create_unresolved("its format argument was not found", location)
                for index, key in enumerate(parts[1::2])
            ]
            return fill_template(parts[::2], values, location)
        key = format_value(call.get_argument(0))
        default = call.get_argument(1) or Value(None, location)
        match call.name:
            case "get" if call.arguments:
                return map_options(
                    lambda option: data.get_item(format_value(option), default), call.arguments[0]
                )
            case "pop" | "setdefault":
                item: Value = data.get_item(key, default)
                self.set_item(data, key, Value(MISSING, location) if call.name == "pop" else item)
                return item
            case "keys":
                return owner
            case "update":
                for source in (*call.arguments, Value(call.keywords, location)):
                    self.update_dictionary(data, source)
            case "copy":
                return copy_value(owner, call)
            case "values":
                return Value(list(data.values()), location)
            case "items":
                pairs = [Value([Value(k, location), v], location) for k, v in data.items()]
                return Value(pairs, location)
        return Value(None, location)


def _sets_pool_size(definition: ast.ClassDef) -> bool:
    return any(
        SIZE_NAME.fullmatch(node.arg or "")
        if isinstance(node, ast.keyword)
        else isinstance(node, ast.Constant) and SIZE_NAME.fullmatch(str(node.value)[:50])
        for node in ast.walk(definition)
    )


def _may_be_singleton(cls: Class) -> bool:
    return bool(cls.find_member("__new__")) or any(
        c.node.keywords or set(map(get_last_name, c.node.decorator_list)) - {"dataclass"}
        for c in cls.iter_hierarchy()
    )


def _may_cache_result(function: Function) -> bool:
    """Whether anything but straight-line code stands between a call and its result."""
    node = function.node
    return bool(node.decorator_list) or any(
        isinstance(s, ast.Global | ast.If | ast.Try) for s in node.body
    )
