"""Each driver through the pool's proxy, beside its bare connection: one row, and 100,000."""

import gc
import time
from functools import partial

from benchmarks.speed.drivers import DRIVERS
from benchmarks.speed.measure import (
    BARE,
    OURS,
    Contender,
    build_target,
    build_tolerance,
    register_comparison,
)
from benchmarks.speed.workload import SELECT
from poolwarden.connections.coroutines import maybe_await

LARGE_SELECT = "SELECT a.id, b.id FROM accounts a, accounts b WHERE b.id < 100"
FETCH_SIZE = 1000


def select_row(conn, sql):
    cursor = conn.cursor()
    cursor.execute(sql, [7])
    cursor.fetchone()
    cursor.close()


async def async_select_row(conn, sql):
    async with conn.cursor() as cursor:
        await cursor.execute(sql, [7])
        await cursor.fetchone()


def compare_one_select(driver, environment):
    pool, bare = driver.open_pool_and_connection(environment)
    sql = SELECT % driver.placeholder

    def query_one(count):
        for _ in range(count):
            pool.query_one(sql, [7])

    def acquire(count):
        for _ in range(count):
            with pool.acquire() as conn:
                select_row(conn, sql)

    def select_unpooled(count):
        for _ in range(count):
            select_row(bare, sql)

    async def async_query_one(count):
        for _ in range(count):
            await pool.query_one(sql, [7])

    async def async_acquire(count):
        for _ in range(count):
            async with pool.acquire() as conn:
                await async_select_row(conn, sql)

    async def async_select_unpooled(count):
        for _ in range(count):
            await async_select_row(bare, sql)

    is_async = driver.is_async
    yield Contender(OURS, "poolwarden, query_one", async_query_one if is_async else query_one)
    yield Contender(OURS, "poolwarden, with acquire()", async_acquire if is_async else acquire)
    yield Contender(BARE, "Bare connection", async_select_unpooled if is_async else select_unpooled)


def fetchall(cursor):
    cursor.fetchall()


def fetchmany(cursor):
    while cursor.fetchmany(FETCH_SIZE):
        pass


def iterate(cursor):
    for _ in cursor:
        pass


def fetchone(cursor):
    while cursor.fetchone():
        pass


async def async_fetchall(cursor):
    await cursor.fetchall()


async def async_iterate(cursor):
    async for _ in cursor:
        pass


def build_reader(consume):
    def read(conn):
        cursor = conn.cursor()
        cursor.execute(LARGE_SELECT)
        consume(cursor)
        cursor.close()

    return read


def build_async_reader(consume):
    async def read(conn):
        async with conn.cursor() as cursor:
            await cursor.execute(LARGE_SELECT)
            await consume(cursor)

    return read


def read_named_cursor(conn):
    with conn.transaction(), conn.cursor("large") as cursor:
        iterate(cursor.execute(LARGE_SELECT))


def copy_rows(conn):
    with conn.cursor().copy(f"COPY ({LARGE_SELECT}) TO STDOUT") as copy:
        iterate(copy.rows())


async def read_asyncpg_cursor(conn):
    async with conn.transaction():
        await async_iterate(conn.cursor(LARGE_SELECT, prefetch=FETCH_SIZE))


def compare_large_result(driver, read, environment):
    pool, bare = driver.open_pool_and_connection(environment)
    conn = environment.resolve(pool.acquire(statement_timeout=None))
    environment.callback(lambda: environment.resolve(pool.release(conn)))

    def build_work(connection):
        async def work(count):
            gc.collect()  # or a full collection would fall in every second batch
            started_at = time.perf_counter()
            for _ in range(count):
                await maybe_await(read(connection))
            return time.perf_counter() - started_at

        return work

    yield Contender(OURS, "poolwarden", build_work(conn))
    yield Contender(BARE, "Bare connection", build_work(bare))


READS = {
    "psycopg": {
        "fetchall": build_reader(fetchall),
        "fetchmany": build_reader(fetchmany),
        "iteration": build_reader(iterate),
        "fetchone": build_reader(fetchone),
        "named cursor": read_named_cursor,
        "COPY": copy_rows,
    },
    "async psycopg": {"iteration": build_async_reader(async_iterate)},
    "asyncpg": {"fetch": lambda conn: conn.fetch(LARGE_SELECT), "cursor": read_asyncpg_cursor},
    "psycopg2": {"fetchall": build_reader(fetchall), "iteration": build_reader(iterate)},
    "PyMySQL": {"iteration": build_reader(iterate)},
    "asyncmy": {"fetchall": build_async_reader(async_fetchall)},
    "sqlite3": {"fetchall": build_reader(fetchall), "iteration": build_reader(iterate)},
    "aiosqlite": {"iteration": build_async_reader(async_iterate)},
}

ROW_AT_A_TIME = {("psycopg", "fetchone"), ("psycopg", "COPY"), ("sqlite3", "iteration")}

for name, driver in DRIVERS.items():
    register = partial(register_comparison, has_latency_column="sqlite" not in name)
    if name not in ("psycopg", "asyncpg"):  # the core group compares them with other pools too
        register(f"One select on {name}", build_tolerance(15))(partial(compare_one_select, driver))
    for method, read in READS[name].items():
        target = build_target(0.9, BARE) if (name, method) in ROW_AT_A_TIME else build_tolerance(3)
        register(f"100,000 rows on {name}, {method}", target, round_count=6, setup_count=1)(
            partial(compare_large_result, driver, read)
        )
