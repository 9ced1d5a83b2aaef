"""On MySQL, a checkout detaches only outside a transaction, and never reads another's values."""

import asyncio
import pkgutil
import random
from contextlib import suppress

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

from poolwarden import SessionStatementError
from poolwarden.sqlalchemy import AsyncWardenPool, WardenPool
from tests.contract.backends import only
from tests.multiplexing.contention import assert_pinned, detach_holder

pytestmark = [pytest.mark.anyio, only("mysql")]

SCHEMA = """
INSERT INTO items (id) VALUES (1), (2), (3);
CREATE TABLE serials (id int AUTO_INCREMENT PRIMARY KEY)
"""
WARNING_SELECT = "SELECT cast('a' AS signed) FROM items"
INSERT_SERIAL = "INSERT INTO serials VALUES (NULL), (NULL)"


@pytest.fixture(autouse=True)
def schema(db):
    db.outside.run(SCHEMA)


def get_cursor_class(db, name):
    return pkgutil.resolve_name(f"{db.backend.driver}.cursors.{name}")


async def open_always_pool(db, url=None):
    return await db.pool(url, min_size=2, max_size=2, multiplex="always").open()


@pytest.mark.parametrize(
    "statements",
    [
        ["BEGIN", "SELECT * FROM items"],
        ["SET autocommit = 0"],
        ["SELECT @tenant := 1"],
        ["SELECT get_lock('a', 0)"],
        ["SELECT connection_id()"],
        ["SHOW SESSION STATUS LIKE 'Ssl_cipher'"],
        ["SELECT SQL_CALC_FOUND_ROWS id FROM items LIMIT 1"],
        ["UPDATE items SET name = last_insert_id(7)"],
        [WARNING_SELECT],
        ["INSERT IGNORE INTO items (id) VALUES (1)"],
    ],
    ids=lambda statements: statements[0],
)
async def test_statement_pins_checkout(db, statements):
    pool = await open_always_pool(db)
    async with pool.transaction() if statements[0] == "BEGIN" else pool.acquire() as conn:
        await conn.run(statements[-1])
        assert pool.now.detached == 0


async def test_driver_method_pins_checkout(db):
    pool = await open_always_pool(db)
    for call in (
        lambda raw: raw.thread_id(),
        lambda raw: raw.autocommit(False),
        lambda raw: raw.select_db("mysql"),
        lambda raw: getattr(raw, "set_character_set", raw.set_charset)("latin1"),
        lambda raw: raw.cursor(get_cursor_class(db, "SSCursor")),
    ):
        async with pool.acquire() as conn:
            await conn.run("SELECT 1")
            assert pool.now.detached == 1
            await db.call(call, conn.raw)
            await conn.run("SELECT 1")
            assert pool.now.detached == 0


async def test_diagnosis_names_warning_that_pins(pool):
    async with (await pool.open()).acquire() as conn:
        await conn.run(WARNING_SELECT)
        await assert_pinned(pool)
        assert "warning" in conn.raw._pw_checkout.get_pin_reason()
        assert len(await conn.run("SHOW WARNINGS")) == 3


async def test_cursor_and_driver_values_follow_checkout(db, pool):
    async with (await pool.open()).acquire() as conn:
        reader = conn.raw.cursor(get_cursor_class(db, "DictCursor"))
        await db.call(reader.execute, "SELECT id FROM items ORDER BY id")
        writer = await conn.execute(INSERT_SERIAL)
        await detach_holder(pool)
        assert (conn.raw.insert_id(), conn.raw.affected_rows(), writer.lastrowid) == (1, 2, 1)
        assert (conn.raw.escape("a'b"), conn.raw.get_autocommit()) == (r"'a\'b'", True)
        assert await db.call(reader.fetchone) == {"id": 1}
        await db.call(writer.close)
        assert pool.now.detached == 1
        assert await db.call(reader.mogrify, "SELECT %s", ["a'b"]) == r"SELECT 'a\'b'"
        assert (pool.now.detached, conn.raw.insert_id(), conn.raw.affected_rows()) == (0, 1, 2)
        await db.call(reader.execute, "SELECT count(*) AS n FROM serials")
        assert await db.call(reader.fetchall) == [{"n": 2}]
        with pytest.raises(Exception, match="Cursor closed"):
            await db.call(writer.execute, "SELECT 1")


async def test_cursor_runs_on_new_connection_while_old_one_is_held(db, pool):
    async with (await pool.open()).acquire() as conn:
        cursor = await conn.execute("SELECT 1")
        async with pool.acquire() as first:
            await first.run("SET @owner = 'first'")
            async with pool.acquire() as second:
                await second.run("SET @owner = 'second'")
                await first.close()
                await db.call(cursor.execute, "SELECT @owner")
                assert await db.call(cursor.fetchone) == (None,)


@pytest.mark.parametrize(
    ("sql", "probe", "expected"),
    [
        (INSERT_SERIAL, "SELECT last_insert_id() > 0", 1),
        (INSERT_SERIAL, "SELECT @@identity > 0", 1),
        (INSERT_SERIAL, "SELECT row_count()", 2),
        ("SELECT id FROM items", "SELECT found_rows()", 3),
    ],
)
async def test_first_read_of_lost_value_raises_and_later_checkouts_pin(db, sql, probe, expected):
    pool = await open_always_pool(db)
    async with pool.acquire() as conn:
        await conn.run(sql)
        with pytest.raises(SessionStatementError, match="changed connections"):
            await conn.run(probe)
    for _ in range(3):  # asyncmy keeps no result once it has cached the columns
        async with pool.acquire() as conn:
            await conn.run(sql)
            assert await conn.value(probe) == expected


@pytest.mark.parametrize(
    ("sql", "probe", "expected"),
    [
        ("SELECT 1", "SHOW WARNINGS", []),
        (INSERT_SERIAL, "SHOW WARNINGS", []),
        ("SELECT 1", "SELECT row_count()", [(-1,)]),
        ("SELECT 1", "SELECT last_insert_id()", [(0,)]),
        (INSERT_SERIAL, "SELECT found_rows()", [(0,)]),
    ],
)
async def test_reproducible_value_is_read_after_detach(db, sql, probe, expected):
    pool = await open_always_pool(db)
    async with pool.acquire() as conn:
        await conn.run(sql)
        assert pool.now.detached == 1
        await asyncio.gather(*(pool.query(f"{WARNING_SELECT} WHERE !sleep(0.01)") for _ in "ab"))
        assert await conn.run(probe) == expected


@pytest.mark.parametrize(
    ("definition", "sql"),
    [
        ("CREATE VIEW backend AS SELECT connection_id() AS id", "SELECT id FROM backend"),
        (
            "CREATE TRIGGER t BEFORE INSERT ON items FOR EACH ROW SET new.name = last_insert_id()",
            INSERT_SERIAL,
        ),
    ],
)
async def test_object_that_reads_session_pins_checkout(db, definition, sql):
    db.outside.run(definition)
    async with (pool := await open_always_pool(db)).acquire() as conn:
        await conn.run(sql)
        assert pool.now.detached == 0


async def test_write_pins_session_whose_init_command_made_temporary_table(db):
    pool = await open_always_pool(db, f"{db.url}?init_command=CREATE TEMPORARY TABLE t (n int)")
    async with pool.acquire() as conn:
        await conn.run("INSERT INTO t VALUES (1)")
        assert await conn.run("SELECT n FROM t") == [(1,)]


async def test_sqlalchemy_connection_is_detached_between_transactions(db):
    url = f"mysql+{db.backend.driver}://{db.url.partition('://')[2]}"
    options = {"pool_size": 2, "max_overflow": 0, "pool_timeout": 10}
    if db.backend.runtime == "threads":
        engine, call = sa.create_engine(url, poolclass=WardenPool, **options), db.call
    else:
        async_engine = create_async_engine(url, poolclass=AsyncWardenPool, **options)
        engine, call = async_engine.sync_engine, sa.util.greenlet_spawn

    def use_both_connections():
        with engine.connect() as first, engine.connect() as second:
            for conn in (first, second):
                conn.execute(sa.text("SELECT * FROM items"))

    def run_transactions():
        with engine.connect() as conn:
            for end in (conn.commit, conn.rollback, conn.commit):
                conn.execute(sa.text(INSERT_SERIAL))
                end()
                use_both_connections()
            conn.execute(sa.text("SELECT 1"))
            conn.rollback()
            use_both_connections()
            return conn.scalar(sa.text("SELECT count(*) FROM serials"))

    assert await call(run_transactions) == 4
    await call(engine.dispose)


# The differential test.

PROGRAM_COUNT = 20
STATEMENTS = [
    *["SELECT count(*) FROM items", "SELECT id, name FROM items ORDER BY id", "SELECT 1"] * 4,
    *["INSERT INTO serials VALUES (NULL)", "UPDATE items SET name = 'n{n}' WHERE id >= {n}"] * 2,
    "INSERT INTO items (id) VALUES ({n})",
    "INSERT IGNORE INTO items (id) VALUES ({n})",
    "DELETE FROM items WHERE id = {n}",
    WARNING_SELECT,
    "SELECT SQL_CALC_FOUND_ROWS id FROM items ORDER BY id LIMIT 1",
    *["SET @n = {n}", "SELECT @n", "SELECT get_lock('lock{n}', 0)", "SELECT @@autocommit"],
    *["BEGIN", "COMMIT", "ROLLBACK"],
]


class AbortBlock(Exception):
    pass


def generate_steps(generator, probe, depth=0):
    steps = []
    for _ in range(generator.randint(2, 8)):
        draw = generator.random()
        if draw < 0.1 and depth < 2:
            body = generate_steps(generator, probe, depth + 1)
            steps.append(("block", body, generator.random() < 0.3))
        elif draw < 0.16:
            steps.append(generator.choice([("commit",), ("rollback",), ("autocommit", False)]))
        else:
            steps.append(("sql", generator.choice(STATEMENTS).format(n=generator.randint(1, 5))))
            if generator.random() < 0.3:
                steps.append(("sql", probe))
    return steps


async def run_steps(db, conn, cursor, steps, log):
    for kind, *arguments in steps:
        try:
            if kind == "sql":
                await db.call(cursor.execute, arguments[0])
                rows = list(await db.call(cursor.fetchall) or ())
                log.append((arguments[0], rows, cursor.rowcount, conn.raw.affected_rows()))
                log.append((cursor.lastrowid or 0, conn.raw.insert_id() or 0))
            elif kind == "block":
                async with conn.transaction():
                    await run_steps(db, conn, cursor, arguments[0], log)
                    if arguments[1]:
                        raise AbortBlock
            else:
                await db.call(getattr(conn.raw, kind), *arguments)
        except Exception as error:
            log.append((type(error).__name__, str(error)))


async def run_program(db, pool, probe, seed):
    log = []
    for sql in ("DELETE FROM items", "INSERT INTO items (id) VALUES (1), (2)", "TRUNCATE serials"):
        await pool.execute(sql)
    try:
        async with pool.acquire() as conn:
            steps = generate_steps(random.Random(f"{probe} {seed}"), probe)
            await run_steps(db, conn, conn.raw.cursor(), steps, log)
    except Exception as error:
        log.append((type(error).__name__, str(error)))
    tables = [
        await pool.query(f"SELECT * FROM {name} ORDER BY id") for name in ("items", "serials")
    ]
    return log, tables


@pytest.mark.parametrize(
    "probe",
    [
        "SELECT 2",
        "SHOW WARNINGS",
        "SELECT last_insert_id()",
        "SELECT row_count()",
        "SELECT found_rows()",
    ],
)
async def test_always_detaching_changes_no_result(db, probe):
    """The exception is the first read in a pool of a value that a detach has lost."""
    kept = db.pool(max_size=3, multiplex=False)
    moved = await db.pool(min_size=3, max_size=3, multiplex="always").open()

    async def contend_for_connections():
        """Another borrower takes the connection that was just left, and leaves its own values."""
        while not is_done:
            with suppress(Exception):
                await moved.query(
                    "SELECT cast(a AS signed) FROM (SELECT 'x' AS a UNION SELECT 2) t"
                )
            await asyncio.sleep(0.001)

    is_done, disturber, refusal_count = False, asyncio.ensure_future(contend_for_connections()), 0
    try:
        for seed in range(PROGRAM_COUNT):
            outcome = await run_program(db, moved, probe, seed)
            if "changed connections" in str(outcome):
                refusal_count += 1
                outcome = await run_program(db, moved, probe, seed)
            assert outcome == await run_program(db, kept, probe, seed), seed
    finally:
        is_done = True
        await disturber
    assert refusal_count <= 1
    assert moved.now.counters.detaches > 0
    assert kept.now.counters.detaches == 0
