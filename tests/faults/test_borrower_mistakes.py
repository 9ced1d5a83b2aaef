"""Late use, double release, swallowed errors and session state left behind."""

import asyncio
import gc
from contextlib import suppress

import pytest

from harness.waiting import await_until
from poolwarden import ConnectionReleased, TransactionError
from tests.contract.backends import only
from tests.contract.facade import Conn

INSERT = "INSERT INTO items (id) VALUES (?)"


async def test_returned_connection_cannot_touch_the_next_borrowers_transaction(db, pool):
    async with pool.acquire() as stale:
        runner = stale.raw if hasattr(stale.raw, "execute") else await db.call(stale.raw.cursor)
        bound_method = runner.execute
    with suppress(ZeroDivisionError):
        async with pool.transaction() as conn:
            await conn.run(INSERT, 1)
            with pytest.raises(ConnectionReleased):
                await stale.run("SELECT * FROM items")
            with pytest.raises(ConnectionReleased):
                await db.call(bound_method, "COMMIT")
            with pytest.raises(ConnectionReleased):
                async with stale.transaction():
                    pass
            raise ZeroDivisionError
    assert db.ids() == []


@only("cursors")
async def test_cursor_is_invalid_after_release(db, pool):
    async with pool.acquire() as stale:
        cursors = [await db.call(stale.raw.cursor), await stale.execute("SELECT 1")]
        if hasattr(result := await db.call(cursors[0].execute, "SELECT 1"), "fetchone"):
            cursors.append(result)
    async with pool.transaction() as conn:
        await conn.execute("SELECT 'theirs'")
        for cursor in cursors:
            with pytest.raises(ConnectionReleased):
                await db.call(cursor.fetchone)
            with pytest.raises(ConnectionReleased):
                await db.collect(cursor)
            with pytest.raises(ConnectionReleased):
                await db.call(cursor.execute, "COMMIT")
        for method in ["commit", "rollback"]:
            with pytest.raises(ConnectionReleased):
                await db.call(lambda method=method: getattr(stale.raw, method)())
        if hasattr(type(stale.raw), "row_factory"):
            with pytest.raises(ConnectionReleased):
                stale.raw.row_factory = None


async def test_second_release_does_not_disturb_the_next_borrower(db, pool):
    stale = await pool.take()
    await pool.release(stale)
    async with pool.transaction() as conn:
        await conn.run(INSERT, 1)
        await pool.release(stale)
        await stale.close()
        assert (pool.now.in_use, pool.now.idle) == (1, 0)
        await conn.run(INSERT, 2)
    assert (db.ids(), pool.now.idle) == ([1, 2], 1)


async def test_releases_that_race_return_the_connection_once(pool):
    for _ in range(20):
        conn = await pool.take()
        await conn.run("CREATE TEMPORARY TABLE needs_a_reset (n integer)")
        await asyncio.gather(*(pool.release(conn) for _ in range(3)))
    await await_until(lambda: (pool.now.total, pool.now.idle) == (1, 1))


async def test_release_inside_the_with_block_is_harmless(pool):
    async with pool.acquire() as conn:
        await pool.release(conn)
        following = await pool.take()
    assert await following.value("SELECT 1") == 1
    await pool.release(following)


@only("postgres")
async def test_transaction_that_swallowed_a_sql_error_raises(db, pool):
    with pytest.raises(TransactionError):
        async with pool.transaction() as conn:
            await conn.run(INSERT, 1)
            with suppress(Exception):
                await conn.run(INSERT, 1)
    await pool.execute(INSERT, 2)
    assert db.ids() == [2]


@only("postgres")
async def test_connection_transaction_that_swallowed_a_sql_error_raises(db, pool):
    with pytest.raises(TransactionError):
        async with pool.acquire() as conn, conn.transaction():
            await conn.run(INSERT, 1)
            with suppress(Exception):
                await conn.run(INSERT, 1)
    assert db.ids() == []


@only("postgres", "cursors")
async def test_commit_of_aborted_transaction_raises(db, pool):
    with pytest.raises(TransactionError):
        async with pool.acquire() as conn:
            await conn.run("BEGIN")
            await conn.run(INSERT, 1)
            with suppress(Exception):
                await conn.run(INSERT, 1)
            await db.call(conn.raw.commit)
    assert db.ids() == []


@only("postgres")
async def test_waiter_gets_clean_session_after_borrower_raises(pool):
    state = "SELECT current_user::text, to_regclass('scratch')::text, pg_advisory_unlock(1)"
    with suppress(ZeroDivisionError):
        async with pool.acquire() as conn:
            await conn.run("CREATE TEMP TABLE scratch AS SELECT pg_try_advisory_lock(1)")
            await conn.run("SET ROLE pg_monitor")
            await conn.run("BEGIN")
            waiter = await pool.queue(pool.take())
            raise ZeroDivisionError
    following = await waiter
    assert await following.run(state) == [("postgres", None, False)]
    await pool.release(following)


@only("postgres")
async def test_connection_released_during_query_is_not_reused_while_it_runs(db, pool):
    conn = await pool.take()
    running = asyncio.ensure_future(conn.run(db.sleep(30)))
    await await_until(db.outside.sleeping)
    with suppress(TransactionError):
        await asyncio.wait_for(pool.release(conn), 10)
    assert await asyncio.wait_for(pool.value("SELECT 'mine'"), 10) == "mine"
    await await_until(lambda: not db.outside.sleeping())
    await asyncio.gather(running, return_exceptions=True)


@only("asyncio")
async def test_finalizer_of_a_dropped_proxy_cannot_touch_the_next_borrower(db, pool):
    go_on, ended = asyncio.Event(), asyncio.Event()

    async def rows():
        try:
            async with pool.raw.acquire() as conn:
                try:
                    yield
                finally:
                    await go_on.wait()
                    with suppress(Exception):
                        await Conn(conn, db.backend).run("ROLLBACK")
        finally:
            ended.set()

    cycle = [rows()]
    cycle.append(cycle)
    await anext(cycle[0])
    del cycle
    gc.collect()  # which clears the proxy's weak references, and then closes the generator
    async with pool.transaction() as conn:
        await conn.run("INSERT INTO items (id) VALUES (1)")
        go_on.set()
        await ended.wait()
    assert db.ids() == [1]
