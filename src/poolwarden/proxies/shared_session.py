"""Keeps session state from other clients of a transaction-mode pooler.

Such a pooler gives the server session to another client as soon as a transaction ends. So a change
to the session is either undone inside its own transaction, or refused before it is sent.
"""

import contextlib
import re
from collections.abc import Awaitable, Callable
from typing import Any, Final

from poolwarden.connections.checkout import ENDS_TRANSACTION, Checkout
from poolwarden.connections.dialect import SessionChangeRisk
from poolwarden.connections.driver_connection import Status
from poolwarden.connections.flags import RELIES_ON_SESSION, SHARED_SESSION_CHANGED
from poolwarden.errors import SessionStatementError
from poolwarden.proxies import hook_replay
from poolwarden.sql.effects import (
    BEGINS,
    CALLS_UNKNOWN,
    COMMITS,
    HAS_HOOK_STATE,
    HIDDEN_EFFECT,
    NEEDS_RESET,
    NOT_REPLAYABLE,
    SESSION_SCOPED,
    SETS_LOCAL,
    SHARES_SESSION,
    WRITES,
)
from poolwarden.sql.lexer import strip_literals
from poolwarden.sql.redaction import redact_sql

# PgBouncer tracks these for each client, and sets them on whichever session serves it.
_TRACKED_SETTING: Final = re.compile(
    r"(?i)\s*+SET\s++(?:TIME\s*+ZONE|DateStyle|client_encoding|application_name)\b[^;]*+;?\s*"
)
_PREPARE_TRANSACTION: Final = re.compile(r"(?i)\bprepare\s++transaction\b")
_USE_LOCAL_FORM: Final = (
    "Inside a transaction, use SET LOCAL, pg_advisory_xact_lock or ON COMMIT DROP"
)


async def run_in_shared_session(
    checkout: Checkout,
    effects: int,
    call: Callable[[], Awaitable[Any]],
    *,
    is_lazy: bool,
    can_wait: bool,
) -> Any:
    connection, sql = checkout.connection, checkout.statement or ""
    replay = checkout.hook_replay
    if (replay or checkout.dirty_flags & RELIES_ON_SESSION) and _is_prepare(sql, effects):
        raise _build_refusal(checkout, "would", "A prepared transaction's settings stay in force")
    if replay and (replay.is_recording or hook_replay.is_transaction_control(checkout, effects)):
        replay = None
    may_fire_trigger = effects & HIDDEN_EFFECT and effects & WRITES
    if effects & ENDS_TRANSACTION and not (effects & NEEDS_RESET or may_fire_trigger):
        is_method = not effects & SHARES_SESSION  # which every statement in SQL has
        await end_shared_transaction(checkout, commit=bool(effects & COMMITS), may_commit=is_method)
        return await call()
    if checkout.dirty_flags & (RELIES_ON_SESSION | SHARED_SESSION_CHANGED) == RELIES_ON_SESSION:
        raise SessionStatementError(
            "behind a transaction-mode pooler, the session state that this checkout set was undone "
            f"when its transaction ended, and this statement would run without it. "
            f"{_USE_LOCAL_FORM}"
        )
    if not (replay or effects & (NEEDS_RESET | HIDDEN_EFFECT | WRITES)):
        return await call()
    if checkout.recording is not None and _TRACKED_SETTING.fullmatch(sql):
        return await call()

    if connection.is_pipelining:  # the status is stale, and the statement runs later
        in_transaction, is_lazy = bool(checkout.transaction_depth or checkout.begun), True
    else:
        in_transaction = bool(connection.get_status())
    in_transaction |= not connection.autocommits
    if replay and not hook_replay.is_applied(checkout):
        if not can_wait or (is_lazy and not in_transaction):
            raise hook_replay.build_refusal("Run it inside a transaction() block")
        if in_transaction:
            await replay.apply(checkout)
    risk = await _classify_risk(checkout, effects, can_wait=can_wait)
    if risk == "no" and (in_transaction or not replay):
        # A write may fire a trigger that is newer than the last catalog scan. That is undone too,
        # unless it would need a refusal, or a transaction around DDL or a procedure.
        is_enclosed = in_transaction or effects & BEGINS or not (is_lazy or effects & NEEDS_RESET)
        if not (effects & WRITES and is_enclosed) or effects & ENDS_TRANSACTION:
            return await call()
    if risk == "yes":
        _check_change_is_allowed(checkout, effects, in_transaction=in_transaction)
    if effects & ENDS_TRANSACTION or (not (in_transaction or effects & BEGINS) and is_lazy):
        raise _build_refusal(checkout, "may", "Run it inside a transaction, as a single statement")
    checkout.mark_dirty(SHARED_SESSION_CHANGED | (RELIES_ON_SESSION if risk == "yes" else 0))
    if in_transaction or effects & BEGINS:
        return await call()
    try:
        return await _run_in_own_transaction(checkout, call)
    except BaseException as error:
        # After a cancellation that transaction may be open, and would swallow later writes.
        checkout.aborted |= not isinstance(error, Exception)
        raise


async def end_shared_transaction(
    checkout: Checkout, *, commit: bool, may_commit: bool = False
) -> None:
    """Call before the outermost transaction ends, to undo its changes to the session.

    A cancellation leaves SHARED_SESSION_CHANGED set, so the rollback that follows resets again.
    """
    if not checkout.dirty_flags & SHARED_SESSION_CHANGED:
        return
    checkout.transaction_effects &= ~HAS_HOOK_STATE
    connection = checkout.connection
    try:
        if connection.has_uncommitted_work() or connection.is_pipelining:
            commit = commit and not await connection.is_aborted()
            await checkout.dialect.reset_shared_session(
                connection, commit=commit, may_commit=may_commit
            )
    except Exception:
        if commit and connection.get_status() is not Status.LOST:
            # A deferred constraint failed. End the transaction, as a failed COMMIT would have.
            await end_shared_transaction(checkout, commit=False)
            await connection.run("ROLLBACK")
        else:  # a pooler discards the backend of a client that disconnects in a transaction
            connection.abort_connection()
            checkout.dirty_flags &= ~SHARED_SESSION_CHANGED
        raise
    checkout.dirty_flags &= ~SHARED_SESSION_CHANGED


def flatten_arguments(arguments: tuple[Any, ...]) -> list[Any]:
    """Return a call's arguments, and the parameter values inside them."""
    values = list(arguments)
    for argument in arguments:
        if isinstance(argument, dict | list | tuple):
            values += argument.values() if isinstance(argument, dict) else argument
    return values


def _is_prepare(sql: str, effects: int) -> bool:
    if not effects & SHARES_SESSION or "prepare" not in sql.lower():
        return False
    return bool(_PREPARE_TRANSACTION.search(strip_literals(sql, "postgresql")))


async def _classify_risk(checkout: Checkout, effects: int, *, can_wait: bool) -> SessionChangeRisk:
    connection, dialect, sql = checkout.connection, checkout.dialect, checkout.statement or ""
    risk: SessionChangeRisk = "no"
    if effects & NEEDS_RESET:
        if dialect.outlasts_transaction(sql, effects):
            # set_config() with its is_local argument in a parameter.
            values = flatten_arguments(checkout.session_changes[-1].arguments)
            flags = {value for value in values if isinstance(value, bool)}
            return "maybe" if effects & SETS_LOCAL and flags == {True} else "yes"
        can_query = can_wait and connection.get_status() <= Status.IN_TRANSACTION
        risk = await dialect.may_change_session(connection, sql) if can_query else "maybe"
    # DDL, VACUUM and the like reach no view or trigger, and some cannot run in a transaction.
    is_utility = effects & NEEDS_RESET and not effects & CALLS_UNKNOWN
    return "maybe" if risk == "no" and effects & HIDDEN_EFFECT and not is_utility else risk


def _check_change_is_allowed(checkout: Checkout, effects: int, *, in_transaction: bool) -> None:
    """Allow a function's change, or a framework's setting, for the rest of its transaction."""
    if checkout.recording is not None:
        raise _build_refusal(checkout, "would", "In place of on_connect, use ALTER ROLE ... SET")
    if effects & SETS_LOCAL:  # set_config()
        is_setting = not effects & (SESSION_SCOPED | WRITES)
    else:
        is_setting = (
            not effects & NOT_REPLAYABLE and "listen" not in (checkout.statement or "").lower()
        )
    is_function = effects & CALLS_UNKNOWN and not effects & SESSION_SCOPED
    is_allowed = is_function or (is_setting and checkout.context.factory.framework_managed)
    if not (in_transaction and is_allowed):
        raise _build_refusal(checkout, "would", _USE_LOCAL_FORM)


async def _run_in_own_transaction(checkout: Checkout, call: Callable[[], Awaitable[Any]]) -> Any:
    connection = checkout.connection
    await connection.begin("BEGIN")
    try:
        if checkout.hook_replay:
            await checkout.hook_replay.apply(checkout)
        result = await call()
    except Exception:
        with contextlib.suppress(Exception):  # the statement's own error says more
            await end_shared_transaction(checkout, commit=False)
            await connection.rollback()
        raise
    try:
        await end_shared_transaction(checkout, commit=True, may_commit=True)
    except Exception:
        with contextlib.suppress(Exception):  # the driver may have left autocommit
            await connection.rollback()
        raise
    await connection.commit()
    return result


def _build_refusal(checkout: Checkout, modal: str, remedy: str) -> SessionStatementError:
    return SessionStatementError(
        f"behind a transaction-mode pooler such as PgBouncer this statement {modal} change the "
        f"session of other clients: {redact_sql(checkout.statement or '')}. {remedy}"
    )
