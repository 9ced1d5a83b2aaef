"""PostgreSQL's SQL, for every driver."""

import contextlib
import math
import os
from collections.abc import Collection, Sequence
from random import SystemRandom
from time import monotonic
from typing import Any, Final, cast

from poolwarden.config import UNSET, Config, Fallback
from poolwarden.connections.dialect import Dialect, SessionChangeRisk
from poolwarden.connections.driver_connection import DriverConnection
from poolwarden.connections.server_state import HiddenFunction, ServerState
from poolwarden.diagnosis.evidence import Backend, Capacity, ProbeResult
from poolwarden.drivers.postgresql import catalog, notifications, short_lived
from poolwarden.drivers.postgresql.advisory_locks import AdvisoryBudgetLocks
from poolwarden.drivers.postgresql.application_name import (
    PREFIX,
    PROCESS_PART,
    build_application_name,
)
from poolwarden.drivers.postgresql.detaching import confirm_detachable
from poolwarden.drivers.postgresql.grammar import GRAMMAR, outlasts_transaction
from poolwarden.sql.effects import CALLS_UNKNOWN, NEEDS_RESET, SESSION_SCOPED
from poolwarden.sql.lexer import strip_literals
from poolwarden.sql.redaction import redact_sql
from poolwarden.text import make_printable

_READ_ONLY: Final = "25006"
# SQLSTATE classes: a missing object or privilege, an unsupported feature, a value of another form,
# and an internal error, which CockroachDB reports for some functions that it only declares.
_UNSUPPORTED: Final = ("42", "0A", "22", "XX")
_CONTENTION: Final = ("LWLock", "IO", "BufferPin", "Buffer")
BACKEND_START_SQL: Final = "(extract(epoch FROM backend_start) * 1000000)::bigint"
_INSTANCE: Final = "extract(epoch FROM pg_catalog.pg_postmaster_start_time())::pg_catalog.text"

# The server stops a dead client's query within a second, and drops a vanished one in 45.
_DEAD_CLIENT_SETTINGS: Final = {
    "client_connection_check_interval": 1000,
    "tcp_keepalives_idle": 25,
    "tcp_keepalives_interval": 5,
    "tcp_keepalives_count": 4,
}
# Others wait for a vanished machine's tokens. No keepalive is sent while an answer is on its way,
# so that needs a limit too, and the two can add up: 25 s each.
_DEAD_MEMBER_SETTINGS: Final = _DEAD_CLIENT_SETTINGS | {
    "tcp_keepalives_idle": 10,
    "tcp_keepalives_count": 3,
    "tcp_user_timeout": 25_000,
}

# A session that has taken a role cannot see what its own user's sessions do, not even itself.
_SESSION_PROPERTIES: Final = f"""
SELECT pg_catalog.pg_backend_pid(),
       (SELECT {BACKEND_START_SQL} FROM pg_catalog.pg_stat_get_activity(
            CASE WHEN pg_catalog.set_config('role', 'none', true) IS NOT NULL
                THEN pg_catalog.pg_backend_pid() END)),
       pg_catalog.current_setting('transaction_read_only')::boolean,
       pg_catalog.current_setting('application_name'),
       pg_catalog.max(setting) FILTER (WHERE name = 'statement_timeout')::int,
       coalesce(pg_catalog.array_agg(name) FILTER (WHERE source = 'default'), '{{}}'),
       coalesce(pg_catalog.array_agg(name) FILTER (WHERE source !~ 'client|user|session'), '{{}}'),
       pg_catalog.version() LIKE '%linux%',
       {_INSTANCE},
       pg_catalog.current_database()
FROM pg_catalog.pg_settings WHERE name IN ('statement_timeout',
       'idle_in_transaction_session_timeout',
                                {", ".join(map(repr, _DEAD_MEMBER_SETTINGS))})
"""

# The same columns, from a relative of PostgreSQL that lacks a function above, such as CockroachDB.
_BASIC_SESSION_PROPERTIES: Final = """
SELECT pg_catalog.pg_backend_pid(), NULL,
       pg_catalog.current_setting('transaction_read_only')::boolean,
       pg_catalog.current_setting('application_name'),
       pg_catalog.max(setting) FILTER (WHERE name = 'statement_timeout')::int,
       pg_catalog.array_agg(name) FILTER (WHERE setting = '0'), NULL, false, NULL, NULL
FROM pg_catalog.pg_settings
WHERE name IN ('statement_timeout', 'idle_in_transaction_session_timeout')
"""

# DISCARD ALL, except that prepared statements and cached sequence values stay.
_RESET_TEMPLATE: Final = (
    "SET SESSION AUTHORIZATION DEFAULT; RESET ROLE; {reset_settings}; CLOSE ALL; UNLISTEN *; "
    "DISCARD TEMP; SELECT pg_catalog.pg_advisory_unlock_all(), pg_catalog.setseed({seed!r})"
)
# The transaction has yet to commit, and must do so with the durability that it asked for.
_RESET_ALL_BEFORE_COMMIT: Final = (
    "DO $$DECLARE level text := pg_catalog.current_setting('synchronous_commit'); BEGIN RESET ALL; "
    "PERFORM pg_catalog.set_config('synchronous_commit', level, true); END$$"
)
# What a pooler has set on the session, which RESET ALL would undo.
_SESSION_SETTINGS: Final = (
    "SELECT name, pg_catalog.current_setting(name) FROM pg_catalog.pg_settings "
    "WHERE source = 'session' AND name NOT LIKE 'transaction%'"
)
_TRACKED_SETTINGS: Final = (
    "SELECT name, pg_catalog.current_setting(name) FROM pg_catalog.unnest("
    "ARRAY['TimeZone', 'DateStyle', 'client_encoding', 'application_name']) AS name"
)
_CLASSIFICATION_TTL: Final = 5.0
_MAX_CLASSIFICATIONS: Final = 1000
_random: Final = SystemRandom()

_ACTIVITY: Final = """
WITH RECURSIVE chain(pid, blockers) AS (
    SELECT pid, CASE WHEN wait_event_type = 'Lock' OR state IS NULL
                     THEN pg_catalog.pg_blocking_pids(pid) ELSE '{{}}' END
    FROM pg_catalog.pg_stat_activity WHERE pid = ANY('{{{pids}}}'::int[])
  UNION
    SELECT blocker, pg_catalog.pg_blocking_pids(blocker) FROM chain, pg_catalog.unnest(blockers)
        AS blocker
)
SELECT pid, blockers::pg_catalog.oid[], state, extract(epoch
       FROM pg_catalog.now() - state_change)::pg_catalog.float8,
       wait_event_type, wait_event,
       pg_catalog.concat_ws(' ', usename, nullif(application_name, ''),
           'from ' || pg_catalog.host(client_addr)), query
FROM chain LEFT JOIN pg_catalog.pg_stat_activity USING (pid)
"""

# The tightest of the server's, the role's and the database's limits.
_CAPACITY: Final = f"""
WITH session AS (SELECT * FROM pg_catalog.pg_stat_activity
       WHERE datid IS NOT NULL AND usesysid IS NOT NULL),
alike AS (
    SELECT * FROM session WHERE pg_catalog.regexp_replace(application_name, '{PROCESS_PART}', '')
        = pg_catalog.regexp_replace(pg_catalog.current_setting('application_name'),
            '{PROCESS_PART}', '')
),
pool_sizes AS (
    SELECT DISTINCT application_name,
           (pg_catalog.regexp_match(application_name, '^{PREFIX}.*{PROCESS_PART}'))[2]::int
               AS max_size
    FROM alike
)
SELECT most, setting, used, (SELECT pg_catalog.count(*) FROM alike),
       (SELECT pg_catalog.count(DISTINCT coalesce(pg_catalog.host(client_addr), '')) FROM alike),
       (SELECT pg_catalog.count(max_size) FROM pool_sizes), (SELECT pg_catalog.sum(max_size)
           FROM pool_sizes)
FROM (
    SELECT pg_catalog.current_setting('max_connections')::int
         - pg_catalog.current_setting('superuser_reserved_connections')::int
         - coalesce(pg_catalog.current_setting('reserved_connections', true)::int, 0),
           'max_connections, less reserved slots', (SELECT pg_catalog.count(*) FROM session)
  UNION ALL
    SELECT rolconnlimit, 'the role''s CONNECTION LIMIT',
           (SELECT pg_catalog.count(*) FROM session WHERE usename = session_user)
    FROM pg_catalog.pg_roles WHERE rolname = session_user AND rolconnlimit >= 0 AND NOT rolsuper
  UNION ALL
    SELECT datconnlimit, 'the database''s CONNECTION LIMIT',
           (SELECT pg_catalog.count(*) FROM session WHERE datname = pg_catalog.current_database())
    FROM pg_catalog.pg_database WHERE datname = pg_catalog.current_database() AND datconnlimit >= 0
) AS limits(most, setting, used) ORDER BY most - used LIMIT 1
"""

# Reads the clock for 30 ms. The gaps in it are time spent waiting for a CPU.
_CPU_WAIT: Final = """
WITH RECURSIVE spin(at, gap) AS (
    SELECT pg_catalog.clock_timestamp(), 0::pg_catalog.float8
  UNION ALL
    SELECT t, pg_catalog.date_part('epoch', t - at)
    FROM spin, LATERAL (SELECT pg_catalog.clock_timestamp() AS t WHERE at IS NOT NULL OFFSET 0)
        AS tick
    WHERE at < pg_catalog.statement_timestamp() + interval '30 ms'
)
SELECT coalesce(pg_catalog.sum(gap) FILTER (WHERE gap > 0.001) / nullif(pg_catalog.sum(gap), 0),
       0)::pg_catalog.float8 FROM spin
"""


class PostgresqlServer(ServerState):
    def __init__(self, config: Config, name: str) -> None:
        super().__init__(config, name, GRAMMAR)
        self.enforces_timeouts = self.can_reset = True
        self.classifications: dict[
            str, tuple[float, SessionChangeRisk]
        ] = {}  # by SQL, with an expiry time
        self.pooler_settings = ""
        self.process = os.urandom(3).hex()
        self.tokens = AdvisoryBudgetLocks(name, config.budget or 0)
        self.budget_locks = self.tokens if config.budget else None
        self.has_connected = False
        self.read_only = False  # as last seen
        self.pooled_timeout: float | None = None
        self.abandoned: set[tuple[int, int]] = set()


def _get_server(connection: DriverConnection) -> PostgresqlServer:
    return cast(PostgresqlServer, connection.server)


async def _read_if_supported(connection: DriverConnection, sql: str) -> Sequence[Sequence[Any]]:
    """Return no rows if the server lacks, or hides from this role, something that `sql` uses."""
    try:
        return await connection.fetch_rows(sql)
    except Exception as error:
        if not str(_get_sqlstate(error)).startswith(_UNSUPPORTED):
            raise
    if connection.get_status():  # the error has aborted the transaction around the setup
        await connection.run("ROLLBACK")
    return []


class PostgresqlDialect(Dialect):
    grammar = GRAMMAR
    has_catalog = can_probe = can_detach_transaction = True
    notify_client = staticmethod(notifications.notify_client)

    def create_server_state(self, config: Config, name: str) -> ServerState:
        return PostgresqlServer(config, name)

    async def read_backend_id(self, connection: DriverConnection) -> int:
        [(backend,)] = await connection.fetch_rows("SELECT pg_catalog.pg_backend_pid()")
        return int(backend)

    async def set_up(self, connection: DriverConnection) -> None:
        server = _get_server(connection)
        # A query would wait in a busy pooler's queue, and the first connection has its answer.
        if server.enforces_timeouts:
            await self._read_and_apply_settings(connection)
        if server.behind_pooler:
            connection.read_only = server.read_only
            connection.statement_timeout = server.pooled_timeout
            connection.settings = server.pooler_settings
            connection.stop_preparing()

    async def _read_and_apply_settings(self, connection: DriverConnection) -> None:
        server = _get_server(connection)
        [properties] = await _read_if_supported(
            connection, _SESSION_PROPERTIES
        ) or await connection.fetch_rows(_BASIC_SESSION_PROPERTIES)
        backend, backend_start, connection.read_only, application, inherited_ms = properties[:5]
        at_default, not_set_for_us, on_linux, instance, database = properties[5:]
        timeouts = {
            name: _convert_to_milliseconds(timeout)
            for name, timeout in (
                ("statement_timeout", server.config.statement_timeout),
                ("idle_in_transaction_session_timeout", server.config.idle_in_transaction_timeout),
            )
            if not isinstance(timeout, Fallback) or (timeout and name in (at_default or ()))
        }
        connection.statement_timeout = (
            timeouts.get("statement_timeout", inherited_ms) / 1000 or None
        )
        if connection.announced_backend not in (None, backend):
            # Unless the mode was tested, another address of the URL has led to a pooler.
            server.behind_pooler |= not server.has_invented_pids and server.config.pooler is None
            server.has_invented_pids = True
            server.pooler_settings = "; ".join(
                _build_set_config(name, value)
                for name, value in await connection.fetch_rows(_SESSION_SETTINGS)
            )
        if server.behind_pooler:
            # A setting would reach other clients, so the pool enforces the timeouts itself.
            server.idle_limit = (
                timeouts.get("idle_in_transaction_session_timeout", 0) / 1000 or None
            )
            server.read_only, server.pooled_timeout = (
                connection.read_only,
                connection.statement_timeout,
            )
            server.enforces_timeouts = False
            server.update_implied_effects()
            return
        connection.backend, connection.backend_start, connection.server_id = (
            backend,
            backend_start,
            instance,
        )
        settings: dict[str, object] = dict(timeouts)
        dead_client_settings, unset = (
            (_DEAD_MEMBER_SETTINGS, not_set_for_us)
            if server.budget_locks
            else (_DEAD_CLIENT_SETTINGS, at_default)
        )
        settings |= {
            name: n for name, n in dead_client_settings.items() if on_linux and name in unset
        }
        if not application:
            ours = build_application_name(server.name, server.process, server.config.max_size)
            settings["application_name"] = _quote_literal(ours)
        statements = [f"SET {name} = {value}" for name, value in settings.items()]
        connection.settings = "; ".join(filter(None, [server.pooler_settings, *statements]))
        if connection.settings:
            await connection.run(connection.settings)
        is_first, server.has_connected = not server.has_connected, True
        server.is_short_lived = is_first and short_lived.record_first_connection(
            (server.name, instance, database), connection
        )
        if not (server.budget_locks or server.is_short_lived):
            # Read now, since a server that is full refuses a probe's connection too.
            server.capacity = await self._read_capacity(connection)
        await self._terminate_abandoned(connection)

    async def after_on_connect(self, connection: DriverConnection) -> None:
        server = _get_server(connection)
        if server.behind_pooler:  # only the settings that it tracks have outlasted on_connect
            connection.replay = [
                _build_set_config(name, value)
                for name, value in await connection.fetch_rows(_TRACKED_SETTINGS)
            ]
            return
        [(timeout_ms, connection.read_only, server.has_temp_tables)] = await connection.fetch_rows(
            "SELECT setting::int, "
            "pg_catalog.current_setting('transaction_read_only')::boolean, "
            "EXISTS (SELECT FROM pg_catalog.pg_class "
            "WHERE relnamespace = pg_catalog.pg_my_temp_schema()) "
            "FROM pg_catalog.pg_settings WHERE name = 'statement_timeout'"
        )
        connection.statement_timeout = timeout_ms / 1000 or None

    async def reset(self, connection: DriverConnection, *, precautionary: bool = False) -> None:
        sql = self.build_reset(connection)
        await (connection.run_as_trial if precautionary else connection.run_reset)(sql)

    def send_reset(self, connection: DriverConnection) -> bool:
        return connection.send_unawaited(self.build_reset(connection))

    def build_reset(self, connection: DriverConnection, reset_settings: str = "RESET ALL") -> str:
        server = _get_server(connection)
        # random() continues from the last setseed(), and only another seed undoes that.
        reset = _RESET_TEMPLATE.format(reset_settings=reset_settings, seed=_random.uniform(-1, 1))
        if server.budget_locks:
            reset = server.tokens.wrap_reset(connection, reset)
        statements = [reset, connection.settings, *connection.driver_settings]
        statements += connection.replay or ()
        if connection.timeout_override is not UNSET and server.enforces_timeouts:
            statements.append(_build_set_timeout(connection.timeout))
        return "\n;".join(statements)  # the line break ends a replayed statement's comment

    async def reset_shared_session(
        self, connection: DriverConnection, *, commit: bool, may_commit: bool = False
    ) -> None:
        if commit:  # deferred triggers must run first, with the transaction's own settings
            reset = self.build_reset(connection, _RESET_ALL_BEFORE_COMMIT)
            run = connection.run_before_commit if may_commit else connection.run
            await run(f"SET CONSTRAINTS ALL IMMEDIATE; {reset}")
        else:  # the chained transaction keeps the session until the driver rolls back
            await connection.run(f"ROLLBACK AND CHAIN; {self.build_reset(connection)}")

    async def confirm_detachable(self, connection: DriverConnection) -> str | None:
        return await confirm_detachable(connection, has_budget=bool(connection.server.budget_locks))

    async def clear_last_id(self, connection: DriverConnection) -> None:
        await connection.run("DISCARD SEQUENCES")

    async def may_change_session(self, connection: DriverConnection, sql: str) -> SessionChangeRisk:
        server = _get_server(connection)
        effects = server.classifier[sql]
        if self.outlasts_transaction(sql, effects):
            return "yes"
        expires_at, classification = server.classifications.get(sql, (0.0, "maybe"))
        if monotonic() >= expires_at:
            calls_code = bool(effects & CALLS_UNKNOWN)
            classification = await catalog.classify_statement(
                connection, sql, calls_code=calls_code
            )
            if (
                len(server.classifications) >= _MAX_CLASSIFICATIONS or not calls_code
            ):  # DDL may replace a function
                server.classifications.clear()
            if calls_code and len(sql) < 10_000:
                server.classifications[sql] = monotonic() + _CLASSIFICATION_TTL, classification
        return classification

    async def set_timeout(self, connection: DriverConnection, timeout: float | None) -> None:
        server = _get_server(connection)
        if not server.behind_pooler:
            await connection.run(_build_set_timeout(timeout))

    def send_timeout(self, connection: DriverConnection, timeout: float | None) -> bool:
        if connection.server.behind_pooler:
            return False
        return connection.send_statement_unawaited(_build_set_timeout(timeout))

    async def ping(self, connection: DriverConnection) -> None:
        await connection.run("SELECT 1")
        await self._terminate_abandoned(connection)

    async def read_catalog_version(self, connection: DriverConnection) -> tuple[object, int]:
        rows = sorted(map(tuple, await connection.fetch_rows(catalog.VERSION_SQL)))
        return rows, sum(row[1] for row in rows)

    async def read_trigger_version(self, connection: DriverConnection) -> object:
        return tuple((await connection.fetch_rows(catalog.TRIGGER_VERSION_SQL))[0])

    async def find_hidden_function(self, connection: DriverConnection) -> HiddenFunction | None:
        return await catalog.find_hidden_function(connection)

    def outlasts_transaction(self, sql: str, effects: int) -> bool:
        code = strip_literals(sql, "postgresql").lower()
        return bool(effects & SESSION_SCOPED and effects & NEEDS_RESET) or outlasts_transaction(
            code
        )

    def is_read_only_error(self, error: BaseException) -> bool:
        return _get_sqlstate(error) == _READ_ONLY

    async def is_read_only(self, connection: DriverConnection) -> bool:
        server = _get_server(connection)
        [(setting,)] = await connection.fetch_rows("SHOW transaction_read_only")
        server.read_only = read_only = bool(setting == "on")
        return read_only

    async def probe(self, connection: DriverConnection, backends: Collection[int]) -> ProbeResult:
        server = _get_server(connection)
        instance, started = None, monotonic()
        if not server.behind_pooler:
            [(instance, _)] = await connection.fetch_rows(
                f"SELECT {_INSTANCE}, pg_catalog.set_config('role', 'none', false)"
            )
        sent = monotonic()
        rows = await connection.fetch_rows(
            _ACTIVITY.format(pids=",".join(str(int(b)) for b in backends))
        )
        round_trip = min(sent - started, monotonic() - sent)
        capacity = await self._read_capacity(connection)
        computing = sum(row[2] == "active" and row[5] is None for row in rows)
        return ProbeResult(
            backends={row[0]: _build_backend(*row) for row in rows},
            instance=instance,
            # This session is about to end.
            free_slots=capacity.limit - capacity.used + 1 if capacity else None,
            cpu_wait=(await connection.fetch_rows(_CPU_WAIT))[0][0] if computing > 1 else None,
            terminate="SELECT pg_terminate_backend({id})",
            cancel="SELECT pg_cancel_backend({id})",
            round_trip=round_trip,
        )

    async def _read_capacity(self, connection: DriverConnection) -> Capacity | None:
        server = _get_server(connection)
        if not (rows := await _read_if_supported(connection, _CAPACITY)):
            return None
        [(limit, setting, used, alike, hosts, pools, total_max_size)] = rows
        pools, total_max_size = (pools, total_max_size) if pools else (1, server.config.max_size)
        if total_max_size > limit and not server.config.budget:
            server.advice = (
                f"the server could run out of connections: {pools} pool(s) of this name may open "
                f"{total_max_size} between them, and it allows {limit} ({setting}). "
                "Lower max_size, set a budget, or put PgBouncer in front"
            )
        return Capacity(limit=limit, setting=setting, used=used, alike=alike, hosts=hosts)

    def abandon(self, connection: DriverConnection) -> None:
        server = _get_server(connection)
        # A pooler may give the backend to another client, whose work must not be ended.
        if server.has_invented_pids:
            return
        if connection.backend and connection.backend_start and len(server.abandoned) < 10_000:
            server.abandoned.add((connection.backend, connection.backend_start))

    async def _terminate_abandoned(self, connection: DriverConnection) -> None:
        server = _get_server(connection)
        if not (backends := server.abandoned.copy()):
            return
        pairs = ", ".join(f"({int(pid)}, {int(backend_start)})" for pid, backend_start in backends)
        with contextlib.suppress(Exception):
            await connection.run(
                "SET LOCAL ROLE NONE; SELECT pg_catalog.pg_terminate_backend(pid) "
                "FROM pg_catalog.pg_stat_activity "
                f"WHERE (pid, {BACKEND_START_SQL}) IN (VALUES {pairs})"
            )
            server.abandoned -= backends


def _build_backend(
    pid: int,
    blockers: list[int],
    state: str | None,
    age: float | None,
    wait_kind: str | None,
    wait_event: str | None,
    client: str,
    query: str | None,
) -> Backend:
    known = state is not None and state != "disabled"
    return Backend(
        id=pid,
        running=not str(state).startswith("idle") if known else None,
        state=state or "",
        state_age=max(age or 0.0, 0.0),
        stuck_sending=wait_event == "ClientWrite",
        contends_for=f"{wait_kind}:{wait_event}" if wait_kind in _CONTENTION else "",
        blocked_by=tuple(blockers),
        client=make_printable(client),
        statement=redact_sql(query) if known and query else None,
    )


def is_stale_plan_error(error: BaseException | None) -> bool:
    """Return whether `error` may come from a statement that was prepared before a migration."""
    return error is not None and str(_get_sqlstate(error)).startswith(
        ("0A000", "26000", "42804", "42883")
    )


def _get_sqlstate(error: BaseException) -> object:
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)


def _convert_to_milliseconds(seconds: float | None) -> int:
    return math.ceil(round((seconds or 0) * 1000, 3))


def _build_set_timeout(seconds: float | None) -> str:
    return f"SET statement_timeout = {_convert_to_milliseconds(seconds)}"


def _quote_literal(text: str) -> str:
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"


def _build_set_config(name: str, value: str) -> str:
    return f"SELECT pg_catalog.set_config({_quote_literal(name)}, {_quote_literal(value)}, false)"
