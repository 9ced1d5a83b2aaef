"""TLS puts a buffer between the socket and the driver, and a second transport under asyncpg."""

import asyncio

import asyncpg
import pytest

from harness.postgres import Postgres
from poolwarden import AsyncPool
from tests.contract.backends import only
from tests.pipelining.test_native import read_and_roll_back, write

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def tls_url():
    with Postgres(tls=True) as server:
        server.execute("CREATE TABLE items (id integer)")
        yield server.url(sslmode="require")


@only("postgres")
async def test_replies_over_tls_reach_their_own_callers(db, tls_url):
    pool = db.pool(tls_url, max_size=1)
    await pool.execute("DELETE FROM items")
    for index, size in enumerate([1, 8100, 8192, 16300, 16384, 100_000] * 3):
        assert await read_and_roll_back(pool, f"SELECT repeat('x', {size})") == "x" * size
        assert await read_and_roll_back(pool, f"SELECT {index}") == index
        await write(pool)
        assert await pool.value("SELECT count(*) FROM items") == index + 1
    assert pool.closed == 0


@pytest.mark.parametrize("iteration_count", range(4))
async def test_request_during_connection_loss_fails_instead_of_hanging(tls_url, iteration_count):
    """asyncio selects the protocol to notify one loop iteration before it notifies it."""
    url = tls_url.replace("postgresql:", "postgresql+asyncpg:")
    async with AsyncPool(url, max_size=1) as pool:
        with pytest.raises((asyncpg.InterfaceError, asyncpg.PostgresConnectionError)):
            async with pool.acquire() as conn:
                transaction = conn.transaction()
                await transaction.start()
                await conn.fetchval("SELECT 1")
                [entry] = pool._runtime.state_machine.slots
                entry.connection.raw._transport.abort()
                for _ in range(iteration_count):
                    await asyncio.sleep(0)
                async with asyncio.timeout(5):
                    await transaction.rollback()
                    await conn.fetchval("SELECT 2")
        assert await pool.query_one("SELECT 3") == (3,)
