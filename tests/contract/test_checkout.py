import asyncio
import sys
from contextlib import suppress

import pytest

from harness.waiting import await_until
from poolwarden import AsyncRepository, PoolError, PoolExhausted, Repository
from tests.contract.backends import only
from tests.contract.facade import Borrower


async def test_query_returns_every_row_and_query_one_the_first_or_none(pool):
    await pool.execute("INSERT INTO items VALUES (1, 'a'), (2, 'b')")
    assert await pool.query("SELECT * FROM items ORDER BY id") == [(1, "a"), (2, "b")]
    assert await pool.query("SELECT * FROM items WHERE id = ?", 3) == []
    assert await pool.query_one("SELECT * FROM items ORDER BY id") == (1, "a")
    assert await pool.query_one("SELECT * FROM items WHERE id = ?", 3) is None
    assert pool.now.in_use == 0


async def test_later_queries_do_not_mutate_returned_rows(db, pool):
    first = await db.call(pool.raw.query, "SELECT 1")
    await pool.query("SELECT 2")
    assert isinstance(first, list)
    assert first[0][0] == 1


async def test_execute_commits_and_counts_the_rows_affected(db, pool):
    assert await pool.execute("INSERT INTO items VALUES (1, 'a'), (2, 'b'), (3, 'c')") == 3
    assert await pool.execute("UPDATE items SET name = ? WHERE id > ?", "z", 1) == 2
    assert await pool.execute("DELETE FROM items WHERE id = ?", 9) == 0
    assert await pool.execute("DELETE FROM items WHERE id = ?", 2) == 1
    assert db.ids() == [1, 3]


async def test_write_through_query_one_is_complete_though_one_row_is_read(db, pool):
    assert await pool.query_one("INSERT INTO items (id) VALUES (1), (2), (3) RETURNING id") == (1,)
    assert db.ids() == [1, 2, 3]


async def test_statement_without_rows_is_not_reported_as_failed_after_it_committed(db, pool):
    assert await pool.query("INSERT INTO items (id) VALUES (1)") == []
    assert await pool.query_one("INSERT INTO items (id) VALUES (2)") is None
    assert db.ids() == [1, 2]


async def test_parameters_are_not_interpreted_as_sql(pool):
    text = "'); DROP TABLE items; -- %s $1 ? \\ é"
    await pool.execute("INSERT INTO items VALUES (?, ?)", 1, text)
    assert await pool.value("SELECT name FROM items") == text


async def test_percent_sign_needs_no_escape_without_parameters(pool):
    assert await pool.value("SELECT '100%'") == "100%"


async def test_sql_error_is_the_drivers_own_and_costs_no_connection(db, pool):
    with pytest.raises(Exception, match="nowhere") as caught:
        await pool.query("SELECT * FROM nowhere")
    library = "sqlite3" if db.backend.server == "sqlite" else db.backend.connection_class
    assert type(caught.value).__module__.split(".")[0] in library
    assert await pool.value("SELECT 1") == 1
    assert pool.now.counters.opened == 1


async def test_acquire_autocommits(db, pool):
    async with pool.acquire() as conn:
        await conn.run("INSERT INTO items (id) VALUES (1)")
        assert db.ids() == [1]


async def test_acquire_returns_the_connection_when_its_block_raises(pool):
    with pytest.raises(ZeroDivisionError):
        async with pool.acquire():
            raise ZeroDivisionError
    assert (pool.now.in_use, pool.now.idle, pool.closed) == (0, 1, 0)


async def test_manual_checkout_ends_with_release_or_close(pool):
    await pool.release(await pool.take())
    conn = await pool.take()
    assert pool.now.in_use == 1
    await conn.close()
    assert (pool.now.in_use, pool.now.idle, pool.now.counters.opened) == (0, 1, 1)


async def test_connection_released_to_the_wrong_pool_never_joins_it(db, pool):
    other = await db.pool(max_size=1).open()
    conn = await pool.take()
    with suppress(ValueError, PoolError):
        await other.release(conn)
    await pool.release(conn)
    assert (pool.now.idle, other.now.idle) == (1, 1)


async def test_concurrent_borrowers_each_get_their_own_result(db):
    pool = db.pool(max_size=4)
    words = [f"word {n}" for n in range(100)]
    answers = await asyncio.gather(*(pool.value("SELECT lower(?)", word) for word in words))
    assert answers == words
    assert pool.now.counters.checkouts == 100


async def test_repository_reaches_the_database_by_the_five_methods_alone(db, pool):
    base = AsyncRepository if db.backend.runtime == "asyncio" else Repository
    items = Borrower(base(pool.raw), db.backend)
    assert await items.execute("INSERT INTO items (id) VALUES (?)", 1) == 1
    async with items.transaction() as conn:
        await conn.run("INSERT INTO items (id) VALUES (2)")
    async with items.acquire() as conn:
        await conn.run("INSERT INTO items (id) VALUES (3)")
    assert await items.query("SELECT id FROM items ORDER BY id") == [(1,), (2,), (3,)]
    assert await items.query_one("SELECT max(id) FROM items") == (3,)
    public = {name for name in dir(items.raw) if not name.startswith("_")}
    assert public == {"query", "query_one", "execute", "acquire", "transaction"}


@pytest.mark.idle_holders
async def test_snapshot_counts_connections_and_waiters(db):
    pool = await db.pool(min_size=2, max_size=2, multiplex=False).open()
    assert (pool.now.total, pool.now.idle, pool.now.in_use, pool.now.max_size) == (2, 2, 0, 2)
    async with pool.acquire(), pool.acquire():
        waiter = await pool.queue(pool.value("SELECT 1"))
        busy = pool.now
    await waiter
    assert (busy.total, busy.idle, busy.in_use, busy.waiting) == (2, 0, 2, 1)
    assert (pool.now.idle, pool.now.waiting, len(pool.now.holders)) == (2, 0, 0)
    assert (pool.now.counters.checkouts, pool.now.counters.opened) == (3, 2)


async def test_holder_has_an_age_and_a_last_statement_without_its_literals(pool):
    async with pool.acquire() as conn:
        await conn.run("SELECT id FROM items WHERE name = 'private'")
        await await_until(lambda: pool.now.holders[0].held > 0.05)
        (holder,) = pool.now.holders
    assert holder.held < 5
    assert holder.statement.startswith("SELECT id FROM items WHERE name = ")
    assert "private" not in holder.statement


async def test_holder_does_not_inherit_the_last_borrowers_statement(pool):
    await pool.query("SELECT id FROM items")
    async with pool.acquire():
        assert not pool.now.holders[0].statement


def get_next_line():
    return f"test_checkout.py:{sys._getframe(1).f_lineno + 1}"


@only("threads")
@pytest.mark.parametrize("method", ["acquire", "transaction"])
@pytest.mark.idle_holders
def test_timeout_lists_the_line_that_holds_the_connection(pool, method):
    site = get_next_line()
    with getattr(pool.raw, method)(), pytest.raises(PoolExhausted) as caught:
        pool.raw.acquire(timeout=0.05)
    assert caught.value.diagnosis.holders[0].site.endswith(site)
    assert site in str(caught.value)


@only("asyncio")
@pytest.mark.parametrize("method", ["acquire", "transaction"])
@pytest.mark.idle_holders
async def test_timeout_lists_the_line_of_the_task_that_holds_the_connection(pool, method):
    site = get_next_line()
    async with getattr(pool.raw, method)():
        with pytest.raises(PoolExhausted) as caught:
            await pool.raw.acquire(timeout=0.05)
    assert caught.value.diagnosis.holders[0].site.endswith(site)
    assert site in str(caught.value)


async def test_nothing_is_diagnosed_in_a_healthy_pool(pool):
    await pool.query("SELECT 1")
    assert (await pool.diagnose()).cause is None


@only("asyncio")
async def test_clean_release_never_suspends(pool):
    conn = await pool.take()
    await conn.run("SELECT id FROM items")
    turns = []
    asyncio.get_running_loop().call_soon(turns.append, "the loop ran")
    await pool.raw.release(conn.raw)
    assert (turns, pool.now.idle) == ([], 1)
