"""The SQL that the pool runs on MySQL and MariaDB."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Collection
from typing import Any, Final, cast

from poolwarden.config import UNSET, Config, Fallback
from poolwarden.connections.dialect import Dialect
from poolwarden.connections.driver_connection import DriverConnection, Isolation
from poolwarden.connections.server_state import HiddenFunction, ServerState
from poolwarden.diagnosis.evidence import Backend, Capacity, ProbeResult
from poolwarden.drivers.mysql import catalog, errors
from poolwarden.drivers.mysql.connection import MysqlConnection, Rows
from poolwarden.drivers.mysql.grammar import GRAMMAR
from poolwarden.drivers.mysql.kill import (
    SERVER_ID_SQL,
    join_ids,
    kill_backends,
    read_backend_identities,
)
from poolwarden.drivers.mysql.login import STATEMENT_COUNTERS_SQL
from poolwarden.drivers.mysql.server_state import MysqlServer, get_server
from poolwarden.sql.redaction import redact_sql
from poolwarden.text import make_printable

# MySQL's timeout covers only SELECT, so the pool enforces statement_timeout itself. The server's
# timeout is a fallback, and is set this many seconds later.
_SERVER_TIMEOUT_MARGIN: Final = 1.0

_VARIABLES: Final = """
SHOW SESSION VARIABLES WHERE variable_name IN (
    'version', 'max_statement_time', 'max_execution_time', 'idle_transaction_timeout',
    'read_only', 'innodb_read_only', 'innodb_rollback_on_timeout', 'init_connect',
    'character_set_client', 'collation_connection', 'performance_schema',
    'performance_schema_show_processlist', 'sql_auto_is_null', 'tx_isolation',
    'transaction_isolation', 'wait_timeout', 'sql_mode')
"""
_GLOBAL_DEFAULTS: Final = "SELECT @@global.autocommit, @@global.wait_timeout"
_IDENTITY: Final = "SELECT database(), current_role()"
# MySQL counts temporary tables with the others.
_CREATED_TABLES: Final = """
SHOW SESSION STATUS WHERE variable_name IN ('Com_create_table', 'Com_create_temporary_table')
"""
_USER_SESSIONS: Final = """
SELECT @@max_connections, @@session.max_user_connections, count(*),
       count(DISTINCT substring_index(host, ':', 1))
FROM {processlist} WHERE user = (SELECT user FROM {processlist} WHERE id = connection_id())
"""

_ROW_WAITS: Final = """
SELECT DISTINCT waiter.trx_mysql_thread_id, blocker.trx_mysql_thread_id FROM {waits}
JOIN information_schema.innodb_trx waiter ON waiter.trx_id = requesting_{id}
JOIN information_schema.innodb_trx blocker ON blocker.trx_id = blocking_{id}
WHERE waiter.trx_state = 'LOCK WAIT' AND blocker.trx_lock_structs > 0
"""
_MARIADB_WAITS: Final = _ROW_WAITS.format(waits="information_schema.innodb_lock_waits", id="trx_id")
_MYSQL_WAITS: Final = _ROW_WAITS.format(
    waits="performance_schema.data_lock_waits", id="engine_transaction_id"
)
_METADATA_WAITS: Final = """
SELECT DISTINCT waiter.processlist_id, blocker.processlist_id
FROM performance_schema.metadata_locks requested
JOIN performance_schema.metadata_locks held USING (object_type, object_name)
JOIN performance_schema.threads waiter ON waiter.thread_id = requested.owner_thread_id
JOIN performance_schema.threads blocker ON blocker.thread_id = held.owner_thread_id
WHERE requested.lock_status = 'PENDING' AND held.lock_status = 'GRANTED'
  AND requested.object_schema <=> held.object_schema
"""
_UNKNOWN_BLOCKER: Final = -1


class MysqlDialect(Dialect):
    grammar = GRAMMAR
    has_catalog = can_probe = True

    def create_server_state(self, config: Config, name: str) -> ServerState:
        return MysqlServer(config, name)

    async def set_up(self, connection: DriverConnection) -> None:
        server = get_server(connection)
        connection = cast(MysqlConnection, connection)
        counters, [(server_autocommits, server_wait_timeout)], rows = await connection.run_pipeline(
            [STATEMENT_COUNTERS_SQL, _GLOBAL_DEFAULTS, _VARIABLES]
        )
        variables = _parse_variables(rows)
        server.is_mariadb = server.enforces_timeouts = "MariaDB" in variables["version"]
        server.can_reset = not variables["init_connect"]  # a reset undoes it and does not rerun it
        # MySQL deprecates the information_schema table wherever this variable exists.
        if (
            "performance_schema_show_processlist" in variables
            and variables["performance_schema"] == "ON"
        ):
            server.processlist_table = "performance_schema.processlist"
        connection.read_only = _is_read_only(variables)
        connection.rolls_back_on_lock_timeout = variables["innodb_rollback_on_timeout"] == "ON"
        [(connection.backend, connection.backend_start)] = (
            await read_backend_identities(connection, ["connection_id()"])
        ).items()
        connection.server_id = connection.backend_start[1:]
        # A proxy announces an id of its own, and its backend's counters are not this client's.
        is_direct = connection.raw.thread_id() == connection.backend
        connection.is_setup_replayable = is_direct and connection.login.has_only_driver_statements(
            {row[0]: row[1] for row in counters}, server_autocommits=bool(server_autocommits)
        )
        identities, counts = await connection.run_pipeline([_IDENTITY, _CREATED_TABLES])
        connection.identities = list(identities)
        connection.has_initial_temporary_table = any(int(count) for _, count in counts)
        _record_session_defaults(connection, variables)

        inherited = _get_statement_timeout(variables)
        timeout = _resolve_timeout(server.config.statement_timeout, inherited)
        settings = [self._build_timeout_setting(connection, timeout)]
        connection.statement_timeout = timeout
        if inherited and timeout == inherited and not server.is_mariadb:
            # The inherited timeout covers only SELECT, so the pool must not apply it to writes.
            settings, connection.statement_timeout = (
                [f"max_execution_time = {inherited * 1000:.0f}"],
                None,
            )
        if server.is_mariadb:
            inherited = float(variables["idle_transaction_timeout"])
            idle_timeout = _resolve_timeout(server.config.idle_in_transaction_timeout, inherited)
            settings.append(f"idle_transaction_timeout = {math.ceil(idle_timeout or 0)}")
        await connection.run(f"SET SESSION {', '.join(settings)}")
        # A reset sets every variable to its global value, including the login's character set
        # and, on MariaDB, what the INTERACTIVE and IGNORE_SPACE client flags have set.
        if int(variables["wait_timeout"]) != server_wait_timeout:
            settings.append(f"wait_timeout = {variables['wait_timeout']}")
        if server.is_mariadb and "IGNORE_SPACE" in variables["sql_mode"]:
            settings.append(f"sql_mode = '{variables['sql_mode']}'")
        connection.settings = (
            f"SET NAMES {variables['character_set_client']}, SESSION autocommit = 1, "
            f"collation_connection = {variables['collation_connection']}, {', '.join(settings)}"
        )
        # Read now, because a full server also refuses the probe's connection.
        server.capacity = await _read_capacity(connection)
        await self._kill_abandoned_backends(connection)

    async def after_on_connect(self, connection: DriverConnection) -> None:
        server = get_server(connection)
        connection = cast(MysqlConnection, connection)
        connection.identities[1:], rows = await connection.run_pipeline([_IDENTITY, _VARIABLES])
        variables = _parse_variables(rows)
        _record_session_defaults(connection, variables)
        if server.is_mariadb:
            connection.statement_timeout = _get_statement_timeout(variables)
        server.has_temp_tables |= connection.may_have_temporary_table  # not in the catalog

    async def reset(self, connection: DriverConnection, *, precautionary: bool = False) -> None:
        """Reset the session and restore its setup, in one round trip."""
        connection = cast(MysqlConnection, connection)
        # The database and the role survive COM_RESET_CONNECTION, so they are read and checked.
        statements = [connection.settings, _IDENTITY]
        initial_database = connection.identities[0][0]
        if initial_database is not None and not precautionary:  # a trigger cannot run USE
            statements.append(f"USE `{initial_database.replace('`', '``')}`")
        statements += self._build_replay(connection)
        _, [(database, role)], *_ = await connection.run_pipeline(statements, reset=True)
        connection.is_reset_rowless = connection.result_set_count == 1  # that of _IDENTITY
        if role not in (known_role for _, known_role in connection.identities) or (
            initial_database is None and database != connection.identities[-1][0]
        ):
            raise RuntimeError("the session's initial role or database cannot be restored")

    def send_reset(self, connection: DriverConnection) -> bool:
        connection = cast(MysqlConnection, connection)
        _, autocommits = connection.attributes
        if not connection.is_reset_rowless or connection.autocommits != autocommits:
            return False
        # A trigger can change the role. This statement then fails, since 2 is not a valid value.
        roles = ", ".join(f"'{(role or '').encode().hex()}'" for _, role in connection.identities)
        check = f"SET autocommit = if(lower(ifnull(hex(current_role()), '')) IN ({roles}), 1, 2)"
        statements = [connection.settings, check, *self._build_replay(connection)]
        return connection.send_pipeline(statements, reset=True)

    def _build_replay(self, connection: MysqlConnection) -> list[str]:
        """Return the statements that repeat the user's own setup after a reset."""
        statements = [*connection.get_init_statements(), *(connection.replay or ())]
        if connection.timeout_override is not UNSET:
            setting = self._build_timeout_setting(connection, connection.timeout_override)
            statements.append(f"SET SESSION {setting}")
        _, autocommits = connection.attributes
        if not autocommits:  # saves `restore_attributes` a round trip
            statements.append("SET autocommit = 0")
        return statements

    async def set_timeout(self, connection: DriverConnection, timeout: float | None) -> None:
        await connection.run(f"SET SESSION {self._build_timeout_setting(connection, timeout)}")

    def _build_timeout_setting(self, connection: DriverConnection, timeout: float | None) -> str:
        server = get_server(connection)
        if server.is_mariadb:
            return f"max_statement_time = {max(timeout, 1e-6) if timeout else 0:.6f}"
        milliseconds = math.ceil((timeout + _SERVER_TIMEOUT_MARGIN) * 1000) if timeout else 0
        return f"max_execution_time = {milliseconds}"

    async def ping(self, connection: DriverConnection) -> None:
        await cast(MysqlConnection, connection).ping()
        await self._kill_abandoned_backends(connection)

    async def read_catalog_version(self, connection: DriverConnection) -> tuple[object, int]:
        [(table_count,)] = await connection.fetch_rows(
            "SELECT count(*) FROM information_schema.tables WHERE table_schema = database()"
        )
        return None, table_count

    async def read_trigger_version(self, connection: DriverConnection) -> object:
        return await catalog.read_trigger_version(cast(MysqlConnection, connection))

    async def find_hidden_function(self, connection: DriverConnection) -> HiddenFunction | None:
        return await catalog.find_hidden_function(connection)

    def build_begin(self, isolation: Isolation | None, *, read_only: bool) -> str:
        level = f"SET TRANSACTION ISOLATION LEVEL {isolation.upper()}; " if isolation else ""
        return f"{level}START TRANSACTION{' READ ONLY' if read_only else ''}"

    def is_read_only_error(self, error: BaseException) -> bool:
        return errors.get_error_number(error) in errors.READ_ONLY

    async def is_read_only(self, connection: DriverConnection) -> bool:
        return _is_read_only(_parse_variables(await connection.fetch_rows(_VARIABLES)))

    async def probe(self, connection: DriverConnection, backends: Collection[int]) -> ProbeResult:
        server = get_server(connection)
        blockers: defaultdict[int, set[int]] = defaultdict(set)
        for sql in (_MARIADB_WAITS if server.is_mariadb else _MYSQL_WAITS, _METADATA_WAITS):
            with contextlib.suppress(Exception):  # each needs a privilege
                for waiter, blocker in await connection.fetch_rows(sql):
                    if blocker and blocker != waiter:
                        blockers[waiter].add(blocker)
        # MySQL reports whole seconds, so a value of 1 may be only milliseconds.
        age = "time_ms / 1000" if server.is_mariadb else "greatest(time - 1, 0)"
        ids = join_ids({0, *backends}.union(*blockers.values()))
        rows = await connection.fetch_rows(
            f"SELECT id, command, state, {age}, concat(user, ' from ', host), left(info, 20000) "
            f"FROM {server.processlist_table} WHERE id IN ({ids})"
        )
        capacity = await _read_capacity(connection)
        [instance] = await connection.fetch_rows(f"SELECT {SERVER_ID_SQL}")
        return ProbeResult(
            instance=tuple(instance),
            backends={row[0]: _build_backend(blockers[row[0]], *row) for row in rows},
            free_slots=capacity.limit - capacity.used + 1,  # this session is about to end
            terminate="KILL {id}",
        )

    def abandon(self, connection: DriverConnection) -> None:
        server = get_server(connection)
        if connection.backend and len(server.abandoned) < 10_000:
            server.abandoned[connection.backend] = connection.backend_start

    async def _kill_abandoned_backends(self, connection: DriverConnection) -> None:
        server = get_server(connection)
        if backends := server.abandoned.copy():
            with contextlib.suppress(Exception):
                await kill_backends(connection, "CONNECTION", backends)
                for backend in backends:
                    server.abandoned.pop(backend, None)


def _parse_variables(rows: Rows) -> dict[str, str]:
    return {row[0]: row[1] for row in rows}


async def _read_capacity(connection: DriverConnection) -> Capacity:
    sql = _USER_SESSIONS.format(processlist=get_server(connection).processlist_table)
    [(server_limit, user_limit, user_session_count, hosts)] = await connection.fetch_rows(sql)
    [(_, connected)] = await connection.fetch_rows("SHOW GLOBAL STATUS LIKE 'Threads_connected'")
    limit, setting, used = server_limit, "max_connections", int(connected)
    if user_limit > 0 and user_limit - user_session_count <= limit - used:
        limit, setting, used = user_limit, "the user's MAX_USER_CONNECTIONS", user_session_count
    return Capacity(limit=limit, setting=setting, used=used, alike=user_session_count, hosts=hosts)


def _record_session_defaults(connection: MysqlConnection, variables: dict[str, str]) -> None:
    # With sql_auto_is_null, `WHERE id IS NULL` reads the last generated id.
    connection.server.reads_last_id |= variables["sql_auto_is_null"] == "ON"
    level = variables.get("transaction_isolation") or variables["tx_isolation"]
    connection.is_serializable = level == "SERIALIZABLE"


def _is_read_only(variables: dict[str, str]) -> bool:
    return variables["read_only"] != "OFF" or variables["innodb_read_only"] != "OFF"


def _get_statement_timeout(variables: dict[str, str]) -> float | None:
    if "max_statement_time" in variables:
        return float(variables["max_statement_time"]) or None
    return float(variables["max_execution_time"]) / 1000 or None


def _resolve_timeout(configured: float | None, inherited: float | None) -> float | None:
    return (inherited if inherited and isinstance(configured, Fallback) else configured) or None


def _build_backend(
    blockers: set[int],
    id: int,
    command: str,
    state: str | None,
    age: Any,
    client: str,
    statement: str | None,
) -> Backend:
    state = state or ""
    is_waiting = state == "User lock" or (state.startswith("Waiting for") and "lock" in state)
    return Backend(
        id=id,
        running=command != "Sleep",
        state="idle" if command == "Sleep" else make_printable(state or "active"),
        state_age=float(age),
        stuck_sending=state in ("Writing to net", "Sending to client"),
        blocked_by=tuple(sorted(blockers)) or ((_UNKNOWN_BLOCKER,) if is_waiting else ()),
        client=make_printable(client),
        statement=redact_sql(statement, "mysql") if statement else None,
    )
