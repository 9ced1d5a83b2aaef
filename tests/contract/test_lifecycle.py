import asyncio
import threading

import pytest

from harness.waiting import await_until
from poolwarden import PoolClosed
from tests.contract.backends import only
from tests.contract.facade import AnyPool, Stopwatch


async def test_constructor_connects_to_nothing_and_starts_nothing(db):
    threads, tasks = set(threading.enumerate()), asyncio.all_tasks()
    pool = db.pool(min_size=3)
    assert pool.now.total == 0
    assert set(threading.enumerate()) <= threads
    assert asyncio.all_tasks() == tasks


async def test_first_use_opens_the_pool_up_to_its_min_size(db):
    pool = db.pool(min_size=3)
    await pool.query("SELECT 1")
    await await_until(lambda: pool.now.idle == 3)


async def test_open_waits_for_the_min_size_and_may_be_repeated(db):
    pool = db.pool(min_size=3)
    await asyncio.gather(pool.open(), pool.open())
    assert (pool.now.idle, pool.now.counters.opened) == (3, 3)


async def test_with_block_opens_and_closes_the_pool(db):
    pool = db.pool(min_size=2)
    async with db.enter(lambda: pool.raw) as entered:
        assert entered is pool.raw
        assert pool.now.idle == 2
    assert pool.now.total == 0
    with pytest.raises(PoolClosed):
        await pool.query("SELECT 1")


async def test_pool_closed_before_use_stays_closed(pool):
    await pool.close()
    await pool.close()
    with pytest.raises(PoolClosed):
        await pool.take()


@pytest.mark.idle_holders
async def test_close_wakes_the_waiters_and_lets_the_holder_finish(db, pool):
    async with pool.transaction() as conn:
        waiter = await pool.queue(pool.take(timeout=60))
        closing = asyncio.ensure_future(pool.close(timeout=60))
        with pytest.raises(PoolClosed):
            await asyncio.wait_for(waiter, 5)
        await conn.run("INSERT INTO items (id) VALUES (1)")
        assert not closing.done()
    await asyncio.wait_for(closing, 5)
    assert (db.ids(), pool.now.total) == ([1], 0)


@only("threads")
def test_close_waits_for_a_connection_that_its_caller_passed_to_another_thread(db, pool):
    def finish():
        conn.cursor().execute("INSERT INTO items (id) VALUES (1)")
        conn.close()

    conn = pool.raw.acquire()
    worker = threading.Timer(0.1, finish)
    worker.start()
    pool.raw.close(timeout=30)
    worker.join()
    assert db.ids() == [1]


@only("asyncio")
async def test_close_waits_for_a_connection_that_its_caller_passed_to_another_task(db, pool):
    async def finish():
        await asyncio.sleep(0.1)
        await conn.run("INSERT INTO items (id) VALUES (1)")
        await conn.close()

    conn = await pool.take()
    worker = asyncio.ensure_future(finish())
    await pool.close(timeout=30)
    await worker
    assert db.ids() == [1]


async def test_close_times_out_on_holder_and_ignores_its_late_release(pool):
    conn = await pool.take()
    watch = Stopwatch()
    await pool.close(timeout=0.1)
    assert watch.seconds < 3
    await pool.release(conn)
    await await_until(lambda: pool.now.total == 0)


@only("server")
async def test_close_ends_every_session(db):
    pool = await db.pool(min_size=3).open()
    assert len(db.outside.sessions()) == 3
    await pool.close()
    await await_until(lambda: not db.outside.sessions())


@only("asyncio")
def test_pool_at_module_level_serves_one_event_loop_after_another(backend, outside):
    pool = backend.pool_class(backend.source(outside.url))
    answers = [asyncio.run(pool.query_one("SELECT 1"))[0] for _ in range(2)]
    asyncio.run(pool.close())
    assert answers == [1, 1]


@only("asyncio", "server")
def test_checkout_passed_to_run_until_complete_uses_the_pools_connections(backend, outside):
    pool = backend.pool_class(backend.source(outside.url), max_size=1)
    with asyncio.Runner() as runner:
        run = runner.get_loop().run_until_complete
        run(pool.open())
        sessions = outside.sessions()
        conn = run(asyncio.wait_for(pool.acquire(), 5))
        assert outside.sessions() == sessions
        run(pool.release(conn))
        assert pool.snapshot().counters.opened == 1
        run(pool.close())


@only("asyncio")
def test_transaction_cancelled_by_the_end_of_its_loop_keeps_no_lock(backend, outside):
    outside.run("CREATE TABLE items (id integer PRIMARY KEY)")
    pool = AnyPool(backend.pool_class(backend.source(outside.url), statement_timeout=5), backend)
    kept = []  # or the garbage collector might close the connection

    async def hold(holding):
        async with pool.transaction() as conn:
            kept.append(conn)
            await conn.run("INSERT INTO items VALUES (1)")
            holding.set()
            try:
                await asyncio.Future()
            finally:
                await asyncio.sleep(0.05)  # so that it outlasts the pool's own tasks

    async def leave_it_running():
        holding = asyncio.Event()
        kept.append(asyncio.create_task(hold(holding)))
        await holding.wait()

    asyncio.run(leave_it_running())
    assert asyncio.run(pool.execute("INSERT INTO items VALUES (1)")) == 1
    asyncio.run(pool.close())
