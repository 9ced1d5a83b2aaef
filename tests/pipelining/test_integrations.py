"""The round trips of a request through each integration, directly and behind PgBouncer."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy

from harness.pgbouncer import PgBouncer
from poolwarden.connections.coroutines import run_sync
from tests.instrumentation.integrations import list_integrations
from tests.pipelining.gate import GatedRelay

pytestmark = pytest.mark.anyio

NAMES = [integration.name for integration in list_integrations("postgresql://")]


@pytest.fixture(scope="module")
def bouncer(postgres):
    with PgBouncer(postgres, default_pool_size=2) as bouncer:
        yield bouncer


@contextlib.asynccontextmanager
async def open_integration(name, url):
    """Yield the integration, and a function that runs a coroutine on its runtime."""
    integration = next(each for each in list_integrations(url) if each.name == name)
    with ThreadPoolExecutor(1) as thread:  # Django's connection belongs to one thread

        async def run(steps):
            if integration.is_async:
                return await steps
            return await asyncio.wrap_future(thread.submit(run_sync, steps))

        await run(integration.open())
        try:
            yield integration, run
        finally:
            await run(integration.close())


async def insert_row(integration):
    async with integration.borrow(), integration.begin():
        await integration.execute("INSERT INTO items SELECT count(*) FROM items")


async def read_value(integration):
    async with integration.borrow():
        return (await integration.execute("SELECT 42"))[0][0]


@pytest.fixture
def items(admin):
    admin.execute("CREATE TABLE items (id integer PRIMARY KEY)")
    return lambda: admin.execute("SELECT count(*) FROM items").fetchone()[0]


@pytest.mark.parametrize("name", [name for name in NAMES if "SQLAlchemy" in name])
async def test_sqlalchemy_read_takes_one_round_trip(name, gate, pg_url):
    async with open_integration(name, gate.route(pg_url)) as (integration, run):
        await run(read_value(integration))
        await gate.drain_replies()
        assert await gate.run_in_flights(run(read_value(integration)), 1) == 42
        gate.release_replies(keep_holding=False)


@pytest.mark.parametrize("name", NAMES)
async def test_write_transaction_takes_two_round_trips(name, gate, pg_url, items):
    async with open_integration(name, gate.route(pg_url)) as (integration, run):
        await run(insert_row(integration))
        await gate.run_in_flights(run(insert_row(integration)), 1, 1)
        gate.release_replies(keep_holding=False)
    assert items() == 2


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith(("SQLA", "Django"))])
async def test_write_transaction_behind_pgbouncer_takes_two_round_trips(
    name, bouncer, pg_database, items
):
    with GatedRelay(bouncer.port) as gate:
        async with open_integration(name, gate.route(bouncer.url(pg_database))) as (each, run):
            await run(insert_row(each))
            await gate.run_in_flights(run(insert_row(each)), 1, 1)
            gate.release_replies(keep_holding=False)
    assert items() == 2


@pytest.fixture
def pooled_engine(bouncer, pg_database):
    url = bouncer.url(pg_database).replace("://", "+psycopg2://")
    yield (engine := sqlalchemy.create_engine(url, plugins=["poolwarden"]))
    engine.dispose()


def test_psycopg2_statement_after_failed_merged_commit_is_in_a_transaction(pooled_engine, admin):
    admin.execute("CREATE TABLE items (id integer UNIQUE DEFERRABLE INITIALLY DEFERRED)")
    with pooled_engine.connect() as conn:
        conn.exec_driver_sql("INSERT INTO items VALUES (1), (1)")
        with pytest.raises(sqlalchemy.exc.IntegrityError):
            conn.commit()
        conn.rollback()
        conn.exec_driver_sql("INSERT INTO items VALUES (2)")
        conn.rollback()
    assert admin.execute("SELECT * FROM items").fetchall() == []


def test_psycopg2_large_object_ends_with_a_commit_behind_pgbouncer(pooled_engine, items):
    with contextlib.closing(pooled_engine.raw_connection()) as conn:
        large_object, cursor = conn.dbapi_connection.lobject(), conn.cursor()
        cursor.execute("INSERT INTO items VALUES (1)")
        conn.commit()
        cursor.execute("INSERT INTO items VALUES (2)")
        del large_object
        conn.commit()
    assert items() == 2
