"""Checks isolation on MySQL and SQLite under an APM agent. `test_instrumentation.py` runs it."""

import asyncio
import sys

from tests.instrumentation.agents import list_traced_sql, start_agent

mysql_url, sqlite_url, order = sys.argv[1:]
if order == "pool-first":
    import poolwarden.drivers.mysql.pymysql
    import poolwarden.drivers.sqlite.aiosqlite  # noqa: F401
start_agent("pymysql", "sqlite3")

from poolwarden import AsyncPool, ConnectionReleased, Pool  # noqa: E402
from poolwarden.connections.coroutines import maybe_await  # noqa: E402

# A session change, a query that shows it, and a query for the last generated id.
SQL = {
    mysql_url: ("SET @tenant = 1", "SELECT @tenant", "SELECT last_insert_id()"),
    sqlite_url: ("PRAGMA cache_size = 7", "PRAGMA cache_size", "SELECT last_insert_rowid()"),
}


async def check_isolation(pool, url):
    change_sql, state_sql, last_id_sql = SQL[url]
    initial_state = await maybe_await(pool.query(state_sql))
    reset_count = pool.snapshot().counters.resets
    for sql in ("INSERT INTO serials VALUES (NULL)", "SELECT 'via cursor' FROM serials"):
        conn = await maybe_await(pool.acquire())
        cursor = await maybe_await(conn.cursor())
        await maybe_await(cursor.execute(sql))
        await maybe_await(pool.release(conn))
        assert await maybe_await(pool.query(last_id_sql)) == [(0,)]
    counters = pool.snapshot().counters
    assert (counters.opened, counters.resets - reset_count) == (1, url == mysql_url), counters
    try:
        await maybe_await(cursor.execute("SELECT 1"))
    except ConnectionReleased:
        pass
    else:
        raise AssertionError("a cursor outlived its checkout")

    conn = await maybe_await(pool.acquire())
    cursor = await maybe_await(conn.cursor())
    await maybe_await(cursor.execute(change_sql))
    await maybe_await(pool.release(conn))
    assert await maybe_await(pool.query(state_sql)) == initial_state


async def main():
    for url in SQL:
        with Pool(url, max_size=1) as pool:
            await check_isolation(pool, url)
        async with AsyncPool(url, max_size=1) as async_pool:
            await check_isolation(async_pool, url)


asyncio.run(main())
print(sum("via cursor" in sql for sql in list_traced_sql()))
