"""Detaches simulated holders, as the production `DetachPolicy` selects them."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass

from poolwarden.core.max_hold import Pin
from poolwarden.core.multiplexing import DetachPolicy
from poolwarden.core.slots import IN_USE
from poolwarden.core.state_machine import PoolStateMachine
from poolwarden.tools.simulation.clock import Clock
from poolwarden.tools.simulation.requests import Borrower
from poolwarden.tools.simulation.scenario import Traffic
from poolwarden.tools.simulation.server import Connection, Server


@dataclass(slots=True)
class DetachedLeaks:
    """The leaks of one kind of traffic. They are counted, so that memory does not grow."""

    traffic: Traffic
    oldest_acquired_at: float
    count: int = 0


class SimulatedMultiplexer:
    def __init__(
        self,
        state_machine: PoolStateMachine[Connection],
        clock: Clock,
        server: Server,
        apply_effects: Callable[[float], None],
    ) -> None:
        self.leaks: dict[str, DetachedLeaks] = {}  # by traffic name
        self._state_machine = state_machine
        self._clock = clock
        self._server = server
        self._apply_effects = apply_effects
        self._policy = DetachPolicy(state_machine, lambda slot: slot.checkout.site.site)
        self._detaching_count = 0

    def run_checks(self, now: float) -> float:
        """Start the detaches that are due, and return the time of the next check."""
        state_machine = self._state_machine
        is_always = state_machine.config.multiplex == "always"
        if not (state_machine.waiting or is_always) or not self._is_enabled():
            return math.inf
        slots, next_check_at = self._policy.select_slots(
            now, lambda slot: self.is_detachable(slot, now), self._detaching_count
        )
        for slot in slots:
            self._detach_holder(slot, now)
        return next_check_at

    def is_detachable(self, slot: Connection, now: float) -> bool:
        borrower: Borrower | None = slot.checkout.proxy_ref
        if borrower is None or slot.state is not IN_USE or not self._is_enabled():
            return False
        if borrower.route.traffic.writes_first or now < slot.checkout.sql_ended:
            return False
        # The server must confirm that a transaction holds no lock, so it has to be reachable.
        return not self.is_transaction_lost(borrower, now)

    def get_pin(self, slot: Connection, now: float) -> Pin:
        checkout = slot.checkout
        if now < checkout.sql_ended and self.is_detachable(slot, checkout.sql_ended):
            return "call", checkout.proxy_ref.statement_started_at
        return "none" if self.is_detachable(slot, now) else "session", None

    def is_transaction_lost(self, borrower: Borrower, now: float) -> bool:
        """Whether the server or the network has ended an attached borrower's idle transaction."""
        idle_time = now - borrower.slot.checkout.sql_ended
        return borrower.in_transaction and (
            idle_time > borrower.route.idle_in_transaction_timeout
            or idle_time >= self._server.idle_drop
        )

    def record_leak(self, borrower: Borrower) -> None:
        """Replace the placeholder of a detached, leaked checkout with a count."""
        traffic = borrower.route.traffic
        # Its state stays DETACHED, which the policy reads as a long pause.
        del self._state_machine.detached[borrower.slot]
        leaks = self.leaks.setdefault(traffic.name, DetachedLeaks(traffic, borrower.acquired_at))
        leaks.oldest_acquired_at = min(leaks.oldest_acquired_at, borrower.acquired_at)
        leaks.count += 1

    def _is_enabled(self) -> bool:
        config = self._state_machine.config
        return bool(config.multiplex) and config.max_size > 1

    def _detach_holder(self, connection: Connection, now: float) -> None:
        borrower: Borrower = connection.checkout.proxy_ref
        borrower.slot = placeholder = Connection(checkout=copy.copy(connection.checkout))
        borrower.route.outcomes.detaches += 1
        connection.checkout.proxy_ref = None
        self._state_machine.add_detached(placeholder)
        self._policy.record_detach(placeholder, now)
        if borrower.has_leaked:
            self.record_leak(borrower)
        released_at = now
        if borrower.in_transaction:  # one round trip for the confirmation, and one for ROLLBACK
            released_at += 2 * self._server.database.round_trip
            connection.last_packet_at = connection.last_response_at = released_at
        self._detaching_count += 1
        self._clock.schedule(released_at, self._release_connection, connection)

    def _release_connection(self, connection: Connection, now: float) -> None:
        self._detaching_count -= 1
        self._state_machine.release_slot(connection, now)
        self._apply_effects(now)
