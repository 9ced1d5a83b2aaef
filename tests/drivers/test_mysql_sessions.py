"""Session isolation and transaction safety, on MariaDB and MySQL."""

import asyncio
import pkgutil
from contextlib import suppress

import pytest

from harness.mariadb import MariaDB
from harness.waiting import await_until
from poolwarden import ConnectionReleased, Lane, SessionStatementError, TransactionError
from tests.contract.backends import only
from tests.drivers.mysql_callables import create_callable_pool

pytestmark = only("mysql")
INSERT = "INSERT INTO items (id) VALUES (?)"
TIMEOUT = "max_execution_time" if MariaDB.is_mysql else "max_statement_time"
STATE = f"""
SELECT @tenant, database(), current_role(), @@time_zone, @@sql_mode, @@autocommit,
       @@{MariaDB.isolation_variable}, @@{TIMEOUT}, @@character_set_client,
       @@collation_connection, @@foreign_key_checks, is_used_lock(database()) IS NULL
       {"" if MariaDB.is_mysql else ", @@idle_transaction_timeout"}
"""
MARIADB_CHANGES = [
    "SET STATEMENT max_statement_time = 9 FOR SELECT @tenant := 'acme'",
    "EXECUTE IMMEDIATE 'SET @tenant = 1'",
    "BEGIN NOT ATOMIC SET time_zone = '+09:00'; END",
]
CHANGES = [
    "SET @tenant = 'acme'",
    "SELECT @tenant := 'acme'",
    "SELECT 'acme' INTO @tenant",
    "/*!SET @tenant = 'acme' */",
    "# why\nsEt time_zone = '+09:00'",
    "SET sql_mode = 'NO_BACKSLASH_ESCAPES'",
    "SET NAMES latin1",
    "SET autocommit = 0",
    "SET SESSION TRANSACTION ISOLATION LEVEL SERIALIZABLE",
    f"SET {TIMEOUT} = 0, foreign_key_checks = 0",
    "SELECT get_lock(database(), 0)",
    "DO get_lock(database(), 0)",
    "USE information_schema",
    *([] if MariaDB.is_mysql else MARIADB_CHANGES),
]


def convert_timeout(seconds):
    """Return the value of `TIMEOUT`. On MySQL it is in milliseconds, and has a margin of 1 s."""
    return (seconds + 1) * 1000 if MariaDB.is_mysql else seconds


def get_cursor_class(db, name):
    return pkgutil.resolve_name(f"{db.backend.driver}.cursors.{name}")


async def read_state(pool):
    async with pool.acquire() as conn:
        return await conn.run(STATE)


async def test_session_change_does_not_reach_next_borrower(pool):
    clean = await read_state(pool)
    for change in CHANGES:
        async with pool.acquire() as conn:
            await conn.run(change)
            assert await conn.run(STATE) != clean, change
        assert await read_state(pool) == clean, change
    assert pool.closed == 1  # a /*! comment may hold anything


async def test_role_and_table_lock_end_with_checkout(db, pool):
    role = f"role_{db.url.rpartition('_')[2]}"
    db.outside.run(f"CREATE ROLE {role}; GRANT {role} TO root@'127.0.0.1'")
    async with pool.acquire() as conn:
        await conn.run(f"SET ROLE {role}")
    assert await pool.value("SELECT current_role()") == ("NONE" if MariaDB.is_mysql else None)
    async with pool.acquire() as conn:
        await conn.run("LOCK TABLES items WRITE")
    db.outside.run("SET lock_wait_timeout = 5; INSERT INTO items (id) VALUES (1)")


async def test_reset_restores_url_options_and_on_connect(db):
    async def set_up(conn):
        await conn.run("SET @tenant = 'home'")
        await conn.run("USE information_schema")

    url = f"{db.url}?sql_mode=ANSI&init_command=SET time_zone='%2B02:00'&charset=latin1"
    pool = db.pool(url, max_size=1, on_connect=db.hook(set_up))
    [after_set_up] = await read_state(pool)
    assert {"home", "information_schema", "+02:00", "latin1", convert_timeout(30)} <= set(
        after_set_up
    )
    async with pool.acquire() as conn:
        await conn.run("SET @tenant = 'away', sql_mode = '', time_zone = '+09:00'")
        await db.call(conn.raw.select_db, "mysql")
    assert await read_state(pool) == [after_set_up]
    assert pool.closed == 0


async def test_temporary_table_from_on_connect_is_emptied_on_release(db):
    pool = db.pool(
        max_size=1, on_connect=db.hook(lambda conn: conn.run("CREATE TEMPORARY TABLE t (n int)"))
    )
    await pool.execute("INSERT INTO t VALUES (1)")
    assert await pool.query("SELECT * FROM t") == []


async def test_init_command_of_callable_applies_to_next_borrower(db):
    pool = create_callable_pool(db, init_command="SET @mine = 1")
    async with pool.acquire() as conn:
        await conn.run("SET @mine = 2")
    async with pool.acquire() as conn:
        assert await conn.run("SELECT @mine, @@autocommit") == [(1, 1)]


async def test_single_statement_methods_reject_session_statements(pool):
    for statement in [
        "SET @a = 1",
        "USE mysql",
        "SELECT GET_LOCK('a', 0)",
        "LOCK TABLES items READ",
    ]:
        with pytest.raises(SessionStatementError):
            await pool.execute(statement)


def build_trigger(body):
    return f"CREATE TRIGGER on_write BEFORE INSERT ON items FOR EACH ROW BEGIN {body}; END"


def create_objects(db, *statements):
    db.outside.run("DELIMITER //\n" + "//\n".join(statements) + "//")


async def test_read_needs_no_reset_with_harmless_trigger_and_view(db, relay):
    create_objects(
        db,
        "CREATE TABLE log (id int, timestamp datetime)",
        "CREATE FUNCTION tidy(s text) RETURNS text DETERMINISTIC RETURN lower(trim(s))",
        build_trigger(
            "DECLARE n int; SET n = 1, NEW.name = tidy(NEW.name);"
            "IF (n > 0) THEN INSERT INTO log (id) VALUES (NEW.id); END IF;"
            "UPDATE log SET timestamp = now() WHERE id = NEW.id"
        ),
        "CREATE VIEW named AS SELECT count(*), max(upper(name)) FROM items WHERE name <> 'a@b'",
    )
    pool = await db.pool(relay.route(db.url), max_size=1).open()
    before = relay.round_trips
    for _ in range(5):
        async with pool.acquire() as conn:
            await conn.run("SELECT * FROM named")
    assert (relay.round_trips - before, pool.now.counters.resets) == (5, 0)


@pytest.mark.parametrize("sql", ["INSERT INTO items (id) VALUES (1)", "SELECT 1 INTO @tenant"])
async def test_reset_takes_one_round_trip_and_keeps_lane_timeout(db, relay, sql):
    pool = db.pool(
        f"{relay.route(db.url)}?sql_mode=ANSI&init_command=SET time_zone='%2B02:00'",
        max_size=1,
        on_connect=db.hook(lambda conn: conn.run("SET foreign_key_checks = 0")),
        lanes={"default": Lane(statement_timeout=7)},
    )
    settings_sql = f"SELECT @@{TIMEOUT}, @@time_zone, @@foreign_key_checks"
    await pool.query(settings_sql)
    before = relay.round_trips
    await pool.query(sql)
    assert await pool.query(settings_sql) == [(convert_timeout(7), "+02:00", 0)]
    assert (relay.round_trips - before, pool.now.counters.resets) == (3, 1)


async def test_connection_is_replaced_when_reset_statement_fails(db, mariadb):
    other_database = mariadb.create_database()
    url = f"{db.url}?init_command=SELECT * FROM {other_database}.setup"
    mariadb.execute("CREATE TABLE setup (n int)", database=other_database)
    pool = await db.pool(url, min_size=0, max_size=1).open()
    await pool.query("SELECT 1")
    mariadb.execute("DROP TABLE setup", database=other_database)
    await pool.execute(INSERT, 1)
    mariadb.execute("CREATE TABLE setup (n int)", database=other_database)
    await await_until(lambda: pool.closed == 1)
    assert await pool.query("SELECT id FROM items") == [(1,)]
    mariadb.drop_database(other_database)


ENTER = "CREATE FUNCTION enter() RETURNS int BEGIN SET @tenant = 'acme'; RETURN 1; END"
# A built-in function of the other server.
HARMLESS_CALL = "chr()" if MariaDB.is_mysql else "uuid_to_bin()"
WRITE = "INSERT INTO items (id) VALUES (1)"
HIDDEN = {
    "variable": (build_trigger("SET @tenant = 'acme'"), WRITE),
    "setting": (build_trigger("SET NEW.name = 'a', time_zone = '+09:00'"), WRITE),
    "session setting": (build_trigger("IF 1 THEN SET SESSION time_zone = '+09:00'; END IF"), WRITE),
    "lock": (build_trigger("DO get_lock(database(), 0)"), WRITE),
    "function": (build_trigger("SET NEW.id = enter()"), WRITE),
    "procedure": (build_trigger("CALL go"), WRITE),
    "view": ("CREATE VIEW shown AS SELECT enter()", "SELECT * FROM shown"),
    "harmless name": (
        f"CREATE FUNCTION {HARMLESS_CALL} RETURNS int RETURN enter()",
        f"SELECT {HARMLESS_CALL}",
    ),
}


@pytest.mark.parametrize(("schema", "statement"), HIDDEN.values(), ids=HIDDEN)
async def test_session_change_by_schema_object_is_reset(db, pool, schema, statement):
    create_objects(db, ENTER, "CREATE PROCEDURE go() DO enter()", schema)
    clean = await read_state(pool)
    await pool.query(statement)
    assert await read_state(pool) == clean
    async with pool.acquire() as conn:
        await conn.run("DELETE FROM items")
        await conn.run(statement)
        assert await conn.run(STATE) != clean


async def test_column_default_that_sets_variable_forces_reset(db, pool):
    create_objects(db, "ALTER TABLE items ALTER name SET DEFAULT (@tenant := 'acme')")
    await pool.query("SELECT 1")  # using such a default can crash MariaDB 10.11
    assert pool.now.counters.resets == 1


async def test_unreadable_trigger_forces_reset(db):
    create_objects(db, build_trigger("SET @tenant = 'acme'"))
    database = db.url.rpartition("/")[2]
    db.outside.run(f"CREATE USER {database}; GRANT SELECT, INSERT ON {database}.* TO {database}")
    pool = db.pool(db.outside.server.url(database, user=database), max_size=1)
    await pool.execute(WRITE)
    assert await pool.value("SELECT @tenant") is None


@pytest.mark.parametrize(
    "statement",
    ["CREATE TABLE more (n int)", "TRUNCATE items", "LOCK TABLES items WRITE", "BEGIN", None],
)
async def test_implicit_commit_in_block_is_rejected(db, pool, statement):
    with pytest.raises(TransactionError, match="would commit"):
        async with pool.transaction() as conn:
            await conn.run(INSERT, 1)
            await conn.run("CREATE TEMPORARY TABLE harmless (n int)")
            await (conn.run(statement) if statement else db.call(conn.raw.begin))
    assert db.ids() == []


async def test_rollback_raises_after_ddl_committed_manual_transaction(db, pool):
    async with pool.acquire() as conn:
        await db.call(conn.raw.begin)
        await conn.run(INSERT, 1)
        await conn.run("CREATE TABLE more (n int)")
        with pytest.raises(TransactionError):
            await db.call(conn.raw.rollback)


async def test_block_raises_after_procedure_rolled_it_back(db, pool):
    create_objects(db, "CREATE PROCEDURE fail() BEGIN ROLLBACK; SIGNAL SQLSTATE '45000'; END")
    with pytest.raises(TransactionError):
        async with pool.transaction() as conn:
            await conn.run(INSERT, 1)
            with pytest.raises(Exception, match="1644"):
                await conn.run("CALL fail()")
    assert db.ids() == []


async def test_block_commits_after_statement_level_error(db, pool):
    async with pool.transaction() as conn:
        await conn.run(INSERT, 1)
        with pytest.raises(Exception, match="Duplicate"):
            await conn.run(INSERT, 1)
    assert db.ids() == [1]


@pytest.mark.parametrize("is_manual", [False, True], ids=["block", "begin()"])
async def test_caught_deadlock_does_not_autocommit_later_statements(db, is_manual):
    pool = db.pool(max_size=2)
    await pool.execute("INSERT INTO items (id) VALUES (1), (2)")
    lock = "UPDATE items SET name = 'mine' WHERE id = ?"
    async with pool.transaction() as heavier:
        values = ", ".join(f"({row_id})" for row_id in range(10, 20))
        await heavier.run(f"INSERT INTO items (id) VALUES {values}")
        await heavier.run(lock, 1)
        with pytest.raises(TransactionError):
            async with pool.acquire() if is_manual else pool.transaction() as victim:
                if is_manual:
                    await db.call(victim.raw.begin)
                await victim.run(lock, 2)
                waiting = asyncio.ensure_future(heavier.run(lock, 2))
                await await_until(lambda: db.outside.sessions("info LIKE 'UPDATE%'"))
                with pytest.raises(Exception, match="Deadlock"):
                    await victim.run(lock, 1)
                with suppress(TransactionError):
                    await victim.run(INSERT, 3)
        await waiting
    assert db.ids() == [1, 2, *range(10, 20)]


async def test_isolation_level_applies_to_one_transaction(db, pool):
    async def sees_concurrent_commit(**options):
        async with pool.transaction(**options) as conn:
            before = await conn.value("SELECT count(*) FROM items")
            db.outside.run(f"INSERT INTO items (id) VALUES ({before})")
            return await conn.value("SELECT count(*) FROM items") > before

    assert await sees_concurrent_commit(isolation="read committed")
    assert not await sees_concurrent_commit()


async def test_snapshot_without_autocommit_does_not_reach_next_borrower(db, pool):
    with suppress(TransactionError):
        async with pool.acquire() as conn:
            await db.call(conn.raw.autocommit, False)
            await conn.run("SELECT * FROM items")
    db.outside.run(WRITE)
    assert await pool.value("SELECT count(*) FROM items") == 1
    await pool.execute(INSERT, 2)
    assert db.ids() == [1, 2]


async def test_all_procedure_results_and_errors_are_read(db, pool):
    create_objects(
        db,
        "CREATE PROCEDURE two() BEGIN SELECT 1; SELECT 2; END",
        "CREATE PROCEDURE late() BEGIN SELECT 1; SIGNAL SQLSTATE '45000'; END",
    )
    assert await pool.query("CALL two()") == [(1,)]
    with pytest.raises(Exception, match="1644"):
        await pool.query("CALL late()")
    async with pool.acquire() as conn:
        await db.call((await db.call(conn.raw.cursor)).callproc, "two")
    assert await pool.value("SELECT 'mine'") == "mine"


@pytest.mark.filterwarnings("error")
async def test_partly_read_unbuffered_cursor_replaces_connection(db, pool):
    async with pool.acquire() as conn:
        cursor = conn.raw.cursor(get_cursor_class(db, "SSDictCursor"))
        await db.call(cursor.execute, "SELECT 1 AS seq UNION SELECT 2 UNION SELECT 3")
        assert await db.collect(cursor) == [{"seq": 1}, {"seq": 2}, {"seq": 3}]
    assert pool.closed == 0
    async with pool.acquire() as conn:
        cursor = conn.raw.cursor(get_cursor_class(db, "SSCursor"))
        tables = ", ".join(f"information_schema.collations {alias}" for alias in "abcde")
        # Without LIMIT, MySQL writes the join to disk before it sends a row.
        await db.call(cursor.execute, f"SELECT 1 FROM {tables} LIMIT 10000000000")
        assert await db.call(cursor.fetchone) == (1,)
    with pytest.raises(ConnectionReleased):
        await db.call(cursor.fetchone)
    del cursor
    assert await pool.value("SELECT 'mine'") == "mine"
    await await_until(lambda: len(db.outside.sessions()) == 1)


async def test_ping_does_not_reconnect_in_transaction(db, pool):
    with pytest.raises(TransactionError):
        async with pool.transaction() as conn:
            db.outside.terminate(await conn.value(db.outside.session_id))
            await await_until(lambda: not db.outside.sessions())
            with pytest.raises(Exception, match=r"(?i)connect|gone"):
                await db.call(conn.raw.ping, True)


async def test_uncommitted_write_with_returning_raises_on_release(db, pool):
    with pytest.raises(TransactionError):
        async with pool.acquire() as conn:
            await db.call(conn.raw.autocommit, False)
            await conn.run(f"{INSERT} RETURNING id", 1)
    assert db.ids() == []
