"""Decides, with hysteresis, when a pool is exhausted and when it has recovered."""

from typing import Any, Final, Literal

from poolwarden.core.lanes import LaneState
from poolwarden.core.state_machine import PoolStateMachine
from poolwarden.core.statistics import HEALTHY_HOLD

_CHECK_INTERVAL: Final = 1.0
_CHECKS_TO_RAISE: Final = 3
_CHECKS_TO_CLEAR: Final = 2
_MAX_NORMAL_WAIT: Final = 0.25


def is_backed_up(lane: LaneState, now: float) -> bool:
    """Whether the oldest waiter has waited longer than is normal in a busy, healthy pool."""
    if not lane.queue:
        return False
    head = lane.head
    normal_wait = min(max(head.timeout / 10, HEALTHY_HOLD), _MAX_NORMAL_WAIT)
    return now - head.enqueued_at >= normal_wait


class ExhaustionState:
    def __init__(self) -> None:
        self.raised = False
        self.since = 0.0  # when the exhaustion began
        self.until = 0.0  # the first check that found the pool recovered
        self._checked_at = 0.0
        self._disagreement_count = 0  # consecutive checks that disagree with `raised`
        self._rejected_count = 0
        self._checkouts = 0

    def check(
        self, state_machine: PoolStateMachine[Any], now: float
    ) -> Literal["raised", "cleared"] | None:
        if now - self._checked_at < _CHECK_INTERVAL or state_machine.is_closed:
            return None
        lanes = state_machine.lanes.values()
        rejected_count = sum(lane.timeouts.total() for lane in lanes)
        checkouts = sum(lane.checkouts for lane in lanes)
        oldest = min((lane.head.enqueued_at for lane in lanes if lane.queue), default=now)
        # A queue while connections are idle results from a lane limit, not from exhaustion.
        has_backlog = any(is_backed_up(lane, now) for lane in lanes) and not state_machine.idle
        is_exhausted = has_backlog or rejected_count > self._rejected_count
        # With no idle connection and no new checkout, an empty queue does not show recovery.
        is_unavailable = not state_machine.idle and bool(
            state_machine.slots or state_machine.backoff.failure
        )
        is_stalled = is_unavailable and checkouts == self._checkouts
        self._checked_at, self._rejected_count, self._checkouts = now, rejected_count, checkouts
        is_unchanged = (is_exhausted or is_stalled) if self.raised else not is_exhausted
        self._disagreement_count = 0 if is_unchanged else self._disagreement_count + 1
        if self._disagreement_count == 1 and self.raised:
            self.until = now
        elif self._disagreement_count == 1:
            self.since = oldest
        if self._disagreement_count < (_CHECKS_TO_CLEAR if self.raised else _CHECKS_TO_RAISE):
            return None
        self.raised, self._disagreement_count = not self.raised, 0
        return "raised" if self.raised else "cleared"
