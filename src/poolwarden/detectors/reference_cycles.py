"""Runs the garbage collector to find proxies that were dropped inside a reference cycle.

A full collection stops the process for a time proportional to its heap. It therefore runs only
for a checkout that no running code refers to, that has outlasted the normal holds of its call
site, and that is about to make a request fail or is abandoned past `leak_threshold`.
"""

import gc
import math
import sys
from collections.abc import Collection
from time import monotonic
from typing import Final

from poolwarden.config import convert_none_to_inf
from poolwarden.connections.context import PoolContext
from poolwarden.connections.entry import PoolEntry
from poolwarden.core.lanes import LaneState
from poolwarden.core.state_machine import BUSY_TICK
from poolwarden.core.statistics import LONGEST_WINDOW
from poolwarden.detectors.holders import HolderCollector
from poolwarden.detectors.ownership import CheckoutSnapshot

# Seconds of waiting before each kind of collection, unless the waiter's timeout calls for less.
_MAX_YOUNG_DELAY: Final = 0.25
_MAX_FULL_DELAY: Final = 5.0
_MIN_HOLD_AFTER_REJECTION: Final = 1.0  # seconds, for a lane whose timeout is near zero
# After `gc.disable()` the young generation grows without limit, and so does its pause.
_MAX_YOUNG_OBJECTS: Final = 50_000
_NORMAL_HOLD_FACTOR: Final = 2.0  # times the longest hold that a call site recently released


class CycleCollector:
    def __init__(self, context: PoolContext[PoolEntry]) -> None:
        self._context = context
        self._next_run_at = 0.0
        self._young_collected_at = -math.inf
        self._rejected_counts: dict[LaneState, int] = {}

    def collect_if_needed(self, overdue: Collection[PoolEntry], now: float) -> None:
        """`overdue` has the entries that have just passed `leak_threshold`."""
        if now < self._next_run_at:
            return
        has_slow_waiter, cutoff = self._assess_demand(now)
        if not (has_slow_waiter or overdue or cutoff > -math.inf):
            return
        young, old = self._find_candidates(overdue, cutoff, now)
        if _has_live_proxy(young) and _is_young_collection_cheap():
            self._young_collected_at = now
            gc.collect(0)
        if _has_live_proxy(old):
            for hold in old:
                hold.entry.checkout.collected = now
            gc.collect()
        # Reading stacks and collecting get 1/20 of the time, or 1/3 while they find leaks.
        found_leak = any(hold.is_active and hold.proxy_ref() is None for hold in young + old)
        self._next_run_at = now + (monotonic() - now) * (3 if found_leak else 20)

    def _assess_demand(self, now: float) -> tuple[bool, float]:
        """Return whether a wait justifies a young collection, and a cutoff for a full one.

        A checkout acquired by the cutoff has been held for half the timeout of a request that is
        still waiting or was just rejected. The other half is left to collect and reconnect.
        """
        has_slow_waiter, cutoff = False, -math.inf
        with self._context.lock:
            for lane in self._context.state_machine.lanes.values():
                if lane.queue:
                    head = lane.head
                    waited, timeout = now - head.enqueued_at, head.deadline - head.enqueued_at
                    has_slow_waiter |= waited >= min(timeout / 4, _MAX_YOUNG_DELAY)
                    if waited >= (delay := min(timeout / 2, _MAX_FULL_DELAY)):
                        cutoff = max(cutoff, now - delay)
                # Shedding, max_waiting and cancellation end a wait before it reaches that delay.
                if lane.rejected_count > self._rejected_counts.get(lane, 0):
                    self._rejected_counts[lane] = lane.rejected_count
                    delay = min(convert_none_to_inf(lane.timeout) / 2, _MAX_FULL_DELAY)
                    cutoff = max(cutoff, now - max(delay, _MIN_HOLD_AFTER_REJECTION))
        return has_slow_waiter, cutoff

    def _find_candidates(
        self, overdue: Collection[PoolEntry], cutoff: float, now: float
    ) -> tuple[list[CheckoutSnapshot], list[CheckoutSnapshot]]:
        """Return the candidates for a young collection and for a full one.

        `collector` refers to frames, and so to proxies: it must be freed before a collection.
        """
        collector = HolderCollector(self._context)
        normal_holds = self._get_longest_released_holds() if cutoff > -math.inf else {}
        young, old = [], []
        for hold in collector.holds:
            checkout, age = hold.entry.checkout, now - hold.acquired_at
            if checkout.active_call_count or min(age, now - hold.sql_ended) <= BUSY_TICK / 2:
                continue
            # A proxy that survived one young collection is no longer in that generation.
            is_young = hold.acquired_at > self._young_collected_at
            # A proxy that was reachable may become garbage, so retry each time its age doubles.
            is_due = age >= 2 * (checkout.collected - hold.acquired_at)
            blocks_request = (
                hold.acquired_at <= cutoff
                and age > _NORMAL_HOLD_FACTOR * normal_holds.get(hold.site.origin, 0.0)
            )
            is_old = is_due and (
                blocks_request
                or (hold.entry in overdue and collector.build_detailed_holder(hold).abandoned)
            )
            if (is_young or is_old) and collector.ownership.may_be_garbage(hold):
                young += [hold] if is_young else []
                old += [hold] if is_old else []
        return young, old

    def _get_longest_released_holds(self) -> dict[object, float]:
        """Return, by call site, the longest recent hold that its holder released itself."""
        context = self._context
        with context.lock:
            dropped = set(context.dropped)
            lanes = context.state_machine.lanes.values()
            holds = [hold for lane in lanes for hold in lane.history.long_holds]
        oldest_end = monotonic() - LONGEST_WINDOW
        longest: dict[object, float] = {}
        for hold in holds:
            if hold.end >= oldest_end and hold.start not in dropped:
                origin = hold.site.origin
                longest[origin] = max(longest.get(origin, 0.0), hold.end - hold.start)
        return longest


def _has_live_proxy(holds: list[CheckoutSnapshot]) -> bool:
    return any(hold.is_active and hold.proxy_ref() is not None for hold in holds)


def _is_young_collection_cheap() -> bool:
    # A free-threaded build has no generations: each collection reads the whole heap.
    has_generations = "free-threading" not in sys.version
    return has_generations and gc.get_count()[0] <= _MAX_YOUNG_OBJECTS
