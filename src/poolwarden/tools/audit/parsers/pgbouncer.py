"""pgbouncer.ini, and the files that it includes."""

import functools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from poolwarden.tools.audit.entries import Entry, report_misspellings
from poolwarden.tools.audit.environment import Environment
from poolwarden.tools.audit.parsers.ini import Section, expand_includes, parse_sections
from poolwarden.tools.audit.settings import (
    UNLIMITED,
    Diagnostics,
    Location,
    PgBouncerDatabase,
    PgBouncerSettings,
    Setting,
)
from poolwarden.tools.audit.targets import UNRESOLVED, create_target
from poolwarden.tools.common.errors import InputError

DEFAULTS = {
    "listen_port": 6432,
    "pool_mode": 0,
    "max_client_conn": 100,
    "default_pool_size": 20,
    "min_pool_size": 0,
    "reserve_pool_size": 0,
    "max_db_connections": 0,
    "max_user_connections": 0,
    "max_db_client_connections": 0,
    "max_user_client_connections": 0,
    "client_idle_timeout": UNLIMITED,
    "query_timeout": UNLIMITED,
    "transaction_timeout": UNLIMITED,
    "idle_transaction_timeout": UNLIMITED,
}
_PARAMETER = re.compile(r"(?<!\w)(\w++)\s*+=\s*+(?:'((?:[^']|'')*+)'|(\S*))")
_PARAMETER_NAMES = (*DEFAULTS, "pool_size", "reserve_pool")
_COMMENT = re.compile(r"\s[;#].*")
_MODES = ("session", "transaction", "statement")


class _User(NamedTuple):
    """What an entry under [users] overrides."""

    pool_size: float | None = None
    reserve_pool_size: float | None = None
    max_user_connections: float | None = None
    is_session_mode: bool | None = None


def read_pgbouncer(
    source: Entry, environment: Environment, diagnostics: Diagnostics
) -> PgBouncerSettings:
    included = {Path(source.location.path).resolve()}
    sections = parse_sections(expand_includes(source, ("%include",), diagnostics, included))
    if not {"pgbouncer", "databases"} & {section.name for section in sections}:
        raise InputError(f"{source.location.path} has no [pgbouncer] or [databases] section")
    return build_pgbouncer(sections, Location(source.location.path), environment, diagnostics)


def build_pgbouncer(
    sections: Sequence[Section],
    origin: Location,
    environment: Environment,
    diagnostics: Diagnostics,
) -> PgBouncerSettings:
    return _Builder(sections, origin, environment, diagnostics).build_settings()


class _Builder:
    def __init__(
        self,
        sections: Sequence[Section],
        origin: Location,
        environment: Environment,
        diagnostics: Diagnostics,
    ) -> None:
        self._origin = origin
        self._environment = environment
        self._diagnostics = diagnostics
        self._main: dict[str, Entry] = {}
        named: dict[str, dict[str, Entry]] = {"databases": {}, "users": {}}
        for name, entries in sections:
            if name == "pgbouncer":
                # Each [pgbouncer] header resets every setting to its default.
                self._main = {
                    e.name.lower(): replace(e, name=e.name.lower(), text=_COMMENT.sub("", e.text))
                    for e in entries
                }
            elif name in named:
                named[name] |= {entry.name.strip('"'): entry for entry in entries}
        report_misspellings(self._main.values(), DEFAULTS, "PgBouncer", diagnostics)
        # With no entry, the databases come from another source, and there is at least one.
        self._databases = named["databases"] or {"*": Entry("*", "", origin)}
        self._user_parameters = {
            name: self._parse_parameters("user", entry) for name, entry in named["users"].items()
        }
        self._users = {name: self._read_user(p) for name, p in self._user_parameters.items()}
        # Identical users are counted together, because each database may have thousands.
        self._user_counts = Counter(self._users.values() or [_User()])
        self._sum_pools = functools.cache(self._sum_user_pools)

    def build_settings(self) -> PgBouncerSettings:
        def is_enabled(name: str) -> bool:
            return (
                min(self._get_timeout(n).value for n in (name, "transaction_timeout")) < UNLIMITED
            )

        port = self._get_count("listen_port")
        return PgBouncerSettings(
            int(port.value if port.is_resolved else DEFAULTS["listen_port"]),
            self._get_count("max_client_conn"),
            self._get_timeout("client_idle_timeout"),
            tuple(self._read_database(name, entry) for name, entry in self._databases.items()),
            is_enabled("query_timeout"),
            is_enabled("idle_transaction_timeout"),
            _convert_zero_to_unlimited(self._get_count("max_user_client_connections")),
            tuple(
                (name, _convert_zero_to_unlimited(self._parse_count(entry)))
                for name, parameters in self._user_parameters.items()
                if (entry := parameters.get("max_user_client_connections"))
            ),
            instances=Setting.create_default("instances", 1, self._origin),
        )

    def _read_database(self, name: str, entry: Entry) -> PgBouncerDatabase:
        parameters = self._parse_parameters("database", entry)

        def get_count(main_name: str, *other_names: str) -> Setting:
            own = next((parameters[n] for n in (main_name, *other_names) if n in parameters), None)
            return self._parse_count(own) if own else self._get_count(main_name)

        texts = {key: parameters[key].text for key in ("host", "port", "user") if key in parameters}
        user_count = 1 if "user" in texts else max(1, len(self._users))
        if name == "*":
            message = "* is counted as one database, but each database in use gets its own pools"
            self._diagnostics.add_unknown(message, entry.location)
        if "user" not in texts:
            self._diagnostics.notes.append(
                f"{self._origin.path}: PgBouncer opens a pool for each user who logs in. "
                f"{'One was' if user_count == 1 else f'The {user_count:,} under [users] were'} "
                "counted."
            )
        pool_size = _convert_zero_to_unlimited(get_count("default_pool_size", "pool_size"))
        reserve = int(get_count("reserve_pool_size", "reserve_pool").value)
        mode = parameters.get("pool_mode") or self._main.get("pool_mode")
        total, is_session_mode = self._sum_pools(
            texts.get("user"),
            pool_size.value,
            reserve,
            self._is_session_mode(mode) if mode else True,
        )
        total = min(total, get_count("max_db_connections").value or UNLIMITED)
        client_limit = _convert_zero_to_unlimited(get_count("max_db_client_connections"))
        if total == UNLIMITED:  # each client can then hold a server connection
            total = min(self._get_count("max_client_conn").value, client_limit.value)
        return PgBouncerDatabase(
            name,
            create_target("postgresql", **texts),
            pool_size,
            reserve,
            get_count("min_pool_size"),
            user_count,
            int(total),
            is_session_mode,
            client_limit,
        )

    def _sum_user_pools(
        self, forced_user: str | None, pool_size: float, reserve: int, is_session_mode: bool
    ) -> tuple[float, bool]:
        """The sum of a database's pools, and whether all of them are in session mode."""
        users = self._user_counts
        if forced_user is not None:
            users = Counter([self._users.get(forced_user, _User())])
        user_limit = self._get_count("max_user_connections").value
        total = sum(
            count
            * min(
                (_select_first_set(user.pool_size, pool_size) or UNLIMITED)
                + _select_first_set(user.reserve_pool_size, reserve),
                _select_first_set(user.max_user_connections, user_limit) or UNLIMITED,
            )
            for user, count in users.items()
        )
        return total, all(
            _select_first_set(user.is_session_mode, is_session_mode) for user in users
        )

    def _read_user(self, parameters: Mapping[str, Entry]) -> _User:
        def get_count(name: str) -> float | None:
            return self._parse_count(parameters[name]).value if name in parameters else None

        mode = parameters.get("pool_mode")
        return _User(
            get_count("pool_size"),
            get_count("reserve_pool_size"),
            get_count("max_user_connections"),
            self._is_session_mode(mode) if mode else None,
        )

    def _parse_parameters(self, kind: str, entry: Entry) -> dict[str, Entry]:
        if _COMMENT.sub("", " " + _PARAMETER.sub("", entry.text)).strip():
            raise InputError(
                f"{entry.location}: {kind} {entry.name[:40]} is not a list of name=value pairs"
            )
        text = _COMMENT.sub("", entry.text) if "'" not in entry.text else entry.text
        parameters = {
            name: self._environment.interpolate_entry(
                replace(entry, name=name, text=quoted or bare)
            )
            for name, quoted, bare in _PARAMETER.findall(text)
        }
        report_misspellings(parameters.values(), _PARAMETER_NAMES, "PgBouncer", self._diagnostics)
        return parameters

    def _parse_count(self, entry: Entry) -> Setting:
        setting = self._environment.interpolate_entry(entry).parse_count()
        if setting.is_resolved or entry.name in ("default_pool_size", "pool_size"):
            return setting
        self._diagnostics.add_unknown(
            f"{entry.name} is unknown, so its default was used: {setting.uncertainty}",
            entry.location,
        )
        return Setting.create_default(entry.name, DEFAULTS.get(entry.name, 0), entry.location)

    def _get_count(self, name: str) -> Setting:
        if entry := self._main.get(name):
            return self._parse_count(entry)
        return Setting.create_default(name, DEFAULTS[name], self._origin)

    def _get_timeout(self, name: str) -> Setting:
        entry = (
            self._environment.interpolate_entry(self._main[name]) if name in self._main else None
        )
        if entry and UNRESOLVED not in entry.text:
            return entry.parse_duration("s")
        return Setting.create_default(name, UNLIMITED, self._origin)

    def _is_session_mode(self, entry: Entry) -> bool:
        entry = self._environment.interpolate_entry(entry)
        mode = entry.text.strip().lower()
        if UNRESOLVED in mode:
            self._diagnostics.add_unknown(
                f"pool_mode is unknown: {entry.uncertainty}", entry.location
            )
        elif mode not in _MODES:
            raise entry.create_error(f"is not one of {', '.join(_MODES)}")
        return mode == "session"


def _convert_zero_to_unlimited(setting: Setting) -> Setting:
    if setting.value:
        return setting
    return replace(setting, value=UNLIMITED, remark=setting.remark or "0 means unlimited")


def _select_first_set[T](value: T | None, default: T) -> T:
    return default if value is None else value
