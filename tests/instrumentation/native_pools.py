"""A program: checks every PostgreSQL driver's native pool under the agent in $AGENT.

Arguments: the database's URL, and when to start the agent ("first", or "after_use" of the
drivers through a pool). A failed check raises.
"""

import asyncio
import sys
from uuid import uuid4

from tests.instrumentation.agents import list_traced_sql, start_agent

URL, ORDER = sys.argv[1:]
LIBRARIES = ["psycopg", "psycopg2", "asyncpg"]
if ORDER == "first":
    start_agent(*LIBRARIES)

import pytest  # noqa: E402

from poolwarden import ConnectionReleased, TransactionError  # noqa: E402
from tests.contract.backends import BACKENDS  # noqa: E402
from tests.contract.facade import RUNTIMES, AnyPool  # noqa: E402
from tests.contract.session_state import STATE  # noqa: E402

POSTGRESQL_BACKENDS = [backend for backend in BACKENDS if backend.server == "postgres"]


def create_pool(backend):
    # A name that is reopened again and again would skip the catalog scan, and reset instead.
    options = {"name": uuid4().hex, "max_size": 1, "timeout": 60}
    return AnyPool(backend.pool_class(backend.source(URL), **options), backend)


async def check_isolation(pool):
    expected, call = await pool.query_one(STATE), RUNTIMES[pool.backend.runtime].call
    for method in (pool.acquire, pool.transaction):
        async with method() as conn:
            await conn.run("SET ROLE pg_monitor")
        assert await pool.query_one(STATE) == expected
        async with method() as conn:
            cursor = await conn.execute("SET app.tenant = 'acme'")
        assert await pool.query_one(STATE) == expected
    if "cursors" not in pool.backend.traits:
        return
    with pytest.raises(ConnectionReleased):
        await call(cursor.execute, "SET ROLE pg_monitor")
    enter = RUNTIMES[pool.backend.runtime].enter
    async with pool.acquire() as conn, enter(conn.raw.cursor) as cursor:
        await call(cursor.execute, "SET ROLE pg_monitor")
    assert await pool.query_one(STATE) == expected
    async with pool.acquire() as conn:
        cursor = await call(conn.raw.cursor().connection.cursor)
        await call(cursor.execute, "SET ROLE pg_monitor")
    assert await pool.query_one(STATE) == expected


async def check_transactions(pool):
    await pool.execute("DELETE FROM items")
    with pytest.raises(TransactionError):
        async with pool.transaction() as conn:
            await conn.run("INSERT INTO items VALUES (1)")
            with pytest.raises(Exception, match="division"):
                await conn.run("SELECT 1 / 0")
    async with pool.acquire() as conn, conn.transaction():
        await conn.run("INSERT INTO items VALUES (?)", 2)
    assert await pool.query("SELECT id FROM items") == [(2,)]


async def run_traced_statements(pool):
    """Run one statement three times by each method. Return the statements, by method."""
    methods = ["query", "query_one", "execute", "cursor", "connection"]
    name = pool.backend.name.replace("-", "_")
    statements = {method: f"SELECT 1 AS {name}_{method}_" for method in methods}
    reset_count = pool.now.counters.resets
    for _ in range(3):  # a repeat may take a cached cursor or prepared statement
        for method in methods[:3]:
            await getattr(pool, method)(statements[method])
        async with pool.acquire() as conn:
            await conn.run(statements["cursor"])
            await conn.execute(statements["connection"])
    assert pool.now.counters.resets == reset_count, "a plain read caused a reset"
    return statements


async def main():
    if ORDER != "first":
        for backend in POSTGRESQL_BACKENDS:
            pool = create_pool(backend)
            await run_traced_statements(pool)
            await pool.close()
        start_agent(*LIBRARIES)
    for backend in POSTGRESQL_BACKENDS:
        print(backend.name, flush=True)
        pool = create_pool(backend)
        await check_isolation(pool)
        await check_transactions(pool)
        statements = await run_traced_statements(pool)
        assert pool.closed == 0
        await pool.close()
        control = f"SELECT 1 AS control_{backend.name.replace('-', '_')}_"
        await run_without_pool(backend, control)
        traced = list_traced_sql()
        counts = {method: traced.count(sql) for method, sql in statements.items()}
        assert counts == dict.fromkeys(statements, 3 * traced.count(control)), counts
        print("traced:", traced.count(control), flush=True)


async def run_without_pool(backend, sql):
    """The agent must record as much through the pool as it does here."""
    driver = sys.modules[backend.driver]
    if backend.driver == "asyncpg":
        conn = await driver.connect(URL)
        await conn.fetch(sql)
        await conn.close()
    elif backend.runtime == "asyncio":
        async with await driver.AsyncConnection.connect(URL) as conn:
            await conn.cursor().execute(sql)
    else:
        conn = driver.connect(URL)
        conn.cursor().execute(sql)
        conn.close()


asyncio.run(main())
