"""State that SQL text does not show: new triggers, seeds, generated ids and drivers' caches."""

import asyncio
import gc
from datetime import timedelta
from decimal import Decimal

import asyncpg
import psycopg
import psycopg2
import pytest

from harness.waiting import await_until
from poolwarden import ConnectionReleased
from tests.contract.backends import only
from tests.contract.facade import AnyPool
from tests.contract.session_state import DIRTYING_FUNCTION, SET_TENANT, TENANT, build_trigger

INSERT = "INSERT INTO items (id) VALUES (?)"
MANY_FUNCTIONS = """DO $$ BEGIN FOR n IN 1..2001 LOOP
    EXECUTE format('CREATE FUNCTION f%s() RETURNS int RETURN 1', n); END LOOP; END $$"""


def create_callable_pool(db, wrap=lambda raw: raw, **options):
    connect = {
        "threads-psycopg": psycopg.connect,
        "threads-psycopg2": psycopg2.connect,
        "asyncio-psycopg": psycopg.AsyncConnection.connect,
        "asyncio-asyncpg": asyncpg.connect,
    }[db.backend.name]

    async def connect_async():
        return wrap(await connect(db.url))

    source = connect_async if db.backend.runtime == "asyncio" else lambda: wrap(connect(db.url))
    db.pools.append(AnyPool(db.backend.pool_class(source, max_size=1, **options), db.backend))
    return db.pools[-1]


def create_large_catalog(db):
    db.outside.run(f"{MANY_FUNCTIONS}; {DIRTYING_FUNCTION}")
    # After a later autovacuum of the catalog, a login would wait for the test's catalog lock.
    db.outside.run("VACUUM ANALYZE")


class TransparentWrapper:
    """Imitates the connection, as wrapt's ObjectProxy does, and hides its cursors in `Facade`."""

    def __init__(self, wrapped):
        object.__setattr__(self, "__wrapped__", wrapped)

    __class__ = property(lambda self: type(self.__wrapped__))

    def __getattr__(self, name):
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name, value):
        setattr(self.__wrapped__, name, value)

    def cursor(self):
        return Facade(self.__wrapped__.cursor())


class Facade:
    """A cursor of a type that the pool does not recognise."""

    def __init__(self, cursor):
        self._cursor = cursor

    def __getattr__(self, name):
        return getattr(self._cursor, name)


@only("postgres", "cursors")
async def test_unrecognised_cursor_forces_a_reset_and_ends_with_its_checkout(db):
    pool = create_callable_pool(db, TransparentWrapper)
    async with pool.acquire() as conn:
        cursor = conn.raw.cursor()
        await db.call(cursor.execute, "SET app.tenant = 'acme'")
    async with pool.acquire() as conn:
        assert await conn.value(TENANT) == ""
        with pytest.raises(ConnectionReleased):
            await db.call(cursor.execute, "SELECT 1")


@only("postgres")
@pytest.mark.parametrize("source", ["url", "callable", "on_connect"])
async def test_trigger_added_by_a_migration_does_not_leak_its_setting(db, source):
    async def set_up(conn):  # cannot be replayed as SQL
        await conn.run("SELECT set_config('app.region', ?, false)", "north")

    if source == "callable":
        pool = create_callable_pool(db)
    else:
        pool = db.pool(max_size=1, on_connect=db.hook(set_up) if source == "on_connect" else None)
    await pool.execute(INSERT, 1)
    assert pool.closed == 0
    db.outside.run(build_trigger(f"PERFORM {SET_TENANT}"))
    for id in (2, 3):
        await pool.execute(INSERT, id)
        assert await pool.value(TENANT) == ""
    if source == "on_connect":
        assert await pool.value("SELECT current_setting('app.region')") == "north"


@only("postgres")
async def test_reset_always_undoes_a_view_that_no_scan_has_seen(db):
    pool = await db.pool(max_size=1, reset="always").open()
    db.outside.run(f"{DIRTYING_FUNCTION}; CREATE VIEW shown AS SELECT enter()")
    assert await pool.value("SELECT * FROM shown") == "acme"
    assert await pool.value(TENANT) == ""
    assert (pool.now.counters.resets, pool.closed) == (2, 0)


@only("postgres")
async def test_setseed_does_not_determine_the_next_borrowers_random(pool):
    values = set()
    for _ in range(2):
        async with pool.acquire() as conn:
            await conn.run("SELECT setseed(0.5)")
        values.add(await pool.value("SELECT random()"))
    assert len(values) == 2


@only("postgres")
@pytest.mark.parametrize("read", ["lastval()", "currval('numbers')"])
async def test_generated_id_is_visible_only_to_its_own_checkout(db, pool, read):
    db.outside.run(
        "CREATE SEQUENCE numbers; ALTER TABLE items ALTER id SET DEFAULT nextval('numbers')"
    )
    for write in ("SELECT nextval('numbers')", "INSERT INTO items DEFAULT VALUES RETURNING id"):
        async with pool.acquire() as conn:
            assert await conn.value(write) == await conn.value(f"SELECT {read}")
        with pytest.raises(Exception, match="not yet defined"):
            await pool.query(f"SELECT {read}")


@only("postgres")
async def test_write_that_generates_no_id_does_not_reveal_an_earlier_one(db, pool):
    db.outside.run("CREATE SEQUENCE numbers")
    for sql in ("SELECT nextval('numbers')", "DELETE FROM items"):
        try:
            async with pool.acquire() as conn:
                await conn.run(sql)
                outcome = await conn.value("SELECT lastval()")
        except Exception as error:
            outcome = error
    assert "not yet defined" in str(outcome)


@only("postgres")
async def test_reset_keeps_cached_sequence_values(db, pool):
    db.outside.run("CREATE SEQUENCE numbers CACHE 1000")
    for _ in range(3):
        async with pool.acquire() as conn:
            await conn.run("SET work_mem = '77MB'")
            await conn.run("INSERT INTO items VALUES (nextval('numbers'))")
    assert db.ids() == [1, 2, 3]


@only("psycopg")
async def test_reused_cursor_does_not_keep_another_borrowers_time_zone(db, pool):
    async def read_offset(conn, *statement):
        cursor = await db.call(conn.raw.execute, *statement)
        return (await db.call(cursor.fetchone))[0].utcoffset() / timedelta(hours=1)

    expected = (await pool.value("SELECT now()")).utcoffset() / timedelta(hours=1)
    async with pool.transaction() as conn:
        await conn.execute("SET LOCAL TimeZone = 'Asia/Kathmandu'")
        assert await read_offset(conn, "SELECT now()") == 5.75
    async with pool.acquire() as conn:
        assert await read_offset(conn, "SELECT now()") == expected
    sql = "SELECT now(), SET_CONFIG('TimeZone', %s, true)"
    for zone, offset in [("Asia/Tokyo", 9), ("Asia/Kathmandu", 5.75)]:
        async with pool.transaction() as conn:
            assert await read_offset(conn, sql, [zone]) == offset


@only("psycopg", "asyncio")
async def test_cursor_is_not_reused_while_a_coroutine_reads_it(pool):
    sql = "SELECT generate_series(%s::int, %s::int)"
    async with pool.acquire() as conn:
        fetching = (await conn.raw.execute(sql, [1, 2])).fetchall()
        next_row = anext(aiter(await conn.raw.execute(sql, [3, 4])))
        await conn.raw.execute(sql, [5, 6])
        await conn.raw.execute(sql, [7, 8])
        assert (await fetching, await next_row) == ([(1,), (2,)], (3,))


@only("postgres")
@pytest.mark.parametrize(
    "shadowing",
    [
        "CREATE TEMP TABLE prices (amount integer)",
        "SELECT 1 AS amount INTO TEMP prices",
        "SELECT shadow()",
        "SET search_path = tenant",
        "SELECT set_config('search_path', 'tenant', false)",
    ],
)
async def test_statement_prepared_for_another_table_is_not_reused(db, pool, shadowing):
    db.outside.run("""
        CREATE TABLE prices (amount numeric);
        CREATE SCHEMA tenant CREATE TABLE prices (amount integer);
        CREATE FUNCTION shadow() RETURNS void LANGUAGE plpgsql
            AS $$ BEGIN CREATE TEMP TABLE prices (amount integer); END $$""")
    # psycopg leaves a string's type to the server, and asyncpg leaves every type to it.
    convert = Decimal if db.backend.driver == "asyncpg" else str
    async with pool.acquire() as conn:
        await conn.run(shadowing)
        for _ in range(7):
            await conn.run("INSERT INTO prices VALUES (?)", convert("1"))
    await pool.execute("INSERT INTO prices VALUES (?)", convert("9.99"))
    assert db.outside.run("SELECT * FROM prices") == [(Decimal("9.99"),)]


@only("postgres")
@pytest.mark.parametrize("method", ["acquire", "transaction"])
async def test_alter_table_costs_at_most_one_error(db, pool, method):
    statements = [f"SELECT *, {index} FROM items" for index in range(3)]

    async def count_errors():
        error_count = 0
        for sql in statements * 7:
            try:
                async with getattr(pool, method)() as conn:
                    await conn.run(sql)
            except Exception:
                error_count += 1
        return error_count

    assert await count_errors() == 0
    db.outside.run("ALTER TABLE items ADD price numeric")
    assert await count_errors() <= 1


@only("postgres", "-psycopg2")
async def test_unreferenced_connection_with_a_listener_is_not_reclaimed(db):
    pool, payloads = db.pool(max_size=2), []
    conn = await pool.take()
    if db.backend.driver == "asyncpg":
        await conn.raw.add_listener("news", lambda *notification: payloads.append(notification))
    else:
        conn.raw.add_notify_handler(payloads.append)
    del conn
    gc.collect()
    await pool.take()  # a dropped connection without a listener, as the control
    await await_until(lambda: pool.now.in_use < 2)
    assert pool.now.in_use == 1
    if db.backend.driver == "asyncpg":
        db.outside.run("NOTIFY news")
        await await_until(lambda: payloads)


@only("postgres")
async def test_pending_checkout_keeps_its_unreferenced_pool_open(db):
    def create_pool():
        return db.backend.pool_class(db.backend.source(db.url))

    assert await db.call(lambda: create_pool().query_one("SELECT 1 FROM pg_sleep(0.05)"))
    for method in ("acquire", "transaction"):
        async with db.enter(lambda method=method: getattr(create_pool(), method)()) as raw:
            gc.collect(1)
            await asyncio.sleep(0.05)  # a shutdown would start in this time
            raw = raw.cursor() if db.backend.driver == "psycopg2" else raw
            await db.call(raw.execute, f"INSERT INTO items VALUES ({len(method)})")
    assert db.ids() == [7, 11]


@only("postgres")
async def test_large_catalog_is_scanned_in_the_background_with_resets_meanwhile(db, pg_database):
    create_large_catalog(db)
    pool = db.pool(max_size=1)

    async def causes_reset():
        reset_count = pool.now.counters.resets
        await pool.query("SELECT 1")
        return pool.now.counters.resets > reset_count

    with db.outside.server.connect(pg_database) as blocker, blocker.transaction():
        blocker.execute("LOCK pg_partitioned_table")  # which the scan reads
        await pool.open()
        await await_until(lambda: db.outside.sessions("wait_event_type = 'Lock'"))
        assert await causes_reset()
    async with asyncio.timeout(30):
        while await causes_reset():
            await asyncio.sleep(0.01)
    assert pool.closed == 0


@only("postgres", "load")
async def test_background_scan_does_not_miss_a_view_created_while_it_runs(db, pg_database):
    create_large_catalog(db)
    pool = db.pool(max_size=1)
    with db.outside.server.connect(pg_database) as blocker, blocker.transaction():
        blocker.execute("LOCK pg_partitioned_table")  # which the scan reads after the views
        await pool.open()
        (scanner,) = await await_until(lambda: db.outside.sessions("wait_event_type = 'Lock'"))
        db.outside.run("CREATE VIEW shown AS SELECT enter()")
    await await_until(lambda: scanner not in db.outside.sessions())
    assert await pool.value("SELECT * FROM shown") == "acme"
    assert await pool.value(TENANT) == ""
