"""Makes session state follow an ORM `Session`, which releases its connection at each commit.

A `Session` gets a `SessionBinding` only once it has such state, so the others pay nothing. The
`Session` alone refers to the binding, so dropping it drops any connection that it has kept.
"""

import contextlib
import functools
import sys
import weakref
from dataclasses import dataclass, field
from typing import Any, Final

from poolwarden.adapter_api import framework_checkouts
from poolwarden.adapter_api.checkouts import get_checkout, invalidate_connection, require_checkout
from poolwarden.adapter_api.multiplexing import is_moving
from poolwarden.adapter_api.session_state import SessionChange, SessionState, may_have_state
from poolwarden.sqlalchemy import internals
from poolwarden.sqlalchemy.connection_proxy import DeferredReplayProxy, PooledConnectionProxy

# While this is empty, a checkout does not look for its `Session`.
BOUND_SESSIONS: Final[set[weakref.ref[Any]]] = set()


@dataclass
class KeptCheckout:
    pool: Any
    engine: object
    proxy: Any

    def release(self, *, invalidate: bool) -> None:
        if invalidate:
            invalidate_connection(self.proxy)
        if (checkout := get_checkout(self.proxy)) is not None:
            self.pool._release_checkout(self.proxy, checkout, None)


@dataclass
class DatabaseState:
    """What one `Session` has on one database."""

    settings: SessionState = field(default_factory=SessionState)
    kept_checkouts: list[KeptCheckout] = field(default_factory=list)

    def take_kept_checkout(self, engine: object) -> KeptCheckout | None:
        """Several engines may share a pool, so prefer the checkout that `engine` made."""
        self.kept_checkouts.sort(key=lambda kept: kept.engine is engine)
        while self.kept_checkouts:
            # A fork or the end of the event loop may have ended the checkout.
            if get_checkout((kept := self.kept_checkouts.pop()).proxy) is not None:
                return kept
        return None


class SessionBinding:
    """The close hook of one `Session`, and its state on each database."""

    def __init__(self, session: object) -> None:
        self._session_ref = weakref.ref(session, BOUND_SESSIONS.discard)
        # The key is the pool's creator, which stays the same through `engine.dispose()`.
        self.states: dict[object, DatabaseState] = {}
        BOUND_SESSIONS.add(self._session_ref)
        internals.set_close_hook(session, self)

    def __call__(self, invalidate: bool, is_reset: bool = False) -> None:
        session = self._session_ref()
        with contextlib.ExitStack() as stack:
            stack.callback(self._unbind)
            for state in self.states.values():
                for kept in state.kept_checkouts:
                    stack.callback(kept.release, invalidate=invalidate)
            internals.close_session(session, invalidate, is_reset)

    def unbind_if_empty(self) -> None:
        if not any(state.settings or state.kept_checkouts for state in self.states.values()):
            self._unbind()

    def _unbind(self) -> None:
        BOUND_SESSIONS.discard(self._session_ref)
        internals.remove_close_hook(self._session_ref())


def capture_state(pool: Any, fairy: PooledConnectionProxy) -> bool:
    """Save the state of the `Session` that releases `fairy`. Return True to keep it."""
    connection, proxy = fairy._connection_ref and fairy._connection_ref(), fairy._checkout_proxy
    checkout = require_checkout(proxy)
    if not connection or not may_have_state(checkout) or is_moving(checkout):
        return False
    session = internals.find_releasing_session(sys._getframe(1), connection)
    if session is None or not pool._can_wait():
        return False
    binding = internals.get_close_hook(session) or SessionBinding(session)
    state = binding.states.setdefault(pool._creator, DatabaseState())
    is_partial = fairy._is_committed and internals.has_used_savepoint(connection)
    session_changes, must_keep = checkout.session_changes, True
    try:
        if session_changes is not proxy._pw_examined_changes:
            is_committed = None if is_partial else fairy._is_committed
            capture = state.settings.capture(proxy, is_committed=is_committed)
            must_keep = pool._run_procedure(capture)
    except Exception:  # the transaction's outcome stands, so only a later statement fails
        pool.logger.exception("Could not read the session state of a Session")
    finally:
        if must_keep:
            proxy._pw_session_ref, proxy._pw_examined_changes = (
                weakref.ref(session),
                session_changes,
            )
            state.kept_checkouts.append(KeptCheckout(pool, connection.engine, proxy))
        binding.unbind_if_empty()
    return must_keep


def find_state(creator: object) -> DatabaseState | None:
    """Return the state of the `Session`, if any, that the checkout in progress is for."""
    session = internals.find_acquiring_session(sys._getframe(2))
    binding: SessionBinding | None = None if session is None else internals.get_close_hook(session)
    return None if binding is None else binding.states.get(creator)


def replay_settings(pool: Any, fairy: Any, settings: SessionState) -> None:
    proxy, dbapi_connection = fairy._checkout_proxy, fairy.dbapi_connection
    try:
        pool._run_procedure(settings.replay_settings(proxy))
    except Exception as error:
        if pool._is_asyncio:
            dbapi_connection._handle_exception(error)  # raises the DB-API's class of error
        raise
    if settings.statements:
        replay = functools.partial(
            _run_statements, dbapi_connection, settings.statements, pool._dialect
        )
        if framework_checkouts.is_behind_pooler(proxy):
            fairy.__class__, fairy._replay = DeferredReplayProxy, replay
        else:
            replay()


def has_kept_connection(session: object) -> bool:
    """Return whether closing `session` may perform I/O although it has no transaction."""
    binding: SessionBinding | None = internals.get_close_hook(session)
    return binding is not None and any(state.kept_checkouts for state in binding.states.values())


def _run_statements(dbapi_connection: Any, statements: list[SessionChange], dialect: Any) -> None:
    cursor = dbapi_connection.cursor()
    for sql, _, arguments in statements:
        # asyncpg takes each parameter as an argument. Other drivers take one collection.
        cursor.execute(sql, *((arguments,) if dialect.driver == "asyncpg" else arguments))
    cursor.close()
