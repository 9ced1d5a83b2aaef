"""Uses an engine on each driver under an APM agent. Arguments: import order, then server URLs."""

import asyncio
import contextlib
import importlib
import sys

from tests.instrumentation.agents import list_traced_sql, start_agent

import_order, *urls = sys.argv[1:]
if import_order == "poolwarden_first":
    for name in ("psycopg", "psycopg2", "asyncpg"):
        importlib.import_module(f"poolwarden.sqlalchemy.drivers.{name}")
        importlib.import_module(f"poolwarden.drivers.postgresql.{name}")
    importlib.import_module("poolwarden.drivers.mysql.pymysql")
start_agent("psycopg", "psycopg2", "asyncpg", "pymysql", "sqlite3", "sqlalchemy")

import pytest  # noqa: E402
from sqlalchemy import exc, make_url, text  # noqa: E402
from sqlalchemy.orm import Session  # noqa: E402
from sqlalchemy.util import greenlet_spawn  # noqa: E402

from poolwarden import ConnectionReleased  # noqa: E402
from tests.sqlalchemy.conftest import Database  # noqa: E402
from tests.sqlalchemy.test_protection import SETTING, run  # noqa: E402


def count_traces(db, engine, label):
    """Return how often the agent records one statement that runs three times."""
    for _ in range(3):
        run(engine, f"SELECT 1 AS {label}_{db.url.get_driver_name()}_end")
    return sum(f"{label}_{db.url.get_driver_name()}_end" in sql for sql in list_traced_sql())


def check_driver(db):
    engine, (change_sql, read_sql) = db.engine(pool_pre_ping=True), SETTING[db.server]
    stock_count = count_traces(db, db.engine(stock=True), "stock")
    assert count_traces(db, engine, "pooled") == stock_count, db.url.drivername
    print(db.url.drivername, stock_count)
    assert engine.pool.warden.snapshot().counters.resets == 0, db.url.drivername
    default_value = run(engine, read_sql)
    with Session(engine) as session:
        session.execute(text(change_sql.format(77)))
        session.commit()
        assert run(engine, read_sql) == default_value
        assert int(session.scalar(text(read_sql))) == 77
    with engine.connect() as conn:
        cursor = conn.connection.cursor()
        cursor.execute(change_sql.format(78))
        if db.url.get_driver_name() == "psycopg2":
            assert (
                importlib.import_module("psycopg2.sql").Identifier("a").as_string(cursor) == '"a"'
            )
        conn.connection.commit()
    assert run(engine, read_sql) == default_value
    with pytest.raises(ConnectionReleased):
        cursor.execute("SELECT 1")
    if db.server == "postgresql":
        assert engine.pool.warden.snapshot().counters.opened == 1, db.url.drivername
        with pytest.raises(exc.InternalError, match="rolled back"), engine.begin() as conn:
            conn.execute(text("CREATE TABLE notes (id integer)"))
            with contextlib.suppress(exc.DBAPIError):
                conn.execute(text("SELECT 1 / 0"))
        check_multiplexing(db, stock_count)
    db.dispose()


def check_multiplexing(db, stock_count):
    engine = db.engine(poolwarden={"multiplex": "always"})
    label = f"moved_{db.url.get_driver_name()}_end"
    with engine.connect() as conn:
        for _ in range(3):
            assert conn.scalar(text(f"SELECT 1 AS {label}")) == 1
            assert engine.pool.warden.snapshot().detached == 1, db.url.drivername
            with engine.connect() as other:  # takes the connection that `conn` has left
                other.execute(text("SET work_mem = '77MB'"))
                assert conn.scalar(text("SHOW work_mem")) != "77MB"
    trace_count = sum(label in sql for sql in list_traced_sql())
    extra_count = 2 * (engine.driver == "asyncpg")  # it prepares on each connection
    assert stock_count <= trace_count <= stock_count + extra_count, db.url.drivername


for url in urls:
    db = Database(make_url(url))
    asyncio.run(greenlet_spawn(check_driver, db)) if db.is_async else check_driver(db)
