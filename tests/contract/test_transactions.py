import asyncio
from contextlib import AsyncExitStack, nullcontext, suppress

import psycopg
import pytest

from harness.waiting import await_until
from poolwarden import TransactionError
from tests.contract.backends import only

INSERT = "INSERT INTO items (id) VALUES (?)"


async def test_transaction_commits_when_its_block_ends(db, pool):
    async with pool.transaction() as conn:
        await conn.run(INSERT, 1)
        assert db.ids() == []
    assert db.ids() == [1]
    assert pool.now.in_use == 0


async def test_transaction_rolls_back_and_raises_the_blocks_own_error(db, pool):
    with pytest.raises(ZeroDivisionError):
        async with pool.transaction() as conn:
            await conn.run(INSERT, 1)
            raise ZeroDivisionError
    await pool.execute(INSERT, 2)
    assert db.ids() == [2]
    assert pool.now.counters.opened == 1


async def test_savepoint_undoes_only_its_own_part(db, pool):
    async with pool.transaction() as conn:
        await conn.run(INSERT, 1)
        with pytest.raises(Exception, match=r"(?i)unique|duplicate"):
            async with conn.transaction():
                await conn.run(INSERT, 2)
                await conn.run(INSERT, 1)
        async with conn.transaction():
            await conn.run(INSERT, 3)
            with suppress(ZeroDivisionError):
                async with conn.transaction():
                    await conn.run(INSERT, 4)
                    raise ZeroDivisionError
        assert db.ids() == []
    assert db.ids() == [1, 3]


async def test_released_savepoint_rolls_back_with_its_transaction(db, pool):
    with suppress(ZeroDivisionError):
        async with pool.transaction() as conn:
            async with conn.transaction():
                await conn.run(INSERT, 1)
            raise ZeroDivisionError
    assert db.ids() == []


async def test_connections_own_transaction_works_inside_acquire(db, pool):
    async with pool.acquire() as conn:
        async with conn.transaction():
            await conn.run(INSERT, 1)
            assert db.ids() == []
        with suppress(ZeroDivisionError):
            async with conn.transaction():
                await conn.run(INSERT, 2)
                raise ZeroDivisionError
    assert db.ids() == [1]


@only("postgres")
@pytest.mark.parametrize("isolation", ["serializable", "repeatable read", "read committed"])
async def test_isolation_level_holds_for_one_transaction(pool, isolation):
    async with pool.transaction(isolation=isolation) as conn:
        assert await conn.value("SHOW transaction_isolation") == isolation
    async with pool.transaction() as conn:
        assert await conn.value("SHOW transaction_isolation") == "read committed"


async def test_unknown_isolation_level_is_refused(pool):
    with pytest.raises(ValueError, match="isolation"):
        async with pool.transaction(isolation="serializable; DROP TABLE items"):
            pass
    assert pool.now.in_use == 0


async def test_read_only_refuses_writes_for_one_transaction(db, pool):
    with pytest.raises(Exception, match=r"(?i)read.?only"):
        async with pool.transaction(read_only=True) as conn:
            await conn.run(INSERT, 1)
    await pool.execute(INSERT, 2)
    assert db.ids() == [2]
    assert pool.now.counters.opened == 1


@only("postgres")
async def test_commit_that_fails_raises_the_servers_error(db, pool):
    db.outside.run("ALTER TABLE items ADD UNIQUE (name) DEFERRABLE INITIALLY DEFERRED")
    with pytest.raises(Exception, match="duplicate key"):
        async with pool.transaction() as conn:
            await conn.run("INSERT INTO items VALUES (1, 'same'), (2, 'same')")
    assert await pool.query("SELECT * FROM items") == []


async def test_leaving_acquire_with_a_transaction_open_rolls_back_and_raises(db, pool):
    with pytest.raises(TransactionError):
        async with pool.acquire() as conn:
            await conn.run("BEGIN")
            await conn.run(INSERT, 1)
    await pool.execute(INSERT, 2)
    assert db.ids() == [2]


async def test_releasing_with_a_transaction_open_rolls_back_and_raises(db, pool):
    conn = await pool.take()
    await conn.run("BEGIN")
    await conn.run(INSERT, 1)
    with pytest.raises(TransactionError):
        await pool.release(conn)
    await pool.execute(INSERT, 2)
    assert db.ids() == [2]


async def test_open_transaction_does_not_hide_the_blocks_own_error(db, pool):
    with pytest.raises(ZeroDivisionError):
        async with pool.acquire() as conn:
            await conn.run("BEGIN")
            await conn.run(INSERT, 1)
            raise ZeroDivisionError
    assert await pool.query("SELECT * FROM items") == []


async def test_closing_the_proxy_inside_a_transaction_block_is_not_a_silent_rollback(db, pool):
    with pytest.raises(TransactionError):
        async with pool.transaction() as conn:
            await conn.run(INSERT, 1)
            await conn.close()
    assert db.ids() == []
    await pool.use_all()


@only("cursors")
async def test_rollback_after_autocommitted_writes_raises(db, pool):
    async with pool.acquire() as conn:
        await conn.run(INSERT, 1)
        await conn.run("SELECT * FROM items")
        with pytest.raises(TransactionError):
            await db.call(conn.raw.rollback)
    assert db.ids() == [1]


@only("cursors")
async def test_rollback_does_not_raise_without_autocommitted_writes(db, pool):
    await pool.execute(INSERT, 1)
    async with pool.acquire() as conn:
        await conn.run("SELECT * FROM items")
        await db.call(conn.raw.rollback)
        await conn.run("BEGIN")
        await conn.run(INSERT, 2)
        await db.call(conn.raw.rollback)
    assert db.ids() == [1]


async def test_nothing_joins_a_transaction_implicitly(db):
    pool = db.pool(max_size=2)
    async with pool.transaction() as conn:
        await conn.run(INSERT, 1)
        assert await pool.query("SELECT * FROM items") == []


@only("postgres")
async def test_statement_whose_connection_dies_is_never_retried(db, pool):
    db.outside.run("CREATE SEQUENCE attempts")
    running = asyncio.ensure_future(pool.query("SELECT nextval('attempts'), pg_sleep(2)"))
    db.outside.terminate(*await await_until(db.outside.sleeping))
    with pytest.raises(Exception, match=r"terminat|closed"):
        await running
    assert await pool.value("SELECT last_value FROM attempts") == 1


@only("server")
@pytest.mark.parametrize("notices", [True, False], ids=["error swallowed", "unnoticed"])
async def test_transaction_whose_connection_died_never_ends_without_error(db, pool, notices):
    with pytest.raises(Exception, match=r"(?i)connection|transaction|operation"):
        async with pool.transaction() as conn:
            await conn.run(INSERT, 1)
            db.outside.terminate(await conn.value(db.outside.session_id))
            await await_until(lambda: not db.outside.sessions())
            if notices:
                with suppress(Exception):
                    await conn.run("SELECT 1")
    assert db.ids() == []
    await pool.use_all()


async def test_block_that_fails_before_its_first_statement_leaves_autocommit_on(db, pool):
    async with pool.acquire() as conn:
        with suppress(ZeroDivisionError):
            async with conn.transaction():
                raise ZeroDivisionError
        await conn.run(INSERT, 1)
    assert db.ids() == [1]


@only("cursors")
async def test_commit_statement_in_a_block_is_refused_and_the_block_rolls_back(db, pool):
    with pytest.raises(TransactionError):
        async with pool.transaction() as conn:
            await conn.run(INSERT, 1)
            await conn.run("COMMIT")
    await pool.execute(INSERT, 2)
    assert db.ids() == [2]


@only("sqlite")
async def test_commit_raises_if_sqlite_has_rolled_back_by_itself(db, pool):
    async with pool.acquire() as conn:
        await conn.run("BEGIN")
        await conn.run(INSERT, 1)
        with pytest.raises(Exception, match="UNIQUE"):
            await conn.run("INSERT OR ROLLBACK INTO items (id) VALUES (1)")
        with pytest.raises(TransactionError):
            await db.call(conn.raw.commit)
        await conn.run(INSERT, 2)
    assert db.ids() == [2]


@only("server")
async def test_leaving_acquire_raises_if_an_open_transaction_was_lost(db, pool):
    with pytest.raises(TransactionError):
        async with pool.acquire() as conn:
            await conn.run("BEGIN")
            await conn.run(INSERT, 1)
            db.outside.terminate(await conn.value(db.outside.session_id))
            await await_until(lambda: not db.outside.sessions())
            with suppress(Exception):
                await conn.run("SELECT 1")


@only("postgres")
@pytest.mark.parametrize("statement", ["ROLLBACK", "COMMIT", "abort", "SELECT 1; END"])
async def test_statement_that_ends_a_block_is_refused_before_it_is_sent(db, pool, statement):
    async with pool.acquire() as outer:
        with pytest.raises(TransactionError):
            async with outer.transaction():
                await outer.run(INSERT, 1)
                await outer.execute(statement)
    assert db.ids() == []
    async with pool.transaction() as conn:
        await conn.run(INSERT, 2)
        with pytest.raises(TransactionError):
            await conn.execute(statement)
        await conn.execute("SAVEPOINT before; ROLLBACK TO before")
    assert db.ids() == [2]


@only("psycopg")
@pytest.mark.parametrize("start", ["pool", "connection", "BEGIN", "autocommit"])
async def test_error_caught_in_a_pipeline_does_not_lose_a_write_silently(db, pool, start):
    with pytest.raises((TransactionError, psycopg.errors.PipelineAborted)):
        async with AsyncExitStack() as stack:
            conn = await stack.enter_async_context(
                pool.transaction() if start == "pool" else pool.acquire()
            )
            await stack.enter_async_context(db.enter(conn.raw.pipeline))
            if start == "connection":
                await stack.enter_async_context(conn.transaction())
            elif start == "BEGIN":
                await conn.execute("BEGIN")
            await conn.execute("INSERT INTO items VALUES (1)")
            with pytest.raises(psycopg.errors.DivisionByZero):
                await db.call((await conn.execute("SELECT 1 / 0")).fetchall)
            if start == "BEGIN":
                await db.call(conn.raw.commit)
    assert await pool.query("SELECT * FROM items") == []


@only("postgres")
async def test_rollback_raises_exactly_if_a_failed_executemany_kept_rows(db, pool):
    async with pool.acquire() as conn:
        target = conn.raw.cursor() if "cursors" in db.backend.traits else conn.raw
        with pytest.raises(Exception, match="duplicate"):
            await db.call(
                target.executemany, db.backend.translate_placeholders(INSERT), [[1], [2], [1]]
            )
        with pytest.raises(TransactionError) if db.ids() else nullcontext():
            await db.call(conn.raw.rollback)


@only("postgres")
async def test_rollback_raises_after_a_function_that_may_have_written(db, pool):
    db.outside.run(
        "CREATE FUNCTION add_item() RETURNS void LANGUAGE sql AS 'INSERT INTO items VALUES (1)'"
    )
    async with pool.acquire() as conn:
        await conn.run("SELECT add_item()")
        with pytest.raises(TransactionError):
            await db.call(conn.raw.rollback)
    assert db.ids() == [1]


async def test_connection_transaction_accepts_read_only(db, pool):
    async with pool.acquire() as conn:
        with pytest.raises(Exception, match=r"(?i)read.?only") as raised:
            async with db.enter(conn.raw.transaction, read_only=True):
                await conn.run(INSERT, 1)
        assert not isinstance(raised.value, TypeError)
        await conn.run(INSERT, 2)
    assert db.ids() == [2]
