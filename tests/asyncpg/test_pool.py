"""`poolwarden.asyncpg`. A test that takes `create_pool` runs on asyncpg's own pool too."""

import asyncio
import inspect
import io

import asyncpg
import pytest

import poolwarden.asyncpg
from harness.waiting import await_until
from poolwarden import Lane

pytestmark = pytest.mark.anyio
BACKEND_SQL = "SELECT pg_backend_pid()"


@pytest.fixture(params=[asyncpg, poolwarden.asyncpg], ids=["stock", "ours"])
def create_pool(request, pg_url):
    def create(dsn=pg_url, **arguments):
        return request.param.create_pool(dsn, **{"min_size": 1, "max_size": 1, **arguments})

    return create


@pytest.fixture
def create_our_pool(pg_url):
    return lambda **arguments: poolwarden.asyncpg.create_pool(
        pg_url, **{"min_size": 2, "max_size": 2, **arguments}
    )


def count_sessions(admin):
    return admin.execute(
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() "
        "AND backend_type = 'client backend' AND pid <> pg_backend_pid()"
    ).fetchone()[0]


def test_every_public_method_of_the_stock_pool_is_adapted_or_known_to_be_inherited():
    inherited = {
        name
        for name, _ in inspect.getmembers(asyncpg.Pool)
        if not name.startswith("_") and name not in vars(poolwarden.asyncpg.Pool)
    }
    assert inherited == {"get_init_size", "is_closing", "set_connect_args"}


async def test_pool_and_proxy_are_instances_of_asyncpg_classes(create_pool):
    async with create_pool() as pool, pool.acquire() as connection:
        assert isinstance(pool, asyncpg.Pool)
        assert isinstance(connection, asyncpg.Connection)
        assert isinstance(connection, asyncpg.pool.PoolConnectionProxy)


async def test_query_methods_forward_their_arguments(create_pool):
    async with create_pool() as pool:
        assert await pool.execute("CREATE TABLE t (a int, b int)") == "CREATE TABLE"
        await pool.executemany("INSERT INTO t VALUES ($1, $2)", [(1, 2)])
        await pool.copy_records_to_table("t", records=[(3, 4)])
        await pool.copy_to_table("t", source=io.BytesIO(b"5,6\n"), format="csv")
        assert await pool.fetchval("SELECT * FROM t WHERE a = $1", 3, column=1) == 4
        assert await pool.fetchrow(query="SELECT max(b) FROM t") == (6,)
        assert await pool.fetchmany("SELECT $1::int", [(7,), (8,)]) == [(7,), (8,)]
        await pool.copy_from_table("t", output=(output := io.BytesIO()), columns=["a"])
        await pool.copy_from_query("SELECT $1::int", 9, output=output)
        assert output.getvalue() == b"1\n3\n5\n9\n"
        with pytest.raises(TimeoutError):
            await pool.fetch("SELECT pg_sleep(30)", timeout=0.02)
        assert await pool.fetch("SELECT 1") == [(1,)]


async def test_use_after_release_raises_interface_error(create_pool):
    async with create_pool() as pool:
        async with pool.acquire() as connection:
            statement, transaction = await connection.prepare("SELECT 1"), connection.transaction()
        for call in (connection.transaction, statement.get_query, lambda: connection.execute("")):
            with pytest.raises(asyncpg.InterfaceError, match="released back to the pool"):
                call()
        with pytest.raises(asyncpg.InterfaceError, match="released back to the pool"):
            await transaction.start()
        await pool.release(connection)


async def test_release_rejects_a_connection_of_another_pool(create_pool):
    async with create_pool() as pool, create_pool() as other, pool.acquire() as connection:
        with pytest.raises(asyncpg.InterfaceError, match="not a member"):
            await other.release(connection)


async def test_acquire_requires_an_open_pool(create_pool):
    pool = create_pool()
    with pytest.raises(asyncpg.InterfaceError, match="not initialized"):
        await pool.acquire()
    await (await pool).close()
    with pytest.raises(asyncpg.InterfaceError, match="pool is closed"):
        await pool.fetch("SELECT 1")


async def test_connect_errors_are_the_drivers(create_pool, pg_url):
    with pytest.raises(asyncpg.InvalidCatalogNameError):
        await create_pool(database="missing")
    async with create_pool(min_size=0, database="missing") as pool:
        with pytest.raises(asyncpg.InvalidCatalogNameError):
            await pool.acquire()
        pool.set_connect_args(pg_url)
        assert await pool.fetchval("SELECT 1") == 1


async def test_idle_connections_close_down_to_min_size(create_pool, admin):
    async with create_pool(init_size=3, max_size=4, max_inactive_connection_lifetime=1) as pool:
        assert (pool.get_min_size(), pool.get_init_size(), pool.get_max_size()) == (1, 3, 4)
        assert pool.get_size() == pool.get_idle_size() == 3
        await await_until(lambda: pool.get_size() == count_sessions(admin) == 1)


@pytest.mark.parametrize("cause", ["max_queries", "expire", "close", "terminate"])
async def test_connection_is_replaced(create_pool, cause):
    async with create_pool(max_queries=1 if cause == "max_queries" else 1000) as pool:
        async with pool.acquire() as connection:
            backend = await connection.fetchval(BACKEND_SQL)
            if cause == "expire":
                await pool.expire_connections()
            elif cause == "close":
                await connection.close()
            elif cause == "terminate":
                connection.terminate()
        await await_until(lambda: pool.get_idle_size() == 1)
        assert await pool.fetchval(BACKEND_SQL) != backend


async def test_callbacks_run_for_each_connection_checkout_and_release(create_pool):
    calls = []

    def create_callback(name):
        async def callback(connection):
            calls.append(await connection.fetchval("SELECT $1::text", name))

        return callback

    callbacks = {name: create_callback(name) for name in ("init", "setup", "reset")}
    async with create_pool(**callbacks) as pool:
        for _ in range(2):
            await pool.execute("SELECT 1")
    assert calls == ["init", "setup", "reset", "setup", "reset"]


async def test_session_reset_keeps_the_connection_and_its_codec(create_pool):
    async def init(connection):
        await connection.set_type_codec("json", schema="pg_catalog", encoder=str, decoder=len)

    async with create_pool(init=init) as pool:
        backend = await pool.fetchval(BACKEND_SQL)
        await pool.execute("SET app.tenant = 'a'")
        assert not await pool.fetchval("SELECT current_setting('app.tenant', true)")
        assert await pool.fetchrow(f"{BACKEND_SQL}, '[1]'::json") == (backend, 3)


@pytest.mark.parametrize("statement", ["SET ROLE", "SET SESSION AUTHORIZATION"])
async def test_role_from_init_survives_a_session_reset(create_pool, statement):
    async with create_pool(init=lambda each: each.execute(f"{statement} pg_monitor")) as pool:
        await pool.execute("SET app.tenant = 'a'")
        assert await pool.fetchval("SELECT current_user") == "pg_monitor"


async def test_close_waits_for_holders_and_terminates_if_cancelled(create_pool, admin):
    pool = await create_pool()
    connection = await pool.acquire()
    closing = asyncio.create_task(pool.close())
    await await_until(pool.is_closing)
    assert await connection.fetchval("SELECT 1") == 1
    assert not closing.done()
    closing.cancel()
    await asyncio.wait([closing])
    with pytest.raises(asyncpg.InterfaceError):
        await connection.fetchval("SELECT 1")
    await await_until(lambda: count_sessions(admin) == 0)


async def test_idle_holders_are_multiplexed(create_our_pool):
    barrier = asyncio.Barrier(6)

    async def hold(number):
        async with pool.acquire(timeout=30) as connection, connection.transaction():
            statement = await connection.prepare("SELECT $1::int")
            first = await statement.fetchval(number)
            await barrier.wait()
            return first + await statement.fetchval(number)

    async with create_our_pool() as pool:
        assert await asyncio.gather(*map(hold, range(6))) == [0, 2, 4, 6, 8, 10]
        assert pool.snapshot().counters.detaches >= 4
        assert pool.get_size() == 2


async def test_timeout_names_the_pinned_holders(create_our_pool, admin):
    admin.execute("CREATE TABLE t (id serial)")
    is_done = asyncio.Event()

    async def hold_write():
        async with pool.acquire() as connection, connection.transaction():
            await connection.execute("INSERT INTO t DEFAULT VALUES")
            await is_done.wait()

    async with create_our_pool() as pool, asyncio.TaskGroup() as tasks:
        tasks.create_task(hold_write())
        tasks.create_task(hold_write())
        await await_until(lambda: sum(h.in_transaction for h in pool.snapshot().holders) == 2)
        with pytest.raises(TimeoutError, match=r"test_pool\.py:\d+ in hold_write") as raised:
            await pool.acquire(timeout=0.5)
        is_done.set()
    assert raised.value.diagnosis.cause == "held_idle"
    assert "pinned by an uncommitted INSERT" in str(raised.value)


async def test_pool_options_and_lanes_apply(create_our_pool):
    options = {"timeout": 0.2, "lanes": {"batch": Lane(max_size=1)}, "multiplex": False}
    async with create_our_pool(poolwarden=options) as pool, pool.acquire(lane="batch"):
        with pytest.raises(TimeoutError, match="lane 'batch'"):
            await pool.acquire(lane="batch")
        assert await pool.fetchval("SELECT 1", timeout=30) == 1
    with pytest.raises(ValueError, match="pass init="):
        create_our_pool(poolwarden={"on_connect": print})


async def test_check_health_is_true_until_pool_closes(create_our_pool):
    async with create_our_pool() as pool:
        assert await pool.check_health(timeout=30) is True
    assert await pool.check_health() is False


async def test_evict_connections_replaces_connection_after_its_release(create_our_pool):
    async with create_our_pool(min_size=1, max_size=1) as pool:
        async with pool.acquire() as connection:
            backend_id = await connection.fetchval(BACKEND_SQL)
            pool.evict_connections()
            assert await connection.fetchval(BACKEND_SQL) == backend_id
        assert await pool.fetchval(BACKEND_SQL) != backend_id


async def test_transaction_methods_raise_at_the_call_after_release(create_pool):
    async with create_pool() as pool:
        async with pool.acquire() as connection:
            transaction = connection.transaction()
        for name in ("start", "commit", "rollback"):
            with pytest.raises(asyncpg.InterfaceError, match=f"Transaction.{name}.*released"):
                getattr(transaction, name)()


async def test_lost_idle_connection_is_replaced_without_a_checkout(create_pool, admin):
    connections = []

    async def init(connection):
        connections.append(connection)

    async with create_pool(init=init) as pool:
        admin.execute("SELECT pg_terminate_backend(%s)", [connections[0].get_server_pid()])
        await await_until(lambda: len(connections) == 2 and pool.get_idle_size() == 1, timeout=10)


async def test_failed_reconnect_is_logged_and_terminate_cancels_the_next(create_pool, caplog):
    connections, events = [], []

    async def connect(*args, **kwargs):
        if not connections:
            connections.append(await asyncpg.connect(*args, **kwargs))
            return connections[0]
        events.append("attempt")
        if len(events) == 1:
            raise ConnectionRefusedError("the server is restarting")
        try:
            await asyncio.Event().wait()
        finally:
            events.append("cancelled")

    pool = await create_pool(connect=connect)
    connections[0].terminate()
    await await_until(lambda: len(events) == 2 and "the server is restarting" in caplog.text)
    pool.terminate()
    await await_until(lambda: "cancelled" in events)
