import asyncio
import sqlite3
from contextlib import closing, suppress

import pytest

from harness.waiting import await_until
from poolwarden import ConnectionReleased, Pool, TransactionError
from tests.contract.backends import only

MEMORY = "sqlite:///:memory:"


@only("sqlite")
async def test_memory_database_is_shared_within_pool_only(db):
    pool = db.pool(MEMORY, max_size=3)
    async with pool.acquire() as first, pool.acquire() as second:
        await first.run("CREATE TABLE shared (n integer)")
        assert await second.run("SELECT * FROM shared") == []
    with pytest.raises(sqlite3.OperationalError, match="no such table"):
        await db.pool(MEMORY).query("SELECT * FROM shared")


@only("sqlite")
async def test_memory_database_outlives_connections(db):
    pool = db.pool(MEMORY, min_size=0, idle_timeout=0.05)
    await pool.execute("CREATE TABLE kept AS SELECT 1 AS n")
    await await_until(lambda: pool.now.total == 0)
    assert await pool.value("SELECT n FROM kept") == 1


@only("sqlite")
@pytest.mark.parametrize("url", [None, MEMORY], ids=["file", "memory"])
async def test_read_then_write_transactions_are_serialized(db, url):
    pool = db.pool(url, max_size=8, timeout=30)
    await pool.execute("CREATE TABLE counter AS SELECT 0 AS n")

    async def increment():
        async with pool.transaction() as conn:
            n = await conn.value("SELECT n FROM counter")
            await conn.run("UPDATE counter SET n = ?", n + 1)
        assert await pool.value("SELECT n FROM counter") > n

    await asyncio.gather(*(increment() for _ in range(40)))
    assert await pool.value("SELECT n FROM counter") == 40


@only("sqlite")
async def test_partly_read_cursor_holds_no_lock_after_release(db, pool):
    db.outside.run("INSERT INTO items (id) VALUES (1), (2), (3)")
    async with pool.acquire() as conn:
        cursor = await db.call(conn.raw.execute, "SELECT id FROM items")
        await db.call(cursor.fetchone)
    await pool.query_one("SELECT id FROM items")
    db.outside.run("INSERT INTO items (id) VALUES (4)")
    assert await pool.value("SELECT count(*) FROM items") == 4


@only("sqlite")
async def test_pragmas_and_attachments_are_restored(db):
    pool = db.pool(max_size=1, on_connect=db.hook(lambda conn: conn.run("PRAGMA cache_size = 77")))
    async with pool.acquire() as conn:
        await conn.run("PRAGMA cache_size = 5")
        await conn.run("ATTACH ':memory:' AS extra")
        await conn.run("PRAGMA query_only = ON")
    async with pool.acquire() as conn:
        assert await conn.value("PRAGMA cache_size") == 77
        assert await conn.value("PRAGMA query_only") == 0
        assert "extra" not in [name for _, name, _ in await conn.run("PRAGMA database_list")]


@only("sqlite")
async def test_block_raises_after_caught_error_rolled_it_back(db, pool):
    with pytest.raises(TransactionError):
        async with pool.transaction() as conn:
            await conn.run("INSERT INTO items (id) VALUES (1)")
            with suppress(sqlite3.IntegrityError):
                await conn.run("INSERT OR ROLLBACK INTO items (id) VALUES (1)")
    assert db.ids() == []


@only("sqlite3")
def test_inner_with_is_a_transaction(db, pool):
    with pool.raw.acquire() as conn:
        with conn:
            conn.execute("INSERT INTO items (id) VALUES (1)")
            assert db.ids() == []
        with suppress(ZeroDivisionError), conn:
            conn.execute("INSERT INTO items (id) VALUES (2)")
            raise ZeroDivisionError
    assert db.ids() == [1]


@only("sqlite3")
def test_executescript_does_not_commit_enclosing_block(db, pool):
    with suppress(ZeroDivisionError, TransactionError), pool.raw.transaction() as conn:
        conn.execute("INSERT INTO items (id) VALUES (1)")
        conn.executescript("INSERT INTO items (id) VALUES (2); INSERT INTO items (id) VALUES (3)")
        raise ZeroDivisionError
    assert db.ids() == []


@only("sqlite3")
def test_factories_functions_and_callbacks_end_with_checkout(pool):
    traced = []
    with pool.raw.acquire() as conn:
        conn.row_factory = sqlite3.Row
        conn.text_factory = bytes
        conn.create_function("shout", 1, str.upper)
        conn.set_trace_callback(traced.append)
        assert conn.execute("SELECT shout('a') AS word").fetchone()["word"] == b"A"
    assert pool.raw.query("SELECT 'theirs'") == [("theirs",)]
    assert "SELECT 'theirs'" not in traced
    with pytest.raises(sqlite3.OperationalError, match="shout"):
        pool.raw.query("SELECT shout('a')")


@only("sqlite3")
def test_blob_and_dump_raise_after_release(pool):
    pool.raw.execute("INSERT INTO items VALUES (1, 'abc')")
    with pool.raw.acquire() as conn:
        blob = conn.blobopen("items", "name", 1)
        assert blob.read(1) == b"a"
        dump = conn.iterdump()
    with pytest.raises(ConnectionReleased):
        blob.write(b"z")
    with pytest.raises(ConnectionReleased):
        list(dump)


@only("sqlite3")
def test_backup_works_through_proxy(pool):
    with pool.raw.acquire() as conn, closing(sqlite3.connect(":memory:")) as copy:
        conn.backup(copy)
        assert copy.execute("SELECT count(*) FROM items").fetchone() == (0,)


@only("sqlite3")
@pytest.mark.filterwarnings("error")
def test_pandas_writes_through_proxy(db, pool):
    import pandas

    with pool.raw.acquire() as conn:
        pandas.DataFrame({"id": [1, 2]}).to_sql("items", conn, if_exists="append", index=False)
    assert db.ids() == [1, 2]


def test_relative_path_file_is_created_at_first_use(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pool = Pool("sqlite:///my shop.db")
    assert list(tmp_path.iterdir()) == []
    with pool:
        pool.execute("CREATE TABLE t (n integer)")
    assert (tmp_path / "my shop.db").exists()


@only("sqlite")
async def test_timeout_applies_to_statement_that_earlier_ran_in_executemany(db):
    pool = db.pool(max_size=1, statement_timeout=0.2)
    count = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < ?)"
    sql = f"INSERT INTO items (name) {count} SELECT max(i) FROM n"
    async with pool.acquire() as conn:
        await db.call(conn.raw.executemany, sql, [(1,), (2,)])
    with pytest.raises(sqlite3.OperationalError, match="interrupted"):
        await db.call(pool.raw.execute, sql, [10**8])


@only("sqlite")
async def test_closing_with_partly_read_cursor_releases_lock(db):
    pool = db.pool(max_size=1, statement_timeout=2)
    await pool.execute("INSERT INTO items (id) VALUES (1), (2), (3)")
    conn = await db.call(pool.raw.acquire)
    await db.call(conn.execute, "BEGIN IMMEDIATE")
    kept = (await db.call(conn.execute, "SELECT id FROM items"))._pw_raw  # as a traceback might
    del conn
    assert await pool.execute("DELETE FROM items") == 3
    assert (pool.closed, bool(kept)) == (1, True)


COUNTERS_SQL = "SELECT last_insert_rowid(), changes(), total_changes()"


@only("sqlite")
@pytest.mark.parametrize(
    "sql",
    [
        "INSERT INTO items (id) VALUES (7), (8)",
        "INSERT INTO items (id) VALUES (7), (1)",  # fails, but sets last_insert_rowid()
        "UPDATE items SET name = 'a'",
    ],
)
async def test_change_counters_start_at_zero_for_each_borrower(db, pool, sql):
    db.outside.run("INSERT INTO items (id) VALUES (1)")
    with suppress(sqlite3.IntegrityError):
        await pool.execute(sql)
    async with pool.acquire() as conn:
        cursor = await db.call(conn.raw.execute, "SELECT 1")
        assert (cursor.lastrowid, conn.raw.total_changes) == (0, 0)
        assert await conn.run(COUNTERS_SQL) == [(0, 0, 0)]
        await conn.run("INSERT INTO items (id) VALUES (20), (21)")
        assert await conn.run(COUNTERS_SQL) == [(21, 2, 2)]
        assert conn.raw.total_changes == 2
    assert await pool.query(COUNTERS_SQL) == [(0, 0, 0)]
    assert pool.closed == 0


@only("sqlite")
async def test_clearing_change_counters_takes_no_lock_on_database(db):
    pool = db.pool(max_size=1, statement_timeout=1)
    await pool.execute("INSERT INTO items (id) VALUES (1)")
    with closing(sqlite3.connect(db.outside.path, autocommit=True)) as other:
        other.execute("BEGIN EXCLUSIVE")
        async with pool.acquire() as conn:
            assert conn.raw.total_changes == 0
    assert pool.closed == 0
