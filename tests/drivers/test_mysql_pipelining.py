"""On MySQL, the replies to a read-only rollback and to a precautionary reset are read later."""

import asyncio
from contextlib import suppress

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

from harness.relay import Relay
from harness.waiting import await_until
from poolwarden.sqlalchemy import AsyncWardenPool, WardenPool
from tests.contract.backends import only
from tests.drivers.mysql_callables import create_callable_pool

pytestmark = [pytest.mark.anyio, only("mysql")]

INSERT = "INSERT INTO items (id) VALUES (?)"


class AbortBlock(Exception):
    pass


@pytest.fixture
def relay(mariadb):
    with Relay(mariadb.port) as relay:
        yield relay


@pytest.fixture
async def pool(db, relay):
    """A pool of one that has already awaited a reset, as its first one always is."""
    pool = db.pool(relay.route(db.url), max_size=1)
    await pool.execute(INSERT, 1)
    return pool


async def roll_back(conn, sql, before_rollback):
    with suppress(AbortBlock):
        async with conn.transaction():
            await conn.run(sql)
            before_rollback()
            raise AbortBlock


async def is_pending(awaitable, relay):
    """Return whether `awaitable`, which stalls `relay` at some point, waits for the server."""
    task = asyncio.ensure_future(awaitable)
    done, _ = await asyncio.wait([task], timeout=0.3)
    relay.resume()
    await task
    return not done


async def wait_for_send(relay, awaitable):
    """Return `awaitable` as a task, once it has sent something to the stalled `relay`."""
    sent = relay.bytes_sent
    task = asyncio.ensure_future(awaitable)
    await await_until(lambda: relay.bytes_sent > sent)
    return task


async def release_with_reply_held(pool, relay, kind):
    """Leave the connection idle, with its rollback or reset held in the relay."""
    sent = 0

    def stall():
        nonlocal sent
        relay.stall_existing()
        sent = relay.bytes_sent

    async with asyncio.timeout(10), pool.acquire() as conn:
        if kind == "rollback":
            await roll_back(conn, "SELECT * FROM items", stall)
        else:
            await conn.run("UPDATE items SET name = 'a'")
            stall()
    await await_until(lambda: relay.bytes_sent > sent)


@pytest.mark.parametrize("kind", ["rollback", "reset"])
async def test_next_read_shares_round_trip_with_unawaited_command(pool, relay, kind):
    await release_with_reply_held(pool, relay, kind)
    round_trips = relay.round_trips
    read = await wait_for_send(relay, pool.value("SELECT count(*) FROM items"))
    relay.resume()
    assert await read == 1
    assert (relay.round_trips, pool.closed) == (round_trips, 0)


async def test_reset_is_not_awaited_if_callable_runs_no_sql(db, relay):
    pool = create_callable_pool(db, port=relay.port)
    await pool.execute(INSERT, 1)
    await release_with_reply_held(pool, relay, "reset")
    relay.resume()
    assert await pool.value("SELECT name FROM items") == "a"
    assert pool.closed == 0


@pytest.mark.parametrize("kind", ["rollback", "reset"])
@pytest.mark.parametrize("is_cut", [False, True])
async def test_next_write_is_not_sent_before_reply_is_checked(db, pool, relay, kind, is_cut):
    await release_with_reply_held(pool, relay, kind)
    sent = relay.bytes_sent
    write = asyncio.ensure_future(pool.execute(INSERT, 2))
    done, _ = await asyncio.wait([write], timeout=0.1)
    assert (done, relay.bytes_sent) == (set(), sent)
    (relay.drop if is_cut else relay.resume)()
    [outcome] = await asyncio.gather(write, return_exceptions=True)
    assert (getattr(outcome, "args", [outcome])[0], db.ids()) == (
        (2013, [1]) if is_cut else (1, [1, 2])
    )
    await pool.use_all()


@pytest.mark.parametrize("kind", ["rollback", "reset"])
async def test_connection_cut_under_overlapped_read_raises_and_is_replaced(pool, relay, kind):
    await release_with_reply_held(pool, relay, kind)
    read = await wait_for_send(relay, pool.value("SELECT 7"))
    relay.drop()
    with pytest.raises(Exception, match="2013"):
        await read
    assert await pool.value("SELECT 8") == 8


@pytest.mark.parametrize("kind", ["rollback", "reset"])
async def test_idle_connection_cut_with_reply_pending_is_replaced_without_error(pool, relay, kind):
    await release_with_reply_held(pool, relay, kind)
    relay.drop()
    relay.resume()
    [entry] = pool.raw._runtime.state_machine.slots
    if entry.connection.is_async:  # only the event loop reads the EOF
        await await_until(lambda: not entry.connection.is_connected())
    else:
        await await_until(entry.connection.socket.has_unread_data)
    assert await pool.execute(INSERT, 2) == 1
    assert pool.closed == 1


async def test_cancelled_overlapped_read_gives_its_reply_to_no_other_caller(db, pool, relay):
    await release_with_reply_held(pool, relay, "reset")
    read = await wait_for_send(relay, pool.value("SELECT 7"))
    read.cancel()
    await asyncio.wait([read], timeout=0.1)
    relay.resume()
    assert await pool.value("SELECT 8") == 8


@pytest.mark.parametrize("is_overlapped", [False, True])
async def test_failed_reset_discards_connection(db, pool, relay, is_overlapped):
    role = f"role_{db.url.rpartition('/')[2]}"
    db.outside.run(
        f"CREATE ROLE {role}; GRANT {role} TO root@'127.0.0.1';"
        f"CREATE DEFINER = root@'127.0.0.1' TRIGGER t BEFORE UPDATE ON items "
        f"FOR EACH ROW SET ROLE {role}"
    )
    await release_with_reply_held(pool, relay, "reset")
    if is_overlapped:
        read = await wait_for_send(relay, pool.value("SELECT 7"))
        relay.resume()
        with pytest.raises(Exception, match="reset was not confirmed"):
            await read
    else:
        received = relay.bytes_received
        relay.resume()
        await await_until(lambda: relay.bytes_received > received + 70)  # two OKs and the error
        with suppress(Exception):  # the relay may not have forwarded them yet
            assert await pool.execute("DO 0") == 0
    assert await pool.value("SELECT current_role()") in (None, "NONE")
    assert pool.closed == 1


@pytest.mark.parametrize(
    "sql",
    [
        "UPDATE items SET name = 'a'",
        "SELECT * FROM items FOR UPDATE",
        "SELECT * FROM items LOCK IN SHARE MODE",
    ],
)
async def test_rollback_that_frees_row_lock_is_awaited(pool, relay, sql):
    async with pool.acquire() as conn:
        assert await is_pending(roll_back(conn, sql, relay.stall_existing), relay)


@pytest.mark.parametrize("options", ["pipeline=False", "serializable"])
async def test_read_only_rollback_is_awaited(db, relay, options):
    url, init_command = relay.route(db.url), "SET SESSION TRANSACTION ISOLATION LEVEL SERIALIZABLE"
    if options == "serializable":
        pool = db.pool(f"{url}?init_command={init_command}")
    else:
        pool = db.pool(url, pipeline=False)
    async with pool.acquire() as conn:
        assert await is_pending(roll_back(conn, "SELECT * FROM items", relay.stall_existing), relay)


async def test_commit_is_awaited(pool, relay):
    async def commit():
        async with pool.transaction() as conn:
            await conn.run("SELECT * FROM items")
            relay.stall_existing()

    assert await is_pending(commit(), relay)


async def test_setup_that_returns_rows_keeps_reset_awaited(db, relay):
    pool = db.pool(f"{relay.route(db.url)}?init_command=SELECT @tenant := 'acme'", max_size=1)
    for index in range(3):
        await pool.execute(INSERT, index)
    assert (await pool.value("SELECT @tenant"), pool.closed) == ("acme", 0)


async def test_sqlalchemy_read_shares_round_trip_with_previous_rollback(db, relay):
    url = f"mysql+{db.backend.driver}://{relay.route(db.url).partition('://')[2]}"
    options = {"pool_size": 1, "max_overflow": 0}
    if db.backend.runtime == "threads":
        engine, call = sa.create_engine(url, poolclass=WardenPool, **options), db.call
    else:
        async_engine = create_async_engine(url, poolclass=AsyncWardenPool, **options)
        engine, call = async_engine.sync_engine, sa.util.greenlet_spawn

    def read(before_release):
        with engine.connect() as conn:
            count = conn.scalar(sa.text("SELECT count(*) FROM items"))
            before_release()
        return count

    def stall():
        nonlocal sent
        relay.stall_existing()
        sent = relay.bytes_sent

    sent = 0
    await asyncio.wait_for(call(read, stall), 20)
    await await_until(lambda: relay.bytes_sent > sent)
    round_trips = relay.round_trips
    second_read = await wait_for_send(relay, call(read, lambda: None))
    assert relay.round_trips == round_trips
    relay.resume()
    assert await second_read == 0
    await call(engine.dispose)
