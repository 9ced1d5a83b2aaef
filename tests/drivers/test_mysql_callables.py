"""Whether a connection from a callable is reset or replaced."""

import pytest
from pymysql.constants import CLIENT

from tests.contract.backends import only
from tests.drivers.mysql_callables import create_callable_pool

pytestmark = only("mysql")
STATE = """
SELECT @tenant, @region, database(), @@time_zone, @@sql_mode, @@wait_timeout, @@autocommit,
       @@collation_connection, last_insert_id()
"""


@pytest.fixture
def user(db):
    """A user who may not read the trigger, which sets a user variable and the time zone."""
    name = db.url.rpartition("/")[2]
    db.outside.run(
        f"CREATE USER {name}; GRANT SELECT, INSERT ON {name}.* TO {name};"
        "CREATE TRIGGER on_write BEFORE INSERT ON items FOR EACH ROW"
        " SET @tenant = 'acme', time_zone = '+09:00'"
    )
    return name


async def write_and_compare_state(pool):
    initial_state = await pool.query(STATE)
    for row_id in range(3):
        await pool.execute(f"INSERT INTO items (id) VALUES ({row_id})")
        assert await pool.query(STATE) == initial_state
    return initial_state


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"autocommit": True, "charset": "latin1"},
        {"autocommit": None, "sql_mode": "ANSI", "init_command": "SET @region = 'eu'"},
    ],
    ids=["defaults", "autocommit", "init_command"],
)
async def test_connection_is_reset_if_callable_runs_no_sql(db, user, options):
    pool = create_callable_pool(db, user=user, **options)
    await write_and_compare_state(pool)
    assert (pool.closed, db.ids()) == (0, [0, 1, 2])


@pytest.mark.parametrize(
    ("sql", "options"),
    [
        ("SET @region = 'eu'", {}),
        ("DO @region := 'eu'", {"autocommit": True}),
        ("SET @region = 'eu', autocommit = 0", {"autocommit": True}),
        ("SET @region = 'eu'", {"init_command": "SET autocommit = 0"}),
    ],
    ids=["defaults", "autocommit", "sets_autocommit", "init_command_sets_autocommit"],
)
async def test_connection_is_replaced_if_callable_runs_sql(db, user, sql, options):
    pool = create_callable_pool(db, lambda raw: raw.query(sql), user=user, **options)
    [(_, region, *_)] = await write_and_compare_state(pool)
    assert region == "eu"


async def test_reset_keeps_settings_of_client_flags(db, user):
    db.outside.run("SET GLOBAL interactive_timeout = 777")
    try:
        flags = CLIENT.INTERACTIVE | CLIENT.IGNORE_SPACE
        pool = create_callable_pool(db, user=user, client_flag=flags)
        [state] = await write_and_compare_state(pool)
    finally:
        db.outside.run("SET GLOBAL interactive_timeout = DEFAULT")
    assert (state[5], pool.closed) == (777, 0)
