"""What counts as a response from the server, and as time spent waiting for one."""

import asyncio
import io
import time

import pytest

from harness.pgbouncer import PgBouncer
from tests.contract.backends import only
from tests.faults.validation import expire_validation

DELAY = 0.5  # well over the statement_timeout below


@pytest.fixture
def timed_pool(db, postgres, pg_database):
    """Behind a pooler, the pool itself enforces statement_timeout."""
    with PgBouncer(postgres) as bouncer:
        yield db.pool(bouncer.url(pg_database), max_size=1, statement_timeout=0.25)


class SlowSource(io.StringIO):
    def read(self, size):
        time.sleep(0 if self.tell() else DELAY)
        return super().read(size)


@only("postgres", "-psycopg")  # psycopg's COPY returns to the caller between calls
async def test_time_in_a_copy_source_is_not_statement_time(db, timed_pool):
    async def generate_rows():
        yield b"1\ta\n"
        await asyncio.sleep(DELAY)
        yield b"2\tb\n"

    async with timed_pool.acquire() as conn:
        if db.backend.driver == "asyncpg":
            await conn.raw.copy_to_table("items", source=generate_rows())
        else:
            await db.call(conn.raw.cursor().copy_from, SlowSource("1\ta\n2\tb\n"), "items")
    assert (db.ids(), timed_pool.closed) == ([1, 2], 0)


@only("postgres", "-psycopg")
async def test_time_in_a_copy_sink_is_not_statement_time(db, timed_pool):
    chunks = []

    class SlowFile(io.TextIOBase):
        def write(self, text):
            time.sleep(DELAY)
            chunks.append(text.encode())

    async def write_slowly(data):
        await asyncio.sleep(DELAY)
        chunks.append(bytes(data))

    async with timed_pool.acquire() as conn:
        if db.backend.driver == "asyncpg":
            await conn.raw.copy_from_query("SELECT 1", output=write_slowly)
        else:
            await db.call(conn.raw.cursor().copy_expert, "COPY (SELECT 1) TO STDOUT", SlowFile())
    assert await timed_pool.value("SELECT 1") == 1
    assert (chunks, timed_pool.closed) == ([b"1\n"], 0)


@only("postgres")
async def test_client_side_error_does_not_postpone_validation(db, relay):
    pool = db.pool(relay.route(db.url), max_size=1, validation_timeout=0.3, timeout=20)
    async with pool.acquire() as conn:
        await conn.run("SELECT ?::int", 1)
        expire_validation(pool)
        with pytest.raises(Exception, match=r"adapt|invalid input"):
            await conn.run("SELECT ?::int", object())
    relay.stall_existing()
    assert await asyncio.wait_for(pool.value("SELECT 1"), 10) == 1
