"""A connection or a transaction for each request.

Sync FastAPI deadlocks when every worker thread waits for a connection, since each holder needs one
of those threads to finish. So these dependencies wait on threads outside the worker limit.
"""

import asyncio
import functools
import inspect
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from time import monotonic
from typing import TYPE_CHECKING, Any, Final

from anyio import CapacityLimiter, to_thread
from anyio.lowlevel import RunVar
from starlette.requests import HTTPConnection

from poolwarden.adapter_api.callsites import CallSite, get_definition_location
from poolwarden.adapter_api.checkouts import ConnectionProxy, get_checkout, release, set_owner
from poolwarden.adapter_api.extension import Isolation, Procedure, parse_isolation_level, run_sync
from poolwarden.adapter_api.framework_checkouts import reset_in_background
from poolwarden.adapter_api.pools import (
    Borrower,
    Transaction,
    acquire_proxy,
    get_async_runtime,
    get_lane,
    get_runtime,
    reattach_wait_scope,
    resolve_timeouts,
)
from poolwarden.config import UNSET, Duration, Unset
from poolwarden.errors import PoolError
from poolwarden.fastapi.depends import (
    build_worker_compensation,
    declare_depends,
    get_limiter,
    run_on_spare_thread,
)
from poolwarden.pool import PoolLane

if TYPE_CHECKING:
    from poolwarden.async_pool import AsyncPoolLane

_MAX_WAITING_THREADS: Final = 256  # for each dependency; later requests wait in the event loop
_MIN_TIMEOUT: Final = 0.05  # seconds; a shorter wait for a thread is not deducted from timeout
_USED_POOLS: Final = "poolwarden.pools"  # the ASGI scope's key for the pools that a request uses


def connection(
    pool: PoolLane[Any] | AsyncPoolLane[Any],
    timeout: Duration | Unset = UNSET,
    statement_timeout: Duration | Unset = UNSET,
) -> Any:
    """A dependency for a connection in autocommit: `Annotated[Connection, connection(pool)]`."""
    return _declare_dependency(pool, timeout, statement_timeout, _Checkout)


def transaction(
    pool: PoolLane[Any] | AsyncPoolLane[Any],
    timeout: Duration | Unset = UNSET,
    statement_timeout: Duration | Unset = UNSET,
    *,
    isolation: Isolation | None = None,
    read_only: bool = False,
) -> Any:
    """A dependency for a connection in a transaction, which commits before the response is sent."""
    modes = None if isolation is None else parse_isolation_level(isolation), read_only
    return _declare_dependency(pool, timeout, statement_timeout, Transaction, *modes)


class _Checkout:
    """`Transaction` without the transaction."""

    def __init__(self, arguments: Any) -> None:
        self._arguments = arguments

    async def _begin(self) -> ConnectionProxy:
        self._proxy = await acquire_proxy(*self._arguments, entered=True)
        return self._proxy

    def _end(self, error: BaseException | None) -> Procedure[None] | None:
        return release(self._proxy, error)


def _declare_dependency(
    pool: Any,
    timeout: Duration | Unset,
    statement_timeout: Duration | Unset,
    block_class: Any,
    *modes: Any,
) -> Any:
    if not issubclass(type(pool), Borrower):
        raise TypeError(f"expected a Pool, an AsyncPool or a lane, not {type(pool).__name__}")
    checkout_timeout, _ = resolve_timeouts(get_lane(pool), timeout, statement_timeout)
    waiting_threads: RunVar[CapacityLimiter] = RunVar("waiting_threads")
    is_sync = isinstance(pool, PoolLane)

    async def dependency(request: HTTPConnection) -> AsyncIterator[Any]:
        runtime = get_runtime(pool) if is_sync else get_async_runtime(pool)
        site = _register_pool(request.scope, runtime)

        def create_block(timeout: Duration | Unset) -> Any:
            return block_class((runtime, get_lane(pool), site, timeout, statement_timeout), *modes)

        block = error = None
        try:
            if is_sync:
                limiter = get_limiter(waiting_threads, _MAX_WAITING_THREADS)
                reattach_wait_scope.set(build_worker_compensation())  # for this request's task
                block, conn = await _begin_on_thread(create_block, checkout_timeout, limiter)
            else:
                conn = await (pending := create_block(timeout))._begin()
                block = pending
            yield conn
        except BaseException as raised:
            error = raised
            raise
        finally:
            request.scope[_USED_POOLS].remove(runtime)  # middleware may run the request again
            procedure, error = block and block._end(error), None
            if procedure:
                await (run_on_spare_thread(run_sync, procedure) if is_sync else procedure)

    return declare_depends((id(pool), block_class, timeout, statement_timeout, modes), dependency)


async def _begin_on_thread(
    create_block: Callable[[Duration], Any], timeout: float | None, limiter: CapacityLimiter
) -> tuple[Any, Any]:
    started_at, task = monotonic(), asyncio.current_task()
    outcome: Future[tuple[Any, Any]] = Future()

    def begin() -> None:
        remaining = timeout
        if timeout is not None and (delay := monotonic() - started_at) > _MIN_TIMEOUT:
            remaining = max(timeout - delay, min(timeout, _MIN_TIMEOUT))
        conn = run_sync((block := create_block(remaining))._begin())
        set_owner(conn, task)  # this thread goes on to serve other requests
        outcome.set_result((block, conn))

    try:
        await to_thread.run_sync(begin, limiter=limiter)
    except asyncio.CancelledError:  # the thread still waits, so release what it acquires
        outcome.add_done_callback(lambda _: _release_unused(outcome.result()[1]))
        raise
    return outcome.result()


def _release_unused(proxy: ConnectionProxy) -> None:
    """Release without I/O, since this may run in the event loop."""
    if (checkout := get_checkout(proxy)) and (procedure := release(proxy, None)):
        reset_in_background(checkout, procedure)


def _register_pool(scope: Any, runtime: Any) -> CallSite:
    used_pools = scope.setdefault(_USED_POOLS, set())
    if runtime in used_pools:
        raise PoolError(
            f"this request declares two different dependencies on the pool {runtime.name!r}. "
            "Holding one connection while waiting for another deadlocks under load: "
            "use the same dependency in both places"
        )
    used_pools.add(runtime)
    return _get_call_site(_find_function(scope["endpoint"]))


def _find_function(endpoint: Any) -> Any:
    while isinstance(endpoint := inspect.unwrap(endpoint), functools.partial):
        endpoint = endpoint.func
    if hasattr(endpoint, "__code__"):
        return endpoint
    return getattr(endpoint, "__init__" if isinstance(endpoint, type) else "__call__")


@functools.lru_cache(maxsize=4096)
def _get_call_site(function: Any) -> CallSite:
    """No application frame is running yet, so the call site is the endpoint's first line."""
    return get_definition_location(function.__code__, function.__globals__).single_frame_site
