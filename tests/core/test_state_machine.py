"""Invariants of the state machine under random sequences of events and interruptions."""

import math
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from random import Random

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from poolwarden.config import Config, Lane
from poolwarden.core import maintenance
from poolwarden.core.lanes import RejectionReason, Waiter
from poolwarden.core.slots import (
    CLOSED,
    CLOSING,
    IDLE,
    IN_USE,
    OPENING,
    RESETTING,
    VALIDATING,
    VALIDATION_BYPASS_WINDOW,
    ConnectFailure,
    Slot,
)
from poolwarden.core.state_machine import PoolStateMachine

CORE = str(Path(maintenance.__file__).parent)
LANES = [
    {},
    {"api": Lane(reserved=1), "batch": Lane(max_size=1)},
    {"api": Lane(reserved=1, max_size=2, max_waiting=1), "batch": Lane(reserved=1, shed=False)},
]
indexes = st.integers(0, 11)
# The point in a method at which a signal lands, if one does.
signals = st.one_of(st.none(), st.none(), st.integers(0, 8), st.integers(0, 60))


class Interrupt(BaseException):
    pass


@contextmanager
def signal_at(point):
    """Raise in the core where CPython runs handlers: on entry, after a C call, on a jump back."""
    if point is None:
        yield
        return
    monitoring, events, tool = sys.monitoring, sys.monitoring.events, 4
    passed = -1

    def count_signal_point(code, *_):
        nonlocal passed
        if code.co_filename.startswith(CORE) and (passed := passed + 1) == point:
            raise Interrupt

    def jump(code, source, target):
        if target < source:
            count_signal_point(code)

    monitoring.use_tool_id(tool, "signals")
    monitoring.register_callback(tool, events.PY_START, count_signal_point)
    monitoring.register_callback(tool, events.C_RETURN, count_signal_point)
    monitoring.register_callback(tool, events.JUMP, jump)
    monitoring.set_events(tool, events.PY_START | events.CALL | events.JUMP)
    try:
        yield
    finally:
        monitoring.set_events(tool, 0)
        monitoring.free_tool_id(tool)


def pick_item(items, index):
    return list(items)[index % len(items)]


class PoolModel(RuleBasedStateMachine):
    """Acts as the runtime and the borrowers, and tracks checkouts independently."""

    @initialize(
        size=st.integers(1, 4),
        min_size=st.integers(0, 2),
        lanes=st.sampled_from(LANES),
        max_waiting=st.sampled_from([None, None, 0, 2]),
        lifetime=st.sampled_from([None, 3]),
        warm=st.booleans(),
    )
    def start(self, size, min_size, lanes, max_waiting, lifetime, warm):
        self.min_valid_size = 3 if lanes else 1
        self.slot_limit = size = max(size, self.min_valid_size)
        config = Config(
            min_size=min(min_size, size),
            max_size=size,
            lanes=lanes,
            max_waiting=max_waiting,
            max_lifetime=lifetime,
            idle_timeout=4,
            keepalive=2,
        )
        self.state_machine = PoolStateMachine(config, Random(0), Slot)
        self.now = 0.0
        self.waiters = []  # in order of arrival
        self.held = {}  # slot: proxy_ref
        self.pending_tasks = []  # (slot, the state that it was started in)
        self.dirty = set()  # slots that need a maintenance task before their next checkout
        self.claimed = self.checkouts = 0
        self.interrupted = False
        self.tick()
        if warm:
            self.finish_all_tasks()

    # The runtime

    def apply(self, method, *args, signal=None, **options):
        """Whether the method ran to its end."""
        try:
            with signal_at(signal):
                method(*args, self.now, **options)
        except Interrupt:
            self.interrupted = True
            self.state_machine.repair(self.now)
            return False
        return True

    def apply_effects(self):
        """Wake completed waiters, and run any requested tick."""
        self.wake_waiters()
        while self.state_machine.needs_tick:
            self.tick()
        assert all(slot.started for slot in self.state_machine.pending_tasks), (
            "a task was scheduled without needs_tick"
        )

    def wake_waiters(self):
        while self.state_machine.completed_waiters:
            waiter = self.state_machine.completed_waiters.popleft()
            if waiter.outcome is None or waiter not in self.waiters:
                continue
            ahead = self.waiters[: self.waiters.index(waiter)]
            self.waiters.remove(waiter)
            if waiter.outcome is RejectionReason.TIMEOUT:
                assert self.now >= waiter.deadline
            elif isinstance(waiter.outcome, Slot):
                passed_over = [w for w in ahead if w.lane is waiter.lane and w.outcome is None]
                assert not passed_over or waiter.lane.shedder.active
                self.record_checkout(waiter.outcome, waiter.proxy_ref)

    def record_checkout(self, slot, proxy_ref):
        assert slot not in self.held, "one connection has two holders"
        assert slot not in self.dirty, "a connection was checked out without a reset"
        assert (slot.state, slot.checkout.proxy_ref) == (IN_USE, proxy_ref)
        assert (
            self.now - slot.last_response_at < VALIDATION_BYPASS_WINDOW
            or slot.last_response_at == -math.inf
        )
        self.held[slot] = proxy_ref
        self.checkouts += 1

    def tick(self):
        state_machine = self.state_machine
        maintenance.run_tick(state_machine, self.now)
        assert state_machine.tick_at > self.now
        self.wake_waiters()
        while state_machine.pending_tasks:
            if not (slot := state_machine.pending_tasks.popleft()).started:
                slot.started = True
                self.pending_tasks.append((slot, slot.state))

    def reclaim_slot(self, proxy_ref):
        for slot in self.state_machine.slots.copy():
            if slot.checkout.proxy_ref is proxy_ref:
                self.state_machine.release_slot(
                    slot, self.now, RESETTING if slot in self.dirty else None
                )

    def finish_task(self, index, failure=None):
        state_machine = self.state_machine
        slot, state = self.pending_tasks.pop(index % len(self.pending_tasks))
        self.dirty.discard(slot)
        if state is CLOSING:
            state_machine.handle_closed(slot, self.now)
        elif state is not OPENING and failure:
            state_machine.discard(slot, "lost", self.now)
        elif state is not OPENING:
            state_machine.handle_ready(slot, self.now)
        elif failure:
            state_machine.handle_open_failed(slot, ConnectFailure(failure, "no"), self.now)
        elif state_machine.accept_connection(slot):
            state_machine.handle_opened(slot, self.now)
        self.apply_effects()

    def request_slot(self, lane, timeout, signal=None, *, first=False):
        state_machine, proxy_ref = self.state_machine, object()
        try:
            with signal_at(signal):
                slot = (
                    None
                    if first
                    else state_machine.try_acquire_slot(lane, self.now, None, None, proxy_ref)
                )
        except Interrupt:
            state_machine.repair(self.now)
            return self.reclaim_slot(proxy_ref)
        if slot:
            assert not lane.queue, "a new request bypassed the queue"
            return self.record_checkout(slot, proxy_ref)
        waiter = Waiter(lane, self.now, self.now + timeout, proxy_ref=proxy_ref)
        if self.apply(state_machine.enqueue, waiter, signal=signal, first=first):
            return self.waiters.insert(0 if first else len(self.waiters), waiter)
        return state_machine.cancel(waiter, self.now)

    # Borrowers

    @rule(lane=indexes, timeout=st.sampled_from([0, 0.3, 5, math.inf]), signal=signals)
    def check_out(self, lane, timeout, signal):
        self.request_slot(pick_item(self.state_machine.lanes.values(), lane), timeout, signal)
        self.apply_effects()

    @rule(lane=indexes, count=st.integers(2, 5))
    def check_out_many(self, lane, count):
        for _ in range(count):
            self.request_slot(pick_item(self.state_machine.lanes.values(), lane), 5)
            self.apply_effects()

    @precondition(lambda self: self.held)
    @rule(index=indexes, how=st.sampled_from(["used", "unused", "dirty", "lost"]), signal=signals)
    def release_slot(self, index, how, signal):
        state_machine, slot = self.state_machine, pick_item(self.held, index)
        proxy_ref = self.held.pop(slot)
        if how == "used":
            slot.last_response_at, slot.checkout.statement = self.now, "SELECT 1"
        elif how != "unused":
            self.dirty.add(slot)
        if how == "lost":
            self.apply(state_machine.discard, slot, "lost", signal=signal)
        else:
            task = RESETTING if how == "dirty" else None
            self.apply(state_machine.release_slot, slot, signal=signal, task=task)
        self.reclaim_slot(proxy_ref)
        self.apply_effects()

    @precondition(lambda self: self.held)
    @rule(index=indexes, signal=signals)
    def return_for_validation_and_retry(self, index, signal):
        slot = pick_item(self.held, index)
        proxy_ref, lane = self.held.pop(slot), slot.checkout.lane
        self.checkouts -= 1
        if self.apply(self.state_machine.return_for_validation, slot, signal=signal):
            self.apply_effects()
            self.request_slot(lane, 5, first=True)
        self.reclaim_slot(proxy_ref)
        self.apply_effects()

    @precondition(lambda self: self.waiters)
    @rule(index=indexes, signal=signals)
    def cancel(self, index, signal):
        waiter = self.waiters.pop(index % len(self.waiters))
        if not self.apply(self.state_machine.cancel, waiter, signal=signal):
            self.state_machine.cancel(waiter, self.now)
        self.apply_effects()

    @precondition(lambda self: self.waiters and self.held)
    @rule(index=indexes)
    def cancel_after_assignment(self, index):
        slot = pick_item(self.held, index)
        del self.held[slot]
        slot.last_response_at = self.now
        self.state_machine.release_slot(slot, self.now)
        if self.state_machine.completed_waiters:
            self.waiters.remove(waiter := self.state_machine.completed_waiters.popleft())
            self.checkouts += 1
            for _ in range(2):  # the second must not take it from its next holder
                self.state_machine.cancel(waiter, self.now)
        self.apply_effects()

    # The server, time and the owner

    @precondition(lambda self: self.pending_tasks)
    @rule(index=indexes, failure=st.sampled_from([None, None, "unreachable", "full", "rejected"]))
    def finish_one_task(self, index, failure):
        self.finish_task(index, failure)

    @precondition(lambda self: self.pending_tasks)
    @rule()
    def finish_all_tasks(self):
        for _ in range(200):
            if not self.pending_tasks:
                return
            self.finish_task(0)
        raise AssertionError("maintenance tasks do not terminate")

    @rule(seconds=st.sampled_from([0.01, 0.3, 1.1, 4, 8]))
    def advance_clock(self, seconds):
        """Pending tasks hang during this time, and may finish later."""
        end = self.now + seconds
        while self.state_machine.tick_at <= end:
            self.now = self.state_machine.tick_at
            self.tick()
        self.now = end
        assert all(waiter.deadline > end for waiter in self.waiters)

    @precondition(lambda self: self.waiters)
    @rule(signal=signals)
    def expire_waiters_before_tick(self, signal):
        self.now += 0.3
        self.apply(self.state_machine.expire_waiters, signal=signal)
        self.tick()

    @rule(size=st.integers(1, 5), min_size=st.integers(0, 3), signal=signals)
    def resize(self, size, min_size, signal):
        size = max(size, self.min_valid_size)
        config = replace(self.state_machine.config, max_size=size, min_size=min(min_size, size))
        self.apply(self.state_machine.reconfigure, config, signal=signal)
        self.slot_limit = max(self.slot_limit, self.state_machine.config.max_size)
        self.apply_effects()

    @precondition(lambda self: self.now > 5)
    @rule(signal=signals)
    def close(self, signal):
        self.apply(self.state_machine.close, signal=signal)
        self.apply_effects()

    # Invariants

    @invariant()
    def never_above_max_size(self):
        """After a shrink the surplus may remain, but is not replaced."""
        slots = len(self.state_machine.slots)
        assert slots <= self.slot_limit
        self.slot_limit = max(slots, self.state_machine.config.max_size)

    @invariant()
    def every_slot_is_idle_held_or_in_maintenance(self):
        state_machine = self.state_machine
        assert len(set(state_machine.slots)) == len(state_machine.slots)
        groups = [*state_machine.idle, *self.held, *state_machine.maintenance_slots]
        assert sorted(map(id, groups)) == sorted(map(id, state_machine.slots))
        assert all(slot.state is IDLE and not slot.eviction_reason for slot in state_machine.idle)
        assert all(
            (s.state, s.checkout.proxy_ref) == (IN_USE, proxy_ref)
            for s, proxy_ref in self.held.items()
        )
        for slot in state_machine.maintenance_slots:
            assert slot.state not in (IDLE, IN_USE, CLOSED)
            assert (slot, slot.state) in self.pending_tasks
            assert self.now < slot.deadline + 3 < math.inf

    @invariant()
    def counters_agree(self):
        state_machine = self.state_machine
        assert state_machine.waiting == len(self.waiters)
        for lane in state_machine.lanes.values():
            assert list(lane.queue) == [waiter for waiter in self.waiters if waiter.lane is lane]
            assert lane.in_use == sum(slot.checkout.lane is lane for slot in self.held)
        if not self.interrupted:
            assert sum(lane.checkouts for lane in state_machine.lanes.values()) == self.checkouts

    def may_take(self, lane, size=math.inf):
        lanes = self.state_machine.lanes.values()
        size = min(size, self.state_machine.config.max_size)
        claimed = sum(max(other.in_use, other.reserved) for other in lanes)
        return lane.in_use != lane.max_size and (lane.in_use < lane.reserved or claimed < size)

    @invariant()
    def lanes_respect_limits_and_reserves(self):
        lanes = self.state_machine.lanes.values()
        assert all(lane.in_use <= (lane.max_size or math.inf) for lane in lanes)
        claimed = sum(max(lane.in_use, lane.reserved) for lane in lanes)
        assert claimed <= max(self.state_machine.config.max_size, self.claimed)
        self.claimed = claimed

    @invariant()
    def no_waiter_that_could_be_served_is_left_waiting(self):
        state_machine = self.state_machine
        assert not (state_machine.is_closed and (self.waiters or state_machine.idle))
        if any(self.may_take(waiter.lane, state_machine.open_count) for waiter in self.waiters):
            has_pending_slot = any(
                slot.state in (VALIDATING, RESETTING) for slot in state_machine.maintenance_slots
            )
            assert has_pending_slot or not state_machine.idle
        if any(self.may_take(waiter.lane) for waiter in self.waiters):
            full = len(state_machine.slots) >= state_machine.config.max_size
            assert state_machine.maintenance_slots or full or state_machine.backoff.failure

    def teardown(self):
        """Capacity is never lost: after recovery, every connection can be acquired and closed."""
        if not hasattr(self, "state_machine") or sys.exception():
            return
        state_machine = self.state_machine
        while self.waiters:
            self.cancel(0, None)
        while self.held:
            self.release_slot(0, "used", None)
        self.finish_all_tasks()
        if not state_machine.is_closed:
            assert state_machine.open_count <= state_machine.config.max_size
            for lane in state_machine.lanes.values():
                while self.may_take(lane):
                    self.request_slot(lane, 5, first=True)
                    self.apply_effects()
                    while self.waiters:
                        self.finish_all_tasks()
                        self.advance_clock(0.05)
                    assert self.now < 1000
            assert len(self.held) == state_machine.config.max_size
            self.close(None)
            while self.held:
                self.release_slot(0, "used", None)
        self.finish_all_tasks()
        assert not state_machine.slots


TestStateMachineInvariants = PoolModel.TestCase
TestStateMachineInvariants.settings = settings(max_examples=150, stateful_step_count=40)
