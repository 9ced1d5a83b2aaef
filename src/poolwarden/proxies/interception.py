"""The slow path of a guard: calls that need a check or a round trip before they run."""

from collections.abc import Awaitable, Callable
from typing import Any, Final

from poolwarden.connections.checkout import MAY_GENERATE_ID, Checkout, SessionChange
from poolwarden.connections.driver_connection import Status
from poolwarden.errors import SessionStatementError
from poolwarden.proxies.shared_session import (
    end_shared_transaction,
    flatten_arguments,
    run_in_shared_session,
)
from poolwarden.sql.effects import (
    CHANGES_NAMES,
    COMMITS,
    NEEDS_RESET,
    READS_LAST_ID,
    SETS_LOCAL,
    UNKNOWN_EFFECT,
)

_MAX_SESSION_CHANGES: Final = 100
_OVERFLOW: Final = SessionChange("", UNKNOWN_EFFECT, ())


async def run_intercepted(
    checkout: Checkout,
    effects: int,
    call: Callable[[], Awaitable[Any]],
    arguments: tuple[Any, ...],
    *,
    is_lazy: bool = False,
    can_wait: bool = True,
) -> Any:
    """Run `call` with what its `effects` require.

    `is_lazy`: the statement runs only after `call` returns. `can_wait`: False for a plain method
    of an asynchronous connection, which cannot perform I/O.
    """
    if effects & (NEEDS_RESET | SETS_LOCAL | CHANGES_NAMES):
        _record_session_change(checkout, effects, arguments)
    if effects & READS_LAST_ID:
        checkout.server.reads_last_id = True
        if checkout.lost_last_id:
            raise SessionStatementError(
                "this statement reads a value that an earlier one left in the session, but the "
                "checkout has changed connections since. From now on the pool keeps such "
                "checkouts on one connection; use RETURNING to need no session"
            )
    if effects & COMMITS and can_wait:
        await check_commit(checkout)
    if effects & (MAY_GENERATE_ID | READS_LAST_ID) and can_wait:
        await _hide_inherited_id(checkout, effects)
    checkout.has_written |= bool(effects & MAY_GENERATE_ID)
    if checkout.server.behind_pooler:
        return await run_in_shared_session(
            checkout, effects, call, is_lazy=is_lazy, can_wait=can_wait
        )
    return await call()


async def check_commit(checkout: Checkout) -> None:
    """Roll back and raise if COMMIT would roll back in silence."""
    if not await checkout.would_lose_work():
        return
    error = checkout.build_abort_error()
    if not checkout.transaction_depth:
        checkout.aborted = checkout.lost_write = False
        if checkout.connection.has_uncommitted_work():
            await end_shared_transaction(checkout, commit=False)
            await checkout.connection.rollback()
    raise error


def _record_session_change(checkout: Checkout, effects: int, arguments: tuple[Any, ...]) -> None:
    sql = checkout.statement or ""
    words = sql.lower()
    if "set_config" in words:  # the setting's name may be a parameter
        values = flatten_arguments(arguments)
        words += " ".join(v for v in values if isinstance(v, str) and len(v) < 64).lower()
        effects |= CHANGES_NAMES if "search_path" in words else 0
    checkout.timeout_changed |= "statement_timeout" in words
    if effects & CHANGES_NAMES:
        # A prepared statement keeps the parameter types of the tables that it first referred to.
        checkout.mark_dirty(CHANGES_NAMES)
        checkout.connection.forget_prepared_statements()
    if effects & NEEDS_RESET:
        change, changes = SessionChange(sql, effects, arguments), checkout.session_changes
        if len(changes) < _MAX_SESSION_CHANGES:
            checkout.session_changes = (*changes, change)
        elif changes[-1] is not _OVERFLOW:
            checkout.session_changes = (*changes, _OVERFLOW)


async def _hide_inherited_id(checkout: Checkout, effects: int) -> None:
    """Clear an earlier borrower's generated id before this one can read it.

    On PostgreSQL that also discards cached sequence values, so it is done only when needed: before
    a read that follows no write, and before the first write of a call site that is known to read.
    """
    connection, call_sites = checkout.connection, checkout.server.last_id_call_sites
    origin = checkout.site and checkout.site.origin
    if effects & READS_LAST_ID and (checkout.has_written or effects & MAY_GENERATE_ID):
        call_sites.add(origin)
    is_inherited = connection.has_last_id or checkout.server.behind_pooler
    will_read = effects & READS_LAST_ID or origin in call_sites
    can_run = connection.get_status() <= Status.IN_TRANSACTION
    if is_inherited and will_read and can_run and not checkout.has_written:
        await checkout.dialect.clear_last_id(connection)
        connection.has_last_id = False
