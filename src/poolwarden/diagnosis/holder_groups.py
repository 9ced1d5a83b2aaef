"""Groups holders by call site and request, and formats the evidence lines of each group."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Final

from poolwarden.config import DEFAULT_LANE
from poolwarden.diagnosis.variants import runs_statement_loop
from poolwarden.snapshot import Cause, Holder
from poolwarden.text import format_count, format_duration

MAX_GROUPS: Final = 3
_MAX_LEAK_CALLERS: Final = 2


def group_holders(holders: Iterable[Holder]) -> list[list[Holder]]:
    """Return the groups in descending order of time held, each with its current holders first."""
    groups: dict[tuple[str, str, str | None], list[Holder]] = defaultdict(list)
    unlabelled = []
    for holder in holders:
        if holder.ended is not None and holder.request is None:
            unlabelled.append(holder)
        else:
            groups[holder.site, holder.lane, holder.request].append(holder)
    # An ended hold's request is unknown. It joins the largest group that ran the same statement.
    requests = {
        (holder.site, holder.statement): holder.request
        for group in sorted(groups.values(), key=_sum_held)
        for holder in group
    }
    for holder in unlabelled:
        committing = requests.get((holder.site, "COMMIT"))  # whose last statement is not shown
        request = requests.get((holder.site, holder.statement), committing)
        groups[holder.site, holder.lane, request].append(holder)
    for group in groups.values():
        group.sort(key=lambda h: (h.ended is not None, h.request is None, -h.held))
    return sorted(groups.values(), key=_sum_held, reverse=True)


def find_most_common[T: Hashable](values: Iterable[T | None]) -> T | None:
    counts = Counter(value for value in values if value)
    return max(counts, key=counts.__getitem__, default=None)


def format_site(holder: Holder) -> str:
    return f"{holder.site} in {holder.function}()" if holder.function else holder.site


def format_request(group: Sequence[Holder]) -> Iterator[str]:
    trace_id = next((holder.trace_id for holder in group if holder.trace_id), None)
    if parts := list(filter(None, [group[0].request, trace_id and f"trace {trace_id}"])):
        yield f"  serving  {', '.join(parts)}"


def format_groups(cause: Cause, groups: Sequence[Sequence[Holder]]) -> Iterator[str]:
    for group in groups[:MAX_GROUPS]:
        yield from _format_group(cause, group)
    if rest := groups[MAX_GROUPS:]:
        yield f"{sum(map(len, rest))} more in {format_count(len(rest), 'other group')}"


def _sum_held(group: Iterable[Holder]) -> float:
    return sum(holder.held for holder in group)


def _format_group(cause: Cause, group: Sequence[Holder]) -> Iterator[str]:
    current = [holder for holder in group if holder.ended is None]
    yield ", ".join(_list_facts(cause, group, ended_count=len(group) - len(current)))
    yield from format_request(group)
    site = format_site(group[0])
    stack = find_most_common(holder.stack for holder in current or group) or ()
    if site in stack:
        index = stack.index(site)
        # Any frame around a leak may be the one that should have released the connection.
        helpers, caller_count = (stack[:index], _MAX_LEAK_CALLERS) if cause == "leak" else ((), 1)
        yield from (f"  through  {frame}" for frame in reversed(helpers))
        yield from (f"  from     {frame}" for frame in stack[index + 1 :][:caller_count])
    waiting_at = find_most_common(holder.waiting_at for holder in group)
    now_at = find_most_common(holder.now_at for holder in group)
    if waiting_at and cause != "process_stalled":
        yield f"  waits at {waiting_at}"
    elif now_at and now_at != site:
        yield f"  now at   {now_at}"
        if now_from := find_most_common(h.now_from for h in group if h.now_at == now_at):
            yield f"  called by {now_from}"
    if pinned_by := find_most_common(holder.pinned_by for holder in group):
        yield f"  pinned by {pinned_by}"
    running = find_most_common(
        h.statement for h in group if h.running is not None or h.activity == "commit"
    )
    if running and cause in ("slow_query", "lock_wait", "deadlock"):
        yield f"  running  {running}"
    elif statement := find_most_common(holder.statement for holder in current or group):
        yield f"  last SQL {statement}"
    if loops := list(filter(runs_statement_loop, group)):
        longest = max(loops, key=lambda holder: holder.statement_count)
        yield (
            f"  counted  {format_count(longest.statement_count, 'statement')} in one hold so far, "
            f"{format_duration(longest.mean_statement_time or 0.0)} each"
        )


def _list_facts(cause: Cause, group: Sequence[Holder], *, ended_count: int) -> Iterator[str]:
    first = group[0]
    yield f"{len(group)} taken at {format_site(first)}"
    if first.lane != DEFAULT_LANE:
        yield f"lane {first.lane!r}"
    if ended_count:
        outcome = "reclaimed" if first.abandoned else "returned"
        yield f"{'all' if ended_count == len(group) else ended_count} since {outcome}"
    held = [holder.held for holder in group]
    shortest, longest = format_duration(min(held)), format_duration(max(held))
    unit = longest.rpartition(" ")[2]
    yield f"held {'' if shortest == longest else shortest.removesuffix(f' {unit}') + '-'}{longest}"
    # A stall, or another holder's decoding, is included in the measured duration of a call.
    if cause != "process_stalled" and first.activity != "decoding":
        sql_share = sum(holder.sql_time for holder in group) / (sum(held) or 1.0)
        yield f"{sql_share:.{1 if 0 < sql_share < 0.1 else 0}%} of it in SQL"
    if any(holder.in_transaction for holder in group):
        yield "in a transaction"
