"""Behind a transaction-mode pooler, a session change is undone in its transaction, or refused."""

import asyncio
from contextlib import suppress

import psycopg
import pytest

from harness.relay import Relay
from harness.waiting import await_until
from poolwarden import SessionStatementError, TransactionError
from tests.contract.backends import only
from tests.contract.session_state import (
    DIRTYING_FUNCTION,
    OPAQUE_FUNCTION,
    SET_TENANT,
    TENANT,
    build_trigger,
    read_backend_states,
)

pytestmark = pytest.mark.anyio

OPAQUE_CHANGES = [
    "SELECT run('SET app.tenant = acme')",
    "SELECT run('SET ROLE pg_monitor')",
    "SELECT run('SELECT pg_advisory_lock(1)')",
    "SELECT run('CREATE TEMP TABLE scratch (n int)')",
    "SELECT run('LISTEN news')",
    "DO $$ BEGIN EXECUTE 'SET work_mem = 777'; END $$",
]
LOCK = "SELECT run('SELECT pg_advisory_lock(1)')"
INSERT = "INSERT INTO items (id) VALUES (?)"


@pytest.fixture
def assert_clean(db, pooled_url):
    """A function that checks every backend, as other clients would find it."""
    db.outside.run(f"{DIRTYING_FUNCTION}; {OPAQUE_FUNCTION}")
    expected = read_backend_states(pooled_url, 2)

    def assert_clean(message=None):
        assert read_backend_states(pooled_url, 2) == expected, message

    return assert_clean


@only("postgres")
async def test_opaque_change_is_undone_before_the_checkout_ends(db, pooled_url, assert_clean):
    async with db.pool(pooled_url).acquire() as conn:
        for sql in OPAQUE_CHANGES:
            await conn.run(sql)
            assert_clean(sql)
            async with conn.transaction():
                await conn.run(sql)
            assert_clean(sql)
            for ending in ("COMMIT", "ROLLBACK"):
                await conn.run("BEGIN")
                await conn.run(sql)
                await conn.run(ending)
                assert_clean((sql, ending))


@only("postgres")
async def test_known_change_is_refused_in_autocommit(db, pooled_url, assert_clean):
    async with db.pool(pooled_url).acquire() as conn:
        for sql in (
            "SET app.tenant = 'acme'",
            "SELECT 1; SET app.tenant = 'acme'",
            f"DO $$ BEGIN PERFORM {SET_TENANT}; END $$",
            "DO $$ BEGIN SET ROLE pg_monitor; END $$",
            "SELECT enter()",
            "DECLARE kept CURSOR WITH HOLD FOR SELECT 1",
            "PREPARE mine AS SELECT 1",
        ):
            with pytest.raises(SessionStatementError):
                await conn.execute(sql)
        assert await conn.value("SELECT 1") == 1
    assert_clean()


@only("postgres")
async def test_function_change_lasts_for_its_transaction(db, pooled_url, assert_clean):
    async with db.pool(pooled_url).acquire() as conn:
        async with conn.transaction():
            await conn.run("SELECT enter()")
            await conn.run(f"INSERT INTO items VALUES (1, ({TENANT}))")
        assert_clean()
        with pytest.raises(SessionStatementError, match="was undone"):
            await conn.run("SELECT * FROM items")
    assert db.outside.run("SELECT name FROM items") == [("acme",)]


@only("postgres")
async def test_session_lock_is_released_on_every_kind_of_rollback(db, pooled_url, assert_clean):
    pool = db.pool(pooled_url, max_size=1)
    for failure in ("SELECT 1 / 0", None):
        with pytest.raises(Exception, match="division"):
            async with pool.transaction() as conn:
                await conn.run(LOCK)
                await conn.run(failure or str(1 / 0))
        assert_clean(failure)
    with pytest.raises(TransactionError):
        async with pool.transaction() as conn:
            await conn.run(LOCK)
            with suppress(Exception):
                await conn.run("SELECT 1 / 0")
    assert_clean()
    with pytest.raises(TransactionError):
        async with pool.acquire() as conn:
            await conn.run("BEGIN")
            await conn.run(LOCK)
    assert_clean()
    with pytest.raises(Exception, match="division"):
        await pool.query(f"{LOCK}, run('SELECT 1 / 0')")
    assert_clean()
    assert pool.closed == 0


@only("postgres")
async def test_trigger_change_is_undone_and_its_write_is_kept(db, pooled_url, assert_clean):
    db.outside.run(build_trigger(f"PERFORM {SET_TENANT}"))
    pool = db.pool(pooled_url)
    assert await pool.execute(INSERT, 1) == 1
    assert_clean()
    async with pool.transaction() as conn:
        await conn.run(INSERT, 2)
    assert_clean()
    async with pool.acquire() as conn:
        with pytest.raises(SessionStatementError):
            await conn.execute("BEGIN; INSERT INTO items VALUES (3); COMMIT")
    assert_clean()
    assert db.ids() == [1, 2]


@only("postgres")
@pytest.mark.parametrize("reset", ["auto", "always"])
async def test_trigger_that_no_scan_has_seen_is_undone(db, pooled_url, assert_clean, reset):
    pool = await db.pool(pooled_url, reset=reset).open()
    db.outside.run(build_trigger(f"PERFORM {SET_TENANT}"))
    await pool.execute(INSERT, 1)
    assert_clean()
    async with pool.transaction() as conn:
        await conn.run(INSERT, 2)
    assert_clean()
    await pool.execute("VACUUM items")  # which cannot run in a transaction
    await pool.execute("CREATE INDEX CONCURRENTLY ON items (name)")
    assert db.ids() == [1, 2]


@only("postgres")
async def test_deferred_trigger_runs_before_the_reset(db, pooled_url, assert_clean):
    db.outside.run(f"""
        CREATE TABLE audit (tenant text);
        CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO audit {TENANT}; PERFORM pg_advisory_lock(2); RETURN NULL; END $$;
        CREATE CONSTRAINT TRIGGER audit AFTER INSERT ON items INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION audit()""")
    async with db.pool(pooled_url).transaction() as conn:
        await conn.run("SET LOCAL app.tenant = 'acme'")
        await conn.run(INSERT, 1)
    assert db.outside.run("SELECT * FROM audit") == [("acme",)]
    assert_clean()


@only("postgres")
async def test_failed_deferred_constraint_raises_and_leaves_nothing(db, pooled_url, assert_clean):
    db.outside.run("ALTER TABLE items ADD UNIQUE (name) DEFERRABLE INITIALLY DEFERRED")
    pool = db.pool(pooled_url, max_size=1)
    with pytest.raises(Exception, match="duplicate key"):
        async with pool.transaction() as conn:
            await conn.run(LOCK)
            await conn.run("INSERT INTO items VALUES (1, 'same'), (2, 'same')")
    assert_clean()
    async with pool.acquire() as conn:
        with pytest.raises(Exception, match="duplicate key"):
            async with conn.transaction():
                await conn.run(LOCK)
                await conn.run("INSERT INTO items VALUES (1, 'same'), (2, 'same')")
        await conn.run(INSERT, 3)
        assert db.ids() == [3]
    assert_clean()


@only("postgres", "asyncio")
@pytest.mark.parametrize("method", ["acquire", "transaction"])
async def test_cancelled_statement_leaves_nothing(db, pooled_url, assert_clean, method):
    async def run_slow_statement():
        async with getattr(db.pool(pooled_url), method)() as conn:
            await conn.run(f"{LOCK}, pg_sleep(60)")

    task = asyncio.ensure_future(run_slow_statement())
    await await_until(db.outside.sleeping)
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
    assert_clean()


@only("postgres", "asyncio")
async def test_commit_cancelled_in_its_reset_leaves_nothing(db, pooled_url, assert_clean):
    db.outside.run("""
        CREATE FUNCTION delay() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN PERFORM pg_sleep(60); RETURN NULL; END $$;
        CREATE CONSTRAINT TRIGGER delay AFTER INSERT ON items INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION delay()""")

    async def commit_slowly():
        async with db.pool(pooled_url).transaction() as conn:
            await conn.run(LOCK)
            await conn.run(INSERT, 1)

    task = asyncio.ensure_future(commit_slowly())
    await await_until(db.outside.sleeping)
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
    assert_clean()


@only("postgres", "asyncio")
async def test_write_after_a_caught_cancellation_is_not_lost(db, bouncer, pooled_url, assert_clean):
    """The pool's own BEGIN is still in force, so the write would not be committed."""
    with Relay(bouncer.port) as relay, suppress(TransactionError):
        async with db.pool(relay.route(pooled_url)).acquire() as conn:
            await conn.run(LOCK)  # caches the verdict
            relay.latency = 0.2
            task = asyncio.ensure_future(conn.run(LOCK))
            await await_until(lambda: db.outside.sessions("state = 'idle in transaction'"))
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
            relay.latency = 0
            await conn.run(INSERT, 1)
            assert db.ids() == [1]


@only("postgres")
async def test_set_local_statement_timeout_applies_to_its_transaction_only(db, pooled_url):
    pool = db.pool(pooled_url, max_size=1, statement_timeout=0.2)
    async with pool.acquire() as conn:
        async with conn.transaction():
            await conn.run("SET LOCAL statement_timeout = '60s'")
            await conn.run(db.sleep(0.5))
        with pytest.raises(Exception, match="cancel"):
            await conn.run(db.sleep(20))


@only("psycopg")
async def test_opaque_function_in_a_pipeline_leaves_nothing(db, pooled_url, assert_clean):
    async with db.pool(pooled_url).acquire() as conn:
        async with db.enter(conn.raw.pipeline):
            await db.call(conn.raw.execute, "INSERT INTO items VALUES (1)")
            with pytest.raises(SessionStatementError):
                await db.call(conn.raw.execute, LOCK)
        # psycopg may send Flush after its last Sync. PgBouncer then keeps a backend linked, which
        # `assert_clean` would wait for, until the next statement.
        await conn.run("SELECT 1")
        assert_clean()
        async with conn.transaction(), db.enter(conn.raw.pipeline):
            await db.call(conn.raw.execute, "INSERT INTO items VALUES (2)")
            await db.call(conn.raw.execute, LOCK)
    assert_clean()
    assert db.ids() == [1, 2]


@only("psycopg")
async def test_transaction_inside_a_pipeline_leaves_nothing(db, pooled_url, assert_clean):
    async with db.pool(pooled_url).acquire() as conn, db.enter(conn.raw.pipeline):
        async with conn.transaction():
            await db.call(conn.raw.execute, "INSERT INTO items VALUES (1)")
            await db.call(conn.raw.execute, LOCK)
        with suppress(ZeroDivisionError):
            async with conn.transaction():
                await db.call(conn.raw.execute, LOCK)
                raise ZeroDivisionError
    await db.pools[0].close()  # after a pipeline, PgBouncer may keep the backend linked
    assert_clean()
    assert db.ids() == [1]


@only("postgres")
async def test_lastval_of_another_client_is_hidden(db, pooled_url):
    db.outside.run("CREATE SEQUENCE numbers")
    pool = await db.pool(pooled_url).open()
    with psycopg.connect(pooled_url) as first, psycopg.connect(pooled_url) as second:
        for other in (first, second):
            other.execute("SELECT nextval('numbers')")
    with pytest.raises(Exception, match="not yet defined"):
        async with pool.transaction() as conn:
            await conn.run("SELECT lastval()")


@only("postgres")
async def test_reset_keeps_the_time_zone_from_any_on_connect(db, pooled_url, assert_clean):
    async def set_up(conn):
        await conn.run("SET TIME ZONE 'Asia/Tokyo'")
        conn.raw.unwrap()  # so on_connect cannot be replayed as SQL

    pool = db.pool(pooled_url, max_size=1, on_connect=db.hook(set_up))
    await pool.query(LOCK)
    assert await pool.value("SHOW TimeZone") == "Asia/Tokyo"
    assert_clean()


@only("postgres", "cursors")
async def test_cursor_that_the_driver_declares_with_hold_is_refused(db, pooled_url):
    async with db.pool(pooled_url).acquire() as conn:
        with pytest.raises(SessionStatementError, match="withhold"):
            conn.raw.cursor("kept", withhold=True)
