"""Steps that several maintenance tasks share."""

import math
from time import monotonic

from poolwarden.config import convert_none_to_inf
from poolwarden.connections.coroutines import maybe_await
from poolwarden.connections.entry import PoolEntry
from poolwarden.core.slots import IN_USE, CloseReason


def set_deadline(entry: PoolEntry, seconds: float | None) -> None:
    """Bound the I/O that follows. The maintenance loop aborts it at the deadline."""
    entry.deadline = monotonic() + convert_none_to_inf(seconds)
    if entry.deadline < entry.context.state_machine.tick_at:
        entry.context.wake_maintenance(None)


def can_reset_session(entry: PoolEntry) -> bool:
    """Return whether a reset can restore the session to its state after setup."""
    has_custom_setup = entry.context.factory.has_custom_setup
    return entry.server.can_reset and (not has_custom_setup or entry.connection.is_setup_replayable)


async def enable_autocommit(entry: PoolEntry) -> None:
    """The pool's own statements need autocommit, which a framework's connections may lack."""
    if entry.context.factory.framework_managed:
        await entry.connection.enable_autocommit()


async def restore_commit_mode(entry: PoolEntry) -> None:
    if entry.context.factory.framework_managed:
        await maybe_await(entry.connection.restore_attributes(entry.connection.attributes))


def complete_task(entry: PoolEntry, reason: CloseReason | None) -> None:
    context = entry.context
    state_machine = context.state_machine
    if reason is None and entry.connection.abort_reason:
        reason = "pool_closed" if state_machine.is_closed else "lost"
    if reason is not None:
        context.apply_transition(state_machine.discard, entry, reason)
    else:
        entry.deadline = math.inf
        if entry.state is not IN_USE:
            transition = state_machine.handle_ready
        elif entry.connection.has_pending_replies:
            transition = state_machine.release_pipelined_slot
        else:
            transition = state_machine.release_slot
        context.apply_transition(transition, entry)
