"""Names the cause, by dividing the pool's time during the wait among the holders that used it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Final

from poolwarden.config import convert_none_to_inf
from poolwarden.core.statistics import HEALTHY_HOLD
from poolwarden.diagnosis import messages
from poolwarden.diagnosis.evidence import Evidence, ProbeResult
from poolwarden.diagnosis.holder_groups import group_holders
from poolwarden.diagnosis.lock_waits import find_root_blockers, is_blocked
from poolwarden.diagnosis.size_advice import get_recommended_size
from poolwarden.diagnosis.variants import runs_statement_loop
from poolwarden.snapshot import Cause, Diagnosis, Finding, Holder

_MIN_LISTED_SHARE: Final = 0.1
_MAX_ENDED_HOLDERS: Final = 100
# A stall of this share of the window explains a connection attempt that has had no answer.
_CONNECT_STALL_SHARE: Final = 0.5


def diagnose(evidence: Evidence) -> Diagnosis:
    evidence = _discount_stalled_connect(_mark_decoding_holders(evidence))
    groups = _group_by_cause(evidence)
    times = {
        cause: sum(_get_pool_time(holder, evidence.window) for holder in holders)
        for cause, holders in groups.items()
    }
    if evidence.is_contended:
        _add_healthy_time(evidence, times)
    total = sum(times.values()) or 1.0
    # When no holder can continue, the holds that have already ended no longer matter.
    current = [holder for holder in evidence.holders if holder.ended is None]
    is_frozen = bool(current) and all(holder.waiting_at for holder in current)
    frozen_causes = {_classify_holder(holder, evidence) for holder in current if is_frozen}
    ranked = sorted(times, key=lambda cause: (cause not in frozen_causes, -times[cause]))
    findings: list[Finding] = []
    if evidence.failure:
        # The pool had capacity for a waiter, and could not open a connection.
        findings.append(messages.build_connect_finding(evidence, evidence.failure))
        excluded = ["undersized", "unknown"]
        if evidence.behind_pooler and evidence.failure.kind == "full":
            excluded.append("slow_query")  # a statement in the pooler's queue looks like one
        ranked = [cause for cause in ranked if cause not in excluded]
    for cause in ranked:
        share = times[cause] / total
        if not findings or share >= _MIN_LISTED_SHARE or cause == "leak":
            findings.append(
                messages.build_finding(cause, share, groups[cause], evidence, len(findings))
            )
    is_undersized = bool(findings) and findings[0].cause == "undersized"
    return Diagnosis(
        pool=evidence.pool,
        lane=evidence.lane,
        findings=tuple(findings),
        holders=_order_holders(evidence, [groups[cause] for cause in ranked]),
        caveats=tuple(messages.iter_caveats(findings, evidence)),
        recommended_size=get_recommended_size(evidence) if is_undersized else None,
    )


def _mark_decoding_holders(evidence: Evidence) -> Evidence:
    """A stack shows decoding only at that instant, so extend it to holds of the same statement."""
    blocker = evidence.stall and evidence.stall.blocker
    sampled_at = blocker.position if blocker and blocker.activity == "decoding" else ""
    file, function = sampled_at.partition(":")[0], sampled_at.partition(" in ")[2].split("(")[0]
    keys = {
        (holder.site, holder.statement)
        for holder in evidence.holders
        if (holder.activity == "decoding" and (holder.quiet or holder.held) >= HEALTHY_HOLD / 2)
        or (file and holder.site.startswith(f"{file}:") and holder.function == function)
    }

    def mark_holder(holder: Holder) -> Holder:
        is_decoding = (holder.site, holder.statement) in keys and not runs_statement_loop(holder)
        if is_decoding and not holder.waiting_at:
            return replace(holder, activity="decoding")
        return replace(holder, activity=None) if holder.activity == "decoding" else holder

    return replace(evidence, holders=tuple(map(mark_holder, evidence.holders)))


def _discount_stalled_connect(evidence: Evidence) -> Evidence:
    """A blocked event loop cannot complete a connection attempt, however fast the server is."""
    failure, stall = evidence.failure, evidence.stall
    if failure is None or failure.kind != "unreachable" or failure.error or stall is None:
        return evidence
    if stall.get_overlap(evidence.window) < _CONNECT_STALL_SHARE * evidence.window:
        return evidence
    return replace(evidence, failure=None)


def _group_by_cause(evidence: Evidence) -> dict[Cause, list[Holder]]:
    probe, holders = evidence.probe_result or ProbeResult(), evidence.holders
    blocked = [holder for holder in holders if is_blocked(holder, probe)]
    blocker_ids = {root.id for root in find_root_blockers(blocked, probe)}
    waiting_ids = {
        holder.backend
        for holder in (*holders, *evidence.others)
        if holder.waiting_at and holder.activity != "blocking_checkout"
    }
    classified: list[tuple[Holder, Cause]] = []
    for holder in holders:
        cause = _classify_holder(holder, evidence)
        if is_blocked(holder, probe):
            # The lock is released only after its owner gets a connection that this holder has.
            roots = find_root_blockers([holder], probe)
            cause = "deadlock" if any(root.id in waiting_ids for root in roots) else "lock_wait"
        elif holder.ended is None and holder.backend in blocker_ids and not holder.waiting_at:
            cause = "leak" if cause == "leak" else "lock_wait"  # the lock's current owner
        classified.append((holder, cause))

    # What is visible only during a hold is assumed for ended holds from the same call site.
    lock_wait_sites = {holder.site for holder, cause in classified if cause == "lock_wait"}
    deadlock_sites = {holder.site for holder, cause in classified if cause == "deadlock"}
    # A recent hold is assumed to become like the long holds from its call site, unless those are
    # outliers among healthy work.
    long_causes = ("held_idle", "slow_query", "process_stalled")
    long_holds = [(holder, cause) for holder, cause in classified if cause in long_causes]
    are_typical = sum(holder.held for holder, _ in long_holds) > evidence.healthy.hold_time
    usual_causes = {(h.site, h.statement): cause for h, cause in long_holds if are_typical}
    leak_threshold = convert_none_to_inf(evidence.leak_threshold)
    groups: dict[Cause, list[Holder]] = defaultdict(list)
    for holder, cause in classified:
        if cause == "undersized":
            cause = usual_causes.get((holder.site, holder.statement), cause)
        if holder.ended is not None and cause == "slow_query" and holder.site in lock_wait_sites:
            is_same_sql = any(other.statement == holder.statement for other in blocked)
            cause = "lock_wait" if is_same_sql or holder.in_transaction else cause
        elif holder.ended is not None and cause == "held_idle" and holder.site in deadlock_sites:
            cause = "deadlock"
        if cause == "undersized":
            cause = _classify_short_holds(evidence)
        is_overdue = holder.ended is None and holder.held >= leak_threshold
        if evidence.is_contended or is_overdue or cause == "leak":
            groups[cause].append(holder)
    return groups


def _classify_holder(holder: Holder, evidence: Evidence) -> Cause:
    stall = evidence.stall
    if holder.abandoned:
        return "leak"
    if holder.waiting_at:
        return "process_stalled" if holder.activity == "blocking_checkout" else "deadlock"
    if holder.held < HEALTHY_HOLD:
        return "undersized"
    # A thread that decodes its own rows is using its time. On an event loop it blocks the others.
    if holder.activity == "decoding":
        blocker = stall.blocker if stall and stall.is_event_loop else None
        return "process_stalled" if blocker and blocker.activity == "decoding" else "held_idle"
    if stall and stall.delays_holder(holder, evidence.window):
        return "process_stalled"
    # Of a hold that began long before the wait, only the part during the wait counts.
    half = min(holder.held, evidence.window) / 2
    if (holder.running or 0.0) > half:
        return "slow_query"
    if (holder.quiet or 0.0) <= half:
        sql_time = holder.sql_time
        if sql_time >= holder.held / 2 or runs_statement_loop(holder):
            return "slow_query"
    if holder.site in evidence.scoped_sites:
        # No application code runs in such a hold, so its holder was waiting to be scheduled.
        return "slow_query" if holder.sql_time >= HEALTHY_HOLD else "process_stalled"
    return "held_idle"


def _classify_short_holds(evidence: Evidence) -> Cause:
    usage, stall = evidence.healthy, evidence.stall
    if stall and stall.delays_pool(evidence.window, usage.hold_time / max(usage.holds, 1)):
        return "process_stalled"
    # Without a completed hold there is no load to measure. With a pending task, `max_size` has
    # not been reached.
    in_use = sum(holder.ended is None for holder in evidence.holders)
    is_filling = evidence.pending_task is not None and in_use <= evidence.size / 2
    return "unknown" if is_filling or not usage.holds else "undersized"


def _get_pool_time(holder: Holder, window: float) -> float:
    """A leaked or deadlocked hold will not end, so it counts for the whole window."""
    if holder.ended is None and (holder.abandoned or holder.waiting_at):
        return window
    return max(min(holder.held, window - (holder.ended or 0.0)), 0.0)


def _add_healthy_time(evidence: Evidence, times: dict[Cause, float]) -> None:
    usage, probe = evidence.healthy, evidence.probe_result or ProbeResult()
    healthy_time = usage.hold_time * min(evidence.window / usage.span, 1.0) if usage.span else 0.0
    recent = [h for h in evidence.holders if h.ended is None and h.held < HEALTHY_HOLD]
    blocked_count = sum(is_blocked(holder, probe) for holder in recent)
    # Short holds that mostly queue for one lock are not healthy work.
    is_contended = blocked_count and blocked_count >= len(recent) / 2
    cause: Cause = "lock_wait" if is_contended else _classify_short_holds(evidence)
    if healthy_time or not times:
        times[cause] = times.get(cause, 0.0) + healthy_time


def _order_holders(evidence: Evidence, groups: Sequence[list[Holder]]) -> tuple[Holder, ...]:
    """List every current holder by cause. If the first cause has none, begin with ended holds."""
    listed: dict[int, Holder] = {}
    for group in groups:
        ordered = [holder for similar in group_holders(group) for holder in similar]
        listed |= {id(holder): holder for holder in ordered if holder.ended is None}
        if not listed:
            listed |= {id(holder): holder for holder in ordered[:_MAX_ENDED_HOLDERS]}
    listed |= {id(holder): holder for holder in evidence.holders if holder.ended is None}
    return tuple(listed.values())
