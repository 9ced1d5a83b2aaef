"""Ending a connection, whatever it is doing."""

import contextlib
from time import monotonic
from typing import Final

from poolwarden.connections.checkout import DETACHING
from poolwarden.connections.driver_connection import Status
from poolwarden.connections.entry import PoolEntry
from poolwarden.connections.flags import INTERRUPTED
from poolwarden.core.slots import CLOSED

_CALL_END_TIMEOUT: Final = 2.0  # seconds for an aborted call to return


def abort_task(entry: PoolEntry) -> None:
    """Make the I/O of an overdue maintenance task fail."""
    if entry.is_open and not entry.connection.abort_reason:
        entry.connection.abort_reason = (
            "cut the connection off, because the server did not answer in time"
        )
        entry.dialect.abandon(entry.connection)
        entry.connection.abort_connection()


async def close_connection(entry: PoolEntry) -> None:
    context, connection = entry.context, entry.connection
    # With `abort_reason`, the holder may still have the connection. The pool cannot see its calls
    # on an unwrapped one, so that is aborted now and closed by `close_after_release`.
    if connection.is_async or not connection.abort_reason:
        entry.checkout.unwrapped_proxy = None
    is_unwrapped = entry.checkout.unwrapped_proxy is not None
    try:
        if entry.is_relinquished:
            return
        if (
            is_unwrapped
            or entry.is_occupied
            or entry.checkout.dirty_flags & INTERRUPTED
            or connection.get_status() is Status.BUSY
        ):
            # Closing the socket would leave the statement running, with its locks.
            entry.dialect.abandon(connection)
            with contextlib.suppress(Exception):
                await connection.cancel()
        if is_unwrapped or entry.is_occupied:
            connection.abort_connection()
        while not is_unwrapped and not await _close_if_unused(entry):
            if monotonic() >= entry.scheduled_at + _CALL_END_TIMEOUT:
                connection.abort_connection()
                break
            await context.sleep(0.005)
    finally:
        context.apply_transition(context.state_machine.handle_closed, entry)
    if is_unwrapped:  # the holder may have released it meanwhile
        await _close_if_unused(entry)


async def close_after_release(entry: PoolEntry) -> None:
    """Close a connection that `close_connection` had to leave open, as its holder was using it."""
    entry.checkout.unwrapped_proxy = None
    if entry.state is CLOSED and not entry.is_relinquished:
        await _close_if_unused(entry)


async def _close_if_unused(entry: PoolEntry) -> bool:
    """Close the driver's connection, unless it is in use. Return whether it was closed.

    A driver may crash the process if another thread calls it during its close. So a holder that is
    about to begin a call is excluded by the protocol in `runtime.multiplexer`.
    """
    checkout, connection = entry.checkout, entry.connection
    with entry.context.lock:
        binding = checkout.binding
        if not connection.is_async:
            checkout.binding = DETACHING
        # With no call between this check and the assignment, no other thread runs between them.
        if (
            entry.in_maintenance
            or checkout.active_call_count
            or checkout.unwrapped_proxy is not None
            or (checkout.section_count and not connection.is_async)
        ):
            checkout.binding = binding
            return False
        entry.in_maintenance = True  # excludes a reset by the holder, and a second close
    try:
        with contextlib.suppress(Exception):
            await connection.close()
    finally:
        checkout.binding = binding
    return True
