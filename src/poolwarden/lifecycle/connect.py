"""Opens a connection and sets it up."""

import contextlib
from dataclasses import replace
from time import monotonic

from poolwarden.connections.coroutines import maybe_await
from poolwarden.connections.driver_connection import DriverConnection
from poolwarden.connections.entry import PoolEntry
from poolwarden.core.slots import ConnectFailure
from poolwarden.errors import PoolError, TransactionError
from poolwarden.lifecycle import budget
from poolwarden.lifecycle.catalog import is_scan_due, scan_catalog, scan_if_due
from poolwarden.lifecycle.common import enable_autocommit, restore_commit_mode, set_deadline
from poolwarden.lifecycle.pooler import detect_pooler
from poolwarden.proxies.connection import create_proxy, get_proxy_class, keep_attributes
from poolwarden.sql.effects import ALTERS_SCHEMA, NEEDS_RESET, NOT_REPLAYABLE
from poolwarden.sql.redaction import get_error_code, redact_error, redact_sql


async def open_connection(entry: PoolEntry) -> None:
    context = entry.context
    state_machine = context.state_machine
    try:
        if is_accepted := _accept(entry, await context.factory.connect()):
            await _set_up(entry)
    except BaseException as error:
        failure = _classify_failure(entry, error)
        try:
            if entry.is_open:
                with contextlib.suppress(Exception):
                    await entry.connection.close()
        finally:
            context.apply_transition(state_machine.handle_open_failed, entry, failure)
        if not isinstance(error, Exception):
            raise
        return
    with context.lock:
        if is_accepted := is_accepted and state_machine.accept_connection(entry):
            # With another class every checkout takes the slow path, which calls on_checkout.
            if state_machine.config.on_checkout is None:
                context.proxy_class = entry.proxy_class
            context.apply_transition(_admit, entry)
    if not is_accepted:
        with contextlib.suppress(Exception):
            await entry.connection.close()


def _accept(entry: PoolEntry, connection: DriverConnection) -> bool:
    """Put `connection` in `entry`, and return whether the pool still has room for it."""
    context, config = entry.context, entry.context.state_machine.config
    with context.lock:
        if context.server is None:
            context.dialect = dialect = connection.dialect
            context.server = dialect.create_server_state(config, context.name)
        connection.server = context.server
        entry.connection, entry.is_open = connection, True
        entry.attach(entry.checkout)
        entry.connect_time = monotonic() - entry.scheduled_at
        is_accepted = context.state_machine.accept_connection(entry)
        if is_accepted and entry.deadline <= monotonic():  # a later address of the URL answered
            set_deadline(entry, config.connect_timeout)
        return is_accepted


def _classify_failure(entry: PoolEntry, error: BaseException) -> ConnectFailure:
    context, checkout = entry.context, entry.checkout
    if entry.is_open and entry.connection.abort_reason:
        timeout = context.state_machine.config.connect_timeout
        message = f"connection setup, including on_connect, exceeded connect_timeout={timeout} s"
        return ConnectFailure("unreachable", message, error)
    if isinstance(error, budget.BudgetExhausted):
        return error.failure
    failure = context.factory.classify_connect_error(error)
    is_from_sql = checkout.had_error or (checkout.recording is not None and get_error_code(error))
    if not is_from_sql or isinstance(error, PoolError):
        return failure
    message = f"{redact_error(error)}\nin on_connect"
    if checkout.had_error:
        message += f"'s {redact_sql(checkout.statement or '', entry.server.grammar.dialect)}"
    # A traceback would show the driver's error, with its values. Only a framework must raise it.
    cause = error if context.factory.framework_managed else None
    return replace(failure, message=message, error=cause)


def _admit(entry: PoolEntry, now: float) -> None:
    state_machine = entry.context.state_machine
    state_machine.handle_opened(entry, now)
    if entry.server.wants_primary and not entry.connection.read_only:
        for other in state_machine.slots.copy():
            if other.is_open and other.connection.read_only:
                state_machine.mark_evicted(other, "failover", now)


async def _set_up(entry: PoolEntry) -> None:
    entry.connection.attributes = entry.connection.save_attributes()
    await entry.connection.enable_autocommit()
    await detect_pooler(entry)
    context, connection, server = entry.context, entry.connection, entry.server
    entry.proxy_class = get_proxy_class(connection, context.factory)
    if allocation := context.state_machine.allocation:  # early, so that a refusal is quick
        if server.behind_pooler:  # its locks would pass to other clients' sessions
            raise ValueError(
                "budget cannot work behind a pooler in transaction mode, such as PgBouncer, which "
                "sets the limit itself. Leave budget out, or connect to PostgreSQL directly"
            )
        await budget.admit_connection(entry, allocation)
    # Outside a transaction, each query would wait in a busy pooler's queue again.
    if holds_backend := server.behind_pooler and (server.enforces_timeouts or is_scan_due(context)):
        await connection.run("BEGIN")
    await entry.dialect.set_up(connection)
    if server.advice and context.factory.sized:
        context.warn_once(server.advice)
    await scan_if_due(entry)
    if holds_backend and connection.get_status():
        await connection.run("ROLLBACK")
    await restore_commit_mode(entry)
    connection.first_attributes = connection.attributes = connection.save_attributes()
    await run_on_connect(entry)


async def run_on_connect(entry: PoolEntry) -> None:
    """Call on_connect with a proxy, and record what a reset must do to repeat it."""
    context, connection, checkout = entry.context, entry.connection, entry.checkout
    if (on_connect := context.state_machine.config.on_connect) is None:
        return
    statement, sql_time = checkout.statement, checkout.sql_time
    proxy = create_proxy(checkout, entered=True)
    checkout.clear_state()
    recording = checkout.recording = []
    try:
        await maybe_await(on_connect(proxy))
    finally:
        proxy._pw_checkout = checkout.unwrapped_proxy = None
    checkout.recording = None  # left set by an error, for `_classify_failure`
    keep_attributes(proxy)
    if not context.factory.framework_managed:
        if connection.get_status():
            raise TransactionError("on_connect left a transaction open")
        await connection.enable_autocommit()
    elif connection.get_status():
        await connection.commit()
    # Plain settings are replayed inside the reset's own round trip, unless they took parameters.
    settings = [sql for sql, effects in recording if effects & NEEDS_RESET]
    is_replayable = not checkout.dirty_flags & NOT_REPLAYABLE and not any(
        effects & NOT_REPLAYABLE or "%" in sql
        for sql, effects in recording
        if effects & NEEDS_RESET
    )
    connection.replay = settings if is_replayable else None
    connection.attributes = connection.save_attributes()
    if checkout.dirty_flags & NEEDS_RESET:
        await enable_autocommit(entry)
        await entry.dialect.after_on_connect(connection)
        entry.server.update_implied_effects()
        if checkout.dirty_flags & ALTERS_SCHEMA and entry.dialect.has_catalog:
            await scan_catalog(entry)
        await restore_commit_mode(entry)
    checkout.clear_state()
    checkout.statement, checkout.sql_time = statement, sql_time
