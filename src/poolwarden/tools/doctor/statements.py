"""Builds the SQL that findings print. The doctor never executes it.

A statement may be pasted minutes after the last sample, when the pool has given the session to
another request or the server has reused its pid. Each one therefore signals a session only if it is
still in the sampled state, and that state began before the sample.
"""

import textwrap
from collections.abc import Iterable, Sequence
from typing import Final

from poolwarden.tools.doctor.views import Server, Session, State, list_pids, sort_by_age

_TIMEOUT_VALUES: Final = {
    "statement_timeout": "'30s'",
    "idle_in_transaction_session_timeout": "'60s'",
    "transaction_timeout": "'5min'",
    "max_statement_time": "30",
    "max_execution_time": "30000",
    "idle_transaction_timeout": "60",
}
_PID_LINE_WIDTH: Final = 64


def terminate_idle_transactions(server: Server, sessions: Sequence[Session]) -> tuple[str, ...]:
    if server.dialect == "mysql":
        return _build_kills("KILL", server, sessions, check_state=True)
    conditions = ("state LIKE 'idle in transaction%'", f"state_change <= '{server.sampled_at}'")
    return _build_signal("pg_terminate_backend", server, sessions, *conditions)


def terminate_idle_sessions(server: Server, sessions: Sequence[Session]) -> tuple[str, ...]:
    if server.dialect == "mysql":
        return _build_kills("KILL", server, sessions, check_state=True)
    return _build_signal(
        "pg_terminate_backend",
        server,
        sessions,
        f"state = 'idle' AND state_change <= '{server.sampled_at}'",
        # An idle session may hold an advisory lock, as a leader election does.
        "pid NOT IN (SELECT pid FROM pg_locks WHERE pid IS NOT NULL)",
    )


def terminate_transactions(server: Server, sessions: Sequence[Session]) -> tuple[str, ...]:
    if server.dialect == "mysql":
        return _build_kills("KILL", server, sessions, check_state=False)
    condition = f"state <> 'idle' AND xact_start <= '{server.sampled_at}'"
    return _build_signal("pg_terminate_backend", server, sessions, condition)


def terminate_blockers(server: Server, sessions: Sequence[Session]) -> tuple[str, ...]:
    if server.dialect == "mysql":
        return terminate_transactions(server, sessions)
    return _build_signal(
        "pg_terminate_backend",
        server,
        sessions,
        # The holder of a session-level advisory lock has no xact_start.
        f"coalesce(xact_start, state_change) <= '{server.sampled_at}'",
        "pid IN (SELECT unnest(pg_blocking_pids(pid)) FROM pg_stat_activity\n"
        "              WHERE wait_event_type = 'Lock')",
    )


def cancel_statements(server: Server, sessions: Sequence[Session]) -> tuple[str, ...]:
    if server.dialect == "mysql":
        return _build_kills("KILL QUERY", server, sessions, check_state=True)
    conditions = [f"state = 'active' AND query_start <= '{server.sampled_at}'"]
    if all(session.state is State.BLOCKED for session in sessions):
        conditions.append("wait_event_type = 'Lock'")
    return _build_signal("pg_cancel_backend", server, sessions, *conditions)


def _build_signal(
    function: str, server: Server, sessions: Sequence[Session], *conditions: str
) -> tuple[str, ...]:
    if not sessions:
        return ()
    pids = "\n    ".join(textwrap.wrap(", ".join(map(str, list_pids(sessions))), _PID_LINE_WIDTH))
    where = (f"pid IN ({pids})", f"backend_start <= '{server.sampled_at}'", *conditions)
    return (f"SELECT {function}(pid) FROM pg_stat_activity\nWHERE {'\n  AND '.join(where)};",)


def _build_kills(
    verb: str, server: Server, sessions: Sequence[Session], *, check_state: bool
) -> tuple[str, ...]:
    """KILL takes no condition, so each is prepared from the result of a query."""
    statements = []
    for session in sort_by_age(sessions):
        conditions = [f"id = {session.pid}"]
        if check_state or not session.transaction_id:
            operator = "<>" if session.state in (State.ACTIVE, State.BLOCKED) else "="
            # `time` is in whole seconds, so the computed start can be one second late.
            start_limit = int(server.sampled_at) - int(session.age) + 1
            conditions.append(
                f"command {operator} 'Sleep' AND unix_timestamp() - time <= {start_limit}"
            )
        if session.transaction_id:
            conditions.append(
                "id IN (SELECT trx_mysql_thread_id FROM information_schema.innodb_trx\n"
                f"    WHERE trx_started = '{session.transaction_id}')"
            )
        elif session.state is State.IDLE:
            conditions.append(
                "id NOT IN (SELECT trx_mysql_thread_id FROM information_schema.innodb_trx)"
            )
        statements.append(
            f"SET @action = (SELECT IF(count(*), '{verb} {session.pid}', 'DO 0')\n"
            f"  FROM information_schema.processlist WHERE {'\n  AND '.join(conditions)});\n"
            "PREPARE guarded_kill FROM @action; EXECUTE guarded_kill;"
        )
    return tuple(statements)


def set_timeouts(server: Server, settings: Iterable[tuple[str, str]]) -> tuple[str, ...]:
    """Build a statement for each (setting, role), except for administrators' roles.

    A timeout on such a role would abort backups, migrations and index builds. MySQL's global
    variables apply to administrators too, so its statements are for the application's sessions.
    """
    if server.dialect == "mysql":
        return tuple(f"SET SESSION {name} = {_TIMEOUT_VALUES[name]};" for name, _ in settings)
    return tuple(
        f"ALTER ROLE {_quote_identifier(role)} SET {name} = {_TIMEOUT_VALUES[name]};"
        for name, role in settings
        if role not in server.administrator_roles
    )


def grant_privileges(server: Server) -> tuple[str, ...]:
    quote = _quote_account if server.dialect == "mysql" else _quote_identifier
    return tuple(f"GRANT {grant} TO {quote(server.user)};" for grant in server.missing_grants)


def raise_limit(scope: str, name: str, limit: int) -> str:
    return f"ALTER {scope.upper()} {_quote_identifier(name)} CONNECTION LIMIT {limit};"


def _quote_identifier(name: str) -> str:
    quoted = name.replace('"', '""')
    if name.isprintable():
        return f'"{quoted}"'
    # Control characters must not reach the terminal, so they are written as Unicode escapes.
    escaped = (c if c.isprintable() and c != "\\" else f"\\+{ord(c):06X}" for c in quoted)
    return f'U&"{"".join(escaped)}"'


def _quote_account(account: str) -> str:
    user, _, host = account.rpartition("@")
    return "@".join(f"`{part.replace('`', '``')}`" for part in (user, host))
