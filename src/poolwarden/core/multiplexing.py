"""Decides which idle holders to detach, and when.

A holder is detached only for a waiter whom no idle or new connection will serve. The longest idle
goes first, once its call site's delay has passed. That delay adapts: detaching pays if the holder
stays away, and only adds round trips if it returns at once.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import Final

from poolwarden.core.lanes import LaneState
from poolwarden.core.slots import DETACHED, IN_USE, Slot
from poolwarden.core.state_machine import DETACH_DELAY, PoolStateMachine

_LONG_PAUSE: Final = 0.05  # seconds that a holder stays detached for the detach to have paid
_SHORT_DELAY: Final = 0.001
# By a call site's score, which each long pause raises and each short one lowers.
_DELAYS: Final = {
    -2: DETACH_DELAY * 4,
    -1: DETACH_DELAY * 2,
    0: DETACH_DELAY,
    1: DETACH_DELAY,
    2: _SHORT_DELAY,
    3: _SHORT_DELAY,
}
_MAX_CALL_SITES: Final = 10_000


class DetachPolicy[S: Slot]:
    """Called under the pool's lock."""

    def __init__(
        self, state_machine: PoolStateMachine[S], get_call_site_key: Callable[[S], object]
    ) -> None:
        self._state_machine = state_machine
        self._get_key = get_call_site_key
        self._scores: dict[object, int] = {}
        self._unscored: deque[tuple[float, S, object]] = deque()  # in the order of detaching

    def select_slots(
        self, now: float, is_detachable: Callable[[S], bool], in_progress: int
    ) -> tuple[list[S], float]:
        """Return the slots to detach now, and the time at which to ask again.

        `in_progress` is the number of detaches that have started and not yet freed their slots.
        """
        self._score_detaches(now)
        machine = self._state_machine
        is_always = machine.config.multiplex == "always"
        lanes, demand = self._find_unmet_demand()
        if is_always:
            demand = len(machine.slots)
        elif demand <= in_progress:
            return [], now + DETACH_DELAY if demand else math.inf
        else:
            demand -= in_progress
        due, next_check_at = [], now + DETACH_DELAY
        for slot in machine.slots:
            checkout = slot.checkout
            if slot.state is not IN_USE:
                continue
            # With "always", an unused checkout stays attached unless it blocks a waiter. Otherwise
            # timing alone would decide how many connections a program opens.
            if checkout.lane not in lanes and not (is_always and checkout.statement is not None):
                continue
            delay = _SHORT_DELAY if is_always else _DELAYS[self._scores.get(self._get_key(slot), 0)]
            idle_since = (
                now if checkout.sql_since else max(checkout.acquired_at, checkout.sql_ended)
            )
            if idle_since + delay > now:
                next_check_at = min(next_check_at, idle_since + delay)
            elif is_detachable(slot):
                due.append((idle_since, slot))
        due.sort(key=lambda candidate: candidate[0])
        return [slot for _, slot in due[:demand]], next_check_at

    def record_detach(self, placeholder: S, now: float) -> None:
        self._unscored.append((now, placeholder, self._get_key(placeholder)))

    def _find_unmet_demand(self) -> tuple[set[LaneState], int]:
        """Return the lanes whose holders block a waiter, and the number of such waiters."""
        machine = self._state_machine
        lanes: set[LaneState] = set()
        if not machine.waiting:
            return lanes, 0
        size = machine.config.max_size
        if machine.growth_blocker is not None:
            size = min(machine.open_count, size)
        demand = 0
        for lane in machine.lanes.values():
            excess = len(lane.queue) - machine.lanes.get_available_capacity(lane, size)
            if excess > 0:
                demand += excess
                lanes.update(machine.lanes.get_competing_lanes(lane))
        return lanes, demand

    def _score_detaches(self, now: float) -> None:
        unscored, scores = self._unscored, self._scores
        while unscored and now - unscored[0][0] >= _LONG_PAUSE:
            detached_at, placeholder, key = unscored.popleft()
            returned_at = now if placeholder.state is DETACHED else placeholder.idle_since
            has_paid = returned_at - detached_at >= _LONG_PAUSE
            score = scores.get(key, 0) + (1 if has_paid else -1)
            if len(scores) >= _MAX_CALL_SITES:
                scores.clear()
            scores[key] = min(max(score, min(_DELAYS)), max(_DELAYS))
