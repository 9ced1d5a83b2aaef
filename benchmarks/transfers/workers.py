"""The ways to reach the database. Each has a pool of its own.

A worker's `transaction()` and `autocommit()` are async blocks that give `run(sql, params)`, which
returns one value. In a worker for threads they never suspend, and are run on a thread.
"""

import itertools
import re
from contextlib import asynccontextmanager
from functools import cached_property
from urllib.parse import urlsplit

from harness.runtimes import ASYNCIO, THREADS
from poolwarden import AsyncPool, Lane, Pool
from poolwarden.connections.coroutines import maybe_await

SIZE = 4
# Short enough that maintenance and the hung statement detector act within the run.
LIMITS = {
    "statement_timeout": 2,
    "idle_in_transaction_timeout": 5,
    "max_lifetime": 20,
    "idle_timeout": 3,
}
OPTIONS = {"max_size": SIZE, "timeout": 2, **LIMITS}
LANES = {"batch": Lane(max_size=2, statement_timeout=1)}  # only in the native pools

WORKERS: dict[str, type[Worker]] = {}


class Worker:
    runtime = THREADS
    convert_placeholders = staticmethod(str)  # with the driver's placeholders

    def __init_subclass__(cls, name: str) -> None:
        cls.name = name
        cls.is_async = cls.runtime is ASYNCIO
        WORKERS[name] = cls

    async def leak(self) -> None:
        """Acquire a connection and drop it, in the native pools."""


def replace_scheme(url: str, scheme: str) -> str:
    return urlsplit(url)._replace(scheme=scheme).geturl()


class Psycopg(Worker, name="psycopg"):
    def __init__(self, url: str, multiplex: bool | str) -> None:
        self.pool = Pool(url, **OPTIONS, lanes=LANES, multiplex=multiplex)

    @asynccontextmanager
    async def transaction(self):
        async def run(sql, params):
            return conn.execute(sql, params).fetchone()[0]

        with self.pool.transaction() as conn:
            yield run

    @asynccontextmanager
    async def autocommit(self, lane: str = "default"):
        async def run(sql, params):
            return (
                await maybe_await(
                    self.pool.lane(lane).query_one(self.convert_placeholders(sql), params)
                )
            )[0]

        yield run

    async def leak(self) -> None:
        conn = await maybe_await(self.pool.acquire())
        await maybe_await(conn.execute("BEGIN"))

    async def close(self) -> None:
        await maybe_await(self.pool.close())


class AsyncPsycopg(Psycopg, name="psycopg-async"):
    runtime = ASYNCIO
    scheme = "postgresql"

    def __init__(self, url: str, multiplex: bool | str) -> None:
        self.pool = AsyncPool(
            replace_scheme(url, self.scheme), **OPTIONS, lanes=LANES, multiplex=multiplex
        )

    @asynccontextmanager
    async def transaction(self):
        async with self.pool.transaction() as conn:
            yield lambda sql, params: self.run(conn, sql, params)

    async def run(self, conn, sql, params):
        return (await (await conn.execute(sql, params)).fetchone())[0]


def number_placeholders(sql: str) -> str:
    numbers = itertools.count(1)
    return re.sub("%s", lambda _: f"${next(numbers)}", sql)


class Asyncpg(AsyncPsycopg, name="asyncpg"):
    scheme = "postgresql+asyncpg"
    convert_placeholders = staticmethod(number_placeholders)

    async def run(self, conn, sql, params):
        return await conn.fetchval(number_placeholders(sql), *params)


ENGINE_OPTIONS = {
    "plugins": ["poolwarden"],
    "pool_size": SIZE,
    "max_overflow": 0,
    "pool_timeout": OPTIONS["timeout"],
}


class SQLAlchemy(Worker, name="sqlalchemy"):
    def __init__(self, url: str, multiplex: bool | str) -> None:
        from sqlalchemy import create_engine

        url = replace_scheme(url, "postgresql+psycopg")
        self.engine = create_engine(
            url, poolwarden=LIMITS | {"multiplex": multiplex}, **ENGINE_OPTIONS
        )

    def transaction(self):
        return self.open_block(self.engine)

    def autocommit(self, lane: str = "default"):
        return self.open_block(self.autocommitting)

    @cached_property
    def autocommitting(self):
        return self.engine.execution_options(isolation_level="AUTOCOMMIT")

    @asynccontextmanager
    async def open_block(self, engine):
        async def run(sql, params):
            return conn.exec_driver_sql(sql, params).scalar_one()

        with engine.begin() as conn:
            yield run

    async def close(self) -> None:
        await maybe_await(self.engine.dispose())


class AsyncSQLAlchemy(SQLAlchemy, name="sqlalchemy-async"):
    runtime = ASYNCIO

    def __init__(self, url: str, multiplex: bool | str) -> None:
        from sqlalchemy.ext.asyncio import create_async_engine

        url = replace_scheme(url, "postgresql+asyncpg")
        self.engine = create_async_engine(
            url, poolwarden=LIMITS | {"multiplex": multiplex}, **ENGINE_OPTIONS
        )

    @asynccontextmanager
    async def open_block(self, engine):
        async def run(sql, params):
            return (await conn.exec_driver_sql(number_placeholders(sql), params)).scalar_one()

        async with engine.begin() as conn:
            yield run


class Django(Worker, name="django"):
    def __init__(self, url: str, multiplex: bool | str) -> None:
        import django
        from django.conf import settings

        parts = urlsplit(url)
        database = {
            "ENGINE": "poolwarden.django.postgresql",
            "NAME": parts.path.lstrip("/"),
            "USER": parts.username,
            "HOST": parts.hostname,
            "PORT": parts.port,
            "OPTIONS": {"pool": OPTIONS | {"multiplex": multiplex}},
        }
        settings.configure(DATABASES={"default": database}, LOGGING_CONFIG=None)
        django.setup()

    @asynccontextmanager
    async def transaction(self):
        from django.db import transaction

        async with self.autocommit() as run:
            with transaction.atomic():
                yield run

    @asynccontextmanager
    async def autocommit(self, lane: str = "default"):
        from django.db import close_old_connections, connection

        async def run(sql, params):
            with connection.cursor() as cursor:
                cursor.execute(sql, params)
                return cursor.fetchone()[0]

        try:
            yield run
        finally:
            close_old_connections()  # as at the end of a request

    async def close(self) -> None:
        from django.db import connection

        connection.close_pool()
