"""Selects the variant of a cause, which determines the summary and the remedy."""

from collections import Counter
from collections.abc import Sequence
from typing import Final

from poolwarden.core.statistics import HEALTHY_HOLD
from poolwarden.diagnosis.evidence import WORKER_THREAD_QUEUE, Evidence, ProbeResult
from poolwarden.diagnosis.lock_waits import find_queued_ddl, is_blocked
from poolwarden.diagnosis.size_advice import is_backlog_draining
from poolwarden.snapshot import Cause, Holder

_MIN_LOOP_STATEMENTS: Final = 20
_MAX_LOOP_PAUSE: Final = 0.005  # between statements: enough for an ORM, too little for other I/O
_MIN_SLOW_ROUND_TRIP: Final = 0.02
_MAX_ROUND_TRIPS_PER_STATEMENT: Final = 3  # BEGIN, prepare and execute


def select_variant(cause: Cause, holders: Sequence[Holder], evidence: Evidence) -> str | None:
    """`holders` are those of `cause`, the largest group first."""
    probe, stall = evidence.probe_result or ProbeResult(), evidence.stall
    match cause:
        case "held_idle":
            return _find_majority_activity(holders)
        case "slow_query":
            return _select_slow_query_variant(holders, evidence)
        case "lock_wait" if find_queued_ddl(holders, probe):
            return "queued_ddl"
        case "deadlock" if any(holder.waiting_at == WORKER_THREAD_QUEUE for holder in holders):
            return "thread_queue"
        case "deadlock" if any(is_blocked(holder, probe) for holder in holders):
            return "lock_owner"
        case "undersized" if is_backlog_draining(evidence):
            return "draining"
        case "process_stalled":
            if any(holder.activity == "blocking_checkout" for holder in holders):
                return "blocking_checkout"
            if stall is None or stall.blocker is None:
                return None
            return stall.blocker.activity or ("event_loop" if stall.is_event_loop else "gil")
    return None


def runs_statement_loop(holder: Holder) -> bool:
    """Return whether the hold consists of many short statements with no long pause among them."""
    mean_time = holder.mean_statement_time
    if holder.statement_count < _MIN_LOOP_STATEMENTS or not mean_time or not holder.sql_time:
        return False
    if max(holder.running or 0.0, holder.quiet or 0.0, mean_time) >= HEALTHY_HOLD:
        return False
    mean_pause = mean_time * (holder.held / holder.sql_time - 1)
    return mean_pause <= max(_MAX_LOOP_PAUSE, 2 * mean_time)


def _find_majority_activity(holders: Sequence[Holder]) -> str | None:
    """Consider the first group only: the remedy is read together with that group's call site."""
    first = holders[0] if holders else None
    activities = Counter(
        holder.activity
        for holder in holders
        if first and (holder.site, holder.request) == (first.site, first.request)
        if holder.ended is None or holder.activity
    )
    return max(activities, key=lambda each: (activities[each], each is not None), default=None)


def _select_slow_query_variant(holders: Sequence[Holder], evidence: Evidence) -> str | None:
    if not holders:
        return None
    if is_network_bound(holders, evidence):
        return "network"
    if sum(h.held for h in holders if runs_statement_loop(h)) > sum(h.held for h in holders) / 2:
        return "statement_loop"
    if (activity := _find_majority_activity(holders)) in ("commit", "listen"):
        return activity
    if evidence.probe_result and _has_server_finished(holders, evidence.probe_result):
        return "undelivered_result"
    # Statements were not counted, as in `diagnose()` with no waiter, but none is slow now.
    long_holds = [h for h in holders if h.ended is None and h.sql_time >= 2 * HEALTHY_HOLD]
    if long_holds and all(_get_statement_time(h) < h.sql_time / 10 for h in long_holds):
        return "statement_loop"
    return None


def _get_statement_time(holder: Holder) -> float:
    return max(holder.mean_statement_time or 0.0, holder.running or 0.0)


def is_network_bound(holders: Sequence[Holder], evidence: Evidence) -> bool:
    round_trip = evidence.round_trip
    if not holders or round_trip is None or round_trip < _MIN_SLOW_ROUND_TRIP:
        return False
    # The probe's own timing includes any stall of this process.
    if (stall := evidence.stall) and (stall.gil_wait or stall.get_overlap(evidence.window) > 0.1):
        return False
    durations = sorted(_get_statement_time(holder) or holder.sql_time for holder in holders)
    middle = len(durations) // 2
    median = (durations[middle] + durations[~middle]) / 2  # `statistics` is slow to import
    return median <= _MAX_ROUND_TRIPS_PER_STATEMENT * round_trip


def _has_server_finished(holders: Sequence[Holder], probe: ProbeResult) -> bool:
    """Return whether the server has finished most of the calls that have been running for long."""
    running = [holder for holder in holders if (holder.running or 0.0) >= HEALTHY_HOLD]
    backends = [probe.backends.get(holder.backend or 0) for holder in running]
    finished_count = sum(
        backend.stuck_sending
        or (backend.running is False and backend.state_age >= 2 * HEALTHY_HOLD)
        for backend in backends
        if backend
    )
    return finished_count > len(running) / 2
