"""Connection lifetime, keepalive, validation, setup and the timeouts that the server enforces."""

import asyncio
import time
from datetime import timedelta

import pytest

from harness.waiting import await_until
from poolwarden import ConnectFailed, PoolExhausted
from poolwarden.detectors.leaks import LeakDetector
from tests.contract.backends import only
from tests.contract.facade import Stopwatch
from tests.faults.validation import expire_validation


async def test_idle_connections_close_down_to_min_size(db):
    pool = db.pool(min_size=2, max_size=4, idle_timeout=timedelta(milliseconds=200))
    await pool.use_all()
    await await_until(lambda: pool.now.total == 2 and pool.closed == 2)
    assert pool.now.counters.opened == 4


async def test_surplus_connections_close_under_light_traffic(db):
    pool = db.pool(max_size=4, idle_timeout=0.2)
    await pool.use_all()
    watch = Stopwatch()
    while pool.now.total > 1:
        assert watch.seconds < 30
        await pool.query("SELECT 1")
        await asyncio.sleep(0.01)


async def test_connection_past_lifetime_closes_only_after_release(db):
    pool = db.pool(max_size=1, max_lifetime=0.3)
    async with pool.acquire() as conn:
        closed = pool.closed
        expires_at = conn.raw._pw_checkout.entry.expires_at
        await await_until(lambda: time.monotonic() > expires_at + 0.1)  # one maintenance tick
        assert await conn.value("SELECT 1") == 1
        assert pool.closed == closed
    await await_until(lambda: pool.closed > closed)
    await pool.use_all()


@only("postgres")
async def test_keepalive_pings_idle_connection(db, relay):
    pool = await db.pool(relay.route(db.url), keepalive=0.1).open()
    before = relay.round_trips
    await await_until(lambda: relay.round_trips >= before + 3)
    assert (pool.now.counters.opened, pool.closed) == (1, 0)


@only("server")
async def test_keepalive_replaces_dead_connection_without_request(db):
    await db.pool(keepalive=0.1).open()
    (dead,) = db.outside.sessions()
    db.outside.terminate(dead)
    await await_until(lambda: db.outside.sessions() - {dead})


@only("postgres")
async def test_checkout_pings_only_after_bypass_window(db, relay):
    pool = await db.pool(relay.route(db.url), max_size=1).open()

    async def count_checkout_round_trips():
        before = relay.round_trips
        async with pool.acquire():
            return relay.round_trips - before

    await pool.query("SELECT 1")
    assert await count_checkout_round_trips() == 0
    expire_validation(pool)
    assert await count_checkout_round_trips() == 1


async def test_on_connect_runs_once_for_each_connection(db):
    async def set_up(conn):
        calls.append(await conn.value("SELECT 1"))

    calls = []
    pool = db.pool(max_size=2, on_connect=db.hook(set_up))
    await pool.use_all()
    await pool.use_all()
    assert calls == [1, 1]


@only("asyncio")
async def test_async_pool_accepts_sync_on_connect(db):
    seen = []
    await db.pool(on_connect=seen.append).open()
    assert [isinstance(conn, db.backend.connection_type) for conn in seen] == [True]


async def test_failing_on_connect_is_reported_and_costs_no_capacity(db):
    def set_up(conn):
        if broken:
            raise RuntimeError("the hook broke")

    broken = True
    pool = db.pool(max_size=2, timeout=0.5, on_connect=set_up)
    with pytest.raises(ConnectFailed, match="the hook broke"):
        await pool.query("SELECT 1")
    broken = False
    await pool.use_all()


@only("postgres")
async def test_server_timeouts_default_on_and_none_disables_them(db):
    show = (
        "SELECT current_setting('statement_timeout'),"
        " current_setting('idle_in_transaction_session_timeout')"
    )
    assert await db.pool().query_one(show) == ("30s", "1min")
    unlimited = db.pool(statement_timeout=None, idle_in_transaction_timeout=None)
    assert await unlimited.query_one(show) == ("0", "0")


@only("postgres")
@pytest.mark.parametrize("setting", ["statement_timeout", "idle_in_transaction_session_timeout"])
@pytest.mark.parametrize("origin", ["database", "role", "url"])
async def test_default_timeout_yields_to_existing_setting(db, pg_database, setting, origin):
    server, url = db.outside.server, db.url
    if origin == "database":
        server.execute(f"ALTER DATABASE {pg_database} SET {setting} = '77s'")
    elif origin == "role":
        role = server.create_role()
        server.execute(f"ALTER ROLE {role} SET {setting} = '77s'")
        url = server.url(pg_database, user=role)
    else:
        url = server.url(pg_database, options=f"-c {setting}=77s")
    assert await db.pool(url).value(f"SHOW {setting}") == "77s"


@only("postgres")
async def test_explicit_timeout_overrides_server_setting(db, pg_database):
    db.outside.run(f"ALTER DATABASE {pg_database} SET statement_timeout = '77s'")
    assert await db.pool(statement_timeout=30).value("SHOW statement_timeout") == "30s"


@only("postgres")
async def test_statement_timeout_keeps_connection(db):
    pool = db.pool(max_size=1, statement_timeout=0.2)
    with pytest.raises(Exception, match="statement timeout"):
        await pool.query(db.sleep(10))
    await pool.use_all()
    assert pool.now.counters.opened == 1


@only("postgres")
@pytest.mark.parametrize("method", ["acquire", "transaction"])
@pytest.mark.parametrize(("seconds", "expected"), [(7, "7s"), (None, "0")])
async def test_checkout_statement_timeout_ends_at_release(pool, method, seconds, expected):
    async with getattr(pool, method)(statement_timeout=seconds) as conn:
        assert await conn.value("SHOW statement_timeout") == expected
    assert await pool.value("SHOW statement_timeout") == "30s"


@only("postgres")
async def test_rollback_preserves_statement_timeout(pool):
    with pytest.raises(ZeroDivisionError):
        async with pool.transaction(statement_timeout=7):
            raise ZeroDivisionError
    async with pool.acquire(statement_timeout=7) as conn:
        assert await conn.value("SHOW statement_timeout") == "7s"
    assert await pool.value("SHOW statement_timeout") == "30s"


@only("postgres")
async def test_idle_transaction_is_terminated_and_its_block_raises(db):
    pool = db.pool(max_size=1, idle_in_transaction_timeout=0.3)
    with pytest.raises(
        Exception,
        match=r"idle-in-transaction|server closed|connection (is closed|was lost|was closed)",
    ):
        async with pool.transaction() as conn:
            await conn.run("INSERT INTO items (id) VALUES (1)")
            await await_until(lambda: not db.outside.sessions("xact_start IS NOT NULL"))
    assert await pool.query("SELECT * FROM items") == []


@only("server")
@pytest.mark.parametrize(
    "sql", ["SELEC 'hunter2'", "SELECT 1,\n'hunter2\n' + nothing", "SET lc_messages = 'hunter2'"]
)
async def test_on_connect_error_omits_sql_values(db, sql):
    pool = db.pool(on_connect=db.hook(lambda conn: conn.run(sql)))
    with pytest.raises(ConnectFailed, match=f"on_connect's {sql[:3]}") as caught:
        await pool.query("SELECT 1")
    error = caught.value
    assert "hunter2" not in f"{error} {error.__cause__} {error.diagnosis.to_dict()}"


@only("sqlite")
async def test_failing_detector_stops_neither_connects_nor_timeouts(db, monkeypatch, caplog):
    monkeypatch.setattr(LeakDetector, "run_checks", lambda *_: 1 / 0)
    pool = db.pool(max_size=1)
    async with asyncio.timeout(20), pool.acquire():
        with pytest.raises(PoolExhausted):
            await asyncio.ensure_future(pool.take(timeout=0.1))
    await await_until(lambda: "ZeroDivisionError" in caplog.text)
    errors = [record for record in caplog.records if record.exc_info]
    assert {(record.levelname, record.exc_info[0]) for record in errors} == {
        ("ERROR", ZeroDivisionError)
    }
    assert len(errors) <= 2  # one record in 10 s
