"""Spring's YAML and .properties files, as documents of flat properties."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import javaproperties

from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.file_access import read_file
from poolwarden.tools.audit.parsers.yaml_tree import MAX_DOCUMENTS, Node, parse_yaml
from poolwarden.tools.audit.settings import Location
from poolwarden.tools.common.errors import InputError

type Document = dict[str, Entry]
"""Keyed by canonical name."""

_MAX_CONTINUATIONS = 2000
_MAX_NAME_LENGTH = 500
_CONTINUED_LINES = re.compile(r"\\\n(?:.*\\\n)*+")
# Maven and Gradle substitute `@project.version@` at build time. Until then it is not valid YAML.
_BUILD_TOKEN = re.compile(r"(?<=[:\-,\[] )@[\w.-]+@")


def canonicalize_name(name: str) -> str:
    """Spring's relaxed binding: `maximum-pool-size`, `maximumPoolSize` and `maximum_pool_size`."""
    return name.lower().replace("-", "").replace("_", "")


def read_documents(path: Path) -> list[Document]:
    text = read_file(path)
    if ".properties" not in path.name.lower():
        # Spring rejects a duplicate key.
        nodes = parse_yaml(_BUILD_TOKEN.sub(r"$\g<0>", text), path, unique_keys=True)
        return [flatten_node(node) for node in nodes]
    documents = list(islice(_iter_properties_documents(text, str(path)), MAX_DOCUMENTS + 1))
    if len(documents) > MAX_DOCUMENTS:
        raise InputError(f"{path} has over {MAX_DOCUMENTS} documents")
    return documents


def flatten_node(node: Node) -> Document:
    return {canonicalize_name(entry.name): entry for entry in _iter_properties(node, "")}


def _iter_properties(node: Node, name: str) -> Iterator[Entry]:
    if isinstance(node, Entry):
        yield Entry(name, node.text, node.location)
    elif isinstance(node, dict):
        for key, child in node.items():
            yield from _iter_properties(
                child, (f"{name}.{key}" if name else key)[:_MAX_NAME_LENGTH]
            )
    elif scalars := [item for item in node if isinstance(item, Entry)]:
        # Spring reads a list of profiles or imports like a comma-separated string.
        yield Entry(name, ",".join(item.text[:200] for item in scalars), scalars[0].location)
    else:
        for index, child in enumerate(node):
            yield from _iter_properties(child, f"{name}[{index}]")


def _iter_properties_documents(text: str, path: str) -> Iterator[Document]:
    # The parser's time is quadratic in the line count of one value.
    if any(run[0].count("\n") > _MAX_CONTINUATIONS for run in _CONTINUED_LINES.finditer(text)):
        raise InputError(
            f"{path}: a value is continued over more than {_MAX_CONTINUATIONS:,} lines"
        )
    document: Document = {}
    line = 1
    try:
        for item in javaproperties.parse(text):
            if isinstance(item, javaproperties.KeyValue):
                entry = Entry(item.key, item.value, Location(path, line))
                document[canonicalize_name(item.key)] = entry
            elif item.source.rstrip() in ("#---", "!---"):
                yield document
                document = {}
            line += item.source.count("\n")
    except ValueError:
        raise InputError(
            f"{path}:{line}: a \\u escape is not followed by four hex digits"
        ) from None
    yield document
