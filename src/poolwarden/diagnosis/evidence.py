"""The inputs of a diagnosis, and the part of them that a `PoolView` provides."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Final

from poolwarden.core.exhaustion import is_backed_up
from poolwarden.core.lanes import LaneState
from poolwarden.core.slots import IN_USE, OPENING, RESETTING, VALIDATING, ConnectFailure, Slot
from poolwarden.core.statistics import HEALTHY_HOLD, LONGEST_WINDOW, LongHold, Usage
from poolwarden.diagnosis.pool_view import PoolView
from poolwarden.diagnosis.stalls import Stall
from poolwarden.snapshot import Holder
from poolwarden.text import format_duration

_MIN_WINDOW: Final = 0.25
_SAMPLE_TOLERANCE: Final = 0.02  # a queue's first usage sample follows its first waiter
# A pool that completes this many healthy holds a second may pause this long, as for a collection.
_BUSY_HOLD_RATE: Final = 10
_MAX_NORMAL_PAUSE: Final = 0.5
_FAILURE_TTL: Final = 5.0  # seconds after the pool last needed a connection
# A connection attempt or a validation is reported as unanswered within this range of ages.
_MIN_UNANSWERED_AGE, _MAX_UNANSWERED_AGE = 0.2, 1.0
_PENDING_TASKS: Final = {
    OPENING: "a connection attempt",
    VALIDATING: "a connection's validation",
    RESETTING: "a session reset",
}

# `Holder.waiting_at`, when waiters occupy all of a web server's worker threads.
WORKER_THREAD_QUEUE: Final = "the queue for a worker thread, and all of those wait for a connection"


@dataclass(frozen=True, kw_only=True)
class Backend:
    """A session, as the server reports it."""

    id: int
    running: bool | None  # None without the privilege to see it
    state: str = ""
    state_age: float = 0.0
    stuck_sending: bool = False  # the client is not reading its result
    blocked_by: tuple[int, ...] = ()
    client: str = ""  # its user, application and address
    statement: str | None = None  # redacted
    contends_for: str = ""  # its wait event, other than a row or table lock


@dataclass(frozen=True, kw_only=True)
class ProbeResult:
    """The backends that were queried, and all that block them."""

    backends: Mapping[int, Backend] = field(default_factory=dict)
    instance: object = None  # identifies the server that answered
    free_slots: int | None = None
    terminate: str = ""  # SQL that ends session {id}
    cancel: str = ""  # SQL that cancels the statement of session {id}
    cpu_wait: float | None = None  # the share of its time that a busy session waits for a CPU
    round_trip: float | None = None  # the duration of a trivial query
    presumed: bool = False  # inferred by the pool, without the server


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """The lowest connection limit that applies to the pool, when it last connected."""

    limit: int
    setting: str  # the limit's name
    used: int
    alike: int  # sessions with this pool's application name
    hosts: int  # client addresses of those sessions


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """The input of one diagnosis."""

    pool: str
    lane: str | None = None
    size: int  # connections that the waiters compete for
    open: int  # connections that the pool has
    max_size: int | None = None  # of the whole pool, which may exceed `size`
    window: float  # seconds of history considered: the wait, if there was one
    is_contended: bool  # whether a checkout has waited, or the next one would
    waiter_requests: tuple[str, ...] = ()  # of a sample of the waiters
    holders: tuple[Holder, ...] = ()  # current ones, and long holds that ended within `window`
    others: tuple[Holder, ...] = ()  # in lanes that do not compete, but may hold a lock
    scoped_sites: frozenset[str] = frozenset()  # whose holds are exactly one statement
    healthy: Usage = Usage()  # noqa: RUF009
    recent: Usage = Usage()  # noqa: RUF009  # `healthy`, over the second half of `window`
    baseline_sql_time: float | None = None
    leak_threshold: float | None = None
    failure: ConnectFailure | None = None
    pending_task: str | None = None  # that the waiters depend on, and is too recent to be a failure
    probe_result: ProbeResult | None = None
    round_trip: float | None = None  # from the latest probe, even if `probe_result` is inferred
    stall: Stall | None = None
    blocks_event_loop: bool = False  # a blocking checkout is waiting on an event loop's thread
    capacity: Capacity | None = None
    leak_remedy: str | None = None  # specific to the integration
    behind_pooler: bool = False  # so that the server's sessions cannot be matched to holders


def collect_evidence(
    view: PoolView, pool: str, now: float, lane: LaneState | None, since: float | None
) -> tuple[Evidence, list[LaneState], list[tuple[str, LongHold]]]:
    """Read the evidence for a waiter in `lane` since `since`, or else for the present.

    Also returns the competing lanes and their long holds, for the caller to describe as holders.
    """
    config = view.config
    if lane is None or since is None:
        lane, since = _find_exhausted_lane(view, now)
    window = min(max(now - since, _MIN_WINDOW), LONGEST_WINDOW)
    start = now - window
    lanes, size = list(view.lanes.values()), config.max_size
    if lane is not None:
        lanes = view.lanes.get_competing_lanes(lane)
        size = sum(each.in_use for each in lanes) + view.lanes.get_available_capacity(lane, size)
    failure, pending_task = _find_growth_obstacle(view, lane, now, since)
    evidence = Evidence(
        pool=pool,
        lane=lane.name if lane is not None and config.lanes else None,
        size=max(size, 1),
        open=view.open_count,
        max_size=config.max_size,
        window=window,
        is_contended=lane is not None,
        healthy=_sum_usage(lanes, now, start + _SAMPLE_TOLERANCE),
        recent=_sum_usage(lanes, now, now - window / 2),
        baseline_sql_time=lane.history.baseline_sql_time if lane is not None else None,
        leak_threshold=config.leak_threshold,
        failure=failure,
        pending_task=pending_task,
    )
    ended_holds = [
        (each.name, hold)
        for each in (lanes if lane is not None else ())
        for hold in takewhile(lambda hold: hold.end > start, reversed(each.history.long_holds))
    ]
    return evidence, lanes, ended_holds


def _sum_usage(lanes: list[LaneState], now: float, start: float) -> Usage:
    usages = [lane.history.compute_usage(lane.get_totals(now), start) for lane in lanes]
    span = max(usage.span for usage in usages)
    return Usage._make(map(sum, zip(*usages, strict=True)))._replace(span=span)


def _find_exhausted_lane(view: PoolView, now: float) -> tuple[LaneState | None, float]:
    """Return the lane that has been exhausted for longest, if any, and since when."""
    candidates = []
    for lane in view.lanes.values():
        if is_backed_up(lane, now):
            candidates.append((min(lane.queued_since, lane.head.enqueued_at), lane))
        elif lane.shedder.active or lane.refused_at > max(view.get_relieved_at(lane), now - 1):
            candidates.append((now - 1, lane))
        elif lane.in_use and not view.lanes.get_available_capacity(lane, view.config.max_size):
            # Nobody waits yet, but the next checkout will, unless a hold is about to end.
            competing_lanes = view.lanes.get_competing_lanes(lane)
            checkouts = (slot.checkout for slot in view.slots if slot.state is IN_USE)
            latest_at = max(
                (each.acquired_at for each in checkouts if each.lane in competing_lanes),
                default=now,
            )
            usage = lane.history.compute_usage(lane.get_totals(now), now - 2 * _MAX_NORMAL_PAUSE)
            is_busy = usage.holds >= _BUSY_HOLD_RATE * usage.span > 0
            if now - latest_at >= (_MAX_NORMAL_PAUSE if is_busy else HEALTHY_HOLD):
                candidates.append((latest_at, lane))
    since, exhausted = min(candidates, key=lambda candidate: candidate[0], default=(now, None))
    return exhausted, since


def _find_growth_obstacle(
    view: PoolView, lane: LaneState | None, now: float, since: float
) -> tuple[ConnectFailure | None, str | None]:
    """Return the failure, or else the pending task, that leaves spare capacity unused."""
    size = view.config.max_size
    if lane is None:
        needs_connection = (
            view.open_count < view.target_min_size
            or now < view.get_next_attempt_at() + _FAILURE_TTL
        )
        return view.backoff.failure if needs_connection and view.open_count < size else None, None
    if not view.lanes.get_available_capacity(lane, size):
        return None, None
    if view.growth_blocker and view.open_count < size:
        return view.growth_blocker, None
    pending: list[Slot] = [slot for slot in view.slots if slot.state in _PENDING_TASKS]
    if (oldest := min(pending, key=lambda slot: slot.scheduled_at, default=None)) is None:
        return None, None
    task, age = _PENDING_TASKS[oldest.state], now - oldest.scheduled_at
    if age < min(max((now - since) / 2, _MIN_UNANSWERED_AGE), _MAX_UNANSWERED_AGE):
        return None, f"{task} has been in progress for {format_duration(age)}"
    message = f"{task} has had no answer for {format_duration(age)}"
    return ConnectFailure("unreachable", message), None
