"""Between a slot's assignment and its waiter's wakeup, the checkout's proxy is unbound."""

import asyncio

import pytest
from sqlalchemy.ext.asyncio import create_async_engine

import poolwarden
from harness.waiting import await_until


@pytest.mark.anyio
async def test_sqlalchemy_pool_can_be_diagnosed_before_a_served_waiter_wakes(postgres):
    options = {"pool_size": 1, "max_overflow": 0, "poolwarden": {"name": "hand-over"}}
    url = postgres.url(scheme="postgresql+asyncpg")
    engine = create_async_engine(url, plugins=["poolwarden"], **options)
    first = await engine.connect()
    [pool] = [pool for pool in poolwarden.pools() if pool.name == "hand-over"]
    second = asyncio.ensure_future(engine.connect())
    await await_until(lambda: pool.snapshot().waiting == 1)
    first.sync_connection.close()  # without an event loop iteration
    assert not second.done()
    assert pool.snapshot().in_use == 1
    assert (await pool.diagnose()).cause is None
    await (await second).close()
    await engine.dispose()
