"""Each pool behind one interface. On threads its coroutines never suspend."""

from collections.abc import Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from urllib.parse import urlsplit

import asyncpg
import psycopg_pool
import sqlalchemy

import poolwarden
from harness.runtimes import ASYNCIO, THREADS
from poolwarden.connections.coroutines import maybe_await

TIMEOUT = 2


@dataclass
class Settings:
    """The options that a row may set. Every other option keeps the pool's default."""

    size: int = 5
    min_size: int | None = None  # the size, if not given
    timeout: float = TIMEOUT
    lifetime: float | None = None
    password: Callable[[], str] | None = None
    lanes: dict | None = None  # poolwarden only
    leak_threshold: float | None = None  # poolwarden only

    def __post_init__(self) -> None:
        self.min_size = self.min_size or self.size


def omit_none(**options) -> dict:
    return {name: value for name, value in options.items() if value is not None}


class Contender:
    title: str
    runtime = THREADS
    is_ours = False

    def __init__(self, url: str, settings: Settings) -> None:
        self.url, self.settings = url, settings

    def open_block(self):
        """The pool's own `with` block for a checkout."""
        raise NotImplementedError

    def lane(self, name: str) -> Contender:
        return self

    async def run(self, conn, sql: str):
        """Return the first value of the result, if there is one."""
        cursor = await maybe_await(conn.execute(sql))
        return (await maybe_await(cursor.fetchone()))[0] if cursor.description else None

    async def acquire_pinned(self):
        """Acquire a connection that multiplexing cannot reassign."""
        await self.run(conn := await self.acquire(), "SELECT pg_backend_pid()")
        return conn

    async def resize(self, size: int) -> None:
        await maybe_await(self.pool.resize(min_size=size, max_size=size))

    async def request(self, sql: str = "SELECT 1"):
        async with self.checkout() as conn:
            return await self.run(conn, sql)

    def checkout(self):
        return (
            adapt_context_manager(self.open_block())
            if self.runtime is THREADS
            else self.open_block()
        )

    def transaction(self):
        return self.checkout()  # psycopg_pool's block is one, and so is SQLAlchemy's


@asynccontextmanager
async def adapt_context_manager(block):
    with block as value:
        yield value


class PoolwardenThreads(Contender):
    title = "poolwarden, threads"
    is_ours = True
    pool_class = poolwarden.Pool
    scheme = "postgresql"

    async def open(self) -> None:
        settings = self.settings
        self.pool = self.pool_class(
            urlsplit(self.url)._replace(scheme=self.scheme).geturl(),
            min_size=settings.min_size,
            max_size=settings.size,
            timeout=settings.timeout,
            **omit_none(max_lifetime=settings.lifetime, password=settings.password),
            **omit_none(lanes=settings.lanes, leak_threshold=settings.leak_threshold),
        )
        await maybe_await(self.pool.open())

    def lane(self, name: str) -> Contender:
        view = type(self)(self.url, self.settings)
        view.pool = self.pool.lane(name)
        return view

    def open_block(self):
        return self.pool.acquire()

    def transaction(self):
        block = self.pool.transaction()
        return adapt_context_manager(block) if self.runtime is THREADS else block

    async def acquire(self):
        return await maybe_await(self.pool.acquire())

    async def release(self, conn) -> None:
        await maybe_await(self.pool.release(conn))


class PoolwardenAsyncio(PoolwardenThreads):
    title = "poolwarden, asyncio"
    runtime = ASYNCIO
    pool_class = poolwarden.AsyncPool


class PoolwardenAsyncpg(PoolwardenAsyncio):
    title = "poolwarden, asyncpg"
    scheme = "postgresql+asyncpg"

    async def run(self, conn, sql: str):
        return await conn.fetchval(sql)


class PsycopgPool(Contender):
    title = "psycopg_pool"
    pool_class = psycopg_pool.ConnectionPool

    async def open(self) -> None:
        settings, password = self.settings, self.settings.password
        self.pool = self.pool_class(
            self.url,
            min_size=settings.min_size,
            max_size=settings.size,
            timeout=settings.timeout,
            open=False,
            **omit_none(max_lifetime=settings.lifetime),
            **omit_none(kwargs=password and (lambda: {"password": password()})),
        )
        await maybe_await(self.pool.open(wait=True, timeout=settings.timeout))

    def open_block(self):
        return self.pool.connection()

    async def acquire(self):
        return await maybe_await(self.pool.getconn())

    async def release(self, conn) -> None:
        await maybe_await(self.pool.putconn(conn))


class AsyncPsycopgPool(PsycopgPool):
    title = "psycopg_pool, asyncio"
    runtime = ASYNCIO
    pool_class = psycopg_pool.AsyncConnectionPool


class SQLAlchemy(Contender):
    title = "SQLAlchemy"

    async def open(self) -> None:
        settings = self.settings
        self.pool = sqlalchemy.create_engine(
            urlsplit(self.url)._replace(scheme="postgresql+psycopg").geturl(),
            pool_size=settings.min_size,
            max_overflow=settings.size - settings.min_size,
            pool_timeout=settings.timeout,
            **omit_none(pool_recycle=settings.lifetime),
        )
        if password := settings.password:

            @sqlalchemy.event.listens_for(self.pool, "do_connect")
            def set_password(dialect, record, args, params) -> None:
                params["password"] = password()

        for conn in [self.pool.connect() for _ in range(settings.min_size)]:
            conn.close()

    def open_block(self):
        return self.pool.begin()

    async def run(self, conn, sql: str):
        result = conn.exec_driver_sql(sql)
        return result.scalar() if result.returns_rows else None

    async def acquire(self):
        return self.pool.connect()

    async def release(self, conn) -> None:
        conn.close()


class Asyncpg(Contender):
    title = "asyncpg"
    runtime = ASYNCIO
    run = PoolwardenAsyncpg.run

    async def open(self) -> None:
        settings = self.settings
        self.pool = await asyncpg.create_pool(
            self.url, min_size=settings.min_size, max_size=settings.size, password=settings.password
        )

    def open_block(self):
        return self.pool.acquire(timeout=self.settings.timeout)

    @asynccontextmanager
    async def transaction(self):
        async with self.open_block() as conn, conn.transaction():
            yield conn

    async def acquire(self):
        return await self.open_block()

    async def release(self, conn) -> None:
        await self.pool.release(conn)


CONTENDERS = [
    *(PoolwardenThreads, PoolwardenAsyncio, PoolwardenAsyncpg),
    *(PsycopgPool, AsyncPsycopgPool, SQLAlchemy, Asyncpg),
]
