import gc
import sqlite3
from contextlib import closing, suppress

import pytest

from harness.waiting import await_until
from poolwarden import AsyncPool, ConnectFailed, Pool, TransactionError
from tests.contract.backends import only

INSERT = "INSERT INTO items (id) VALUES (?)"


@only("dbapi")
async def test_block_with_caught_error_raises_unless_in_savepoint(db, pool):
    with pytest.raises(TransactionError):
        async with pool.transaction() as conn:
            await conn.run(INSERT, 1)
            with suppress(Exception):
                await conn.run(INSERT, 1)
    assert db.ids() == []


@only("dbapi")
async def test_plain_sql_keeps_connection_and_unknown_sql_replaces_it(db, pool):
    await pool.execute(INSERT, 1)
    await pool.execute("UPDATE items SET name = lower(?) WHERE id IN (1, 2)", "A")
    async with pool.transaction(isolation="serializable", read_only=True) as conn:
        assert await conn.value("SHOW transaction_isolation") == "serializable"
    assert pool.now.counters.opened == 1
    for change in ["SET work_mem = '77MB'", "SELECT set_config('work_mem', '77MB', false)"]:
        async with pool.acquire() as conn:
            await conn.run(change)
        assert await pool.value("SHOW work_mem") != "77MB"
    async with pool.acquire() as conn:
        conn.raw.autocommit = False
    await pool.execute(INSERT, 2)
    assert db.ids() == [1, 2]


@only("dbapi")
@pytest.mark.filterwarnings("ignore::ResourceWarning")
async def test_dead_connection_fails_at_most_one_request(db, pool):
    db.outside.terminate(await pool.value(db.outside.session_id))
    await await_until(lambda: not db.outside.sessions())
    with suppress(Exception):
        await pool.query("SELECT 1")
    assert await pool.value("SELECT 1") == 1
    gc.collect()  # pg8000 leaves a dead connection's socket open, which would warn in a later test


class Bare:
    """What PEP 249 requires of a connection, and no more: so no autocommit."""

    def __init__(self, path):
        self._conn = sqlite3.connect(path, check_same_thread=False, autocommit=False)

    def cursor(self):
        return self._conn.cursor()

    def commit(self):
        self._conn.commit()

    def rollback(self):
        self._conn.rollback()

    def close(self):
        self._conn.close()


@only("sqlite3")
def test_driver_without_autocommit_loses_no_write_and_keeps_no_lock(db):
    with Pool(lambda: Bare(db.outside.path), max_size=1) as pool:
        assert pool.execute(INSERT, [1]) == 1
        with pool.transaction() as conn:
            conn.cursor().execute(INSERT, [2])
        with pool.acquire() as conn:
            conn.cursor().execute(INSERT, [3])
            conn.commit()
        with pytest.raises(TransactionError), pool.acquire() as conn:
            conn.cursor().execute(INSERT, [99])
        with pytest.raises(sqlite3.IntegrityError):
            pool.execute(INSERT, [1])
        with pool.acquire() as conn, closing(conn.cursor()) as cursor:
            cursor.execute("SELECT * FROM items")
        db.outside.run("INSERT INTO items (id) VALUES (4)")
        assert pool.query("SELECT id FROM items") == [(1,), (2,), (3,), (4,)]
        assert pool.snapshot().counters.opened == 1


async def test_unsupported_connection_type_is_rejected(anyio_backend, tmp_path):
    with pytest.raises(ConnectFailed, match="dict, which is not a DB-API"), Pool(dict):
        pass
    with pytest.raises(ConnectFailed, match="Pool takes any blocking"):
        async with AsyncPool(lambda: Bare(tmp_path / "test.db")):
            pass


@only("dbapi")
async def test_borrower_can_disable_autocommit(db, pool):
    with pytest.raises(TransactionError, match="still open"):
        async with pool.acquire() as conn:
            conn.raw.autocommit = False
            for id, end in enumerate([conn.raw.commit, conn.raw.rollback, conn.raw.commit]):
                await conn.run(INSERT, id)
                end()
            await conn.run(INSERT, 99)
    assert db.ids() == [0, 2]


@only("dbapi")
async def test_commit_reaches_driver_after_unclassified_write(db, pool):
    db.outside.run(
        "CREATE FUNCTION add() RETURNS void AS 'INSERT INTO items VALUES (1)' LANGUAGE sql"
    )
    async with pool.acquire() as conn:
        conn.raw.autocommit = False
        await conn.run("SELECT add()")
        conn.raw.commit()
    assert db.ids() == [1]
