"""The objects of one checkout, its validation, and how it ends."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy
from sqlalchemy import event, exc, text
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session

from poolwarden import ConnectionReleased
from tests.sqlalchemy.test_protection import ONE, kill, run

NOTES = "CREATE TABLE notes (id integer PRIMARY KEY)"
INSERT = text("INSERT INTO notes VALUES (1)")


def get_backend_id(db, engine):
    function = "connection_id" if db.server == "mysql" else "pg_backend_pid"
    return run(engine, f"SELECT {function}()")


def test_kept_objects_raise_and_leave_next_borrowers_write_alone(db):
    db.run(NOTES)
    engine, listener_connections, result_cursors = db.engine(**ONE), [], []
    event.listen(engine, "checkout", lambda conn, *_: listener_connections.append(conn))
    event.listen(
        engine, "after_cursor_execute", lambda _, cursor, *a: result_cursors.append(cursor)
    )
    with engine.connect() as conn:
        conn.execute(text("SELECT 1"))
        connections = [conn.connection.dbapi_connection, listener_connections[0]]
        cursors = [conn.connection.cursor(), result_cursors[-1]]
    with engine.begin() as conn:
        conn.execute(INSERT)
        for connection in connections:
            for method in (connection.rollback, connection.commit):
                with pytest.raises(ConnectionReleased):
                    method()
            with pytest.raises(ConnectionReleased):
                connection.cursor().execute("DELETE FROM notes")
        for cursor in cursors:
            with pytest.raises(ConnectionReleased):
                cursor.execute("DELETE FROM notes")
    assert db.run("SELECT id FROM notes") == [(1,)]


def test_kept_driver_connection_raises(server_db):
    if server_db.url.get_driver_name() == "psycopg2":
        attribute = "dbapi_connection"  # its `driver_connection` is the C object
    else:
        attribute = "driver_connection"
    engine = server_db.engine(**ONE)
    with engine.connect() as conn:
        kept = getattr(conn.connection, attribute)
    with engine.connect(), pytest.raises(ConnectionReleased):
        kept.cursor()


def test_attribute_set_by_connect_listener_is_visible_in_each_checkout(pg_url):
    engine = sqlalchemy.create_engine(pg_url, plugins=["poolwarden"])
    event.listen(engine, "connect", lambda conn, _: setattr(conn, "shard_name", "east"))
    with engine.connect() as conn:
        assert conn.connection.dbapi_connection.shard_name == "east"
    engine.dispose()


class ConnectionWrapper:
    def __init__(self, connection):
        vars(self).update(wrapped=connection, cursor_count=[0])

    def __getattr__(self, name):
        return getattr(self.wrapped, name)

    def __setattr__(self, name, value):
        setattr(self.wrapped, name, value)

    def cursor(self, *args, **kwargs):
        self.cursor_count[0] += 1
        return self.wrapped.cursor(*args, **kwargs)


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
@pytest.mark.anyio
async def test_wrapped_async_connection_is_used_and_ends_with_its_checkout(pg_url, driver):
    url = pg_url.replace("://", f"+{driver}://")
    engine, wrappers = create_async_engine(url, plugins=["poolwarden"], **ONE), []

    @event.listens_for(engine.sync_engine, "do_connect")
    def connect(dialect, record, args, kwargs):
        wrappers.append(ConnectionWrapper(dialect.connect(*args, **kwargs)))
        return wrappers[-1]

    async with engine.begin() as conn:
        cursor_count = wrappers[0].cursor_count[0]
        await conn.execute(text("SET app.tenant = 'acme'"))
        assert wrappers[0].cursor_count[0] == cursor_count + 1
        kept = (await conn.get_raw_connection()).dbapi_connection
        cursor = await conn.run_sync(lambda _: kept.cursor())
    async with engine.connect() as conn:
        assert not await conn.scalar(text("SELECT current_setting('app.tenant', true)"))
        for use in (lambda _: kept.rollback(), lambda _: cursor.execute("SELECT 1")):
            with pytest.raises(ConnectionReleased):
                await conn.run_sync(use)
    await engine.dispose()


@pytest.mark.parametrize("commit_sql", [None, "COMMIT"])
def test_commit_after_caught_error_raises_only_if_it_loses_a_write(pg_db, commit_sql):
    pg_db.run(NOTES)
    engine = pg_db.engine(**ONE)

    def commit_after_error(statement):
        with Session(engine) as session:
            session.execute(statement)
            with contextlib.suppress(exc.DBAPIError):
                session.execute(text("SELECT 1 / 0"))
            session.execute(text(commit_sql)) if commit_sql else session.commit()

    with pytest.raises(exc.InternalError, match="rolled back"):
        commit_after_error(INSERT)
    if not commit_sql:
        commit_after_error(text("SELECT 1"))
    with Session(engine) as session:
        session.execute(INSERT)
        with contextlib.suppress(exc.DBAPIError), session.begin_nested():
            session.execute(INSERT)
        session.commit()
    assert pg_db.run("SELECT id FROM notes") == [(1,)]


def test_pre_ping_runs_dialects_ping_on_a_recently_used_connection(server_db):
    engine = server_db.engine(**ONE, pool_pre_ping=True)
    backend_id, ping, outcomes = get_backend_id(server_db, engine), engine.dialect.do_ping, []

    def kill_and_ping(connection):  # after the pool's own poll of the socket
        if not outcomes:
            kill(server_db, backend_id)
        outcomes.append("pinged")
        return ping(connection)

    engine.dialect.do_ping = kill_and_ping
    event.listen(engine, "handle_error", lambda context: outcomes.append(context.is_pre_ping))
    event.listen(engine, "invalidate", lambda *_: outcomes.append("invalidate"))
    new_backend_id = get_backend_id(server_db, engine)
    assert new_backend_id != backend_id
    assert outcomes == ["pinged", True, "invalidate"]
    assert get_backend_id(server_db, engine) == new_backend_id
    assert outcomes[3:] == ["pinged"]
    assert engine.pool.warden.snapshot().counters.resets == 0


def test_dead_idle_connection_fires_handle_error_and_invalidate(server_db):
    engine, event_names = server_db.engine(**ONE, pool_pre_ping=True), []
    for name in ("handle_error", "invalidate", "close"):
        event.listen(engine, name, lambda *_, name=name: event_names.append(name))
    kill(server_db, get_backend_id(server_db, engine))
    assert run(engine, "SELECT 1") == 1
    server_db.wait_until(lambda: "close" in event_names)
    assert event_names == ["handle_error", "invalidate", "close"]


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
@pytest.mark.parametrize("is_in_statement", [False, True])
@pytest.mark.anyio
async def test_cancelled_block_has_freed_its_locks_on_exit(pg_url, admin, driver, is_in_statement):
    engine = create_async_engine(pg_url.replace("://", f"+{driver}://"), plugins=["poolwarden"])
    for _ in range(8):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as timeout, engine.begin() as conn:
                await conn.execute(text("SELECT pg_advisory_xact_lock(1)"))
                timeout.reschedule(asyncio.get_running_loop().time() + 0.02)
                await (
                    conn.execute(text("SELECT pg_sleep(60)"))
                    if is_in_statement
                    else asyncio.sleep(60)
                )
        assert admin.execute("SELECT pg_try_advisory_xact_lock(1)").fetchone() == (True,)
    await engine.dispose()


def test_statement_prepared_for_a_temporary_table_is_not_reused(pg_db):
    engine = pg_db.engine(**ONE)
    for column_type, amount in (("integer", 1), ("float8", 9.99)):
        with engine.begin() as conn:
            conn.execute(text(f"CREATE TEMP TABLE staging (amount {column_type}) ON COMMIT DROP"))
            for _ in range(7):  # psycopg prepares a statement at its sixth execution
                conn.execute(text("INSERT INTO staging VALUES (:amount)"), {"amount": amount})
            assert set(conn.scalars(text("SELECT amount FROM staging"))) == {amount}


@pytest.mark.anyio
async def test_idle_async_engine_has_no_task(pg_url):
    earlier_tasks = asyncio.all_tasks()
    engine = create_async_engine(pg_url, plugins=["poolwarden"])
    async with engine.connect() as conn:
        await conn.execute(text("SELECT 1"))
    async with asyncio.timeout(10):
        await asyncio.gather(*(asyncio.all_tasks() - earlier_tasks))
    await engine.dispose()


def test_async_engine_closes_its_connections_when_the_loop_ends(pg_url):
    engine, closed_connections = create_async_engine(pg_url, plugins=["poolwarden"]), []

    async def connect():
        async with engine.connect() as conn:
            closed_connections.append((await conn.get_raw_connection()).driver_connection.unwrap())

    asyncio.run(connect())
    assert closed_connections[0].closed


def test_only_one_waiter_outlasts_pool_timeout_for_a_cold_pools_slot(tmp_path):
    options = {"pool_timeout": 0.05, "poolwarden": {"connect_timeout": 60}, **ONE}
    engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/a.db?plugin=poolwarden", **options)
    # Each request has passed the pool's fast path, and none is in the queue yet.
    runtime, barrier = engine.pool.warden._runtime, threading.Barrier(4)
    create_wakeup = runtime.create_wakeup
    runtime.create_wakeup = lambda: (barrier.wait(20), create_wakeup())[1]
    with ThreadPoolExecutor(4) as threads:
        futures = [threads.submit(engine.connect) for _ in range(4)]
        errors = [future.exception(20) for future in futures]
    assert [type(error) for error in errors].count(exc.TimeoutError) == 3
    futures[errors.index(None)].result().close()
    engine.dispose()
