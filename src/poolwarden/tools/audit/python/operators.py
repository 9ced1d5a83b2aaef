"""Python's operators, builtins and string methods, applied to constants."""

import ast
import math
import operator
import re
from collections.abc import Callable, Sequence
from itertools import islice, product
from typing import Any

from poolwarden.tools.audit.python.values import (
    CPU_COUNT_REASON,
    MAX_OPTIONS,
    Dictionary,
    Value,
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
    replace_reason,
)
from poolwarden.tools.audit.settings import Location
from poolwarden.tools.audit.targets import UNRESOLVED

_MAX_SIZE = 10_000
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: lambda left, right: (left + 0) * (right + 0),  # never repeats a sequence
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.eq,
    ast.IsNot: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, container: item in container,
    ast.NotIn: lambda item, container: item not in container,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (int, float, str, bool, min, max, len, abs)},
    "round": lambda number: round(number),
    "math.ceil": math.ceil,
    "math.floor": math.floor,
}
STRING_METHODS = frozenset(
    {"lower", "upper", "strip", "lstrip", "rstrip", "startswith", "endswith", "replace", "split"}
    | {"isdigit", "removeprefix", "removesuffix", "partition", "rpartition", "rsplit", "casefold"}
)


def apply_operator(node: ast.AST, operands: Sequence[Value], location: Location) -> Value:
    left, right = operands[0], operands[-1]
    if isinstance(node, ast.Add) and any(map(list_strings, operands)):
        return join_strings(operands, location)
    if isinstance(node, ast.Add) and isinstance(left.data, list) and isinstance(right.data, list):
        return Value((left.data + right.data)[:_MAX_SIZE], location)
    if isinstance(node, ast.Div) and list_strings(right):  # pathlib
        return join_strings([left, Value("/", location), right], location)
    if isinstance(node, ast.Mod) and isinstance(left.data, str) and isinstance(right.data, dict):
        parts = re.split(r"%\((\w+)\)[sd]", left.data)
        unknown = create_unresolved("its format argument was not found", location)
        return fill_template(
            parts[::2], [right.data.get(k, unknown) for k in parts[1::2]], location
        )
    if isinstance(node, ast.Mod) and isinstance(left.data, str):
        values = right.data if isinstance(right.data, list) else [right]
        return fill_template(left.data.replace("%d", "%s").split("%s"), values, location)
    is_decreasing = isinstance(node, ast.Div | ast.FloorDiv | ast.Sub | ast.USub)
    if is_decreasing and CPU_COUNT_REASON in get_reason(right):  # one CPU gives no lower bound
        return create_unresolved(get_reason(right), location)
    if function := _OPERATORS.get(type(node)):
        return apply_function(function, operands, location)
    return create_unresolved("its operator is not supported", location)


def apply_function(
    function: Callable[..., Any], arguments: Sequence[Value], location: Location
) -> Value:
    def apply_to_options(*options: Value) -> Value:
        try:
            result = function(*map(_convert_to_constant, options))
        except LookupError as error:
            return create_unresolved(str(error.args[0]), location)
        except TypeError, ValueError, ArithmeticError:
            return create_error("its expression raises an error", location)
        # A conversion such as int(x) keeps the location of x.
        origin = options[0].location if len(options) == 1 else location
        if function in (min, max):
            origin = next((o.location for o in reversed(options) if o.data == result), origin)
        if isinstance(result, list | tuple):
            return Value([Value(item, origin) for item in result], origin)
        if isinstance(result, int) and result.bit_length() > 64:
            return create_unresolved("it is too large", location)
        return Value(result[:_MAX_SIZE] if isinstance(result, str) else result, origin)

    result = map_options(apply_to_options, *arguments)
    causes = [o for value in arguments for o in iter_options(value) if get_reason(o)]
    reason = get_reason(merge_values(causes)) if causes else ""
    if reason and not any(map(is_error, arguments)):  # an option that raises may never occur
        return replace_reason(result, reason)
    return result


def join_strings(parts: Sequence[Value], location: Location) -> Value:
    """An unresolved part becomes a marker, so a URL keeps its host when its password is unknown."""
    combinations = islice(product(*map(_list_texts, parts)), MAX_OPTIONS + 1)
    texts = [Value("".join(texts)[:_MAX_SIZE], location) for texts in combinations]
    if parts and isinstance(parts[0].data, str) and parts[0].data.startswith("sqlite:"):
        return texts[0]  # it is an embedded database whatever its path
    for part in _omit_credentials(parts):
        if not all(is_constant(option.data) for option in iter_options(part)):
            reason = get_reason(part) or "it is not a constant"
            return merge_values([create_unresolved(reason, location), *texts])
    return merge_values(texts)


def _omit_credentials(parts: Sequence[Value]) -> Sequence[Value]:
    """A URL's user and password do not affect its host or its options."""
    texts = [part.data if isinstance(part.data, str) else "" for part in parts]
    start = next((index for index, text in enumerate(texts) if "://" in text), len(parts))
    end = next((index for index, text in enumerate(texts) if "@" in text), 0)
    return [*parts[:start], *parts[end:]] if start < end else parts


def _list_texts(value: Value) -> list[str]:
    constants = [o.data for o in iter_options(value) if is_constant(o.data)]
    others = [str(data) for data in constants if data is not None]
    return list(dict.fromkeys([format_value(value), *others]))


def fill_template(literals: Sequence[str], values: Sequence[Value], location: Location) -> Value:
    parts = [Value(literals[0], location)]
    for index, literal in enumerate(literals[1:]):
        value = values[index] if index < len(values) else Value(UNRESOLVED, location)
        parts += [value, Value(literal, location)]
    return join_strings(parts, location)


def _convert_to_constant(value: Value) -> Any:
    data = value.data
    if isinstance(data, list) and not any(isinstance(item.data, list) for item in data):
        return tuple(map(_convert_to_constant, data))
    if isinstance(data, Dictionary):
        if data.unresolved_keys:
            raise LookupError(get_reason(data.unresolved_keys))
        return tuple(data)
    if not is_constant(data):
        raise LookupError(get_reason(value) or "it is not a constant")
    return data
