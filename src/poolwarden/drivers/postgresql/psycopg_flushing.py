"""Wraps the psycopg methods that read libpq's state before they call `wait`.

While a reply is pending, libpq is active and in pipeline mode, which streams and server-side
cursors refuse. Each wrapper first calls `wait`, so that the pipeliner reads that reply.
"""

import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, Final

import psycopg
from psycopg.cursor import Cursor
from psycopg.cursor_async import AsyncCursor

from poolwarden.drivers.postgresql.psycopg_pipelining import do_nothing

# By the closest of these base classes.
_STATE_READERS: Final[dict[Any, tuple[str, ...]]] = {
    psycopg.Connection: ("tpc_recover", "notifies"),
    psycopg.AsyncConnection: ("tpc_recover", "notifies"),
    psycopg.ServerCursor: ("stream", "execute"),
    psycopg.AsyncServerCursor: ("stream", "execute"),
    Cursor: ("stream",),
    AsyncCursor: ("stream",),
}


def _get_connection(owner: Any) -> Any:
    return owner if isinstance(owner, psycopg.BaseConnection) else owner._conn


def _needs_flush(raw: Any) -> bool:
    """It is false inside the holder's own COPY or stream, which holds the connection's lock."""
    pipeliner = raw.wait.__self__
    is_exchanging = raw.pgconn.pipeline_status and not raw._pipeline  # in another thread or task
    return bool(pipeliner.is_pending or pipeliner.deferred_begin or is_exchanging)


def _flush_pipeline(owner: Any) -> None:
    if _needs_flush(raw := _get_connection(owner)):
        with raw.lock:
            raw.wait(do_nothing())


async def _flush_pipeline_async(owner: Any) -> None:
    if _needs_flush(raw := _get_connection(owner)):
        async with raw.lock:
            await raw.wait(do_nothing())


def flush_before(driver_class: type, name: str, method: Callable[..., Any]) -> Any:
    """Wrap `method` if it reads libpq's state, or is a subclass's own and so may."""
    base: Any = next(base for base in driver_class.__mro__ if base in _STATE_READERS)
    is_stock_name = hasattr(base, name) or hasattr(psycopg.ClientCursor, name)
    if is_stock_name and name not in _STATE_READERS[base]:
        return method

    def call(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        _flush_pipeline(owner)
        return method(owner, *args, **kwargs)

    def iterate(owner: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        _flush_pipeline(owner)
        yield from method(owner, *args, **kwargs)

    async def call_async(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        await _flush_pipeline_async(owner)
        return await method(owner, *args, **kwargs)

    async def iterate_async(owner: Any, /, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        await _flush_pipeline_async(owner)
        async with contextlib.aclosing(method(owner, *args, **kwargs)) as items:
            async for item in items:
                yield item

    if not inspect.iscoroutinefunction(base.close):
        is_lazy = inspect.isgeneratorfunction(getattr(base, name, None))
        return functools.wraps(method)(iterate if is_lazy else call)
    if inspect.iscoroutinefunction(method):
        return functools.wraps(method)(call_async)
    if any(map(inspect.isasyncgenfunction, (method, getattr(base, name, None)))):
        return functools.wraps(method)(iterate_async)
    return method  # it cannot perform I/O on an event loop


DECORATORS: Final = dict.fromkeys(_STATE_READERS, flush_before)
