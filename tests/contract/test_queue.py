import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.waiting import await_until
from poolwarden import PoolError, PoolExhausted
from tests.contract.backends import only
from tests.contract.facade import Stopwatch


@pytest.mark.idle_holders
async def test_pool_grows_on_demand_and_no_further(db):
    pool = db.pool(max_size=5)
    for _ in range(10):
        await pool.query("SELECT 1")
    assert pool.now.total == 1
    await pool.use_all(3)
    assert pool.now.total == 3


async def test_full_pool_times_out_and_reports_its_state(db):
    pool = db.pool(max_size=2, timeout=0.2, name="shop", multiplex=False)
    held = [await pool.take(timeout=5) for _ in range(2)]  # in `with` blocks this is a deadlock
    watch = Stopwatch()
    with pytest.raises(PoolExhausted, match=r"'shop'.*2 of 2 in use") as caught:
        await pool.query("SELECT 1")
    assert 0.19 <= watch.seconds < 2
    for conn in held:
        await pool.release(conn)
    assert isinstance(caught.value, TimeoutError)
    assert isinstance(caught.value, PoolError)
    assert len(caught.value.diagnosis.holders) >= 1
    assert (pool.now.waiting, sum(pool.now.counters.timeouts.values())) == (0, 1)
    await pool.use_all()


@pytest.mark.parametrize("method", ["acquire", "transaction"])
@pytest.mark.idle_holders
async def test_checkout_takes_its_own_timeout(pool, method):
    async with pool.acquire():
        watch = Stopwatch()
        with pytest.raises(PoolExhausted):
            async with getattr(pool, method)(timeout=0.05):
                pass
    assert watch.seconds < 2


async def test_without_a_timeout_a_waiter_waits_until_it_is_served(db):
    pool = db.pool(max_size=1, timeout=None)
    async with pool.acquire():
        waiter = await pool.queue(pool.value("SELECT 1"))
    assert await waiter == 1


@pytest.mark.idle_holders
async def test_returned_connection_goes_straight_to_the_first_waiter(pool):
    held = await pool.take()
    waiter = await pool.queue(pool.take())
    await pool.release(held)
    assert pool.now.idle == 0
    with pytest.raises(PoolExhausted):
        await pool.take(timeout=0.02)
    await pool.release(await waiter)


@pytest.mark.idle_holders
async def test_timed_out_waiter_preserves_queue_order(pool):
    async with pool.acquire():
        impatient = await pool.queue(pool.take(timeout=0.2))
        patient = asyncio.ensure_future(pool.value("SELECT 1"))
        with pytest.raises(PoolExhausted):
            await impatient
    assert await patient == 1


async def test_max_waiting_refuses_immediately_when_the_queue_is_full(db):
    pool = db.pool(max_size=1, max_waiting=2, timeout=30)
    async with pool.acquire():
        waiters = [await pool.queue(pool.value("SELECT 1")) for _ in range(2)]
        watch = Stopwatch()
        with pytest.raises(PoolExhausted):
            await pool.take()
        assert watch.seconds < 2
    assert await asyncio.gather(*waiters) == [1, 1]


async def test_max_waiting_zero_allows_growth(db):
    await db.pool(min_size=0, max_size=3, max_waiting=0).use_all()


@only("server")
async def test_connection_returned_last_is_used_first(db):
    pool = db.pool(max_size=3)
    conns = [await pool.take() for _ in range(3)]
    last = await conns[-1].value(db.outside.session_id)
    for conn in conns:
        await pool.release(conn)
    await await_until(lambda: pool.now.idle == 3)
    assert await pool.value(db.outside.session_id) == last


async def test_raising_the_min_size_opens_connections(db):
    pool = await db.pool().open()
    pool.raw.resize(min_size=3)
    await await_until(lambda: pool.now.idle == 3)


async def test_lowering_the_max_size_waits_for_the_holders(db):
    pool = db.pool(max_size=3)
    conns = [await pool.take() for _ in range(3)]
    pool.raw.resize(max_size=1)
    for conn in conns:
        assert await conn.value("SELECT 1") == 1
        await pool.release(conn)
    await await_until(lambda: (pool.now.total, pool.now.max_size) == (1, 1))


async def test_contradictory_resize_changes_nothing(db):
    pool = db.pool(min_size=2, max_size=4)
    with pytest.raises(ValueError, match=r"m.._size"):
        pool.raw.resize(max_size=1)
    assert pool.now.max_size == 4


async def test_resizing_under_load_fails_no_request(db):
    pool = db.pool(max_size=4)

    async def worker():
        return [await pool.value("SELECT 1") for _ in range(30)]

    workers = asyncio.gather(*(worker() for _ in range(8)))
    while not workers.done():
        for low, high in [(0, 1), (5, 6), (2, 2)]:
            pool.raw.resize(min_size=low, max_size=high)
            await asyncio.sleep(0.01)
    assert await workers == [[1] * 30] * 8
    await await_until(lambda: pool.now.total == pool.now.idle == 2)


@only("postgres")
async def test_new_connection_reports_the_resized_max_size(db):
    pool = await db.pool(max_size=1).open()
    pool.raw.resize(max_size=7)
    await pool.use_all(2)
    assert len(db.outside.sessions("application_name ~ '[^0-9a-f]7$'")) == 1


@only("psycopg", "threads")
async def test_concurrent_resizes_keep_both_changes(db):
    pool = await db.pool(max_size=2).open()
    with ThreadPoolExecutor(2) as executor, pool.raw._runtime.lock:
        for sizes in ({"min_size": 0}, {"max_size": 9}):
            executor.submit(pool.raw.resize, **sizes)
        time.sleep(0.05)  # an unlocked resize() would read the old config by now
    assert (pool.raw.config.min_size, pool.raw.config.max_size) == (0, 9)
