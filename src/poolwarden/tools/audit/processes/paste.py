"""The application and the server settings in a PasteDeploy file."""

import re
from typing import NamedTuple

from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.parsers.ini import parse_python_ini
from poolwarden.tools.audit.processes.container_files import ContainerFiles
from poolwarden.tools.common.errors import InputError

_MAX_SECTIONS = 500
_FACTORY_OPTIONS = ("use", "paste.app_factory", "paste.composite_factory")


class PasteFile(NamedTuple):
    modules: list[str]
    """Those that hold the factories of its applications."""
    server: dict[str, Entry] | None
    """The options in `[server:main]`. None if the file was not found."""


def read_paste_file(reference: str, container: ContainerFiles, depth: int = 0) -> PasteFile:
    """`reference` is `[config:]FILE[#NAME]`."""
    source = container.read_file(reference.removeprefix("config:").partition("#")[0])
    if source is None:
        return PasteFile([], None)
    modules, server, parents = [], {}, set()
    sections = parse_python_ini(source)
    if len(sections) > _MAX_SECTIONS:
        raise InputError(f"{source.location.path}: it has over {_MAX_SECTIONS} sections")
    for section in sections:
        if section.name == "server:main":
            server = {entry.name: entry for entry in section.entries}
        elif section.name.startswith(("app:", "composite:")):
            for text in (e.text for e in section.entries if e.name in _FACTORY_OPTIONS):
                if text.startswith("config:"):
                    parents.add(text)
                elif text.startswith("egg:"):
                    modules += _find_entry_points(text.removeprefix("egg:"), container)
                elif ":" in text:
                    modules.append(text.removeprefix("call:").partition(":")[0])
    for parent in sorted(parents)[:3] if depth < 3 else ():
        modules += read_paste_file(parent, container, depth + 1).modules
    return PasteFile(modules, server)


def _find_entry_points(reference: str, container: ContainerFiles) -> list[str]:
    """The module of `DISTRIBUTION[#NAME]`, or else the package that is named like it."""
    distribution, _, name = reference.partition("#")
    pattern = rf"(?s)paste\.app_factory.{{0,500}}?\b{re.escape(name or 'main')}\W+([\w.]+):"
    sources = map(container.read_file, ("pyproject.toml", "setup.cfg", "setup.py"))
    modules = [m for source in sources if source for m in re.findall(pattern, source.text)]
    return modules or [distribution.lower().replace("-", "_")]
