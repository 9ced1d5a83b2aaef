"""The values of a template. A string or number carries marks that give its source lines."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self
from zlib import crc32

import yaml

from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.file_access import read_file
from poolwarden.tools.audit.parsers.yaml_tree import Node, parse_yaml
from poolwarden.tools.audit.settings import Location
from poolwarden.tools.audit.targets import UNRESOLVED
from poolwarden.tools.common.errors import InputError

type Value = Any
"""Templates are dynamically typed: None, bool, int, float, str, list, dict or a method."""

MAX_LENGTH = 4_000_000
_MAX_LINES = 200_000
UNRESOLVED_TOKEN = re.compile(f"{UNRESOLVED}[\ue000-\uefff]?")
_UNRESOLVED_TEXT = re.compile(rf"\s*+(?:{UNRESOLVED_TOKEN.pattern}\s*+)++")
_PLAIN_SCALAR = re.compile(r"(?!(?i:true|false|yes|no|on|off|null|y|n)$)[A-Za-z/][\w./=@+-]*")


class Mark(NamedTuple):
    line_index: int
    location: Location
    text: str | None = None
    """The value that was printed. None if the mark is for the whole line."""
    is_uncertain: bool = False
    """The line was printed under an unresolved condition."""


class Traced:
    marks: tuple[Mark, ...] = ()

    def set_marks(self, marks: Iterable[Mark]) -> Self:
        self.marks = tuple(marks)
        return self


class Text(Traced, str):
    pass


class Integer(Traced, int):
    pass


class Real(Traced, float):
    """Helm reads every number in a values file as a float64."""


class Assumed(str):
    """A release's name or namespace. It is printed, but a comparison with it is unresolved."""


class SourceMap:
    """Finds where a scalar on a line of `text` came from."""

    def __init__(self, text: str, default: Location) -> None:
        self._default = default
        self._marks: dict[int, list[Mark]] = defaultdict(list)
        for mark in get_marks(text):
            self._marks[mark.line_index].append(mark)

    def find_mark(self, line_index: int, scalar: str = "") -> Mark:
        """The one value that `scalar` is or contains, preferring a number, or else its line."""
        marks = self._marks.get(line_index, [])[:100]
        values = [m for m in marks if m.text and m.text in scalar]
        numbers = [m for m in values if m.text and m.text.isdigit()]
        candidates = (
            [m for m in values if m.text == scalar]
            or (numbers if len(numbers) == 1 else [])
            or (values if len(values) == 1 else [])
            or [m for m in marks if m.text is None]
            or marks
        )
        location = candidates[-1].location if candidates else self._default
        return Mark(0, location, scalar, any(mark.is_uncertain for mark in marks))


def get_marks(value: Value) -> tuple[Mark, ...]:
    return value.marks if isinstance(value, Traced) else ()


def create_unresolved(key: str) -> str:
    """Equal keys give equal strings, so references to an unresolved name still match."""
    return UNRESOLVED + chr(0xE000 + crc32(key.encode(errors="replace")) % 0x1000)


def is_unresolved(value: Value) -> bool:
    """Whether no part of `value` is known."""
    return isinstance(value, str) and bool(_UNRESOLVED_TEXT.fullmatch(value))


def is_uncertain(value: Value) -> bool:
    return any(mark.is_uncertain for mark in get_marks(value))


def get_truth(value: Value) -> bool | None:
    return None if is_unresolved(value) or is_uncertain(value) else bool(value)


def check_length(length: int) -> None:
    if length > MAX_LENGTH:
        raise InputError(f"it produces a value of over {MAX_LENGTH:,} characters")


def join_texts(parts: Iterable[str]) -> Text:
    marks: list[Mark] = []
    texts, line_count, length = [], 0, 0
    for part in parts:
        check_length(length := length + len(part))
        marks += [Mark(m.line_index + line_count, *m[1:]) for m in get_marks(part)]
        line_count += part.count("\n")
        texts.append(part)
    return Text("".join(texts)).set_marks(marks)


def format_value(value: Value) -> str:
    """Go's `%v`, except that nil is empty, as it is in Helm's output."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return f"[{' '.join(map(format_value, value))}]"
    if isinstance(value, dict):
        return f"map[{' '.join(f'{key}:{format_value(value[key])}' for key in sorted(value))}]"
    text = "" if value is None else str(value).lower().removesuffix(".0")
    return Text(text).set_marks(get_marks(value))


def iter_values(value: Value) -> Iterator[Value]:
    """`value` and everything nested in it."""
    pending = [value]
    while pending:
        yield (value := pending.pop())
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value


def copy_value(value: Value) -> Value:
    if isinstance(value, dict):
        return {key: copy_value(child) for key, child in value.items()}
    return list(map(copy_value, value)) if isinstance(value, list) else value


def convert_to_node(value: Value, default: Location, name: str = "") -> Node:
    if isinstance(value, dict):
        return {key: convert_to_node(child, default, key) for key, child in value.items()}
    if isinstance(value, list):
        return [convert_to_node(item, default) for item in value]
    location = next((mark.location for mark in get_marks(value)), default)
    if "{{" in (text := str(format_value(value))):
        return Entry(name, UNRESOLVED, location, "a remote chart's template computes it")
    return Entry(name, text, location)


def format_yaml(value: Value) -> Text:
    """`yaml.dump` would discard the marks."""
    return join_texts(_iter_yaml(value, ""))


def _iter_yaml(value: Value, indentation: str) -> Iterator[str]:
    if value and isinstance(value, dict):
        for index, key in enumerate(sorted(value)):
            yield f"\n{indentation}" if index else ""
            yield f"{format_yaml(key)}:"
            child = value[key]
            child_indentation = indentation + ("" if isinstance(child, list) else "  ")
            yield f"\n{child_indentation}" if child and isinstance(child, dict | list) else " "
            yield from _iter_yaml(child, child_indentation)
    elif value and isinstance(value, list):
        for index, child in enumerate(value):
            yield f"\n{indentation}- " if index else "- "
            yield from _iter_yaml(child, indentation + "  ")
    elif value is None or isinstance(value, dict | list):
        yield "null" if value is None else str(value)
    elif isinstance(value, str) and "\n" in value:
        indentation = indentation or "  "
        check_length(value.count("\n") * len(indentation))
        yield f"|{'2' if value[0] == ' ' else ''}{'' if value[-1] == '\n' else '-'}\n{indentation}"
        text = value.removesuffix("\n").replace("\n", f"\n{indentation}")
        yield Text(text).set_marks(get_marks(value))
    elif isinstance(value, str) and not (_PLAIN_SCALAR.fullmatch(value) or is_unresolved(value)):
        yield Text("'" + value.replace("'", "''") + "'").set_marks(get_marks(value))
    else:
        yield format_value(value)


def read_text(path: Path) -> Text:
    text = read_file(path)
    if len(text) > MAX_LENGTH or text.count("\n") > _MAX_LINES:
        raise InputError(f"{path}: it has over {MAX_LENGTH:,} characters or {_MAX_LINES:,} lines")
    return _mark_lines(text, Location(str(path), 1))


def _mark_lines(text: str, start: Location) -> Text:
    indexes = range(text.count("\n") + 1)
    return Text(text).set_marks(Mark(i, Location(start.path, start.line + i)) for i in indexes)


def read_values(path: Path) -> dict[str, Value]:
    documents = parse_values(read_text(path), path)
    return {k: v for item in documents if isinstance(item, dict) for k, v in item.items()}


def parse_values(text: str, path: Path) -> list[Value]:
    """Unlike a `Node`, a value keeps its YAML type, since "false" and "0" are true."""
    parse_yaml(str(text), path)  # enforces the limits on depth and alias expansion
    source_map = SourceMap(text, Location(str(path)))

    def convert_node(node: yaml.Node) -> Value:
        if isinstance(node, yaml.SequenceNode):
            return list(map(convert_node, node.value))
        if isinstance(node, yaml.MappingNode):
            mapping = {key.value: convert_node(child) for key, child in node.value}
            bases = mapping.pop("<<", [])
            for base in bases if isinstance(bases, list) else [bases]:
                mapping = base | mapping if isinstance(base, dict) else mapping
            return mapping
        kind, scalar = node.tag.rpartition(":")[2], node.value
        if kind in ("null", "bool"):
            return None if kind == "null" else scalar.lower() in ("true", "yes", "on")
        is_block = getattr(node, "style", None) in ("|", ">")
        mark = source_map.find_mark(node.start_mark.line + is_block, scalar)
        if kind in ("int", "float") and re.fullmatch(r"-?(?:0|[1-9]\d{0,14})(?:\.\d+)?", scalar):
            return Real(scalar).set_marks([mark._replace(text=scalar.removesuffix(".0"))])
        if "\n" in scalar:
            return _mark_lines(scalar, mark.location)
        return Text(scalar).set_marks([mark])

    try:
        loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
        return list(map(convert_node, yaml.compose_all(str(text), loader)))
    except yaml.YAMLError:
        raise InputError(f"{path}: not valid YAML: an anchor is defined twice") from None
