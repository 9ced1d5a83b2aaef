"""Repeats the statements of `on_checkout` in each transaction, behind a transaction-mode pooler.

The hook's calls are recorded with their arguments, so a later change of a context variable has no
effect, as on a direct connection. `shared_session` undoes them before each transaction ends.
"""

from collections.abc import Mapping
from typing import Any, Final, NamedTuple

from poolwarden.connections.checkout import ENDS_TRANSACTION, Checkout
from poolwarden.connections.coroutines import maybe_await
from poolwarden.connections.driver_connection import strip_wrappers
from poolwarden.connections.flags import INTERCEPTED, RELIES_ON_SESSION, SHARED_SESSION_CHANGED
from poolwarden.errors import SessionStatementError
from poolwarden.sql.effects import (
    BEGINS,
    CALLS_UNKNOWN,
    HAS_HOOK_STATE,
    NEEDS_RESET,
    PINS_TRANSACTION,
    SETS_LOCAL,
    SHARES_SESSION,
    WRITES,
)
from poolwarden.sql.lexer import strip_literals

_REPEATABLE_METHODS: Final = ("execute", "execute_async", "fetch", "fetchrow", "fetchval")
_REPEATABLE_VERBS: Final = ("set", "reset", "select")
_RESULT_OPTIONS: Final = ("column", "record_class")  # of asyncpg's fetch methods
# After these methods of a connection, the driver may end a transaction without passing a guard.
_REFUSED_METHODS: Final = ("__enter__", "__aenter__", "tpc_begin", "unwrap")
_SIDE_EFFECTS_SQL: Final = """
SELECT 1 WHERE pg_catalog.txid_current_if_assigned() IS NOT NULL OR EXISTS (
    SELECT FROM pg_catalog.pg_locks
    WHERE locktype = 'advisory' AND pid = pg_catalog.pg_backend_pid()
)
"""


class _Call(NamedTuple):
    cursor_class: Any  # None for a method of the connection
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


class HookReplay:
    """The calls by which one checkout's hook changed the session."""

    def __init__(self) -> None:
        self.is_recording = True
        self._calls: list[_Call] = []
        self._is_repeatable = True
        self._may_have_side_effects = False

    def record_call(
        self, checkout: Checkout, effects: int, name: str, target: Any, args: Any, kwargs: Any
    ) -> None:
        """Record that the hook calls the method `name` of the driver's object `target`."""
        if effects & SHARES_SESSION and not effects & (NEEDS_RESET | SETS_LOCAL | ENDS_TRANSACTION):
            return
        statements = _split_statements(checkout)
        if (
            name not in _REPEATABLE_METHODS
            or not args
            or getattr(target, "name", None)  # a server-side cursor
            or hasattr(target, "get_query")  # a prepared statement
            or effects & WRITES
            or any(words[0] not in _REPEATABLE_VERBS for words in statements)
        ):
            self._is_repeatable = False
            return
        self._may_have_side_effects |= bool(effects & CALLS_UNKNOWN) or any(
            "advisory" in word for words in statements for word in words
        )
        target = strip_wrappers(target)
        # SQLAlchemy's cursors are guarded subclasses of the driver's.
        unguarded = next(each for each in type(target).__mro__ if not hasattr(each, "_pw_proxy"))
        cursor_class = None if target is checkout.connection.raw else unguarded
        options = {key: value for key, value in kwargs.items() if key not in _RESULT_OPTIONS}
        copies = tuple(value.copy() if type(value) in (list, dict) else value for value in args)
        self._calls.append(_Call(cursor_class, copies, options))

    def check_method(self, name: str) -> int:
        """Return the effects to add to a call that takes no SQL, or refuse it."""
        if name in _REFUSED_METHODS and not self.is_recording:
            raise build_refusal(f"Do not use the connection's {name}()")
        return INTERCEPTED

    async def is_exact(self, checkout: Checkout) -> bool:
        """Return whether the calls only make settings. Call in the hook's transaction."""
        return (
            self._is_repeatable
            and bool(self._calls)
            and not checkout.had_error
            and checkout.unwrapped_proxy is None
            and not checkout.transaction_effects & PINS_TRANSACTION
            and not (
                self._may_have_side_effects
                and await checkout.connection.fetch_rows(_SIDE_EFFECTS_SQL)
            )
        )

    async def apply(self, checkout: Checkout) -> None:
        """Repeat the calls, unless the open transaction has their state."""
        if self.is_recording or is_applied(checkout):
            return
        if checkout.dirty_flags & (RELIES_ON_SESSION | SHARED_SESSION_CHANGED) == RELIES_ON_SESSION:
            return  # the holder's own state is gone, so every statement is refused
        connection = checkout.connection
        connection.flush_pipeline()
        checkout.mark_dirty(SHARED_SESSION_CHANGED)
        for cursor_class, args, kwargs in self._calls:
            target = connection.raw if cursor_class is None else cursor_class(connection.raw)
            await maybe_await(target.execute(*args, **kwargs))
        checkout.transaction_effects |= HAS_HOOK_STATE


def is_hook_sensitive(name: str, on_connection: bool) -> bool:
    """Return whether a driver's method that takes no SQL must pass `HookReplay.check_method`."""
    return name.startswith(("copy_", "callproc")) or (on_connection and name in _REFUSED_METHODS)


def is_applied(checkout: Checkout) -> bool:
    return bool(checkout.transaction_effects & HAS_HOOK_STATE and checkout.connection.get_status())


def is_transaction_control(checkout: Checkout, effects: int) -> bool:
    """Return whether the call only begins, ends or configures a transaction.

    Raises for a string in which other statements would run outside the hook's state.
    """
    if not effects & SHARES_SESSION:  # a method that takes no SQL
        return bool(effects & ENDS_TRANSACTION)
    if not effects & (BEGINS | ENDS_TRANSACTION | SETS_LOCAL):
        return False
    statements = _split_statements(checkout)
    if effects & (BEGINS | ENDS_TRANSACTION):
        if len(statements) > 1:
            raise build_refusal("Send BEGIN, COMMIT and ROLLBACK as statements of their own")
        return True
    return all(words[:2] == ["set", "transaction"] for words in statements)


def build_refusal(remedy: str) -> SessionStatementError:
    return SessionStatementError(
        "behind a transaction-mode pooler, what on_checkout sets is repeated in each transaction, "
        f"and this call would run without it. {remedy}"
    )


def _split_statements(checkout: Checkout) -> list[list[str]]:
    """Return the lower-case words of each statement in the checkout's latest SQL."""
    code = strip_literals(checkout.statement or "", "postgresql").lower()
    return [words for statement in code.split(";") if (words := statement.split())]
