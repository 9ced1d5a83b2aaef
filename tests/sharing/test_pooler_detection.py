"""Which mode a pooler is in. Transaction mode must never be taken for session mode."""

import asyncio
import itertools
import struct
import threading
from contextlib import ExitStack, contextmanager

import psycopg
import pytest

from harness.pgbouncer import PgBouncer
from harness.relay import Relay
from harness.waiting import await_until
from poolwarden import SessionStatementError
from tests.contract.backends import only
from tests.contract.session_state import FULL_STATE, TENANT

pytestmark = pytest.mark.anyio


class LoadBalancer(Relay):
    """Sends consecutive connections to consecutive ports."""

    def __init__(self, ports):
        self._ports = itertools.cycle(ports)
        super().__init__(0)

    target = property(lambda self: next(self._ports), lambda self, port: None)


class PidRewritingRelay(Relay):
    """Announces a backend pid of its own on a direct connection, as Neon's proxy does."""

    async def _write(self, link, queue, sink, *, is_reply):
        header = b"K" + struct.pack("!i", 12)  # BackendKeyData
        while is_reply and (data := await queue.get()):
            before, found, after = data.partition(header)
            sink.write(before + found + struct.pack("!i", 7) + after[4:] if found else data)
            if found:
                break
        await super()._write(link, queue, sink, is_reply=is_reply)


async def detect_mode(db, url, **options):
    """Open a pool, and return the mode that its treatment of SET shows."""
    pool = db.pool(url, timeout=30, connect_timeout=30, **{"max_size": 1} | options)
    try:
        await pool.open()
        expected = await pool.query_one(FULL_STATE)
        async with pool.acquire() as conn:
            await conn.run("SET app.tenant = 'acme'")
            await conn.run("SET ROLE pg_monitor")
            assert await conn.value(TENANT) == "acme"
        assert await pool.query_one(FULL_STATE) == expected
        assert pool.closed == 0
        return "session"
    except SessionStatementError:
        return "transaction"
    finally:
        await pool.close()


def start_backends(url, count):
    with ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(psycopg.connect(url)).execute("SELECT 1")


@contextmanager
def run_traffic(url, client_count):
    is_stopped = threading.Event()

    def run_client():
        with psycopg.connect(url, autocommit=True, prepare_threshold=None) as conn:
            while not is_stopped.is_set():
                conn.execute("SELECT pg_sleep(0.001)")

    threads = [threading.Thread(target=run_client) for _ in range(client_count)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        is_stopped.set()
        for thread in threads:
            thread.join()


@only("postgres")
@pytest.mark.parametrize("mode", ["session", "transaction"])
async def test_mode_is_detected_at_each_pool_size_and_backend_order(
    db, postgres, pg_database, mode
):
    with PgBouncer(postgres, pool_mode=mode) as bouncer:
        url = bouncer.url(pg_database)
        for pool_size, round_robin in [(1, 0), (2, 0), (2, 1), (3, 1)]:
            bouncer.run_admin_command(f"SET default_pool_size = {pool_size}")
            bouncer.run_admin_command(f"SET server_round_robin = {round_robin}")
            start_backends(url, pool_size)
            assert await detect_mode(db, url) == mode, (pool_size, round_robin)


@only("postgres", "load")
@pytest.mark.parametrize("mode", ["session", "transaction"])
async def test_mode_is_detected_under_traffic_from_other_clients(db, postgres, pg_database, mode):
    with PgBouncer(postgres, pool_mode=mode, default_pool_size=4) as bouncer:
        url = bouncer.url(pg_database)
        with run_traffic(url, client_count=2):
            for round_robin in [0, 0, 0, 1, 1]:
                bouncer.run_admin_command(f"SET server_round_robin = {round_robin}")
                assert await detect_mode(db, url) == mode


@only("postgres", "load")
async def test_session_mode_is_detected_when_min_size_takes_every_backend(
    db, postgres, pg_database
):
    with PgBouncer(postgres, pool_mode="session", default_pool_size=3) as bouncer:
        assert await detect_mode(db, bouncer.url(pg_database), min_size=3, max_size=3) == "session"


@only("postgres", "load")
@pytest.mark.parametrize("mode", ["session", "transaction"])
async def test_mode_is_detected_when_clients_reach_different_poolers(
    db, postgres, pg_database, mode
):
    """In transaction mode, each client then keeps one backend that the other never gets."""
    with (
        PgBouncer(postgres, pool_mode=mode, default_pool_size=1) as first,
        PgBouncer(postgres, pool_mode=mode, default_pool_size=1) as second,
        LoadBalancer([first.port, second.port]) as balancer,
    ):
        assert await detect_mode(db, balancer.route(first.url(pg_database))) == mode
        for bouncer in (first, second):
            with psycopg.connect(bouncer.url(pg_database)) as conn:
                assert conn.execute("SELECT pg_listening_channels()").fetchall() == []


@only("postgres", "load")
async def test_saturated_second_pooler_is_not_taken_for_session_mode(db, postgres, pg_database):
    with (
        PgBouncer(postgres, default_pool_size=1) as first,
        PgBouncer(postgres, default_pool_size=1) as second,
        LoadBalancer([first.port, second.port]) as balancer,
        psycopg.connect(second.url(pg_database)) as blocker,
    ):
        blocker.execute("SELECT 1")
        detection = asyncio.ensure_future(detect_mode(db, balancer.route(first.url(pg_database))))
        await await_until(
            lambda: detection.done() or (balancer.accepted, balancer.open_count) == (2, 1)
        )
        blocker.commit()
        assert await detection == "transaction"


@only("postgres")
async def test_direct_connection_with_invented_pid_keeps_its_session(db, postgres):
    with PidRewritingRelay(postgres.port) as relay:
        with psycopg.connect(relay.route(db.url)) as conn:
            assert conn.info.backend_pid == 7
        assert await detect_mode(db, relay.route(db.url)) == "session"


@only("postgres", "load")
async def test_change_to_transaction_mode_is_detected_by_validation(db, postgres, pg_database):
    with PgBouncer(postgres, pool_mode="session", server_round_robin=1) as bouncer:
        start_backends(bouncer.url(pg_database), 3)
        pool = await db.pool(bouncer.url(pg_database), max_size=1, keepalive=0.05).open()
        bouncer.run_admin_command("SET pool_mode = 'transaction'")
        await await_until(lambda: pool.closed)
        async with pool.acquire() as conn:
            with pytest.raises(SessionStatementError):
                await conn.run("SET app.tenant = 'acme'")


@only("postgres")
async def test_first_connection_waits_in_the_pooler_queue_once(db, postgres, pg_database):
    """Each transaction waits for a backend, so many would exceed the timeout on a busy pooler."""
    with PgBouncer(postgres) as bouncer:
        pool = db.pool(bouncer.url(pg_database), pooler=True, min_size=1, max_size=1)
        await pool.open()
        stats = bouncer.run_admin_command("SHOW STATS")
        await pool.close()
    [row] = [row for row in stats if row["database"] == pg_database]
    assert row["total_query_count"] > 5
    assert row["total_xact_count"] == 1
