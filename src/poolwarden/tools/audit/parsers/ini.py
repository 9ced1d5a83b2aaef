"""The INI dialects of PgBouncer, MySQL, uWSGI, supervisord and PasteDeploy.

`ConfigParser` reports no line numbers, joins indented lines, merges repeated sections and quotes
passwords in its errors, so only its patterns are used.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from configparser import RawConfigParser
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.file_access import allow_include, read_file
from poolwarden.tools.audit.settings import Diagnostics, Location
from poolwarden.tools.common.errors import InputError

_MAX_INCLUDES = 100
_MAX_VALUE_LENGTH = 10_000
_INLINE_COMMENT = re.compile(r"\s[;#]")


class Section(NamedTuple):
    name: str
    entries: list[Entry]


def parse_sections(lines: Iterator[Entry], *, allow_no_value: bool = False) -> list[Section]:
    """Sections in file order. A repeated header starts another section."""
    sections: list[Section] = []
    for line in lines:
        if header := RawConfigParser.SECTCRE.match(line.text):
            sections.append(Section(header["header"].strip().lower(), []))
            continue
        name, separator, text = line.text.partition("=")
        if not (sections and name and (separator or allow_no_value)):
            raise InputError(f"{line.location}: not a [section], or a `name = value` inside one")
        sections[-1].entries.append(Entry(name.strip(), text.strip(), line.location))
    return sections


def parse_python_ini(source: Entry) -> list[Section]:
    """ConfigParser's dialect: `:` also separates, and a deeper indentation continues a value."""
    sections: list[Section] = []
    raw_lines, indentation = source.text.split("\n"), 0
    for line in iter_lines(source):
        raw_line = raw_lines[line.location.line - source.location.line]
        depth = len(raw_line) - len(raw_line.lstrip())
        text = _INLINE_COMMENT.split(line.text, maxsplit=1)[0].rstrip()
        if sections and (entries := sections[-1].entries) and depth > indentation:
            joined = f"{entries[-1].text.removesuffix('\\')} {text}".lstrip()
            entries[-1] = replace(entries[-1], text=joined[:_MAX_VALUE_LENGTH])
            continue
        indentation = depth
        if header := RawConfigParser.SECTCRE.match(text):
            sections.append(Section(header["header"].strip().lower(), []))
        elif not sections:
            raise InputError(f"{line.location}: not a [section], or a `name = value` inside one")
        else:
            name, *values = re.split("[=:]", text, maxsplit=1)
            entry = Entry(name.strip().lower(), "".join(values).strip(), line.location)
            sections[-1].entries.append(entry)
    return sections


def iter_lines(source: Entry) -> Iterator[Entry]:
    """The stripped lines of `source`, without blank lines and comments."""
    for offset, raw_line in enumerate(source.text.split("\n")):
        line = raw_line.strip()
        if line and line[0] not in ";#":
            yield Entry("", line, Location(source.location.path, source.location.line + offset))


def read_source(path: Path) -> Entry:
    return Entry(path.name, read_file(path), Location(str(path), 1))


def expand_includes(
    source: Entry, directives: Sequence[str], diagnostics: Diagnostics, included: set[Path]
) -> Iterator[Entry]:
    """The lines of `source` and of the files that it includes, which are added to `included`."""
    directory = Path(source.location.path).parent
    for line in iter_lines(source):
        directive, _, name = line.text.replace("\t", " ").partition(" ")
        if directive not in directives:
            yield line
            continue
        name = name.strip()
        is_expected: Callable[[Path], bool] = (
            Path.is_dir if directive.endswith("dir") else Path.is_file
        )
        # The server resolves the name against its working directory, which no file gives.
        candidates = (directory / name, directory / Path(name).name, Path(name))
        target = next(
            (p for p in candidates if p.is_relative_to(directory) and is_expected(p)), None
        )
        target = target or next(filter(is_expected, candidates), None)
        if target is None:
            diagnostics.add_unknown(f"the included {name} was not found", line.location)
            continue
        for path in sorted(target.glob("*.cnf")) if target.is_dir() else [target]:
            if path.resolve() in included or len(included) > _MAX_INCLUDES:
                raise InputError(
                    f"{path} is included twice, or is one of over {_MAX_INCLUDES} includes"
                )
            included.add(path.resolve())
            allow_include(Path(source.location.path), path)
            yield from expand_includes(read_source(path), directives, diagnostics, included)
