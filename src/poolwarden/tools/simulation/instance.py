"""One simulated application process: a pool whose I/O is events on the virtual clock."""

import math
from collections.abc import Callable
from random import Random
from typing import Final

from poolwarden.config import Config
from poolwarden.core.exhaustion import ExhaustionState
from poolwarden.core.lanes import LaneState, Waiter
from poolwarden.core.max_hold import get_end_time
from poolwarden.core.slots import CLOSING, DETACHED, OPENING, VALIDATING, ConnectFailure
from poolwarden.core.state_machine import PoolStateMachine
from poolwarden.lifecycle import budget
from poolwarden.tools.simulation.budgeting import SimulatedBudgetContext
from poolwarden.tools.simulation.clock import Clock
from poolwarden.tools.simulation.multiplexer import SimulatedMultiplexer
from poolwarden.tools.simulation.requests import Borrower, Request
from poolwarden.tools.simulation.runtime import SimulatedRuntime
from poolwarden.tools.simulation.scenario import Scenario
from poolwarden.tools.simulation.server import FULL, TCP_RETRANSMISSION_TIMEOUT, Connection, Server

MAX_WAITERS: Final = 500_000

type _Step = Callable[[Borrower, float], None]


class QueueOverflow(ValueError):
    """A simulated queue exceeded `MAX_WAITERS`."""


class Instance(SimulatedRuntime[Connection]):
    def __init__(
        self,
        scenario: Scenario,
        number: int,
        clock: Clock,
        server: Server,
        get_rejection_cause: Callable[[Instance, Waiter[Connection], float], str],
    ) -> None:
        random = Random(f"{scenario.seed} pool {number}")
        super().__init__(PoolStateMachine(scenario.config, random, Connection), clock)
        self.number = number
        self.protected = scenario.protected
        self.exhaustion_state = ExhaustionState()
        self.started = False
        self.multiplexer = SimulatedMultiplexer(
            self.state_machine, clock, server, self.apply_effects
        )
        self._server = server
        self._get_rejection_cause = get_rejection_cause
        self._budget_context = server.budget_locks and SimulatedBudgetContext(
            self.state_machine, server.budget_locks, clock, self.apply_effects
        )

    def start(self, _: None, now: float) -> None:
        self.started = self.state_machine.needs_tick = True
        self.apply_effects(now)

    def apply_config(self, config: Config, now: float) -> None:
        if self.started:
            self.state_machine.reconfigure(config, now)
            self.apply_effects(now)
        else:
            self.state_machine.config = config

    # Requests

    def arrive(self, request: Request, now: float) -> None:
        state_machine, route = self.state_machine, request[0]
        lane: LaneState = state_machine.lanes[route.lane]
        route.outcomes.requests += 1
        connection = state_machine.try_acquire_slot(lane, now, route.traffic, request, None)
        if connection is not None:
            return self._run_request(connection, now)
        # A request that waits only for a validation does not count as queued.
        if not state_machine.idle or not state_machine.lanes.get_available_capacity(
            lane, state_machine.lendable_size
        ):
            route.outcomes.queued += 1
        state_machine.enqueue(Waiter(lane, now, now + route.timeout, route.traffic, request), now)
        if state_machine.completed_waiters or state_machine.needs_tick:
            self.apply_effects(now)
        return None

    def _run_request(self, connection: Connection, now: float) -> None:
        checkout = connection.checkout
        route, sql_time, outside_time, later_sql_time, leaks = checkout.owner
        route.outcomes.checkouts += 1
        if (
            outside_time
            or later_sql_time
            or leaks
            or sql_time > route.fast_path_limit
            or now - connection.last_packet_at >= self._server.idle_drop
        ):
            borrower = Borrower(route, outside_time, later_sql_time, leaks, connection, now)
            checkout.proxy_ref = borrower
            return self._run_statement(borrower, sql_time, self._start_pause, now)
        checkout.statement, checkout.sql_time = route.traffic.statement, sql_time
        checkout.sql_ended = connection.last_packet_at = now + sql_time
        return self.clock.schedule(now + sql_time, self._complete_request, connection)

    def _complete_request(self, connection: Connection, now: float) -> None:
        outcomes = connection.checkout.owner[0].outcomes
        outcomes.served += 1
        outcomes.hold_time += now - connection.checkout.acquired_at
        connection.last_response_at = now
        state_machine = self.state_machine
        state_machine.release_slot(connection, now)
        if state_machine.completed_waiters or state_machine.needs_tick:
            self.apply_effects(now)

    def handle_assignment(self, waiter: Waiter[Connection], slot: Connection, now: float) -> None:
        outcomes = waiter.owner[0].outcomes
        if waiter.is_reattach:
            outcomes.reattach_wait_time += now - waiter.enqueued_at
            self._reattach_holder(waiter.proxy_ref, slot, now)
        else:
            outcomes.add_wait(now - waiter.enqueued_at)
            self._run_request(slot, now)

    def handle_rejection(self, waiter: Waiter[Connection], now: float) -> None:
        waiter.owner[0].outcomes.refused += 1
        waiter.lane.timeouts[self._get_rejection_cause(self, waiter, now)] += 1
        waiter.lane.refused_at = now
        if waiter.is_reattach:
            self.state_machine.release_detached(waiter.proxy_ref.slot, now)

    # The steps of a request that has a `Borrower`

    def _schedule_step(self, time: float, step: _Step, borrower: Borrower) -> None:
        self.clock.schedule(time, self._run_step, (step, borrower))

    def _run_step(self, call: tuple[_Step, Borrower], now: float) -> None:
        step, borrower = call
        if borrower.has_checkout:
            step(borrower, now)
            self.apply_effects(now)
        else:  # max_hold ended its session
            borrower.route.outcomes.failed += 1

    def _run_statement(
        self, borrower: Borrower, sql_time: float, next_step: _Step, now: float
    ) -> None:
        connection, route = borrower.slot, borrower.route
        if self._server.is_dropped(connection, now):
            sql_time, next_step = TCP_RETRANSMISSION_TIMEOUT, self._lose_connection
            connection.hung = True
        elif sql_time > route.statement_timeout:
            sql_time, next_step = route.statement_timeout, self._fail_statement
        checkout, borrower.statement_started_at = connection.checkout, now
        checkout.statement = route.traffic.statement
        checkout.transactional = borrower.in_transaction
        checkout.sql_time += sql_time
        checkout.sql_ended = connection.last_packet_at = now + sql_time
        self._schedule_step(now + sql_time, next_step, borrower)

    def _start_pause(self, borrower: Borrower, now: float) -> None:
        borrower.slot.last_response_at = now
        self._schedule_step(now + borrower.outside_time, self._end_pause, borrower)

    def _end_pause(self, borrower: Borrower, now: float) -> None:
        is_detached = borrower.slot.state is DETACHED
        if not is_detached and self.multiplexer.is_transaction_lost(borrower, now):
            self._lose_connection(borrower, now)
        elif not borrower.later_sql_time:  # a detached checkout commits without a connection
            self._finish_request(borrower, now)
        elif is_detached:
            self._request_reattachment(borrower, now)
        else:
            self._run_statement(borrower, borrower.later_sql_time, self._finish_request, now)

    def _request_reattachment(self, borrower: Borrower, now: float) -> None:
        state_machine, checkout = self.state_machine, borrower.slot.checkout
        lane, site, request = checkout.lane, checkout.site, checkout.owner
        if connection := state_machine.try_acquire_slot(lane, now, site, request, borrower):
            lane.reattach_count += 1
            return self._reattach_holder(borrower, connection, now)
        deadline = now + borrower.route.timeout
        waiter: Waiter[Connection] = Waiter(lane, now, deadline, site, request, borrower)
        waiter.is_reattach = True
        return state_machine.enqueue(waiter, now)

    def _reattach_holder(self, borrower: Borrower, connection: Connection, now: float) -> None:
        self.state_machine.remove_detached(borrower.slot, now)
        borrower.slot = connection
        borrower.route.outcomes.reattaches += 1
        sql_time = self._server.database.round_trip + borrower.later_sql_time  # BEGIN comes first
        self._run_statement(borrower, sql_time, self._finish_request, now)

    def _finish_request(self, borrower: Borrower, now: float) -> None:
        outcomes, slot = borrower.route.outcomes, borrower.slot
        outcomes.served += 1
        outcomes.hold_time += now - borrower.acquired_at
        if borrower.leaks:
            outcomes.leaked += 1
            borrower.has_leaked = True
            if slot.state is DETACHED:
                self.multiplexer.record_leak(borrower)
        elif slot.state is DETACHED:
            self.state_machine.release_detached(slot, now)
        else:
            slot.last_packet_at = slot.last_response_at = now
            self.state_machine.release_slot(slot, now)

    def _fail_statement(self, borrower: Borrower, now: float) -> None:
        borrower.route.outcomes.failed += 1
        borrower.slot.last_response_at = now
        self.state_machine.release_slot(borrower.slot, now)

    def _lose_connection(self, borrower: Borrower, now: float) -> None:
        borrower.route.outcomes.failed += 1
        self.state_machine.discard(borrower.slot, "lost", now)

    # Maintenance

    def run_maintenance(self, now: float) -> None:
        super().run_maintenance(now)
        self.exhaustion_state.check(self.state_machine, now)
        if self.state_machine.waiting > MAX_WAITERS:
            raise QueueOverflow(
                f"over {MAX_WAITERS:,} requests are waiting after {now:.3g} s; "
                "lower the rate or the timeout"
            )

    def run_checks(self, now: float) -> float:
        return min(self._end_overdue_holds(now), self.multiplexer.run_checks(now))

    def _end_overdue_holds(self, now: float) -> float:
        """Apply `max_hold`, and return the time of the next check."""
        if (max_hold := self.state_machine.config.max_hold) is None:
            return math.inf
        next_check_at = now + max_hold
        for slot in self.state_machine.slots:
            if slot.checkout.proxy_ref is None:  # being detached, or ends within `fast_path_limit`
                continue
            if (due_at := get_end_time(slot, max_hold, now, self.multiplexer.get_pin)) > now:
                next_check_at = min(next_check_at, due_at)
            else:
                self.state_machine.discard(slot, "unclean", now)
        return next_check_at

    def start_task(self, slot: Connection, now: float) -> None:
        clock, database = self.clock, self._server.database
        if slot.state is OPENING:
            clock.schedule(now + database.connect_time, self._start_connect, slot)
        elif slot.state is CLOSING:
            clock.schedule(now, self._close_connection, slot)
        elif not self.protected:  # a conventional pool does not validate connections
            clock.schedule(now, self._handle_ping_response, slot)
        elif not self._server.is_dropped(slot, now):
            slot.last_packet_at = now
            clock.schedule(now + database.round_trip, self._handle_ping_response, slot)

    def _start_connect(self, connection: Connection, now: float) -> None:
        if connection.state is not OPENING:
            return
        if not self._server.admit_session():
            self.state_machine.handle_open_failed(connection, FULL, now)
            self.apply_effects(now)
        elif self._budget_context:
            self._budget_context.run_procedure(
                budget.admit_connection, connection, self._finish_connect, now
            )
        else:
            self._finish_connect(connection, None, now)

    def _finish_connect(
        self, connection: Connection, failure: ConnectFailure | None, now: float
    ) -> None:
        if connection.state is not OPENING:  # connect_timeout expired
            self._server.end_session(connection)
        elif failure:
            self._server.end_session(connection)
            self.state_machine.handle_open_failed(connection, failure, now)
        else:
            connection.last_packet_at = now
            self.state_machine.handle_opened(connection, now)
        self.apply_effects(now)

    def _handle_ping_response(self, connection: Connection, now: float) -> None:
        if self._budget_context and connection.state is VALIDATING:
            self._budget_context.run_procedure(
                budget.sync_budget, connection, self._finish_validation, now
            )
        else:
            self._finish_validation(connection, None, now)

    def _finish_validation(
        self, connection: Connection, _: ConnectFailure | None, now: float
    ) -> None:
        if connection.state is VALIDATING:
            self.state_machine.handle_ready(connection, now)
            self.apply_effects(now)

    def _close_connection(self, connection: Connection, now: float) -> None:
        self._server.end_session(connection)
        self.state_machine.handle_closed(connection, now)
        self.apply_effects(now)
