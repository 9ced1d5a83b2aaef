"""Transactions that write, for which every pool must send BEGIN and COMMIT."""

from contextlib import closing
from functools import partial

from psycopg_pool import AsyncConnectionPool

from benchmarks.speed import workload
from benchmarks.speed.measure import (
    BARE,
    DEFAULT,
    NO_SLOWER_THAN_STOCK,
    OURS,
    PIPELINED_WRITE,
    STOCK,
    TUNED,
    Contender,
    build_target,
    register_comparison,
)
from benchmarks.speed.workload import ASYNCPG_SELECT, ASYNCPG_UPDATE, SELECT, UPDATE


def read_and_write(conn, key):
    conn.execute(SELECT, [key % 1000]).fetchone()
    conn.execute(UPDATE, [key % 1000])


async def async_read_and_write(conn, key):
    await conn.fetchrow(ASYNCPG_SELECT, key % 1000)
    await conn.execute(ASYNCPG_UPDATE, key % 1000)


@register_comparison("A small transaction, threads", build_target(1, DEFAULT))
def compare_threads(environment):
    engine_pool, bare = (
        workload.open_sqlalchemy_pool(environment),
        workload.connect_psycopg(environment),
    )

    def build_transactions(block):
        def work(count):
            for key in range(count):
                with block() as conn:
                    read_and_write(conn, key)

        return work

    def run_on_sqlalchemy(count):
        for key in range(count):
            with closing(engine_pool.connect()) as conn:
                read_and_write(conn.dbapi_connection, key)
                conn.commit()

    def run_on_bare(count):
        for key in range(count):
            with bare.transaction():
                read_and_write(bare, key)

    yield Contender(
        OURS, "poolwarden", build_transactions(workload.open_pool(environment).transaction)
    )
    yield Contender(
        DEFAULT,
        "psycopg_pool",
        build_transactions(workload.open_psycopg_pool(environment).connection),
    )
    yield Contender(DEFAULT, "SQLAlchemy", run_on_sqlalchemy)
    yield Contender(BARE, "Bare connection", run_on_bare)


@register_comparison("A small transaction, asyncpg", build_target(1, DEFAULT))
def compare_tasks(environment):
    ours, bare = workload.open_async_pool(environment), workload.connect_asyncpg(environment)

    async def run_on_ours(count):
        for key in range(count):
            async with ours.transaction() as conn:
                await async_read_and_write(conn, key)

    def build_peer_transactions(pool):
        async def work(count):
            for key in range(count):
                async with pool.acquire() as conn, conn.transaction():
                    await async_read_and_write(conn, key)

        return work

    async def run_on_bare(count):
        for key in range(count):
            async with bare.transaction():
                await async_read_and_write(bare, key)

    yield Contender(OURS, "poolwarden", run_on_ours)
    for kind, name in [(DEFAULT, "asyncpg's pool"), (TUNED, "asyncpg's pool, no reset")]:
        yield Contender(
            kind,
            name,
            build_peer_transactions(workload.open_asyncpg_pool(environment, tuned=kind == TUNED)),
        )
    yield Contender(BARE, "Bare connection", run_on_bare)


register_write = partial(register_comparison, latency_targets=[PIPELINED_WRITE])


def build_writes(begin):
    def work(count):
        for key in range(count):
            with begin() as conn:
                conn.execute(UPDATE, [key % 1000])

    return work


def build_async_writes(begin):
    async def work(count):
        for key in range(count):
            async with begin() as conn:
                await conn.execute(UPDATE, [key % 1000])

    return work


@register_write("Native: write transaction, psycopg", NO_SLOWER_THAN_STOCK)
def compare_psycopg_write(environment):
    ours, stock = workload.open_pool(environment), workload.open_psycopg_pool(environment)
    yield Contender(OURS, "poolwarden", build_writes(ours.transaction))
    yield Contender(STOCK, "psycopg_pool", build_writes(stock.connection))


@register_write("Native: write transaction, async psycopg", NO_SLOWER_THAN_STOCK)
def compare_async_psycopg_write(environment):
    ours = workload.open_async_pool(environment, on_asyncpg=False)
    stock = workload.open_psycopg_pool(environment, kind=AsyncConnectionPool)
    yield Contender(OURS, "poolwarden", build_async_writes(ours.transaction))
    yield Contender(STOCK, "psycopg_pool", build_async_writes(stock.connection))


@register_write("Native: write transaction, asyncpg", NO_SLOWER_THAN_STOCK)
def compare_asyncpg_write(environment):
    """The baseline has no reset, which would otherwise cost it a fourth round trip."""
    ours = workload.open_async_pool(environment)
    stock = workload.open_asyncpg_pool(environment, tuned=True)

    async def write_on_ours(count):
        for key in range(count):
            async with ours.transaction() as conn:
                await conn.execute(ASYNCPG_UPDATE, key % 1000)

    async def write_on_stock(count):
        for key in range(count):
            async with stock.acquire() as conn, conn.transaction():
                await conn.execute(ASYNCPG_UPDATE, key % 1000)

    yield Contender(OURS, "poolwarden", write_on_ours)
    yield Contender(STOCK, "asyncpg's pool, no reset", write_on_stock)
