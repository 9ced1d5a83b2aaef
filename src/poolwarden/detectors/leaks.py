"""Reclaims checkouts whose proxy was dropped, and reports holds past `leak_threshold`."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from time import monotonic
from typing import Final

from poolwarden.callsites.resolver import CodeLocation
from poolwarden.callsites.stacks import has_finished
from poolwarden.config import convert_none_to_inf
from poolwarden.connections.checkout import Checkout
from poolwarden.connections.context import PoolContext
from poolwarden.connections.entry import PoolEntry
from poolwarden.core.slots import DETACHED, IN_USE
from poolwarden.detectors.holders import HolderCollector
from poolwarden.detectors.ownership import CheckoutSnapshot
from poolwarden.detectors.reference_cycles import CycleCollector
from poolwarden.diagnosis.messages import LEAK_REMEDY
from poolwarden.text import format_duration, make_printable

# The rate limit on log records of one kind about one call site.
_MAX_REPORT_BURST: Final = 3
_REPORT_INTERVAL: Final = 30.0  # seconds
_DETACHED_SCAN_INTERVALS: Final = (0.1, 1.0)
_HELD_STATES: Final = (IN_USE, DETACHED)


@dataclass(eq=False, repr=False)
class _TokenBucket:
    """A token bucket of log records."""

    updated_at: float
    tokens: float = _MAX_REPORT_BURST
    skipped: int = 0

    def take_token(self, now: float) -> bool:
        self.tokens = min(
            self.tokens + (now - self.updated_at) / _REPORT_INTERVAL, _MAX_REPORT_BURST
        )
        self.updated_at = now
        allowed = self.tokens >= 1
        self.tokens -= allowed
        return allowed


class LeakDetector:
    def __init__(self, context: PoolContext[PoolEntry]) -> None:
        self._context = context
        self._cycle_collector = CycleCollector(context)
        # Logged and not yet released, by `proxy_ref`: the checkout, its start and its call site.
        self._overdue: dict[int, tuple[Checkout, object, float, CodeLocation]] = {}
        self._token_buckets: dict[tuple[str, str], _TokenBucket] = {}
        self._next_detached_scan_at = 0.0

    def run_checks(self, entries: list[PoolEntry], now: float) -> None:
        self._check_entries(entries, now, can_collect=True)
        state_machine = self._context.state_machine
        # A detached checkout blocks nobody, and there may be thousands.
        if state_machine.detached and now >= self._next_detached_scan_at:
            with self._context.lock:
                placeholders = list(state_machine.detached)
            self._check_entries(placeholders, now, can_collect=False)
            # About 1% of the time. A slow report or a stall must not postpone the next scan much.
            interval, (shortest, longest) = (monotonic() - now) * 100, _DETACHED_SCAN_INTERVALS
            self._next_detached_scan_at = now + min(max(interval, shortest), longest)
        if not state_machine.is_closed:  # close() reclaims them by force
            self._report_returns(now)
        self._report_skipped(now)

    def _check_entries(self, entries: list[PoolEntry], now: float, *, can_collect: bool) -> None:
        self._clear_finished_owners(entries)
        overdue = [entry for entry in entries if self._is_newly_overdue(entry, now)]
        if can_collect:
            self._cycle_collector.collect_if_needed(overdue, now)
        for entry in entries:
            if _is_dropped(entry):
                self._reclaim_dropped(entry, now)
        if overdue:
            self._report_long_holds(overdue, now)

    # Dropped proxies

    def _clear_finished_owners(self, entries: list[PoolEntry]) -> None:
        """Clear each finished `owner`: a failed task's traceback would keep its proxy alive."""
        for entry in entries:
            if has_finished(owner := entry.checkout.owner):
                with self._context.lock:
                    if entry.checkout.owner is owner:
                        entry.checkout.owner = None

    def _reclaim_dropped(self, entry: PoolEntry, now: float) -> None:
        context = self._context
        with context.lock:
            if not _is_dropped(entry):
                return
            site, acquired_at = entry.checkout.site, entry.checkout.acquired_at
            context.leaks += entry.checkout.reported != acquired_at
            was_logged = self._overdue.pop(id(entry.checkout.proxy_ref), None) is not None
            rollback_text = (
                "rolled back and " if entry.connection.peek_in_transaction(entry) else ""
            )
            context.dropped.append(acquired_at)
            context.reclaimed[make_printable(site.origin.location)] += 1
            context.reclaim_entry(entry)
        if was_logged or self._may_log("dropped without being returned", site.origin, now):
            lines = [
                f"leak: the connection taken at {site.origin} was dropped without being returned, "
                f"and has been {rollback_text}reclaimed after {format_duration(now - acquired_at)}"
            ]
            if len(site.frames) > 1:
                lines += _format_frames("taken at", [str(location) for location in site.frames])
            lines.append(f"Fix: {context.factory.leak_remedy or LEAK_REMEDY}")
            context.log(logging.WARNING, "\n".join(lines), site=site.origin.location)

    # Long holds

    def _is_newly_overdue(self, entry: PoolEntry, now: float) -> bool:
        threshold = convert_none_to_inf(self._context.state_machine.config.leak_threshold)
        checkout = entry.checkout
        return (
            entry.state in _HELD_STATES
            and now - checkout.acquired_at + checkout.earlier_hold >= threshold
            and checkout.reported != checkout.acquired_at
        )

    def _report_long_holds(self, entries: list[PoolEntry], now: float) -> None:
        context, collector = self._context, None
        for entry in entries:
            with context.lock:
                if not self._is_newly_overdue(entry, now):
                    continue
                hold, checkout = CheckoutSnapshot.from_entry(entry), entry.checkout
                checkout.reported = checkout.acquired_at
                context.leaks += 1
            origin = hold.site.origin
            if self._may_log("held past leak_threshold", origin, now):
                started_at = hold.acquired_at - checkout.earlier_hold
                self._overdue[id(hold.proxy_ref)] = checkout, hold.proxy_ref, started_at, origin
                collector = collector or HolderCollector(context)
                lines = _format_long_hold(collector, hold._replace(acquired_at=started_at))
                context.log(logging.WARNING, "\n".join(lines), site=origin.location)

    def _report_returns(self, now: float) -> None:
        for key, (checkout, proxy_ref, started_at, origin) in list(self._overdue.items()):
            if checkout.proxy_ref is not proxy_ref:
                del self._overdue[key]
                self._context.log(
                    logging.WARNING,
                    f"the connection taken at {origin} has come back "
                    f"after {format_duration(now - started_at)}",
                    site=origin.location,
                )

    # Rate limiting

    def _may_log(self, kind: str, origin: CodeLocation, now: float) -> bool:
        bucket = self._token_buckets.setdefault((kind, str(origin)), _TokenBucket(now))
        if not bucket.skipped and bucket.take_token(now):
            return True
        bucket.skipped += 1
        return False

    def _report_skipped(self, now: float) -> None:
        for (kind, site), bucket in self._token_buckets.items():
            if bucket.skipped and (bucket.take_token(now) or self._context.state_machine.is_closed):
                count, bucket.skipped = bucket.skipped, 0
                self._context.log(
                    logging.WARNING,
                    f"{count} more taken at {site} and {kind} since the last report",
                )


def _is_dropped(entry: PoolEntry) -> bool:
    return (
        entry.state in _HELD_STATES
        and (proxy_ref := entry.checkout.proxy_ref) is not None
        and proxy_ref() is None
    )


def _format_long_hold(collector: HolderCollector, hold: CheckoutSnapshot) -> Iterator[str]:
    holder = collector.build_detailed_holder(hold)
    yield (
        f"{'leak' if holder.abandoned else 'possible leak'}: the connection taken at "
        f"{hold.site.origin} has been held for {format_duration(holder.held)}, past leak_threshold"
        + (", in a transaction" if holder.in_transaction else "")
        + (", and the code that took it has finished" if holder.abandoned else "")
    )
    yield from _format_frames("taken at", list(holder.stack))
    if holder.now_at:
        inner = collector.format_current_frames(hold)[1:]
        yield from _format_frames(
            "now at", [holder.now_at, *(f for f in inner if f not in holder.stack)]
        )
    if holder.statement:
        yield f"  {'last SQL' if holder.running is None else 'running '} {holder.statement}"


def _format_frames(label: str, frames: list[str]) -> Iterator[str]:
    for depth, frame in enumerate(frames):
        yield f"  {'from' if depth else label:8} {frame}"
