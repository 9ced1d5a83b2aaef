"""Session state follows an ORM `Session` until it closes, and reaches nobody else."""

import asyncio
import gc

import pytest
from sqlalchemy import create_engine, event, exc, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from poolwarden.sqlalchemy.sessions import BOUND_SESSIONS
from tests.sqlalchemy.test_protection import ONE, SETTING, kill, run

TENANT = "SELECT coalesce(current_setting('app.tenant', true), '')"
TRY_LOCK = "SELECT pg_try_advisory_xact_lock(7)"
PROFILE = text(
    "SELECT current_user::text, current_setting('search_path'), current_setting('timezone'), "
    "coalesce(current_setting('app.tenant', true), ''), "
    "coalesce(current_setting('app.region', true), '')"
)


def test_settings_are_replayed_and_other_borrowers_get_none(pg_db):
    engine = pg_db.engine(**ONE)
    with engine.connect() as conn:
        default_profile = conn.execute(PROFILE).one()
    tenant = 'it\'s 100% \\ "acme"'
    with Session(engine) as session:
        session.execute(text('SET search_path TO "Tenant A", public'))
        session.execute(text("SET TIME ZONE 'Asia/Tokyo'"))
        session.execute(text("SELECT set_config('app.tenant', :id, false)"), {"id": tenant})
        session.execute(
            text("SELECT :value, set_config(:name, :value, false)"),
            {"name": "app.region", "value": "eu"},
        )
        session.execute(text("SET ROLE pg_read_all_data"))
        expected = ("pg_read_all_data", '"Tenant A", public', "Asia/Tokyo", tenant, "eu")
        for end_transaction in (session.commit, session.rollback, session.commit):
            assert session.execute(PROFILE).one() == expected
            end_transaction()
            with engine.connect() as conn:
                assert conn.execute(PROFILE).one() == default_profile
            with Session(engine) as other_session:
                assert other_session.execute(PROFILE).one() == default_profile
        session.close()
        assert session.execute(PROFILE).one() == default_profile
    assert not BOUND_SESSIONS


def test_setting_follows_session_on_every_server(db):
    engine, (change_sql, read_sql) = db.engine(), SETTING[db.server]
    default_value = run(engine, read_sql)
    with Session(engine) as session:
        session.execute(text(change_sql.format(77)))
        for end_transaction in (session.commit, session.rollback):
            end_transaction()
            assert engine.pool.checkedout() == (db.server == "sqlite")
            assert run(engine, read_sql) == default_value
            assert int(session.scalar(text(read_sql))) == 77
    assert engine.pool.checkedout() == 0


def test_mysql_variable_is_replayed_only_if_its_value_is_constant(mysql_db):
    engine = mysql_db.engine()
    with Session(engine) as session:
        session.execute(text("SET @tenant = :id"), {"id": "acme"})
        session.commit()
        assert engine.pool.checkedout() == 0
        session.execute(text("SET @token = uuid()"))
        token = session.scalar(text("SELECT @token"))
        session.commit()
        assert run(engine, "SELECT @tenant") is None
        assert session.execute(text("SELECT @tenant, @token")).one() == ("acme", token)


def test_setting_that_was_rolled_back_is_not_replayed(either_db):
    with Session(either_db.engine()) as session:
        session.execute(text("SET app.tenant = 'committed'"))
        savepoint = session.begin_nested()
        session.execute(text("SET app.tenant = 'in savepoint'"))
        savepoint.rollback()
        session.execute(text("SET LOCAL app.tenant = 'local'"))
        session.commit()
        session.execute(text("SET app.tenant = 'rolled back'"))
        session.rollback()
        assert session.scalar(text(TENANT)) == "committed"


def test_temporary_table_keeps_the_connection_until_close(db):
    engine = db.engine()
    with Session(engine) as session:
        session.execute(text("CREATE TEMPORARY TABLE staging (id integer)"))
        session.execute(text("INSERT INTO staging VALUES (1)"))
        for end_transaction in (session.commit, session.rollback, session.commit):
            end_transaction()
            with pytest.raises(exc.DBAPIError, match="staging"):
                run(engine, "SELECT id FROM staging")
            assert session.scalar(text("SELECT id FROM staging")) == 1
        session.commit()
    assert engine.pool.checkedout() == 0


def test_session_lock_keeps_the_connection_until_it_is_unlocked(pg_db):
    engine = pg_db.engine()
    with Session(engine) as session:
        session.execute(text("SELECT pg_advisory_lock(:key)"), {"key": 7})
        session.rollback()
        assert (engine.pool.checkedout(), run(engine, TRY_LOCK)) == (1, False)
        assert session.scalar(text("SELECT pg_advisory_unlock(7)"))
        session.commit()
        assert engine.pool.checkedout() == 0


FUNCTIONS = (
    "CREATE FUNCTION add_one(n int) RETURNS int LANGUAGE sql AS 'SELECT n + 1'",
    "CREATE FUNCTION choose() RETURNS text LANGUAGE sql "
    "AS $$SELECT set_config('app.tenant', 'acme', false)$$",
)


@pytest.mark.parametrize(
    ("statements", "is_kept"),
    [
        (["CREATE TABLE notes (id int)", "SELECT add_one(1)"], False),
        (["CREATE TEMP TABLE staging (id int) ON COMMIT DROP", "LISTEN a", "UNLISTEN a"], False),
        (["LISTEN orders"], True),
        (["SELECT choose()"], True),
        (["SELECT set_config('app.' || 'tenant', 'acme', false)"], True),
        (["DO $$BEGIN EXECUTE 'SET app.tenant = 1'; END$$"], True),
        (["SET session_replication_role = replica"], True),
    ],
)
def test_connection_is_kept_only_for_state_that_cannot_be_replayed(either_db, statements, is_kept):
    either_db.run(*FUNCTIONS)
    engine = either_db.engine(poolwarden={"budget": 5})
    with Session(engine) as session:
        for statement in statements:
            session.execute(text(statement))
        session.commit()
        assert engine.pool.checkedout() == is_kept
        assert bool(BOUND_SESSIONS) == is_kept
    assert (engine.pool.checkedout(), run(engine, TENANT)) == (0, "")


def test_collected_session_frees_its_lock_and_its_slot(either_db):
    engine = either_db.engine(**ONE)
    session = Session(engine)
    session.execute(text("SELECT pg_advisory_lock(7)"))
    session.commit()
    del session
    gc.collect()
    either_db.wait_until(lambda: run(engine, TRY_LOCK))
    assert not BOUND_SESSIONS


def test_lost_kept_connection_raises_and_settings_survive_it_and_dispose(either_db):
    engine = either_db.engine(pool_pre_ping=True)
    with Session(engine) as session:
        session.execute(text("SET app.tenant = 'acme'"))
        backend_id = session.scalar(text("SELECT pg_backend_pid(), pg_advisory_lock(7)"))
        session.commit()
        kill(either_db, backend_id)
        with pytest.raises(exc.DBAPIError):
            session.execute(text("SELECT 1"))
        session.rollback()
        engine.dispose()
        assert session.scalar(text(TENANT)) == "acme"


def test_failed_replay_raises_and_runs_no_statement(either_db, pg_database):
    role = f"{pg_database}_tenant"
    either_db.run(f"CREATE ROLE {role}")
    engine = either_db.engine()
    with Session(engine) as session:
        session.execute(text(f"SET ROLE {role}"))
        session.commit()
        either_db.run(f"DROP ROLE {role}")
        with pytest.raises(exc.DBAPIError, match=role):
            session.execute(text("SELECT 1"))
        assert engine.pool.checkedout() == 0


def test_listeners_neither_get_nor_create_session_state(either_db):
    engine, seen_tenants = either_db.engine(), []
    event.listen(engine, "checkout", lambda conn, *_: conn.cursor().execute("SET app.region = 1"))
    with Session(engine) as session:
        session.execute(text("SELECT 1"))
        session.commit()
        assert not BOUND_SESSIONS
        session.execute(text("SET app.tenant = 'acme'"))
        session.commit()
        event.listen(session, "after_begin", lambda *_: seen_tenants.append(run(engine, TENANT)))
        assert (session.scalar(text(TENANT)), seen_tenants) == ("acme", [""])


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
@pytest.mark.anyio
async def test_concurrent_async_sessions_each_keep_their_own_state(pg_url, driver):
    url = pg_url.replace("://", f"+{driver}://")
    engine = create_async_engine(url, plugins=["poolwarden"], pool_size=2, max_overflow=0)

    async def serve_tenant(index):
        async with AsyncSession(engine) as session:
            await session.execute(text(f"SET app.tenant = {index}"))
            if index == 0:
                await session.execute(text("SELECT pg_advisory_lock(7)"))
            for _ in range(3):
                await session.commit()
                assert await session.scalar(text(TENANT)) == str(index)
            await session.commit()

    await asyncio.gather(*map(serve_tenant, range(6)))
    assert engine.pool.checkedout() == 0
    await engine.dispose()


def test_notification_that_arrives_before_commit_returns_is_kept(pg_url):
    url = pg_url.replace("://", "+psycopg2://")
    engine = create_engine(url, plugins=["poolwarden"])
    with Session(engine) as session:
        session.execute(text("LISTEN orders; NOTIFY orders, 'first'"))
        session.commit()
        notifications = session.connection().connection.notifies
        assert [notification.payload for notification in notifications] == ["first"]
    engine.dispose()
