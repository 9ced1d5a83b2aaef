"""postgresql.conf, and the files that it includes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from poolwarden.tools.audit.entries import Entry, report_misspellings
from poolwarden.tools.audit.file_access import allow_include
from poolwarden.tools.audit.parsers.ini import iter_lines, read_source
from poolwarden.tools.audit.settings import (
    UNLIMITED,
    Diagnostics,
    Location,
    ServerSettings,
    Setting,
)
from poolwarden.tools.common.errors import InputError

DEFAULTS = {
    "max_connections": 100,
    "superuser_reserved_connections": 3,
    "reserved_connections": 0,
    "statement_timeout": UNLIMITED,
    "idle_in_transaction_session_timeout": UNLIMITED,
    "transaction_timeout": UNLIMITED,
    "idle_session_timeout": UNLIMITED,
}
# The server's whole grammar: a name, an optional =, a quoted or bare value, and a comment.
_LINE = re.compile(r"([\w.$]++)\s*+=?+\s*+(?:'((?:[^'\\]|\\.|'')*+)'|([^\s'#]++))\s*+(?:#.*)?")
_INCLUDE_DIRECTIVES = ("include", "include_if_exists", "include_dir")
_MAX_INCLUDE_DEPTH = 10  # The server's own limit.


def read_postgresql_files(paths: Sequence[Path], diagnostics: Diagnostics) -> ServerSettings:
    # As in the server, the last assignment applies, and ALTER SYSTEM's file is read last.
    paths = sorted(
        paths, key=lambda p: (p.name == "postgresql.auto.conf", p.name != "postgresql.conf")
    )
    entries: dict[str, Entry] = {}
    for path in paths:
        source = read_source(path)
        file_entries = read_postgresql_entries(source, diagnostics)
        if not file_entries and not path.name.startswith("postgresql."):
            raise InputError(f"{path} has no PostgreSQL connection or timeout settings")
        # A file of comments means the defaults. An empty file is probably a failed copy.
        if path.name != "postgresql.auto.conf" and not source.text.strip():
            raise InputError(f"{path} is empty")
        entries |= file_entries
    return build_postgresql(entries, Location(str(paths[0])), has_file=True)


def build_postgresql(
    entries: Mapping[str, Entry], origin: Location, *, has_file: bool
) -> ServerSettings:
    def get_setting(name: str) -> Setting:
        if name not in entries:
            return Setting.create_default(name, DEFAULTS[name], origin)
        entry = entries[name]
        return entry.parse_duration("ms") if name.endswith("timeout") else entry.parse_count()

    def get_timeout(*names: str) -> Setting | None:
        timeout = min(map(get_setting, names), key=lambda setting: setting.value)
        return timeout if has_file or timeout.value != UNLIMITED else None

    reserved_names = ("superuser_reserved_connections", "reserved_connections")
    return ServerSettings(
        "postgresql",
        get_setting("max_connections"),
        int(sum(get_setting(name).value for name in reserved_names)),
        get_timeout("statement_timeout", "transaction_timeout"),
        get_timeout("idle_in_transaction_session_timeout", "transaction_timeout"),
        get_timeout("idle_session_timeout"),
    )


def read_postgresql_entries(
    source: Entry,
    diagnostics: Diagnostics,
    cache: dict[Path, dict[str, Entry]] | None = None,
    depth: int = 0,
) -> dict[str, Entry]:
    cache = {} if cache is None else cache
    path = Path(source.location.path)
    if depth > _MAX_INCLUDE_DEPTH:
        raise InputError(f"{path}: includes are circular, or over {_MAX_INCLUDE_DEPTH} levels deep")
    entries = {}
    for entry in _iter_entries(source, diagnostics):
        if entry.name not in _INCLUDE_DIRECTIVES:
            entries[entry.name] = entry
            continue
        target = path.parent / entry.text
        if not target.exists():
            if entry.name != "include_if_exists":
                diagnostics.add_unknown(f"the included {entry.text} was not found", entry.location)
            continue
        for file in sorted(target.glob("[!.]*.conf")) if entry.name == "include_dir" else [target]:
            allow_include(path, file)
            if (key := file.resolve()) not in cache:
                cache[key] = read_postgresql_entries(
                    read_source(file), diagnostics, cache, depth + 1
                )
            entries |= cache[key]
    return entries


def _iter_entries(source: Entry, diagnostics: Diagnostics) -> Iterator[Entry]:
    others: dict[str, Entry] = {}
    for line in iter_lines(source):
        if not (match := _LINE.fullmatch(line.text)):
            raise InputError(
                f"{line.location}: not `name = value` (a value with spaces needs single quotes)"
            )
        entry = Entry(match[1].lower(), match[3] or match[2], line.location)
        if entry.name in DEFAULTS or entry.name in _INCLUDE_DIRECTIVES:
            yield entry
        elif len(others) < 1000:
            others[entry.name] = entry
    report_misspellings(others.values(), DEFAULTS, "PostgreSQL", diagnostics)
