"""Caches each lane's diagnosis, so that a storm of timeouts computes only a few."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Final

from poolwarden.connections.context import PoolContext
from poolwarden.connections.entry import PoolEntry
from poolwarden.core.lanes import LaneState, RejectionReason, Waiter
from poolwarden.core.slots import IN_USE
from poolwarden.core.statistics import HEALTHY_HOLD
from poolwarden.diagnosis.evidence import Evidence, collect_evidence
from poolwarden.diagnosis.pool_view import PoolView
from poolwarden.snapshot import Diagnosis

# A diagnosis's TTL is the age of the exhaustion when it was created, within this range.
_TTL_RANGE: Final = (0.5, 20.0)
_MIN_STORM_REFUSALS: Final = 20  # below this, the TTL stays at its minimum
_STORM_GAP: Final = 1.0  # seconds without a refusal that reset the count
_RECHECK_INTERVAL: Final = 0.1
_MIN_SHED_WINDOW: Final = 0.5  # an overload has lasted at least this long when shedding begins
# The share of the pool's time that may move to other kinds of hold: after, and within, the min TTL.
_MAX_CHANGE, _MAX_EARLY_CHANGE = 0.3, 0.6

type Profile = dict[object, float]  # shares of the pool's time, by kind of hold


@dataclass(eq=False, repr=False)
class CachedDiagnosis:
    """The latest diagnosis of one lane's exhaustion."""

    started_at: float
    created_at: float
    checked_at: float
    key: object
    profile: Profile
    ready: Any  # an event, set when the probe has answered or timed out
    refusal_count: int = 1  # including those of earlier entries in the same storm
    diagnosis: Diagnosis | None = None
    cost: float = 0.0  # seconds that it took to compute
    pending_evidence: Evidence | None = None  # diagnosed again if the probe answers late


def get_window_start(waiter: Waiter[PoolEntry], now: float) -> float:
    """A waiter that is shed has hardly waited, so its window is extended."""
    return (
        min(waiter.enqueued_at, now - _MIN_SHED_WINDOW)
        if waiter.outcome is RejectionReason.SHED
        else waiter.enqueued_at
    )


class DiagnosisCache:
    """Call with the lock held."""

    def __init__(self, context: PoolContext[PoolEntry]) -> None:
        self._context = context
        self._view: PoolView = context.state_machine
        self._entries: dict[LaneState, CachedDiagnosis] = {}

    def get_latest(self) -> Diagnosis | None:
        cached = max(self._entries.values(), key=lambda cached: cached.created_at, default=None)
        return cached.diagnosis if cached else None

    def get_entry(self, waiter: Waiter[PoolEntry], now: float) -> tuple[CachedDiagnosis, bool]:
        """Return the entry for this refusal, and whether it is new and has no diagnosis yet."""
        failure = self._view.growth_blocker
        key = (failure and failure.kind, waiter.outcome is RejectionReason.DEADLOCK)
        previous = self._entries.get(waiter.lane)
        is_same_key = previous is not None and previous.key == key
        if previous and is_same_key and self._is_valid(previous, waiter, now):
            previous.refusal_count += 1
            return previous, False
        started_at = (
            previous.started_at if previous and now - previous.checked_at < _TTL_RANGE[1] else now
        )
        profile, ready = self._build_profile(waiter, now), self._context.create_event()
        cached = self._entries[waiter.lane] = CachedDiagnosis(
            started_at, now, now, key, profile, ready
        )
        if previous and now - previous.checked_at < _STORM_GAP:
            cached.refusal_count += previous.refusal_count
        return cached, True

    def _is_valid(self, cached: CachedDiagnosis, waiter: Waiter[PoolEntry], now: float) -> bool:
        shortest, longest = _TTL_RANGE
        age = now - cached.created_at
        if cached.diagnosis is None and not cached.ready.is_set():
            return True
        # Isolated refusals, with spare capacity between them, may have different causes.
        was_relieved = self._view.get_relieved_at(waiter.lane) > cached.created_at
        if (
            was_relieved
            and waiter.enqueued_at > cached.created_at
            and cached.refusal_count < _MIN_STORM_REFUSALS
        ):
            is_sparse = now - cached.checked_at >= _RECHECK_INTERVAL / 2
            if is_sparse and waiter.outcome is RejectionReason.TIMEOUT:
                return False
        # A slow diagnosis would otherwise have expired by the time that it is finished.
        if cached.cost > _RECHECK_INTERVAL and age < cached.cost + shortest:
            return True
        ttl = (
            min(cached.created_at - cached.started_at, longest)
            if cached.refusal_count >= _MIN_STORM_REFUSALS
            else 0.0
        )
        # After a gap, the same call site may be serving a different route.
        if age > max(ttl, shortest) or now - cached.checked_at > _STORM_GAP:
            return False
        if now - cached.checked_at < _RECHECK_INTERVAL:
            return True
        cached.checked_at = now
        profile = self._build_profile(waiter, now)
        change = 1 - sum(
            min(share, profile.get(kind, 0.0)) for kind, share in cached.profile.items()
        )
        return profile == cached.profile or change < (
            _MAX_CHANGE if age > shortest else _MAX_EARLY_CHANGE
        )

    def _build_profile(self, waiter: Waiter[PoolEntry], now: float) -> Profile:
        """Summarize the evidence without reading stacks, SQL text or the server."""
        context, since = self._context, get_window_start(waiter, now)
        evidence, lanes, ended_holds = collect_evidence(
            self._view, context.name, now, waiter.lane, since
        )
        holds = [(h.site, h.start, h.end, float(h.sql_time)) for _, h in ended_holds]
        for entry in self._view.slots:
            if entry.state is IN_USE and entry.checkout.lane in lanes:
                running = now - (entry.checkout.sql_since or now)
                holds.append(
                    (
                        entry.checkout.site,
                        entry.checkout.acquired_at,
                        now,
                        entry.checkout.sql_time + running,
                    )
                )
        time: Profile = defaultdict(float, {None: evidence.healthy.hold_time})
        for site, start, end, sql_time in holds:
            held = end - start
            kind = (site.origin, sql_time >= held / 2) if held >= HEALTHY_HOLD else None
            time[kind] += end - max(start, now - evidence.window)
        total = sum(time.values()) or 1.0
        return {kind: seconds / total for kind, seconds in time.items()}
