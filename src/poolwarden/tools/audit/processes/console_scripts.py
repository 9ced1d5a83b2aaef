"""The executables that a project's packaging metadata declares."""

import re
from pathlib import Path

from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.processes.container_files import ContainerFiles
from poolwarden.tools.audit.settings import Location
from poolwarden.tools.audit.source_tree import SourceTree, count_common_parts
from poolwarden.tools.common.toml import parse_toml

_MAX_PROJECTS = 30


def find_console_script(name: str, container: ContainerFiles) -> str:
    """The module of an entry point in the nearest pyproject.toml, setup.cfg or setup.py with it."""
    paths = container.tree.match_files(r"setup\.cfg|setup\.py|pyproject\.toml")
    paths.sort(key=lambda path: (-count_common_parts(path, container.directory), len(path.parts)))
    for path in paths[:_MAX_PROJECTS]:
        if name not in (text := container.tree.read_text(path)):
            continue
        if path.suffix != ".toml":
            scripts = text.partition("console_scripts")[2]
            if match := re.search(rf"[\s\"']{re.escape(name)} *= *([\w.]+):", scripts):
                return match[1]
        elif script := _read_script(path, text, name, container.tree, "project", "tool.poetry"):
            return script.partition(":")[0]
    return ""


def find_pipenv_script(name: str, container: ContainerFiles) -> Entry | None:
    path = container.find_file("./Pipfile")
    if not isinstance(path, Path):
        return None
    text = container.tree.read_text(path)
    if command := _read_script(path, text, name, container.tree, ""):
        line = text.count("\n", 0, max(0, text.find(command))) + 1
        return Entry(name, command, Location(str(path), line))
    return None


def _read_script(path: Path, text: str, name: str, tree: SourceTree, *tables: str) -> str:
    """The value of `name` in the `scripts` table under one of `tables`."""
    with tree.isolate_errors(path):
        document = parse_toml(text, path)
        for table in tables:
            node: object = document
            for key in filter(None, (*table.split("."), "scripts", name)):
                node = node.get(key) if isinstance(node, dict) else None
            if isinstance(node, str):
                return node
    return ""
