"""Drivers that the pool knows only through DB-API."""

import pytest
from sqlalchemy import create_engine, event, exc, make_url, text
from sqlalchemy.ext.asyncio import create_async_engine

PID = text("SELECT pg_backend_pid()")


@pytest.fixture
def engine(pg_url, admin):
    admin.execute("CREATE TABLE orders (id int PRIMARY KEY)")
    url = make_url(pg_url).set(drivername="postgresql+pg8000")
    engine = create_engine(url, plugins=["poolwarden"], pool_size=1, max_overflow=0)
    yield engine
    engine.dispose()


def test_one_connection_commits_and_rolls_back(engine, admin):
    with engine.begin() as conn:
        pid = conn.scalar(PID)
        conn.execute(text("INSERT INTO orders VALUES (1)"))
    with engine.connect() as conn:
        conn.execute(text("INSERT INTO orders VALUES (2)"))
    with engine.connect() as conn:
        assert conn.scalar(PID) == pid
    assert admin.execute("SELECT id FROM orders").fetchall() == [(1,)]


def test_rollback_ends_aborted_transaction(engine, admin):
    with engine.connect() as conn:
        conn.execute(text("INSERT INTO orders VALUES (1)"))
        with pytest.raises(exc.DBAPIError):
            conn.execute(text("SELECT 1 / 0"))
        conn.rollback()
        conn.execute(text("INSERT INTO orders VALUES (2)"))
        conn.execute(text("COMMIT"))
    assert admin.execute("SELECT id FROM orders").fetchall() == [(2,)]


def test_autocommit_and_settings_do_not_reach_the_next_borrower(engine, admin):
    with engine.execution_options(isolation_level="AUTOCOMMIT").connect() as conn:
        conn.execute(text("INSERT INTO orders VALUES (1)"))
        conn.execute(text("SET lock_timeout = 7"))
    with engine.connect() as conn:
        conn.execute(text("INSERT INTO orders VALUES (2)"))
        assert conn.scalar(text("SHOW lock_timeout")) == "0"
    assert admin.execute("SELECT id FROM orders").fetchall() == [(1,)]


def test_unsupported_async_driver_is_refused_by_create_engine():
    class Driver:
        paramstyle = "format"

    with pytest.raises(ValueError, match="cannot serve the async driver aiomysql"):
        create_async_engine("mysql+aiomysql://app@db/shop?plugin=poolwarden", module=Driver)


def test_delegating_wrapper_from_do_connect_exposes_driver_attributes(pg_url):
    class Wrapper:
        def __init__(self, connection):
            self.connection = connection

        def __getattr__(self, name):
            return getattr(self.connection, name)

    engine = create_engine(pg_url, plugins=["poolwarden"], use_native_hstore=False)

    @event.listens_for(engine, "do_connect")
    def connect(dialect, record, args, kwargs):
        return Wrapper(dialect.connect(*args, **kwargs))

    with engine.connect() as conn:
        assert conn.exec_driver_sql("SELECT 1").scalar() == 1
        assert conn.connection.broken is False
        assert not hasattr(conn.connection.dbapi_connection, "missing")
    engine.dispose()
