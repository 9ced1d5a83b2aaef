"""An existing program behaves as it does under QueuePool."""

import gc

import pytest
import sqlalchemy
from sqlalchemy import event, exc, insert, select, text
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

import poolwarden


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    details: Mapped[dict | None] = mapped_column(sqlalchemy.JSON)


ORDERS = "CREATE TABLE orders (id integer PRIMARY KEY, details json)"
EVENTS = "first_connect connect checkout reset checkin invalidate soft_invalidate close detach"
EVENTS += " close_detached"


def get_counters(engine):
    return engine.pool.warden.snapshot().counters


def test_core_and_orm_commit_and_roll_back_on_one_connection(db):
    db.run(ORDERS)
    engine = db.engine()
    with Session(engine) as session:
        session.add(Order(id=1, details={"a": [1]}))
        session.commit()
        with pytest.raises(exc.IntegrityError), session.begin_nested():
            session.execute(insert(Order), [{"id": 2}, {"id": 1}])
        assert session.get(Order, 1).details == {"a": [1]}
        session.rollback()
    with engine.begin() as conn:
        conn.execute(insert(Order), [{"id": 3}, {"id": 4}])
    with engine.connect() as conn:
        conn.execute(insert(Order), {"id": 5})
    assert db.run("SELECT id FROM orders ORDER BY id") == [(1,), (3,), (4,)]
    assert get_counters(engine).opened == 1


def test_session_that_only_reads_causes_no_reset(db):
    db.run(ORDERS)
    engine = db.engine()
    with Session(engine) as session:
        session.get(Order, 1)
        session.commit()
        session.get(Order, 1)
    assert (get_counters(engine).opened, get_counters(engine).resets) == (1, 0)


def test_schemas_are_created_and_reflected_and_rows_are_streamed(db):
    engine = db.engine()
    Base.metadata.create_all(engine)
    assert sqlalchemy.inspect(engine).get_table_names() == ["orders"]
    with engine.begin() as conn:
        conn.execute(insert(Order), [{"id": n} for n in range(1, 51)])
        streamed = conn.execution_options(yield_per=7).scalars(select(Order.id).order_by(Order.id))
        assert list(streamed) == list(range(1, 51))


def test_result_is_readable_after_release(db):
    with db.engine().connect() as conn:
        result = conn.execute(text("SELECT 1 UNION SELECT 2"))
    assert sorted(result.scalars()) == [1, 2]


def test_autocommit_applies_to_one_checkout_or_to_the_whole_engine(db):
    db.run(ORDERS)
    engine, always = db.engine(), db.engine(isolation_level="AUTOCOMMIT")
    for n, source in enumerate(
        [engine.execution_options(isolation_level="AUTOCOMMIT"), engine, always, always], start=1
    ):
        with source.connect() as conn:
            conn.execute(insert(Order), {"id": n})
            conn.exec_driver_sql("SET @x = 1" if db.server == "mysql" else "ANALYZE")
    assert db.run("SELECT id FROM orders ORDER BY id") == [(1,), (3,), (4,)]


def test_isolation_level_applies_to_one_checkout_or_to_whole_engine(server_db):
    engine = server_db.engine(isolation_level="REPEATABLE READ")
    for _ in range(2):
        with engine.connect() as conn:
            assert conn.get_isolation_level() == "REPEATABLE READ"
        with engine.connect().execution_options(isolation_level="SERIALIZABLE") as conn:
            assert conn.get_isolation_level() == "SERIALIZABLE"
            conn.exec_driver_sql("SET @x = 1" if server_db.server == "mysql" else "SET a.b = 1")


@pytest.mark.parametrize(
    ("style", "expected_rows"), [("commit", [(1,)]), ("rollback", []), (None, [])]
)
def test_reset_on_return_commits_or_rolls_back_raw_statements(either_db, style, expected_rows):
    either_db.run(ORDERS)
    engine = either_db.engine(pool_reset_on_return=style)
    with engine.raw_connection() as raw:
        raw.cursor().execute("INSERT INTO orders VALUES (1)")
    with engine.connect() as conn:
        conn.execute(insert(Order), {"id": 2})
    assert either_db.run("SELECT id FROM orders") == expected_rows


@pytest.mark.parametrize("ending", ["commit", "rollback"])
@pytest.mark.parametrize(("style", "expected_rows"), [("rollback", []), ("commit", [(1,)])])
def test_reset_on_return_applies_to_statements_after_commit_or_rollback(
    db, ending, style, expected_rows
):
    db.run("CREATE TABLE notes (id integer)")
    with db.engine(pool_reset_on_return=style).raw_connection() as raw:
        raw.cursor().execute("DELETE FROM notes")
        getattr(raw, ending)()
        raw.cursor().execute("INSERT INTO notes VALUES (1)")
    assert db.run("SELECT id FROM notes") == expected_rows


def test_cached_description_matches_columns_of_each_result(pg_url):
    select_lists = [
        "1 AS a",
        "1 AS b",
        "true AS b",
        "1::numeric AS b",
        "1::numeric(3) AS b",
        "",
        "1 AS a",
    ]

    def describe(options):
        engine, seen = sqlalchemy.create_engine(pg_url, **options), []
        with engine.raw_connection() as raw:
            for columns in select_lists:
                (cursor := raw.cursor()).execute(f"SELECT {columns}")
                seen.append([tuple(column) for column in cursor.description])
                cursor.description.clear()
        engine.dispose()
        return seen

    assert describe({"plugins": ["poolwarden"]}) == describe({})


def test_same_events_fire_in_same_order_as_under_queue_pool(db):
    def record_events(engine):
        event_names = []
        for name in EVENTS.split():
            event.listen(engine, name, lambda *_, name=name: event_names.append(name))
        with engine.connect() as conn:
            conn.execute(select(1))
        with engine.connect() as conn:
            conn.invalidate()
            conn.execute(select(1))
            conn.detach()
            assert conn.scalar(select(2)) == 2
        with engine.connect() as conn:
            conn.connection.invalidate(soft=True)
        engine.dispose()
        return event_names

    assert record_events(db.engine()) == record_events(db.engine(stock=True))


def test_listeners_get_equal_connections_and_one_info(either_db):
    engine, seen = either_db.engine(), set()
    for name in ("connect", "checkout", "checkin", "close"):
        event.listen(engine, name, lambda conn, record, *_: seen.add((conn, id(record.info))))
    for _ in range(2):
        engine.connect().close()
    engine.dispose()
    assert len(seen) == 1


def test_close_listener_can_run_a_statement(either_db):
    def read_value(conn, record):
        (cursor := conn.cursor()).execute("SELECT 7")
        values.append(cursor.fetchone()[0])

    engine, values = either_db.engine(), []
    event.listen(engine, "close", read_value)
    engine.connect().close()
    engine.dispose()
    assert values == [7]


def test_record_info_outlives_an_invalidated_connection_and_info_does_not(either_db):
    with either_db.engine().connect() as conn:
        conn.connection.info["a"] = conn.connection.record_info["a"] = 1
        conn.invalidate()
        assert (conn.connection.info, conn.connection.record_info) == ({}, {"a": 1})


def test_checkout_listener_can_reject_connection(either_db):
    engine, rejections = either_db.engine(), [exc.DisconnectionError()]

    @event.listens_for(engine, "checkout")
    def reject(conn, record, proxied):
        if rejections:
            record.dbapi_connection = proxied.dbapi_connection = None
            raise rejections.pop()

    with engine.connect() as conn:
        assert conn.scalar(select(1)) == 1
    assert get_counters(engine).opened == 2
    rejections += [exc.DisconnectionError(), exc.DisconnectionError()]
    with pytest.raises(exc.InvalidRequestError, match="closed"):
        engine.connect()
    rejections.append(KeyError("the listener's own"))
    with pytest.raises(KeyError):
        engine.connect()
    assert engine.pool.warden.snapshot().in_use == 0


def get_backend_id(engine):
    with engine.connect() as conn:
        return conn.scalar(text("SELECT pg_backend_pid()"))


def list_backend_ids(db):
    others = "datname = current_database() AND pid <> pg_backend_pid()"
    return {pid for (pid,) in db.run(f"SELECT pid FROM pg_stat_activity WHERE {others}")}


def test_soft_invalidation_and_pool_recycle_replace_connection(either_db):
    engine = either_db.engine()
    first = get_backend_id(engine)
    with engine.connect() as conn:
        conn.connection.invalidate(soft=True)
        assert conn.scalar(text("SELECT pg_backend_pid()")) == first
    assert get_backend_id(engine) != first
    recycling = either_db.engine(pool_recycle=0)
    assert get_backend_id(recycling) != get_backend_id(recycling)


def test_error_declared_disconnect_replaces_every_connection(either_db):
    engine = either_db.engine()
    event.listen(engine, "handle_error", lambda context: setattr(context, "is_disconnect", True))
    with engine.connect(), engine.connect():
        old = list_backend_ids(either_db)
    with pytest.raises(exc.DBAPIError), engine.connect() as conn:
        conn.execute(text("SELECT nonsense"))
    assert get_backend_id(engine) not in old


def test_fairy_detach_frees_its_slot_and_works_until_it_is_closed(pg_db):
    engine = pg_db.engine(pool_size=1, max_overflow=0)
    with engine.connect() as conn:
        conn.detach()
        pid = conn.scalar(text("SELECT pg_backend_pid() FROM pg_sleep(0.05)"))
        assert get_backend_id(engine) != pid
        assert conn.scalar(select(1)) == 1
    del conn
    gc.collect()  # which is how SQLAlchemy closes it on async psycopg
    pg_db.wait_until(lambda: pid not in list_backend_ids(pg_db))


def test_default_sizes_and_monitoring_counts_match_queue_pool(either_db):
    def collect_counts(engine):
        pool, held, seen = engine.pool, [], []
        for step in [lambda: held.append(engine.connect())] * 7 + [lambda: held.pop().close()] * 7:
            step()
            seen.append((pool.size(), pool.checkedin(), pool.checkedout(), pool.overflow()))
        return seen, pool.status(), pool.timeout()

    engine = either_db.engine()
    assert collect_counts(engine) == collect_counts(either_db.engine(stock=True))
    assert engine.pool.warden.config.max_size == 15


@pytest.mark.parametrize("unlimited", [{"max_overflow": -1, "pool_size": 1}, {"pool_size": 0}])
def test_unlimited_pool_exceeds_default_max_size(tmp_path, unlimited):
    engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/a.db?plugin=poolwarden", **unlimited)
    held = [engine.connect() for _ in range(20)]
    assert engine.pool.checkedout() == 20
    for conn in held:
        conn.close()
    engine.dispose()


@pytest.mark.parametrize(("overflow", "is_warned"), [(-1, False), (5000, True)])
def test_only_explicit_max_size_is_compared_with_server_limit(pg_url, caplog, overflow, is_warned):
    engine = sqlalchemy.create_engine(pg_url, plugins=["poolwarden"], max_overflow=overflow)
    engine.connect().close()
    engine.dispose()
    assert ("could run out of connections" in caplog.text) == is_warned


def test_pool_timeout_does_not_bound_connecting(either_db):
    engine = either_db.engine(pool_size=1, max_overflow=0, pool_timeout=0)
    event.listen(engine, "connect", lambda *_: either_db.sleep(0.1))
    with engine.connect(), pytest.raises(exc.TimeoutError):
        engine.connect()


def test_dispose_closes_idle_connections_now_and_borrowed_ones_on_return(either_db):
    name = f"disposed {either_db.url.drivername}"
    engine, closed = either_db.engine(poolwarden={"name": name}), []
    event.listen(engine, "close", lambda *_: closed.append(1))
    with engine.connect() as conn:
        idle = get_backend_id(engine)
        engine.dispose()
        assert closed == [1]
        borrowed = conn.scalar(text("SELECT pg_backend_pid()"))
        fresh = get_backend_id(engine)
    either_db.wait_until(lambda: list_backend_ids(either_db) == {fresh})
    assert len({idle, borrowed, fresh}) == 3
    assert closed == [1, 1]
    assert [pool.name for pool in poolwarden.pools()].count(name) == 1


def test_pool_can_be_used_after_its_own_dispose(either_db):
    engine = either_db.engine()
    first = get_backend_id(engine)
    engine.pool.dispose()
    assert get_backend_id(engine) != first


def test_dispose_without_close_leaves_a_borrowed_connection_working(either_db):
    name = f"left {either_db.url.drivername}"
    engine = either_db.engine(poolwarden={"name": name})
    with engine.connect() as conn:
        engine.dispose(close=False)
        gc.collect()
        assert conn.scalar(text("SELECT pg_backend_pid()")) != get_backend_id(engine)
    del conn
    assert [pool.name for pool in poolwarden.pools()].count(name) == 1


def test_dropped_engine_closes_its_connections(pg_url, admin):
    engine = sqlalchemy.create_engine(pg_url, plugins=["poolwarden"])
    pid = get_backend_id(engine)
    del engine
    gc.collect()
    gone = "SELECT NOT EXISTS (SELECT FROM pg_stat_activity, pg_sleep(0.01) WHERE pid = %s)"
    assert any(admin.execute(gone, [pid]).fetchone()[0] for _ in range(1000))


def test_driver_connection_passes_isinstance(db):
    with db.engine(stock=True).connect() as conn:
        kind = type(conn.connection.driver_connection)
    with db.engine().connect() as conn:
        assert isinstance(conn.connection.driver_connection, kind)


@pytest.mark.parametrize("event_name", ["connect", "checkout"])
def test_statement_in_listener_does_not_change_transaction_outcome(pg_db, event_name):
    pg_db.run("CREATE TABLE notes (id integer)")
    engine = pg_db.engine()

    @event.listens_for(engine, event_name)
    def run_statement(connection, record, *fairy):
        record.dbapi_connection.cursor().execute("SET TIME ZONE 0")

    for note_id, ending in enumerate(["rollback", "commit", "rollback"]):
        with engine.connect() as conn:
            conn.execute(text(f"INSERT INTO notes VALUES ({note_id})"))
            getattr(conn, ending)()
    assert pg_db.run("SELECT id FROM notes") == [(1,)]
