"""`evict_connections`, `check_health` and `run_transaction`."""

import asyncio
import threading

import psycopg
import pytest

from harness.waiting import await_until
from poolwarden import Pool
from tests.contract.backends import only

pytestmark = pytest.mark.anyio

RAISE = "DO $$BEGIN RAISE EXCEPTION USING errcode = '{}'; END$$"


@only("postgres", "load")
async def test_evict_connections_replaces_all_and_spares_holders(db):
    pool = await db.pool(min_size=2, max_size=2, multiplex=False).open()
    async with pool.transaction() as conn:
        old_pids = {await each.value("SELECT pg_backend_pid()") for each in (conn, pool)}
        pool.raw.evict_connections()
        await conn.run("INSERT INTO items VALUES (1, 'a')")
    async with pool.acquire() as first, pool.acquire() as second:
        new_pids = {await each.value("SELECT pg_backend_pid()") for each in (first, second)}
    assert db.ids() == [1]
    assert len(old_pids | new_pids) == 4


@only("postgres", "load")
async def test_evict_connections_under_load_fails_no_request(db):
    pool = db.pool(max_size=3, timeout=30, shed=False)

    async def run_requests():
        for index in range(20):
            assert await pool.value("SELECT 1") == 1
            if index % 10 == 0:
                pool.raw.evict_connections()

    await asyncio.gather(*(run_requests() for _ in range(6)))
    assert pool.closed > 0


def test_evict_connections_keeps_in_memory_database():
    with Pool("sqlite://") as pool:
        pool.execute("CREATE TABLE items (id)")
        pool.evict_connections()
        assert pool.query("SELECT * FROM items") == []


async def test_check_health_is_true_until_closed_and_skips_on_checkout(db):
    calls = []
    pool = db.pool(min_size=0, on_checkout=calls.append)
    assert [await db.call(pool.raw.check_health, 30) for _ in range(2)] == [True, True]
    assert (calls, pool.now.in_use) == ([], 0)
    await pool.close()
    assert await db.call(pool.raw.check_health) is False


@only("postgres", "load")
async def test_check_health_detects_silent_server_right_after_a_query(db, relay):
    pool = db.pool(relay.route(db.url))
    await pool.value("SELECT 1")
    relay.stall()
    assert await db.call(pool.raw.check_health, 0.2) is False
    relay.resume()
    assert await db.call(pool.raw.check_health, 30) is True


@only("postgres", "load")
async def test_check_health_distinguishes_busy_pool_from_stuck_pool(db):
    pool = db.pool(max_size=1, max_waiting=0)
    await pool.open()
    async with pool.acquire() as conn:
        assert await db.call(pool.raw.check_health, 0.1) is False
        check = asyncio.create_task(db.call(pool.raw.check_health, 30))
        while not check.done():
            await conn.value("SELECT 1")
        assert check.result() is True


def create_failing_function(db, codes):
    """Return a function that inserts a row, then raises the next SQLSTATE of `codes`."""

    async def insert_row(conn):
        await conn.run("INSERT INTO items VALUES (1, 'a')")
        if codes:
            await conn.execute(RAISE.format(codes.pop(0)))
        return "result"

    return db.hook(insert_row)


@only("postgres")
async def test_run_transaction_retries_conflicts(db, pool):
    function = create_failing_function(db, ["40001", "40P01", "40001"])
    assert await db.call(pool.raw.run_transaction, function) == "result"
    assert db.ids() == [1]


@only("postgres", "load")
@pytest.mark.parametrize(("code", "attempt_count"), [("40001", 2), ("40003", 1), ("23505", 1)])
async def test_run_transaction_raises_other_errors_and_the_last_conflict(
    db, pool, code, attempt_count
):
    codes = [code] * 5
    with pytest.raises(Exception, match=code):
        await db.call(pool.raw.run_transaction, create_failing_function(db, codes), retries=1)
    assert (5 - len(codes), db.ids(), pool.now.in_use) == (attempt_count, [], 0)


def test_run_transaction_retries_serialization_failure_at_commit(pg_url, admin):
    admin.execute("CREATE TABLE counts (value bigint)")
    insert_count, attempts = "INSERT INTO counts SELECT count(*) FROM counts", []

    def insert_row(conn):
        conn.execute(insert_count)
        if not attempts:
            admin.execute(f"BEGIN ISOLATION LEVEL SERIALIZABLE; {insert_count}; COMMIT")
        attempts.append(None)

    with Pool(pg_url) as pool:
        pool.run_transaction(insert_row, isolation="serializable")
        assert (len(attempts), pool.query("TABLE counts ORDER BY 1")) == (2, [(0,), (1,)])


@only("server", "threads", "-psycopg2")
async def test_run_transaction_retries_real_deadlock(db):
    db.outside.run("INSERT INTO items VALUES (1, ''), (2, '')")
    pool, barrier, attempts = db.pool(), threading.Barrier(2, timeout=30), []

    def update_both(first, second):
        def function(conn):
            attempts.append(first)
            conn.cursor().execute(f"UPDATE items SET name = concat(name, 'x') WHERE id = {first}")
            if attempts.count(first) == 1:
                barrier.wait()
            conn.cursor().execute(f"UPDATE items SET name = concat(name, 'x') WHERE id = {second}")

        return db.call(pool.raw.run_transaction, function)

    await asyncio.gather(update_both(1, 2), update_both(2, 1))
    assert len(attempts) >= 3
    assert await pool.query("SELECT name FROM items") == [("xx",), ("xx",)]


@only("postgres", "load")
async def test_run_transaction_does_not_retry_lost_commit(db, relay):
    pool, attempts = db.pool(relay.route(db.url)), []

    async def insert_row(conn):
        attempts.append(await conn.run("INSERT INTO items VALUES (1, 'a')"))
        relay.drop()
        await await_until(lambda: relay.open_count == 0)

    with pytest.raises(Exception, match=r"(?i)connection"):
        await db.call(pool.raw.run_transaction, db.hook(insert_row))
    assert len(attempts) == 1


def test_run_transaction_does_not_retry_when_rollback_is_uncertain(pg_url, admin):
    attempts = []

    def fail_on_other_connection(conn):
        attempts.append(conn.execute("SELECT 1"))
        admin.execute(RAISE.format("40001"))

    def commit_unwrapped(conn):
        attempts.append(conn.unwrap().execute("COMMIT; BEGIN"))
        conn.execute(RAISE.format("40001"))

    with Pool(pg_url) as pool:
        for function in (fail_on_other_connection, commit_unwrapped):
            with pytest.raises(psycopg.errors.SerializationFailure):
                pool.run_transaction(function)
    assert len(attempts) == 2


def test_run_transaction_refuses_invalid_arguments():
    with Pool("sqlite://") as pool:
        with pytest.raises(ValueError, match="retries must be at least 0"):
            pool.run_transaction(id, retries=-1)
        with pytest.raises(TypeError, match="needs AsyncPool"):
            pool.run_transaction(asyncio.sleep)
        with pytest.raises(TypeError, match="generator"):
            pool.run_transaction(lambda conn: (yield))
        assert pool.snapshot().in_use == 0
