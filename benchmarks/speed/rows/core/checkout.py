"""A checkout and its return, with no SQL: in a `with` block, and by two calls."""

from functools import partial
from operator import methodcaller

from psycopg_pool import AsyncConnectionPool

from benchmarks.speed import workload
from benchmarks.speed.measure import (
    DEFAULT,
    OURS,
    TUNED,
    TWICE_DEFAULT,
    Contender,
    register_comparison,
)


def build_scoped_checkouts(block):
    def work(count):
        for _ in range(count):
            with block():
                pass

    return work


def build_manual_checkouts(acquire, release):
    def work(count):
        for _ in range(count):
            release(acquire())

    return work


def build_async_scoped_checkouts(block):
    async def work(count):
        for _ in range(count):
            async with block():
                pass

    return work


def build_async_manual_checkouts(acquire, release):
    async def work(count):
        for _ in range(count):
            await release(await acquire())

    return work


def build_sqlalchemy_contenders(environment):
    for kind, name in [(DEFAULT, "SQLAlchemy"), (TUNED, "SQLAlchemy, no reset")]:
        pool = workload.open_sqlalchemy_pool(environment, tuned=kind == TUNED)
        yield Contender(kind, name, build_manual_checkouts(pool.connect, methodcaller("close")))


def open_async_pools(environment):
    """Every pool whose methods are `acquire` and `release`."""
    yield OURS, "poolwarden on psycopg", workload.open_async_pool(environment, on_asyncpg=False)
    yield OURS, "poolwarden on asyncpg", workload.open_async_pool(environment)
    yield DEFAULT, "asyncpg's pool", workload.open_asyncpg_pool(environment)
    yield TUNED, "asyncpg's pool, no reset", workload.open_asyncpg_pool(environment, tuned=True)


register_checkout = partial(register_comparison, has_latency_column=False)


@register_checkout("Checkout and return, threads", TWICE_DEFAULT)
def compare_threads(environment):
    yield Contender(
        OURS, "poolwarden", build_scoped_checkouts(workload.open_pool(environment).acquire)
    )
    yield Contender(
        DEFAULT,
        "psycopg_pool",
        build_scoped_checkouts(workload.open_psycopg_pool(environment).connection),
    )
    yield from build_sqlalchemy_contenders(environment)


@register_checkout("Checkout and return, asyncio", TWICE_DEFAULT)
def compare_tasks(environment):
    for kind, name, pool in open_async_pools(environment):
        yield Contender(kind, name, build_async_scoped_checkouts(pool.acquire))
    peer = workload.open_psycopg_pool(environment, kind=AsyncConnectionPool)
    yield Contender(DEFAULT, "psycopg_pool", build_async_scoped_checkouts(peer.connection))


@register_checkout("Manual checkout and return, threads", TWICE_DEFAULT)
def compare_manual_threads(environment):
    ours, peer = workload.open_pool(environment), workload.open_psycopg_pool(environment)
    yield Contender(OURS, "poolwarden", build_manual_checkouts(ours.acquire, ours.release))
    yield Contender(DEFAULT, "psycopg_pool", build_manual_checkouts(peer.getconn, peer.putconn))
    yield from build_sqlalchemy_contenders(environment)


@register_checkout("Manual checkout and return, asyncio", TWICE_DEFAULT)
def compare_manual_tasks(environment):
    for kind, name, pool in open_async_pools(environment):
        yield Contender(kind, name, build_async_manual_checkouts(pool.acquire, pool.release))
    peer = workload.open_psycopg_pool(environment, kind=AsyncConnectionPool)
    yield Contender(
        DEFAULT, "psycopg_pool", build_async_manual_checkouts(peer.getconn, peer.putconn)
    )
