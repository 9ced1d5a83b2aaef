"""Makes the pool want a holder's connection."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from harness.waiting import await_until
from poolwarden import PoolExhausted

PIN = "SET @pinned = 1", "SET work_mem = '77MB'"


async def pin(conn):
    await conn.run(PIN[conn.backend.server == "postgres"])


@asynccontextmanager
async def occupy(pool, count):
    """Hold `count` pinned connections, which takes them from any holder that can be detached."""
    async with AsyncExitStack() as stack:
        for _ in range(count):
            await pin(await stack.enter_async_context(pool.acquire()))
        yield


async def detach_holder(pool):
    """Detach the only holder, and use both connections meanwhile."""
    async with occupy(pool, 2):
        assert pool.now.detached == 1


async def assert_pinned(pool):
    """Return the error of a waiter that the only other holder keeps out."""
    async with occupy(pool, 1):
        with pytest.raises(PoolExhausted) as refused:
            await asyncio.ensure_future(pool.take(timeout=0.2))
    assert pool.now.counters.detaches == 0
    return refused.value


async def start_waiting(pool, awaitable):
    """Return `awaitable` as a task, once it waits in the pool's queue."""
    waiting = pool.now.waiting
    task = asyncio.ensure_future(awaitable)
    await await_until(lambda: pool.now.waiting > waiting or task.done())
    return task
