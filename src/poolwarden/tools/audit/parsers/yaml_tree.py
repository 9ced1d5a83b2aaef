"""YAML documents as dicts and lists whose scalars keep their line numbers."""

import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import yaml

from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.settings import Location
from poolwarden.tools.common.errors import InputError
from poolwarden.tools.common.text import find_paste_artifact

type Node = Entry | list[Node] | dict[str, Node]

MAX_DOCUMENTS = 500
REPLACEMENT_PREFIX = "!"
"""A mapping has this prefix and a key if that key's value has Compose's `!reset` or `!override`."""
_MAX_DEPTH = 64
_MAX_NODES = 2_000_000
_NULL = re.compile(r"~|null|Null|NULL")


def parse_yaml(text: str, path: Path, *, unique_keys: bool = False) -> list[Node]:
    try:
        builder = _TreeBuilder(text, str(path), unique_keys)
        documents = list(islice(builder.iter_documents(), MAX_DOCUMENTS + 1))
    except yaml.MarkedYAMLError as error:
        location = Location(str(path), error.problem_mark.line + 1 if error.problem_mark else 0)
        problem = f"{error.problem} {error.context or ''}".strip()
        nearby = "".join(text.split("\n")[max(0, location.line - 2) : location.line])
        if "\t" in nearby:
            problem = "it has a tab; indent with spaces"
        problem = find_paste_artifact(nearby) or problem
        raise InputError(f"{location}: not valid YAML: {problem}") from None
    except yaml.YAMLError:
        raise InputError(f"{path}: not valid YAML: it contains a control character") from None
    if len(documents) > MAX_DOCUMENTS:
        raise InputError(f"{path} has over {MAX_DOCUMENTS} documents")
    return documents


def get_node(node: Node | None, *keys: str) -> Node | None:
    for key in keys:
        node = node.get(key) if isinstance(node, dict) else None
    return node


def get_mapping(node: Node | None, *keys: str) -> dict[str, Node]:
    child = get_node(node, *keys)
    return child if isinstance(child, dict) else {}


def get_list(node: Node | None, *keys: str) -> list[Node]:
    """A single value counts as a list of one."""
    child = get_node(node, *keys)
    if child is None or (isinstance(child, Entry) and not child.text):
        return []
    return child if isinstance(child, list) else [child]


def get_entry(node: Node | None, *keys: str) -> Entry | None:
    """None for a missing, null or empty scalar."""
    child = get_node(node, *keys)
    return child if isinstance(child, Entry) and child.text else None


def get_text(node: Node | None, *keys: str) -> str:
    entry = get_entry(node, *keys)
    return entry.text if entry else ""


def get_flag(node: Node | None, *keys: str, default: bool = False) -> bool:
    text = get_text(node, *keys).lower()
    return text in ("true", "yes", "on") if text else default


def iter_entries(node: Node | None) -> Iterator[Entry]:
    if isinstance(node, Entry):
        yield node
    elif node:
        for child in node.values() if isinstance(node, dict) else node:
            yield from iter_entries(child)


def map_entries(function: Callable[[Entry], Entry], node: Node) -> Node:
    if isinstance(node, Entry):
        return function(node)
    if isinstance(node, list):
        return [map_entries(function, child) for child in node]
    return {key: map_entries(function, child) for key, child in node.items()}


def merge_nodes(base: Node | None, overlay: Node, *, merge_named_items: bool = False) -> Node:
    """Merge mappings recursively. With `merge_named_items`, also list items of the same `name`."""
    if isinstance(base, dict) and isinstance(overlay, dict):
        base = {
            key: child for key, child in base.items() if REPLACEMENT_PREFIX + key not in overlay
        }
        return base | {
            key: merge_nodes(base.get(key), child, merge_named_items=merge_named_items)
            for key, child in overlay.items()
        }
    if merge_named_items and isinstance(base, list) and isinstance(overlay, list):
        named = [{get_text(item, "name"): item for item in items} for items in (base, overlay)]
        if not any("" in items for items in named):
            return list(get_mapping(merge_nodes(*named, merge_named_items=True)).values())
    return overlay


class _TreeBuilder:
    """Builds from parser events, because `yaml.compose` cannot limit depth or alias expansion."""

    def __init__(self, text: str, path: str, unique_keys: bool) -> None:
        self._events: Iterator[yaml.Event] = yaml.parse(
            text, Loader=getattr(yaml, "CBaseLoader", yaml.BaseLoader)
        )
        self._lines = text.split("\n")
        self._path = path
        self._unique_keys = unique_keys
        self._anchors: dict[str, tuple[Node, int]] = {}
        self._node_count = 0
        self._last_tag: str | None = None
        self._max_nodes = min(_MAX_NODES, 10_000 + 10 * len(text))

    def iter_documents(self) -> Iterator[Node]:
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                yield self._build_node(next(self._events), 0)

    def _build_node(self, event: yaml.Event, depth: int) -> Node:
        location = Location(self._path, event.start_mark.line + 1 if event.start_mark else 0)
        initial_count = self._node_count
        self._node_count += 1
        if depth > _MAX_DEPTH:
            raise InputError(f"{self._path} is nested over {_MAX_DEPTH} levels deep")
        node: Node
        if isinstance(event, yaml.ScalarEvent):
            is_null = not event.style and _NULL.fullmatch(event.value)
            if event.style in ("|", ">"):  # a block scalar's text starts on the next line
                location = location._replace(line=location.line + 1)
            end_line = event.end_mark.line + 1 if event.end_mark else 0
            lines = self._lines[location.line - 1 : end_line] if end_line > location.line else []
            node = Entry("", "" if is_null else event.value, location, source_text="\n".join(lines))
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise InputError(f"{location}: the alias has no anchor before it")
            node, expanded_size = self._anchors[event.anchor]
            self._node_count += expanded_size
            if self._node_count > self._max_nodes:
                raise InputError(f"{self._path} expands to too many properties")
            return node
        elif isinstance(event, yaml.SequenceStartEvent):
            node = list(self._iter_children(depth))
        else:
            node = self._build_mapping(self._iter_children(depth), location)
        if anchor := getattr(event, "anchor", None):
            self._anchors[anchor] = node, self._node_count - initial_count
        return node

    def _iter_children(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            child = self._build_node(event, depth + 1)
            self._last_tag = getattr(event, "tag", None)
            yield child

    def _build_mapping(self, children: Iterator[Node], location: Location) -> dict[str, Node]:
        inherited: dict[str, Node] = {}
        mapping: dict[str, Node] = {}
        for key in children:
            value = next(children)
            if not isinstance(key, Entry):
                raise InputError(f"{location}: a key is not plain text; is the file a template?")
            if self._unique_keys and key.text in mapping:
                raise InputError(f"{key.location}: {key.text[:40]} is given twice")
            if self._last_tag in ("!reset", "!override"):
                mapping[REPLACEMENT_PREFIX + key.text] = []
            if self._last_tag == "!reset":
                continue
            if key.text == "<<":
                for source in reversed(get_list(value)):
                    inherited |= get_mapping(source)
            else:
                if isinstance(value, Entry):
                    value = Entry(
                        key.text, value.text, value.location, source_text=value.source_text
                    )
                mapping[key.text] = value
        # The mapping's own keys come first, since its first entry gives its location.
        return mapping | inherited | mapping if inherited else mapping
