"""Measures how each client's sessions spend their time, and detects a dominant unhealthy state.

One session in one sample is an observation. The share of a client's observations that show a
state estimates the share of its session time in that state, however short each occurrence is.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import Final

from poolwarden.text import format_duration
from poolwarden.tools.doctor.views import Server, Session, State

# Lock waits do no work at all, so a smaller share of them counts.
_MIN_BLOCKED_SHARE: Final = 0.3
_MIN_SHARE: Final = 0.5
# With fewer sessions in the state on average, the client is one job, not a pool under load.
_MIN_MEAN_COUNT: Final = 2.5
# Minimum median ages. A sample falls halfway through a state on average, so each is half of the
# duration that it detects. Healthy transactions are idle for one round trip between statements.
MIN_IDLE_AGE: Final = 0.05
_MIN_STATEMENT_AGE: Final = 0.25
_MIN_TRANSACTION_AGE: Final = 0.25
_MIN_STATEMENT_COUNT: Final = 3

_MAINTENANCE_SQL: Final = re.compile(
    r"\s*(vacuum|analy[sz]e|reindex|optimize|create\s+(unique\s+)?index\s+concurrently)\b",
    re.IGNORECASE,
)
_MAINTENANCE_PROGRAMS: Final = frozenset(
    {"pg_dump", "pg_restore", "pg_basebackup", "pg_repack", "mysqldump", "mariadb-dump"}
)


@dataclass(frozen=True)
class Congestion:
    """An unhealthy state that takes a large share of one client's session time."""

    cause: str
    client: str
    share: float
    mean_count: float
    observations: tuple[Session, ...]
    """Those that show the state."""

    @cached_property
    def pids(self) -> set[int]:
        return {session.pid for session in self.observations}

    def __str__(self) -> str:
        if self.cause == "long_transaction":
            state, ages = "in long transactions", [s.transaction_age for s in self.observations]
        else:
            state, ages = self.observations[0].state, [s.age for s in self.observations]
        return (
            f"{self.client}: {self.share:.0%} of session time {state}; {self.mean_count:,.3g} "
            f"sessions on average, for up to {format_duration(max(age or 0 for age in ages))} each."
        )


def is_maintenance(session: Session) -> bool:
    is_running = session.state is State.ACTIVE and _MAINTENANCE_SQL.match(session.sql)
    return bool(is_running) or session.application in _MAINTENANCE_PROGRAMS


def list_observations(server: Server) -> list[Session]:
    return [session for sample in server.samples for session in sample if not session.worker]


def find_congestions(server: Server) -> list[Congestion]:
    """Check each application as a whole, then each of its pools, so that neither hides a state."""
    observations = [s for s in list_observations(server) if not is_maintenance(s)]

    def detect_group_congestion(group: Sequence[Session]) -> Congestion | None:
        congestion = detect_congestion(group, len(server.samples))
        if congestion is None or congestion.mean_count >= _MIN_MEAN_COUNT:
            return congestion
        is_pool_blocked = congestion.cause == "lock_wait" and congestion.share == 1
        return congestion if is_pool_blocked and congestion.mean_count > 1 else None

    congestions = []
    for application in _partition_observations(
        observations, lambda s: (s.application, s.user, s.database)
    ):
        if congestion := detect_group_congestion(application):
            congestions.append(congestion)
        elif len(pools := _partition_observations(application, lambda s: s.pool_key)) > 1:
            congestions += filter(None, map(detect_group_congestion, pools))
    return sorted(congestions, key=lambda congestion: -congestion.mean_count)


def detect_congestion(observations: Sequence[Session], sample_count: int) -> Congestion | None:
    """Return the unhealthy state, if any, that dominates one client's `observations`."""
    blocked, idle, active = (
        [session for session in observations if session.state is state]
        for state in (State.BLOCKED, State.IN_TRANSACTION, State.ACTIVE)
    )
    statement_counts = count_statements(observations)
    in_long_transaction = [
        session
        for session in (*idle, *active)
        if statement_counts[session.pid, session.transaction_id] >= _MIN_STATEMENT_COUNT
    ]
    transaction_ages = [session.transaction_age or 0 for session in in_long_transaction]
    # In order of precedence: a lock wait also makes statements and transactions long.
    for cause, matching, min_share, ages, min_age in (
        ("lock_wait", blocked, _MIN_BLOCKED_SHARE, [0.0], 0.0),
        ("held_idle", idle, _MIN_SHARE, [s.age for s in idle], MIN_IDLE_AGE),
        ("slow_query", active, _MIN_SHARE, [s.age for s in active], _MIN_STATEMENT_AGE),
        (
            "long_transaction",
            in_long_transaction,
            _MIN_SHARE,
            transaction_ages,
            _MIN_TRANSACTION_AGE,
        ),
    ):
        if matching and len(matching) >= min_share * len(observations) and median(ages) >= min_age:
            share, mean_count = len(matching) / len(observations), len(matching) / sample_count
            return Congestion(cause, _format_client(matching), share, mean_count, tuple(matching))
    return None


def count_statements(observations: Iterable[Session]) -> Counter[tuple[int, str]]:
    """Return the number of distinct statements sampled in each (pid, transaction_id)."""
    statements = {(s.pid, s.transaction_id, s.statement_id) for s in observations}
    return Counter((pid, transaction_id) for pid, transaction_id, _ in statements if transaction_id)


def compute_state_shares(server: Server) -> dict[str, float]:
    """Return each state's share of all clients' session time."""
    return _compute_shares(session.state for session in list_observations(server))


def compute_wait_event_shares(observations: Iterable[Session]) -> dict[str, float]:
    """Return each wait event's share of the time spent in statements."""
    return _compute_shares(
        session.wait_event or "CPU"
        for session in observations
        if session.state in (State.ACTIVE, State.BLOCKED)
    )


def _compute_shares(names: Iterable[str]) -> dict[str, float]:
    counts = Counter(names)
    return {name: round(count / counts.total(), 3) for name, count in counts.most_common()}


def _partition_observations(
    observations: Iterable[Session], key: Callable[[Session], Hashable]
) -> list[list[Session]]:
    groups = defaultdict(list)
    for session in observations:
        groups[key(session)].append(session)
    return list(groups.values())


def _format_client(observations: Sequence[Session]) -> str:
    first, host_count = observations[0], len({session.host for session in observations})
    if host_count == 1:
        return first.origin
    return f"{first.origin.removesuffix(f' from {first.host}')} from {host_count:,} hosts"
