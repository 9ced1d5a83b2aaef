"""Findings on lock waits: a chain behind one lasting blocker, or contention for a hot row."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import Final

from poolwarden.text import format_count
from poolwarden.tools.common.findings import Finding
from poolwarden.tools.doctor import statements
from poolwarden.tools.doctor.descriptions import MAX_GROUPS, describe_congestions, describe_sessions
from poolwarden.tools.doctor.locks import LockChain, trace_lock_chains
from poolwarden.tools.doctor.session_findings import REMEDIES
from poolwarden.tools.doctor.session_time import Congestion
from poolwarden.tools.doctor.views import Sample, Server, Session, State, list_pids

_MAX_LEVELS: Final = 4
_PREPARED_TRANSACTION_PID: Final = 0  # as pg_blocking_pids() reports it
_CONTENTION_REMEDY: Final = (
    "These transactions run one at a time, so a larger pool only lengthens the queue, and "
    "terminating the holder admits just the next one. Take the lock last in the transaction and "
    "commit at once, or spread the updates over more rows."
)


def find_lock_findings(
    server: Server, overdue_pids: Container[int], congestions: Sequence[Congestion]
) -> Iterator[Finding]:
    """Report each chain that has a waiter in `overdue_pids` or in a lock_wait congestion."""
    congestions = [congestion for congestion in congestions if congestion.cause == "lock_wait"]
    congested_pids = {pid for congestion in congestions for pid in congestion.pids}

    def trace_reported_chains(sample: Sample) -> list[LockChain]:
        return [
            chain
            for chain in trace_lock_chains(sample)
            if any(s.pid in overdue_pids or s.pid in congested_pids for s in chain.waiters)
        ]

    history = [(s, chains) for s in server.samples if (chains := trace_reported_chains(s))]
    if not history:
        return
    # For each transaction, the number of samples in which it is a root blocker.
    root_counts = Counter(
        (root.pid, root.transaction_id)
        for sample, chains in history
        for root in _list_roots(sample, chains)
    )
    sample, chains = history[-1]
    if sample is not server.sessions:  # the waits ended during the sampling
        if congestions:
            yield _build_contention(server, sample, chains, congestions, len(root_counts))
        return

    def is_lasting(chain: LockChain) -> bool:
        roots = _list_roots(sample, [chain])
        if not roots:
            return (
                _PREPARED_TRANSACTION_PID in chain.root_pids
                or not congestions
                or any(s.pid in overdue_pids for s in chain.waiters)
            )
        return bool(_list_migrations(chain)) or any(
            root.pid in overdue_pids
            or root_counts[root.pid, root.transaction_id] > len(history) / 2
            for root in roots
        )

    contended = []
    for chain in chains:
        if is_lasting(chain):
            pids = {session.pid for session in chain.waiters}
            yield _build_chain(server, chain, [c for c in congestions if c.pids & pids])
        else:
            contended.append(chain)
    # A session in hand-over between two holders is untraced for an instant.
    if contended and (len(contended) == len(chains) or any(c.root_pids for c in contended)):
        yield _build_contention(server, sample, contended, congestions, len(root_counts))


def _list_roots(sample: Sample, chains: Sequence[LockChain]) -> list[Session]:
    pids = {pid for chain in chains for pid in chain.root_pids}
    return [session for session in sample if session.pid in pids]


def _list_migrations(chain: LockChain) -> list[Session]:
    """Return the direct waiters whose request for a table lock blocks the following level."""
    blocker_pids = {pid for session in chain.waiters for pid in session.blocked_by}
    return [
        session
        for session in chain.levels[0]
        if session.pid in blocker_pids
        and session.requested_lock
        and session.requested_lock.is_table_level
    ]


def _build_contention(
    server: Server,
    sample: Sample,
    chains: Sequence[LockChain],
    congestions: Sequence[Congestion],
    holder_count: int,
) -> Finding:
    waiters = list({s.pid: s for chain in chains for s in chain.waiters}.values())
    roots = _list_roots(sample, chains)
    details = describe_congestions(congestions)
    if holder_count > 1:
        details.append(f"At least {holder_count:,} transactions held the lock in turn.")
    if roots:
        details += describe_sessions(roots, server.dialect, "Latest holder:")
    details += describe_sessions(waiters, server.dialect, "Waiting:")
    summary = f"{format_count(len(waiters), 'session')} queued for a contended lock."
    remedy = _CONTENTION_REMEDY
    if sample is not server.sessions and holder_count <= 1:
        summary = f"{format_count(len(waiters), 'session')} blocked until the holder finished."
        remedy = REMEDIES["lock_wait"]
    observations = [s for congestion in congestions for s in congestion.observations]
    pids = list_pids((*roots, *waiters, *observations))
    return Finding("lock_wait", summary, remedy, tuple(details), pids=pids)


def _build_chain(server: Server, chain: LockChain, congestions: Sequence[Congestion]) -> Finding:
    roots, waiters = _list_roots(server.sessions, [chain]), chain.waiters
    details, remedy, sql = (
        _explain_roots(server, chain, roots) if roots else _explain_missing_root(server, chain)
    )
    # Row-lock waiters queue behind each other by arrival, which says nothing about the cause.
    levels = [waiters]
    if _list_migrations(chain):
        deepest = [session for level in chain.levels[_MAX_LEVELS - 1 :] for session in level]
        levels = [*chain.levels[: _MAX_LEVELS - 1], *filter(None, [deepest])]
    for depth, level in enumerate(levels):
        title = f"Waiting behind {_format_pids(levels[depth - 1])}:" if depth else "Waiting:"
        details += describe_sessions(level, server.dialect, title)
    blocker = _format_pids(roots) if roots else "a lock"
    return Finding(
        "lock_wait",
        f"{format_count(len(waiters), 'session')} blocked behind {blocker}.",
        remedy,
        (*describe_congestions(congestions), *details),
        sql,
        (*list_pids(roots), *list_pids(waiters)),
    )


def _format_pids(sessions: Sequence[Session]) -> str:
    pids = list_pids(sessions)
    omitted = f" and {len(pids) - MAX_GROUPS:,} more" if len(pids) > MAX_GROUPS else ""
    return f"pid {', '.join(map(str, pids[:MAX_GROUPS]))}{omitted}"


def _explain_roots(
    server: Server, chain: LockChain, roots: Sequence[Session]
) -> tuple[list[str], str, tuple[str, ...]]:
    """Return the detail lines, the remedy and its SQL."""
    details = describe_sessions(roots, server.dialect, "Root blocker:")
    # A root that began after the longest wait did not cause that wait. One second of tolerance
    # covers MySQL's transaction ages, which are whole seconds.
    longest_wait = max(waiter.age for waiter in chain.waiters)
    targets = [s for s in roots if (s.transaction_age or longest_wait) >= longest_wait - 1] or roots
    migrations = _list_migrations(chain)
    if migrations and any(root.state is State.ACTIVE for root in targets):
        remedy = (
            f"The queue is behind the table lock that {_format_pids(migrations)} requests. Run "
            "that statement with a lock timeout, after the root blocker has finished. To cancel it "
            "and release the queue now, without interrupting the root blocker:"
        )
        return details, remedy, statements.cancel_statements(server, migrations)
    remedy = f"{REMEDIES['lock_wait']} To roll back the root blocker and release the queue now:"
    return details, remedy, statements.terminate_blockers(server, targets)


def _explain_missing_root(
    server: Server, chain: LockChain
) -> tuple[list[str], str, tuple[str, ...]]:
    if server.dialect == "postgresql" and _PREPARED_TRANSACTION_PID in chain.root_pids:
        return (
            ["Root blocker: a prepared transaction, which has no session."],
            "Finish it with COMMIT PREPARED or ROLLBACK PREPARED. To find its name:",
            ("SELECT gid, prepared, owner, database FROM pg_prepared_xacts;",),
        )
    open_transactions = [
        s for s in server.sessions if s.transaction_age is not None and s.state is not State.BLOCKED
    ]
    details = ["The server does not name the blocker."]
    if not open_transactions:
        return details, REMEDIES["lock_wait"], ()
    oldest = max(open_transactions, key=lambda session: session.transaction_age or 0)
    title = "The oldest open transaction is the likeliest:"
    return (
        details + describe_sessions([oldest], server.dialect, title),
        f"{REMEDIES['lock_wait']} If that transaction uses the same table, this rolls it back:",
        statements.terminate_blockers(server, [oldest]),
    )
