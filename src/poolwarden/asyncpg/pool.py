"""`Pool` and `create_pool`."""

import asyncio
import functools
import inspect
import sys
from collections.abc import Callable, Generator, Mapping
from types import CoroutineType
from typing import Any, Final, NoReturn

import asyncpg
from asyncpg.pool import PoolAcquireContext

from poolwarden import errors
from poolwarden.adapter_api import checkouts, pools, statistics
from poolwarden.adapter_api.callsites import CallSite, get_call_site
from poolwarden.adapter_api.checkouts import Status
from poolwarden.adapter_api.operations import DEFAULTS, translate_duration, translate_error
from poolwarden.adapter_api.pools import begin_acquire, get_async_runtime, get_lane, get_runtime
from poolwarden.adapter_api.timer_runtime import AsyncTimerPool
from poolwarden.asyncpg import private
from poolwarden.asyncpg.factory import create_factory, find_reset_callback
from poolwarden.asyncpg.naming import get_database_name
from poolwarden.asyncpg.proxies import PooledProxy
from poolwarden.config import UNSET
from poolwarden.snapshot import Diagnosis, Snapshot

_getframe = sys._getframe
_StockPool: Any = asyncpg.Pool  # its stubs make it generic
_DEFAULT_CONNECT_TIMEOUT: Final = 60.0  # of `asyncpg.connect`
_ASYNCPG_ARGUMENTS: Final = {"on_connect": "init", "password": "password"}


class _AcquireContext(PoolAcquireContext):
    __slots__ = ("_borrower", "_site")
    pool: Any
    connection: Any
    _borrower: Any
    _site: CallSite

    async def __aenter__(self) -> Any:
        if self.connection is not None or self.done:
            raise asyncpg.InterfaceError("a connection is already acquired")
        self.connection = await self.pool._check_out(self._borrower, self._site, self.timeout, True)
        return self.connection

    def __await__(self) -> Generator[Any, None, Any]:
        self.done = True
        checkout = self.pool._check_out(self._borrower, self._site, self.timeout, False)
        return checkout.__await__()  # type: ignore[no-any-return]


def _create_query_method(name: str) -> Callable[..., Any]:
    # A plain function sees its caller's line even when the result runs as a task of its own.
    @inspect.markcoroutinefunction
    @functools.wraps(getattr(asyncpg.Pool, name))
    def run_query(self: Pool, /, *args: Any, **kwargs: Any) -> Any:
        site = get_call_site(_getframe(1), scoped=self._arguments.setup is None)
        return self._run_query(site, name, args, kwargs)

    return run_query


class Pool(_StockPool):  # type: ignore[misc]
    """`asyncpg.Pool`, which also takes the options of `AsyncPool` as `poolwarden={...}`."""

    def __init__(
        self, *connect_args: Any, poolwarden: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*connect_args, **kwargs)
        for option, argument in _ASYNCPG_ARGUMENTS.items():
            if option in (poolwarden or ()):
                raise ValueError(f"poolwarden has no option {option} here; pass {argument}= itself")
        self._arguments = arguments = private.read_arguments(self)
        self._has_reset_callback = find_reset_callback(arguments) is not None
        self._token = object()
        options = {
            **DEFAULTS,
            "min_size": arguments.min_size,
            "max_size": arguments.max_size,
            "timeout": None,
            "idle_timeout": translate_duration(arguments.max_inactive_connection_lifetime or None),
            "connect_timeout": translate_duration(kwargs.get("timeout", _DEFAULT_CONNECT_TIMEOUT)),
            **(poolwarden or {}),
        }
        name = get_database_name(connect_args, kwargs)
        self._connect_tasks: set[asyncio.Task[Any]] = set()
        factory = create_factory(self, name, arguments, self._connect_tasks)
        self._warden = AsyncTimerPool(factory, **options)

    def snapshot(self) -> Snapshot:
        """Return the sizes, the holders and the counters."""
        return self._warden.snapshot()

    async def diagnose(self) -> Diagnosis:
        """Diagnose the pool now. The result's `cause` is None if it is healthy."""
        return await self._warden.diagnose()

    async def check_health(self, timeout: float = 1) -> bool:
        """Return whether the server answers on one of the connections within `timeout`."""
        if private.is_closed(self):
            return False
        private.require_initialized(self)
        site = get_call_site(_getframe(1), scoped=True)
        runtime = get_async_runtime(self._warden)
        return await pools.check_health(runtime, get_lane(self._warden), site, timeout)

    def evict_connections(self) -> None:
        """`expire_connections`, from any thread."""
        self._warden.evict_connections()

    # Sizes

    def get_size(self) -> int:
        return statistics.count_open(get_runtime(self._warden))

    def get_idle_size(self) -> int:
        return statistics.count_idle(get_runtime(self._warden))

    def get_min_size(self) -> int:
        return self._warden.config.min_size

    def get_max_size(self) -> int:
        return self._warden.config.max_size

    # Checkout and release

    def acquire(self, *, timeout: float | None = None, lane: str | None = None) -> Any:
        """Check out a connection. Use the result in `async with`, or await it and `release` it."""
        context = _AcquireContext(self, timeout)
        context._site = get_call_site(_getframe(1))
        context._borrower = self._warden if lane is None else self._warden.lane(lane)
        return context

    async def release(self, connection: Any, *, timeout: float | None = None) -> None:
        """Return a connection from `acquire`. A second call does nothing."""
        if not isinstance(connection, PooledProxy) or connection._pw_pool_token is not self._token:
            raise asyncpg.InterfaceError(
                f"Pool.release() received invalid connection: {connection!r} is not a member of "
                "this pool"
            )
        if (raw := checkouts.peek_raw_connection(connection)) is not None:
            self._inspect_released_connection(connection, raw)
        if procedure := checkouts.release_proxy(connection, _getframe(1)):
            async with asyncio.timeout(timeout):
                await procedure

    execute = _create_query_method("execute")
    executemany = _create_query_method("executemany")
    fetch = _create_query_method("fetch")
    fetchmany = _create_query_method("fetchmany")
    fetchrow = _create_query_method("fetchrow")
    fetchval = _create_query_method("fetchval")
    copy_from_query = _create_query_method("copy_from_query")
    copy_from_table = _create_query_method("copy_from_table")
    copy_records_to_table = _create_query_method("copy_records_to_table")
    copy_to_table = _create_query_method("copy_to_table")

    async def _run_query(self, site: CallSite, name: str, args: Any, kwargs: Any) -> Any:
        proxy = await self._check_out(self._warden, site, None, True)
        try:
            return await getattr(proxy, name)(*args, **kwargs)
        finally:
            await self.release(proxy)

    async def _check_out(
        self, borrower: Any, site: CallSite, timeout: float | None, is_block: bool
    ) -> Any:
        private.require_open(self)
        runtime = get_async_runtime(self._warden)
        wait_timeout: Any = UNSET if timeout is None else translate_duration(max(timeout, 0))
        proxy = begin_acquire(runtime, get_lane(borrower), site, wait_timeout, UNSET, is_block)
        if type(proxy) is CoroutineType:
            try:
                proxy = await proxy
            except errors.PoolError as error:
                _raise_translated(error)
        proxy._pw_pool_token = self._token
        if not proxy._pw_guards_children:
            proxy._pw_guard_children()
        if self._has_reset_callback:  # only a dirty checkout reaches `after_reset`
            checkouts.mark_dirty(proxy, checkouts.NEEDS_CLEANUP)
        if (setup := self._arguments.setup) is not None:
            try:
                await setup(proxy)
            except BaseException:
                proxy.terminate()
                raise
        return proxy

    def _inspect_released_connection(self, proxy: PooledProxy, raw: Any) -> None:
        """Apply `max_queries`, and report what asyncpg's pool reports on a release."""
        if private.count_queries(raw) >= self._arguments.max_queries:
            checkouts.evict_on_release(proxy, "lifetime")
        private.warn_about_listeners(raw)
        is_in_transaction = checkouts.get_status(proxy) is Status.IN_TRANSACTION
        if is_in_transaction and not private.is_in_transaction_block(raw):
            message = f"rolling back {raw!r}, which was released with an active transaction"
            asyncio.get_running_loop().call_exception_handler({"message": message})

    # Opening and closing. `await pool` and `async with pool` are inherited.

    async def _initialize(self) -> None:
        runtime, config = get_async_runtime(self._warden), self._warden.config
        initial_size = max(min(self._arguments.init_size, config.max_size), config.min_size)
        try:
            self._warden.resize(min_size=initial_size)
            await runtime.open(config.connect_timeout)
            self._warden.resize(min_size=config.min_size)
        except BaseException as error:
            pools.abort_pool(runtime)
            if isinstance(error, errors.PoolError):
                _raise_translated(error)
            raise

    def _schedule_min_size_maintenance(self) -> None:
        """The underlying pool maintains `min_size`."""

    async def expire_connections(self) -> None:
        """Replace every connection, the checked-out ones when they are released."""
        get_async_runtime(self._warden).evict_connections()

    async def close(self) -> None:
        """Wait for every connection's release, and close them. If cancelled, call `terminate`."""
        if private.is_closed(self):
            return
        private.require_initialized(self)
        private.mark_closing(self)
        try:
            await self._warden.close(None)
        except BaseException:
            self.terminate()
            raise
        private.mark_closed(self)

    def terminate(self) -> None:
        """Close every connection at once, the checked-out ones included."""
        if not private.is_closed(self):
            private.require_initialized(self)
            private.mark_closed(self)
            pools.abort_pool(get_runtime(self._warden))
            for task in self._connect_tasks.copy():
                task.cancel()


def _raise_translated(error: errors.PoolError) -> NoReturn:
    """Raise the exception that asyncpg's pool would, with the diagnosis as an attribute."""
    cause = error.__cause__
    if isinstance(error, errors.ConnectFailed) and isinstance(cause, Exception):
        vars(cause)["diagnosis"] = error.diagnosis
        raise cause from cause.__cause__
    if isinstance(error, errors.DiagnosedError):
        raise translate_error(TimeoutError, error) from cause
    if isinstance(error, errors.PoolClosed):
        raise asyncpg.InterfaceError("pool is closing") from None
    raise error


def create_pool(dsn: str | None = None, **kwargs: Any) -> Pool:
    """Take the arguments of `asyncpg.create_pool`, and pool options as `poolwarden={...}`."""
    parameters = inspect.signature(asyncpg.pool.create_pool).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
    return Pool(dsn, **(defaults | kwargs))
