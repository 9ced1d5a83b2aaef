"""One interface to every integration, each with a pool of one connection.

All methods are coroutines. Those of a blocking integration never suspend, and need no event loop.
"""

from contextlib import AsyncExitStack, asynccontextmanager
from urllib.parse import urlsplit

import sqlalchemy
from django.core import signals
from django.db import connections, transaction
from sqlalchemy.ext.asyncio import create_async_engine

from harness.django_setup import set_up_django
from poolwarden import AsyncPool, Pool
from poolwarden.connections.coroutines import maybe_await
from poolwarden.psycopg_pool import AsyncConnectionPool, ConnectionPool


class Integration:
    """`borrow` sets `conn`, which `execute` and `begin` then use."""

    def __init__(self, url, driver, *, is_async):
        self.name = f"{type(self).__name__} {driver} {'async' if is_async else 'sync'}"
        self.url, self.driver, self.is_async = url, driver, is_async
        self.driver_url = url.replace("postgresql", f"postgresql+{driver}", 1)
        self.pool = self.conn = None

    @asynccontextmanager
    async def enter(self, manager):
        async with AsyncExitStack() as stack:
            if self.is_async:
                yield await stack.enter_async_context(manager)
            else:
                yield stack.enter_context(manager)

    @asynccontextmanager
    async def borrow(self):
        async with self.enter(self.create_checkout()) as self.conn:
            yield

    def begin(self):
        return self.enter(self.conn.transaction())

    async def execute(self, sql):
        cursor = self.conn.cursor()
        await maybe_await(cursor.execute(sql))
        return await maybe_await(cursor.fetchall()) if cursor.description else []

    async def execute_alone(self, sql):
        """Run `sql` outside a block, and leave no transaction open."""
        return await self.execute(sql)

    async def close(self):
        await maybe_await(self.pool.close())


class ImplicitTransactions(Integration):
    async def execute_alone(self, sql):
        try:
            rows = await self.execute(sql)
        except Exception:
            await maybe_await(self.conn.rollback())
            raise
        await maybe_await(self.conn.commit())
        return rows


class Native(Integration):
    async def open(self):
        pool_class = AsyncPool if self.is_async else Pool
        self.pool = pool_class(self.driver_url, max_size=1, timeout=60, validation_timeout=30)

    def create_checkout(self):
        return self.pool.acquire()

    async def execute(self, sql):
        return await (self.conn.fetch(sql) if self.driver == "asyncpg" else super().execute(sql))


class PsycopgPool(ImplicitTransactions):
    async def open(self):
        pool_class = AsyncConnectionPool if self.is_async else ConnectionPool
        self.pool = pool_class(self.url, min_size=1, max_size=1, open=False)
        await maybe_await(self.pool.open())

    def create_checkout(self):
        return self.pool.connection()


class SQLAlchemy(ImplicitTransactions):
    async def open(self):
        create = create_async_engine if self.is_async else sqlalchemy.create_engine
        self.pool = create(f"{self.driver_url}?plugin=poolwarden", pool_size=1, max_overflow=0)

    def create_checkout(self):
        return self.pool.connect()

    def begin(self):
        return self.enter(self.conn.begin())

    async def execute(self, sql):
        result = await maybe_await(self.conn.exec_driver_sql(sql))
        return result.all() if result.returns_rows else []

    async def close(self):
        await maybe_await(self.pool.dispose())


class Django(Integration):
    async def open(self):
        set_up_django()
        parts = urlsplit(self.url)
        database = {"NAME": parts.path[1:], "USER": parts.username, "HOST": parts.hostname}
        database |= {"PORT": parts.port, "ENGINE": "poolwarden.django.postgresql"}
        database["OPTIONS"] = {"pool": {"min_size": 1, "max_size": 1}}
        connections.settings.update(connections.configure_settings({"default": database}))
        connections["default"] = self.conn = connections.create_connection("default")

    @asynccontextmanager
    async def borrow(self):
        signals.request_started.send(None)
        try:
            yield
        finally:
            signals.request_finished.send(None)

    def begin(self):
        return self.enter(transaction.atomic())

    async def close(self):
        self.conn.close()
        self.conn.close_pool()


def list_integrations(url):
    drivers = [("psycopg", False), ("psycopg", True), ("psycopg2", False), ("asyncpg", True)]
    return [
        *(Native(url, driver, is_async=is_async) for driver, is_async in drivers),
        *(SQLAlchemy(url, driver, is_async=is_async) for driver, is_async in drivers),
        *(PsycopgPool(url, "psycopg", is_async=is_async) for is_async in (False, True)),
        Django(url, "psycopg", is_async=False),
    ]
