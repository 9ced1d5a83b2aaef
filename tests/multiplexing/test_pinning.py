"""A holder with anything to lose keeps its connection."""

import pytest

from tests.contract.backends import only
from tests.multiplexing.contention import assert_pinned, detach_holder

pytestmark = pytest.mark.anyio

SCHEMA = """
INSERT INTO items VALUES (1);
CREATE SEQUENCE numbers;
CREATE FUNCTION opaque() RETURNS int LANGUAGE sql AS 'SELECT 1';
CREATE VIEW recent AS SELECT now() AS at;
CREATE VIEW nested AS SELECT * FROM recent;
CREATE VIEW today AS SELECT current_date AS day;
CREATE VIEW locking AS SELECT * FROM items FOR UPDATE;
CREATE VIEW plain AS SELECT id FROM items
"""
PINS_A_TRANSACTION = [
    "UPDATE items SET name = 'a'",
    "UPDATE items SET name = 'a' WHERE false",
    "SELECT * FROM items FOR UPDATE",
    "LOCK items IN ACCESS SHARE MODE",
    "SAVEPOINT a",
    "SET LOCAL work_mem = '9MB'",
    "SELECT set_config('app.tenant', 'a', true)",
    "SELECT pg_advisory_xact_lock(1)",
    "NOTIFY news",
    "SELECT pg_notify('news', '')",
    "SELECT now()",
    "SELECT CURRENT_TIMESTAMP",
    "SELECT 'now'::timestamptz",
    "SELECT txid_current()",
    # Only the server can tell.
    "SELECT * FROM nested",
    "SELECT * FROM today",
    "SELECT * FROM locking",
]
PINS_A_SESSION = [
    "SET work_mem = '9MB'",
    "CREATE TEMP TABLE scratch (n int)",
    "LISTEN news",
    "SELECT pg_advisory_lock(1)",
    "SELECT nextval('numbers')",
    "SELECT opaque()",
    "SELECT pg_backend_pid()",
]


@only("asyncpg")
@pytest.mark.parametrize("sql", PINS_A_TRANSACTION)
async def test_statement_pins_its_transaction(db, sql):
    db.outside.run(SCHEMA)
    pool = await db.pool(min_size=2, max_size=2).open()
    async with pool.transaction() as conn:
        await conn.execute(sql)
        await assert_pinned(pool)
        assert await conn.value("SELECT 1") == 1


@only("asyncpg")
@pytest.mark.parametrize("sql", PINS_A_SESSION)
async def test_statement_pins_its_checkout(db, sql):
    db.outside.run(SCHEMA)
    pool = await db.pool(min_size=2, max_size=2).open()
    async with pool.acquire() as conn:
        await conn.execute(sql)
        await assert_pinned(pool)


@only("postgres")
async def test_transaction_that_the_server_pins_is_unharmed_and_unpins_at_its_end(db, pool):
    db.outside.run(SCHEMA)
    await pool.open()
    async with pool.acquire() as conn:
        async with conn.transaction():
            started_at = await conn.value("SELECT * FROM recent")
            await assert_pinned(pool)
            assert await conn.value("SELECT * FROM recent") == started_at
            await conn.run("DELETE FROM items")
        assert db.ids() == []
        async with conn.transaction():
            await conn.run("SELECT * FROM plain")
            await detach_holder(pool)


@only("postgres")
@pytest.mark.parametrize("isolation", ["repeatable read", "serializable"])
async def test_higher_isolation_level_pins(db, pool, isolation):
    await pool.open()
    async with pool.transaction(isolation=isolation) as conn:
        await conn.run("SELECT count(*) FROM items")
        await assert_pinned(pool)
        db.outside.run("INSERT INTO items VALUES (1)")
        assert await conn.value("SELECT count(*) FROM items") == 0


@only("postgres")
async def test_attempt_to_detach_does_not_take_the_transaction_snapshot(db, pool):
    await pool.open()
    async with pool.transaction(isolation="repeatable read") as conn:
        await assert_pinned(pool)
        db.outside.run("INSERT INTO items VALUES (1)")
        assert await conn.value("SELECT count(*) FROM items") == 1


@only("postgres", "load")
async def test_savepoint_block_pins(pool):
    await pool.open()
    async with pool.transaction() as conn, conn.transaction():
        await conn.run("SELECT 1")
        await assert_pinned(pool)


USES = {
    "unwrap": lambda conn: conn.unwrap(),
    "backend_pid": lambda conn: conn.info.backend_pid,
    "fileno": lambda conn: conn.fileno(),
    "named cursor": lambda conn: conn.cursor("rows"),
}


@only("postgres", "threads")
@pytest.mark.parametrize("use", USES)
async def test_driver_member_pins(pool, use):
    await pool.open()
    async with pool.transaction() as conn:
        kept = USES[use](conn.raw)
        await assert_pinned(pool)
        del kept


@only("psycopg2")
async def test_unread_rows_pin_on_psycopg2(db, pool):
    await pool.open()
    async with pool.acquire() as conn:
        cursor = await conn.execute("SELECT generate_series(1, 2)")
        await assert_pinned(pool)
        cursor.fetchall()
        await detach_holder(pool)


@only("-postgres", "-mysql")
async def test_sqlite_and_generic_drivers_never_detach(pool):
    async with pool.acquire(), pool.acquire():
        with pytest.raises(TimeoutError):
            await pool.take(timeout=0.1)


@only("postgres", "load")
@pytest.mark.parametrize("options", [{"max_size": 1}, {"max_size": 2, "multiplex": False}])
async def test_pool_of_one_and_multiplex_false_never_detach(db, options):
    pool = db.pool(**options)
    held = [await pool.take() for _ in range(options["max_size"])]
    with pytest.raises(TimeoutError):
        await pool.take(timeout=0.1)
    assert len(held) == pool.now.in_use
