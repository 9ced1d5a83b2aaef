"""Undoes what a holder did to its connection."""

import math
from typing import Final

from poolwarden.config import UNSET
from poolwarden.connections.checkout import Checkout
from poolwarden.connections.coroutines import maybe_await
from poolwarden.connections.driver_connection import Status
from poolwarden.connections.entry import PoolEntry
from poolwarden.connections.flags import (
    ATTRIBUTES_CHANGED,
    INTERRUPTED,
    NEEDS_CLEANUP,
    OPENED_BLOCK,
    WRITE_REFUSED,
)
from poolwarden.core.slots import IN_USE, CloseReason
from poolwarden.errors import TransactionError
from poolwarden.lifecycle.catalog import count_deferred_reset, scan_catalog
from poolwarden.lifecycle.close import close_after_release
from poolwarden.lifecycle.common import (
    can_reset_session,
    complete_task,
    enable_autocommit,
    restore_commit_mode,
    set_deadline,
)
from poolwarden.lifecycle.connect import run_on_connect
from poolwarden.proxies.shared_session import end_shared_transaction
from poolwarden.sql.effects import (
    ALTERS_SCHEMA,
    CHANGES_NAMES,
    HIDDEN_EFFECT,
    NEEDS_RECONNECT,
    NEEDS_RESET,
)

LEFT_OPEN: Final = (
    "the connection was returned with a transaction still open, so that was rolled back. "
    "Commit first, or use pool.transaction()"
)


async def reset_and_release(entry: PoolEntry, *, quietly: bool) -> None:
    """Reset the connection in its holder's own call, so that its locks are free on return.

    Unless `quietly`, raises if that rolled back a transaction of a native pool's holder.
    """
    context, checkout, connection = entry.context, entry.checkout, entry.connection
    proxy_ref = checkout.proxy_ref
    if entry.state is not IN_USE:
        await close_after_release(entry)
        return
    try:
        was_left_open = (
            checkout.transaction_depth
            or (checkout.begun and connection.get_status())
            or checkout.aborted
            or (not checkout.active_call_count and connection.has_uncommitted_work())
        )
        set_deadline(entry, context.state_machine.config.validation_timeout)
        complete_task(entry, await _reset_entry(entry))
    except BaseException:
        context.recover()
        if checkout.proxy_ref is proxy_ref:
            checkout.mark_dirty(INTERRUPTED)
            context.apply_transition(context.state_machine.discard, entry, "unclean")
        raise
    if was_left_open and not quietly and not context.factory.framework_managed:
        raise TransactionError(LEFT_OPEN)


async def reset_in_background(entry: PoolEntry) -> None:
    checkout, connection = entry.checkout, entry.connection
    reason: CloseReason | None = "unclean"
    # `Pool.close` reclaims a connection whose holder's thread may be inside the driver.
    may_be_in_use = checkout.unwrapped_proxy is not None or checkout.section_count
    try:
        if connection.is_async or not (connection.abort_reason and may_be_in_use):
            reason = await _reset_entry(entry)
    finally:
        complete_task(entry, reason)


async def _reset_entry(entry: PoolEntry) -> CloseReason | None:
    """Make the connection clean, or return the reason to close it."""
    checkout, connection = entry.checkout, entry.connection
    dirty_flags, checkout.unwrapped_proxy, checkout.hook_replay = checkout.dirty_flags, None, None
    if checkout.active_call_count or entry.in_maintenance:
        return "unclean"
    try:
        entry.in_maintenance = True
        needs_cleanup = dirty_flags & (NEEDS_CLEANUP | OPENED_BLOCK)
        status = connection.close_pending_operations() if needs_cleanup else connection.get_status()
        if status is Status.LOST:
            return "unclean" if dirty_flags & INTERRUPTED else "lost"
        if status is Status.BUSY:
            return "unclean"
        if status or dirty_flags & INTERRUPTED:
            await end_shared_transaction(checkout, commit=False)
            await connection.rollback()
        if dirty_flags & ATTRIBUTES_CHANGED:
            await maybe_await(connection.restore_attributes(connection.attributes))
        if dirty_flags & CHANGES_NAMES:
            connection.forget_prepared_statements()
        connection.has_last_id |= checkout.has_written
        is_reusable = not dirty_flags & NEEDS_RECONNECT and await _reset_session(entry)
        needs_scan = bool(dirty_flags & ALTERS_SCHEMA)
        if checkout.server.resets_before_scan:
            needs_scan |= count_deferred_reset(checkout.server)
        if needs_scan or dirty_flags & WRITE_REFUSED:
            await _inspect_server(entry, dirty_flags, needs_scan=needs_scan)
        if not is_reusable:
            return "unclean"
        await _run_after_reset(entry)
    except Exception:
        return "lost" if connection.get_status() is Status.LOST else "unclean"
    finally:
        entry.in_maintenance = False
    checkout.clear_state()
    return None


async def _reset_session(entry: PoolEntry) -> bool:
    """Reset the server session if it may have changed. Return False if that is impossible."""
    context, checkout, connection = entry.context, entry.checkout, entry.connection
    if entry.server.behind_pooler:  # it was reset before its transaction ended
        return True
    can_reset = can_reset_session(entry)
    is_dirty = bool(checkout.dirty_flags & (NEEDS_RESET | HIDDEN_EFFECT))
    if not is_dirty and not (checkout.has_written and entry.dialect.has_catalog):
        return True
    if not is_dirty and _send_reset(checkout):
        return True
    await enable_autocommit(entry)
    # A write may have fired a trigger that is newer than the last catalog scan. Where a reset would
    # cost a new connection or a call of on_connect, ask the server first whether there is one.
    if not is_dirty and not (can_reset and connection.replay is not None):
        if await entry.dialect.read_trigger_version(connection) != entry.server.trigger_version:
            await scan_catalog(entry)
            is_dirty = entry.server.hidden_function is not None
        if not is_dirty:
            await restore_commit_mode(entry)
            return True
    if not can_reset:
        return False
    if connection.replay is None:
        connection.timeout_override = UNSET  # on_connect may set a timeout of its own
    await entry.dialect.reset(connection, precautionary=not is_dirty)
    context.resets += 1
    connection.has_been_reset |= not is_dirty
    if connection.replay is None:
        set_deadline(entry, context.state_machine.config.connect_timeout)
        await maybe_await(connection.restore_attributes(connection.first_attributes))
        await run_on_connect(entry)
    elif is_dirty:
        await maybe_await(connection.restore_attributes(connection.attributes))
    else:
        await restore_commit_mode(entry)
    return True


def _send_reset(checkout: Checkout) -> bool:
    """Send a precautionary reset without waiting for its reply. Return whether it was sent."""
    context, connection = checkout.context, checkout.connection
    is_sent = (
        connection.has_been_reset
        and connection.replay is not None
        and not checkout.server.behind_pooler
        and can_reset_session(checkout.entry)
        and context.state_machine.config.pipeline
        and checkout.dialect.send_reset(connection)
    )
    context.resets += is_sent
    return is_sent


def try_reset_without_waiting(checkout: Checkout) -> bool:
    """Clean up after a checkout that has written, with no dirty flag and no open transaction.

    Returns False if `reset_and_release` is needed. That would do no more than this in the usual
    case, at the cost of five coroutines (benchmark: write transaction).
    """
    entry, connection = checkout.entry, checkout.connection
    if entry.in_maintenance or entry.state is not IN_USE or checkout.server.resets_before_scan:
        return False
    try:
        entry.in_maintenance = True
        checkout.dirty_flags = NEEDS_RECONNECT  # if the send raises, the protocol state is unknown
        if connection.abort_reason or not _send_reset(checkout):
            checkout.dirty_flags = 0
            return False
    except Exception:
        return False
    finally:
        entry.in_maintenance = False
    connection.has_last_id = True
    checkout.clear_state()
    return True


async def _inspect_server(entry: PoolEntry, dirty_flags: int, *, needs_scan: bool) -> None:
    await enable_autocommit(entry)
    if needs_scan and entry.dialect.has_catalog:
        await scan_catalog(entry)
    if dirty_flags & WRITE_REFUSED and await entry.dialect.is_read_only(entry.connection):
        await _follow_failover(entry)
    await restore_commit_mode(entry)


async def _run_after_reset(entry: PoolEntry) -> None:
    if (after_reset := entry.context.factory.after_reset) is None:
        return
    set_deadline(entry, entry.context.state_machine.config.connect_timeout)
    await after_reset(entry.checkout)
    # The callback may have released the budget's token, as DISCARD ALL does.
    if (budget_locks := entry.server.budget_locks) and entry.checkout.dirty_flags & NEEDS_RESET:
        await enable_autocommit(entry)
        await budget_locks.restore_token(entry.connection)
        await restore_commit_mode(entry)


async def _follow_failover(entry: PoolEntry) -> None:
    """After a write met a read-only server, replace the connections if new ones can write."""
    context = entry.context
    was_writable = not entry.connection.read_only
    entry.deadline, entry.server.wants_primary = math.inf, True
    if was_writable or await context.find_writable_server():
        context.apply_transition(context.state_machine.evict_all, "failover")
