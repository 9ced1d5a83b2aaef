"""Observes asyncpg's pools."""

from typing import Any, Final

import asyncpg
from asyncpg.cursor import BaseCursor
from asyncpg.pool import PoolAcquireContext, PoolConnectionHolder
from asyncpg.prepared_stmt import PreparedStatement

from poolwarden.asyncpg.naming import get_database_name
from poolwarden.core.lanes import RejectionReason
from poolwarden.observers.holds import Hold, time_method, wrap_method
from poolwarden.observers.mirror import MirrorPool, MirrorRuntime, Sizes, get_mirror

_ENTER_CODE: Final = PoolAcquireContext.__aenter__.__code__
_holds: Final[dict[object, Hold]] = {}  # by connection, which has `__slots__`


class _Hold(Hold):
    """`target` is the connection's proxy, which asyncpg's pool also keeps alive."""

    __slots__ = ()

    @property
    def raw(self) -> Any:
        return self.target._con

    @property
    def backend(self) -> int | None:
        protocol = getattr(self.raw, "_protocol", None)
        return None if protocol is None else int(protocol.get_server_pid())

    def peek_in_transaction(self, entry: object) -> bool:
        protocol = getattr(self.raw, "_protocol", None)
        return protocol is not None and bool(protocol.is_in_transaction())

    @property
    def _pw_entered(self) -> bool:
        return self.route.caller is _ENTER_CODE

    def _pw_list_holders(self) -> list[object]:
        return [self.target]


def _get_mirror(pool: Any) -> MirrorRuntime:
    # A pool has `__slots__` and no weak references, so its queue stands for it.
    try:
        return pool._queue._pw_mirror._runtime  # type: ignore[no-any-return]
    except AttributeError:
        pool._queue._pw_pool = pool
        return get_mirror(pool._queue, _create_mirror)


def _read_sizes(queue: Any) -> Sizes | None:
    if (pool := queue._pw_pool)._closed:
        return None
    try:
        idle_count = pool.get_idle_size()
    except AttributeError:  # the event loop's thread closed a connection during the count
        idle_count = 0
    return Sizes(pool.get_min_size(), pool.get_max_size(), idle_count)


def _create_mirror(queue: Any) -> MirrorPool:
    pool = queue._pw_pool
    name = get_database_name(pool._connect_args, pool._connect_kwargs)
    return MirrorPool(queue, _read_sizes, name=name, dialect_name="postgresql", is_async=True)


def _observe_acquire(original: Any) -> Any:
    async def acquire(pool: Any, timeout: float | None) -> Any:
        if pool._queue is None:  # not initialized, which `original` reports
            return await original(pool, timeout)
        hold = _Hold(mirror := _get_mirror(pool))
        if not (free_holders := pool._queue._queue) or free_holders[-1]._con is None:
            mirror.record_wait(hold, timeout)
        try:
            proxy = await original(pool, timeout)
        except BaseException as error:
            is_timeout = timeout is not None and isinstance(error, TimeoutError)
            reason = RejectionReason.TIMEOUT if is_timeout else None
            mirror.record_failure(hold, timeout, error, reason)
            raise
        _holds[proxy._holder._con] = hold
        hold.record_checkout(proxy)
        return proxy

    return acquire


def _observe_connect(original: Any) -> Any:
    async def connect(pool: Any) -> Any:
        if pool._queue is None:  # poolwarden's own subclass
            return await original(pool)
        with _get_mirror(pool).record_connect():
            return await original(pool)

    return connect


def _observe_release(original: Any) -> Any:
    def on_release(connection: Any, stacklevel: int = 1) -> Any:
        if (hold := _holds.pop(connection, None)) is not None:
            hold.record_release()
        return original(connection, stacklevel)

    return on_release


def _observe_close(original: Any) -> Any:
    def release_on_close(holder: Any) -> Any:
        if (hold := _holds.pop(holder._con, None)) is not None:
            hold.record_release()
        return original(holder)

    return release_on_close


def _get_query_argument(args: tuple[Any, ...]) -> object:
    return args[1] if len(args) > 1 else None


def _get_resource_hold(resource: Any) -> Hold | None:
    return _holds.get(resource._connection)


def _get_resource_query(args: tuple[Any, ...]) -> object:
    return args[0]._query


def install() -> None:
    wrap_method(asyncpg.Connection, "_on_release")(_observe_release)
    wrap_method(PoolConnectionHolder, "_release_on_close")(_observe_close)
    wrap_method(asyncpg.Pool, "_acquire")(_observe_acquire)
    wrap_method(asyncpg.Pool, "_get_new_connection")(_observe_connect)
    for name in ("execute", "_do_execute", "_prepare", "_copy_in", "_copy_out"):
        time_method(asyncpg.Connection, name, _holds.get, _get_query_argument)
    time_method(
        PreparedStatement, "_PreparedStatement__do_execute", _get_resource_hold, _get_resource_query
    )
    for name in ("_bind_exec", "_exec"):
        time_method(BaseCursor, name, _get_resource_hold, _get_resource_query)
