"""Observes psycopg_pool's pools, which include the one that Django creates."""

import contextlib
import inspect
import os
import weakref
from operator import attrgetter
from typing import Any, Final

import psycopg
import psycopg_pool
from psycopg._connection_base import BaseConnection
from psycopg._cursor_base import BaseCursor
from psycopg.pq import TransactionStatus

from poolwarden.core.lanes import RejectionReason
from poolwarden.observers.holds import Hold, time_method, wrap_method
from poolwarden.observers.mirror import UNLIMITED_SIZE, MirrorPool, Sizes, get_mirror

_BLOCK_CODES: Final = tuple(
    inspect.unwrap(pool_class.connection).__code__
    for pool_class in (psycopg_pool.ConnectionPool, psycopg_pool.AsyncConnectionPool)
)


class _Hold(Hold):
    """`target` is a weak reference to the connection, whose `_pw_hold` is this hold."""

    __slots__ = ()

    @property
    def raw(self) -> Any:
        return self.target()

    @property
    def backend(self) -> int | None:
        with contextlib.suppress(AttributeError, psycopg.Error):  # collected or closed
            return int(self.raw.pgconn.backend_pid)
        return None

    def peek_in_transaction(self, entry: object) -> bool:
        statuses = TransactionStatus.INTRANS, TransactionStatus.INERROR
        return (raw := self.raw) is not None and raw.pgconn.transaction_status in statuses

    @property
    def _pw_entered(self) -> bool:
        return self.route.caller in _BLOCK_CODES

    def _pw_list_holders(self) -> list[object]:
        return [] if (raw := self.raw) is None else [raw]

    def _pw_is_ambient(self) -> bool:
        return os.path.join("django", "db", "") in self.route.caller.co_filename


def _read_sizes(pool: Any) -> Sizes | None:
    if pool.closed and pool._opened:
        return None
    return Sizes(pool.min_size, pool.max_size or UNLIMITED_SIZE, len(pool._pool))


def _create_mirror(pool: Any) -> MirrorPool:
    is_async = isinstance(pool, psycopg_pool.AsyncConnectionPool)
    return MirrorPool(
        pool, _read_sizes, name=pool.name, dialect_name="postgresql", is_async=is_async
    )


def _get_rejection_reason(error: BaseException) -> RejectionReason | None:
    if isinstance(error, psycopg_pool.TooManyRequests):
        return RejectionReason.QUEUE_FULL
    return RejectionReason.TIMEOUT if isinstance(error, psycopg_pool.PoolTimeout) else None


def _observe_getconn(original: Any) -> Any:
    def getconn(pool: Any, timeout: float | None = None) -> Any:
        hold = _Hold(mirror := get_mirror(pool, _create_mirror))
        limit = pool.timeout if timeout is None else timeout
        if not pool._pool:
            mirror.record_wait(hold, limit)
        try:
            connection = original(pool, timeout)
        except BaseException as error:
            mirror.record_failure(hold, limit, error, _get_rejection_reason(error))
            raise
        connection._pw_hold = hold
        hold.record_checkout(weakref.ref(connection))
        return connection

    return getconn


def _observe_async_getconn(original: Any) -> Any:
    async def getconn(pool: Any, timeout: float | None = None) -> Any:
        hold = _Hold(mirror := get_mirror(pool, _create_mirror))
        limit = pool.timeout if timeout is None else timeout
        if not pool._pool:
            mirror.record_wait(hold, limit)
        try:
            connection = await original(pool, timeout)
        except BaseException as error:
            mirror.record_failure(hold, limit, error, _get_rejection_reason(error))
            raise
        connection._pw_hold = hold
        hold.record_checkout(weakref.ref(connection))
        return connection

    return getconn


def _observe_putconn(original: Any) -> Any:
    def check_pool_putconn(pool: Any, connection: Any) -> None:
        original(pool, connection)  # raises unless `connection` is checked out from `pool`
        if (hold := connection._pw_hold) is not None:
            connection._pw_hold = None
            hold.record_release()

    return check_pool_putconn


def _observe_connect(original: Any) -> Any:
    def connect(pool: Any, *args: Any, **kwargs: Any) -> Any:
        with get_mirror(pool, _create_mirror).record_connect():
            return original(pool, *args, **kwargs)

    return connect


def _observe_async_connect(original: Any) -> Any:
    async def connect(pool: Any, *args: Any, **kwargs: Any) -> Any:
        with get_mirror(pool, _create_mirror).record_connect():
            return await original(pool, *args, **kwargs)

    return connect


def _observe_query(original: Any) -> Any:
    def convert_query(cursor: Any, query: Any, params: Any = None) -> Any:
        converted = original(cursor, query, params)
        if (hold := cursor._conn._pw_hold) is not None:
            hold.query = query if type(query) is str else converted.query.decode(errors="replace")
        return converted

    return convert_query


def install() -> None:
    BaseConnection._pw_hold = None  # type: ignore[attr-defined]
    wrap_method(psycopg_pool.base.BasePool, "_check_pool_putconn")(_observe_putconn)
    wrap_method(psycopg_pool.ConnectionPool, "getconn")(_observe_getconn)
    wrap_method(psycopg_pool.ConnectionPool, "_connect")(_observe_connect)
    wrap_method(psycopg_pool.AsyncConnectionPool, "getconn")(_observe_async_getconn)
    wrap_method(psycopg_pool.AsyncConnectionPool, "_connect")(_observe_async_connect)
    wrap_method(BaseCursor, "_convert_query")(_observe_query)
    for connection_class in (psycopg.Connection, psycopg.AsyncConnection):
        time_method(connection_class, "wait", attrgetter("_pw_hold"))
