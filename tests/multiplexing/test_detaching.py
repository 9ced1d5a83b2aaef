"""An idle holder gives its connection to a waiter, and carries on as if it had kept it."""

import asyncio
import gc
import logging

import psycopg
import pytest

from harness.waiting import await_until
from poolwarden import (
    ConnectionReleased,
    Lane,
    PoolError,
    PoolExhausted,
    SessionStatementError,
    TransactionError,
)
from poolwarden.drivers.postgresql.dialect import PostgresqlDialect
from tests.contract.backends import only
from tests.multiplexing.contention import assert_pinned, detach_holder, occupy, start_waiting

pytestmark = pytest.mark.anyio

INSERT = "INSERT INTO items (id) VALUES (?)"


@only("postgres")
async def test_holder_without_contention_keeps_its_connection(pool):
    async with pool.acquire() as conn:
        await conn.run("SELECT 1")
        await asyncio.sleep(0.06)
        await pool.query("SELECT 1")
    assert pool.now.counters.detaches == 0


@only("postgres")
async def test_detached_holder_reattaches_at_its_next_statement(db, pool):
    async with pool.acquire() as conn:
        await conn.run("SELECT 1")
        await detach_holder(pool)
        await conn.run(INSERT, 1)
        assert await conn.value("SHOW work_mem") != "77MB"
    assert (db.ids(), pool.now.detached, pool.now.counters.checkouts) == ([1], 0, 3)
    assert pool.closed == 0


@only("postgres")
@pytest.mark.parametrize("form", ["pool", "block", "statement"])
async def test_transaction_is_still_atomic_after_a_detach(db, pool, form):
    async def read_and_write(conn):
        await conn.run("SELECT count(*) FROM items")
        await detach_holder(pool)
        await conn.run(INSERT, 1)
        assert db.ids() == []

    if form == "pool":
        async with pool.transaction() as conn:
            await read_and_write(conn)
    else:
        async with pool.acquire() as conn:
            if form == "block":
                async with conn.transaction():
                    await read_and_write(conn)
            else:
                await conn.execute("BEGIN")
                await read_and_write(conn)
                await conn.execute("COMMIT")
    assert (db.ids(), pool.closed) == ([1], 0)
    await pool.execute(INSERT, 2)
    assert db.ids() == [1, 2]


@only("postgres")
async def test_read_only_transaction_stays_read_only(pool):
    with pytest.raises(Exception, match="read-only"):
        async with pool.transaction(read_only=True) as conn:
            await conn.run("SELECT 1")
            await detach_holder(pool)
            await conn.run(INSERT, 1)


@only("postgres")
@pytest.mark.parametrize("fails", [False, True])
async def test_commit_rollback_and_release_need_no_connection(pool, fails):
    holders = [await pool.take(), await pool.take()]
    blocks = [holder.transaction() for holder in holders]
    for holder, block in zip(holders, blocks, strict=True):
        await block.__aenter__()
        await holder.run("SELECT 1")
    async with occupy(pool, 2):
        for holder, block in zip(holders, blocks, strict=True):
            error = ZeroDivisionError() if fails else None
            await block.__aexit__(error and type(error), error, None)
            await pool.release(holder)
        assert (pool.now.detached, pool.now.waiting) == (0, 0)
    assert pool.now.lanes["default"].reattach_wait.count == 0


@only("postgres")
async def test_release_of_a_detached_open_transaction_raises_as_usual(pool):
    conn = await pool.take()
    await conn.execute("BEGIN")
    await detach_holder(pool)
    with pytest.raises(TransactionError, match="still open"):
        await pool.release(conn)
    with pytest.raises(ConnectionReleased):
        await conn.run("SELECT 1")


@only("postgres", "cursors")
async def test_cursor_follows_its_checkout(db, pool):
    async with pool.transaction() as conn:
        cursor = await conn.execute("SELECT 1")
        assert await db.call(cursor.fetchall) == [(1,)]
        async with occupy(pool, 2):
            assert cursor.connection is conn.raw
        await db.call(cursor.execute, "INSERT INTO items (id) VALUES (1)")
        assert await conn.value("SELECT count(*) FROM items") == 1
        assert db.ids() == []
    assert db.ids() == [1]


@only("psycopg")
async def test_buffered_rows_and_attributes_follow_the_checkout(db, pool):
    async with pool.acquire() as conn:
        conn.raw.row_factory = psycopg.rows.dict_row
        cursor = await conn.execute("SELECT generate_series(1, 2) AS n")
        async with occupy(pool, 2):
            assert await db.call(cursor.fetchall) == [{"n": 1}, {"n": 2}]
            assert conn.raw.row_factory is psycopg.rows.dict_row
        async with pool.acquire() as other:
            assert await other.run("SELECT 1") == [(1,)]
        assert await db.call((await conn.execute("SELECT 3 AS n")).fetchone) == {"n": 3}


@only("psycopg", "asyncio")
async def test_plain_methods_work_on_a_detached_async_connection(db, pool):
    async with pool.acquire() as conn:
        await conn.run("SELECT 1")
        async with occupy(pool, 2):
            cursor, streaming = conn.raw.cursor(), conn.raw.cursor()
            rows = streaming.stream("SELECT generate_series(1, 2)")
            assert conn.raw.info.server_version > 100000
        assert [row async for row in rows] == [(1,), (2,)]
        assert await (await cursor.execute("SELECT 3")).fetchone() == (3,)


@only("asyncpg")
async def test_prepared_statement_and_cursor_follow_the_checkout(db, pool):
    async with pool.transaction() as conn:
        statement = await conn.raw.prepare("SELECT count(*) + $1 FROM items")
        async with occupy(pool, 2):
            cursor = conn.raw.cursor("SELECT generate_series(1, 2)")
        assert [row[0] async for row in cursor] == [1, 2]
        await conn.run(INSERT, 1)
        assert await statement.fetchval(10) == 11
        assert db.ids() == []
    assert db.ids() == [1]


@only("asyncpg")
async def test_identity_read_that_cannot_wait_raises_once_and_pins_its_call_site(pool):
    async def read_pid_after(pause):
        async with pool.raw.acquire() as conn:
            await conn.fetch("SELECT 1")
            async with pause:
                return conn.get_server_pid()

    with pytest.raises(PoolError, match="cannot await"):
        await read_pid_after(occupy(pool, 2))
    pool.raw._lane.timeout = 0.2
    with pytest.raises(PoolExhausted):
        await read_pid_after(occupy(pool, 2))


@only("postgres")
async def test_first_read_of_a_generated_id_after_a_detach_raises(db, pool):
    db.outside.run("CREATE TABLE events (id serial)")
    async with pool.acquire() as conn:
        await conn.run("INSERT INTO events DEFAULT VALUES")
        await detach_holder(pool)
        with pytest.raises(SessionStatementError, match="changed connections"):
            await conn.run("SELECT lastval()")
    async with pool.acquire() as conn:
        await conn.run("INSERT INTO events DEFAULT VALUES")
        async with occupy(pool, 1):
            with pytest.raises(PoolExhausted):
                await pool.take(timeout=0.2)
        assert await conn.value("SELECT lastval()") == 2


@only("postgres", "load")
async def test_reattachment_goes_ahead_of_new_checkouts_and_ignores_max_waiting(db):
    pool, order = db.pool(max_size=2, max_waiting=1, timeout=10), []

    async def run(name, awaitable):
        await awaitable
        order.append(name)

    async with pool.acquire() as conn:
        await conn.run("SELECT 1")
        async with occupy(pool, 1):
            async with occupy(pool, 1):
                new = await start_waiting(pool, run("new", pool.query(db.sleep(0.05))))
                old = await start_waiting(pool, run("old", conn.run("SELECT 1")))
            await asyncio.gather(new, old)
    assert order == ["old", "new"]


@only("postgres", "load")
async def test_reattachment_times_out_with_a_diagnosis_and_can_be_retried(db):
    pool = await db.pool(min_size=2, max_size=2, timeout=0.3).open()
    async with pool.transaction() as conn:
        await conn.run("SELECT 1")
        async with occupy(pool, 2):
            with pytest.raises(PoolExhausted) as refused:
                await asyncio.ensure_future(conn.run(INSERT, 1))
        assert refused.value.diagnosis.cause is not None
        await conn.run(INSERT, 2)
    assert db.ids() == [2]


@only("postgres", "asyncio")
async def test_cancelled_reattachment_loses_no_capacity(db, pool):
    async def write_when_told(go_on):
        async with pool.transaction() as conn:
            await conn.run("SELECT 1")
            started.set()
            await go_on.wait()
            await conn.run(INSERT, 1)
            await asyncio.Future()

    for step_count in range(12):
        started, go_on = asyncio.Event(), asyncio.Event()
        task = asyncio.ensure_future(write_when_told(go_on))
        await started.wait()
        async with occupy(pool, 2):
            go_on.set()
            await await_until(lambda: pool.now.waiting)
        for _ in range(step_count):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
    assert (db.ids(), pool.now.detached) == ([], 0)
    async with occupy(pool, 2):
        assert not db.outside.sessions("state = 'idle in transaction'")


@only("postgres", "asyncio", "psycopg")
async def test_concurrent_statements_of_one_holder_reattach_once(pool):
    async with pool.acquire() as conn:
        await conn.run("SELECT 1")
        await detach_holder(pool)
        assert await asyncio.gather(*(conn.value("SELECT ?::int", n) for n in range(5))) == [
            *range(5)
        ]
        assert pool.now.in_use == 1


@only("postgres")
async def test_reattachment_skips_a_connection_that_was_lost(db, pool):
    async with pool.transaction() as conn:
        await conn.run("SELECT 1")
        await detach_holder(pool)
        db.outside.run(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
            "WHERE datname = current_database() AND pid <> pg_backend_pid()"
        )
        await conn.run(INSERT, 1)
    assert db.ids() == [1]


@only("postgres")
async def test_close_lets_a_detached_holder_finish(db, pool):
    async with pool.transaction() as conn:
        await conn.run("SELECT 1")
        await detach_holder(pool)
        closing = asyncio.ensure_future(pool.close(timeout=20))
        await await_until(lambda: pool.raw.closed and not pool.now.total)
        await conn.run(INSERT, 1)
    await closing
    assert (db.ids(), pool.now.total) == ([1], 0)


@only("postgres", "load")
async def test_close_ends_a_detached_checkout_at_its_timeout(pool):
    conn = await pool.take()
    await detach_holder(pool)
    await pool.close(timeout=0.05)
    with pytest.raises(ConnectionReleased):
        await conn.run("SELECT 1")


@only("postgres", "load")
async def test_nested_checkouts_complete(pool):
    async with pool.transaction() as first, pool.acquire() as second, pool.acquire() as third:
        assert [await conn.value("SELECT 1") for conn in (first, second, third)] == [1, 1, 1]


@only("postgres", "load")
async def test_waiter_of_a_full_lane_detaches_only_that_lanes_holder(db):
    pool = db.pool(max_size=3, lanes={"batch": Lane(max_size=1)})
    async with pool.acquire(), pool.lane("batch").acquire():
        assert await pool.lane("batch").value("SELECT 1") == 1
        assert (pool.now.detached, pool.now.lanes["default"].in_use) == (1, 1)


@only("postgres", "load")
async def test_pool_that_a_budget_keeps_small_detaches(db):
    pool = db.pool(max_size=5, budget=1, timeout=10)
    async with pool.transaction() as conn:
        await conn.run("SELECT 1")
        assert await pool.value("SELECT 2") == 2
        assert await conn.value("SELECT 3") == 3


@only("postgres", "load")
async def test_referenced_leaks_cost_no_capacity_and_are_reported(db, caplog):
    pool = db.pool(max_size=2, leak_threshold=0.2, timeout=10)
    leaked = [await pool.take() for _ in range(30)]
    assert await pool.value("SELECT 1") == 1
    await await_until(lambda: pool.now.counters.leaks == 30)
    await await_until(lambda: "past leak_threshold" in caplog.text)
    leaked.clear()
    gc.collect()
    await await_until(lambda: pool.now.detached == 0)
    assert pool.now.counters.leaks == 30


@only("postgres", "load")
async def test_max_hold_ends_a_pinned_session_and_its_holder_is_told(db, caplog):
    caplog.set_level(logging.WARNING)
    pool = db.pool(max_size=2, max_hold=0.3)
    with pytest.raises(TransactionError, match="max_hold"):
        async with pool.acquire() as unpinned, pool.transaction() as conn:
            await conn.run(INSERT, 1)
            await await_until(lambda: "pinned by an uncommitted INSERT" in caplog.text)
            assert await unpinned.value("SELECT 1") == 1
            await conn.run(INSERT, 2)
    assert db.ids() == []
    await pool.use_all()


@only("postgres")
async def test_max_hold_limits_each_statement_of_an_unpinned_holder(db):
    pool = db.pool(max_size=2, max_hold=1)
    async with pool.acquire() as conn:
        for _ in range(12):
            await conn.run("SELECT pg_sleep(0.1)")
        with pytest.raises(Exception, match="max_hold"):
            await conn.run("SELECT pg_sleep(20)")


@only("mysql")
async def test_max_hold_ends_pinned_holder_that_is_always_in_a_statement(db):
    pool = db.pool(max_size=2, max_hold=0.3)
    with pytest.raises(Exception, match="max_hold"):
        async with pool.transaction() as conn:
            for _ in range(200):
                await conn.run("SELECT sleep(0.05)")


@only("postgres")
async def test_holder_gets_an_error_if_its_connection_is_lost_during_a_detach(
    db, pool, monkeypatch
):
    async def close_and_fail(self, connection):
        await connection.close()
        closed_connections.append(connection)
        raise ConnectionError

    closed_connections = []

    async def write_after_failed_detach():
        async with pool.transaction() as conn:
            await conn.run("SELECT 1")
            await assert_pinned(pool)
            await await_until(lambda: closed_connections)
            await conn.run(INSERT, 1)

    monkeypatch.setattr(PostgresqlDialect, "confirm_detachable", close_and_fail)
    with pytest.raises(Exception, match=r"closed|lost"):
        await asyncio.wait_for(write_after_failed_detach(), 20)
    assert db.ids() == []
    async with occupy(pool, 2):
        pass
