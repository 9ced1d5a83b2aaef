import asyncio
import subprocess
import sys

import aiosqlite
import pytest

from poolwarden import AsyncPool, ConnectFailed, ConnectionReleased, TransactionError
from tests.contract.backends import only

pytestmark = only("aiosqlite")
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"


async def test_driver_shortcuts_are_guarded(db, pool):
    async with pool.raw.acquire() as conn:
        conn.row_factory = aiosqlite.Row
        await conn.executemany("INSERT INTO items (id) VALUES (?)", [(1,), (2,)])
        assert (await conn.execute_insert("INSERT INTO items (id) VALUES (3)"))[0] == 3
        async with conn.execute("SELECT id FROM items") as cursor:
            assert [row["id"] async for row in cursor] == [1, 2, 3]
        from_task = await asyncio.create_task(conn.execute("SELECT 1"))
        unawaited = conn.execute("DELETE FROM items")
    for call in (unawaited, from_task.fetchone()):
        with pytest.raises(ConnectionReleased):
            await call
    assert type(await pool.raw.query_one("SELECT 1")) is tuple
    assert (db.ids(), pool.closed) == ([1, 2, 3], 0)


async def test_executescript_in_block_is_rejected(db, pool):
    with pytest.raises(TransactionError):
        async with pool.raw.transaction() as conn:
            await conn.execute("INSERT INTO items (id) VALUES (1)")
            await conn.executescript("SELECT 1; SELECT 2")
    assert db.ids() == []


async def test_cancelled_or_timed_out_statement_is_interrupted_and_unlocks(db):
    pool = db.pool(max_size=1, statement_timeout=1)
    with pytest.raises(TimeoutError):
        async with pool.transaction() as conn, asyncio.timeout(0.05):
            await conn.run("INSERT INTO items (id) VALUES (1)")
            await conn.run(ENDLESS)
    await pool.execute("INSERT INTO items (id) VALUES (2)")
    with pytest.raises(aiosqlite.OperationalError, match="interrupted"):
        async with pool.acquire(statement_timeout=0.1) as conn:
            await conn.run(ENDLESS)
    assert db.ids() == [2]


async def test_callable_requires_check_same_thread_false(db):
    path = db.outside.path
    async with AsyncPool(lambda: aiosqlite.connect(path, check_same_thread=False)) as pool:
        await pool.execute("INSERT INTO items (id) VALUES (1)")
    assert db.ids() == [1]
    with pytest.raises(ConnectFailed, match="check_same_thread=False"):
        async with AsyncPool(lambda: aiosqlite.connect(path)):
            pass


@pytest.mark.parametrize("run", ["asyncio.run", "asyncio.new_event_loop().run_until_complete"])
def test_open_pool_does_not_block_interpreter_exit(db, run):
    code = f"import asyncio, poolwarden; pool = poolwarden.AsyncPool({db.url!r}); "
    code += f"print({run}(pool.query('SELECT 1')))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=20)
    assert done.stdout == "[(1,)]\n"
    assert "Traceback" not in done.stderr
