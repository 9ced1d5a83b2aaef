"""The round trips of a request through `poolwarden.asyncpg`."""

import pytest

from poolwarden.asyncpg import create_pool

pytestmark = pytest.mark.anyio


@pytest.fixture
async def drop_in(gate, pg_url, admin):
    admin.execute("CREATE TABLE items (id integer PRIMARY KEY)")
    async with create_pool(gate.route(pg_url), min_size=1, max_size=1) as pool:
        yield pool
        gate.release_replies(keep_holding=False)


async def test_query_takes_one_round_trip_without_a_reset(drop_in, gate):
    await drop_in.fetchval("SELECT 42")
    assert await gate.run_in_flights(drop_in.fetchval("SELECT 42"), 1) == 42


async def test_write_transaction_takes_two_round_trips(drop_in, gate, admin):
    async def insert_row():
        async with drop_in.acquire() as connection, connection.transaction():
            await connection.execute("INSERT INTO items SELECT count(*) FROM items")

    await insert_row()
    await gate.run_in_flights(insert_row(), 1, 1)
    assert admin.execute("SELECT count(*) FROM items").fetchone() == (2,)
