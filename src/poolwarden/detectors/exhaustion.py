"""Collects the evidence for a diagnosis, and builds the errors and warnings that report it."""

import logging
import math
from collections import OrderedDict
from dataclasses import replace
from time import monotonic
from typing import Any, Final

from poolwarden.config import DEFAULT_LANE
from poolwarden.connections.context import PoolContext
from poolwarden.connections.entry import PoolEntry
from poolwarden.core.exhaustion import ExhaustionState
from poolwarden.core.lanes import LaneState, RejectionReason, Waiter
from poolwarden.core.snapshots import build_snapshot
from poolwarden.core.statistics import HEALTHY_HOLD
from poolwarden.detectors.diagnosis_cache import CachedDiagnosis, DiagnosisCache, get_window_start
from poolwarden.detectors.holders import HolderCollector
from poolwarden.detectors.ownership import CheckoutSnapshot
from poolwarden.detectors.server_probe import ProbeRequest, ServerProbe
from poolwarden.detectors.stalls import StallMonitor
from poolwarden.diagnosis.causes import diagnose
from poolwarden.diagnosis.evidence import Evidence, ProbeResult, collect_evidence
from poolwarden.diagnosis.lock_waits import infer_lock_waits, takes_locks
from poolwarden.diagnosis.messages import build_pooler_queue_failure
from poolwarden.diagnosis.variants import is_network_bound
from poolwarden.errors import ConnectFailed, PoolExhausted
from poolwarden.snapshot import Diagnosis, Holder, Snapshot
from poolwarden.text import format_duration

_PROBE_TIMEOUT: Final = 0.18  # the most by which a probe delays a checkout's error
_PROBE_LEAD_TIME: Final = 3.0  # how long before a queue's first timeout the early probe starts
_PROBE_RESULT_TTL: Final = 5.0
_MAX_DIAGNOSIS_WAIT: Final = 5.0  # for another thread's diagnosis, in a starved process
_EARLY_PROBE_INTERVAL: Final = 1.0
_MIN_DECODING_SHARE: Final = 0.05  # of a hold; the other holders' decoding delays it too
_MAX_OBSERVED_HOLDS: Final = 256
_POOLER_QUEUE_DELAY: Final = 0.15  # a pooler that takes this long has no free server connection
_MIN_REPORTED_AGE: Final = 1.0  # from this age, an error states how old its diagnosis is


class ExhaustionDetector:
    def __init__(self, context: PoolContext[PoolEntry], probe: ServerProbe) -> None:
        self._probe = probe
        self._context = context
        self._cache = DiagnosisCache(context)
        self._state = ExhaustionState()
        self.stall_monitor = StallMonitor(context)
        self._observed: OrderedDict[float, Holder] = OrderedDict()  # by `acquired_at`
        self._probe_request: ProbeRequest[ProbeResult] | None = None  # may still be running
        self._probed_at = self._probed_early_at = -math.inf
        self._probe_done: Any = None  # an event, while a diagnosis waits for a probe

    def snapshot(self) -> Snapshot:
        context = self._context
        with context.lock:
            counts = build_snapshot(
                context.state_machine, context.name, resets=context.resets, leaks=context.leaks
            )
            counters = replace(
                counts.counters, reclaimed=dict(context.reclaimed), lag=self.stall_monitor.get_lag()
            )
            collector = HolderCollector(context)
            holds = [
                *collector.holds,
                *map(CheckoutSnapshot.from_entry, context.state_machine.detached),
            ]
        return replace(counts, counters=counters, holders=tuple(map(collector.build_holder, holds)))

    async def diagnose(self, *, probe_timeout: float = 1.0) -> Diagnosis:
        """Diagnose the lane that has waited longest. A probe gets `probe_timeout` seconds."""
        evidence = self.collect_evidence()
        draft = diagnose(evidence)
        if _needs_probe(draft) and (probed := await self._run_probe(evidence, probe_timeout)):
            return diagnose(probed)
        return draft

    def collect_evidence(
        self, lane: LaneState | None = None, since: float | None = None
    ) -> Evidence:
        """Collect the evidence that needs no probe. Safe to call from any thread."""
        context = self._context
        with context.lock:
            collector = HolderCollector(context)
            evidence, lanes, ended_holds = collect_evidence(
                context.state_machine, context.name, collector.now, lane, since
            )
            dropped, growth_blocker = set(context.dropped), context.state_machine.growth_blocker
        competing_lanes = {each.name for each in lanes}
        decoding_times = self.stall_monitor.get_decoding_times()

        def add_history(holder: Holder, acquired_at: float) -> Holder:
            if decoding_times.get(acquired_at, 0.0) > _MIN_DECODING_SHARE * holder.held:
                holder = replace(holder, activity="decoding")
            return self._add_observed_state(holder, acquired_at)

        current = [
            add_history(collector.build_detailed_holder(h), h.acquired_at) for h in collector.holds
        ]
        ended = [
            add_history(collector.describe_ended(h, name, is_dropped=h.start in dropped), h.start)
            for name, h in ended_holds
        ]
        loops = collector.event_loops
        holder_loops = [loop for loop in set(loops) if loops.count(loop) >= len(current) / 2]
        running = [h.backend or 0 for h in current if h.running is not None]
        writing = [h.backend or 0 for h in current if h.in_transaction]
        server, failure = context.server, evidence.failure
        behind_pooler = server is not None and server.behind_pooler
        if behind_pooler and failure and not growth_blocker:  # a connect or a ping has stalled
            failure = build_pooler_queue_failure(failure.message)
        return replace(
            evidence,
            failure=failure,
            behind_pooler=behind_pooler,
            leak_remedy=context.factory.leak_remedy,
            holders=(*(h for h in current if h.lane in competing_lanes), *ended),
            others=tuple(h for h in current if h.lane not in competing_lanes),
            scoped_sites=frozenset(collector.scoped_sites),
            probe_result=infer_lock_waits(
                current,
                context.dialect.infer_probe_result(running, writing) if context.dialect else None,
            ),
            capacity=server.capacity if server else None,
            round_trip=self._get_round_trip(collector.now),
            stall=self.stall_monitor.build_stall(collector.now, evidence.window, holder_loops),
            waiter_requests=tuple(each.label for each in collector.waiter_requests if each.label),
            blocks_event_loop=collector.ownership.has_waiter_on_event_loop(),
        )

    def _add_observed_state(self, holder: Holder, acquired_at: float) -> Holder:
        """A hold is on a stack only while it lasts, so keep what was read for later diagnoses."""
        if holder.ended is None and (holder.request or holder.now_at):
            self._observed[acquired_at] = holder
            if len(self._observed) > _MAX_OBSERVED_HOLDS:
                self._observed.popitem(last=False)
            return holder
        if (observed := self._observed.get(acquired_at)) is None or observed.site != holder.site:
            return holder
        holder = replace(holder, request=holder.request or observed.request)
        if holder.ended is None or observed.waiting_at:
            return holder
        statement = "COMMIT" if observed.activity == "commit" else holder.statement
        return replace(
            holder,
            activity=holder.activity or observed.activity,
            now_at=observed.now_at,
            statement=statement,
        )

    # Probes of the server

    def _get_round_trip(self, now: float) -> float | None:
        result = self._probe_request and self._probe_request.result
        return result.round_trip if result and now - self._probed_at <= _PROBE_RESULT_TTL else None

    async def _run_probe(self, evidence: Evidence, timeout: float) -> Evidence | None:
        """Return `evidence` with the probe's result, if that arrives within `timeout`."""
        context, now = self._context, monotonic()
        with context.lock:
            pending, done = self._probe_done, context.create_event()
            self._probe_done = pending or done
        if pending is not None:
            await context.wait_for(pending, timeout)
            return self._add_probe_result(evidence, now)
        try:
            backend_ids = [h.backend for h in evidence.holders if h.backend is not None]
            earlier = self._add_probe_result(evidence, now)
            if request := await self._probe.request_probe(backend_ids, timeout):
                self._probe_request, self._probed_at = request, now
        finally:
            self._probe_done = None
            done.set()
        return self._add_probe_result(evidence, now) or earlier

    def _schedule_early_probe(self, now: float) -> None:
        """Examine the holders and probe the server once before a queue's first timeout.

        By the timeout the holds may have ended, and a distant server needs over _PROBE_TIMEOUT.
        """
        context = self._context
        if now - max(self._probed_at, self._probed_early_at) < _EARLY_PROBE_INTERVAL:
            return
        with context.lock:
            is_near_timeout = any(
                lane.queue
                and lane.queued_since > self._probed_early_at
                and _is_near_timeout(lane.head, now)
                for lane in context.state_machine.lanes.values()
            )
            checkouts = (slot.checkout for slot in context.state_machine.slots)
            if not is_near_timeout or not any(
                each.proxy_ref and now - each.acquired_at > HEALTHY_HOLD for each in checkouts
            ):
                return
        self._probed_early_at = now
        context.spawn(self._run_early_probe())

    async def _run_early_probe(self) -> None:
        evidence = self.collect_evidence()
        if any(holder.running or holder.sql_time > HEALTHY_HOLD for holder in evidence.holders):
            await self._run_probe(evidence, _PROBE_LEAD_TIME)

    def _add_probe_result(self, evidence: Evidence, seen_at: float) -> Evidence | None:
        """Add the latest probe's result, if it covers the calls that were running at `seen_at`."""
        if evidence.behind_pooler:  # an early probe counts while it is still waiting
            if (waited := self._probe.measure_unanswered_time()) < _POOLER_QUEUE_DELAY:
                return None
            message = (
                f"a trivial query through the pooler got no answer in {format_duration(waited)}"
            )
            return replace(evidence, failure=build_pooler_queue_failure(message))
        request, age = self._probe_request, seen_at - self._probed_at
        if request is None or age > _PROBE_RESULT_TTL or (result := request.result) is None:
            return None
        calls = [h for h in evidence.holders if h.running is not None]
        covered = sum((h.running or 0.0) >= age and h.backend in result.backends for h in calls)
        if age <= 0 or covered > len(calls) / 2:
            return replace(evidence, probe_result=result, round_trip=result.round_trip)
        # On a slow network every result is out of date, but its round trip time still applies.
        evidence = replace(evidence, round_trip=result.round_trip)
        return evidence if is_network_bound(evidence.holders, evidence) else None

    # Errors

    async def build_checkout_error(self, waiter: Waiter[PoolEntry]) -> Exception:
        context, lane = self._context, waiter.lane
        state_machine = context.state_machine
        with context.lock:
            now, open_count, counts = monotonic(), state_machine.open_count, self._format_counts()
            failure = state_machine.backoff.failure
            cached, is_new = self._cache.get_entry(waiter, now)
        diagnosis = await (self._create_diagnosis if is_new else self._reuse_diagnosis)(
            cached, waiter, now
        )
        with context.lock:
            lane.timeouts[diagnosis.cause or "unknown"] += 1
            lane.refused_at = now
        where = repr(context.name)
        if lane.name != DEFAULT_LANE:
            where += f", lane {lane.name!r},"
        message = (
            f"no connection from {where} {_format_outcome(waiter, now)} ({counts})\n{diagnosis}"
        )
        if now - cached.created_at >= _MIN_REPORTED_AGE:
            message += (
                f"\nNote: these figures are from {format_duration(now - cached.created_at)} ago."
            )
        cannot_connect = diagnosis.cause in ("unreachable", "server_full")
        failed = (cannot_connect and not open_count) or waiter.outcome is RejectionReason.REJECTED
        error = (ConnectFailed if failed else PoolExhausted)(message, diagnosis)
        if failure and cannot_connect:
            error.__cause__ = failure.error
        return error

    async def build_open_error(self, since: float) -> ConnectFailed:
        state_machine = self._context.state_machine
        diagnosis = diagnose(self.collect_evidence(state_machine.lanes[DEFAULT_LANE], since))
        error = ConnectFailed(
            f"{self._context.name!r} opened {state_machine.open_count} "
            f"of {state_machine.target_min_size} connections "
            f"in {format_duration(monotonic() - since)}\n{diagnosis}",
            diagnosis,
        )
        if failure := state_machine.backoff.failure:
            error.__cause__ = failure.error
        return error

    async def _create_diagnosis(
        self, cached: CachedDiagnosis, waiter: Waiter[PoolEntry], now: float
    ) -> Diagnosis:
        try:
            evidence = self.collect_evidence(waiter.lane, get_window_start(waiter, now))
            cached.diagnosis = draft = diagnose(evidence)
            cached.cost = monotonic() - now
            if _needs_probe(draft):
                cached.pending_evidence = evidence
                timeout = max(now + _PROBE_TIMEOUT - monotonic(), 0.0)
                timeout = 0.0 if _skips_probe(waiter, draft) else timeout
                self._update_diagnosis(cached, await self._run_probe(evidence, timeout))
        finally:
            cached.ready.set()
        return cached.diagnosis

    async def _reuse_diagnosis(
        self, cached: CachedDiagnosis, waiter: Waiter[PoolEntry], now: float
    ) -> Diagnosis:
        if not cached.ready.is_set() and not _skips_probe(waiter, cached.diagnosis):
            await self._context.wait_for(
                cached.ready, cached.created_at + _PROBE_TIMEOUT + 0.02 - now
            )
        # If every refused thread read the stacks itself, each would slow the others without bound.
        if cached.diagnosis is None:
            await self._context.wait_for(cached.ready, _MAX_DIAGNOSIS_WAIT)
        if (evidence := cached.pending_evidence) is not None:
            self._update_diagnosis(cached, self._add_probe_result(evidence, cached.created_at))
        return cached.diagnosis or diagnose(
            self.collect_evidence(waiter.lane, get_window_start(waiter, now))
        )

    def _update_diagnosis(self, cached: CachedDiagnosis, probed: Evidence | None) -> None:
        if probed:
            cached.diagnosis, cached.pending_evidence = diagnose(probed), None

    def _format_counts(self) -> str:
        state_machine = self._context.state_machine
        in_use = sum(lane.in_use for lane in state_machine.lanes.values())
        return (
            f"{in_use} of {state_machine.config.max_size} in use, {state_machine.waiting} waiting"
        )

    # The log

    def check_health(self, now: float) -> None:
        context, state = self._context, self._state
        self.stall_monitor.record_wakeup(now)
        if context.state_machine.waiting:
            self.stall_monitor.start_sampling()
            self._schedule_early_probe(now)
        with context.lock:
            change = state.check(context.state_machine, now)
        if change == "raised":
            context.spawn(self._log_exhaustion())
        elif change == "cleared":
            context.log(
                logging.WARNING, f"recovered after {format_duration(state.until - state.since)}"
            )

    async def _log_exhaustion(self) -> None:
        context = self._context
        with context.lock:
            duration, counts = monotonic() - self._state.since, self._format_counts()
            latest = self._cache.get_latest()
        diagnosis = await self.diagnose()
        if diagnosis.cause is None:  # no checkout is waiting at this instant
            diagnosis, counts = latest or diagnosis, f"now {counts}"
        message = f"exhausted for {format_duration(duration)} ({counts})\n{diagnosis}"
        context.log(logging.WARNING, message, diagnosis=diagnosis)


def _needs_probe(draft: Diagnosis) -> bool:
    if draft.cause in ("unreachable", "server_full"):
        return False
    causes = {finding.cause for finding in draft.findings}
    if draft.cause == "deadlock" and any(holder.running for holder in draft.holders):
        return True  # those holders may be waiting for a deadlocked holder's lock
    return draft.cause == "undersized" or not causes.isdisjoint(("slow_query", "lock_wait"))


def _is_near_timeout(waiter: Waiter[PoolEntry], now: float) -> bool:
    lead = min((waiter.deadline - waiter.enqueued_at) * 2 / 3, _PROBE_LEAD_TIME)
    return _PROBE_TIMEOUT < waiter.deadline - now <= lead


def _skips_probe(waiter: Waiter[PoolEntry], draft: Diagnosis | None) -> bool:
    """An early refusal must be fast, so it waits for a probe only if locks may be involved."""
    is_early = (
        waiter.outcome is not RejectionReason.TIMEOUT or waiter.deadline == waiter.enqueued_at
    )
    if not is_early or draft is None or draft.cause in ("slow_query", "lock_wait"):
        return False
    return not any(takes_locks(holder) for holder in draft.holders)


def _format_outcome(waiter: Waiter[PoolEntry], now: float) -> str:
    match waiter.outcome:
        case RejectionReason.QUEUE_FULL:
            return "because its queue is full (max_waiting)"
        case RejectionReason.SHED:
            waited = format_duration(now - waiter.enqueued_at)
            return f"because it is overloaded; refused after {waited}"
        case RejectionReason.DEADLOCK:
            return "because of a deadlock"
        case RejectionReason.REJECTED:
            return "because the attempt to connect was rejected"
    return f"in {format_duration(waiter.deadline - waiter.enqueued_at)}"
