"""The functions of Go's templates, Sprig and Helm.

Any other function is unresolved, which is also right for random strings, dates and digests.
"""

import base64
import json
import math
import operator
import posixpath
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from urllib.parse import quote_plus

from poolwarden.tools.audit.deployments.charts.values import (
    UNRESOLVED_TOKEN,
    Assumed,
    Integer,
    Mark,
    Real,
    Text,
    Traced,
    Value,
    check_length,
    copy_value,
    create_unresolved,
    format_value,
    format_yaml,
    get_marks,
    get_truth,
    is_uncertain,
    is_unresolved,
    iter_values,
    join_texts,
    parse_values,
)
from poolwarden.tools.audit.targets import UNRESOLVED
from poolwarden.tools.common.errors import InputError

_MAX_BACKTRACKING = 1_000_000
_VERB = re.compile(r"%([-+# 0]?\d{0,3}(?:\.\d{1,2})?)(?:\[(\d{1,3})\])?([a-zA-Z%])")
_CONSTRAINT = re.compile(r"([<>!=~^]{0,2})\s{0,9}v?(\d+(?:\.\d+){0,2})[\w.*+-]*")
_KINDS = {bool: "bool", int: "int", float: "float64", str: "string", list: "slice", dict: "map"}
_TYPES = {"slice": "[]interface {}", "map": "map[string]interface {}", "invalid": "<nil>"}


def _convert_to_float(value: Value) -> float:
    with suppress(TypeError, ValueError):
        return float(value)
    return 0.0


def _convert_to_integer(value: Value) -> int:
    if abs(number := int(_convert_to_float(value))) >= 2**63:
        raise OverflowError("the value is not an int64")
    return number


def _get_kind(value: Value) -> str:
    return next((name for kind, name in _KINDS.items() if isinstance(value, kind)), "invalid")


def _get_type(value: Value) -> str:
    return _TYPES.get(kind := _get_kind(value), kind)


def _find_nonempty(*values: Value) -> Value:
    return next((value for value in values if value), None)


def _get_item(value: Value, *keys: Value) -> Value:
    for key in keys:
        if value is None or is_unresolved(value):
            break
        value = value.get(key) if isinstance(value, dict) else value[int(key)]
    return value


def _dig_value(*arguments: Value) -> Value:
    *keys, default, mapping = arguments
    return default if (value := _get_item(mapping, *keys)) is None else value


def _format_key(key: Value) -> str:
    if isinstance(key, dict | list):
        raise TypeError("key is not a scalar")
    return format_value(key)


def _set_item(mapping: Value, key: str, value: Value) -> Value:
    mapping[_format_key(key)] = value
    return mapping


def _remove_item(mapping: Value, key: str) -> Value:
    mapping.pop(key, None)
    return mapping


def _merge_mappings(target: Value, sources: Sequence[Value], *, overwrites: bool) -> Value:
    for source in filter(None, sources):
        for key, value in list(source.items()):
            if isinstance(value, dict) and isinstance(target.get(key), dict):
                _merge_mappings(target[key], [value], overwrites=overwrites)
            elif overwrites or not target.get(key):
                target[key] = value
    return target


def _format_printf(template: str, *arguments: Value) -> str:
    parts, index, offset, length = [], 0, 0, 0
    for match in _VERB.finditer(template):
        parts.append(template[offset : match.start()])
        offset, (flags, position, verb) = match.end(), match.groups()
        if verb == "%":
            parts.append("%")
            continue
        index = int(position) if position else index + 1
        value = arguments[index - 1]
        text = _quote_values(value) if verb == "q" else format_value(value)
        if flags and verb in "sdfgexXo" and not is_unresolved(value):
            text = f"%{flags}{verb}" % (text if verb == "s" else value)
        check_length(length := length + len(text))
        parts.append(text)
    return join_texts([*parts, template[offset:]])


def _print_values(*values: Value) -> str:
    """Go puts a space between two operands when neither is a string."""
    parts: list[str] = []
    for index, value in enumerate(values):
        is_spaced = index and not (isinstance(value, str) or isinstance(values[index - 1], str))
        parts += " " if is_spaced else "", format_value(value)
    return join_texts(parts)


def _join_values(separator: str, values: Value) -> str:
    items = values if isinstance(values, list | tuple) else [values]
    parts = [part for v in items if v is not None for part in (separator, format_value(v))]
    return join_texts(parts[1:])


def _quote_values(*values: Value) -> str:
    return " ".join(_format_json(format_value(value)) for value in values if value is not None)


def _format_json(value: Value) -> Text:
    def convert_numbers(item: Value) -> Value:
        if isinstance(item, dict):
            return {key: convert_numbers(item[key]) for key in sorted(item)}
        if isinstance(item, list):
            return list(map(convert_numbers, item))
        return int(item) if isinstance(item, float) and item.is_integer() else item

    text = json.dumps(convert_numbers(value), ensure_ascii=False, separators=(",", ":"))
    marks = (mark for item in iter_values(value) for mark in get_marks(item)[:1])
    return Text(text).set_marks(mark._replace(line_index=0) for mark in marks)


def _parse_document(text: str, default: Value) -> Value:
    with suppress(InputError):
        return next(iter(parse_values(text, Path())), None) or default
    return UNRESOLVED


def _replace_text(old: str, new: str, text: str) -> str:
    check_length(text.count(old) * len(new))
    return text.replace(old, new)


def _indent_text(width: Value, text: str) -> str:
    padding = _repeat_text(width, " ")
    return padding + _replace_text("\n", f"\n{padding}", text)


def _repeat_text(count: Value, text: str) -> str:
    check_length(int(count) * len(text))
    return text * int(count)


def _list_range(*bounds: Value) -> list[int]:
    numbers = range(*map(int, bounds))
    check_length(len(numbers) * 10)
    return list(numbers)


def _compile_pattern(pattern: str, text: str) -> re.Pattern[str]:
    """Go's engine is linear. `re` backtracks, so a pattern that could be slow is unresolved."""
    operators = re.sub(r"\\.|\[[^]]*\]", "", pattern[:1000])
    loop_count, choice_count = (sum(map(operators.count, signs)) for signs in ("*+{", "?|"))
    cost = math.comb(len(text) + loop_count, loop_count) * 2**choice_count
    if pattern[1000:] or cost > _MAX_BACKTRACKING or re.search(r"\)[*+{]|\[\[|\d{4}\}", pattern):
        raise ValueError("the pattern may backtrack")
    return re.compile(pattern)


def _replace_pattern(pattern: str, text: str, replacement: str) -> str:
    check_length(len(text) * len(replacement))
    template = re.sub(r"\$\{?(\w+)\}?", r"\\g<\1>", replacement.replace("\\", "\\\\"))
    return _compile_pattern(pattern, text).sub(template, text)


def _compare_version(constraints: str, version: str) -> bool:
    actual = [*map(int, _CONSTRAINT.findall(version)[0][1].split(".")), 0, 0]

    def is_satisfied(sign: str, bound: str) -> bool:
        expected = list(map(int, bound.split(".")))
        prefix = actual[: len(expected)]
        if sign in ("^", "~"):
            length = 1 if sign == "^" else 2
            return prefix >= expected and prefix[:length] == expected[:length]
        if sign == "!=":
            return prefix != expected
        return ("<" if prefix < expected else ">" if prefix > expected else "=") in (sign or "=")

    return any(
        all(is_satisfied(*constraint) for constraint in _CONSTRAINT.findall(alternative))
        for alternative in constraints.split("||")
    )


def _create_arithmetic(
    operation: Callable[[list[Value]], Value], convert: Callable[[Value], Value]
) -> Callable[..., Value]:
    return lambda *values: convert(operation(list(map(convert, values))))


_OPERATIONS: dict[str, Callable[[list[Value]], Value]] = {
    "add": sum,
    "add1": lambda numbers: numbers[0] + 1,
    "sub": lambda numbers: numbers[0] - sum(numbers[1:]),
    "mul": math.prod,
    "div": lambda numbers: numbers[0] / math.prod(numbers[1:]),
    "mod": lambda numbers: math.fmod(*numbers),
    "max": max,
    "min": min,
}
# These accept an unresolved argument, and keep it in their result.
_PROPAGATING_FUNCTIONS: dict[str, Value] = {
    "default": lambda default, value=None: value or default,
    "coalesce": _find_nonempty,
    "ternary": lambda a, b, test: {True: a, False: b, None: UNRESOLVED}[get_truth(test)],
    # A value that the files lack is given on Helm's command line.
    "required": lambda _, value: UNRESOLVED if value in (None, "") else value,
    "fail": lambda _: "",
    "lookup": lambda *_: {},
    "list": lambda *items: list(items),
    "tuple": lambda *items: list(items),
    "dict": lambda *items: dict(zip_longest(map(_format_key, items[::2]), items[1::2])),
    "set": _set_item,
    "append": lambda items, item: [*_check_list(items), item],
    "prepend": lambda items, item: [item, *_check_list(items)],
    "print": _print_values,
    "println": lambda *values: join_texts([_join_values(" ", values), "\n"]),
    "printf": _format_printf,
    "cat": lambda *values: _join_values(" ", values),
    "quote": _quote_values,
    "squote": lambda *values: " ".join(f"'{format_value(v)}'" for v in values if v is not None),
    "indent": _indent_text,
    "nindent": lambda width, text: "\n" + _indent_text(width, text),
}
_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "fromYaml": lambda text: _parse_document(text, {}),
    "fromJson": lambda text: _parse_document(text, {}),
    "fromYamlArray": lambda text: _parse_document(text, []),
    "fromJsonArray": lambda text: _parse_document(text, []),
    "eq": lambda value, *others: value in others,
    "not": operator.not_,
    "empty": operator.not_,
    "all": lambda *values: all(values),
    "any": lambda *values: any(values),
    "len": lambda value: len(value or ""),
    "float64": _convert_to_float,
    "ceil": lambda value: float(math.ceil(_convert_to_float(value))),
    "floor": lambda value: float(math.floor(_convert_to_float(value))),
    "kindOf": _get_kind,
    "kindIs": lambda kind, value: _get_kind(value) == kind,
    "typeOf": _get_type,
    "typeIs": lambda name, value: _get_type(value) == name,
    "toString": lambda value: "<nil>" if value is None else format_value(value),
    "toStrings": lambda items: list(map(format_value, items)),
    "upper": str.upper,
    "lower": str.lower,
    "title": lambda text: re.sub(r"\b\w", lambda match: match[0].upper(), text),
    "kebabcase": lambda text: re.sub(r"(?<=[a-z\d])(?=[A-Z])|[ _]", "-", text).lower(),
    "snakecase": lambda text: re.sub(r"(?<=[a-z\d])(?=[A-Z])|[ -]", "_", text).lower(),
    "nospace": lambda text: "".join(text.split()),
    "trim": str.strip,
    "trimAll": lambda characters, text: text.strip(characters),
    "trimPrefix": lambda prefix, text: text.removeprefix(prefix),
    "trimSuffix": lambda suffix, text: text.removesuffix(suffix),
    "trunc": lambda length, text: text[: int(length)] if length >= 0 else text[int(length) :],
    "substr": lambda start, end, text: text[max(start, 0) : end if end >= 0 else None],
    "contains": lambda part, text: part in (text or ""),
    "hasPrefix": lambda prefix, text: text.startswith(prefix),
    "hasSuffix": lambda suffix, text: text.endswith(suffix),
    "replace": _replace_text,
    "repeat": _repeat_text,
    "join": _join_values,
    "splitList": lambda separator, text: text.split(separator),
    "split": lambda separator, text: {f"_{i}": s for i, s in enumerate(text.split(separator))},
    "base": posixpath.basename,
    "dir": posixpath.dirname,
    "b64enc": lambda t: base64.b64encode(UNRESOLVED_TOKEN.sub(UNRESOLVED, t).encode()).decode(),
    "b64dec": lambda text: base64.b64decode(text).decode(),
    "urlquery": lambda value: quote_plus(format_value(value)),
    "regexMatch": lambda pattern, text: bool(_compile_pattern(pattern, text).search(text)),
    "regexFind": lambda p, text: (_compile_pattern(p, text).search(text) or [""])[0],
    "regexSplit": lambda p, text, count: _compile_pattern(p, text).split(text, max(count - 1, 0)),
    "regexReplaceAll": _replace_pattern,
    "semverCompare": _compare_version,
    "until": _list_range,
    "untilStep": _list_range,
    "first": lambda items: items[0] if items else None,
    "last": lambda items: items[-1] if items else None,
    "rest": lambda items: items[1:],
    "initial": lambda items: items[:-1],
    "reverse": lambda items: items[::-1],
    "slice": lambda items, start=0, end=None: items[start:end],
    "concat": lambda *lists: [item for items in lists for item in _check_list(items)],
    "compact": lambda items: list(filter(None, items)),
    "uniq": lambda items: list({format_value(item): item for item in items}.values()),
    "without": lambda items, *removed: [item for item in items if item not in removed],
    "has": lambda item, items: item in (items or ()),
    "sortAlpha": lambda items: sorted(map(format_value, items)),
    "index": _get_item,
    "get": lambda mapping, key: (mapping or {}).get(key, ""),
    "dig": _dig_value,
    "hasKey": lambda mapping, key: key in (mapping or ()),
    "keys": lambda *mappings: [key for mapping in mappings for key in mapping or ()],
    "values": lambda mapping: list(mapping.values()),
    "pluck": lambda key, *mappings: [m[key] for m in mappings if key in (m or ())],
    "pick": lambda mapping, *keys: {k: v for k, v in (mapping or {}).items() if k in keys},
    "omit": lambda mapping, *keys: {k: v for k, v in (mapping or {}).items() if k not in keys},
    "unset": _remove_item,
    "merge": lambda target, *rest: _merge_mappings(target or {}, rest, overwrites=False),
    "mergeOverwrite": lambda target, *rest: _merge_mappings(target or {}, rest, overwrites=True),
    "deepCopy": copy_value,
    "deepEqual": operator.eq,
}
_FUNCTIONS |= {
    **_PROPAGATING_FUNCTIONS,
    **{name: _create_arithmetic(f, _convert_to_integer) for name, f in _OPERATIONS.items()},
    **{f"{name}f": _create_arithmetic(f, _convert_to_float) for name, f in _OPERATIONS.items()},
    **{name: getattr(operator, name) for name in ("ne", "lt", "le", "gt", "ge")},
    **dict.fromkeys(("int", "int64", "atoi"), _convert_to_integer),
    **dict.fromkeys(("toJson", "toRawJson", "toPrettyJson"), _format_json),
    **dict.fromkeys(("toYaml", "toYamlPretty"), format_yaml),
}
SHALLOW_FUNCTIONS = frozenset(
    {"default", "coalesce", "ternary", "required", "list", "tuple", "dict", "set", "unset"}
    | {"index", "get", "dig", "hasKey", "not", "empty", "len", "kindIs", "typeIs", "first", "last"}
)
"""Their cost does not depend on the size of a list or mapping."""


def _check_list(items: Value) -> list[Value]:
    if not isinstance(items, list | None):
        raise TypeError("items is not a list")
    return items or []


def call_function(name: str, arguments: Sequence[Value]) -> Value:
    """Unresolved if the function is unknown, or if Helm would reject `arguments`."""
    if name.startswith("must"):
        name = name[4:5].lower() + name[5:]
    function = _FUNCTIONS.get(name)
    if function is None or (name in ("eq", "ne") and Assumed in map(type, arguments)):
        return create_unresolved(name)
    if name not in _PROPAGATING_FUNCTIONS:
        for argument in filter(is_unresolved, arguments):
            return argument.strip()
    try:
        result = function(*arguments)
    except ArithmeticError, AttributeError, LookupError, TypeError, ValueError, re.PatternError:
        return create_unresolved(name)
    if isinstance(result, bool):
        is_partial = name in ("eq", "ne") and any(
            isinstance(argument, str) and UNRESOLVED in argument for argument in arguments
        )
        return UNRESOLVED if is_partial or any(map(is_uncertain, arguments)) else result
    return result if name in SHALLOW_FUNCTIONS else _inherit_marks(result, arguments)


def _inherit_marks(result: Value, arguments: Sequence[Value]) -> Value:
    sources = list(filter(get_marks, arguments))
    if not sources or not isinstance(result, str | int | float):
        return result
    marks: Sequence[Mark] = get_marks(result)
    if isinstance(result, str) and "\n" in result:
        shift = _count_leading_lines(result) - _count_leading_lines(format_value(sources[-1]))
        marks = marks or [Mark(m.line_index + shift, *m[1:]) for m in get_marks(sources[-1])]
    elif not marks:
        marks = [m._replace(line_index=0) for source in sources for m in get_marks(source)][:100]
        if len(marks) == 1:
            marks = [marks[0]._replace(text=format_value(result).strip(" \"'"))]
    kind: Callable[[Value], Traced] = Text
    if not isinstance(result, str):
        kind = Integer if isinstance(result, int) else Real
    return kind(result).set_marks(marks)


def _count_leading_lines(text: str) -> int:
    return text.count("\n", 0, len(text) - len(text.lstrip()))
