"""`on_checkout` on the native pools. `test_row_level_security.py` has the integrations."""

import asyncio

import pytest

from harness.pgbouncer import PgBouncer
from poolwarden import Pool, SessionStatementError, TransactionError
from tests.contract.backends import only

pytestmark = pytest.mark.anyio

READ_TENANT = "SELECT coalesce(current_setting('app.tenant', true), '')"


def create_tenant_hook(db, tenants):
    """Return a hook that sets the last of `tenants`, unless that is None."""

    async def set_tenant(conn):
        if tenants[-1] is not None:
            await conn.run("SELECT set_config('app.tenant', ?, false)", tenants[-1])

    return db.hook(set_tenant)


@pytest.fixture(scope="module")
def bouncer(postgres):
    with PgBouncer(postgres, default_pool_size=1) as bouncer:
        yield bouncer


async def test_hook_runs_once_for_each_way_to_borrow(db):
    calls = []
    pool = db.pool(on_checkout=calls.append)
    async with pool.acquire() as conn:
        assert calls == [conn.raw]
    async with pool.transaction():
        pass
    assert await pool.query("SELECT 1") == [(1,)]
    assert await pool.value("SELECT 2") == 2
    assert await pool.execute("INSERT INTO items VALUES (1, 'a')") == 1
    assert (len(calls), db.ids(), pool.now.in_use) == (5, [1], 0)


@only("postgres")
@pytest.mark.parametrize("multiplex", [True, "always"])
async def test_hook_state_lasts_for_the_checkout_and_is_undone(db, multiplex):
    tenants = ["a"]
    pool = db.pool(max_size=2, multiplex=multiplex, on_checkout=create_tenant_hook(db, tenants))
    async with pool.acquire() as conn:
        assert await conn.value(READ_TENANT) == "a"
        await conn.execute("BEGIN")
        await conn.execute("ROLLBACK")
        tenants.append("b")
        assert await pool.value(READ_TENANT) == "b"
        assert await conn.value(READ_TENANT) == "a"
        assert pool.now.detached == 0
    tenants.append(None)
    async with pool.acquire() as first, pool.transaction() as second:
        assert await first.value(READ_TENANT) == await second.value(READ_TENANT) == ""
    assert pool.closed == 0


@only("mysql")
async def test_mysql_variable_from_hook_is_undone(db):
    statements = ["SET @tenant = 'a'", "SELECT 1"]
    pool = db.pool(max_size=1, on_checkout=db.hook(lambda conn: conn.run(statements.pop(0))))
    assert [await pool.value("SELECT @tenant") for _ in range(2)] == ["a", None]


@only("postgres")
async def test_failed_hook_raises_and_leaves_no_state(db):
    failures = [LookupError("no tenant")]

    async def set_tenant(conn):
        if failures:
            await conn.execute("SET app.tenant = 'a'")
            raise failures.pop()

    pool = db.pool(max_size=1, on_checkout=db.hook(set_tenant))
    with pytest.raises(LookupError, match="no tenant"):
        await pool.value(READ_TENANT)
    assert await pool.value(READ_TENANT) == ""


@only("postgres", "asyncio")
async def test_cancelled_hook_leaves_no_state(db):
    is_set = asyncio.Event()

    async def set_tenant(conn):
        if not is_set.is_set():
            await conn.execute("SET app.tenant = 'a'")
            is_set.set()
            await asyncio.Event().wait()

    pool = db.pool(max_size=1, on_checkout=db.hook(set_tenant))
    task = asyncio.create_task(pool.take())
    await is_set.wait()
    task.cancel()
    await asyncio.wait([task])
    assert await pool.value(READ_TENANT) == ""


@only("postgres", "threads", "psycopg")
@pytest.mark.parametrize(
    ("statement", "error"),
    [
        (["SET LOCAL app.tenant = 'a'"], SessionStatementError),
        (["SELECT set_config('app.tenant', 'a', true)"], SessionStatementError),
        (["SELECT set_config('app.tenant', 'a', ?)", True], SessionStatementError),
        (
            ["SELECT set_config('a.a', 'a', false), set_config('a.b', 'b', true)"],
            SessionStatementError,
        ),
        (["BEGIN"], TransactionError),
    ],
)
async def test_hook_state_that_would_not_last_is_refused(db, statement, error):
    pool = db.pool(on_checkout=db.hook(lambda conn: conn.run(*statement)))
    with pytest.raises(error, match="on_checkout"):
        await pool.execute("INSERT INTO items VALUES (1, 'a')")
    assert (db.ids(), pool.now.in_use) == ([], 0)


@only("postgres")
async def test_refused_session_statement_does_not_keep_hook_state(db):
    tenants = ["a"]
    pool = db.pool(max_size=1, on_checkout=create_tenant_hook(db, tenants))
    with pytest.raises(SessionStatementError):
        await pool.execute("SET work_mem = '1MB'")
    tenants.append(None)
    assert await pool.value(READ_TENANT) == ""


@only("postgres")
async def test_hook_state_behind_pooler_reaches_no_other_client(db, bouncer, pg_database):
    tenants, url = ["a"], bouncer.url(pg_database)
    pool, other = db.pool(url, on_checkout=create_tenant_hook(db, tenants)), db.pool(url)
    assert await pool.value(READ_TENANT) == "a"
    assert await other.value(READ_TENANT) == ""
    async with pool.transaction() as conn:
        await conn.run("INSERT INTO items VALUES (1, current_setting('app.tenant'))")
    assert await other.value(READ_TENANT) == ""
    with pytest.raises(Exception, match="division by zero"):
        await pool.value("SELECT 1 / 0")
    assert await other.value(READ_TENANT) == ""
    assert await other.query("SELECT * FROM items") == [(1, "a")]
    tenants.append(None)
    async with pool.acquire() as conn:
        await conn.run("INSERT INTO items VALUES (2, 'b')")
    assert db.ids() == [1, 2]


@only("postgres")
async def test_hook_is_repeated_in_each_transaction_behind_pooler(db, bouncer, pg_database):
    tenants, url = ["a"], bouncer.url(pg_database)
    pool, other = db.pool(url, on_checkout=create_tenant_hook(db, tenants)), db.pool(url)

    async def check_tenants():
        assert await conn.value(READ_TENANT) == "a"
        assert await other.value(READ_TENANT) == ""  # on the pooler's only backend

    async with pool.acquire() as conn:
        tenants.append("b")  # too late for this checkout
        await check_tenants()
        await conn.run("INSERT INTO items VALUES (1, current_setting('app.tenant'))")
        with pytest.raises(Exception, match="division by zero"):
            await conn.run("SELECT 1 / 0")
        await check_tenants()
        async with conn.transaction():
            with pytest.raises(ZeroDivisionError):
                async with conn.transaction():
                    assert await conn.value(READ_TENANT) == "a"
                    raise ZeroDivisionError
            assert await conn.value(READ_TENANT) == "a"
        await check_tenants()
        await conn.run("BEGIN")
        await conn.run("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
        assert await conn.value(READ_TENANT) == "a"
        await conn.run("COMMIT AND CHAIN")
        assert await conn.value(READ_TENANT) == "a"
        await conn.run("SET LOCAL app.tenant = 'c'")
        assert await conn.value(READ_TENANT) == "c"
        await conn.run("ROLLBACK")
        await check_tenants()
    assert await other.query("SELECT * FROM items") == [(1, "a")]
    tenants.append(None)
    async with pool.acquire() as conn:
        assert await conn.value(READ_TENANT) == ""


@only("postgres")
async def test_calls_that_would_escape_hook_are_refused_behind_pooler(db, bouncer, pg_database):
    pool = db.pool(bouncer.url(pg_database), on_checkout=create_tenant_hook(db, ["a"]))
    async with pool.acquire() as conn:
        for sql in ("COMMIT; SELECT 1", "BEGIN; SELECT 1", "PREPARE TRANSACTION 'a'"):
            with pytest.raises(SessionStatementError):
                await conn.run(sql)
        with pytest.raises(SessionStatementError, match="unwrap"):
            conn.raw.unwrap()
        assert await conn.value(READ_TENANT) == "a"


@only("postgres")
@pytest.mark.parametrize(
    ("body", "is_repeatable"),
    [
        ("", True),
        ("INSERT INTO items VALUES (1, 'audit');", False),
        ("PERFORM pg_advisory_xact_lock(1);", False),
    ],
)
async def test_function_is_repeated_only_if_it_has_no_side_effect(
    db, bouncer, pg_database, admin, body, is_repeatable
):
    admin.execute(
        "CREATE FUNCTION set_tenant(tenant text) RETURNS void LANGUAGE plpgsql AS "
        f"$$ BEGIN {body} PERFORM set_config('app.tenant', tenant, false); END $$"
    )
    url = bouncer.url(pg_database)
    pool = db.pool(url, on_checkout=db.hook(lambda conn: conn.run("SELECT set_tenant(?)", "a")))
    if is_repeatable:
        async with pool.acquire() as conn:
            assert await conn.value(READ_TENANT) == "a"
    else:
        with pytest.raises(SessionStatementError, match="these cannot be"):
            await pool.take()
    assert (await db.pool(url).value(READ_TENANT), db.ids()) == ("", [])


def test_invalid_hook_is_refused():
    with pytest.raises(ValueError, match="on_checkout must be a callable, not str"):
        Pool("sqlite://", on_checkout="SET ROLE a")
    with pytest.raises(ValueError, match="on_checkout is a coroutine function"):
        Pool("sqlite://", on_checkout=asyncio.sleep)
