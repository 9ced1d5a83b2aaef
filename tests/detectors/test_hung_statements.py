"""Healthy calls are never aborted, and a timeout's cancel request never hits a later borrower."""

import asyncio
import threading
import time

import pytest

from harness.pgbouncer import PgBouncer
from harness.waiting import await_until
from poolwarden.detectors import hung_statements
from tests.contract.backends import only
from tests.contract.fixtures import backend, db, outside
from tests.faults.conftest import relay

__all__ = ["backend", "db", "outside", "relay"]


@pytest.fixture(autouse=True)
def probes(monkeypatch):
    """Probe a call with no timeout after 0.7 s, not 30 s, and list the finished probes."""
    monkeypatch.setattr(hung_statements, "_PROBE_DELAY_WITHOUT_TIMEOUT", 0.1)
    finished, get_interval = [], hung_statements._get_probe_interval

    def record_probe(call, result):
        finished.append(result)
        return get_interval(call, result)

    monkeypatch.setattr(hung_statements, "_get_probe_interval", record_probe)
    return finished


@pytest.fixture(scope="module")
def pgbouncer(postgres):
    with PgBouncer(postgres) as server:
        yield server


async def assert_query_survives_probes(conn, admin, probes, inject_fault):
    """Run a query that waits on a lock until two probes have finished."""
    admin.execute("SELECT pg_advisory_lock(1)")
    query = asyncio.ensure_future(conn.value("SELECT 1 FROM pg_advisory_xact_lock(1)"))
    await inject_fault()
    await await_until(lambda: len(probes) >= 2 or query.done())
    admin.execute("SELECT pg_advisory_unlock(1)")
    assert await query == 1
    assert None in probes


@only("postgres", "load")
async def test_query_survives_proxy_that_refuses_new_connections(db, relay, admin, probes):
    pool = db.pool(relay.route(db.url), max_size=1, statement_timeout=None)
    async with pool.acquire() as conn:
        await assert_query_survives_probes(
            conn, admin, probes, lambda: asyncio.to_thread(relay.refuse)
        )
    assert pool.closed == 0


@only("postgres", "load")
async def test_query_survives_failing_password_callback(db, admin, probes):
    is_failing = threading.Event()

    def get_password():
        if is_failing.is_set():
            raise ConnectionError("the secret store is down")
        return "unused"

    pool = db.pool(max_size=1, statement_timeout=None, password=get_password)
    async with pool.acquire() as conn:
        await assert_query_survives_probes(
            conn, admin, probes, lambda: asyncio.to_thread(is_failing.set)
        )
    assert pool.closed == 0


@only("postgres", "asyncio", "psycopg")
async def test_query_survives_blocked_event_loop(db, relay, admin, probes):
    pool = db.pool(relay.route(db.url), max_size=1, statement_timeout=None, connect_timeout=1)

    async def block_loop_during_probe():
        relay.connect_delay, accepted = 0.3, relay.accepted
        await await_until(lambda: relay.accepted > accepted)
        time.sleep(1.2)

    async with pool.acquire() as conn:
        await assert_query_survives_probes(conn, admin, probes, block_loop_during_probe)
    assert pool.closed == 0


@only("postgres", "threads", "psycopg")
async def test_script_outlasts_statement_timeout_behind_draining_proxy(db, relay, probes):
    pool = db.pool(relay.route(db.url), max_size=1, statement_timeout=0.5)
    async with pool.acquire() as conn:
        relay.refuse()
        await conn.execute("SELECT pg_sleep(0.1); " * 18)
    assert probes and pool.closed == 0


@only("postgres", "load")
async def test_hung_query_past_timeout_is_aborted_when_connections_are_refused(db, relay):
    pool = db.pool(relay.route(db.url), max_size=1, statement_timeout=0.2)
    with pytest.raises(Exception, match="past statement_timeout and the server cannot be reached"):
        async with pool.acquire() as conn:
            relay.stall_existing()
            relay.refuse()
            await asyncio.wait_for(conn.run("SELECT 1"), 20)


@only("postgres", "threads", "psycopg")
async def test_hung_query_without_timeout_is_aborted_once_server_reports_it_idle(db, relay, probes):
    pool = db.pool(relay.route(db.url), max_size=1, statement_timeout=None)
    with pytest.raises(Exception, match="no longer running it"):
        async with pool.acquire() as conn:
            relay.stall_existing()
            await asyncio.wait_for(conn.run("SELECT 1"), 20)


@only("postgres", "asyncpg")
async def test_reply_received_while_loop_is_blocked_is_not_cancelled(db, pgbouncer, pg_database):
    pool = db.pool(pgbouncer.url(pg_database), max_size=1, statement_timeout=0.3)
    async with pool.acquire() as conn:
        query = asyncio.ensure_future(conn.value("SELECT 1 FROM pg_sleep(0.1)"))
        await asyncio.sleep(0)
        time.sleep(1.7)
        assert await query == 1
    assert pool.closed == 0


@only("postgres")
async def test_late_cancel_request_misses_next_borrower_behind_pooler(
    db, pgbouncer, pg_database, monkeypatch
):
    pool = db.pool(pgbouncer.url(pg_database), max_size=1, statement_timeout=0.1)
    await assert_connection_is_not_reused_during_cancel(db, pool, monkeypatch)


@only("dbapi")
async def test_late_cancel_request_misses_next_borrower_on_generic_driver(db, monkeypatch):
    pool = db.pool(max_size=1, statement_timeout=0.1)
    await assert_connection_is_not_reused_during_cancel(db, pool, monkeypatch)


async def assert_connection_is_not_reused_during_cancel(db, pool, monkeypatch):
    """Delay the cancel request until the overdue statement has ended by itself."""
    requested = threading.Event()

    async def record_cancel():
        requested.set()

    async with pool.acquire() as conn:
        first = conn.raw._pw_checkout.connection
        monkeypatch.setattr(first, "cancel", record_cancel)
        while not requested.is_set():
            await conn.run("SELECT 1 FROM pg_sleep(0.4)")
    async with pool.acquire() as conn:
        assert conn.raw._pw_checkout.connection is not first


@only("sqlite")
async def test_sqlite_timeout_keeps_connection(db):
    pool = db.pool(max_size=1, statement_timeout=0.1)
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n"
    with pytest.raises(Exception, match="interrupted"):
        await pool.query(endless)
    assert await pool.value("SELECT 1") == 1
    assert pool.closed == 0


@only("postgres", "load")
async def test_set_local_timeout_replaces_pool_timeout_behind_pooler(db, pgbouncer, pg_database):
    pool = db.pool(pgbouncer.url(pg_database), max_size=1, statement_timeout=0.1)
    async with pool.transaction() as conn:
        await conn.run("SET LOCAL statement_timeout = '10min'")
        assert await conn.value("SELECT 1 FROM pg_sleep(0.6)") == 1
    assert pool.closed == 0


@only("postgres", "asyncpg")
async def test_copy_survives_slow_sink(db):
    pool, chunks = db.pool(max_size=1, statement_timeout=0.1), []

    async def write_chunk(chunk):
        await asyncio.sleep(1.5)  # past the first probe, which would find the backend idle
        chunks.append(chunk)

    async with pool.acquire() as conn:
        await conn.raw.copy_from_query("SELECT 1", output=write_chunk)
        assert await conn.value("SELECT 2") == 2
    assert chunks == [b"1\n"] and pool.closed == 0
