"""Builds each finding and caveat of a diagnosis from its evidence."""

from collections.abc import Iterator, Sequence
from typing import Final

from poolwarden.core.slots import ConnectFailure
from poolwarden.core.statistics import HEALTHY_HOLD
from poolwarden.diagnosis import remedies
from poolwarden.diagnosis.evidence import Backend, Evidence, ProbeResult
from poolwarden.diagnosis.holder_groups import (
    MAX_GROUPS,
    find_most_common,
    format_groups,
    format_request,
    format_site,
    group_holders,
)
from poolwarden.diagnosis.lock_waits import (
    find_queued_ddl,
    find_root_blockers,
    is_blocked,
    list_blockers,
    takes_locks,
)
from poolwarden.diagnosis.remedies import LEAK_REMEDY as LEAK_REMEDY
from poolwarden.diagnosis.size_advice import format_size_advice
from poolwarden.diagnosis.variants import select_variant
from poolwarden.snapshot import Cause, Finding, Holder
from poolwarden.text import format_count, format_duration

_MIN_SAMPLE_HOLDS: Final = 10
_MIN_DOMINANT_SHARE: Final = 0.6
_MIN_AGE_TO_TERMINATE: Final = 1.0  # a more recent blocker in this pool is likely to end by itself


def build_finding(
    cause: Cause, share: float, holders: Sequence[Holder], evidence: Evidence, rank: int
) -> Finding:
    probe = evidence.probe_result or ProbeResult()
    roots = find_root_blockers(holders, probe) if cause in ("lock_wait", "deadlock") else []
    current = [h for h in (*evidence.holders, *evidence.others) if h.ended is None]
    own_blockers = {root.id: h for root in roots for h in current if h.backend == root.id}
    # The probe is later than the snapshot, so a short hold's session may have had another holder.
    mismatched_ids = {
        backend_id
        for backend_id, h in own_blockers.items()
        if h.held < HEALTHY_HOLD and not (h.in_transaction or takes_locks(h))
    }
    roots = [root for root in roots if root.id not in mismatched_ids]
    own_blockers = {root.id: own_blockers[root.id] for root in roots if root.id in own_blockers}
    groups = group_holders(h for h in holders if not any(h is b for b in own_blockers.values()))
    ordered = [*own_blockers.values(), *(holder for group in groups for holder in group)]
    variant = select_variant(cause, ordered, evidence)
    lines = list(_format_overview(cause, variant, groups, evidence))
    if cause != "undersized":
        lines += format_groups(cause, groups)
    if roots:
        lines += _format_lock_chain(holders, roots, own_blockers, probe)
    responsible = ordered[0] if ordered and cause not in ("undersized", "unknown") else None
    site = responsible.site if responsible else None
    if cause == "process_stalled":
        blocker = _find_stall_position(variant, ordered, evidence)
        site = blocker and blocker.partition(" in ")[0]
    return Finding(
        cause=cause,
        share=share,
        summary=remedies.get_text(remedies.SUMMARIES, cause, variant),
        evidence=tuple(lines),
        remedy=_get_remedy(cause, variant, holders, evidence, rank),
        site=site,
        request=responsible.request if responsible else None,
        variant=variant,
    )


def build_connect_finding(evidence: Evidence, failure: ConnectFailure) -> Finding:
    cause: Cause = "server_full" if failure.kind == "full" else "unreachable"
    size = evidence.max_size or evidence.size
    lines = [*failure.message.splitlines(), f"this pool has {evidence.open} of its {size} open"]
    if cause == "server_full" and not failure.summary and (capacity := evidence.capacity):
        pool_count = capacity.limit // size
        fits = f"room for {format_count(pool_count, 'instance')} x"
        lines += [
            f"the limit is {capacity.limit} ({capacity.setting}): "
            f"{fits if pool_count else "less than one pool's"} max_size {size}",
            f"when this pool last connected, {capacity.used} were in use: {capacity.alike} under "
            f"its application_name, from {format_count(capacity.hosts, 'host')}",
        ]
    remedy = remedies.REJECTED_REMEDY if failure.kind == "rejected" else remedies.REMEDIES[cause]
    return Finding(
        cause=cause,
        share=max(1 - evidence.open / size, 0.0),
        summary=failure.summary or remedies.SUMMARIES[cause],
        evidence=tuple(lines),
        remedy=failure.remedy or remedy,
    )


def build_pooler_queue_failure(message: str) -> ConnectFailure:
    return ConnectFailure(
        "full",
        message,
        summary="statements are waiting inside the pooler for a server connection.",
        remedy="see which queue is the bottleneck with `poolwarden doctor --pgbouncer`; raise its "
        "pool_size if the server has room, or shorten the transactions. A larger pool here only "
        "lengthens that queue.",
    )


def iter_caveats(findings: Sequence[Finding], evidence: Evidence) -> Iterator[str]:
    if not findings or evidence.failure:
        return
    first = findings[0]
    if not evidence.is_contended:
        yield "nobody is waiting yet."
    if evidence.blocks_event_loop and first.variant != "blocking_checkout":
        yield "a blocking checkout is waiting on an event loop's thread, which stops that loop."
    if evidence.probe_result and evidence.probe_result.presumed:
        reason = (
            "the pooler hides the server's locks"
            if evidence.behind_pooler
            else "the pool could not read the server's locks"
        )
        if first.cause == "slow_query" and first.variant in (None, "commit"):
            yield f"{reason}, so this SQL may be blocked rather than slow."
        elif first.cause == "lock_wait" or first.variant == "lock_owner":
            yield f"{reason}, so this is inferred from the statements."
        elif first.cause == "undersized" and _may_queue_for_row(evidence):
            yield f"{reason}, so these writes may be queueing for one row, at any pool size."
    if first.cause == "undersized" and evidence.healthy.holds < _MIN_SAMPLE_HOLDS:
        yield (
            f"the sample is small: {format_count(evidence.healthy.holds, 'hold')} ended "
            f"in {format_duration(evidence.window)}."
        )
    elif len(findings) > 1 and first.share < _MIN_DOMINANT_SHARE:
        yield f"no single cause dominates: the first has {first.share:.0%} of the pool's time."


def _get_remedy(
    cause: Cause, variant: str | None, holders: Sequence[Holder], evidence: Evidence, rank: int
) -> str:
    if cause in ("undersized", "unknown") and rank:
        return "deal with the cause above before you resize the pool."
    if cause == "undersized":
        return format_size_advice(evidence)
    if cause == "leak":
        return f"{evidence.leak_remedy or LEAK_REMEDY} {remedies.GROWTH_ONLY_DELAYS}"
    if cause == "held_idle" and not any(holder.in_transaction for holder in holders):
        variant = variant or "no_transaction"
    return remedies.get_text(remedies.REMEDIES, cause, variant)


def _format_overview(
    cause: Cause, variant: str | None, groups: Sequence[Sequence[Holder]], evidence: Evidence
) -> Iterator[str]:
    """Yield the evidence that concerns the whole pool rather than one group of holders."""
    usage, window = evidence.healthy, format_duration(evidence.window)
    if cause == "process_stalled":
        yield from _format_stall(variant, [h for group in groups for h in group], evidence)
    elif variant == "network":
        round_trip = format_duration(evidence.round_trip or 0.0)
        yield f"a trivial query on a new connection took {round_trip}"
    elif cause == "unknown":
        yield (
            f"this pool has {evidence.open} of its {evidence.max_size or evidence.size} open, and "
            f"{format_count(usage.holds, 'short hold')} ended in the last {window}"
        )
        if evidence.pending_task:
            yield evidence.pending_task
    elif cause == "undersized":
        if usage.holds and usage.span:
            rate, mean_hold = usage.arrivals / usage.span, usage.hold_time / usage.holds
            yield (
                f"{rate:,.0f} requests a second x {format_duration(mean_hold)} held "
                f"= {rate * mean_hold:,.1f} in use on average, with room for {evidence.size}"
            )
        if sites := [_format_site_and_request(group[0]) for group in groups[:MAX_GROUPS]]:
            yield f"taken just now at {', '.join(sites)}"
        # A short hold often ends before its stack is read, but a waiter's stack does not change.
        has_request = any(group[0].request for group in groups[:MAX_GROUPS])
        if not has_request and (request := find_most_common(evidence.waiter_requests)):
            yield f"the most common request among the waiters is {request}"


def _format_site_and_request(holder: Holder) -> str:
    return format_site(holder) + (f" for {holder.request}" if holder.request else "")


def _find_stall_position(
    variant: str | None, holders: Sequence[Holder], evidence: Evidence
) -> str | None:
    if variant == "blocking_checkout":
        return find_most_common(holder.waiting_at for holder in holders)
    blocker = evidence.stall and evidence.stall.blocker
    return blocker.position if blocker else None


def _format_stall(
    variant: str | None, holders: Sequence[Holder], evidence: Evidence
) -> Iterator[str]:
    stall, position = evidence.stall, _find_stall_position(variant, holders, evidence)
    if variant == "blocking_checkout":
        yield f"the event loop's thread is waiting for a connection at {position}"
        return
    if stall is None:
        yield "single statements held their connections long after the SQL had ended"
        return
    if stalled_time := stall.get_overlap(evidence.window):
        subject = "the event loop was blocked" if stall.is_event_loop else "threads could not run"
        longest = min(max(start - end for end, start in stall.intervals), stalled_time)
        yield (
            f"{subject} for {format_duration(stalled_time)} of the last "
            f"{format_duration(evidence.window)}, up to {format_duration(longest)} at a time"
        )
    if stall.gil_wait:
        yield f"threads wait {format_duration(stall.gil_wait)} each time that they need the GIL"
    if blocker := stall.blocker:
        yield f"  {'blocked by' if stall.is_event_loop else 'GIL held by'} {blocker.position}"
        if blocker.request:
            yield f"  serving  {blocker.request}"


def _format_lock_chain(
    holders: Sequence[Holder],
    roots: Sequence[Backend],
    own_blockers: dict[int, Holder],
    probe: ProbeResult,
) -> Iterator[str]:
    """Yield the sessions from the nearest blocker to the root. Those of this pool are omitted."""
    blocked_ids = {holder.backend for holder in holders if is_blocked(holder, probe)}
    queued_ddl = find_queued_ddl(holders, probe)
    intermediates = [
        backend
        for backend in list_blockers(holders, probe)
        if backend.blocked_by and backend.id not in blocked_ids
    ]
    # Other clients' statements in the same queue are of less interest than a schema change.
    shown = queued_ddl[:MAX_GROUPS] or intermediates[:MAX_GROUPS]
    for index, backend in enumerate([*shown, *roots[:MAX_GROUPS]]):
        prefix = "which is blocked by" if 0 < index <= len(shown) else "blocked by"
        own = own_blockers.get(backend.id)
        yield from _format_blocker(prefix, backend, own, probe)
        if backend in queued_ddl and probe.terminate:
            yield f"  to cancel {(probe.cancel or probe.terminate).format(id=backend.id)}"
        is_old = not own or own.held >= _MIN_AGE_TO_TERMINATE
        if probe.terminate and backend.id and not (queued_ddl or backend.blocked_by) and is_old:
            yield f"  to end   {probe.terminate.format(id=backend.id)}"


def _format_blocker(
    prefix: str, backend: Backend, own: Holder | None, probe: ProbeResult
) -> Iterator[str]:
    session = "" if probe.presumed else f" session {backend.id}"
    if own:
        yield f"{prefix} our own{session or ' connection'}, held {format_duration(own.held)}"
        yield f"  taken at {format_site(own)}" + (", and never returned" if own.abandoned else "")
        yield from format_request([own])
        if own.waiting_at:
            yield f"  waits at {own.waiting_at}"
        elif own.now_at:
            yield f"  now at   {own.now_at}"
    else:
        state = "waiting for a lock" if backend.blocked_by else backend.state
        duration = state and f"{state} for {format_duration(backend.state_age)}"
        yield ", ".join(filter(None, [f"{prefix}{session}", backend.client, duration]))
    if statement := (own and own.statement) or backend.statement:
        yield f"  {'running ' if backend.running else 'last SQL'} {statement}"


def _may_queue_for_row(evidence: Evidence) -> bool:
    current = [holder for holder in evidence.holders if holder.ended is None]
    return sum(map(takes_locks, current)) > max(len(current) / 2, 1)
