"""Restarts, failover, refusals, changing credentials and addresses, and retirement."""

import asyncio
import socket
import threading
from contextlib import suppress

import psycopg
import pytest

from harness.postgres import Postgres
from harness.relay import Relay
from harness.waiting import await_until, wait_until
from poolwarden import ConnectFailed, Pool, PoolError
from poolwarden.core import maintenance
from tests.contract.backends import only
from tests.contract.facade import Stopwatch


@only("postgres", "load")
async def test_pool_survives_outage_without_a_connection_storm(db):
    causes = set()

    async def retry_query():
        while True:
            try:
                return await pool.value("SELECT 1")
            except PoolError as error:
                causes.add(error.diagnosis.cause)
                await asyncio.sleep(0.01)

    with Postgres() as server, Relay(server.port) as relay:
        pool = await db.pool(relay.route(server.url()), min_size=5, timeout=0.3).open()
        await asyncio.to_thread(server.stop)
        await await_until(lambda: relay.open_count == 0)
        callers = asyncio.gather(*(retry_query() for _ in range(20)))
        before, outage = relay.accepted, Stopwatch()
        await asyncio.sleep(1.5)
        attempts_a_second = (relay.accepted - before) / outage.seconds
        await asyncio.to_thread(server.start)
        recovery = Stopwatch()
        assert await asyncio.wait_for(callers, 10) == [1] * 20
        assert recovery.seconds < 0.5 + 1  # the last second is margin
        assert 0 < attempts_a_second < 30
        assert "unreachable" in causes
        await pool.use_all()


@only("postgres")
async def test_idle_pool_refills_min_size_after_outage(db, relay):
    pool = await db.pool(relay.route(db.url), min_size=2, keepalive=0.1).open()
    relay.refuse()
    relay.drop()
    await await_until(lambda: pool.now.idle == 0 and pool.closed == 2)
    await asyncio.sleep(0.3)
    relay.resume()
    await await_until(lambda: pool.now.idle == 2)


async def count_failures(pool, writes):
    failures = 0
    for n in range(writes):
        try:
            await pool.execute("INSERT INTO ledger VALUES (?)", n)
        except Exception as error:
            assert "read-only" in str(error)
            failures += 1
    return failures


@only("postgres")
async def test_after_a_failover_one_failure_replaces_every_connection(db):
    with Postgres() as primary, Relay(primary.port) as relay:
        primary.execute("CREATE TABLE ledger (n integer)")
        with primary.create_standby() as standby:
            pool = await db.pool(relay.route(primary.url()), min_size=5, max_size=5).open()
            standby.promote()
            primary.execute("ALTER SYSTEM SET default_transaction_read_only = on")
            primary.execute("SELECT pg_reload_conf()")
            await await_until(lambda: primary.execute("SHOW transaction_read_only") == [("on",)])
            relay.redirect(standby.port)
            failures = await count_failures(pool, 1)
            failures += sum(await asyncio.gather(*(count_failures(pool, 10) for _ in range(10))))
            assert failures <= 1
            assert standby.execute("SELECT count(*) FROM ledger") == [(101 - failures,)]


@only("postgres", "threads", "psycopg")
async def test_pool_that_only_reads_keeps_its_replicas_beside_the_primary(db):
    with Postgres() as primary, primary.create_standby() as replica, Relay(replica.port) as relay:
        pool = db.pool(relay.route(primary.url()), max_size=2)
        async with pool.acquire() as first:
            relay.redirect(primary.port)
            async with pool.acquire() as second:
                assert await first.value("SELECT pg_is_in_recovery()")
                assert not await second.value("SELECT pg_is_in_recovery()")
        assert pool.closed == 0
        await pool.close()


@only("postgres", "load")
async def test_pool_meant_for_a_replica_does_not_churn(db):
    with Postgres() as primary:
        primary.execute("CREATE TABLE ledger (n integer)")
        with primary.create_standby() as standby:
            pool = await db.pool(standby.url(), min_size=2, max_size=2).open()
            assert await count_failures(pool, 20) == 20
            assert pool.now.counters.opened == 2


@only("postgres")
@pytest.mark.parametrize("method", ["open", "take"])
@pytest.mark.parametrize("mistake", ["password", "database"])
async def test_rejected_login_fails_immediately_with_server_message(db, postgres, method, mistake):
    url, words = postgres.url("nowhere"), 'database "nowhere" does not exist'
    if mistake == "password":
        url = postgres.url(user=postgres.create_role(password="right"), password="wrong")
        words = "password authentication failed"
    pool = db.pool(url, timeout=30)
    watch = Stopwatch()
    for _ in range(2):
        with pytest.raises(ConnectFailed, match=words) as caught:
            await getattr(pool, method)()
    assert watch.seconds < 5
    assert caught.value.diagnosis.cause == "unreachable"


@only("postgres")
async def test_pool_at_server_limit_uses_open_connections_and_reports_cause(db, postgres, relay):
    role = postgres.create_role(connection_limit=2)
    pool = db.pool(relay.route(postgres.url(user=role)), max_size=6, multiplex=False)

    async def worker():
        for _ in range(10):
            await pool.query(db.sleep(0.01))

    await pool.use_all(2)
    watch = Stopwatch()
    await asyncio.gather(*(worker() for _ in range(10)))
    assert relay.accepted < 10 + 30 * watch.seconds
    async with pool.acquire(), pool.acquire():
        with pytest.raises(PoolError, match="too many connections") as caught:
            await pool.take(timeout=0.3)
        assert caught.value.diagnosis.cause == "server_full"
        waiter = await pool.queue(pool.value("SELECT 1"))
        postgres.execute(f"ALTER ROLE {role} CONNECTION LIMIT -1")
        assert await waiter == 1


@only("postgres")
async def test_each_attempt_asks_for_the_password_again(db, postgres):
    token = "first"
    role = postgres.create_role(password=token)
    pool = db.pool(postgres.url(user=role), max_size=2, password=lambda: token)
    async with pool.acquire():
        postgres.set_password(role, token := "second")
        assert await pool.value("SELECT 1") == 1


@only("postgres")
async def test_password_source_that_fails_is_reported_and_asked_again(db, postgres):
    def password():
        if vault_is_down:
            raise OSError("the vault is down")
        return "right"

    vault_is_down = True
    url = postgres.url(user=postgres.create_role(password="right"))
    pool = db.pool(url, max_size=2, timeout=0.3, password=password)
    with pytest.raises(ConnectFailed, match="the vault is down"):
        await pool.take()
    vault_is_down = False
    await pool.use_all()


@only("postgres", "-psycopg2")  # for which libpq resolves it, past the patch
async def test_each_attempt_resolves_the_host_name_again(db, postgres, relay, monkeypatch):
    resolve, current = socket.getaddrinfo, relay

    def resolve_moving_host(host, *args, **kwargs):
        return resolve(current.host if host == "localhost" else host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_moving_host)
    pool = db.pool(relay.route(db.url).replace(relay.host, "localhost"), max_size=2)
    with Relay(postgres.port, host="127.0.0.2", port=relay.port) as moved:
        async with pool.acquire():
            current = moved
            await pool.query("SELECT 1")
        assert (relay.open_count, moved.open_count) == (1, 1)


@only("postgres", "load")
async def test_connections_opened_together_are_replaced_gradually(db, relay):
    relay.connect_delay = 0.03
    pool = await db.pool(relay.route(db.url), min_size=8, max_size=8, max_lifetime=1.5).open()
    first_generation = db.outside.sessions()
    idle = []

    def are_all_replaced():
        idle.append(pool.now.idle)
        return not first_generation & db.outside.sessions()

    await await_until(are_all_replaced, timeout=10)
    assert min(idle) >= 4


@only("postgres")
async def test_stalled_connection_attempt_times_out_and_is_retried(db, relay):
    relay.stall()
    pool = db.pool(relay.route(db.url), max_size=1, timeout=0.2, connect_timeout=0.3)
    watch = Stopwatch()
    with pytest.raises(PoolError) as caught:
        await pool.take()
    with suppress(PoolError):
        await pool.open()
    assert watch.seconds < 3
    assert caught.value.diagnosis.cause == "unreachable"
    relay.stall_existing()
    await pool.use_all()


@only("postgres")
@pytest.mark.parametrize("fault", ["cancelled", "closed", "closing"])
async def test_connection_killed_during_setup_is_not_a_rejected_login(db, relay, fault):
    faults = [fault]

    async def set_up(conn):
        if faults and faults.pop() == "cancelled":
            await conn.run("SELECT pg_cancel_backend(pg_backend_pid()), pg_sleep(5)")
        elif relay.accepted == 1:
            session = await conn.value(db.outside.session_id)
            relay.latency = 0.2 * (fault == "closing")  # between the FATAL message and the close
            db.outside.terminate(session)
            await asyncio.sleep(0.3)
            relay.latency = 0
            await conn.run("SELECT 1")

    pool = db.pool(relay.route(db.url), max_size=1, on_connect=db.hook(set_up))
    assert await pool.value("SELECT 1") == 1
    assert pool.now.counters.connect_failures == 1


@only("threads", "psycopg")
def test_timed_out_attempt_is_not_set_up_in_full_pool(db, monkeypatch):
    monkeypatch.setattr(maintenance, "_ABORT_GRACE_PERIOD", 0.05)
    go_on, made, set_up = threading.Event(), [], []
    delays = iter([go_on.wait])

    def connect():
        next(delays, bool)()
        made.append(conn := psycopg.connect(db.url))
        return conn

    with Pool(connect, max_size=1, connect_timeout=1, on_connect=set_up.append) as pool:
        go_on.set()
        wait_until(lambda: len(made) == 2 and made[1].closed)
        assert (len(set_up), pool.query_one("SELECT 1")) == (1, (1,))
