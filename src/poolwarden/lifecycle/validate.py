"""Prepares an open connection for a checkout."""

import math

from poolwarden.config import UNSET, Unset
from poolwarden.connections.entry import PoolEntry
from poolwarden.connections.flags import INTERRUPTED
from poolwarden.lifecycle import budget
from poolwarden.lifecycle.catalog import is_scan_due, scan_catalog
from poolwarden.lifecycle.common import (
    complete_task,
    enable_autocommit,
    restore_commit_mode,
    set_deadline,
)
from poolwarden.lifecycle.pooler import verify_session_mode
from poolwarden.sql.effects import NEEDS_RESET


async def validate_connection(entry: PoolEntry) -> None:
    context = entry.context
    try:
        entry.in_maintenance = True
        await enable_autocommit(entry)
        if entry.server.behind_pooler:  # the ping may have to queue there
            set_deadline(entry, context.state_machine.config.connect_timeout)
        await entry.dialect.ping(entry.connection)
        await verify_session_mode(entry)
        if allocation := context.state_machine.allocation:
            await budget.sync_budget(entry, allocation)
        if is_scan_due(entry.context):
            await scan_catalog(entry)
        await restore_commit_mode(entry)
    except BaseException as error:
        entry.in_maintenance = False
        context.apply_transition(context.state_machine.discard, entry, "lost")
        if not isinstance(error, Exception):
            raise
    else:
        entry.in_maintenance = False
        complete_task(entry, None)


async def apply_statement_timeout(entry: PoolEntry, requested: float | Unset | None) -> bool:
    """Give the session the timeout that its borrower asked for. False if it proved dead."""
    context, connection = entry.context, entry.connection
    timeout = connection.statement_timeout if requested is UNSET else requested
    if timeout != connection.timeout:
        set_deadline(entry, context.state_machine.config.validation_timeout)
        entry.checkout.mark_dirty(INTERRUPTED | NEEDS_RESET)  # until the outcome is known
        try:
            can_pipeline = context.state_machine.config.pipeline
            if not (can_pipeline and entry.dialect.send_timeout(connection, timeout)):
                await enable_autocommit(entry)
                await entry.dialect.set_timeout(connection, timeout)
                await restore_commit_mode(entry)
        except Exception:
            context.apply_transition(context.state_machine.discard, entry, "lost")
            return False
        entry.deadline, entry.checkout.dirty_flags = math.inf, 0
    connection.timeout_override = requested
    if not entry.server.enforces_timeouts:
        context.wake_maintenance(None)
    return True
