"""MySQL's and MariaDB's option files, and the files that they include."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from poolwarden.tools.audit.entries import Entry, report_misspellings
from poolwarden.tools.audit.parsers.ini import expand_includes, parse_sections, read_source
from poolwarden.tools.audit.settings import (
    UNLIMITED,
    Diagnostics,
    Location,
    ServerSettings,
    Setting,
)
from poolwarden.tools.common.errors import InputError

DEFAULTS = {
    "max_connections": 151,
    "max_user_connections": 0,
    "wait_timeout": 28800,
    "max_execution_time": UNLIMITED,
    "max_statement_time": UNLIMITED,
    "idle_transaction_timeout": UNLIMITED,
}
SERVER_GROUP = r"mysqld|server|mariadbd?|client-server|(?:mysqld|mariadbd?)-[\d.]+"
_SIZE_SUFFIXES = {"k": 1024, "m": 1024**2}


def read_mysql_files(paths: Sequence[Path], diagnostics: Diagnostics) -> ServerSettings:
    entries: dict[str, Entry] = {}
    for path in paths:
        source = read_source(path)
        if not re.search(rf"(?im)^[ \t]*(?:\[(?:{SERVER_GROUP})\]|!include)", source.text):
            raise InputError(f"{path} has no [mysqld] section")
        entries |= read_mysql_entries(source, diagnostics)
    return build_mysql(entries, Location(str(paths[0])), has_file=True)


def read_mysql_entries(source: Entry, diagnostics: Diagnostics) -> dict[str, Entry]:
    included = {Path(source.location.path).resolve()}
    lines = expand_includes(source, ("!include", "!includedir"), diagnostics, included)
    entries = {}
    for section in parse_sections(lines, allow_no_value=True):
        if re.fullmatch(SERVER_GROUP, section.name):
            for entry in section.entries:
                name = normalize_option_name(entry.name)
                text = entry.text.partition("#")[0].strip().strip("\"'")
                entries[name] = Entry(name, text, entry.location)
    report_misspellings(list(entries.values())[:1000], DEFAULTS, "MySQL", diagnostics)
    return entries


def normalize_option_name(name: str) -> str:
    return name.lower().replace("-", "_").removeprefix("loose_")


def build_mysql(
    entries: Mapping[str, Entry], origin: Location, *, has_file: bool
) -> ServerSettings:
    def get_count(name: str) -> Setting:
        if (entry := entries.get(name)) is None:
            return Setting.create_default(name, DEFAULTS[name], origin)
        if match := re.fullmatch(r"(\d{1,3})([km])", entry.text.lower()):
            entry = replace(entry, text=str(int(match[1]) * _SIZE_SUFFIXES[match[2]]))
        return entry.parse_count()

    def get_timeout(name: str, unit: str) -> Setting | None:
        return entries[name].parse_duration(unit) if name in entries else None

    limit, user_limit = get_count("max_connections"), get_count("max_user_connections")
    if 0 < user_limit.value < limit.value:
        limit = replace(user_limit, remark="all pools are counted as one user")
    wait_timeout = get_timeout("wait_timeout", "s")
    if has_file and wait_timeout is None:
        wait_timeout = Setting.create_default("wait_timeout", DEFAULTS["wait_timeout"], origin)
    return ServerSettings(
        "mysql",
        limit,
        # The administrator's connection is in addition to max_connections.
        reserved=0,
        statement_timeout=get_timeout("max_statement_time", "s")
        or get_timeout("max_execution_time", "ms"),
        idle_in_transaction_timeout=get_timeout("idle_transaction_timeout", "s"),
        idle_session_timeout=wait_timeout,
    )
