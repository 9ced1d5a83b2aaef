"""Generated ids, warnings and row counts stay with the borrower that produced them."""

import logging
from contextlib import suppress

import pytest

from poolwarden import ConnectFailed
from tests.contract.backends import only
from tests.drivers.mysql_callables import create_callable_pool

pytestmark = only("mysql")
WARNING_SELECT = "SELECT cast('secret' AS signed) FROM items"
PREVIOUS_STATEMENTS = [
    WARNING_SELECT,
    "SELECT secret FROM items",
    "SELECT last_insert_id(7)",
    "INSERT INTO serials VALUES (NULL)",
    "INSERT IGNORE INTO items (id) VALUES (1)",
    "UPDATE items SET name = uuid()",
]
# Each with its values on a session that has no history.
PROBES = {
    "SHOW WARNINGS": [[]],
    "SHOW ERRORS": [[]],
    "SELECT @@warning_count, @@session.error_count": [[(0, 0)]],
    "SELECT last_insert_id(), @@last_insert_id, @@identity": [[(0, 0, 0)]],
    "SELECT found_rows()": [[(0,)], [(1,)]],
    "SELECT row_count()": [[(-1,)], [(0,)]],
}


@pytest.fixture
def tables(db):
    db.outside.run(
        "INSERT INTO items (id) VALUES (1), (2), (3);"
        "CREATE TABLE serials (id int AUTO_INCREMENT PRIMARY KEY)"
    )


def create_unresettable_pool(db):
    return create_callable_pool(db, lambda raw: raw.query("SET @region = 'eu'"))


async def run_ignoring_unknown_column(pool, sql):
    try:
        await pool.query(sql)
    except Exception as error:
        assert error.args[0] == 1054


@pytest.mark.parametrize("source", ["url", "callable"])
async def test_next_borrower_reads_no_diagnostics_of_previous_statement(db, tables, source):
    pool = db.pool(max_size=1) if source == "url" else create_unresettable_pool(db)
    for sql in PREVIOUS_STATEMENTS:
        for probe, expected in PROBES.items():
            await run_ignoring_unknown_column(pool, sql)
            assert await pool.query(probe) in expected, (sql, probe)
            await run_ignoring_unknown_column(pool, sql)
            async with pool.transaction() as conn:
                assert await conn.run(probe) in expected, (sql, probe)
    assert pool.closed == 0


@pytest.mark.parametrize(
    ("own_sql", "probe"),
    [
        ("SELECT 1", "SHOW WARNINGS"),
        ("SELECT benchmark(1, 1)", "SHOW WARNINGS"),
        ("DELETE FROM items WHERE id = 9", "SELECT found_rows()"),
    ],
)
async def test_diagnostics_that_own_statement_leaves_intact_are_cleared(
    pool, tables, own_sql, probe
):
    await pool.query(WARNING_SELECT)
    async with pool.acquire() as conn:
        await conn.run(own_sql)
        assert await conn.run(probe) in PROBES[probe]


async def test_driver_methods_return_nothing_of_previous_borrower(db, pool, tables):
    for sql in PREVIOUS_STATEMENTS:
        await run_ignoring_unknown_column(pool, sql)
        async with pool.acquire() as conn:
            assert (conn.raw.insert_id(), conn.raw.affected_rows()) == (0, 0)
            assert not await db.call(conn.raw.show_warnings)


async def test_borrower_reads_its_own_diagnostics(db, pool, tables):
    async with pool.acquire() as conn:
        await conn.run(WARNING_SELECT)
        assert len(await conn.run("SHOW WARNINGS")) == 3
        assert len(await db.call(conn.raw.show_warnings)) == 3
    async with pool.acquire() as conn:
        with suppress(Exception):
            await conn.run("SELECT secret FROM items")
        assert [code for _, code, _ in await conn.run("SHOW ERRORS")] == [1054]
    async with pool.acquire() as conn:
        async with conn.transaction():
            await conn.run("SELECT SQL_CALC_FOUND_ROWS id FROM items LIMIT 1")
        assert await conn.value("SELECT found_rows()") == 3
    async with pool.acquire() as conn:
        await conn.run("INSERT INTO serials VALUES (NULL), (NULL)")
        assert await conn.run("SELECT row_count(), last_insert_id(), @@warning_count") == [
            (2, 1, 0)
        ]


async def test_random_seeds_do_not_reach_next_borrower(pool):
    async with pool.acquire() as conn:
        await conn.run("SET rand_seed1 = 1, rand_seed2 = 2")
        seeded_value = await conn.value("SELECT rand()")
        await conn.run("SET rand_seed1 = 1, rand_seed2 = 2")
    assert await pool.value("SELECT rand()") != seeded_value


async def test_query_profiles_do_not_reach_next_borrower(pool):
    async with pool.acquire() as conn:
        await conn.run("SET profiling = 1")
        await conn.run("SELECT 'secret'")
    assert await pool.query("SHOW PROFILES") == []


async def test_sequence_value_does_not_reach_next_borrower(db, pool):
    db.outside.run("CREATE SEQUENCE ids")
    assert await pool.value("SELECT NEXT VALUE FOR ids") == 1
    assert await pool.value("SELECT lastval(ids)") is None


async def test_new_trigger_is_detected_on_connection_that_cannot_be_reset(db):
    pool = await create_unresettable_pool(db).open()
    db.outside.run("CREATE TRIGGER t BEFORE INSERT ON items FOR EACH ROW SET @tenant = 'acme'")
    await pool.execute("INSERT INTO items (id) VALUES (1)")
    assert await pool.value("SELECT @tenant") is None


async def test_init_command_error_is_reported_without_its_values(db, caplog):
    caplog.set_level(logging.DEBUG)
    with pytest.raises(ConnectFailed, match=r"1298.*init_command") as raised:
        await db.pool(f"{db.url}?init_command=SET time_zone='secret'").open()
    error, texts = raised.value, [caplog.text, str(raised.value.diagnosis)]
    while error:
        texts.append(f"{error} {error!r}")
        error = error.__cause__ or error.__context__
    assert "secret" not in " ".join(texts)


async def test_init_command_error_of_callable_is_reported_without_its_values(db, caplog):
    caplog.set_level(logging.DEBUG)
    with pytest.raises(ConnectFailed, match=r"1298.*init_command") as raised:
        await create_callable_pool(db, init_command="SET time_zone='secret'").open()
    assert "secret" not in f"{raised.value} {raised.value.diagnosis} {caplog.text}"


async def test_login_error_is_reported_with_its_message(db):
    with pytest.raises(ConnectFailed, match="Access denied for user 'nobody'"):
        await create_callable_pool(db, user="nobody", password="wrong").open()
