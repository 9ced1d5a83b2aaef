"""Runs `on_checkout`.

The hook's statements pass the same guards as the borrower's. So its session state pins the checkout
against multiplexing, and the release resets it. This module makes sure that the state either lasts
for as long as the borrower relies on it, or that the borrower gets an error.
"""

import copy
import functools
import re
import weakref
from collections.abc import Callable
from typing import Any, Final

from poolwarden.connections.checkout import Checkout
from poolwarden.connections.coroutines import maybe_await
from poolwarden.connections.flags import NEEDS_CLEANUP, RELIES_ON_SESSION, SHARED_SESSION_CHANGED
from poolwarden.errors import SessionStatementError, TransactionError
from poolwarden.proxies import transactions
from poolwarden.proxies.base import ConnectionProxy
from poolwarden.proxies.hook_replay import HookReplay
from poolwarden.proxies.rerouting import run_in_section
from poolwarden.proxies.shared_session import flatten_arguments
from poolwarden.sql.effects import NEEDS_RESET, PLAIN, SETS_LOCAL

type Hook = Callable[[Any], object]

_LOCAL_SETTING: Final = re.compile(r"(?i)\bset\s++local\b|,\s*+true\s*+\)")
# Methods of psycopg2 that end the transaction without passing the guard of rollback().
_IMPLICIT_ROLLBACKS: Final = ("set_isolation_level", "reset")


async def run_on_checkout(hook: Hook, proxy: ConnectionProxy) -> None:
    """Call `hook` with `proxy`. If it fails, end the checkout and raise."""
    checkout, was_entered = proxy._pw_require_checkout(), proxy._pw_entered
    run = _run_behind_pooler if checkout.server.behind_pooler else _run_direct
    proxy._pw_entered = True  # so that `with conn:` in the hook does not release it
    try:
        await run_in_section(checkout, lambda: run(hook, proxy, checkout), attach=True)
    except BaseException as error:
        if procedure := proxy._pw_release(error):
            await procedure
        raise
    proxy._pw_entered = was_entered
    checkout.session_changes = ()  # an ORM session must not carry these to its next checkout


async def _run_direct(hook: Hook, proxy: ConnectionProxy, checkout: Checkout) -> None:
    connection = checkout.connection
    recording = checkout.recording = []
    try:
        await maybe_await(hook(proxy))
    finally:
        checkout.recording = None
    proxy._pw_require_checkout()
    if _has_local_setting(checkout, recording):
        raise SessionStatementError(
            "on_checkout made a transaction-local setting, which would end before the borrower's "
            "statements. Use SET, or set_config(..., false): the pool undoes it on release"
        )
    if not connection.get_status() and not checkout.aborted:
        return
    if not checkout.context.factory.framework_managed:
        raise TransactionError("on_checkout left a transaction open")
    await _raise_if_aborted(checkout)
    # Otherwise the borrower's first rollback would undo the hook's settings.
    await transactions.run_timed(checkout, connection.commit())
    checkout.transaction_effects = PLAIN


def _has_local_setting(checkout: Checkout, recording: list[tuple[str, int]]) -> bool:
    return any(
        effects & SETS_LOCAL and (not effects & NEEDS_RESET or _LOCAL_SETTING.search(sql))
        for sql, effects in recording
    ) or any(
        value is True  # the `is_local` argument of set_config(), as a parameter
        for change in checkout.session_changes
        if change.effects & SETS_LOCAL
        for value in flatten_arguments(change.arguments)
    )


async def _run_behind_pooler(hook: Hook, proxy: ConnectionProxy, checkout: Checkout) -> None:
    """A session lasts for one transaction here, so the hook's calls are repeated in each.

    If that would not be exact, the hook's transaction stays open as the borrower's only one.
    """
    connection, server = checkout.connection, checkout.server
    is_autocommit = not checkout.transaction_depth and connection.autocommits
    replay = checkout.hook_replay = None if checkout.transaction_depth else HookReplay()
    if is_autocommit:  # so that no other client sees what it sets
        await transactions.begin("BEGIN", checkout)
    if not checkout.context.factory.framework_managed:
        # The guards refuse a native borrower's SET. The hook's is safe: it cannot end the block,
        # and this flag resets the session before the block ends.
        checkout.mark_dirty(SHARED_SESSION_CHANGED)
        checkout.server = copy.copy(server)
        checkout.server.behind_pooler = False
    try:
        await maybe_await(hook(proxy))
    finally:
        checkout.server, checkout.hook_replay = server, None
    proxy._pw_require_checkout()
    await _raise_if_aborted(checkout)
    if not (checkout.dirty_flags & NEEDS_RESET or checkout.transaction_effects & SETS_LOCAL):
        if is_autocommit or (not checkout.transaction_depth and connection.get_status()):
            await transactions.commit(checkout)
        return
    if replay is not None and connection.get_status() and await replay.is_exact(checkout):
        await transactions.commit(checkout)
        replay.is_recording, checkout.hook_replay = False, replay
        checkout.dirty_flags = checkout.dirty_flags & ~RELIES_ON_SESSION | NEEDS_CLEANUP
        return
    if is_autocommit or not connection.get_status():
        raise SessionStatementError(
            "behind a transaction-mode pooler, a checkout in autocommit needs the statements of "
            "on_checkout to be repeated in each transaction, and these cannot be. Let the hook "
            "only make settings, with execute(), and not end its transaction"
        )
    # With these, a statement after the end of this transaction raises.
    checkout.mark_dirty(SHARED_SESSION_CHANGED | RELIES_ON_SESSION | NEEDS_CLEANUP)
    if not checkout.transaction_depth and hasattr(type(proxy), "transaction"):
        _refuse_outermost_block(proxy, checkout)
    for name in _IMPLICIT_ROLLBACKS:
        if hasattr(proxy.__class__, name):
            vars(proxy)[name] = functools.partial(_refuse_implicit_rollback, name)


def _refuse_implicit_rollback(name: str, *args: Any, **kwargs: Any) -> None:
    raise SessionStatementError(
        f"behind a transaction-mode pooler, {name}() would roll back what on_checkout set, and "
        "later statements would run without it"
    )


def _refuse_outermost_block(proxy: Any, checkout: Checkout) -> None:
    """psycopg would make the block a savepoint in the hook's transaction, and not commit it."""
    hook_ended_at, proxy_ref = checkout.sql_ended, weakref.ref(proxy)
    create_block = type(proxy).transaction

    def transaction(*args: Any, **kwargs: Any) -> Any:
        if checkout.sql_ended == hook_ended_at:
            raise TransactionError(
                "behind a transaction-mode pooler on_checkout has begun this checkout's "
                "transaction, so transaction() would not commit. Run the statements without it, "
                "and then commit"
            )
        return create_block(proxy_ref(), *args, **kwargs)

    vars(proxy)["transaction"] = transaction


async def _raise_if_aborted(checkout: Checkout) -> None:
    """The hook caught an error that undoes its earlier statements."""
    if await checkout.cannot_commit():
        raise checkout.build_abort_error()
