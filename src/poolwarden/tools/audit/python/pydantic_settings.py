"""The fields of pydantic settings classes, which environment variables override."""

import ast
from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

from poolwarden.tools.audit.python.libraries import Libraries, cast_value
from poolwarden.tools.audit.python.values import (
    Call,
    Class,
    Dictionary,
    External,
    Function,
    Instance,
    Scope,
    Value,
    create_dictionary,
    create_unresolved,
    format_value,
    get_last_name,
    list_strings,
)
from poolwarden.tools.audit.settings import Location


class Evaluator(Protocol):
    def evaluate_expression(self, node: ast.expr, scope: Scope) -> Value: ...

    def get_attribute(self, owner: Value, name: str, location: Location) -> Value: ...

    def call_function(
        self, function: Function, arguments: list[Value], keywords: Dictionary
    ) -> Value: ...


def get_field(
    instance: Instance, name: str, libraries: Libraries, evaluator: Evaluator
) -> Value | None:
    """A field of a settings class, a model or a dataclass. None if the class has no such field."""
    if name not in instance.fields:
        value = instance.fields[name] = _read_field(instance, name, libraries, evaluator)
        for validator in _iter_validators(instance.cls, name) if value else ():
            assert value is not None
            value = instance.fields[name] = _run_validator(validator, value, instance, evaluator)
    return instance.fields[name]


def dump_fields(owner: Value, call: Call, evaluator: Evaluator) -> Value:
    """The result of `model_dump()`, `dict()` or `dataclasses.asdict()` for an instance."""
    names = [name for cls in owner.data.cls.iter_hierarchy() for name in cls.scope.annotations]
    for keyword, argument in call.keywords.items():
        if keyword in ("include", "exclude") and isinstance(argument.data, list):
            listed = set(map(format_value, argument.data))
            names = [name for name in names if (name in listed) == (keyword == "include")]
        elif keyword not in ("exclude_none", "mode"):
            return create_unresolved(f"{keyword} is not evaluated", call.location)
    fields = {name: evaluator.get_attribute(owner, name, call.location) for name in names}
    if "exclude_none" in call.keywords:
        fields = {name: value for name, value in fields.items() if value.data is not None}
    return Value(create_dictionary(fields, call.branches), call.location)


def iter_initialization_hooks(cls: Class) -> Iterator[Function]:
    """The methods that pydantic or `dataclass` calls on each new instance."""
    for name, function in _list_methods(cls).items():
        if name in ("__post_init__", "model_post_init") or "after" in _list_decorator_arguments(
            function, "model_validator"
        ):
            yield function


def _read_field(
    instance: Instance, name: str, libraries: Libraries, evaluator: Evaluator
) -> Value | None:
    cls = instance.cls
    default, options = cls.find_member(name), Dictionary()
    if default and isinstance(default.data, External) and default.data.call:
        call = default.data.call
        if call.name.lower().endswith(".field"):
            options, default = call.keywords, call.get_argument(0, "default")
            factory = options.get("default_factory")
            default = default or factory
            if factory and isinstance(factory.data, Class):
                default = replace(factory, data=Instance(factory.data, Dictionary()))
            elif factory and isinstance(factory.data, Function):
                default = evaluator.call_function(factory.data, [], Dictionary())
            elif factory and getattr(factory.data, "name", "") == "dict":
                default = replace(factory, data=Dictionary())
    owner = next((c for c in cls.iter_hierarchy() if name in c.scope.annotations), None)
    for node in ast.walk(owner.scope.annotations[name]) if owner else ():
        if owner and isinstance(node, ast.Call) and get_last_name(node) == "Field":  # in Annotated
            field = evaluator.evaluate_expression(node, owner.scope).data
            if isinstance(field, External) and field.call:
                options = field.call.keywords
                default = default or options.get("default")
    prefix = instance.variable_prefix
    if prefix is None and cls.has_library_base("BaseSettings"):
        prefix = _get_option(cls, "env_prefix")
        if env_file := _get_option(cls, "env_file"):
            libraries.load_dotenv(cls.scope.path, env_file)
    if prefix is None or not (owner or default):
        return default

    annotation = owner.scope.annotations[name] if owner else None
    location = owner.scope.get_location(annotation) if owner and annotation else None
    location = location or cls.scope.get_location(cls.node)
    if default is None and owner and isinstance(annotation, ast.Name):
        field_type = evaluator.evaluate_expression(annotation, owner.scope).data
        if isinstance(field_type, Class) and not field_type.has_library_base("Enum"):
            default = Value(Instance(field_type, Dictionary()), location)
    if default and isinstance(default.data, Instance):
        if default.data.cls.has_library_base("BaseSettings"):
            return default
        nested_prefix = f"{prefix}{name}{_get_option(cls, 'env_nested_delimiter') or '__'}"
        nested = replace(default.data, variable_prefix=nested_prefix, fields={})
        return replace(default, data=nested)

    variables = [
        alias
        for key in ("validation_alias", "alias", "env")
        for alias in _list_aliases(options.get(key))
    ] or [prefix + name]
    set_names = {entry.name.upper() for entry in libraries.environment.list_variables()}
    variable = next((v for v in variables if v.upper() in set_names), variables[0]).upper()
    value = libraries.get_variable(variable, default, location, ignore_case=True)
    type_names = {get_last_name(node) for node in ast.walk(annotation)} if annotation else set()
    return cast_value(value, next((n for n in ("int", "float", "bool") if n in type_names), ""))


def _list_aliases(value: Value | None) -> list[str]:
    """From a name, a list of names or `AliasChoices`."""
    data = value.data if value else None
    if isinstance(data, External) and data.call:
        data = data.call.arguments
    choices = data if isinstance(data, list) else [value]
    return [alias for choice in choices for alias in list_strings(choice)]


def _get_option(cls: Class, name: str) -> str:
    """An option from `model_config`, a nested `Config` class or the class's keywords."""
    for ancestor in cls.iter_hierarchy():
        for keyword in ancestor.node.keywords:
            if keyword.arg == name and isinstance(keyword.value, ast.Constant):
                return str(keyword.value.value)
        for config in map(ancestor.scope.variables.get, ("model_config", "Config")):
            data = config.data if config else None
            if isinstance(data, Class):
                data = data.scope.variables
            elif isinstance(data, External) and data.call:
                data = data.call.keywords
            if isinstance(data, dict) and name in data:
                return next(iter(list_strings(data[name])), ".env" if name == "env_file" else "")
    return ""


def _list_methods(cls: Class) -> dict[str, Function]:
    return {
        name: member.data
        for ancestor in reversed(list(cls.iter_hierarchy()))
        for name, member in ancestor.scope.variables.items()
        if isinstance(member.data, Function)
    }


def _list_decorator_arguments(function: Function, *names: str) -> list[object]:
    return [
        argument.value
        for decorator in function.node.decorator_list
        if isinstance(decorator, ast.Call) and get_last_name(decorator) in names
        for argument in (*decorator.args, *(keyword.value for keyword in decorator.keywords))
        if isinstance(argument, ast.Constant)
    ]


def _iter_validators(cls: Class, name: str) -> Iterator[Function]:
    for function in _list_methods(cls).values():
        if name in _list_decorator_arguments(function, "validator", "field_validator"):
            yield function


def _run_validator(
    validator: Function, value: Value, instance: Instance, evaluator: Evaluator
) -> Value:
    """Its last argument stands for both `values` (pydantic 1) and `info` (pydantic 2)."""
    location, fields = value.location, Dictionary()
    owner = Value(instance, location)
    for node in ast.walk(validator.node):
        if (
            isinstance(node, ast.Constant)
            and isinstance(node.value, str)
            and any(node.value in cls.scope.annotations for cls in instance.cls.iter_hierarchy())
        ):
            fields[node.value] = evaluator.get_attribute(owner, node.value, location)
    arguments = [value, Value(fields, location)]
    if [parameter.arg for parameter in validator.node.args.args[:1]] in (["cls"], ["self"]):
        arguments.insert(0, Value(instance.cls, location))
    return evaluator.call_function(validator, arguments, Dictionary())
