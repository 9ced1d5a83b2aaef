"""Session resets, leak recovery, fault handling and fork safety."""

import asyncio
import gc
import multiprocessing
import pickle

import psycopg
import pytest
import sqlalchemy
from sqlalchemy import event, exc, select, text
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session

from harness.server import reserve_port
from poolwarden import ConnectionReleased, Lane
from poolwarden.sqlalchemy import lane

ONE = {"pool_size": 1, "max_overflow": 0}
# How to change a session, and how to read it back.
SETTING = {
    "postgresql": (
        "SET lock_timeout = {}",
        "SELECT setting FROM pg_settings WHERE name = 'lock_timeout'",
    ),
    "mysql": ("SET SESSION lock_wait_timeout = {}", "SELECT @@lock_wait_timeout"),
    "sqlite": ("PRAGMA cache_size = {}", "PRAGMA cache_size"),
}


def run(engine, sql):
    with engine.begin() as conn:
        result = conn.exec_driver_sql(sql)
        return result.scalar() if result.returns_rows else None


def test_borrowers_setting_is_undone_and_that_of_connect_event_survives(db):
    engine, (change, read) = db.engine(**ONE), SETTING[db.server]
    event.listen(engine, "connect", lambda conn, _: conn.cursor().execute(change.format(77)))
    event.listen(engine, "connect", lambda conn, _: conn.commit())
    for _ in range(3):  # asyncpg runs the later ones from its cache
        run(engine, change.format(5))
        assert int(run(engine, read)) == 77


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_parameterized_setting_from_connect_listener_survives_reset(pg_url, driver):
    engine = sqlalchemy.create_engine(
        pg_url.replace("://", f"+{driver}://"), plugins=["poolwarden"]
    )

    @event.listens_for(engine, "connect")
    def set_up(conn, record):
        conn.cursor().execute("SELECT set_config('app.region', %s, false)", ["eu"])

    run(engine, "SET app.region = 'us'")
    assert run(engine, "SHOW app.region") == "eu"
    assert engine.pool.warden.snapshot().counters.opened == 1
    engine.dispose()


def test_reset_does_not_fire_connect_again_for_plain_settings(either_db):
    engine, fired = either_db.engine(), []
    event.listen(
        engine, "connect", lambda conn, _: fired.append(conn.cursor().execute("SET a.b=1"))
    )
    run(engine, "SET a.b = 2")
    assert (run(engine, "SHOW a.b"), len(fired)) == ("1", 1)


def test_setting_made_through_raw_cursor_is_undone(pg_db):
    engine = pg_db.engine(**ONE)
    with engine.raw_connection() as raw:
        raw.cursor().execute("SET lock_timeout = 5")
        raw.commit()
    assert run(engine, "SHOW lock_timeout") == "0"


@pytest.mark.parametrize("hook_name", ["creator", "do_connect"])
def test_setting_from_creator_or_do_connect_survives_release(pg_url, hook_name):
    def connect(*_):
        conn = psycopg.connect(pg_url)
        conn.execute("SET a.b = 1")
        conn.commit()
        return conn

    options = {"creator": lambda: connect()} if hook_name == "creator" else {}
    engine = sqlalchemy.create_engine(pg_url, plugins=["poolwarden"], **options)
    if hook_name == "do_connect":
        event.listen(engine, "do_connect", connect)
    run(engine, "SET a.b = 2")
    assert run(engine, "SHOW a.b") == "1"
    engine.dispose()


def test_do_connect_listener_that_supplies_token_does_not_cost_connections(either_db):
    engine = either_db.engine()
    event.listen(engine, "do_connect", lambda d, r, a, keywords: keywords.update(password="token"))
    run(engine, "SET a.b = 2")
    assert run(engine, "SHOW a.b") == ""
    assert engine.pool.warden.snapshot().counters.opened == 1


def test_dropped_session_is_rolled_back_and_reclaimed_and_its_line_logged(db, caplog):
    db.run("CREATE TABLE notes (id integer)")
    engine, checkins = db.engine(**ONE, pool_timeout=20), []
    event.listen(engine, "checkin", lambda *_: checkins.append(1))

    def drop_session():
        Session(engine).execute(text("INSERT INTO notes VALUES (1)"))

    gc.disable()  # it is in a reference cycle, which the pool must find by itself
    try:
        drop_session()
        with engine.connect() as conn:
            assert checkins == [1]
            conn.execute(text("INSERT INTO notes VALUES (2)"))
    finally:
        gc.enable()
    assert db.run("SELECT id FROM notes") == []
    line = drop_session.__code__.co_firstlineno + 1
    db.wait_until(lambda: f"test_protection.py:{line} in " in caplog.text)


def test_dropped_connections_autocommit_does_not_reach_next_borrower(db):
    db.run("CREATE TABLE notes (id integer)")
    engine = db.engine(**ONE)
    engine.connect().execution_options(isolation_level="AUTOCOMMIT")
    with engine.connect() as conn:
        conn.execute(text("INSERT INTO notes VALUES (1)"))
    assert db.run("SELECT id FROM notes") == []


def kill(db, backend):
    if db.server == "mysql":
        db.run(f"KILL {backend}")
        listed = f"SELECT 1 FROM information_schema.processlist WHERE id = {backend}"
        db.wait_until(lambda: not db.run(listed))
    else:
        db.run(f"SELECT pg_terminate_backend({backend}, 10000)")


def test_commit_after_caught_connection_loss_raises_a_disconnect_error(pg_db):
    with pg_db.engine().connect() as conn:
        conn.exec_driver_sql("CREATE TABLE notes ()")
        kill(pg_db, conn.exec_driver_sql("SELECT pg_backend_pid()").scalar())
        with pytest.raises(Exception, match=r"closed|terminat"):
            conn.connection.cursor().execute("SELECT 1")  # SQLAlchemy does not see this error
        with pytest.raises((exc.OperationalError, exc.InterfaceError)) as raised:
            conn.commit()
    assert raised.value.connection_invalidated


def test_dead_idle_connection_is_replaced_and_dead_checkout_raises(server_db):
    engine = server_db.engine(**ONE)
    backend_id_sql = (
        "SELECT connection_id()" if server_db.server == "mysql" else "SELECT pg_backend_pid()"
    )
    kill(server_db, run(engine, backend_id_sql))
    with engine.connect() as conn:
        kill(server_db, conn.exec_driver_sql(backend_id_sql).scalar())
        with pytest.raises(exc.DBAPIError) as raised:
            conn.execute(select(1))
    assert raised.value.connection_invalidated
    assert run(engine, "SELECT 1") == 1


def test_rejected_connect_raises_queue_pool_error_with_diagnosis(server_db):
    def capture_error(engine):
        with pytest.raises(Exception, match="missing") as raised:
            engine.connect()
        return raised.value

    url = server_db.url.set(database="missing")
    ours = capture_error(server_db.engine(url))
    assert type(ours) is type(capture_error(server_db.engine(url, stock=True)))
    assert ours.diagnosis.cause == "unreachable"


def test_server_that_stays_down_raises_operational_error(pg_url):
    port, holder = reserve_port()
    url = sqlalchemy.make_url(pg_url).set(port=port)
    options = {"pool_timeout": 0.2, "poolwarden": {"connect_timeout": 0.2}}
    engine = sqlalchemy.create_engine(url, plugins=["poolwarden"], **options)
    with holder, pytest.raises(exc.OperationalError, match="refused") as raised:
        engine.connect()
    assert raised.value.diagnosis.cause == "unreachable"
    engine.dispose()


def test_error_in_connect_event_reaches_caller(either_db):
    engine = either_db.engine()
    event.listen(engine, "connect", lambda *_: {}["setting"], once=True)
    with pytest.raises(KeyError, match="setting"):
        engine.connect()
    assert run(engine, "SELECT 1") == 1


def test_timeout_is_sqlalchemys_and_survives_pickling(either_db):
    engine = either_db.engine(**ONE, pool_timeout=0.05)
    with engine.connect(), pytest.raises(exc.TimeoutError, match="1 of 1 in use") as raised:
        engine.connect()
    assert pickle.loads(pickle.dumps(raised.value)).diagnosis == raised.value.diagnosis


def test_lanes_are_chosen_by_execution_option_or_by_block(either_db):
    lanes = {"batch": Lane(max_size=1, timeout=0.05, statement_timeout=7)}
    engine = either_db.engine(poolwarden={"lanes": lanes, "multiplex": False})
    batch = engine.execution_options(poolwarden_lane="batch").execution_options(yield_per=5)
    with Session(batch) as session:
        assert session.scalar(text("SELECT current_setting('statement_timeout')")) == "7s"
        with lane("batch"), pytest.raises(exc.TimeoutError, match="lane 'batch'"):
            engine.connect()
    assert run(engine, "SHOW statement_timeout") == "0"
    with pytest.raises(ValueError, match="no lane 'bacth'"):
        engine.execution_options(poolwarden_lane="bacth").connect()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("disposal", [None, {"close": False}, {"close": True}])
def test_forked_child_gets_its_own_connections_and_parents_are_untouched(pg_url, disposal):
    engine = sqlalchemy.create_engine(pg_url, plugins=["poolwarden"])
    backend_id_sql, forking = "SELECT pg_backend_pid()", multiprocessing.get_context("fork")
    with engine.connect() as held:
        held.execute(text("SET LOCAL a.b = 1"))
        parents = {held.scalar(text(backend_id_sql)), idle := run(engine, backend_id_sql)}

        def child():
            if disposal:
                engine.dispose(**disposal)
            held.close()
            assert run(engine, backend_id_sql) not in parents

        process = forking.Process(target=child)
        process.start()
        process.join()
        assert process.exitcode == 0
        assert (held.scalar(text("SHOW a.b")), run(engine, backend_id_sql)) == ("1", idle)
    engine.dispose()


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_async_engine_survives_cancellation_and_change_of_event_loop(pg_url, admin, driver):
    url = pg_url.replace("://", f"+{driver}://")
    engine = create_async_engine(url, plugins=["poolwarden"], pool_size=2, max_overflow=0)

    async def work(seconds, timeout):
        async with asyncio.timeout(timeout), engine.begin() as conn:
            await conn.execute(text(f"SELECT pg_sleep({seconds})"))

    async def cancel_requests():
        slow_requests = [work(60, n / 100) for n in range(30)]
        outcomes = await asyncio.gather(*slow_requests, return_exceptions=True)
        assert {type(outcome) for outcome in outcomes} == {TimeoutError}
        await asyncio.gather(*(work(0, 20) for _ in range(10)))
        assert engine.pool.checkedout() == 0

    asyncio.run(cancel_requests())
    asyncio.run(work(0, 20))
    asyncio.run(engine.dispose())
    sleeping = "SELECT FROM pg_stat_activity WHERE state = 'active' AND query LIKE '%sleep(60)'"
    assert admin.execute(sleeping).fetchall() == []


@pytest.mark.parametrize("set_up", ["SELECT 1", "SELECT set_config('app.name', 'shop', false)"])
def test_reset_reverts_info(pg_db, set_up):
    engine = pg_db.engine(**ONE)

    @event.listens_for(engine, "connect")
    def on_connect(dbapi_connection, record):
        record.info["connects"] = record.info.get("connects", 0) + 1
        dbapi_connection.cursor().execute(set_up)

    for _ in range(3):
        with engine.begin() as conn:
            if conn.info.get("tenant") != "acme":
                conn.exec_driver_sql("SET search_path = acme")
                conn.info["tenant"] = "acme"
            assert conn.scalar(text("SHOW search_path")) == "acme"
            assert conn.info["connects"] == 1


def test_lane_decorates_async_function(pg_url):
    options = {"lanes": {"batch": Lane(statement_timeout=9)}}
    engine = create_async_engine(pg_url, plugins=["poolwarden"], poolwarden=options)

    async def get_timeout():
        async with engine.connect() as conn:
            return await conn.scalar(text("SHOW statement_timeout"))

    async def run_both():
        answers = [await lane("batch")(get_timeout)(), await get_timeout()]
        await engine.dispose()
        return answers

    assert asyncio.run(run_both()) == ["9s", "0"]


def test_raw_cursor_ends_with_its_checkout(blocking_db):
    engine = blocking_db.engine(**ONE)
    with engine.connect() as conn:
        cursor = conn.connection.cursor()
    with engine.connect(), pytest.raises(ConnectionReleased):
        cursor.execute("SELECT 1")


def test_raw_cursor_keeps_its_dropped_connection_for_as_long_as_it_lives(blocking_db):
    blocking_db.run("CREATE TABLE notes (n integer)")
    engine = blocking_db.engine(pool_timeout=0.3, **ONE)
    cursor = engine.raw_connection().cursor()
    with pytest.raises(exc.TimeoutError):
        engine.connect()
    cursor.execute("INSERT INTO notes VALUES (1)")
    cursor.connection.commit()
    del cursor
    blocking_db.wait_until(lambda: not engine.pool.warden.snapshot().in_use)
    assert blocking_db.run("SELECT n FROM notes") == [(1,)]
