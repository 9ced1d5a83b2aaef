"""Reads names, attributes and items of abstract values, and writes dictionary items."""

import ast
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path

from poolwarden.tools.audit.python.configuration_objects import (
    ConfigurationObjects,
    is_configuration_object,
)
from poolwarden.tools.audit.python.libraries import Libraries
from poolwarden.tools.audit.python.modules import ModuleIndex
from poolwarden.tools.audit.python.pydantic_settings import get_field
from poolwarden.tools.audit.python.sequences import convert_pairs
from poolwarden.tools.audit.python.values import (
    MISSING,
    Branches,
    Class,
    Dictionary,
    External,
    Function,
    Import,
    Instance,
    Scope,
    Unresolved,
    Value,
    create_unresolved,
    format_value,
    get_reason,
    is_constant,
    iter_options,
    map_options,
    merge_values,
)
from poolwarden.tools.audit.settings import Location
from poolwarden.tools.audit.targets import UNRESOLVED


class MemberResolver(ABC):
    def __init__(self, index: ModuleIndex, libraries: Libraries) -> None:
        self.index = index
        self.libraries = libraries
        self._objects = ConfigurationObjects(libraries)
        self.conditions: dict[ast.AST, Value] = {}
        """The latest value of each `if` statement's or conditional expression's test."""
        self._fallible_count = 0
        """The evaluated calls, subscripts and imports that may have raised an exception."""
        self._branches: Branches = ()
        self._is_in_loop = False
        self._step_count = 0
        self._repetition: tuple[object, ...] = ()

    @abstractmethod
    def evaluate_expression(self, node: ast.expr, scope: Scope) -> Value: ...

    @abstractmethod
    def load_module(self, path: Path) -> Scope: ...

    @abstractmethod
    def call_function(
        self, function: Function, arguments: list[Value], keywords: Dictionary
    ) -> Value: ...

    def get_name(self, name: str, scope: Scope, location: Location) -> Value:
        current: Scope | None = scope
        while current:
            if name in current.variables:
                return map_options(self._resolve_import, current.variables[name])
            current = current.parent
        return Value(External(name), location)

    def get_attribute(self, owner: Value, name: str, location: Location) -> Value:
        return map_options(lambda option: self._get_attribute(option, name, location), owner)

    def set_item(self, dictionary: Dictionary, key: object, value: Value) -> None:
        if key == UNRESOLVED:  # it may be any key
            reason = get_reason(value) or "one of its keys is computed"
            dictionary.unresolved_keys = create_unresolved(reason, value.location)
        # A `try` body always starts, and its handlers' writes are merged afterwards.
        if any(
            (arm or not isinstance(node, ast.Try)) and (node, arm) not in dictionary.branches
            for node, arm in self._branches
        ):
            value = merge_values([value, dictionary.get(key, Value(MISSING, value.location))])
        dictionary[key] = value

    def update_dictionary(self, dictionary: Dictionary, source: Value) -> None:
        source = merge_values(map(convert_pairs, iter_options(source)))
        options = list(iter_options(source))
        mappings = [option.data for option in options if isinstance(option.data, Dictionary)]
        for key in dict.fromkeys(key for mapping in mappings for key in mapping):
            previous = dictionary.get(key, Value(MISSING, source.location))
            values = (v for mapping in mappings for v in iter_options(mapping.get(key, previous)))
            merged = merge_values(previous if v.data is MISSING else v for v in values)
            self.set_item(dictionary, key, merged)
        is_object = any(isinstance(option.data, Instance) for option in options)
        if reason := get_reason(source) or ("an object's items are not read" if is_object else ""):
            dictionary.unresolved_keys = create_unresolved(reason, source.location)
        for mapping in mappings:
            dictionary.unresolved_keys = dictionary.unresolved_keys or mapping.unresolved_keys

    def _resolve_import(self, value: Value) -> Value:
        target = value.data
        if not isinstance(target, Import) or not target.attribute:
            return value
        return self._get_module_attribute(target, target.attribute, value.location)

    def _get_module_attribute(self, module: Import, name: str, location: Location) -> Value:
        path = self.index.find_module(module.module, module.importer)
        example = None if path else self.index.find_example_module(module.module, module.importer)
        path = path or example
        dotted_name = module.module + ("" if module.module.endswith(".") else ".") + name
        variable = self.load_module(path).variables.get(name) if path else None
        submodule = self.index.find_module(dotted_name, module.importer)
        # `from . import name` in a package binds the submodule, not the package's own variable.
        if variable and not (
            submodule
            and getattr(variable.data, "attribute", "") == name
            and self.index.find_module(variable.data.module, variable.data.importer) == path
        ):
            variable = map_options(self._resolve_import, variable)
            return _mark_example(variable, example) if example else variable
        if submodule:
            return Value(Import(dotted_name, module.importer), location)
        if path and self.index.parse_module(path) is None:
            return create_unresolved(f"{path} could not be parsed", location)
        if path:
            return create_unresolved(f"{path} does not define {name}", location)
        if name == "DEFAULT_DB_ALIAS" and module.module.startswith("django.db"):
            return Value("default", location)
        return Value(External(dotted_name), location)

    def _get_attribute(self, owner: Value, name: str, location: Location) -> Value:
        data = owner.data
        member = None
        if isinstance(data, Import):
            return self._get_module_attribute(data, name, location)
        if isinstance(data, External):
            if data.name == "django.conf.settings":
                variable = self.libraries.environment.get_variable("DJANGO_SETTINGS_MODULE")
                if variable:
                    module = Import(variable.text, Path(location.path))
                    return self._get_module_attribute(module, name, location)
            if is_configuration_object(data.name) and (
                value := self._objects.get_setting(data, name, location)
            ):
                return value
            return Value(External(f"{data.name}.{name}"[:200], data.call), location)
        if isinstance(data, Class):
            member = data.find_member(name)
        elif isinstance(data, Dictionary) and name == "data":  # pydantic's ValidationInfo
            return owner
        elif isinstance(data, Instance):
            member = data.cls.find_member(name)
            if not (member and isinstance(member.data, Function)):
                member = get_field(data, name, self.libraries, self)
                if name in data.attributes or (member and data.attributes.unresolved_keys):
                    default = member or create_unresolved(f"{name} may be unset", location)
                    return data.attributes.get_item(name, default)
            elif name in data.attributes:
                return data.attributes.get_item(name, member)
        elif is_constant(data) and name == "value":  # an enum member stands for its value
            return owner
        if isinstance(data, str | list | Dictionary):
            return create_unresolved(f"the method {name}() is not evaluated", location)
        if member is None and isinstance(data, Instance):
            fallback = data.cls.find_member("__getattr__")
            if fallback and isinstance(fallback.data, Function):  # as a lazy proxy has
                method = replace(fallback.data, receiver=owner)
                value = self.call_function(method, [Value(name, location)], Dictionary())
                reason = f"it comes from {data.cls.node.name}.__getattr__()"
                return (
                    create_unresolved(reason, location)
                    if all(map(get_reason, iter_options(value)))
                    else value
                )
        if member is None:
            return create_unresolved(f"the attribute {name} was not found", location)
        function = member.data
        if not isinstance(function, Function) or function.has_decorator("staticmethod"):
            return member
        if isinstance(data, Class) and not function.has_decorator("classmethod"):
            return member
        function = replace(function, receiver=owner)
        if function.has_decorator("property", "cached_property", "computed_field"):
            return self.call_function(function, [], Dictionary())
        return replace(member, data=function)

    def _get_item(self, container: Value, key: Value, location: Location) -> Value:
        data = container.data
        not_found = Value(Unresolved("its key or index was not found"), location)
        if isinstance(data, External):
            if data.name == "os.environ" and isinstance(key.data, str):
                return self.libraries.get_variable(key.data, None, location)
            if is_configuration_object(data.name) and isinstance(key.data, str):
                return self._get_attribute(container, key.data, location)
            return container  # a generic class with its type arguments, or a library's mapping
        if isinstance(data, Dictionary) and is_constant(key.data):
            return data.get_item(str(key.data), not_found)
        if (
            isinstance(data, list)
            and isinstance(key.data, int)
            and -len(data) <= key.data < len(data)
        ):
            item: Value = data[key.data]
            return item
        if isinstance(data, Class) and data.has_library_base("Enum"):
            return data.find_member(format_value(key)) or not_found
        return container if isinstance(data, Class) else not_found


def _mark_example(value: Value, path: Path) -> Value:
    """A count that a missing module's example gives may differ in the deployed module."""
    if not any(type(option.data) is int for option in iter_options(value)):
        return value
    return merge_values([value, create_unresolved(f"it is from {path}", value.location)])
