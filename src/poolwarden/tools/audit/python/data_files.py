"""Reads the YAML, TOML, JSON and INI files that Python settings load from the repository."""

import configparser
import json
import re
import tomllib
from functools import lru_cache
from itertools import count
from pathlib import Path

import yaml

from poolwarden.tools.audit.file_access import read_file
from poolwarden.tools.audit.parsers.yaml_tree import parse_yaml
from poolwarden.tools.audit.python.values import (
    Unresolved,
    Value,
    create_dictionary,
    create_unresolved,
    is_constant,
    iter_options,
    merge_values,
)
from poolwarden.tools.audit.settings import Location
from poolwarden.tools.audit.source_tree import SourceTree
from poolwarden.tools.audit.targets import UNRESOLVED
from poolwarden.tools.common.errors import InputError

_MAX_LENGTH = 50_000
_MAX_ITEMS = 5_000
_SLOW_SYNTAX = re.compile(r"(?m)^(?:[^.=:,\n]*+\.){100}|(?<![ \t])[ \t]{500}")
"""The cost of a dotted key in `tomllib`, and of spaces in `configparser`, is quadratic."""
_INI_REFERENCE = re.compile(r"%\(([^()]++)\)s")
_DIRECTORY_REASON = re.compile(r"it comes from (?:__file__|pathlib\.|os\.path\.|os\.getcwd)")
"""An unresolved directory does not matter, because the file is found by its path's suffix."""


def select_file_names(name: Value) -> list[Value]:
    """The options of a path that are strings, or unresolved in more than their directory."""
    return [
        option
        for option in iter_options(name)
        if isinstance(option.data, str)
        or (isinstance(option.data, Unresolved) and not _DIRECTORY_REASON.match(option.data.reason))
    ]


def read_data_file(name: Value, tree: SourceTree) -> Value:
    """The content of the file whose path is `name`."""
    contents = [
        _read_content(option.data, option.location, tree)
        if isinstance(option.data, str)
        else option
        for option in select_file_names(name)
    ]
    return merge_values(contents or [create_unresolved("its file was not found", name.location)])


def _read_content(name: str, location: Location, tree: SourceTree) -> Value:
    path = tree.find_file(name, Path(location.path))
    if path is None or UNRESOLVED in path.name:
        return create_unresolved("it comes from a file that is not in the repository", location)
    try:
        text = read_file(path)
        content = _convert_data(_parse_text(text, path.suffix), path, text, 0, count())
    except InputError, ValueError, RecursionError, yaml.YAMLError, configparser.Error:
        return create_unresolved(f"{path} is invalid or too large", location)
    if path.name in tree.mentioned_file_names:
        reason = f"a deployment file may replace {path}"
        return merge_values([content, create_unresolved(reason, content.location)])
    return content


@lru_cache(maxsize=64)
def _parse_text(text: str, suffix: str) -> object:
    if len(text) > _MAX_LENGTH or _SLOW_SYNTAX.search(text):
        raise ValueError("the file or one of its keys is too long")
    if suffix in (".yml", ".yaml"):
        parse_yaml(text, Path())  # enforces the limits on depth and alias expansion
        return yaml.safe_load(text)
    if suffix in (".toml", ".json"):
        return (tomllib.loads if suffix == ".toml" else json.loads)(text)
    parser = configparser.ConfigParser()
    parser.read_string(text)
    _check_references(parser)
    return {name: dict(section) for name, section in parser.items()}


def _check_references(parser: configparser.ConfigParser) -> None:
    """Nested `%(name)s` references expand exponentially, so they are counted beforehand."""
    counter = count()
    for section in parser:
        pending = [text for _, text in parser.items(section, raw=True)]
        while pending:
            for name in _INI_REFERENCE.findall(pending.pop()):
                if next(counter) > _MAX_ITEMS:
                    raise ValueError("the file has too many references")
                pending.append(parser.get(section, name, raw=True, fallback=""))


def _convert_data(data: object, path: Path, text: str, offset: int, counter: count[int]) -> Value:
    """The parsers give no positions, so each key is searched for after its parent's `offset`."""
    if next(counter) > _MAX_ITEMS:  # YAML aliases can expand exponentially
        raise ValueError("the file has too many items")
    location = Location(str(path), text.count("\n", 0, offset) + 1)
    if isinstance(data, dict):
        items = {
            str(key): _convert_data(
                item, path, text, max(offset, text.find(str(key), offset)), counter
            )
            for key, item in data.items()
        }
        return Value(create_dictionary(items), location)
    if isinstance(data, list):
        return Value([_convert_data(item, path, text, offset, counter) for item in data], location)
    if is_constant(data) and not re.search(r"\$\{|^@\w+ ", str(data)):
        return Value(data, location)
    return create_unresolved("its value is a template or has an unsupported type", location)
