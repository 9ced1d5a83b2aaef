"""The abstract values that stand for Python objects."""

import ast
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice, product
from pathlib import Path
from typing import Any, Final

from poolwarden.tools.audit.settings import Location, Setting
from poolwarden.tools.audit.targets import UNRESOLVED

MISSING: Final = object()
"""The data of a key that is absent on one of several possible paths."""
MAX_OPTIONS = 12
CPU_COUNT_REASON = "it depends on the CPU count; give --cpus"
_CONSTANT_TYPES = (str, int, float, type(None))
_MAX_COUNT = 999_999_999

type Branches = tuple[tuple[ast.AST, int], ...]
"""The enclosing conditions that could not be decided, each with the index of the arm taken."""


@dataclass(frozen=True, eq=False)
class Value:
    data: Any
    """A constant, a list of values, or an instance of one of this module's classes."""
    location: Location


@dataclass(frozen=True)
class Unresolved:
    reason: str
    is_error: bool = False
    """Evaluating it raises an exception, so the process never uses this value."""


@dataclass(frozen=True, eq=False)
class Choice:
    options: tuple[Value, ...]


class Dictionary(dict[Any, Value]):
    branches: Branches = ()
    """Where it was created. A write under any other condition may not happen."""
    unresolved_keys: Value | None = None
    """An unresolved mapping that was merged in, and may hold any key."""

    def get_item(self, key: object, default: Value) -> Value:
        options = list(iter_options(self.get(key, default)))
        options = [default if option.data is MISSING else option for option in options]
        return merge_values([*options, *filter(None, [self.unresolved_keys])])


@dataclass(frozen=True, eq=False)
class External:
    """A name from a library, or the result of calling one."""

    name: str
    """Dotted, with `()` for each call: `environ.Env().int`."""
    call: Call | None = None
    """The last call in `name`."""


@dataclass(frozen=True, eq=False)
class Call:
    name: str
    arguments: list[Value]
    keywords: Dictionary
    location: Location
    branches: Branches = ()
    is_in_loop: bool = False
    """The call is in a loop with an unresolved iteration count."""

    repetition: tuple[object, ...] = ()
    """Tells apart calls with equal arguments that each create an object, as loop iterations do."""
    is_import_time: bool = True
    """False if no module-level statement leads to the call."""
    receiver: object = None
    """The instance or class whose method makes the call."""

    def get_argument(self, index: int | None, *names: str) -> Value | None:
        if index is not None and index < len(self.arguments):
            return self.arguments[index]
        return next((self.keywords[name] for name in names if name in self.keywords), None)


@dataclass(eq=False)
class Scope:
    path: Path
    parent: Scope | None = None
    variables: dict[str, Value] = field(default_factory=dict)
    annotations: dict[str, ast.expr] = field(default_factory=dict)
    return_values: list[Value] = field(default_factory=list)
    is_class: bool = False

    def get_location(self, node: ast.AST) -> Location:
        return Location(str(self.path), getattr(node, "lineno", 0))


@dataclass(frozen=True)
class Import:
    """A module, or its `attribute`. The module is loaded when the name is first read."""

    module: str
    importer: Path
    attribute: str = ""


@dataclass(frozen=True, eq=False)
class Function:
    node: ast.FunctionDef | ast.AsyncFunctionDef
    scope: Scope
    receiver: Value | None = None

    def has_decorator(self, *names: str) -> bool:
        return any(get_last_name(node) in names for node in self.node.decorator_list)


@dataclass(frozen=True, eq=False)
class Class:
    node: ast.ClassDef
    scope: Scope
    bases: list[Value]

    def iter_hierarchy(self) -> Iterator[Class]:
        yield self
        for base in self.bases:
            if isinstance(base.data, Class):
                yield from base.data.iter_hierarchy()

    def find_member(self, name: str) -> Value | None:
        scopes = (cls.scope for cls in self.iter_hierarchy())
        return next((scope.variables[name] for scope in scopes if name in scope.variables), None)

    def has_library_base(self, suffix: str) -> bool:
        bases = (base.data for cls in self.iter_hierarchy() for base in cls.bases)
        return any(isinstance(base, External) and base.name.endswith(suffix) for base in bases)


@dataclass(frozen=True, eq=False)
class Instance:
    cls: Class
    attributes: Dictionary
    variable_prefix: str | None = None
    """For a model nested in pydantic settings, the prefix of its fields' variables."""
    fields: dict[str, Value | None] = field(default_factory=dict)
    """The fields that have been read so far, after validation."""
    origin: ast.Call | None = None
    """Its constructor call in a module or an `__init__`, unless it may be a singleton."""


def get_last_name(node: ast.AST) -> str:
    """`c` for `a.b.c`, `a.b.c(...)` and `a.b.c[...]`."""
    if isinstance(node, ast.Call):
        return get_last_name(node.func)
    if isinstance(node, ast.Subscript):
        return get_last_name(node.value)
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def create_unresolved(reason: str, location: Location) -> Value:
    return Value(Unresolved(reason), location)


def create_error(reason: str, location: Location) -> Value:
    return Value(Unresolved(reason, is_error=True), location)


def is_error(value: Value) -> bool:
    return isinstance(value.data, Unresolved) and value.data.is_error


def create_dictionary(items: Mapping[Any, Value], branches: Branches = ()) -> Dictionary:
    dictionary = Dictionary(items)
    dictionary.branches = branches
    dictionary.unresolved_keys = getattr(items, "unresolved_keys", None)
    return dictionary


def create_namespace(attributes: Dictionary, location: Location) -> Value:
    """An object that has `attributes` and no methods."""
    node = ast.ClassDef("SimpleNamespace", [], [], [], [], [])
    cls = Class(node, Scope(Path(location.path), is_class=True), [])
    return Value(Instance(cls, attributes), location)


def is_constant(data: object) -> bool:
    return isinstance(data, _CONSTANT_TYPES)


def iter_options(value: Value) -> Iterator[Value]:
    return iter(value.data.options if isinstance(value.data, Choice) else (value,))


def merge_values(values: Iterable[Value]) -> Value:
    """A value that may be any of `values`."""
    options: dict[object, Value] = {}
    for option in (option for value in values for option in iter_options(value)):
        data = option.data
        is_hashable = is_constant(data) or isinstance(data, Import)
        key: object = (type(data), data) if is_hashable else id(data)
        if isinstance(data, Unresolved):
            key = Unresolved
            if key in options and not data.is_error:
                options[key] = _merge_unresolved(options[key], option)
        options.setdefault(key, option)
    first, *others = options.values()
    if len(others) >= MAX_OPTIONS:
        others[MAX_OPTIONS - 2 :] = [create_unresolved("it has too many values", first.location)]
    return Value(Choice((first, *others)), first.location) if others else first


def _merge_unresolved(first: Value, second: Value) -> Value:
    """One reason is enough, except that a count for one CPU must always say so."""
    if is_error(first):
        return second
    text = f"{get_reason(first)}\n{get_reason(second)}"
    if CPU_COUNT_REASON not in text:
        return first
    causes = text.replace(f", and {CPU_COUNT_REASON}", "").replace(CPU_COUNT_REASON, "")
    reasons = [*filter(None, causes.split("\n"))][:1]
    return create_unresolved(", and ".join([*reasons, CPU_COUNT_REASON]), first.location)


def map_options(function: Callable[..., Value], *values: Value) -> Value:
    """Apply `function` to each combination of options. An unresolved argument propagates."""
    if len(values) == 1 and not isinstance(values[0].data, Choice):
        return values[0] if isinstance(values[0].data, Unresolved) else function(values[0])
    return merge_values(
        next((v for v in options if isinstance(v.data, Unresolved)), None) or function(*options)
        for options in islice(product(*map(iter_options, values)), MAX_OPTIONS**2)
    )


def get_truth(value: Value) -> bool | None:
    """None when the value may be either true or false."""
    results: set[bool | None] = set()
    for option in iter_options(value):
        data = option.data
        if isinstance(data, Unresolved | External) or getattr(data, "unresolved_keys", None):
            return None
        results.add(data is not MISSING and bool(data))
    return results.pop() if len(results) == 1 else None


def get_default_truth(condition: Value) -> bool | None:
    """The truth of `condition` with the files' own values, if only other values can change it."""
    truths = {get_truth(option) for option in iter_options(condition)}
    return (True in truths) if len(truths) == 2 and None in truths else None


def find_unmet_condition(branches: Branches, conditions: Mapping[ast.AST, Value]) -> str:
    """Why `branches` may be taken although the files' own values rule them out, or ""."""
    for node, arm in reversed(branches):
        if node in conditions and get_default_truth(conditions[node]) is (arm != 0):
            return get_reason(conditions[node])
    return ""


def get_reason(value: Value) -> str:
    """Why `value` is not a constant, or "" if each of its options is one."""
    for option in iter_options(value):
        if isinstance(option.data, Unresolved):
            return option.data.reason
        if isinstance(option.data, External):
            return f"it comes from {option.data.name}"
    return ""


def replace_reason(value: Value, reason: str) -> Value:
    return merge_values(
        create_unresolved(reason, o.location) if isinstance(o.data, Unresolved) else o
        for o in iter_options(value)
    )


def list_strings(value: Value | None) -> list[str]:
    return [o.data for o in iter_options(value) if isinstance(o.data, str)] if value else []


def format_value(value: Value | None) -> str:
    """The first option that is a non-empty constant, as text."""
    constants = [o.data for o in iter_options(value) if is_constant(o.data)] if value else []
    if not constants or (value and constants == [None] and get_reason(value)):
        return UNRESOLVED
    return str(next(filter(None, constants), constants[0]))


def convert_to_count(
    name: str, value: Value | None, default: Setting | None, *, unlimited_below: int | None = None
) -> Setting:
    """The largest option. None stands for `default`, which is required if `value` can be None."""
    if value is None:
        assert default is not None
        return default
    reason, settings = get_reason(value), []
    for option in iter_options(value):
        data = option.data
        if isinstance(data, str) and len(data) < 12 and data.strip().removeprefix("-").isdecimal():
            data = int(data)
        if (data is None or data is MISSING) and default:
            settings.append(default)
        elif isinstance(data, int | float) and -_MAX_COUNT <= data <= _MAX_COUNT:
            if CPU_COUNT_REASON in reason and data < 1:
                continue  # a real machine has more CPUs, so this does not disable the limit
            if unlimited_below is not None and data < unlimited_below:
                settings.append(Setting(name, float("inf"), option.location, f"{data} is no limit"))
            elif data >= 0:
                settings.append(Setting(name, int(data), option.location))
        elif not reason:
            reason = f"it is not a whole number up to {_MAX_COUNT:,}"
    if not settings:
        return Setting.create_unknown(name, value.location, reason or "it is negative")
    largest = max(settings, key=lambda setting: setting.value)
    if len({setting.value for setting in settings}) > 1:
        largest = replace(largest, remark=largest.remark or "the largest of several branches")
    return replace(largest, uncertainty=reason or largest.uncertainty)
