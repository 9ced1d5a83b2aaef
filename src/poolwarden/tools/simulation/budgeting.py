"""Runs the coroutines of `lifecycle.budget` on the virtual clock, against simulated locks."""

import contextlib
import types
from collections import Counter
from collections.abc import Callable, Coroutine, Generator
from typing import Any

from poolwarden.connections.entry import PoolEntry
from poolwarden.connections.server_state import BudgetLocks
from poolwarden.core.budget import BudgetAllocation, MemberTable, MemberUsage
from poolwarden.core.slots import ConnectFailure
from poolwarden.core.state_machine import PoolStateMachine
from poolwarden.lifecycle import budget
from poolwarden.tools.simulation.clock import Clock

_ADMISSION_QUEUE_SIZE = 2

type _Procedure = Coroutine[float, None, None]
type _DoneCallback = Callable[[Any, ConnectFailure | None, float], None]


@types.coroutine
def _sleep(seconds: float) -> Generator[float]:
    yield seconds


class SimulatedBudgetLocks(BudgetLocks):
    """A model of the budget's advisory locks. Any object can be a session."""

    def __init__(self, count: int, round_trip: float) -> None:
        self._count = count
        self._round_trip = round_trip
        self._tokens: dict[object, int] = {}
        self._admission_queue: set[object] = set()
        self._members: dict[object, int] = {}
        self._demands: dict[int, int] = {}

    async def acquire_token(self, session: object) -> bool:
        await _sleep(self._round_trip)
        used_tokens = set(self._tokens.values())
        token = next((number for number in range(self._count) if number not in used_tokens), None)
        if token is not None:
            self._tokens[session] = token
        return token is not None

    async def join_admission_queue(self, session: object) -> bool:
        await _sleep(self._round_trip)
        if len(self._admission_queue) < _ADMISSION_QUEUE_SIZE:
            self._admission_queue.add(session)
        return session in self._admission_queue

    async def leave_admission_queue(self, session: object) -> None:
        await _sleep(self._round_trip)
        self._admission_queue.discard(session)

    async def exchange_usage(
        self, session: object, member: int, demand: int, *, always: bool
    ) -> MemberTable | None:
        await _sleep(self._round_trip)
        self._members[session], self._demands[member] = member, demand
        if not always and self._count - 1 not in self._tokens.values():
            return None
        await _sleep(self._round_trip)
        held_counts = Counter(self._members[each] for each in self._tokens)
        waiting = sorted(self._members[each] for each in self._admission_queue)
        return {
            id_: MemberUsage(held_counts[id_], self._demands[id_])
            for id_ in [*held_counts, *waiting]
        }

    def end_session(self, session: object) -> None:
        self._tokens.pop(session, None)
        self._members.pop(session, None)
        self._admission_queue.discard(session)


class SimulatedBudgetContext:
    """The part of a pool context that `lifecycle.budget` uses."""

    lock = contextlib.nullcontext()
    sleep = staticmethod(_sleep)

    def __init__(
        self,
        state_machine: PoolStateMachine[Any],
        budget_locks: SimulatedBudgetLocks,
        clock: Clock,
        apply_effects: Callable[[float], None],
    ) -> None:
        self.state_machine = state_machine
        self._server = types.SimpleNamespace(budget_locks=budget_locks)
        self._clock = clock
        self._apply_effects = apply_effects
        self._now = 0.0

    def clock(self) -> float:
        return self._now

    def apply_transition(self, transition: Callable[..., object], *args: object) -> None:
        transition(*args, self._now)
        self._apply_effects(self._now)

    def run_procedure(
        self,
        procedure: Callable[[PoolEntry, BudgetAllocation], Any],
        connection: Any,
        on_done: _DoneCallback,
        now: float,
    ) -> None:
        """Start `procedure`. `on_done` receives the budget's rejection, or None on success."""
        assert self.state_machine.allocation is not None
        connection.context, connection.server = self, self._server
        self._resume_procedure(
            (procedure(connection, self.state_machine.allocation), connection, on_done), now
        )

    def _resume_procedure(self, call: tuple[_Procedure, Any, _DoneCallback], now: float) -> None:
        coroutine, connection, on_done = call
        self._now = now
        try:
            self._clock.schedule(now + coroutine.send(None), self._resume_procedure, call)
        except StopIteration:
            on_done(connection, None, now)
        except budget.BudgetExhausted as error:
            on_done(connection, error.failure, now)
