"""`AsyncConnectionPool` and `AsyncNullConnectionPool`."""

import sys
from collections.abc import Coroutine
from contextlib import AbstractAsyncContextManager
from inspect import markcoroutinefunction
from types import CoroutineType
from typing import Any

import psycopg
import psycopg_pool
from psycopg_pool.abc import ACT

from poolwarden.adapter_api import pools
from poolwarden.adapter_api.callsites import CallSite, get_call_site
from poolwarden.adapter_api.pools import PoolRuntime, get_async_runtime
from poolwarden.async_pool import AsyncPool
from poolwarden.psycopg_pool.base import PoolAdapter
from poolwarden.psycopg_pool.proxies import needs_commit
from poolwarden.snapshot import Diagnosis

_getframe = sys._getframe


class _ConnectionContext:
    """Calls `getconn` and `putconn`, because subclasses override them."""

    __slots__ = ("_conn", "_pool", "_timeout")

    def __init__(self, pool: AsyncConnectionPool[Any], timeout: float | None) -> None:
        self._pool, self._timeout = pool, timeout

    async def __aenter__(self) -> Any:
        self._conn = conn = await self._pool.getconn(timeout=self._timeout)
        conn._pw_entered = True
        return conn

    async def __aexit__(
        self, error_type: object, error: BaseException | None, traceback: object
    ) -> None:
        conn = self._conn
        try:
            if error is None and needs_commit(conn):
                await conn.commit()
        finally:
            await self._pool.putconn(conn)


class AsyncConnectionPool(PoolAdapter[ACT], psycopg_pool.AsyncConnectionPool[ACT]):
    """`psycopg_pool.AsyncConnectionPool`, which also takes the options of `AsyncPool`."""

    _is_async = True
    _warden_class = AsyncPool
    _default_connection_class = psycopg.AsyncConnection

    def connection(self, timeout: float | None = None) -> AbstractAsyncContextManager[ACT, None]:  # type: ignore[override]
        """Check out a connection for one block. Commit at its end, or roll back on an error."""
        return _ConnectionContext(self, timeout)

    @markcoroutinefunction
    def getconn(self, timeout: float | None = None) -> Coroutine[Any, Any, ACT]:
        """Check out a connection, which the caller must pass to `putconn`."""
        # A plain function sees its caller's line even when the result runs as a task of its own.
        return self._getconn(get_call_site(_getframe(1)), timeout)

    async def putconn(self, conn: ACT) -> None:
        """Return a connection from `getconn`. A second call does nothing."""
        if procedure := self._release(conn, _getframe(1)):
            await procedure

    async def open(self, wait: bool = False, timeout: float = 30.0) -> None:
        self._start()
        if wait:
            await self.wait(timeout)

    async def wait(self, timeout: float = 30.0) -> None:
        """Wait for `min_size` connections, or close the pool and raise `PoolTimeout`."""
        await self._wait_until_ready(get_call_site(_getframe(1)), timeout)

    async def close(self, timeout: float = 5.0) -> None:
        """Reject new requests. Checked-out connections close when they are returned."""
        await self._shut_down(timeout)

    async def resize(self, min_size: int, max_size: int | None = None) -> None:
        self._resize(min_size, max_size)

    async def check(self) -> None:
        """Replace each idle connection that fails `check_connection`."""
        await self._check_idle(self.check_connection, get_call_site(_getframe(1)))

    async def drain(self) -> None:
        """Replace every connection, the checked-out ones when they are returned."""
        self._get_runtime().evict_connections()

    async def check_health(self, timeout: float = 1) -> bool:
        """Return whether the server answers on one of the connections within `timeout`."""
        return await self._check_health(get_call_site(_getframe(1), scoped=True), timeout)

    async def diagnose(self) -> Diagnosis:
        """Diagnose the pool now. The result's `cause` is None if it is healthy."""
        return await pools.diagnose(self._get_runtime())

    async def _getconn(self, site: CallSite, timeout: float | None) -> ACT:
        result = self._acquire(get_async_runtime(self._warden), site, timeout)
        return await result if type(result) is CoroutineType else result  # type: ignore[no-any-return]

    def _get_runtime(self) -> PoolRuntime:
        return get_async_runtime(self._warden)


class AsyncNullConnectionPool(AsyncConnectionPool[ACT], psycopg_pool.AsyncNullConnectionPool[ACT]):
    """Closes each connection on its return, unless a request is waiting for it."""

    _keeps_connections = False
