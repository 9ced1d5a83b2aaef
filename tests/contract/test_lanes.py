import asyncio

import pytest

from poolwarden import Lane, PoolExhausted
from tests.contract.backends import only
from tests.contract.facade import Stopwatch


async def test_lane_has_the_five_borrowing_methods(db):
    lane = db.pool(lanes={"api": Lane()}).lane("api")
    assert await lane.execute("INSERT INTO items (id) VALUES (?)", 1) == 1
    async with lane.transaction() as conn:
        await conn.run("INSERT INTO items (id) VALUES (2)")
    async with lane.acquire() as conn:
        await conn.run("INSERT INTO items (id) VALUES (3)")
    assert await lane.query("SELECT id FROM items ORDER BY id") == [(1,), (2,), (3,)]
    assert await lane.query_one("SELECT max(id) FROM items") == (3,)


def test_unknown_lane_is_refused_by_name(db):
    with pytest.raises((ValueError, KeyError), match="bacth"):
        db.pool(lanes={"batch": Lane()}).lane("bacth")


async def test_lanes_max_size_holds_while_the_pool_has_capacity(db):
    pool = db.pool(
        max_size=3, timeout=30, lanes={"batch": Lane(max_size=1, timeout=0.1)}, multiplex=False
    )
    async with pool.lane("batch").acquire(timeout=5):
        watch = Stopwatch()
        with pytest.raises(PoolExhausted, match="batch"):
            await pool.lane("batch").query("SELECT 1")
        assert watch.seconds < 3
        await pool.use_all(2)


async def test_reserved_connections_are_unavailable_to_other_lanes(db):
    pool = db.pool(max_size=3, lanes={"api": Lane(reserved=2), "batch": Lane()}, multiplex=False)
    async with pool.lane("batch").acquire():
        for other in (pool, pool.lane("batch")):
            with pytest.raises(PoolExhausted):
                await other.take(timeout=0.05)
        async with pool.lane("api").acquire(), pool.lane("api").acquire():
            assert pool.now.in_use == 3


@pytest.mark.idle_holders
async def test_unreserved_capacity_goes_to_any_lane(db):
    pool = db.pool(max_size=3, lanes={"api": Lane(reserved=1), "batch": Lane()})
    api, batch = pool.lane("api"), pool.lane("batch")
    async with api.acquire(), api.acquire(), api.acquire():
        pass
    async with batch.acquire(), batch.acquire():
        assert pool.now.lanes["batch"].in_use == 2


async def test_waiter_at_lane_max_size_blocks_no_other_lane(db):
    pool = db.pool(max_size=2, lanes={"api": Lane(), "batch": Lane(max_size=1)}, multiplex=False)
    api, batch = pool.lane("api"), pool.lane("batch")
    async with batch.acquire():
        async with api.acquire():
            blocked = await pool.queue(batch.value("SELECT 1"))
            behind = await pool.queue(api.value("SELECT 2"))
            lanes, holders = pool.now.lanes, pool.now.holders
        assert await behind == 2
    assert await blocked == 1
    assert [(lanes[name].in_use, lanes[name].waiting) for name in ("api", "batch")] == [(1, 1)] * 2
    assert sorted(holder.lane for holder in holders) == ["api", "batch"]


async def test_busy_lane_does_not_starve_another(db):
    pool = db.pool(max_size=2, lanes={"api": Lane(reserved=1), "batch": Lane()})
    done = False

    async def saturate_lane():
        while not done:
            async with pool.lane("api").acquire():
                await asyncio.sleep(0.002)

    flooding = asyncio.gather(*(saturate_lane() for _ in range(10)))
    try:
        assert [await pool.lane("batch").value("SELECT 1") for _ in range(5)] == [1] * 5
    finally:
        done = True
        await flooding


@only("postgres")
async def test_lanes_statement_timeout_never_follows_the_connection(db):
    lanes = {"api": Lane(statement_timeout=5), "batch": Lane(statement_timeout=600), "rest": Lane()}
    pool = db.pool(max_size=1, lanes=lanes)
    api, batch = (pool.lane("api"), "5s"), (pool.lane("batch"), "10min")
    for borrower, expected in [api, batch, (pool, "30s"), api, api, (pool.lane("rest"), "30s")]:
        assert await borrower.value("SHOW statement_timeout") == expected
        async with borrower.transaction() as conn:
            assert await conn.value("SHOW statement_timeout") == expected
            await conn.run("SET statement_timeout = '1h'")
        async with borrower.acquire() as conn:
            assert await conn.value("SHOW statement_timeout") == expected
