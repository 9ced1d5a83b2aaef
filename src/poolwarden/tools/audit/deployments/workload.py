"""What every deployment format is read into."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Literal

from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.environment import Environment
from poolwarden.tools.audit.parsers.yaml_tree import Node, get_entry, get_list, get_node, get_text
from poolwarden.tools.audit.settings import Location, Setting, Unknown
from poolwarden.tools.common.errors import InputError

_MAX_GAP = 10_000


@dataclass(frozen=True)
class Build:
    dockerfile: Path
    context: Path
    target: str = ""
    arguments: tuple[Entry, ...] = ()


@dataclass(frozen=True)
class Workload:
    """One container or process type, and its replicas."""

    name: str
    location: Location
    instances: Setting
    surge: Entry | None
    """Extra instances in a deploy, as a count or a percentage. None if the format has no rule."""
    environment: Environment = field(default_factory=Environment)
    image: str = ""
    build: Build | None = None
    entrypoint: tuple[Entry, ...] | None = None
    command: tuple[Entry, ...] | None = None
    """None inherits the image's."""
    source_directory: Path | None = None
    """The code of a workload that has no image."""
    mounts: Mapping[str, Path | Entry] = field(default_factory=dict)
    """By container path: a file or directory in the source tree, or inline text."""
    hostnames: tuple[str, ...] = ()
    dependencies: tuple[str, ...] = ()
    command_uncertainty: str = ""
    """Why the command may not be the image's."""
    origin: Literal["own", "assumed", "unknown"] = "unknown"
    """Whether it runs the repository's code. `ImageMatcher` sets it."""
    server_names: tuple[str, ...] = ()
    """The hostnames of the database servers and PgBouncers in its stack."""
    profiles: tuple[str, ...] = ()
    """It starts only if one of these is enabled. Empty if it always starts."""
    is_preparation: bool = False
    """Other workloads start only after it has exited."""
    is_compose_service: bool = False

    @property
    def image_name(self) -> str:
        """`postgres` for `docker.io/library/postgres:18`."""
        return get_image_name(self.image)


@dataclass(frozen=True)
class Stack:
    """The workloads that are deployed together."""

    name: str
    workloads: Sequence[Workload]
    is_development: bool = False
    is_cluster: bool = False
    unknowns: Sequence[Unknown] = ()

    @property
    def can_name_builds(self) -> bool:
        """Compose ties an image to its Dockerfile, so one with no `build` is a third party's."""
        return any(workload.is_compose_service for workload in self.workloads[:1])


def get_image_name(image: str) -> str:
    return image.lower().partition("@")[0].rpartition("/")[2].partition(":")[0]


def read_count(node: Node | None, name: str, default: int, location: Location) -> Setting:
    entry = get_entry(node, name)
    return (
        entry.parse_count_or_unknown() if entry else Setting.create_default(name, default, location)
    )


def read_words(node: Node | None, key: str) -> tuple[Entry, ...] | None:
    """A command, as a list of words or as one string that is split as a shell would."""
    value = get_node(node, key)
    if isinstance(value, Entry) and value.text:
        try:
            words = shlex.split(value.text)
        except ValueError:
            raise InputError(f"{value.location}: {key} has an unclosed quotation mark") from None
        if "&&" in words and words[1] != "-c":
            script = _locate_words([value.text], value)
            return replace(value, text="sh"), replace(value, text="-c"), *script
        return tuple(_locate_words(words, value))
    if isinstance(value, list):
        items = (item for item in get_list(value) if isinstance(item, Entry))
        return tuple(word for item in items for word in _locate_words([item.text], item))
    return None


def _locate_words(words: Sequence[str], value: Entry) -> Iterator[Entry]:
    """Give each word its own line. A script gets a line continuation wherever YAML folded it."""
    offset, line = 0, value.location.line

    def find_line(token: str) -> int:
        nonlocal offset, line
        if (index := value.source_text.find(token, offset, offset + _MAX_GAP)) >= 0:
            line += value.source_text.count("\n", offset, index)
            offset = index + len(token)
        return line

    for word in words:
        tokens = re.findall(r"(\s*+)(\S+)", word) if value.source_text else []
        lines = [find_line(token) for _, token in tokens] or [line]
        if len(tokens) > 1:
            word = tokens[0][1] + "".join(
                gap + " \\\n " * (0 if "\n" in gap else end - start) + token
                for (gap, token), (start, end) in zip(tokens[1:], pairwise(lines), strict=True)
            )
        location = value.location._replace(line=lines[0])
        yield replace(value, text=word, location=location, source_text="")


def read_variable_list(node: Node | None) -> list[Entry]:
    """Variables with literal values, from a mapping or a list of `name` and `value` items."""
    items = (
        node.items()
        if isinstance(node, dict)
        else ((get_text(i, "name"), i) for i in get_list(node))
    )
    variables = []
    for name, item in items:
        value = item if isinstance(item, Entry) else get_node(item, "value")
        if name and isinstance(value, Entry):
            variables.append(replace(value, name=name, may_be_secret=True))
    return variables
