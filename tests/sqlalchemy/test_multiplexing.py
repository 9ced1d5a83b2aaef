"""Idle holders give up their connections, and behave as if they had kept them."""

import asyncio
import contextlib
import functools
import gc
import pickle
from collections import Counter

import pytest
from sqlalchemy import event, exc, select, text
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column
from sqlalchemy.util import await_, greenlet_spawn

from tests.sqlalchemy.conftest import POSTGRESQL, build_fixture

async_db = build_fixture(["postgresql+psycopg_async", "postgresql+asyncpg"])
# On psycopg2, these options may run SET, which pins.
options_db = build_fixture(POSTGRESQL[:3])

ONE = text("SELECT 1")
PIN = text("SET work_mem = '77MB'")
ALWAYS = {"multiplex": "always"}


class Base(DeclarativeBase):
    pass


class Item(Base):
    __tablename__ = "items"
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    amount: Mapped[int] = mapped_column(default=0)


def create_engine(db, **options):
    """Two connections, since a pool of one never detaches."""
    db.run(
        "CREATE TABLE IF NOT EXISTS items (id int PRIMARY KEY, amount int)",
        "INSERT INTO items SELECT generate_series(0, 29), 0 ON CONFLICT DO NOTHING",
    )
    return db.engine(**{"pool_size": 2, "max_overflow": 0, "pool_timeout": 10} | options)


def get_snapshot(engine):
    return engine.pool.warden.snapshot()


def wait_until_idle(db, engine):
    db.wait_until(lambda: get_snapshot(engine).idle == 2)


@contextlib.contextmanager
def occupy(engine, count=2):
    """Hold `count` pinned connections, which takes them from any holder that can be detached."""
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(engine.connect()).execute(PIN)
        yield


def detach_holder(engine):
    with occupy(engine):
        assert get_snapshot(engine).detached == 1


def assert_pinned(db, engine):
    def acquire():
        pool = engine.pool.warden
        with pytest.raises(Exception, match="2 of 2 in use"):
            await_(pool.acquire(timeout=0.15)) if db.is_async else pool.acquire(timeout=0.15)

    with occupy(engine, 1):
        db.run_concurrently([acquire])
    assert get_snapshot(engine).counters.detaches == 0


def test_sessions_that_pause_between_read_and_write_exceed_pool_size(pg_db):
    engine, paused = create_engine(pg_db), []

    def handle_request(index):
        with Session(engine) as session:
            item = session.get(Item, index)
            paused.append(index)
            pg_db.wait_until(lambda: len(paused) == 30)
            item.amount = index + 1
            session.commit()
            return item.amount

    requests = [functools.partial(handle_request, index) for index in range(30)]
    assert pg_db.run_concurrently(requests) == list(range(1, 31))
    assert pg_db.run("SELECT count(*) FROM items WHERE amount = id + 1") == [(30,)]
    assert get_snapshot(engine).counters.opened == 2
    assert engine.pool.checkedout() == 0


def test_nothing_is_detached_or_reset_without_contention(pg_db):
    engine = create_engine(pg_db)
    with Session(engine) as session:
        session.get(Item, 1)
        pg_db.sleep(0.05)
        session.get(Item, 2)
    counters = get_snapshot(engine).counters
    assert (counters.detaches, counters.resets) == (0, 0)


def test_referenced_leaks_cost_no_capacity_and_are_reported(pg_db, caplog):
    engine = create_engine(pg_db, poolwarden={"leak_threshold": 0.2})
    checkins = []
    event.listen(engine, "checkin", lambda connection, record: checkins.append(None))
    leaked = [Session(engine) for _ in range(10)]
    assert [session.get(Item, 1).id for session in leaked] == [1] * 10
    with occupy(engine):
        assert engine.pool.checkedout() == 12
    pg_db.wait_until(lambda: get_snapshot(engine).counters.leaks >= 10)
    pg_db.wait_until(lambda: "test_multiplexing.py" in caplog.text)
    leaked.clear()
    gc.collect()
    pg_db.wait_until(lambda: len(checkins) == 12 and get_snapshot(engine).detached == 0)
    assert engine.pool.checkedout() == 0


def test_nested_checkouts_complete(pg_db):
    engine = create_engine(pg_db)

    def nest(depth):
        with engine.connect() as conn:
            return conn.scalar(ONE) + (depth and nest(depth - 1)) + conn.scalar(ONE)

    assert pg_db.run_concurrently([functools.partial(nest, 3)] * 3) == [8] * 3


def test_reattach_timeout_has_diagnosis_and_leaves_session_usable(pg_db):
    engine = create_engine(pg_db)
    with Session(engine) as session:
        item = session.get(Item, 1)
        with occupy(engine):
            engine.pool.warden._lane.timeout = 0.05
            with pytest.raises(exc.TimeoutError, match="2 of 2 in use") as raised:
                session.get(Item, 2)
            assert pickle.loads(pickle.dumps(raised.value)).diagnosis == raised.value.diagnosis
        engine.pool.warden._lane.timeout = 10
        assert session.get(Item, 2).id == 2
        item.amount = 5
        with occupy(engine):
            engine.pool.warden._lane.timeout = 0.05
            with pytest.raises(exc.TimeoutError):
                session.commit()
            with pytest.raises(exc.PendingRollbackError):
                session.get(Item, 3)
            session.rollback()
        engine.pool.warden._lane.timeout = 10
        assert item.amount == 0


@pytest.mark.parametrize("ending", ["commit", "rollback", "close", "invalidate"])
def test_detached_checkout_ends_without_connection(pg_db, ending):
    engine = create_engine(pg_db)
    options = {} if engine.driver == "psycopg2" else {"isolation_level": "READ COMMITTED"}
    with engine.connect().execution_options(**options) as conn:
        result = conn.execute(select(Item.id).order_by(Item.id)).freeze()
        with occupy(engine):
            getattr(conn, ending)()
            conn.close()
            assert get_snapshot(engine).detached == 0
    assert len(result().all()) == 30
    wait_until_idle(pg_db, engine)
    assert get_snapshot(engine).counters.opened == 2


def test_unread_result_stays_readable(pg_db):
    engine = create_engine(pg_db)
    with engine.connect() as conn:
        result = conn.scalars(select(Item.id).order_by(Item.id))
        if engine.driver == "psycopg2":
            assert_pinned(pg_db, engine)
        else:
            detach_holder(engine)
        assert result.all() == list(range(30))


def test_raw_cursor_follows_checkout(pg_db):
    engine = create_engine(pg_db, poolwarden=ALWAYS)
    with engine.connect() as conn:
        cursor = conn.connection.cursor()
        for _ in range(2):
            cursor.execute("SELECT 1")
            with occupy(engine, 1):
                cursor.execute("SHOW work_mem")
                assert cursor.fetchall()[0][0] != "77MB"
        cursor.close()
        if not pg_db.is_async:
            with occupy(engine, 1), pytest.raises(engine.dialect.dbapi.InterfaceError):
                cursor.execute("SELECT 1")


def test_invalidate_after_reattach_closes_current_connection(pg_db):
    engine = create_engine(pg_db)
    with engine.connect() as conn:
        conn.scalar(ONE)
        detach_holder(engine)
        backend = conn.scalar(text("SELECT pg_backend_pid()"))
        conn.invalidate()
    pg_db.wait_until(lambda: not pg_db.run(f"SELECT 1 FROM pg_stat_activity WHERE pid = {backend}"))
    assert get_snapshot(engine).total == 1


def test_detached_checkout_outlives_dispose(pg_db):
    engine = create_engine(pg_db)
    with Session(engine) as session:
        item, old_pool = session.get(Item, 1), engine.pool.warden
        detach_holder(engine)
        engine.dispose()
        item.amount = 7
        session.commit()
    assert pg_db.run("SELECT amount FROM items WHERE id = 1") == [(7,)]
    pg_db.wait_until(lambda: old_pool.snapshot().total == 0)


@pytest.mark.parametrize("pre_ping", [False, True])
def test_reattach_skips_invalidated_connections(either_db, pre_ping):
    engine = create_engine(either_db, pool_pre_ping=pre_ping, isolation_level="AUTOCOMMIT")
    with engine.connect() as conn:
        conn.scalar(ONE)
        with engine.connect() as first, engine.connect() as second:
            first.execute(PIN)
            backends = {each.scalar(text("SELECT pg_backend_pid()")) for each in (second, first)}
            first.execute(PIN)
            first.connection.invalidate(soft=True)
            second.connection.invalidate(soft=True)
        assert conn.scalar(text("SELECT pg_backend_pid()")) not in backends


def test_cancelled_reattach_loses_no_connection(async_db):
    engine = create_engine(async_db)
    with Session(engine) as session:
        session.get(Item, 1)
        with occupy(engine):
            task = asyncio.ensure_future(greenlet_spawn(session.get, Item, 2))
            async_db.wait_until(lambda: get_snapshot(engine).waiting)
            task.cancel()
            await_(asyncio.wait([task]))
            assert task.cancelled()
            assert get_snapshot(engine).detached == 0
        session.rollback()
        assert session.get(Item, 2).id == 2
    wait_until_idle(async_db, engine)
    assert get_snapshot(engine).counters.opened == 2


def test_transaction_options_follow_checkout(options_db):
    engine = create_engine(options_db)
    with engine.connect().execution_options(postgresql_readonly=True) as conn:
        for _ in range(2):
            conn.scalar(ONE)
            detach_holder(engine)
            with engine.connect() as other:
                assert other.scalar(text("SHOW transaction_read_only")) == "off"
            assert conn.scalar(text("SHOW transaction_read_only")) == "on"
            conn.commit()
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as conn:
        conn.scalar(ONE)
        detach_holder(engine)
        conn.execute(text("UPDATE items SET amount = 3"))
    assert options_db.run("SELECT min(amount) FROM items") == [(3,)]


PINNING_STEPS = {
    "isolation": lambda s: s.connection(execution_options={"isolation_level": "REPEATABLE READ"}),
    "savepoint": lambda s: s.begin_nested(),
    "row lock": lambda s: s.get(Item, 2, with_for_update=True),
    "write": lambda s: s.add(Item(id=99)),
    "server-side cursor": lambda s: s.execute(select(Item), execution_options={"yield_per": 2}),
    "kept by Session": lambda s: (s.execute(text("CREATE TEMP TABLE t ()")), s.commit()),
}


@pytest.mark.parametrize("step", PINNING_STEPS)
def test_state_pins_session(either_db, step):
    engine = create_engine(either_db)
    with Session(engine) as session:
        result = PINNING_STEPS[step](session)
        session.get(Item, 1)
        assert_pinned(either_db, engine)
        del result


def test_backend_id_in_info_pins_checkout(either_db):
    engine = create_engine(either_db)

    @event.listens_for(engine, "connect")
    def store_backend_id(connection, record):
        (cursor := connection.cursor()).execute("SELECT pg_backend_pid()")
        record.info["pid"] = cursor.fetchone()[0]
        connection.rollback()

    with engine.connect() as conn:
        conn.scalar(ONE)
        assert_pinned(either_db, engine)


def test_info_follows_checkout(pg_db):
    engine = create_engine(pg_db)
    event.listen(engine, "connect", lambda connection, record: record.info.update(stack=[]))
    with engine.connect() as conn:
        conn.info["user"] = "first"
        with occupy(engine, 1), engine.connect() as other:
            assert get_snapshot(engine).detached == 1
            other.info["stack"].append(1)
            assert other.info == {"stack": [1]}
        conn.scalar(ONE)
        assert conn.info == {"stack": [], "user": "first"}


def test_pool_events_pair_up(pg_db):
    engine, counts = create_engine(pg_db), Counter()
    opened, checked_out = set(), set()

    @event.listens_for(engine, "checkout")
    def add_checkout(connection, record, fairy):
        keys = {connection, record, id(connection)}
        counts["checkout"] += connection in opened and checked_out.isdisjoint(keys)
        checked_out.update(keys)

    @event.listens_for(engine, "checkin")
    def remove_checkout(connection, record):
        keys = {connection, record, id(connection)}
        counts["checkin"] += keys <= checked_out
        checked_out.difference_update(keys)

    event.listen(engine, "connect", lambda connection, record: opened.add(connection))
    event.listen(engine, "close", lambda connection, record: opened.remove(connection))
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(engine.connect()) for _ in range(5)]
        assert [conn.scalar(ONE) for conn in connections * 2] == [1] * 10
        assert (engine.pool.checkedout(), engine.pool.checkedin()) == (5, 0)
    engine.dispose()
    pg_db.wait_until(lambda: not opened)
    assert (counts, checked_out) == ({"checkout": 5, "checkin": 5}, set())


def test_checkout_of_underlying_pool_runs_statements(blocking_db):
    engine = blocking_db.engine(poolwarden=ALWAYS)
    with contextlib.ExitStack() as stack:
        conn = engine.pool.warden.acquire()
        stack.callback(engine.pool.warden.release, conn)
        (cursor := conn.cursor()).execute("SELECT 1 AS one")
        assert (cursor.description[0][0], cursor.fetchone()[0]) == ("one", 1)
