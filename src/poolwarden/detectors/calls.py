"""Tracks the driver calls in progress, and measures how long each has waited for its server."""

import math
from dataclasses import dataclass
from time import monotonic
from typing import Final

from poolwarden.connections.checkout import Checkout
from poolwarden.connections.driver_connection import DriverConnection
from poolwarden.connections.entry import PoolEntry
from poolwarden.core.slots import IN_USE
from poolwarden.sql.lexer import strip_literals

# The maintenance loop runs at least every 0.5 s. A gap of this many seconds means that the event
# loop was blocked or the process was stopped.
_MIN_PAUSE: Final = 1.0


@dataclass(eq=False, repr=False)
class Call:
    """A driver call that was in progress at a check for hung statements."""

    entry: PoolEntry
    checkout: Checkout
    connection: DriverConnection
    started_at: float
    probe_at: float = 0.0
    is_cancelling: bool = False
    first_cancel_at: float = math.inf

    @property
    def is_running(self) -> bool:
        """While the pool's lock is held, a true result means that no other borrower has `entry`."""
        checkout = self.entry.checkout
        return (
            self.entry.state is IN_USE
            and checkout is self.checkout
            and checkout.sql_since == self.started_at
        )

    @property
    def timeout(self) -> float | None:
        return self.checkout.statement_timeout

    @property
    def is_batch(self) -> bool:
        return self.checkout.batch_at > self.checkout.sql_ended

    @property
    def has_several_statements(self) -> bool:
        dialect = self.connection.server.grammar.dialect
        code = strip_literals(self.checkout.statement or "", dialect)
        return self.is_batch or ";" in code.rstrip("; \t\r\n")

    def evict_if_running(self, abort_reason: str | None = None) -> bool:
        """Return whether the call is running. If so, no other borrower gets its connection."""
        context = self.entry.context
        with context.lock:
            if not self.is_running:
                return False
            self.connection.abort_reason = self.connection.abort_reason or abort_reason
            context.state_machine.mark_evicted(self.entry, "unclean", monotonic())
        return True

    def abort(self, reason: str) -> None:
        if self.evict_if_running(f"{reason}. Whether it took effect is unknown"):
            self.entry.dialect.abandon(self.connection)
            self.connection.abort_connection()


class CallTracker:
    def __init__(self) -> None:
        self._calls: dict[PoolEntry, Call] = {}
        self._updated_at = math.inf
        self._resumed_at = -math.inf  # the end of the latest pause

    def update_calls(self, entries: list[PoolEntry], now: float) -> list[Call]:
        """Return the calls in progress. Each keeps its `Call` object until it ends."""
        if now - self._updated_at >= _MIN_PAUSE:
            self._resumed_at = now
        self._updated_at = now
        calls = {}
        for entry in entries:
            checkout = entry.checkout
            if (started_at := checkout.sql_since) and not entry.connection.abort_reason:
                call = self._calls.get(entry)
                if call is None or not call.is_running:
                    call = Call(entry, checkout, entry.connection, started_at)
                calls[entry] = call
        self._calls = calls
        return list(calls.values())

    def was_paused_since(self, time: float) -> bool:
        return self._get_resume_time() > time

    def measure_silence(self, call: Call) -> float:
        """Return the seconds for which `call` has certainly had no traffic."""
        if socket := call.connection.socket:
            if socket.has_unread_data():
                return 0.0
            if silence := socket.measure_silence():
                return min(silence)
        return self._measure_unpaused_time(call)

    def measure_run_time(self, call: Call) -> float:
        """Return the seconds for which the server has certainly had `call`'s latest request.

        That is less than the call's age if the client was slow to send it.
        """
        age = monotonic() - call.started_at
        if (socket := call.connection.socket) is None:
            return age
        silence = socket.measure_silence()
        return min(age, silence.since_sent) if silence else self._measure_unpaused_time(call)

    def _measure_unpaused_time(self, call: Call) -> float:
        return max(monotonic() - max(call.started_at, self._get_resume_time()), 0.0)

    def _get_resume_time(self) -> float:
        now = monotonic()  # after a pause, the caller may run before the maintenance loop does
        return now if now - self._updated_at >= _MIN_PAUSE else self._resumed_at
