"""Determines why a client's pool has waiters, from its metrics and its sessions on the server."""

import math
from collections.abc import Sequence
from statistics import median
from typing import Final

from poolwarden.diagnosis.erlang import recommend_size
from poolwarden.text import format_count, format_duration
from poolwarden.tools.common.findings import Finding
from poolwarden.tools.doctor.descriptions import describe_sessions
from poolwarden.tools.doctor.pool_sessions import PoolSessions
from poolwarden.tools.doctor.session_findings import REMEDIES, STUCK_AGE
from poolwarden.tools.doctor.session_time import MIN_IDLE_AGE, Congestion
from poolwarden.tools.doctor.views import PoolMetrics, Server, State, group_sessions, list_pids

_CAUSE_BY_STATE: Final = {
    State.IDLE: ("leak", "checked out, but idle on the server"),
    State.IN_TRANSACTION: ("held_idle", "idle in a transaction"),
    State.BLOCKED: ("lock_wait", "blocked on a lock"),
    State.ACTIVE: ("slow_query", "running long statements"),
}
_LEAK_CAVEAT: Final = (
    "Some sessions are idle, and are assumed to belong to a sibling process. They could be a leak: "
    "a metrics URL with hold times would show that."
)
_LEAK_REMEDIES: Final = {
    "HikariCP": "Close each connection with try-with-resources. To log the call site, set "
    "leakDetectionThreshold (in Spring, spring.datasource.hikari.leak-detection-threshold=30000).",
    "poolwarden": "Acquire each connection in a `with` block. The `poolwarden` logger names the "
    "call site after leak_threshold.",
    "node-postgres": "Call client.release() in a `finally` block, or use pool.query().",
    "OpenTelemetry": "Release each connection on every path, and enable the pool's leak detection.",
}


def find_pool_finding(
    server: Server,
    pool: PoolMetrics,
    matched: PoolSessions,
    congestion: Congestion | None,
    *,
    server_is_congested: bool,
) -> Finding | None:
    """`congestion` is that of the `matched` sessions, whatever their number."""
    if not pool.is_full:
        # A full server or an exhausted budget prevents growth, and is a separate finding.
        lacks_budget = pool.library == "poolwarden" and any(b.is_exhausted for b in server.budgets)
        return None if lacks_budget or not server.slots.free else _explain_waiters_below_limit(pool)
    if congestion:
        remedy, pids = REMEDIES[congestion.cause], list_pids(congestion.observations)
        return Finding(
            congestion.cause, _summarize_pool(pool), remedy, (str(congestion),), pids=pids
        )

    observations = matched.observations
    running_count = sum(s.state in (State.ACTIVE, State.BLOCKED) for s in observations)
    if _detaches_holders(pool) and running_count <= len(observations) / 2:
        return _build_detaching(pool, list_pids(matched.sessions))

    sessions = matched.sessions
    stuck = group_sessions((s for s in sessions if s.age >= STUCK_AGE), lambda s: s.state)
    counts = {state: len(group) for state, group in stuck.items()}
    if State.IDLE in counts:
        # Sibling processes' idle connections may be among these, so count only those that must be
        # this pool's. A stalled pool owns none of the sessions that change state.
        candidate_count = sum(counts.values()) if pool.is_stalled else len(sessions)
        counts[State.IDLE] -= max(0, candidate_count - pool.in_use)
    state = max(counts, key=counts.__getitem__, default=State.IDLE)

    if counts.get(state, 0) < max(1, pool.in_use / 4) or _has_short_holds(pool):
        if _is_held_without_sql(server, pool, matched):
            detail = "Its connections are checked out, but mostly idle outside any transaction."
            remedy, pids = REMEDIES["held_idle"], list_pids(sessions)
            return Finding("held_idle", _summarize_pool(pool), remedy, (detail,), pids=pids)
        if (sessions and not pool.is_stalled) or (
            _has_short_holds(pool) and not server_is_congested
        ):
            may_leak = pool.held is None or pool.window is None
            may_leak = may_leak and len(stuck.get(State.IDLE, ())) >= pool.in_use / 4
            return _build_undersized(server, pool, [_LEAK_CAVEAT] if may_leak else [])
        return _build_unexplained(server, pool)

    cause, description = _CAUSE_BY_STATE[state]
    title = f"{format_count(min(counts[state], pool.in_use), 'connection')} {description}:"
    details = describe_sessions(stuck[state], server.dialect, title)
    if cause == "leak" and _has_long_holds(pool):
        cause = "held_idle"
        details.append(
            f"They are returned, after {format_duration(pool.mean_hold or 0)} on average."
        )
    remedy = _get_remedy(cause, pool)
    return Finding(
        cause, _summarize_pool(pool), remedy, tuple(details), pids=list_pids(stuck[state])
    )


def find_pool_finding_behind_pooler(
    pool: PoolMetrics, linked_count: int, *, server_is_congested: bool
) -> Finding | None:
    """PgBouncer has no queue, and `linked_count` of its clients have a server connection."""
    if not pool.is_full:
        return _explain_waiters_below_limit(pool)
    summary = _summarize_pool(pool)
    details = (
        f"PgBouncer has no queue, and {format_count(linked_count, 'server connection')} in use.",
    )
    if server_is_congested and linked_count > pool.in_use / 2:
        remedy = "Fix the findings on the server first: they keep its connections checked out."
        return Finding("pool_full", summary, remedy, details)
    if linked_count <= pool.in_use / 2 and (pool.is_stalled or _has_long_holds(pool)):
        cause = "leak" if pool.is_stalled else "held_idle"
        return Finding(cause, summary, _get_remedy(cause, pool), details)
    if _detaches_holders(pool):
        return _build_detaching(pool, ())
    if _has_short_holds(pool):
        if linked_count < pool.in_use / 4 and (pool.mean_hold or 0) >= 2 * MIN_IDLE_AGE:
            return Finding("held_idle", summary, REMEDIES["held_idle"], details)
        remedy = "Raise its size, which costs the server no slot. `poolwarden size` computes it."
        return Finding("undersized", summary, remedy, details)
    remedy = "Give the server's URL and a lower --slow to see what its transactions are doing."
    if pool.window is None:
        remedy = "Give --metrics as a URL: hold times distinguish a leak from a small pool."
    return Finding("pool_full", summary, remedy, details)


def _summarize_pool(pool: PoolMetrics) -> str:
    return f"Pool {pool.name} is full: {pool}."


def _get_remedy(cause: str, pool: PoolMetrics) -> str:
    return REMEDIES.get(cause) or (
        f"Some code acquires a connection and never releases it. {_LEAK_REMEDIES[pool.library]} "
        "A restart frees the connections for now; a larger pool only delays the exhaustion."
    )


def _has_short_holds(pool: PoolMetrics) -> bool:
    return pool.completed_load > pool.in_use * 0.75 and (pool.mean_hold or 0) < STUCK_AGE


def _detaches_holders(pool: PoolMetrics) -> bool:
    """A detach ends a hold early, so short holds do not show that the work is healthy."""
    return pool.window is not None and pool.detaches >= max(1, (pool.returns or 0) / 4)


def _build_detaching(pool: PoolMetrics, pids: tuple[int, ...]) -> Finding:
    detail = (
        f"It detaches {pool.detaches / (pool.window or 1):,.0f} idle holders a second to serve its "
        "waiters. A larger pool would fill with idle holders too."
    )
    remedy = f"{REMEDIES['held_idle']} `poolwarden watch` lists the detached call sites."
    return Finding("held_idle", _summarize_pool(pool), remedy, (detail,), pids=pids)


def _has_long_holds(pool: PoolMetrics) -> bool:
    return pool.completed_load >= pool.in_use / 2 and (pool.mean_hold or 0) >= STUCK_AGE


def _is_held_without_sql(server: Server, pool: PoolMetrics, matched: PoolSessions) -> bool:
    """Return whether the connections are reused, but idle in autocommit for most of each hold."""
    if pool.window is None:  # a saved file does not show that the pool was full while sampled
        return False
    observations = matched.observations
    busy_count = sum(s.state is not State.IDLE for s in observations) / len(server.samples)
    # Longer idle periods are leaks, or the spare connections of a sibling process.
    idle_ages = [s.age for s in observations if s.state is State.IDLE and s.age < STUCK_AGE]
    is_mostly_idle = busy_count < pool.in_use / 4 and len(idle_ages) / len(server.samples) >= (
        pool.in_use / 2
    )
    return is_mostly_idle and median(idle_ages) >= MIN_IDLE_AGE


def _explain_waiters_below_limit(pool: PoolMetrics) -> Finding | None:
    if pool.waiting and pool.in_use == 0 and pool.idle == 0:
        return Finding(
            "unreachable",
            f"Pool {pool.name} has no connections, and {pool.waiting:,} waiting.",
            "The doctor can connect and the application cannot. Find the driver's error in the "
            "application's log: check the address, the password and the network.",
        )
    if not pool.still_waiting:
        return None
    reason = "New connections are failing or slow to open."
    remedy = "Find the driver's error in the application's log."
    if pool.library == "poolwarden":
        reason = (
            "One lane is full, one of the workers that these metrics sum is full, or new "
            "connections are failing."
        )
        remedy = "The application's log has the diagnosis, and so does `poolwarden watch`."
    summary = f"Pool {pool.name} is below its maximum size, but has a lasting queue: {pool}."
    return Finding("pool_full", summary, remedy, (reason,))


def _build_unexplained(server: Server, pool: PoolMetrics) -> Finding:
    reason = "Its sessions could not be identified on this server"
    remedy = (
        "If it uses another server or a pooler, give doctor that server's URL. Otherwise name its "
        "sessions with --application."
    )
    if server.hidden_count:
        reason = "Its sessions may be among those that are hidden from the doctor"
        remedy = "Run doctor again with the privilege to see them."
    return Finding(
        "pool_full", _summarize_pool(pool), remedy, (f"{reason}, so the cause is unknown.",)
    )


def _build_undersized(server: Server, pool: PoolMetrics, caveats: Sequence[str]) -> Finding:
    details = ["Its connections are busy with short, healthy work."]
    remedy = "Raise its size. `poolwarden size` computes the value."
    if pool.window and pool.returns and pool.mean_hold:
        rate = pool.returns / pool.window
        details.append(
            f"{rate:,.0f} checkouts a second, held {format_duration(pool.mean_hold)} each."
        )
        size = recommend_size(min(pool.completed_load, pool.in_use))
        remedy = (
            f"Raise its size to at least {max(size, pool.in_use + 1):,}"
            f"{' across its workers' if pool.sums_workers else ''}, which the served load needs. "
            "The rejected load may need more."
        )
    free_slots = format_count(server.slots.free, "slot")
    if server.slots.free < math.ceil(pool.in_use / 2):
        remedy = (
            f"Do not raise its size: the server has only {free_slots} free. Shorten the holds, or "
            "put a pooler such as PgBouncer in front."
        )
    else:
        remedy += (
            f" The server has {free_slots} free for all instances together. If its cores are "
            "already busy, shorten the holds instead."
        )
    return Finding("undersized", _summarize_pool(pool), remedy, (*details, *caveats))
