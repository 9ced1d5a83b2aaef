"""Helpers that the dependencies share."""

import asyncio
import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Final

from anyio import CapacityLimiter, to_thread
from anyio.lowlevel import RunVar

_declared: Final[weakref.WeakValueDictionary[Hashable, Any]] = weakref.WeakValueDictionary()


def declare_depends(key: Hashable, dependency: Callable[..., Any]) -> Any:
    """Equal keys give one dependency, so a request that declares it twice resolves it once."""
    from fastapi import Depends  # Starlette alone is enough for the rest of the package

    # This scope ends before the response is sent, so a commit that fails is not answered with 200.
    return Depends(_declared.setdefault(key, dependency), scope="function")


def get_limiter(variable: RunVar[CapacityLimiter], tokens: float) -> CapacityLimiter:
    """Return the running event loop's limiter, with `tokens` as its capacity."""
    if (limiter := variable.get(None)) is None:
        variable.set(limiter := CapacityLimiter(tokens))
    elif limiter.total_tokens != tokens:
        limiter.total_tokens = tokens
    return limiter


def build_worker_compensation() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Return a scope, for any thread, in which the running loop's worker limit is one higher.

    Otherwise every worker could wait to reattach, while the pinned holders wait for a worker.
    """
    loop, limiter = asyncio.get_running_loop(), to_thread.current_default_thread_limiter()

    def add_workers(count: int) -> None:
        limiter.total_tokens += count

    @contextlib.contextmanager
    def compensate() -> Iterator[None]:
        loop.call_soon_threadsafe(add_workers, 1)
        try:
            yield
        finally:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(add_workers, -1)

    return compensate


async def run_on_spare_thread(function: Callable[..., object], *args: object) -> None:
    """Run outside the worker limit, so that a release never queues behind waiters."""
    await to_thread.run_sync(function, *args, limiter=CapacityLimiter(1))
