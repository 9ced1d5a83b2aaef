"""Connection proxies that behave as psycopg's connections do when they belong to a pool."""

import contextlib
from typing import Any, Final, Self

import psycopg

from poolwarden.adapter_api.checkouts import (
    Status,
    get_status,
    has_failed_call,
    has_uncommitted_write,
    is_released,
    require_checkout,
)
from poolwarden.adapter_api.extension import (
    FrameworkProxy,
    MemberKind,
    guard_method,
    maybe_await,
    run_sync,
)

_STOCK_CLOSE_METHODS: Final = (psycopg.Connection.close, psycopg.AsyncConnection.close)
_close_raw: Final = guard_method(lambda raw: raw.close(), MemberKind.INVALIDATES)


def needs_commit(proxy: FrameworkProxy) -> bool:
    """Return whether a block that ends without an exception must call `commit()`."""
    if (status := get_status(proxy)) is Status.LOST:  # then the commit reports the lost write
        return has_uncommitted_write(proxy) and (
            has_failed_call(proxy) or require_checkout(proxy).aborted
        )
    return status is not Status.READY


class PooledProxy(FrameworkProxy):
    """`with conn:` ends the transaction, and leaves the connection open and checked out."""

    _pool: Any = None

    async def _pw_end_block(self, error: BaseException | None) -> None:
        connection: Any = self
        if error is None:
            if needs_commit(self):
                await maybe_await(connection.commit())
        elif get_status(self):
            with contextlib.suppress(Exception):  # it must not replace `error`
                await maybe_await(connection.rollback())

    async def _pw_close(self) -> None:
        if is_released(self):
            return
        if (pool := self._pool) is None:
            await maybe_await(_close_raw(self))
        elif (close := pool.connection_class.close) not in _STOCK_CLOSE_METHODS:
            # An override may call `self._pool.putconn(self)`, so `self` must be the proxy.
            await maybe_await(close(self))
        else:
            await maybe_await(pool.putconn(self) if pool.close_returns else _close_raw(self))


class BlockingProxy(PooledProxy):
    def __enter__(self) -> Self:
        require_checkout(self)
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        run_sync(self._pw_end_block(error))

    def close(self) -> None:
        run_sync(self._pw_close())


class AsyncProxy(PooledProxy):
    async def __aenter__(self) -> Self:
        require_checkout(self)
        return self

    async def __aexit__(
        self, error_type: object, error: BaseException | None, traceback: object
    ) -> None:
        await self._pw_end_block(error)

    async def close(self) -> None:
        await self._pw_close()
