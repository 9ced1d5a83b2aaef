"""The table and statements that every row uses, and every pool at a given size."""

import asyncpg
import psycopg
import psycopg_pool
import sqlalchemy

from benchmarks.speed.environment import Environment
from poolwarden import AsyncPool, Pool

SELECT = "SELECT id, owner, balance FROM accounts WHERE id = %s"
UPDATE = "UPDATE accounts SET balance = balance + 1 WHERE id = %s"
ASYNCPG_SELECT, ASYNCPG_UPDATE = SELECT % "$1", UPDATE % "$1"


def add_driver(url: str, driver: str) -> str:
    return url.replace("://", f"+{driver}://", 1)


def open_pool(environment: Environment, size: int = 1, **options):
    return environment.enter(Pool(environment.url, min_size=size, max_size=size, **options))


def open_async_pool(environment: Environment, size: int = 1, *, on_asyncpg: bool = True, **options):
    url = add_driver(environment.url, "asyncpg") if on_asyncpg else environment.url
    return environment.enter(AsyncPool(url, min_size=size, max_size=size, **options))


def open_psycopg_pool(
    environment: Environment, size: int = 1, *, tuned=False, kind=psycopg_pool.ConnectionPool
):
    """Tuned: in autocommit."""
    pool = environment.enter(
        kind(environment.url, min_size=size, kwargs={"autocommit": tuned}, open=False)
    )
    environment.resolve(pool.wait())
    return pool


def open_sqlalchemy_pool(environment: Environment, size: int = 1, *, tuned=False):
    """The engine's pool alone, which spares it the SQL layer. Tuned: autocommit and no reset."""
    options = {"isolation_level": "AUTOCOMMIT", "pool_reset_on_return": None} if tuned else {}
    engine = sqlalchemy.create_engine(
        add_driver(environment.url, "psycopg"), pool_size=size, max_overflow=0, **options
    )
    environment.callback(engine.dispose)
    return engine.pool


def open_asyncpg_pool(environment: Environment, size: int = 1, *, tuned=False):
    """Tuned: no reset."""

    async def no_reset(conn):
        pass

    async def create():
        reset = no_reset if tuned else None
        return await asyncpg.create_pool(environment.url, min_size=size, max_size=size, reset=reset)

    return environment.enter(environment.resolve(create()))


def connect_psycopg(environment: Environment):
    return environment.enter(psycopg.connect(environment.url, autocommit=True))


def connect_asyncpg(environment: Environment):
    conn = environment.resolve(asyncpg.connect(environment.url))
    environment.callback(lambda: environment.resolve(conn.close()))
    return conn
