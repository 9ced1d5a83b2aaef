"""Observes SQLAlchemy's `QueuePool` and its subclasses, on any driver."""

import sys
import weakref
from typing import Any, Final

from sqlalchemy import exc
from sqlalchemy.engine import Connection
from sqlalchemy.pool import QueuePool
from sqlalchemy.pool.base import _ConnectionRecord

from poolwarden.core.lanes import RejectionReason
from poolwarden.observers.holds import Hold, time_method, wrap_method
from poolwarden.observers.mirror import (
    UNLIMITED_SIZE,
    MirrorPool,
    Sizes,
    close_mirror,
    get_mirror,
)
from poolwarden.sql.lexer import DialectName
from poolwarden.sqlalchemy import ownership
from poolwarden.sqlalchemy.internals import CONNECTION_INIT_CODE, REVALIDATE_CODE
from poolwarden.sqlalchemy.settings import ConnectTarget

_getframe = sys._getframe
_DIALECT_NAMES: Final[dict[str, DialectName]] = {
    "postgresql": "postgresql",
    "mysql": "mysql",
    "mariadb": "mysql",
    "sqlite": "sqlite",
}


class _Hold(Hold):
    """`target` is a weak reference to the pooled connection, whose record has `_pw_hold`."""

    __slots__ = ()

    def peek_in_transaction(self, entry: object) -> bool:
        connection_ref = getattr(self.target(), "_connection_ref", None)
        connection = connection_ref and connection_ref()
        return bool(
            connection and connection.in_transaction() and not connection._is_autocommit_isolation()
        )

    def _pw_list_holders(self) -> list[object]:
        return [] if (fairy := self.target()) is None else ownership.list_holders(fairy)

    def _pw_is_ambient(self) -> bool:
        return ownership.has_scoped_session(self._pw_list_holders())


def _read_sizes(pool: Any) -> Sizes:
    max_size = UNLIMITED_SIZE if pool._max_overflow < 0 else pool.size() + pool._max_overflow
    # Reading the size of an asyncio queue creates it, which is for the event loop's thread to do.
    is_readable = not pool._is_asyncio or "_queue" in vars(pool._pool)
    return Sizes(0, max(int(max_size), 1), pool.checkedin() if is_readable else 0)


def _create_mirror(pool: Any) -> MirrorPool:
    dialect = pool._dialect
    return MirrorPool(
        pool,
        _read_sizes,
        name=pool.logging_name or ConnectTarget.from_creator(pool._creator).get_pool_name(dialect),
        dialect_name=_DIALECT_NAMES.get(getattr(dialect, "name", ""), "unknown"),
        is_async=pool._is_asyncio,
    )


def _observe_checkout(original: Any) -> Any:
    def connect(pool: Any) -> Any:
        hold = _Hold(mirror := get_mirror(pool, _create_mirror))
        if pool._pool.empty() if pool._is_asyncio else not pool._pool.queue:
            mirror.record_wait(hold, pool._timeout)
        try:
            fairy = original(pool)
        except BaseException as error:
            reason = RejectionReason.TIMEOUT if isinstance(error, exc.TimeoutError) else None
            mirror.record_failure(hold, pool._timeout, error, reason)
            raise
        frame = (caller := _getframe(1)).f_back or caller
        has_connection = frame.f_code is CONNECTION_INIT_CODE or frame.f_code is REVALIDATE_CODE
        fairy._connection_ref = weakref.ref(frame.f_locals["self"]) if has_connection else None
        fairy._connection_record._pw_hold = hold
        hold.record_checkout(weakref.ref(fairy))
        return fairy

    return connect


def _observe_checkin(original: Any) -> Any:
    def return_connection(pool: Any, record: Any) -> None:
        if (hold := record._pw_hold) is not None:
            record._pw_hold = None
            hold.record_release()
        original(pool, record)

    return return_connection


def _observe_connect(original: Any) -> Any:
    def create_connection(pool: Any) -> Any:
        with get_mirror(pool, _create_mirror).record_connect():
            return original(pool)

    return create_connection


def _observe_dispose(original: Any) -> Any:
    def dispose(pool: Any) -> None:
        close_mirror(pool)
        original(pool)

    return dispose


def _get_hold(connection: Any) -> Hold | None:
    try:
        return connection._dbapi_connection._connection_record._pw_hold  # type: ignore[no-any-return]
    except AttributeError:  # closed, invalidated or detached, or from another kind of pool
        return None


def _get_statement(args: tuple[Any, ...]) -> object:
    return args[2].statement  # of the execution context


def install() -> None:
    _ConnectionRecord._pw_hold = None  # type: ignore[attr-defined]
    wrap_method(QueuePool, "_do_return_conn")(_observe_checkin)
    wrap_method(QueuePool, "connect")(_observe_checkout)
    wrap_method(QueuePool, "_create_connection")(_observe_connect)
    wrap_method(QueuePool, "dispose")(_observe_dispose)
    time_method(Connection, "_exec_single_context", _get_hold, _get_statement)
    time_method(Connection, "_exec_insertmany_context", _get_hold, _get_statement)
    time_method(Connection, "_commit_impl", _get_hold)
