"""What a program gains by changing its import."""

import asyncio
import gc
import math
import os
import sys

import pytest

import poolwarden
from harness.waiting import await_until
from poolwarden import ConnectionReleased, Lane
from poolwarden.adapter_api.extension import maybe_await
from poolwarden.psycopg_pool import AsyncConnectionPool, ConnectionPool, PoolTimeout

pytestmark = pytest.mark.anyio
PID = "SELECT pg_backend_pid()"


def get_location(offset=0):
    return f"test_gains.py:{sys._getframe(1).f_lineno + offset}"


async def test_timeout_names_leaking_line(drop_in):
    pool, kept = await drop_in.open_pool(), []

    async def leak_connection():
        kept.append(await maybe_await(pool.getconn()))
        return get_location(-1)

    line = await leak_connection()
    with pytest.raises(PoolTimeout) as caught:
        await maybe_await(pool.getconn(0.3))
    assert caught.value.diagnosis.cause == "leak"
    assert caught.value.diagnosis.holders[0].site.endswith(line)
    assert line in str(caught.value)


async def test_timeout_names_block_that_awaits_other_work(pg_url):
    async def pay():
        async with pool.connection() as conn:
            await conn.execute("SELECT 1")
            await lines.put((get_location(-2), get_location(1)))
            await asyncio.sleep(60)

    lines = asyncio.Queue()
    async with AsyncConnectionPool(pg_url, min_size=1) as pool:
        holder = asyncio.create_task(pay())
        taken_at, now_at = await lines.get()
        with pytest.raises(PoolTimeout) as caught:
            await pool.getconn(0.3)
        holder.cancel()
        await pool.putconn(await pool.getconn())
    diagnosis = caught.value.diagnosis
    assert diagnosis.cause == "held_idle"
    assert diagnosis.holders[0].site.endswith(taken_at)
    assert now_at in diagnosis.holders[0].now_at


def test_nested_block_on_full_pool_fails_immediately(pg_url):
    with ConnectionPool(pg_url, min_size=1, timeout=600) as pool, pool.connection():  # noqa: SIM117
        with pytest.raises(PoolTimeout) as caught, pool.connection():
            pass
    assert caught.value.diagnosis.cause == "deadlock"


async def test_dropped_connection_is_rolled_back_and_replaced(drop_in):
    pool = await drop_in.open_pool()
    await maybe_await((await maybe_await(pool.getconn())).execute("CREATE TABLE lost ()"))
    async with drop_in.enter(pool.connection()) as conn:
        assert await drop_in.fetch_value(conn, "SELECT to_regclass('lost')") is None
        counters = pool.snapshot().counters
        assert (counters.leaks, counters.closed["unclean"]) == (1, 1)


async def test_session_is_reset_for_next_borrower(drop_in):
    pool = await drop_in.open_pool()
    async with drop_in.enter(pool.connection()) as conn:
        await maybe_await(conn.set_autocommit(True))
        await maybe_await(conn.execute("SET work_mem = '1MB'"))
    with pytest.raises(ConnectionReleased):
        await maybe_await(conn.execute("SELECT 1"))
    async with drop_in.enter(pool.connection()) as conn:
        assert (await drop_in.fetch_value(conn, "SHOW work_mem"), conn.autocommit) == ("4MB", False)
    assert pool.snapshot().counters.resets == 1


async def test_no_request_fails_after_backends_are_terminated(drop_in, admin):
    pool = await drop_in.open_pool(min_size=3)
    admin.execute(
        "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
        "WHERE datname = current_database() AND pid <> pg_backend_pid()"
    )
    assert [await drop_in.query_pool(pool, "SELECT 1") for _ in range(5)] == [1] * 5


async def test_stock_check_costs_no_session_reset(drop_in):
    pool = await drop_in.open_pool(check=drop_in.get_pool_class().check_connection)
    assert await drop_in.query_pool(pool, "SELECT 1") == 1
    assert pool.snapshot().counters.resets == 0


async def test_server_timeouts_are_off_by_default(drop_in):
    pool = await drop_in.open_pool(max_lifetime=math.inf, timeout=1e9)
    assert await drop_in.query_pool(pool, "SHOW statement_timeout") == "0"
    assert await drop_in.query_pool(pool, "SHOW idle_in_transaction_session_timeout") == "0"


async def test_statement_timeouts_survive_discard_all_in_reset(drop_in):
    reset = drop_in.adapt_callback(lambda conn: maybe_await(conn.execute("DISCARD ALL")))
    lanes = {"batch": Lane(statement_timeout=9)}
    pool = await drop_in.open_pool(
        kwargs={"autocommit": True}, reset=reset, statement_timeout=3, lanes=lanes
    )
    for borrower, timeout in [(pool, "3s"), (pool.lane("batch"), "9s"), (pool, "3s")]:
        for _ in range(2):
            assert await drop_in.query_pool(borrower, "SHOW statement_timeout") == timeout


async def test_lane_is_pool_with_own_limit(drop_in):
    pool = await drop_in.open_pool(
        max_size=2, lanes={"batch": Lane(max_size=1, timeout=0.1)}, multiplex=False
    )
    batch = pool.lane("batch")
    assert isinstance(batch, drop_in.get_pool_class())
    conn = await maybe_await(batch.getconn(20))
    with pytest.raises(PoolTimeout, match="lane 'batch'"):
        await maybe_await(batch.getconn())
    assert await drop_in.query_pool(pool, "SELECT 1") == 1
    await maybe_await(pool.putconn(conn))
    await maybe_await(batch.putconn(await maybe_await(batch.getconn(20))))


async def test_rotated_password_is_used_and_wrong_password_fails_immediately(drop_in, postgres):
    role, password = postgres.create_role(password="first"), ["first"]
    pool = await drop_in.open_pool(
        postgres.url(user=role), password=lambda: password[0], timeout=600
    )
    postgres.set_password(role, "second")
    await maybe_await(pool.drain())
    with pytest.raises(PoolTimeout, match="password authentication failed"):
        await maybe_await(pool.getconn())
    password[0] = "second"
    await await_until(lambda: pool.get_stats()["pool_available"])
    assert await drop_in.query_pool(pool, "SELECT current_user") == role


async def test_wait_retries_until_database_exists(drop_in, postgres, runtime):
    pool = drop_in.create_pool(postgres.url(f"late_{runtime}"), min_size=1)
    opening = drop_in.start_task(lambda: pool.open(wait=True))
    await await_until(lambda: pool.get_stats()["connections_errors"] > 1)
    postgres.create_database(f"late_{runtime}")
    await opening
    assert pool.get_stats()["pool_available"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"leak_treshold": 1}, "unknown option leak_treshold"),
        ({"max_idle": 5, "idle_timeout": 6}, "same setting"),
        ({"timeout": "5"}, "timeout must be seconds"),
        ({"check": True}, "check must be a callable"),
        ({"configure": asyncio.sleep}, "needs an async pool"),
    ],
)
def test_invalid_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        ConnectionPool(open=False, **options)


async def test_pool_is_listed_until_dropped(drop_in, admin):
    pool = await drop_in.open_pool(name="findable")
    assert "findable" in [each.name for each in poolwarden.pools()]
    drop_in.pools.clear()
    del pool
    gc.collect()
    backends_sql = "SELECT FROM pg_stat_activity WHERE application_name = 'poolwarden:findable'"
    await await_until(lambda: not admin.execute(backends_sql).rowcount)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_opens_own_connections(pg_url):
    def get_backend_pid():
        with pool.connection() as conn:
            return conn.execute(PID).fetchone()[0]

    with ConnectionPool(pg_url, min_size=1) as pool:
        parent_pid = get_backend_pid()
        if not (child := os.fork()):
            try:
                os._exit(get_backend_pid() == parent_pid or pool.get_stats()["requests_num"] != 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert get_backend_pid() == parent_pid


def test_async_pool_serves_successive_event_loops(pg_url):
    async def select_one():
        async with pool.connection() as conn:
            return await (await conn.execute("SELECT 1")).fetchone()

    pool = AsyncConnectionPool(pg_url, min_size=1)
    assert asyncio.run(select_one()) == asyncio.run(select_one()) == (1,)


@pytest.mark.parametrize("callback_name", ["configure", "reset"])
async def test_callback_error_is_logged_without_values(drop_in, caplog, callback_name):
    callback = drop_in.adapt_callback(
        lambda conn: maybe_await(conn.execute("SELECT 'secret'::int"))
    )
    pool = drop_in.create_pool(min_size=1, **{callback_name: callback})
    await maybe_await(pool.open())
    if callback_name == "reset":
        await drop_in.query_pool(pool, "SELECT 1")
    await await_until(lambda: "InvalidTextRepresentation" in caplog.text)
    assert "secret" not in caplog.text


def test_health_check_and_eviction_are_available(pg_url):
    with ConnectionPool(pg_url, min_size=1) as pool:
        with pool.connection() as conn:
            first_backend = conn.info.backend_pid
        pool.evict_connections()
        assert pool.check_health(timeout=20)
        with pool.connection() as conn:
            assert conn.info.backend_pid != first_backend
    assert not pool.check_health()
