"""Samples MySQL or MariaDB over one read-only connection."""

import os
from collections import Counter
from typing import Any, Final
from urllib.parse import parse_qsl, unquote, urlsplit

import pymysql
from pymysql.constants import ER
from pymysql.cursors import DictCursor

from poolwarden.tools.common.errors import InputError, ServerFull
from poolwarden.tools.doctor.collectors.mysql_sessions import (
    STATEMENTS_SQL,
    Query,
    Row,
    query_if_allowed,
    read_sessions,
)
from poolwarden.tools.doctor.collectors.sampling import take_samples
from poolwarden.tools.doctor.views import Sample, Server, Slots

# InnoDB refreshes information_schema.innodb_trx only after 0.1 s without a read.
_MIN_SAMPLE_INTERVAL: Final = 0.11
_MAX_TIMEOUT: Final = 3600
_NO_SLOT: Final = {ER.CON_COUNT_ERROR, ER.TOO_MANY_USER_CONNECTIONS, ER.USER_LIMIT_REACHED}
_URL_OPTIONS: Final = {
    "user",
    "password",
    "unix_socket",
    "ssl_ca",
    "ssl_cert",
    "ssl_key",
    "charset",
}
_TIMEOUTS: Final = ("max_statement_time", "max_execution_time", "idle_transaction_timeout")

_SETTINGS: Final = (*_TIMEOUTS, "max_connections", "max_user_connections")
_VARIABLES_SQL: Final = f"SHOW GLOBAL VARIABLES WHERE variable_name IN {_SETTINGS}"
_LOGIN_SQL: Final = """
SELECT version() AS version, current_user() AS user, database() AS db, connection_id() AS pid
"""
# Requires PROCESS, like innodb_trx, but does not postpone the refresh of that table.
_PROCESS_CHECK_SQL: Final = "SELECT 1 FROM information_schema.innodb_cmp LIMIT 1"
# A user has one account for each host, and each account has its own limit.
_USER_LIMITS_SQL: Final = """
SELECT user, sum(max_user_connections) AS connection_limit FROM mysql.user
GROUP BY user HAVING min(max_user_connections) > 0
"""


def sample_server(url: str, timeout: float, duration: float) -> Server:
    with _open_connection(url, timeout + duration) as conn, conn.cursor(DictCursor) as cursor:

        def run_query(sql: str) -> list[Row]:
            cursor.execute(sql)
            return [{key.lower(): value for key, value in row.items()} for row in cursor]

        try:
            return _sample_connection(run_query, min(timeout, _MAX_TIMEOUT), duration)
        except pymysql.Error as error:
            raise InputError(f"cannot read the server's sessions: {error.args[-1]}") from None


def _open_connection(url: str, timeout: float) -> pymysql.Connection[Any]:
    try:
        parts = urlsplit(url)
        port = parts.port or 3306
    except ValueError:
        raise InputError("the server's URL cannot be parsed") from None
    parameters = dict(parse_qsl(parts.query))
    if unknown := parameters.keys() - _URL_OPTIONS:
        raise InputError(f"the server's URL has an unknown parameter, {min(unknown)}")
    options: Row = {
        "user": unquote(parts.username or "") or None,
        "password": unquote(parts.password or "") or os.environ.get("MYSQL_PWD", ""),
        **parameters,
        "charset": "utf8mb4",
    }
    # As bytes, because the driver would encode text as Latin-1.
    options["password"] = options["password"].encode()
    if "ssl_ca" in options:
        options |= {"ssl_verify_cert": True, "ssl_verify_identity": True}
    # Longer than the caller's bound, whose error names --timeout.
    socket_timeout = min(timeout, _MAX_TIMEOUT) + 1
    try:
        return pymysql.connect(
            host=parts.hostname,
            port=port,
            database=unquote(parts.path.lstrip("/")) or None,
            connect_timeout=socket_timeout,
            read_timeout=socket_timeout,
            autocommit=True,
            program_name="poolwarden doctor",
            **options,
        )
    # RuntimeError: without TLS, caching_sha2_password needs the cryptography package.
    except (pymysql.Error, OSError, RuntimeError) as error:
        if error.args[0] in _NO_SLOT and isinstance(error, pymysql.Error):
            raise ServerFull(error.args[-1]) from None
        raise InputError(f"cannot connect: {error.args[-1]}") from None


def _sample_connection(run_query: Query, timeout: float, duration: float) -> Server:
    login = run_query(_LOGIN_SQL)[0]
    is_mariadb = "MariaDB" in login["version"]
    statement_timeout = (
        f"max_statement_time = {timeout}"
        if is_mariadb
        else f"max_execution_time = {timeout * 1000:.0f}"
    )
    # InnoDB reports trx_started in the server's system time zone.
    run_query(f"SET SESSION {statement_timeout}, time_zone = 'SYSTEM'")
    run_query("SET SESSION TRANSACTION READ ONLY")
    variables = {row["variable_name"]: float(row["value"]) for row in run_query(_VARIABLES_SQL)}
    account_limits = {
        row["user"]: row["connection_limit"]
        for row in query_if_allowed(run_query, _USER_LIMITS_SQL) or ()
    }
    has_process = query_if_allowed(run_query, _PROCESS_CHECK_SQL) is not None
    missing_grants = [] if has_process else ["PROCESS ON *.*"]
    if not is_mariadb and query_if_allowed(run_query, STATEMENTS_SQL) is None:
        missing_grants.append("SELECT ON performance_schema.*")

    def read_sample() -> tuple[str, Sample]:
        now = str(run_query("SELECT unix_timestamp() AS now")[0]["now"])
        sessions = read_sessions(run_query, is_mariadb=is_mariadb)
        return now, tuple(session for session in sessions if session.pid != login["pid"])

    samples, sample_duration = take_samples(read_sample, duration, _MIN_SAMPLE_INTERVAL)
    sampled_at, sessions = samples[-1]
    connected_count = int(run_query("SHOW GLOBAL STATUS LIKE 'Threads_connected'")[0]["value"]) - 1
    used = Counter(session.user for session in sessions if not session.worker)
    limits = {
        user: int(account_limits.get(user, variables["max_user_connections"])) for user in used
    }
    return Server(
        "mysql",
        f"{'MariaDB' if is_mariadb else 'MySQL'} {login['version'].partition('-')[0]}",
        login["user"],
        login["db"] or "",
        sessions,
        Slots("server", "", connected_count, int(variables["max_connections"])),
        tuple(
            Slots("role", user, used[user], limit) for user, limit in limits.items() if limit > 0
        ),
        earlier_samples=tuple(sample for _, sample in samples[:-1]),
        sample_duration=sample_duration,
        sampled_at=sampled_at,
        hidden_count=0 if has_process else max(0, connected_count - len(sessions)),
        missing_grants=tuple(missing_grants),
        missing_timeouts=tuple((name, "") for name in _TIMEOUTS if variables.get(name) == 0),
    )
