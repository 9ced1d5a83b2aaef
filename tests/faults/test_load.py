"""Overload, bursts, fairness, growth and lane isolation, on a real clock.

The margins allow for a busy machine. The core's tests hold the exact figures, on a virtual clock.
"""

import asyncio
import statistics
import time
from collections import Counter

from harness.waiting import await_until
from poolwarden import Lane, PoolExhausted
from tests.contract.backends import only
from tests.contract.facade import Stopwatch


async def hold_connection(pool, seconds):
    async with pool.acquire():
        await asyncio.sleep(seconds)


@only("load")
async def test_sustained_overload_is_shed_and_served_waits_are_short(db):
    size, hold_time, timeout, measured_from, end = 4, 0.04, 0.8, 3.0, 4.5
    pool = await db.pool(min_size=size, max_size=size, timeout=timeout, multiplex=False).open()
    waits, holds, rejection_times = [], [], []

    async def request(measured):
        watch = Stopwatch()
        try:
            async with pool.acquire():
                waited = watch.seconds
                await asyncio.sleep(hold_time)
        except PoolExhausted as error:
            assert error.diagnosis.cause
            if measured:
                rejection_times.append(watch.seconds)
        else:
            if measured:
                waits.append(waited)
                holds.append(watch.seconds - waited)

    interval, clock = hold_time / size / 2, Stopwatch()
    async with asyncio.TaskGroup() as requests:
        for index in range(int(end / interval)):
            await asyncio.sleep(index * interval - clock.seconds)
            requests.create_task(request(measured=index * interval >= measured_from))
    # Loose, for a busy machine: the core's tests and `make chaos` hold it to 95% of capacity.
    assert sum(holds) > 0.5 * size * (end - measured_from)
    assert statistics.quantiles(waits, n=10)[-1] < timeout / 3
    assert statistics.median(rejection_times) < timeout / 3


@only("load")
async def test_burst_that_drains_within_timeout_is_served(db):
    pool = await db.pool(min_size=2, max_size=2, timeout=3).open()
    await asyncio.gather(*(hold_connection(pool, 0.04) for _ in range(60)))
    assert pool.now.counters.checkouts == 60


@only("load")
async def test_closed_loop_load_within_timeout_is_served(db):
    pool = await db.pool(min_size=2, max_size=2, timeout=1.5).open()

    async def worker():
        for _ in range(5):
            await hold_connection(pool, 0.04)

    await asyncio.gather(*(worker() for _ in range(24)))
    assert pool.now.counters.checkouts == 120


@only("load")
async def test_rejections_stop_after_stall_despite_immediate_retries(db):
    pool = await db.pool(min_size=2, max_size=2, timeout=0.7, multiplex=False).open()
    rejected_at = []
    done = False

    async def worker():
        while not done:
            try:
                await hold_connection(pool, 0.02)
            except PoolExhausted:
                rejected_at.append(time.monotonic())
                await asyncio.sleep(0.001)

    async with pool.acquire(), pool.acquire():
        workers = asyncio.gather(*(worker() for _ in range(16)))
        await asyncio.sleep(1.6)
    try:
        await await_until(lambda: time.monotonic() - rejected_at[-1] > 1, timeout=5 + 1)
    finally:
        done = True
        await workers


async def test_waiters_are_served_in_fifo_order(pool):
    served = []

    async def request(index):
        async with pool.acquire(timeout=30):
            served.append(index)

    async with pool.acquire():
        waiters = [await pool.queue(request(index)) for index in range(20)]
    await asyncio.gather(*waiters)
    assert served == list(range(20))


async def test_workers_get_equal_checkout_counts(pool):
    turns = Counter()

    async def worker(index):
        while turns.total() < 200:
            async with pool.acquire(timeout=30):
                turns[index] += 1
                await await_until(lambda: pool.now.waiting == 19 or turns.total() >= 200)

    await asyncio.gather(*(worker(index) for index in range(20)))
    assert max(turns.values()) - min(turns.values()) <= 1


@only("server")
async def test_short_spike_opens_few_connections(db, relay):
    relay.connect_delay = 0.15
    pool = await db.pool(relay.route(db.url), min_size=5, max_size=50).open()
    watch = Stopwatch()
    await asyncio.gather(*(pool.query(db.sleep(0.002)) for _ in range(50)))
    rounds_of_connecting = 1 + int(watch.seconds / relay.connect_delay)  # 1, unless we were starved
    await await_until(lambda: pool.now.idle == pool.now.total == relay.open_count)
    assert pool.now.total <= 5 + 3 * rounds_of_connecting**2


@only("postgres")
async def test_saturated_batch_lane_leaves_api_reserve_available(db):
    lanes = {"api": Lane(reserved=2, timeout=2), "batch": Lane(timeout=60)}
    pool = await db.pool(min_size=6, max_size=6, lanes=lanes).open()
    db.outside.run("SELECT pg_advisory_lock(1)")
    blocked_sql = "SELECT pg_advisory_xact_lock_shared(1)"
    batch = asyncio.gather(*(pool.lane("batch").query(blocked_sql) for _ in range(12)))
    await await_until(lambda: pool.now.lanes["batch"].waiting == 8)
    for _ in range(20):
        async with pool.lane("api").acquire() as first, pool.lane("api").acquire() as second:
            assert await first.value("SELECT 1") == await second.value("SELECT 1") == 1
    assert pool.now.lanes["batch"].in_use == 4
    db.outside.run("SELECT pg_advisory_unlock(1)")
    assert len(await batch) == 12
