"""The event loop that drives a `PoolStateMachine` on a virtual clock."""

import abc
import math
from typing import Final

from poolwarden.core import maintenance
from poolwarden.core.lanes import RejectionReason, Waiter
from poolwarden.core.slots import OPENING, ConnectFailure, Slot
from poolwarden.core.state_machine import PoolStateMachine
from poolwarden.tools.simulation.clock import Clock

_CONNECT_TIMEOUT_FAILURE: Final = ConnectFailure("unreachable", "no answer within connect_timeout")


class SimulatedRuntime[S: Slot](abc.ABC):
    """Applies the state machine's effects. A subclass models the borrowers and the server."""

    def __init__(self, state_machine: PoolStateMachine[S], clock: Clock) -> None:
        self.state_machine = state_machine
        self.clock = clock

    @abc.abstractmethod
    def handle_assignment(self, waiter: Waiter[S], slot: S, now: float) -> None: ...

    @abc.abstractmethod
    def handle_rejection(self, waiter: Waiter[S], now: float) -> None: ...

    @abc.abstractmethod
    def start_task(self, slot: S, now: float) -> None:
        """Schedule the result of the maintenance task that `slot.state` names."""

    def run_checks(self, now: float) -> float:
        """Act on holders before each tick, and return the time of the next check."""
        return math.inf

    def apply_effects(self, now: float) -> None:
        """Call after every call into the state machine."""
        if self.state_machine.needs_tick:
            self.run_maintenance(now)
        completed_waiters = self.state_machine.completed_waiters
        while completed_waiters:
            waiter = completed_waiters.popleft()
            if isinstance(outcome := waiter.outcome, RejectionReason):
                self.handle_rejection(waiter, now)
            elif outcome is not None:
                self.handle_assignment(waiter, outcome, now)

    def handle_tick(self, _: None, now: float) -> None:
        if now >= self.state_machine.tick_at:  # otherwise an earlier tick superseded this one
            self.state_machine.needs_tick = True
            self.apply_effects(now)

    def run_maintenance(self, now: float) -> None:
        state_machine = self.state_machine
        next_check_at = self.run_checks(now)
        while state_machine.needs_tick:
            for overdue_slot in maintenance.run_tick(state_machine, now):
                if overdue_slot.state is OPENING:
                    state_machine.handle_open_failed(overdue_slot, _CONNECT_TIMEOUT_FAILURE, now)
                else:
                    state_machine.discard(overdue_slot, "lost", now)
        state_machine.tick_at = min(state_machine.tick_at, next_check_at)
        self.clock.schedule(state_machine.tick_at, self.handle_tick, None)
        while state_machine.pending_tasks:
            if not (slot := state_machine.pending_tasks.popleft()).started:
                slot.started = True
                self.start_task(slot, now)
