"""Connections that are terminated, dropped silently, or hang during a query."""

import asyncio
import threading
import time

import pytest

from harness.relay import Relay
from harness.waiting import await_until
from poolwarden import Pool
from poolwarden.detectors import hung_statements
from tests.contract.backends import only
from tests.contract.facade import Stopwatch
from tests.faults.validation import expire_validation


async def assert_requests_succeed(pool):
    assert [await pool.value("SELECT 1") for _ in range(20)] == [1] * 20


@only("server")
async def test_terminated_idle_connections_fail_no_request(db):
    pool = await db.pool(min_size=5, max_size=5).open()
    terminated = db.outside.sessions()
    for session in terminated:
        db.outside.terminate(session)
    await await_until(lambda: not terminated & db.outside.sessions())
    await assert_requests_succeed(pool)
    await pool.use_all()


@only("server")
async def test_idle_connections_closed_by_network_fail_no_request(db, relay):
    pool = await db.pool(relay.route(db.url), min_size=5, max_size=5).open()
    relay.drop()  # an event loop has had no turn in which to notice
    await assert_requests_succeed(pool)


@only("postgres")
async def test_tls_keeps_healthy_connections_and_replaces_terminated_ones(db, tls_postgres):
    database = tls_postgres.create_database()
    url = tls_postgres.url(database, sslmode="verify-full", sslrootcert=tls_postgres.certificate)
    pool = await db.pool(url, min_size=3, max_size=3).open()
    await pool.use_all()
    assert await pool.value("SELECT bool_and(ssl) FROM pg_stat_ssl")
    assert (pool.now.counters.opened, pool.closed) == (3, 0)
    tls_postgres.execute(
        "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = %s",
        [database],
    )
    await assert_requests_succeed(pool)


@only("postgres")
async def test_pending_notification_does_not_close_connection(db, tls_postgres):
    listen = db.hook(lambda conn: conn.run("LISTEN news"))
    with Relay(tls_postgres.port) as relay:
        url = relay.route(tls_postgres.url(sslmode="require"))
        pool = await db.pool(url, max_size=1, on_connect=listen).open()
        received = relay.bytes_received
        tls_postgres.execute("NOTIFY news")
        await await_until(lambda: relay.bytes_received > received)
        await assert_requests_succeed(pool)
        assert pool.now.counters.opened == 1


@only("postgres")
async def test_silently_dropped_idle_connections_cost_one_ping_timeout(db, tls_postgres):
    with Relay(tls_postgres.port) as relay:
        url = relay.route(tls_postgres.url(sslmode="require"))
        pool = await db.pool(url, min_size=8, max_size=8).open()
        relay.stall_existing()
        expire_validation(pool)
        watch = Stopwatch()
        await pool.query("SELECT 1")
        assert watch.seconds < 1.5 + 0.4  # a second unanswered ping would make it two
        await assert_requests_succeed(pool)
        await pool.use_all()


@only("server")
@pytest.mark.parametrize("fault", ["stall", "stall_existing"])
async def test_hung_query_raises_and_releases_slot(db, relay, fault):
    pool = db.pool(relay.route(db.url), max_size=1, statement_timeout=0.3)
    session = await pool.value(db.outside.session_id)
    with pytest.raises(Exception, match="poolwarden aborted the call"):
        async with pool.transaction() as conn:
            await conn.run("INSERT INTO items (id) VALUES (1)")
            getattr(relay, fault)()
            watch = Stopwatch()
            await conn.run("SELECT 1")
    assert watch.seconds < 0.3 + 2 + 1  # the last second is margin
    assert pool.now.in_use == 0
    relay.stall_existing()  # the old connection stays dead, so only the pool can end its backend
    await pool.use_all()
    await await_until(lambda: session not in db.outside.sessions())
    assert db.ids() == []


@only("psycopg")
async def test_hung_stream_and_pipeline_are_aborted(db, relay):
    pool = db.pool(relay.route(db.url), max_size=3, statement_timeout=0.3)
    ready = asyncio.Barrier(3)

    async def stall():
        await ready.wait()
        relay.stall_existing()
        await ready.wait()

    async def read_stream(raw):
        await stall()
        await db.collect(raw.cursor().stream("SELECT 1"))

    async def fetch_in_pipeline(raw):
        async with db.enter(raw.pipeline):
            await stall()
            cursor = await db.call(raw.execute, "SELECT 1")
            await db.call(cursor.fetchone)

    async def commit_in_pipeline(raw):
        async with db.enter(raw.pipeline):
            await stall()
            await db.call(raw.execute, "INSERT INTO items (id) VALUES (1)")
            await db.call(raw.commit)

    async def run_job(job):
        with pytest.raises(Exception, match="poolwarden aborted the call"):
            async with pool.acquire() as conn:
                await job(conn.raw)

    jobs = read_stream, fetch_in_pipeline, commit_in_pipeline
    tasks = [asyncio.create_task(run_job(job)) for job in jobs]
    await asyncio.wait(tasks, timeout=15)
    relay.drop()  # a job that is still waiting now fails, with no note
    assert await asyncio.gather(*tasks, return_exceptions=True) == [None] * 3
    await pool.use_all()


@only("postgres")
async def test_hung_commit_rollback_and_reset_are_bounded(db, relay):
    pool = db.pool(relay.route(db.url), max_size=3, statement_timeout=0.3)
    ready = asyncio.Barrier(3)

    async def exit_block(block, error=None):
        async with block as conn:
            await conn.run("SET work_mem = '77MB'")
            await ready.wait()
            relay.stall_existing()
            await ready.wait()
            if error:
                raise error

    blocks = [
        exit_block(pool.transaction()),
        exit_block(pool.transaction(), KeyError),
        exit_block(pool.acquire()),
    ]
    commit, rollback, reset = await asyncio.wait_for(
        asyncio.gather(*blocks, return_exceptions=True), 8
    )
    assert "poolwarden aborted the call" in commit.__notes__[0]
    assert isinstance(rollback, KeyError)
    assert reset is None
    await pool.use_all()


@only("postgres")
async def test_long_healthy_work_is_not_aborted(db, monkeypatch):
    monkeypatch.setattr(hung_statements, "_PROBE_DELAY_WITHOUT_TIMEOUT", 0.1)
    pool = db.pool(max_size=3, statement_timeout=0.5)

    async def own_higher_timeout():
        async with pool.acquire() as conn:
            await conn.run("SET statement_timeout = '1min'")
            await conn.run(db.sleep(3))

    async def many_short_statements():
        async with pool.acquire() as conn:
            runner = await db.call(conn.raw.cursor) if "cursors" in db.backend.traits else conn.raw
            await db.call(
                runner.executemany,
                db.backend.translate_placeholders(db.sleep("?")),
                [(0.02,)] * 150,
            )

    async def slow_application():
        async with pool.transaction() as conn:
            await conn.run("SELECT 1")
            await asyncio.sleep(3)

    await asyncio.gather(own_higher_timeout(), many_short_statements(), slow_application())
    assert pool.closed == 0


@only("postgres", "psycopg")
async def test_query_without_timeout_survives_probe_of_another_server(
    db, relay, tls_postgres, monkeypatch
):
    monkeypatch.setattr(hung_statements, "_PROBE_DELAY_WITHOUT_TIMEOUT", 0.1)
    url = relay.route(db.outside.server.url())
    pool = await db.pool(url, max_size=1, statement_timeout=None).open()
    relay.redirect(tls_postgres.port)
    await pool.query(db.sleep(2.5))
    assert relay.accepted > 1
    assert pool.closed == 0
    await pool.close()


@only("postgres", "psycopg")
async def test_hung_query_past_timeout_is_aborted_after_failover(
    db,
    relay,
    tls_postgres,
):
    pool = db.pool(relay.route(db.outside.server.url()), max_size=1, statement_timeout=0.3)
    with pytest.raises(Exception, match="another server"):
        async with pool.acquire() as conn:
            relay.redirect(tls_postgres.port)
            relay.stall_existing()
            await asyncio.wait_for(conn.run("SELECT 1"), 20)
    await pool.use_all()


@only("postgres", "psycopg")
async def test_query_survives_slow_probe_connection(db, relay, monkeypatch):
    monkeypatch.setattr(hung_statements, "_PROBE_DELAY_WITHOUT_TIMEOUT", 0.1)
    relay.connect_delay = 1.3
    pool = db.pool(relay.route(db.url), max_size=1, statement_timeout=0.1, timeout=20)
    async with pool.acquire() as conn:
        await conn.run("SET statement_timeout = 0")
        await conn.run(db.sleep(2.5))
    assert pool.closed == 0
    await pool.close()


@only("postgres")
@pytest.mark.parametrize("setting", ["role", "catalogue"])
async def test_hung_query_is_aborted_under_restricted_role(db, relay, pg_database, setting):
    server = db.outside.server
    login, owner = server.create_role(), server.create_role()
    db.outside.run(f"GRANT {owner} TO {login}")
    if setting == "role":
        db.outside.run(f"ALTER ROLE {login} SET role = {owner}")
    else:
        db.outside.run("REVOKE SELECT ON pg_roles, pg_database FROM PUBLIC")
    pool = db.pool(relay.route(server.url(pg_database, user=login)), statement_timeout=0.3)
    with pytest.raises(Exception, match="no longer running it"):
        async with pool.acquire() as conn:
            session = await conn.value(db.outside.session_id)
            role = await conn.value("SELECT current_user::text")
            relay.stall_existing()
            await asyncio.wait_for(conn.run("SELECT 1"), 8)
    assert role == (login if setting == "catalogue" else owner)
    await await_until(lambda: session not in db.outside.sessions())


@only("postgres", "psycopg")
async def test_ping_terminates_abandoned_backend_under_on_connect_role(db, pg_database):
    server = db.outside.server
    login, owner = server.create_role(), server.create_role()
    db.outside.run(f"GRANT {owner} TO {login}")
    on_connect = db.hook(lambda conn: conn.run(f"SET ROLE {owner}"))
    url = server.url(pg_database, user=login)
    pool = await db.pool(url, min_size=2, max_size=2, keepalive=0.1, on_connect=on_connect).open()
    async with pool.acquire() as conn:
        checkout = conn.raw._pw_checkout
        checkout.dialect.abandon(checkout.connection)
        await await_until(lambda: checkout.connection.backend not in db.outside.sessions())
        assert await pool.value("SELECT current_user::text") == owner


@only("postgres", "threads", "psycopg")
def test_hung_query_is_aborted_after_thread_exhaustion(relay, outside, caplog):
    def recover():
        deadline = time.monotonic() + 20
        while "start new thread" not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.01)
        threading.stack_size(0)
        ended.wait(10)
        relay.drop()

    ended = threading.Event()
    with Pool(relay.route(outside.url), statement_timeout=0.3) as pool:
        relay.stall_existing()
        recovery = threading.Thread(target=recover)
        recovery.start()
        threading.stack_size(1 << 60)  # no thread can start
        try:
            with pytest.raises(Exception, match="no longer running it"):
                pool.query("SELECT 1")
        finally:
            ended.set()
            recovery.join()
    assert "start new thread" in caplog.text
