"""Enforces statement and idle-in-transaction timeouts where the server does not."""

import contextlib
import math
from time import monotonic
from typing import Final

from poolwarden.connections.checkout import DETACHING
from poolwarden.connections.context import PoolContext
from poolwarden.connections.entry import PoolEntry
from poolwarden.connections.flags import NEEDS_CLEANUP
from poolwarden.core.slots import IN_USE
from poolwarden.core.state_machine import BUSY_TICK
from poolwarden.detectors.calls import Call, CallTracker

_CANCEL_TIMEOUT: Final = 1.25  # seconds for a cancel request to take effect behind a pooler


class TimeoutEnforcer:
    def __init__(self, context: PoolContext[PoolEntry], tracker: CallTracker) -> None:
        self._context = context
        self._tracker = tracker

    def run_checks(self, entries: list[PoolEntry], calls: list[Call], now: float) -> float:
        """Return the time of the next check."""
        server = self._context.server
        if server is None or server.enforces_timeouts:
            return math.inf
        for call in calls:
            if self._is_overdue(call, now):
                self._stop_call(call, now)
        idle_timeout = server.idle_limit or math.inf
        for entry in entries:
            if _is_idle(entry, now - idle_timeout):
                self._end_idle_transaction(entry, now - idle_timeout)
        timeouts = [self._context.state_machine.config.statement_timeout, idle_timeout]
        timeouts += [entry.checkout.statement_timeout for entry in entries]
        return now + max(min(filter(None, timeouts)) / 4, BUSY_TICK)

    def _is_overdue(self, call: Call, now: float) -> bool:
        timeout, socket = call.timeout or math.inf, call.connection.socket
        if now - call.started_at < timeout or call.is_batch:
            return False
        if socket and socket.has_unread_data():  # the client is slow, not the server
            return False
        return self._tracker.measure_run_time(call) >= timeout

    def _stop_call(self, call: Call, now: float) -> None:
        server = call.connection.server
        if server.grammar.dialect == "sqlite":
            # The interrupt does no I/O and takes effect before it returns. Under the lock it
            # cannot reach the next borrower, so the connection is kept.
            with self._context.lock:
                if call.is_running:
                    call.connection.abort_connection()
        elif (
            server.behind_pooler
            and now - call.first_cancel_at > _CANCEL_TIMEOUT
            and self._tracker.measure_silence(call) > _CANCEL_TIMEOUT
            and not self._tracker.was_paused_since(now - _CANCEL_TIMEOUT)
        ):
            call.abort(
                "aborted the call, which outlasted statement_timeout and could not be cancelled: "
                "it may have been waiting inside the pooler"
            )
        elif not call.is_cancelling:
            # Repeated at each check: a pooler ignores it while the statement is in its queue.
            self._context.spawn(_cancel_call(call))

    def _end_idle_transaction(self, entry: PoolEntry, cutoff: float) -> None:
        with self._context.lock:
            if not (_is_idle(entry, cutoff) and entry.connection.peek_in_transaction(entry)):
                return
            # A call that began now could run after the rollback, in autocommit. The protocol in
            # `runtime.multiplexer` makes the holder wait until it can see `aborted`.
            checkout = entry.checkout
            binding, checkout.binding = checkout.binding, DETACHING
            is_idle = _is_idle(entry, cutoff)
            checkout.aborted |= is_idle  # the holder's further statements are refused
            checkout.binding = binding
            if not is_idle:
                return
            checkout.mark_dirty(NEEDS_CLEANUP)
            entry.connection.abort_reason = (
                "ended the transaction after idle_in_transaction_timeout"
            )
        entry.connection.end_transaction()


def _is_idle(entry: PoolEntry, cutoff: float) -> bool:
    """Return whether `entry`'s holder has made no call since `cutoff`."""
    checkout = entry.checkout
    return (
        entry.state is IN_USE
        and not (checkout.active_call_count or entry.connection.abort_reason)
        and max(checkout.acquired_at, checkout.sql_ended) <= cutoff
    )


async def _cancel_call(call: Call) -> None:
    try:
        call.is_cancelling = True  # not set before `spawn`, which may fail to start a thread
        # The request may reach the server after the call ends, so the connection is not reused.
        if call.evict_if_running():
            call.first_cancel_at = min(call.first_cancel_at, monotonic())
            with contextlib.suppress(Exception):
                await call.connection.cancel()
    finally:
        call.is_cancelling = False
