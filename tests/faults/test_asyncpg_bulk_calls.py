"""asyncpg's executemany() and COPY end, and free their slot, after a loss or a cancellation."""

import asyncio
import itertools

import asyncpg
import pytest

from harness.waiting import await_until
from poolwarden import AsyncPool

pytestmark = pytest.mark.anyio

INSERT = "INSERT INTO notes VALUES ($1)"
TEXT = "x" * 10_000
TRIGGER = """
CREATE TABLE notes (body text);
CREATE FUNCTION wait_for_lock() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN NEW; END';
CREATE TRIGGER wait BEFORE INSERT ON notes FOR EACH ROW EXECUTE FUNCTION wait_for_lock()
"""


@pytest.fixture
async def pool(pg_url, admin):
    """While `admin` holds advisory lock 1, the server stops reading at the first new row."""
    admin.execute(TRIGGER)
    async with AsyncPool(pg_url.replace("postgresql:", "postgresql+asyncpg:"), max_size=1) as pool:
        yield pool


def get_connection(pool):
    [entry] = pool._runtime.state_machine.slots
    return entry.connection


async def repeat_async(item):
    while True:
        yield item
        await asyncio.sleep(0)


async def start_blocked_call(pool, admin, call):
    """Return the task of `call`, once it waits for the transport's write buffer to drain."""
    admin.execute("SELECT pg_advisory_lock(1)")
    transport = get_connection(pool).raw._transport
    task = asyncio.create_task(call)
    _, high_limit = transport.get_write_buffer_limits()
    await await_until(lambda: transport.get_write_buffer_size() > high_limit)
    return task


async def wait_for_task(task):
    """A timeout around `await task` would cancel it, which itself ends some of these calls."""
    await asyncio.wait([task], timeout=10)
    if not task.done():
        task.cancel()
        pytest.fail("the call did not end")
    return task.result()


BULK_WRITES = {
    "executemany": lambda conn: conn.executemany(INSERT, itertools.repeat([TEXT])),
    "records": lambda conn: conn.copy_records_to_table("notes", records=itertools.repeat([TEXT])),
    "async records": lambda conn: conn.copy_records_to_table("notes", records=repeat_async([TEXT])),
    "source": lambda conn: conn.copy_to_table("notes", source=repeat_async(f"{TEXT}\n".encode())),
}


@pytest.mark.parametrize("name", BULK_WRITES)
async def test_blocked_bulk_write_fails_when_its_connection_is_aborted(pool, admin, name):
    async def write():
        async with pool.acquire() as conn:
            await BULK_WRITES[name](conn)

    task = await start_blocked_call(pool, admin, write())
    get_connection(pool).abort_connection()
    with pytest.raises(asyncpg.ConnectionDoesNotExistError):
        await wait_for_task(task)
    assert await pool.query_one("SELECT count(*) FROM notes") == (0,)


async def test_copy_to_fails_when_its_connection_is_lost_during_the_sink(pool):
    async def lose_connection(chunk):
        raw = get_connection(pool).raw
        raw._transport.abort()  # as after a TCP reset under TLS, which keeps reading
        await await_until(raw.is_closed)

    async def read():
        async with pool.acquire() as conn:
            await conn.copy_from_query("SELECT generate_series(1, 1e6)", output=lose_connection)

    with pytest.raises(asyncpg.ConnectionDoesNotExistError):
        await wait_for_task(asyncio.create_task(read()))
    assert await pool.query_one("SELECT 1") == (1,)


@pytest.mark.parametrize("is_blocked", [False, True])
@pytest.mark.parametrize("in_transaction", [False, True])
async def test_cancelled_executemany_writes_nothing(pool, admin, is_blocked, in_transaction):
    def generate_rows():
        for index in itertools.count():
            if index == 50 and not is_blocked:
                task.cancel()
            yield [TEXT]

    async def write():
        async with pool.transaction() if in_transaction else pool.acquire() as conn:
            await conn.executemany(INSERT, generate_rows())

    backend = get_connection(pool).backend
    if is_blocked:
        task = await start_blocked_call(pool, admin, write())
        task.cancel()
    else:
        task = asyncio.create_task(write())
    with pytest.raises(asyncio.CancelledError):
        await wait_for_task(task)
    assert await pool.query_one("SELECT count(*) FROM notes") == (0,)
    assert get_connection(pool).backend == backend


async def test_connection_is_usable_after_executemany_times_out(pool, admin):
    admin.execute("SELECT pg_advisory_lock(1)")
    async with pool.acquire() as conn:
        with pytest.raises(TimeoutError):
            await conn.executemany(INSERT, itertools.repeat([TEXT]), timeout=0.2)
        assert await conn.fetchval("SELECT count(*) FROM notes") == 0
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.2):
                await conn.executemany(INSERT, itertools.repeat([TEXT]))
        assert await conn.fetchval("SELECT count(*) FROM notes") == 0
