"""With default options, each integration is served by the second address if the first is silent."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from sqlalchemy import create_engine, text
from sqlalchemy.ext.asyncio import create_async_engine

from harness.server import HOST
from poolwarden.adapter_api.addresses import connect_through_asyncpg, connect_through_libpq
from poolwarden.adapter_api.extension import run_sync
from poolwarden.asyncpg import create_pool
from poolwarden.psycopg_pool import AsyncConnectionPool, ConnectionPool


def test_second_address_serves_every_integration(postgres, relay):
    relay.stall()
    url = f"postgresql://postgres@{HOST}:{relay.port},{HOST}:{postgres.port}/postgres"
    keywords = {"host": f"{HOST},{HOST}", "port": f"{relay.port},{postgres.port}"}
    engine_url = f"://postgres@/postgres?host={HOST}:{relay.port}&host={HOST}:{postgres.port}"

    def query_psycopg_pool():  # with keywords, as Django passes them
        with (
            ConnectionPool("user=postgres", kwargs=keywords, min_size=1, timeout=20) as pool,
            pool.connection() as conn,
        ):
            return conn.execute("SELECT 1").fetchone()[0]

    async def query_async_psycopg_pool():
        async with AsyncConnectionPool(url, min_size=1) as pool, pool.connection() as conn:
            return (await (await conn.execute("SELECT 1")).fetchone())[0]

    async def query_asyncpg():
        async with create_pool(url, min_size=1) as pool:
            return await pool.fetchval("SELECT 1")

    def query_engine(driver):
        engine = create_engine(f"postgresql+{driver}{engine_url}", plugins=["poolwarden"])
        with engine.connect() as connection:
            value = connection.scalar(text("SELECT 1"))
        engine.dispose()
        return value

    async def query_async_engine(driver):
        engine = create_async_engine(f"postgresql+{driver}{engine_url}", plugins=["poolwarden"])
        async with engine.connect() as connection:
            value = await connection.scalar(text("SELECT 1"))
        await engine.dispose()
        return value

    # Each waits 2 s for the first address, so they run concurrently.
    with ThreadPoolExecutor(7) as executor:
        futures = [
            executor.submit(query_psycopg_pool),
            executor.submit(query_engine, "psycopg"),
            executor.submit(query_engine, "psycopg2"),
            executor.submit(asyncio.run, query_async_psycopg_pool()),
            executor.submit(asyncio.run, query_asyncpg()),
            executor.submit(asyncio.run, query_async_engine("psycopg")),
            executor.submit(asyncio.run, query_async_engine("asyncpg")),
        ]
    assert [future.result() for future in futures] == [1] * 7
    assert relay.accepted >= 7


def test_last_attempt_has_the_program_arguments():
    def list_calls(wrapper, *args, **kwargs):
        calls = []

        def connect(*args, **kwargs):
            calls.append((*args, kwargs))
            if (args, kwargs) != expected_last:
                raise TimeoutError

        expected_last = args, kwargs
        run_sync(wrapper(connect, *args, **kwargs))
        return calls[:-1]

    assert list_calls(connect_through_libpq, "host=a,b") == [("host=a,b", {"connect_timeout": 2})]
    assert list_calls(connect_through_libpq, "host=a,b connect_timeout=9") == []
    assert list_calls(connect_through_libpq, "host=a password=b,c") == []
    assert list_calls(connect_through_asyncpg, "postgres://u:b,c@a/db") == []
    assert list_calls(connect_through_asyncpg, "postgres://a,b/db", timeout=10) == [
        ("postgres://a,b/db", {"timeout": 5}),
        ("postgres://b/db", {"timeout": 5}),
    ]
