"""The I/O that a pool does for itself: opening, checking, restoring and closing connections."""

from typing import Final

from poolwarden.connections.entry import PoolEntry
from poolwarden.connections.flags import INTERRUPTED
from poolwarden.core.slots import CLOSING, OPENING, RESETTING, VALIDATING, ConnectFailure, SlotState
from poolwarden.lifecycle.close import abort_task, close_connection
from poolwarden.lifecycle.connect import open_connection
from poolwarden.lifecycle.reset import reset_and_release, reset_in_background
from poolwarden.lifecycle.validate import apply_statement_timeout, validate_connection

__all__ = [
    "abort_task",
    "apply_statement_timeout",
    "close_orphaned_entry",
    "reset_and_release",
    "start_task",
]

_TASKS: Final = {
    OPENING: open_connection,
    VALIDATING: validate_connection,
    RESETTING: reset_in_background,
    CLOSING: close_connection,
}


def start_task(entry: PoolEntry, state: SlotState) -> None:
    try:
        entry.task_procedure = procedure = _TASKS[state](entry)
        entry.context.spawn(procedure)
    except RuntimeError as error:  # the process is out of threads, or is exiting
        _fail_task(entry, str(error))


def close_orphaned_entry(entry: PoolEntry) -> None:
    """Close an entry whose maintenance task will never complete."""
    context = entry.context
    if not entry.is_open or entry.was_orphaned:  # a close that keeps failing must not loop
        _fail_task(entry, "the connection attempt was interrupted")
        return
    entry.checkout.mark_dirty(INTERRUPTED)  # so that the close cancels a running statement
    entry.in_maintenance = False
    context.apply_transition(context.state_machine.discard, entry, "unclean")
    entry.was_orphaned, entry.started = True, False
    context.recover()  # which schedules the close again, if that was the lost task


def _fail_task(entry: PoolEntry, message: str) -> None:
    """Free the slot of an entry without a task."""
    context, state_machine = entry.context, entry.context.state_machine
    if entry.is_open and not entry.is_relinquished:
        entry.connection.abort_connection()
    if entry.state is OPENING:
        failure = ConnectFailure("unreachable", message)
        context.apply_transition(state_machine.handle_open_failed, entry, failure)
    else:
        context.apply_transition(state_machine.discard, entry, "unclean")
        context.apply_transition(state_machine.handle_closed, entry)
