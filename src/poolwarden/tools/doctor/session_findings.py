"""Findings on idle transactions, slow statements and long transactions."""

from collections.abc import Container, Iterator, Sequence
from typing import Final

from poolwarden.text import format_count
from poolwarden.tools.common.findings import Finding
from poolwarden.tools.doctor import statements
from poolwarden.tools.doctor.descriptions import (
    describe_congestions,
    describe_sessions,
    format_shares,
)
from poolwarden.tools.doctor.session_time import (
    Congestion,
    compute_wait_event_shares,
    count_statements,
    is_maintenance,
    list_observations,
)
from poolwarden.tools.doctor.views import Server, Session, State, list_pids

STUCK_AGE: Final = 1.0
"""Seconds. Under healthy load, every borrowed connection changes state sooner than this."""

REMEDIES: Final = {
    "held_idle": "Commit and release the connection before other work, such as an HTTP call. "
    "A larger pool only delays the exhaustion.",
    "slow_query": "Optimize the statement (start with EXPLAIN), and give it a statement timeout or "
    "a separate pool. A larger pool would run more of them at once.",
    "long_transaction": "Replace the per-row statements with one set-based statement or a batch, "
    "or commit more often. A larger pool would keep more of these transactions open.",
    "lock_wait": "Shorten the blocking transaction, and give migrations a lock timeout.",
}


def find_session_findings(
    server: Server, slow: float, overdue_pids: Container[int], congestions: Sequence[Congestion]
) -> Iterator[Finding]:
    """Report the sessions in `overdue_pids` or in `congestions`, and transactions over `slow`."""
    candidates = [session for session in server.clients if not is_maintenance(session)]
    overdue = [session for session in candidates if session.pid in overdue_pids]
    for cause, sessions in {
        "held_idle": [s for s in overdue if s.state is State.IN_TRANSACTION],
        "slow_query": [s for s in overdue if s.state is State.ACTIVE],
        "long_transaction": _find_long_transactions(server, candidates, slow, overdue_pids),
    }.items():
        matching = [congestion for congestion in congestions if congestion.cause == cause]
        if sessions or matching:
            yield _build_finding(server, cause, sessions, matching)


def _find_long_transactions(
    server: Server, sessions: Sequence[Session], slow: float, overdue_pids: Container[int]
) -> list[Session]:
    """Return those whose transaction is older than `slow` although its current state is not."""
    statement_counts = count_statements(list_observations(server))
    # A transaction that is old because it waited for a lock is not at fault.
    blocked_pids = {s.pid for s in list_observations(server) if s.state is State.BLOCKED}
    return [
        session
        for session in sessions
        if (session.transaction_age or 0) > slow
        and session.pid not in overdue_pids
        and session.pid not in blocked_pids
        and statement_counts[session.pid, session.transaction_id] > 1
    ]


def _build_finding(
    server: Server, cause: str, overdue: Sequence[Session], congestions: Sequence[Congestion]
) -> Finding:
    observations = [s for congestion in congestions for s in congestion.observations]
    # Observations are in sample order, so this keeps each session's latest one.
    sessions = list({session.pid: session for session in (*observations, *overdue)}.values())
    # Terminating a session that would release its connection within STUCK_AGE frees nothing.
    current = {session.pid: session for session in server.sessions}
    overdue_pids = {session.pid for session in overdue}
    targets = [
        session
        for session in sessions
        if session.pid in overdue_pids
        or (current.get(session.pid) is session and session.age >= STUCK_AGE)
    ]
    count, remedy = format_count(len(sessions), "session"), REMEDIES[cause]
    details = [*describe_congestions(congestions), *describe_sessions(sessions, server.dialect)]
    if cause == "held_idle":
        summary = f"{count} idle in a transaction while the application does other work."
        sql = statements.terminate_idle_transactions(server, targets)
        remedy += " To roll back and disconnect now:" if sql else ""
    elif cause == "slow_query":
        summary = f"{count} running slow statements, and not blocked."
        pids = {session.pid for session in sessions}
        shares = compute_wait_event_shares(s for s in list_observations(server) if s.pid in pids)
        details.append(f"Wait events: {format_shares(shares)}")
        sql = statements.cancel_statements(server, targets)
        remedy += " To cancel now:" if sql else ""
    else:
        summary = f"{count} running many short statements in one long transaction."
        sql = statements.terminate_transactions(server, targets)
        if server.supports_transaction_timeout:
            remedy += " Of the server's timeouts, only transaction_timeout limits them."
        remedy += " To roll back and disconnect now:" if sql else ""
    return Finding(cause, summary, remedy, tuple(details), sql, list_pids(sessions))
