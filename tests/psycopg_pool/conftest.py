"""Each test runs on the blocking and the async pool, through `await maybe_await(...)`."""

import asyncio
import contextlib

import psycopg_pool
import pytest

import poolwarden.psycopg_pool
from poolwarden.adapter_api.extension import maybe_await


class PoolDriver:
    """Creates pools of one library and runtime, and hides the runtime from the test."""

    def __init__(self, library, is_async, url):
        self.library, self.is_async, self.url = library, is_async, url
        self.pools = []

    def get_pool_class(self, name="ConnectionPool"):
        return getattr(self.library, "Async" * self.is_async + name)

    def create_pool(self, conninfo=None, class_name="ConnectionPool", **options):
        self.pools.append(
            self.get_pool_class(class_name)(conninfo or self.url, open=False, **options)
        )
        return self.pools[-1]

    async def open_pool(self, conninfo=None, **options):
        pool = self.create_pool(
            conninfo, **{"min_size": 0 if "class_name" in options else 1} | options
        )
        await maybe_await(pool.open(wait=True))
        return pool

    @contextlib.asynccontextmanager
    async def enter(self, manager):
        async with contextlib.AsyncExitStack() as stack:
            enter = stack.enter_async_context if self.is_async else stack.enter_context
            yield await maybe_await(enter(manager))

    async def fetch_value(self, conn, sql):
        return (await maybe_await((await maybe_await(conn.execute(sql))).fetchone()))[0]

    async def query_pool(self, pool, sql):
        async with self.enter(pool.connection()) as conn:
            return await self.fetch_value(conn, sql)

    def adapt_callback(self, function):
        """A coroutine function, as a callback of this runtime."""

        def blocking(argument):
            with contextlib.suppress(StopIteration):
                function(argument).send(None)

        return function if self.is_async else blocking

    def start_task(self, call):
        return asyncio.ensure_future(call() if self.is_async else asyncio.to_thread(call))


@contextlib.asynccontextmanager
async def create_driver(library, runtime, url):
    pool_driver = PoolDriver(library, runtime == "async", url)
    yield pool_driver
    for pool in pool_driver.pools:
        await maybe_await(pool.close())


@pytest.fixture(params=["blocking", "async"])
def runtime(request):
    return request.param


@pytest.fixture
async def drop_in(runtime, pg_url):
    async with create_driver(poolwarden.psycopg_pool, runtime, pg_url) as pool_driver:
        yield pool_driver


@pytest.fixture(params=[poolwarden.psycopg_pool, psycopg_pool], ids=["ours", "stock"])
async def driver(request, runtime, postgres):
    """The stock pool runs the test too, which proves that it describes the stock behaviour."""
    async with create_driver(request.param, runtime, postgres.url()) as pool_driver:
        yield pool_driver
