"""Session isolation: no state reaches the next borrower, and plain reads need no reset."""

import asyncio

import pytest

from harness.waiting import await_until
from poolwarden import SessionStatementError
from tests.contract.backends import only
from tests.contract.facade import Stopwatch
from tests.contract.session_state import (
    DIRTYING_FUNCTION,
    FULL_STATE,
    SESSION_CHANGES,
    SET_TENANT,
    TENANT,
    build_trigger,
)


@only("postgres")
@pytest.mark.parametrize("method", ["acquire", "transaction"])
async def test_no_change_to_a_session_reaches_the_next_borrower(db, pool, method):
    await pool.open()
    db.outside.run(DIRTYING_FUNCTION)
    clean = await pool.query_one(FULL_STATE)
    for change in SESSION_CHANGES:
        async with getattr(pool, method)() as conn:
            await conn.run(change)
        assert await pool.query_one(FULL_STATE) == clean, change


@only("postgres")
async def test_state_query_detects_each_session_change(db):
    db.outside.run(DIRTYING_FUNCTION)
    pool = db.pool(max_size=1)
    for change in SESSION_CHANGES:
        async with pool.acquire() as conn:
            clean = await conn.run(FULL_STATE)
            await conn.run(change)
            assert await conn.run(FULL_STATE) != clean, change


@only("postgres")
async def test_change_behind_a_plain_statement_in_one_string_is_undone(db, pool):
    async with pool.acquire() as conn:
        await conn.execute("SELECT 1; SET app.tenant = 'acme'")
    assert await pool.value(TENANT) == ""


@only("postgres")
async def test_lock_that_outlives_a_failed_transaction_is_released(db, pool):
    with pytest.raises(Exception, match="division by zero"):
        async with pool.transaction() as conn:
            await conn.run("SELECT pg_advisory_lock(1)")
            await conn.run("SELECT 1 / 0")
    await await_until(lambda: db.outside.run("SELECT pg_try_advisory_lock(1)") == [(True,)])


@only("postgres")
async def test_lastval_is_hidden_from_next_borrower(db, pool):
    db.outside.run("CREATE SEQUENCE numbers")
    async with pool.acquire() as conn:
        await conn.run("SET work_mem = '77MB'")
        await conn.run("SELECT nextval('numbers')")
    with pytest.raises(Exception, match="not yet defined"):
        await pool.query("SELECT lastval()")


@only("postgres")
async def test_unknown_function_in_a_one_shot_query_is_followed_by_reset(db, pool):
    await pool.open()
    db.outside.run(DIRTYING_FUNCTION)
    assert await pool.value("SELECT enter()") == "acme"
    assert await pool.value(TENANT) == ""


async def test_temporary_table_never_reaches_the_next_borrower(pool):
    async with pool.acquire() as conn:
        await conn.run("CREATE TEMPORARY TABLE scratch (n integer)")
    with pytest.raises(Exception, match="scratch"):
        await pool.query("SELECT * FROM scratch")


@only("postgres")
@pytest.mark.parametrize("change", ["SET ROLE pg_read_all_data", "RESET ALL", "DISCARD ALL"])
async def test_reset_restores_what_on_connect_set_up(db, change):
    async def set_up(conn):
        await conn.run("CREATE TEMP TABLE from_set_up (n integer)")
        await conn.run("SET work_mem = '9MB'")
        await conn.run("SET app.tenant = 'home'")
        await conn.run("LISTEN from_set_up")
        await conn.run("SET ROLE pg_monitor")

    pool = db.pool(max_size=1, on_connect=db.hook(set_up))
    after_set_up = await pool.query_one(FULL_STATE)
    assert {"pg_monitor", "9MB", "home", "30s"} <= set(after_set_up)
    async with pool.acquire() as conn:
        await conn.run("SET app.tenant = 'away'")
        await conn.run(change)
    assert await pool.query_one(FULL_STATE) == after_set_up


@only("postgres")
async def test_drivers_prepared_statements_keep_working_across_resets(pool):
    for n in range(10):
        async with pool.acquire() as conn:
            for _ in range(7):
                assert await conn.value("SELECT ?::integer", n) == n
            await conn.run("SET work_mem = '77MB'")
    assert pool.now.counters.opened == 1


PLAIN_READS = [
    "SELECT count(*), max(id), coalesce(lower(min(name)), 'none'), now() FROM items",
    "SELECT id FROM items WHERE id IN (1, 2) AND EXISTS (SELECT 1) AND name = 'SET ROLE x; f()'",
]
PLAIN_WRITES = [
    "INSERT INTO items (id, name) VALUES (1, 'a') ON CONFLICT (id) DO UPDATE SET name = 'b'",
    "UPDATE items SET name = 'c' WHERE id = 1 RETURNING id",
    "WITH gone AS (DELETE FROM items WHERE id = 2 RETURNING id) SELECT * FROM gone",
]


async def run_by_each_method(pool, statements):
    for statement in statements:
        await pool.query(statement)
        async with pool.acquire() as conn:
            await conn.run(statement)
        async with pool.transaction() as conn:
            await conn.run(statement)


@only("postgres")
async def test_plain_reads_cost_no_reset_and_each_write_one(pool):
    await run_by_each_method(pool, PLAIN_READS)
    assert pool.now.counters.resets == 0
    await run_by_each_method(pool, PLAIN_WRITES)
    assert pool.now.counters.resets == 9
    async with pool.acquire() as conn:
        await conn.run("SET work_mem = '77MB'")
    await await_until(lambda: pool.now.counters.resets == 10)


@only("postgres")
async def test_clean_checkout_sends_nothing_but_its_statement(db, relay):
    pool = db.pool(relay.route(db.url), max_size=1)
    for _ in range(10):  # until the driver has prepared it
        await pool.query("SELECT id FROM items")
    before = relay.round_trips
    for _ in range(5):
        await pool.query("SELECT id FROM items")
        async with pool.acquire() as conn:
            await conn.run("SELECT id FROM items")
    assert relay.round_trips - before == 10


@only("postgres")
async def test_trigger_that_changes_the_session_costs_reads_no_reset(db, pool):
    db.outside.run("ALTER TABLE items ADD updated_at timestamptz DEFAULT now(), ADD n serial")
    db.outside.run(build_trigger("PERFORM set_config('app.tenant', 'a', false)"))
    await run_by_each_method(pool, PLAIN_READS)
    assert pool.now.counters.resets == 0


WRITE = "INSERT INTO items (id) VALUES (1)"
HIDDEN_CHANGES = {
    "trigger": (build_trigger(f"PERFORM {SET_TENANT}"), WRITE),
    "trigger with SET": (build_trigger("SET app.tenant = 'acme'"), WRITE),
    "trigger calling a function": (build_trigger("PERFORM enter()"), WRITE),
    "view": ("CREATE VIEW shown AS SELECT enter()", "SELECT * FROM shown"),
    "view of a built-in": (f"CREATE VIEW shown AS SELECT {SET_TENANT}", "SELECT * FROM shown"),
    "default": ("ALTER TABLE items ALTER name SET DEFAULT enter()", WRITE),
    "default of a built-in": (f"ALTER TABLE items ALTER name SET DEFAULT {SET_TENANT}", WRITE),
    "check": ("ALTER TABLE items ADD CHECK (enter() <> '')", WRITE),
    "policy": (
        "ALTER TABLE items ENABLE ROW LEVEL SECURITY;"
        "CREATE POLICY tenants ON items USING (enter() <> '')",
        WRITE,
    ),
}


@only("postgres")
@pytest.mark.parametrize(("schema", "statement"), HIDDEN_CHANGES.values(), ids=HIDDEN_CHANGES)
async def test_change_hidden_in_the_schema_is_undone(db, pg_database, schema, statement):
    role = db.outside.server.create_role()  # policies do not bind a superuser
    db.outside.run(f"{DIRTYING_FUNCTION}; {schema}")
    db.outside.run(f"GRANT ALL ON ALL TABLES IN SCHEMA public TO {role}")
    pool = db.pool(db.outside.server.url(pg_database, user=role), max_size=1)
    await pool.query(statement)
    assert await pool.value(TENANT) == ""
    async with pool.acquire() as conn:
        await conn.run("DELETE FROM items")
        await conn.run(statement)
        assert await conn.value(TENANT) == "acme"


@only("postgres")
async def test_trigger_created_through_the_pool_is_detected_immediately(db, pool):
    async with pool.acquire() as conn:
        await conn.execute(build_trigger(f"PERFORM {SET_TENANT}"))
    await pool.execute(WRITE)
    assert await pool.value(TENANT) == ""


@only("psycopg", "threads")
async def test_maintenance_detects_a_trigger_created_elsewhere(db):
    pool = await db.pool(max_size=1).open()
    db.outside.run(build_trigger(f"PERFORM {SET_TENANT}"))
    watch = Stopwatch()
    while not (pool.now.counters.resets or pool.closed):
        assert watch.seconds < 15
        await pool.query("SELECT 1")
        await asyncio.sleep(0.05)
    await pool.execute(WRITE)
    assert await pool.value(TENANT) == ""


@only("psycopg", "threads")
async def test_connection_that_finds_a_new_trigger_does_not_leak_its_setting(db, caplog):
    pool = await db.pool(max_size=1).open()
    db.outside.run(build_trigger(f"PERFORM {SET_TENANT}"))
    caplog.set_level("INFO", "poolwarden")
    await pool.execute(WRITE)
    await await_until(lambda: "may change the session" in caplog.text or pool.closed, timeout=30)
    assert await pool.value(TENANT) == ""


@only("postgres", "-psycopg2")
async def test_interrupted_catalog_scan_does_not_disable_resets(db):
    db.outside.run(build_trigger(f"PERFORM {SET_TENANT}"))
    pool = db.pool(max_size=1, timeout=20, connect_timeout=20)
    with db.outside.server.connect(db.url.rpartition("/")[2]) as other, other.transaction():
        other.execute("LOCK pg_partitioned_table")
        writing = await pool.queue(pool.execute(WRITE))
        (reader,) = await await_until(lambda: db.outside.sessions("wait_event_type = 'Lock'"))
        db.outside.terminate(reader)
        await await_until(lambda: reader not in db.outside.sessions())
    await writing
    assert await pool.value(TENANT) == ""


@only("postgres")
@pytest.mark.parametrize("method", ["query", "query_one", "execute"])
async def test_one_shot_methods_refuse_session_scoped_statements(pool, method):
    for statement in [
        "SET work_mem = '77MB'",
        "/* why */ set role pg_monitor",
        "LISTEN news",
        "SELECT pg_advisory_lock(1)",
        "SELECT pg_try_advisory_lock(1)",
    ]:
        with pytest.raises(SessionStatementError, match=r"acquire\(\)"):
            await getattr(pool, method)(statement)
    assert pool.now.in_use == 0


async def test_one_shot_methods_refuse_to_begin_a_transaction(pool):
    with pytest.raises(SessionStatementError):
        await pool.execute("BEGIN")
    assert pool.now.in_use == 0


@only("postgres")
async def test_one_shot_methods_accept_session_keywords_in_literals(pool):
    assert await pool.value("SELECT 'SET ROLE x; pg_advisory_lock(1)'")
    assert await pool.value("SELECT pg_try_advisory_xact_lock(1)")
    assert await pool.execute("UPDATE items\nSET name = 'LISTEN'") == 0
