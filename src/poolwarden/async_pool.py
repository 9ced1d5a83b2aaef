"""The pool for asyncio."""

import sys
import weakref
from asyncio import _get_running_loop
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextlib import AbstractAsyncContextManager
from inspect import markcoroutinefunction
from types import CoroutineType
from typing import Any, Self, Unpack

from poolwarden.base_pool import BasePool, Borrower
from poolwarden.callsites.resolver import KNOWN_CALL_SITES, get_call_site, resolve_call_site
from poolwarden.config import UNSET, Config, Duration, Options, Unset, parse_timeout
from poolwarden.connections.coroutines import Procedure
from poolwarden.connections.driver_connection import Isolation
from poolwarden.connections.factory import ConnectionFactory
from poolwarden.errors import PoolError
from poolwarden.runtime.asynchronous import AsyncioRuntime
from poolwarden.runtime.base import PoolRuntime
from poolwarden.runtime.checkout import (
    Operation,
    Transaction,
    begin_acquire,
    release_proxy,
    resolve_timeouts,
    run_one_statement,
)
from poolwarden.runtime.health import check_health
from poolwarden.runtime.retry import run_with_retries
from poolwarden.snapshot import Diagnosis

_getframe = sys._getframe


class Acquiring[C]:
    """Await it for the manual form, or use it in `async with`."""

    __slots__ = ("_arguments", "_pool", "_proxy")
    _arguments: Any
    _proxy: Any
    _pool: object  # a pool that nothing refers to shuts down

    def __await__(self) -> Generator[Any, None, C]:
        # This is `acquire_proxy`, without its coroutine (benchmark: manual checkout).
        runtime, lane, site, timeout, statement_timeout = self._arguments
        result = begin_acquire(runtime, lane, site, timeout, statement_timeout, False)
        proxy: C = (yield from result.__await__()) if type(result) is CoroutineType else result
        return proxy

    async def __aenter__(self) -> C:
        runtime, lane, site, timeout, statement_timeout = self._arguments
        result = begin_acquire(runtime, lane, site, timeout, statement_timeout, True)
        self._proxy = await result if type(result) is CoroutineType else result
        return self._proxy  # type: ignore[no-any-return]

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        proxy = self._proxy
        if (checkout := proxy._pw_checkout) is not None:
            proxy._pw_checkout = None
            if procedure := checkout.context.release_checkout(checkout, error):
                await procedure


class AsyncPoolLane[C = Any](Borrower):
    """The ways to borrow a connection of type `C`. Placeholders and rows are the driver's.

    They are plain functions that return awaitables, so that they see their caller's line even
    when they run as tasks of their own.
    """

    def acquire(
        self, timeout: Duration | Unset = UNSET, statement_timeout: Duration | Unset = UNSET
    ) -> Acquiring[C]:
        """A connection in autocommit. Use it in `async with`, or await it and `release` it."""
        acquiring: Acquiring[C] = Acquiring()
        frame, runtime = _getframe(1), self._runtime
        site = KNOWN_CALL_SITES.get(id(frame.f_code) + frame.f_lasti) or resolve_call_site(
            frame, scoped=False
        )
        if runtime.loop is not _get_running_loop():
            runtime = self._get_current_runtime()
        acquiring._arguments = runtime, self._lane, site, timeout, statement_timeout
        acquiring._pool = self
        return acquiring

    async def release(self, conn: C) -> None:
        """Release a connection from `acquire`. A second call does nothing."""
        if procedure := release_proxy(conn, _getframe(1)):
            await procedure

    def transaction(
        self,
        timeout: Duration | Unset = UNSET,
        statement_timeout: Duration | Unset = UNSET,
        *,
        isolation: Isolation | None = None,
        read_only: bool = False,
    ) -> AbstractAsyncContextManager[C, None]:
        """A connection in a transaction, which commits, or rolls back and raises."""
        arguments = (
            self._get_current_runtime(),
            self._lane,
            get_call_site(_getframe(1)),
            timeout,
            statement_timeout,
        )
        transaction = _Transaction(arguments, isolation, read_only)
        transaction._pool = self
        return transaction

    @markcoroutinefunction
    def run_transaction[T](
        self,
        function: Callable[[C], Awaitable[T]],
        retries: int = 3,
        *,
        timeout: Duration | Unset = UNSET,
        statement_timeout: Duration | Unset = UNSET,
        isolation: Isolation | None = None,
        read_only: bool = False,
    ) -> Coroutine[Any, Any, T]:
        """Call `function(conn)` in a transaction, and again after a conflict rolls it back."""
        runtime, site = self._get_current_runtime(), get_call_site(_getframe(1), scoped=True)
        arguments = runtime, self._lane, site, timeout, statement_timeout
        transaction = _Transaction(arguments, isolation, read_only)
        transaction._pool = self
        return run_with_retries(runtime, transaction, function, retries)

    @markcoroutinefunction
    def query(self, sql: Any, params: Any = None) -> Coroutine[Any, Any, list[Any]]:
        """Run one statement, and return its rows."""
        return self._run_statement("query", sql, params)

    @markcoroutinefunction
    def query_one(self, sql: Any, params: Any = None) -> Coroutine[Any, Any, Any]:
        """Run one statement, and return its first row or None."""
        return self._run_statement("query_one", sql, params)

    @markcoroutinefunction
    def execute(self, sql: Any, params: Any = None) -> Coroutine[Any, Any, int]:
        """Run one statement, and return the number of rows that it affected."""
        return self._run_statement("execute", sql, params)

    def _run_statement(self, operation: Operation, sql: Any, params: Any) -> Procedure[Any]:
        # This and `acquire` inline the usual case of `get_call_site` and `_get_current_runtime`
        # (benchmark: select).
        frame, runtime = _getframe(2), self._runtime
        site = KNOWN_CALL_SITES.get(id(frame.f_code) + frame.f_lasti) or resolve_call_site(
            frame, scoped=True
        )
        if runtime.loop is not _get_running_loop():
            runtime = self._get_current_runtime()
        return run_one_statement(self, runtime, self._lane, site, operation, sql, params)

    def _get_current_runtime(self) -> PoolRuntime:
        """Return the runtime for the running event loop."""
        runtime: AsyncioRuntime = self._runtime
        loop, running = runtime.loop, _get_running_loop()
        # With none running, the call is on its way to `run_until_complete`.
        if loop is running or loop is None or not (running or loop.is_closed()):
            return runtime
        return self._switch_event_loop()

    def _switch_event_loop(self) -> PoolRuntime:
        raise NotImplementedError


class _Transaction(Transaction):
    __slots__ = ("_pool",)
    _pool: object  # a pool that nothing refers to shuts down

    def __aenter__(self) -> Coroutine[Any, Any, Any]:
        return self._begin()

    def __aexit__(
        self, kind: object, error: BaseException | None, traceback: object
    ) -> Coroutine[Any, Any, None]:
        return self._end(error)


class _LaneView[C](AsyncPoolLane[C]):
    def __init__(self, pool: AsyncPool[C]) -> None:
        self._pool = pool  # a pool that is dropped closes

    def _switch_event_loop(self) -> PoolRuntime:
        return self._pool._switch_event_loop()


class AsyncPool[C = Any](AsyncPoolLane[C], BasePool[AsyncPoolLane[C]]):
    """A pool of connections for asyncio. It does no I/O until it is first used.

    `source` is a URL, a libpq `key=value` string, or a callable that returns a connection.
    Write `AsyncPool[asyncpg.Connection](url)` to give editors the driver's types.
    """

    _is_async = True
    _runtime: AsyncioRuntime

    def __init__(
        self,
        source: str | Callable[[], Awaitable[C]] | ConnectionFactory,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(source, options)

    async def open(self, timeout: Duration | Unset = UNSET) -> None:
        """Open now, and wait for `min_size` connections."""
        await self._get_current_runtime().open(resolve_timeouts(self._lane, timeout, UNSET)[0])

    async def close(self, timeout: Duration = 5) -> None:
        """Refuse new work, give holders `timeout` to finish, and close every connection."""
        await self._get_current_runtime().close(parse_timeout("timeout", timeout, zero=True))

    async def diagnose(self) -> Diagnosis:
        """What is wrong right now. Its `cause` is None when nothing is."""
        return await self._get_current_runtime().exhaustion_detector.diagnose()

    async def check_health(self, timeout: Duration = 1) -> bool:
        """Return whether the server answers on one of the connections within `timeout`."""
        site = get_call_site(_getframe(1), scoped=True)
        return await check_health(self._get_current_runtime(), self._lane, site, timeout)

    async def __aenter__(self) -> Self:
        try:
            await self.open()
        except BaseException:
            await self.close(0)
            raise
        return self

    async def __aexit__(self, *outcome: object) -> None:
        await self.close()

    def _switch_event_loop(self) -> PoolRuntime:
        """A pool follows its program from one event loop to the next, but serves one at a time."""
        old = self._runtime
        if old.loop is not None and old.loop.is_running():
            raise PoolError(f"the pool {self.name!r} is in use on another thread's event loop")
        self._replace_runtime()
        old.defer_call(old.begin_shutdown)
        for entry in old.state_machine.idle:
            entry.connection.abort_connection()
        return self._runtime

    def _create_runtime(self, config: Config, source: ConnectionFactory, name: str) -> PoolRuntime:
        runtime = AsyncioRuntime(config, source, name)
        leave_loop = weakref.WeakMethod(self._leave)
        runtime.on_loop_end = lambda: (method := leave_loop()) and method(runtime)
        return runtime

    def _leave(self, runtime: PoolRuntime) -> None:
        if self._runtime is runtime:
            self._replace_runtime()

    def _create_view(self) -> AsyncPoolLane[C]:
        return _LaneView(self)
