"""A task cancelled at any point loses no capacity, and its cancellation is never swallowed."""

import asyncio

import anyio
import pytest

from harness.waiting import await_until, wait_until
from tests.contract.backends import only

pytestmark = only("asyncio", "postgres")


class AsyncioJob:
    """Cancelled once."""

    def __init__(self, work):
        self.task = asyncio.ensure_future(work())
        self.cancel = self.task.cancel

    async def was_cancelled(self):
        await asyncio.wait([self.task], timeout=10)
        return self.task.cancelled() or self.task.result()


class AnyioJob:
    """Cancelled again at every `await`, those of the clean-up included."""

    def __init__(self, work):
        scope = anyio.CancelScope()

        async def scoped():
            with scope:
                await work()
            return scope.cancelled_caught

        self.task = asyncio.ensure_future(scoped())
        self.cancel = scope.cancel

    async def was_cancelled(self):
        await asyncio.wait([self.task], timeout=10)
        return self.task.result()


@pytest.fixture(params=[AsyncioJob, AnyioJob], ids=["asyncio", "anyio"])
def start(request):
    return request.param


async def cancel(job):
    job.cancel()
    assert await job.was_cancelled() is True


async def test_cancelled_waiter_leaves_the_queue(pool, start):
    async with pool.acquire():
        job = start(lambda: pool.query("SELECT 1"))
        await await_until(lambda: pool.now.waiting)
        await cancel(job)
        assert pool.now.waiting == 0
    await pool.use_all()


@pytest.mark.parametrize("order", ["release first", "cancel first"])
async def test_cancelled_waiter_releases_assigned_slot(pool, start, order):
    held = await pool.take()
    job = start(lambda: pool.query("SELECT pg_sleep(30)"))
    await await_until(lambda: pool.now.waiting)
    behind = await pool.queue(pool.value("SELECT 1"))
    if order == "cancel first":
        job.cancel()
    await pool.release(held)
    if order == "release first":
        job.cancel()
    assert await job.was_cancelled() is True
    assert await behind == 1


async def test_cancellation_while_connecting_keeps_the_connection(db, relay, start):
    relay.connect_delay = 0.1
    pool = db.pool(relay.route(db.url), min_size=0, max_size=1)
    job = start(pool.take)
    await await_until(lambda: relay.accepted)
    await cancel(job)
    await await_until(lambda: pool.now.idle == 1)
    assert pool.now.counters.opened == 1


async def test_cancellation_in_a_ping_loses_no_capacity(db, relay, start):
    pool = await db.pool(relay.route(db.url), max_size=1).open()
    await asyncio.sleep(1.1)
    relay.stall_existing()
    sent = relay.bytes_sent
    job = start(pool.take)
    await await_until(lambda: relay.bytes_sent > sent)
    job.cancel()
    relay.resume()
    assert await job.was_cancelled() is True
    await pool.use_all()


@pytest.mark.parametrize("method", ["query", "acquire", "transaction"])
async def test_cancelled_query_is_stopped_on_the_server(db, pool, start, method):
    slow = "INSERT INTO items (id) SELECT 1 FROM pg_sleep(30)"

    async def work():
        if method == "query":
            await pool.query(slow)
        else:
            async with getattr(pool, method)() as conn:
                await conn.run(slow)

    job = start(work)
    await await_until(db.outside.sleeping)
    await cancel(job)
    await await_until(lambda: not db.outside.sleeping())
    assert await pool.query("SELECT * FROM items") == []


@pytest.mark.parametrize("method", ["acquire", "transaction"])
async def test_cancellation_in_a_reset_or_commit_leaves_no_state_behind(db, relay, start, method):
    pool = db.pool(relay.route(db.url), max_size=1)
    leaving = asyncio.Event()

    async def work():
        async with getattr(pool, method)() as conn:
            await conn.run("SET work_mem = '77MB'")
            relay.stall_existing()
            leaving.set()
        await asyncio.sleep(30)

    job = start(work)
    await leaving.wait()
    job.cancel()
    await asyncio.sleep(0.02)
    relay.resume()
    assert await job.was_cancelled() is True
    assert await pool.value("SHOW work_mem") == "4MB"


async def test_cancellation_at_each_event_loop_iteration_loses_nothing(db, pool, start):
    acknowledged = set()

    async def work(n):
        async with pool.transaction(statement_timeout=9) as conn:
            await conn.run("INSERT INTO items (id) VALUES (?)", n)
            await conn.run("SET work_mem = '77MB'")
        acknowledged.add(n)
        await asyncio.sleep(30)

    for turns in range(60):
        assert await pool.value("SHOW work_mem") == "4MB"
        job = start(lambda n=turns: work(n))
        for _ in range(turns):
            await asyncio.sleep(0)
        await cancel(job)
    await pool.use_all()
    assert acknowledged <= set(db.ids())
    await await_until(lambda: len(db.outside.sessions()) == 1)


@pytest.mark.parametrize("is_in_query", [False, True], ids=["idle", "in query"])
@pytest.mark.parametrize("owner", ["pool", "connection"])
async def test_cancelled_block_exits_with_its_locks_released(db, start, owner, is_in_query):
    url = f"{db.url}?options=-cclient_connection_check_interval%3D0"
    pool = db.pool(url, max_size=1, validation_timeout=30)
    has_locks, lock_counts = asyncio.Event(), []
    count_locks = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND objid = 4711"

    async def hold_locks(conn):
        await conn.run("SELECT pg_advisory_lock(4711), pg_advisory_xact_lock(0, 4711)")
        await conn.run("INSERT INTO items VALUES (1)")
        has_locks.set()
        await (conn.run(db.sleep(30)) if is_in_query else asyncio.sleep(30))

    async def work():
        try:
            if owner == "pool":
                async with pool.transaction() as conn:
                    await hold_locks(conn)
            else:
                async with pool.acquire() as conn, conn.transaction():
                    await hold_locks(conn)
        finally:
            if start is AnyioJob and db.backend.driver == "psycopg":
                # psycopg has disconnected, so the backend's exit cannot be awaited. This wait
                # blocks the event loop, so it passes only if the pool has cancelled the query.
                wait_until(lambda: db.outside.run(count_locks) == [(0,)], timeout=10)
            lock_counts.extend(db.outside.run(count_locks))

    job = start(work)
    await has_locks.wait()
    await await_until(lambda: not is_in_query or db.outside.sleeping())
    await cancel(job)
    assert lock_counts == [(0,)]
    assert db.ids() == []
