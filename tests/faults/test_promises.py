"""Capacity is kept, waits are bounded, writes happen once, and free capacity is used at once."""

import asyncio
import gc
import itertools
import os
import random
import threading
import time
from contextlib import suppress

import pytest

from harness.waiting import await_until
from poolwarden import ConnectFailed, PoolExhausted
from tests.contract.backends import only
from tests.contract.facade import Stopwatch
from tests.faults.validation import expire_validation


async def test_max_size_counts_connections_being_opened(db):
    set_up, may_continue = [], threading.Event()

    async def slow_set_up(conn):
        set_up.append(conn)
        await await_until(may_continue.is_set, timeout=30)

    pool = db.pool(max_size=3, timeout=0.1, on_connect=db.hook(slow_set_up))
    for _ in range(3):
        outcomes = await asyncio.gather(*(pool.take() for _ in range(6)), return_exceptions=True)
        assert {type(outcome) for outcome in outcomes} <= {ConnectFailed, PoolExhausted}
    may_continue.set()
    await pool.use_all()
    assert len(set_up) == 3


@only("load")
async def test_timeout_bounds_hung_ping(db, relay):
    pool = await db.pool(relay.route(db.url), validation_timeout=30).open()
    relay.stall()
    expire_validation(pool)
    watch = Stopwatch()
    with pytest.raises((ConnectFailed, PoolExhausted)):
        await pool.take(timeout=0.2)
    assert watch.seconds < 10  # far below validation_timeout


@only("server")
async def test_close_is_bounded_on_silent_network(db, relay):
    pool = await db.pool(relay.route(db.url), min_size=3, connect_timeout=30).open()
    relay.stall()
    pool.raw.resize(min_size=5)
    await await_until(lambda: relay.accepted > 3)
    watch = Stopwatch()
    await pool.close(timeout=0.2)
    assert watch.seconds < 10  # far below connect_timeout


@only("server")
async def test_close_cancels_running_query_on_server(db, pool):
    running = asyncio.ensure_future(pool.query(db.sleep(20)))
    await await_until(db.outside.sleeping)
    await pool.close(timeout=0.1)
    await await_until(lambda: not db.outside.sleeping())
    with pytest.raises(Exception, match="poolwarden ended the call because the pool was closed"):
        await running


@only("server")
@pytest.mark.parametrize("cause", ["connection died", "max_size raised", "lifetime expired"])
async def test_waiter_is_served_whenever_capacity_appears(db, cause):
    pool = db.pool(min_size=0, max_size=1, max_lifetime=0.2 if "expired" in cause else None)
    conn = await pool.take()
    waiter = await pool.queue(pool.value("SELECT 1"))
    if cause == "max_size raised":
        pool.raw.resize(max_size=2)
    elif cause == "lifetime expired":
        expires_at = conn.raw._pw_checkout.entry.expires_at
        await await_until(lambda: time.monotonic() > expires_at)
        await pool.release(conn)
    else:
        db.outside.terminate(await conn.value(db.outside.session_id))
        await await_until(lambda: not db.outside.sessions())
        # The last is asyncpg's, if it has read the server's error but not yet the EOF.
        with pytest.raises(Exception, match=r"(?i)connection|gone away|cannot switch to state"):
            await conn.run("SELECT 1")
        await pool.release(conn)
    assert await asyncio.wait_for(waiter, 20) == 1
    await pool.release(conn)


@only("server")
async def test_waiter_takes_released_connection_while_connect_is_pending(db, relay):
    pool = db.pool(relay.route(db.url), max_size=2, connect_timeout=60)
    async with pool.acquire():
        relay.connect_delay = 30
        waiter = await pool.queue(pool.value("SELECT 1"))
    assert await asyncio.wait_for(waiter, 20) == 1


def list_resources():
    threads = {thread for thread in threading.enumerate() if "asyncio_" not in thread.name}
    sockets = set()
    for fd in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            sockets.add(os.readlink(f"/proc/self/fd/{fd}"))
    return threads | asyncio.all_tasks() | {name for name in sockets if name.startswith("socket")}


@only("server")
async def test_writes_happen_once_and_resources_are_freed_under_faults(db, relay):
    db.outside.run("CREATE TABLE ledger (n integer)")
    before = list_resources()
    pool = db.pool(relay.route(db.url), max_size=4, max_lifetime=0.5)
    numbers, rng, acknowledged, failed = itertools.count(), random.Random(4), set(), set()
    done = False

    async def worker():
        while not done:
            n = next(numbers)
            try:
                if n % 2:
                    await pool.execute("INSERT INTO ledger VALUES (?)", n)
                else:
                    async with pool.transaction() as conn:
                        await conn.run("INSERT INTO ledger VALUES (?)", n)
                acknowledged.add(n)
            except Exception:
                failed.add(n)

    workers = asyncio.gather(*(worker() for _ in range(8)))
    try:
        for _ in range(15):
            target_count = len(acknowledged) + 15
            await await_until(
                lambda target_count=target_count: len(acknowledged) >= target_count, timeout=10
            )
            assert pool.now.total <= 4
            if rng.random() < 0.5 and (sessions := db.outside.sessions()):
                db.outside.terminate(rng.choice(sorted(sessions)))
            else:
                relay.drop()
    finally:
        done = True
        await workers
    written = [n for (n,) in db.outside.run("SELECT n FROM ledger")]
    assert failed
    assert len(written) == len(set(written))
    assert acknowledged <= set(written)
    await pool.use_all()
    await pool.close()
    gc.collect()
    await await_until(lambda: not db.outside.sessions())
    await await_until(lambda: list_resources() <= before)
