"""The budget and PgBouncer under SQLAlchemy, on each of its PostgreSQL drivers."""

import asyncio

import pytest
import sqlalchemy
from sqlalchemy import text
from sqlalchemy.orm import Session
from sqlalchemy.util import greenlet_spawn

from poolwarden import SessionStatementError
from tests.sharing.test_pgbouncer import read_leaked_state
from tests.sqlalchemy.conftest import POSTGRESQL, Database

pytestmark = pytest.mark.parametrize("driver", POSTGRESQL)


def run_on_driver(driver, url, test):
    db = Database(sqlalchemy.make_url(url).set(drivername=driver))

    def run():
        try:
            test(db)
        finally:
            db.dispose()

    asyncio.run(greenlet_spawn(run)) if db.is_async else run()


def test_engines_share_a_budget_through_resets(driver, pg_url):
    def test(db):
        url = db.url.update_query_dict({"poolwarden_budget": "3"})
        first, second = db.engine(url), db.engine(url, pool_timeout=1.5)
        with first.begin() as conn:
            conn.execute(text("SET work_mem = '9MB'"))
        with first.connect(), first.connect(), first.connect():
            with pytest.raises(sqlalchemy.exc.TimeoutError, match="budget of 3") as refused:
                second.connect()
            assert refused.value.diagnosis.cause == "server_full"
        with db.engine(url).connect() as conn:
            assert conn.scalar(text("SHOW work_mem")) == "4MB"

    run_on_driver(driver, pg_url, test)


def test_budget_behind_pgbouncer_is_refused(driver, pooled_url):
    def test(db):
        with pytest.raises(Exception, match="budget cannot work behind a pooler"):
            db.engine(poolwarden={"budget": 3}).connect()

    run_on_driver(driver, pooled_url, test)


def test_statements_repeat_on_either_server_connection_and_leave_nothing(driver, pooled_url):
    def test(db):
        engine, add = db.engine(), text("SELECT cast(:n AS int) + 1, pg_backend_pid()")
        backends = set()
        with engine.connect() as one, engine.connect() as other:
            for n in range(12):
                # Whichever begins first gets the server connection that was last returned.
                for conn in (one, other) if n % 3 else (other, one):
                    total, backend = conn.execute(add, {"n": n}).one()
                    assert total == n + 1
                    backends.add((conn is one, backend))
                one.commit()
                other.commit()
        assert len(backends) == 4

    run_on_driver(driver, pooled_url, test)
    assert read_leaked_state(pooled_url) == []


def test_statement_timeout_is_enforced_behind_pgbouncer(driver, pooled_url):
    def test(db):
        engine = db.engine(poolwarden={"statement_timeout": 0.5})
        with engine.connect() as conn, pytest.raises(Exception, match="canceling statement"):
            conn.execute(text("SELECT pg_sleep(20)"))

    run_on_driver(driver, pooled_url, test)


def test_settings_follow_session_behind_pgbouncer_and_reach_no_other_client(driver, pooled_url):
    read = text("SELECT current_setting('work_mem'), current_setting('app.tenant', true)")

    def test(db):
        engine = db.engine(pool_pre_ping=True)
        with Session(engine, execution_options={"isolation_level": "SERIALIZABLE"}) as session:
            session.execute(text("SET work_mem = '9MB'"))
            session.execute(text("SELECT set_config('app.tenant', :id, false)"), {"id": "acme"})
            session.commit()
            session.execute(text("SET work_mem = '10MB'"))
            for end_transaction in (session.rollback, session.commit, session.commit):
                end_transaction()
                with engine.connect() as one, engine.connect() as other:
                    rows = {tuple(conn.execute(read).one()) for conn in (one, other)}
                    assert rows <= {("4MB", None), ("4MB", "")}
                assert session.execute(read).one() == ("9MB", "acme")
            with session.begin_nested():
                session.execute(text("SET work_mem = '11MB'"))
            session.commit()
            with pytest.raises(SessionStatementError):
                session.execute(read)

    run_on_driver(driver, pooled_url, test)
    assert read_leaked_state(pooled_url) == []
