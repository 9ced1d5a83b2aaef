"""Identifies a pool's sessions on the server, from its name and its metrics."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Final

from poolwarden.drivers.postgresql.application_name import PREFIX, build_application_prefix
from poolwarden.tools.doctor.session_findings import STUCK_AGE
from poolwarden.tools.doctor.session_time import list_observations
from poolwarden.tools.doctor.views import PoolMetrics, Server, Session, State, group_sessions

# The server may have terminated some of the connections that the pool counts as in use.
_MIN_PRESENT_SHARE: Final = 0.8


@dataclass(frozen=True)
class PoolSessions:
    sessions: Sequence[Session] = ()
    """In the last sample."""
    observations: Sequence[Session] = ()
    """In every sample."""
    caveats: tuple[str, ...] = ()


def match_sessions(
    server: Server, pool: PoolMetrics, applications: Sequence[str], claimed_pids: Container[int]
) -> PoolSessions:
    """Return the likeliest client. One in `claimed_pids`, another pool's, is the last choice."""
    visible = _filter_by_name(
        [s for s in server.clients if s.state is not State.HIDDEN], pool, applications
    )
    groups = list(group_sessions(visible, lambda s: s.pool_key).values())
    if pool.sums_workers:
        groups = list(group_sessions(visible, lambda s: (s.origin, s.database)).values())
    large = [group for group in groups if len(group) >= pool.in_use * _MIN_PRESENT_SHARE]
    candidates = [group for group in large if group[0].database == server.database] or large
    if not candidates:
        return PoolSessions()

    def rank_candidate(group: list[Session]) -> tuple[bool, bool, int, int]:
        changing_count = sum(session.age < STUCK_AGE for session in group)
        contradicts_metrics = (
            pool.is_stalled and changing_count > len(group) / 2
        ) or changing_count < pool.completed_load / 2
        size_difference = abs(len(group) - pool.in_use - (pool.idle or 0))
        return contradicts_metrics, group[0].pid in claimed_pids, size_difference, -changing_count

    best = min(candidates, key=rank_candidate)
    keys = {session.pool_key for session in best}
    observations = [session for session in list_observations(server) if session.pool_key in keys]
    if len(candidates) == 1:
        return PoolSessions(best, observations)
    caveat = (
        f"Its sessions are assumed to be those of {best[0].origin}, the likeliest of "
        f"{len(candidates):,} clients. If not, pass --application."
    )
    return PoolSessions(best, observations, (caveat,))


def _filter_by_name(
    sessions: Sequence[Session], pool: PoolMetrics, applications: Sequence[str]
) -> list[Session]:
    def select_sessions(*names: str | None) -> list[Session]:
        return [s for s in sessions if s.application in names or s.user in names]

    if applications:
        sessions = select_sessions(*applications)
    name = pool.name.partition("@")[0]
    pool_names = (pool.name, name, build_application_prefix(name))
    return (
        [session for session in sessions if session.application in pool_names]
        or select_sessions(pool.application)
        or [s for s in sessions if applications or not s.application.startswith(PREFIX)]
    )
