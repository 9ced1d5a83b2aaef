"""Samples PostgreSQL over one read-only connection."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Final

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import namedtuple_row

from poolwarden.drivers.postgresql.application_name import PREFIX
from poolwarden.tools.common.errors import InputError, ServerFull
from poolwarden.tools.doctor.collectors.budgets import (
    BudgetSample,
    combine_budget_samples,
    read_budgets,
)
from poolwarden.tools.doctor.collectors.postgresql_sessions import read_sessions
from poolwarden.tools.doctor.collectors.sampling import take_samples
from poolwarden.tools.doctor.server_findings import POOLER_REFUSAL
from poolwarden.tools.doctor.session_time import is_maintenance
from poolwarden.tools.doctor.views import Address, Sample, Server, Session, Slots, State

_APPLICATION_NAME: Final = "poolwarden doctor"
_MIN_SAMPLE_INTERVAL: Final = 0.05
_MAX_TIMEOUT: Final = 3600
_TRANSACTION_TIMEOUT: Final = "transaction_timeout"  # from PostgreSQL 17
_TIMEOUTS: Final = (
    "statement_timeout",
    "idle_in_transaction_session_timeout",
    _TRANSACTION_TIMEOUT,
)
# libpq reports no SQLSTATE for a refused connection, only the message.
_NO_SLOT: Final = re.compile(
    f"too many clients|too many connections|remaining connection slots|{POOLER_REFUSAL.pattern}"
)

# The settings are local to the transaction, so that none stays on a pooler's server connection.
_BEGIN_SQL: Final = """
SELECT pg_catalog.set_config('statement_timeout', %s, true) AS timeout,
       pg_catalog.set_config('search_path', 'pg_catalog', true) AS path,
       pg_catalog.to_char(pg_catalog.now() AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:MI:SS.US+00')
         AS started_at
"""
_SETTINGS_SQL: Final = """
SELECT current_user AS role, current_database() AS database,
       split_part(current_setting('server_version'), ' ', 1) AS version,
       current_setting('max_connections')::int AS max_connections,
       current_setting('superuser_reserved_connections')::int
         + coalesce(current_setting('reserved_connections', true)::int, 0) AS reserved,
       pg_has_role('pg_read_all_stats', 'USAGE') AS is_privileged,
       ARRAY(SELECT name FROM pg_settings WHERE name = ANY(%(names)s)) AS supported_timeouts,
       ARRAY(SELECT name FROM pg_settings
             WHERE name = ANY(%(names)s) AND reset_val <> '0'
               AND source NOT IN ('user', 'database', 'database user', 'client')) AS timeouts
"""
_LIMITS_SQL: Final = """
SELECT 'role' AS scope, rolname AS name, rolconnlimit AS connection_limit FROM pg_roles
WHERE rolconnlimit >= 0 AND NOT rolsuper
UNION ALL SELECT 'database', datname, datconnlimit FROM pg_database WHERE datconnlimit >= 0
"""
_OVERRIDES_SQL: Final = """
SELECT coalesce(rolname, '') AS role, coalesce(datname, '') AS database,
       split_part(item, '=', 1) AS name, split_part(item, '=', 2) AS value
FROM pg_db_role_setting CROSS JOIN unnest(setconfig) AS item
LEFT JOIN pg_roles ON pg_roles.oid = setrole LEFT JOIN pg_database ON pg_database.oid = setdatabase
WHERE split_part(item, '=', 1) = ANY(%(names)s)
"""
# On managed services, the administrator is a member of the provider's role and not a superuser.
_ADMINISTRATORS_SQL: Final = """
WITH privileged AS MATERIALIZED (
  SELECT oid FROM pg_roles WHERE rolsuper OR rolname IN (
    'pg_signal_backend', 'rds_superuser', 'cloudsqlsuperuser', 'azure_pg_admin'))
SELECT rolname FROM pg_roles AS login
WHERE rolname = ANY(%s) AND (rolsuper OR rolcreaterole OR rolreplication
  OR EXISTS (SELECT FROM privileged WHERE pg_has_role(login.oid, privileged.oid, 'MEMBER')))
"""


def sample_server(url: str, timeout: float, duration: float) -> Server:
    with connect(url, timeout, duration) as conn:
        try:
            return _sample_connection(conn, min(timeout, _MAX_TIMEOUT), duration)
        except psycopg.Error as error:
            raise InputError(f"cannot read the server's sessions: {error}") from None


def connect(url: str, timeout: float, duration: float, **overrides: Any) -> psycopg.Connection[Any]:
    try:
        conninfo_to_dict(url)
    except psycopg.Error as error:
        # libpq quotes the text that it cannot parse, which may be part of the password.
        unknown = re.search(r'query parameter: "(\w+)"', str(error))
        problem = f"has an unknown parameter, {unknown[1]}" if unknown else "cannot be parsed"
        raise InputError(f"the server's URL {problem}") from None
    try:
        return psycopg.connect(
            url,
            # Longer than the caller's bound, whose error names --timeout.
            connect_timeout=math.ceil(min(timeout + duration, _MAX_TIMEOUT)) + 1,
            application_name=_APPLICATION_NAME,
            client_encoding="utf8",
            prepare_threshold=None,
            row_factory=namedtuple_row,
            **overrides,
        )
    except psycopg.Error as error:
        message = str(error).partition("\n")[0].removeprefix("connection failed: ")
        if _NO_SLOT.search(str(error)):
            raise ServerFull(message) from None
        raise InputError(f"cannot connect: {message}") from None


def _sample_connection(conn: psycopg.Connection[Any], timeout: float, duration: float) -> Server:
    conn.read_only = True

    @contextmanager
    def begin_transaction() -> Iterator[str]:
        """pg_stat_activity is constant within a transaction, so each sample needs its own."""
        with conn.transaction():
            yield (
                conn.execute(_BEGIN_SQL, [str(math.ceil(timeout * 1000))]).fetchall()[0].started_at
            )

    with begin_transaction():
        names = {"names": list(_TIMEOUTS)}
        settings = conn.execute(_SETTINGS_SQL, names).fetchall()[0]
        overrides = conn.execute(_OVERRIDES_SQL, names).fetchall()
        limits = conn.execute(_LIMITS_SQL).fetchall()
        has_budgets = bool(read_budgets(conn))

    def read_sample() -> tuple[str, BudgetSample, Sample]:
        with begin_transaction() as started_at:
            return started_at, read_budgets(conn) if has_budgets else {}, read_sessions(conn)

    samples, sample_duration = take_samples(read_sample, duration, _MIN_SAMPLE_INTERVAL)
    sampled_at, _, sessions = samples[-1]
    clients = [session for session in sessions if not session.worker]
    with begin_transaction():
        roles = conn.execute(_ADMINISTRATORS_SQL, [list({s.user for s in clients})]).fetchall()
    used = Counter(("role", s.user) for s in clients)
    used += Counter(("database", s.database) for s in clients)
    hidden_count = sum(session.state is State.HIDDEN for session in clients)
    return Server(
        "postgresql",
        f"PostgreSQL {settings.version}",
        settings.role,
        settings.database,
        sessions,
        Slots("server", "", len(clients), settings.max_connections, settings.reserved),
        tuple(Slots(scope, name, used[scope, name], limit) for scope, name, limit in limits),
        earlier_samples=tuple(sample for _, _, sample in samples[:-1]),
        sample_duration=sample_duration,
        sampled_at=sampled_at,
        hidden_count=hidden_count,
        # A role sees its own sessions, so it needs the grant only if there are others.
        missing_grants=("pg_read_all_stats",)
        if hidden_count and not settings.is_privileged
        else (),
        missing_timeouts=tuple(_find_missing_timeouts(clients, settings, overrides)),
        administrator_roles=frozenset(row.rolname for row in roles),
        supports_transaction_timeout=_TRANSACTION_TIMEOUT in settings.supported_timeouts,
        budgets=combine_budget_samples([budgets for _, budgets, _ in samples]),
        address=_get_address(conn),
    )


def _get_address(conn: psycopg.Connection[Any]) -> Address:
    parameters = conn.info.get_parameters()
    sslmode = parameters.get("sslmode", "prefer")
    return Address(conn.info.host, conn.info.port, sslmode, parameters.get("sslrootcert", ""))


def _find_missing_timeouts(
    clients: Sequence[Session], settings: Any, overrides: Sequence[Any]
) -> Iterator[tuple[str, str]]:
    """Yield (setting, role) for each role whose statements or idle transactions have no limit."""
    values = {(row.role, row.database, row.name): row.value for row in overrides}

    def is_set(name: str, role: str, database: str) -> bool:
        scopes = ((role, database), (role, ""), ("", database), ("", ""))
        value = next((values[*scope, name] for scope in scopes if (*scope, name) in values), None)
        return name in settings.timeouts if value is None else bool(re.search("[1-9]", value))

    logins = {
        (session.user, session.database)
        for session in clients
        if not session.application.startswith((PREFIX, _APPLICATION_NAME))
        and not is_maintenance(session)
    }
    missing = set()
    for role, database in logins:
        unset = {name for name in settings.supported_timeouts if not is_set(name, role, database)}
        # transaction_timeout covers both of the others, and is optional where they are set.
        is_covered = _TRANSACTION_TIMEOUT in set(settings.supported_timeouts) - unset
        if unset - {_TRANSACTION_TIMEOUT} and not is_covered:
            missing |= {(role, name) for name in unset}
    return ((name, role) for role, name in sorted(missing))
