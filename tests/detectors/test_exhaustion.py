"""The health warning, on a clock that the test turns."""

from random import Random

from poolwarden.config import Config
from poolwarden.core.exhaustion import ExhaustionState
from poolwarden.core.lanes import Waiter
from poolwarden.core.slots import Slot
from poolwarden.core.state_machine import PoolStateMachine
from poolwarden.diagnosis.evidence import collect_evidence


class FullPool:
    """A pool of one, which is in use."""

    def __init__(self):
        self.state_machine = PoolStateMachine(Config(max_size=1), Random(0), Slot)
        self.lane, self.exhaustion = self.state_machine.lanes["default"], ExhaustionState()
        self.state_machine.serve_waiters(0.0)
        [self.slot] = self.state_machine.slots
        self.state_machine.handle_opened(self.slot, 0.0)
        self.state_machine.try_acquire_slot(self.lane, 0.0, None, None, None)

    def queue(self, now):
        self.state_machine.enqueue(waiter := Waiter(self.lane, now, now + 60), now)
        return waiter

    def release_slot(self, now):
        self.slot.last_response_at = now
        self.state_machine.release_slot(self.slot, now)

    def run_checks(self, *times):
        return [self.exhaustion.check(self.state_machine, now) for now in times]


def test_exhaustion_is_raised_at_third_check_and_cleared_on_recovery():
    pool = FullPool()
    pool.queue(0.5)
    assert pool.run_checks(1, 2, 3, 4, 5) == [None, None, "raised", None, None]
    pool.release_slot(5.5)
    pool.release_slot(5.6)
    assert pool.run_checks(6, 7, 8) == [None, "cleared", None]
    assert pool.exhaustion.until - pool.exhaustion.since == 5.5


def test_short_waits_do_not_raise_exhaustion():
    pool = FullPool()
    for second in range(1, 10):
        pool.queue(second - 0.02)
        assert pool.run_checks(second) == [None]
        pool.release_slot(second + 0.01)


def test_brief_pause_of_busy_pool_is_not_exhaustion():
    pool = FullPool()
    for step in range(1, 101):
        pool.state_machine.record_sample(pool.lane, now := step / 50)
        pool.release_slot(now)
        pool.state_machine.try_acquire_slot(pool.lane, now, None, None, None)
    is_contended = [
        collect_evidence(pool.state_machine, "", now, None, None)[0].is_contended
        for now in (2.15, 2.6)
    ]
    assert is_contended == [False, True]


def test_full_pool_has_not_recovered_because_its_waiters_left():
    pool = FullPool()
    waiter = pool.queue(0.5)
    assert "raised" in pool.run_checks(1, 2, 3)
    pool.state_machine.cancel(waiter, 3.5)
    assert pool.run_checks(4, 5, 6, 7) == [None] * 4
