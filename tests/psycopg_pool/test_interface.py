"""What a program written for psycopg_pool relies on."""

import asyncio
import inspect

import psycopg
import psycopg_pool
import pytest
from psycopg.rows import DictRow, dict_row
from psycopg.types import TypeInfo
from psycopg_pool import PoolClosed, PoolTimeout, TooManyRequests

import poolwarden.psycopg_pool
from harness.waiting import await_until
from poolwarden.adapter_api.extension import maybe_await

pytestmark = pytest.mark.anyio
PID = "SELECT pg_backend_pid()"


@pytest.fixture
def table(postgres):
    postgres.execute("CREATE TABLE notes (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
    yield lambda: [n for (n,) in postgres.execute("SELECT n FROM notes ORDER BY n")]
    postgres.execute("DROP TABLE notes")


def is_alive(postgres, pid):
    return bool(postgres.execute("SELECT FROM pg_stat_activity WHERE pid = %s", [pid]) == [()])


@pytest.mark.parametrize("name", psycopg_pool.__all__)
def test_class_has_stock_base_arguments_and_defaults(name):
    drop_in, stock = getattr(poolwarden.psycopg_pool, name), getattr(psycopg_pool, name)
    assert issubclass(drop_in, stock)
    if drop_in is not stock:
        parameters = inspect.signature(drop_in).parameters
        for argument, stock_parameter in inspect.signature(stock).parameters.items():
            assert parameters[argument].kind == stock_parameter.kind
            if argument not in ("min_size", "connection_class"):
                assert parameters[argument].default == stock_parameter.default


async def test_pool_exposes_settings(driver):
    pool = driver.create_pool(name="shop", timeout=7, max_idle=9, kwargs={"autocommit": True})
    assert (pool.name, pool.min_size, pool.max_size, pool.closed) == ("shop", 4, 4, True)
    assert (pool.timeout, pool.max_idle, pool.max_lifetime, pool.max_waiting) == (7, 9, 3600, 0)
    assert await maybe_await(pool._resolve_conninfo()) == pool.conninfo == driver.url
    assert await maybe_await(pool._resolve_kwargs()) == pool.kwargs == {"autocommit": True}
    assert pool.connection_class.__name__ == "Async" * driver.is_async + "Connection"
    assert driver.create_pool().name.startswith("pool-")


@pytest.mark.parametrize(
    "sizes", [{"min_size": -1}, {"min_size": 0}, {"min_size": 4, "max_size": 2}, {"num_workers": 0}]
)
async def test_invalid_sizes_are_rejected(driver, sizes):
    with pytest.raises(ValueError, match=r"_size|num_workers"):
        driver.create_pool(**sizes)


async def test_getconn_requires_open_pool(driver):
    pool = driver.create_pool(min_size=1)
    with pytest.raises(PoolClosed, match="not open yet"):
        await maybe_await(pool.getconn())
    async with driver.enter(pool):
        assert await driver.query_pool(pool, "SELECT 1") == 1
    with pytest.raises(PoolClosed, match="already closed"):
        await maybe_await(pool.getconn())
    with pytest.raises(PoolClosed, match="cannot be reused"):
        await maybe_await(pool.open())


async def test_block_commits_or_rolls_back(driver, table):
    pool = await driver.open_pool()
    async with driver.enter(pool.connection()) as conn:
        await maybe_await(conn.execute("INSERT INTO notes VALUES (1)"))
        assert table() == []
    with pytest.raises(ZeroDivisionError):
        async with driver.enter(pool.connection()) as conn:
            await maybe_await(conn.execute("INSERT INTO notes VALUES (2)"))
            raise ZeroDivisionError
    with pytest.raises(psycopg.errors.UniqueViolation):  # raised by the commit
        async with driver.enter(pool.connection()) as conn:
            await maybe_await(conn.execute("INSERT INTO notes VALUES (1)"))
    assert await driver.query_pool(pool, "SELECT count(*) FROM notes") == 1


async def test_with_connection_commits_and_putconn_rolls_back(driver, table, caplog):
    pool = await driver.open_pool()
    conn = await maybe_await(pool.getconn())
    async with driver.enter(conn):
        await maybe_await(conn.execute("INSERT INTO notes VALUES (1)"))
    await maybe_await(conn.execute("INSERT INTO notes VALUES (2)"))
    await maybe_await(pool.putconn(conn))
    assert await driver.query_pool(pool, "SELECT array_agg(n) FROM notes") == [1]
    await await_until(lambda: "rolling back" in caplog.text)


async def test_buffered_rows_are_readable_after_block(driver):
    pool = await driver.open_pool(kwargs={"row_factory": dict_row})
    async with driver.enter(pool.connection()) as conn:
        cursor = await maybe_await(conn.execute("SELECT 1 AS n"))
    async with driver.enter(pool.connection()) as conn:
        await maybe_await(conn.execute("SELECT 2 AS n"))
    assert await maybe_await(cursor.fetchall()) == [{"n": 1}]


async def test_putconn_rejects_foreign_connection(driver):
    pool, other = await driver.open_pool(), await driver.open_pool(name="other")
    conn = await maybe_await(other.getconn())
    with pytest.raises(ValueError, match="'other'"):
        await maybe_await(pool.putconn(conn))
    await maybe_await(other.putconn(conn))
    with psycopg.connect(driver.url) as bare, pytest.raises(ValueError, match="pool"):
        await maybe_await(pool.putconn(bare))


@pytest.mark.parametrize("returns", [True, False])
async def test_close_returns_connection_only_with_close_returns(driver, returns):
    pool = await driver.open_pool(close_returns=returns)
    conn = await maybe_await(pool.getconn())
    pid = conn.info.backend_pid
    await maybe_await(conn.close())
    if not returns:
        assert conn.closed
        await maybe_await(pool.putconn(conn))
    assert (await driver.query_pool(pool, PID) == pid) == returns
    assert pool.get_stats().get("returns_bad", 0) == (not returns)


async def test_timeouts_and_rejections_are_counted(driver):
    pool = await driver.open_pool(max_waiting=1)
    conn = await maybe_await(pool.getconn())
    pool.timeout = 0.1
    with pytest.raises(PoolTimeout):
        await maybe_await(pool.getconn())
    waiter = driver.start_task(lambda: pool.getconn(timeout=20))
    await await_until(lambda: pool.get_stats()["requests_waiting"])
    with pytest.raises(TooManyRequests):
        await maybe_await(pool.getconn())
    await maybe_await(pool.putconn(conn))
    await maybe_await(pool.putconn(await waiter))

    stats = pool.pop_stats()
    sizes = {"pool_min": 1, "pool_max": 1, "pool_size": 1, "pool_available": 1}
    counts = {"requests_num": 4, "requests_errors": 2, "connections_num": 1}
    assert stats.items() >= (sizes | counts).items()
    assert stats["requests_queued"] >= 2
    assert stats["requests_wait_ms"] >= 90
    assert {key: n for key, n in pool.get_stats().items() if n} == sizes


async def test_close_fails_waiters_and_lets_holders_finish(driver, postgres):
    pool = await driver.open_pool()
    conn = await maybe_await(pool.getconn())
    waiter = driver.start_task(pool.getconn)
    await await_until(lambda: pool.get_stats()["requests_waiting"])
    await maybe_await(pool.close())
    with pytest.raises(PoolClosed):
        await waiter
    pid = await driver.fetch_value(conn, PID)
    await maybe_await(pool.putconn(conn))
    await await_until(lambda: not is_alive(postgres, pid))


async def test_wait_timeout_closes_pool(driver, postgres):
    pool = driver.create_pool(postgres.url("missing"))
    with pytest.raises(PoolTimeout):
        await maybe_await(pool.open(wait=True, timeout=0.2))
    assert pool.closed
    await await_until(lambda: pool.get_stats().get("connections_errors"))


async def test_conninfo_and_kwargs_callables_run_for_each_connection(driver):
    names = iter(["first", "second"])
    pool = await driver.open_pool(
        lambda: driver.url, kwargs=lambda: {"application_name": next(names)}
    )
    assert await driver.query_pool(pool, "SHOW application_name") == "first"
    await maybe_await(pool.drain())
    assert await driver.query_pool(pool, "SHOW application_name") == "second"


async def test_drain_replaces_checked_out_connection_on_return(driver):
    pool = await driver.open_pool()
    async with driver.enter(pool.connection()) as conn:
        await maybe_await(pool.drain())
        pid = await driver.fetch_value(conn, PID)
    assert await driver.query_pool(pool, PID) != pid


async def test_check_replaces_dead_connections(driver, postgres):
    pool = await driver.open_pool()
    postgres.execute("SELECT pg_terminate_backend(%s, 5000)", [await driver.query_pool(pool, PID)])
    await maybe_await(pool.check())
    assert pool.get_stats()["connections_lost"] == 1
    assert await driver.query_pool(pool, "SELECT 1") == 1


async def test_resize_grows_pool(driver):
    pool = await driver.open_pool()
    await maybe_await(pool.resize(3))
    await await_until(lambda: pool.get_stats()["pool_available"] == 3)
    assert (pool.min_size, pool.max_size) == (3, 3)


async def test_configure_changes_persist(driver):
    async def configure(conn):
        conn.greeting = "hello"
        (await maybe_await(TypeInfo.fetch(conn, "point"))).register(conn)
        await maybe_await(conn.execute("SET work_mem = '7MB'"))
        await maybe_await(conn.commit())
        await maybe_await(conn.set_read_only(True))

    pool = await driver.open_pool(configure=driver.adapt_callback(configure))
    for _ in range(2):
        async with driver.enter(pool.connection()) as conn:
            assert (conn.greeting, conn.read_only, conn.autocommit) == ("hello", True, False)
            assert await driver.fetch_value(conn, "SHOW work_mem") == "7MB"
            await maybe_await(conn.execute("SET lock_timeout = 5"))


async def test_reset_changes_reach_next_borrower(driver):
    async def reset(conn):
        await maybe_await(conn.set_autocommit(True))
        await maybe_await(conn.execute("DISCARD ALL"))
        await maybe_await(conn.execute("SET work_mem = '9MB'"))

    pool = await driver.open_pool(reset=driver.adapt_callback(reset))
    pid = await driver.query_pool(pool, PID)
    async with driver.enter(pool.connection()) as conn:
        assert conn.autocommit
        await maybe_await(conn.execute("SET work_mem = '1MB'"))
    assert await driver.query_pool(pool, "SHOW work_mem") == "9MB"
    assert await driver.query_pool(pool, PID) == pid


async def test_reset_that_leaves_transaction_discards_connection(driver):
    pool = await driver.open_pool(
        reset=driver.adapt_callback(lambda conn: maybe_await(conn.execute("SELECT 1")))
    )
    assert await driver.query_pool(pool, PID) != await driver.query_pool(pool, PID)


async def test_connection_that_fails_check_is_skipped(driver):
    checked_pids = []

    async def check(conn):
        checked_pids.append(conn.info.backend_pid)
        if len(checked_pids) == 1:
            await maybe_await(conn.close())
            raise psycopg.OperationalError

    pool = await driver.open_pool(check=driver.adapt_callback(check))
    assert await driver.query_pool(pool, PID) == checked_pids[1] != checked_pids[0]


async def test_check_that_always_fails_times_out(driver):
    async def check(conn):
        raise ZeroDivisionError

    pool = await driver.open_pool(check=driver.adapt_callback(check), timeout=0.2)
    with pytest.raises(PoolTimeout):
        await maybe_await(pool.getconn())


async def test_reconnect_failed_is_called_after_reconnect_timeout(driver, postgres):
    failed_pools = []
    pool = driver.create_pool(
        postgres.url("missing"),
        min_size=1,
        reconnect_timeout=0.1,
        reconnect_failed=failed_pools.append,
    )
    await maybe_await(pool.open())
    await await_until(lambda: failed_pools)
    assert failed_pools[0] is pool


async def test_connection_class_and_pool_subclass_are_used(driver):
    class Tagged(psycopg.AsyncConnection if driver.is_async else psycopg.Connection):
        def tag(self):
            return "tagged"

    class Counting(driver.get_pool_class()):
        call_count = 0

        def getconn(self, timeout=None):
            self.call_count += 1
            return super().getconn(timeout)

    pool = Counting(driver.url, connection_class=Tagged, min_size=1, open=False)
    async with driver.enter(pool), driver.enter(pool.connection()) as conn:
        assert isinstance(conn, Tagged)
        assert (conn.tag(), pool.call_count) == ("tagged", 1)


async def test_connection_class_accepts_generic_alias(driver):
    connection_class = (psycopg.AsyncConnection if driver.is_async else psycopg.Connection)[DictRow]
    pool = await driver.open_pool(connection_class=connection_class)
    assert await driver.query_pool(pool, "SELECT 1") == 1


async def test_null_pool_keeps_no_connection(driver, postgres):
    pool = await driver.open_pool(class_name="NullConnectionPool")
    assert (pool.min_size, pool.max_size) == (0, 0)
    held = [await maybe_await(pool.getconn()) for _ in range(5)]
    pids = [conn.info.backend_pid for conn in held]
    for conn in held:
        await maybe_await(pool.putconn(conn))
    assert await driver.query_pool(pool, PID) not in pids
    await await_until(lambda: not any(is_alive(postgres, pid) for pid in pids))
    with pytest.raises(ValueError, match="min_size"):
        await maybe_await(pool.resize(1, 2))


async def test_null_pool_passes_connection_to_waiter(driver):
    pool = await driver.open_pool(class_name="NullConnectionPool", max_size=1)
    async with driver.enter(pool.connection()) as conn:
        pid = conn.info.backend_pid
        waiter = driver.start_task(pool.getconn)
        await await_until(lambda: pool.get_stats()["requests_waiting"])
    conn = await waiter
    assert conn.info.backend_pid == pid
    await maybe_await(pool.putconn(conn))


async def test_null_pool_fails_immediately_without_server(driver, relay):
    pool = driver.create_pool(relay.route(driver.url), class_name="NullConnectionPool", timeout=600)
    relay.refuse()
    await maybe_await(pool.open())
    with pytest.raises(psycopg.OperationalError):
        await maybe_await(pool.getconn())


async def test_rollback_exception_exits_named_block(driver, table):
    pool = await driver.open_pool()
    async with driver.enter(pool.connection()) as conn:
        await maybe_await(conn.execute("INSERT INTO notes VALUES (1)"))
        async with driver.enter(conn.transaction()) as outer:
            await maybe_await(conn.execute("INSERT INTO notes VALUES (2)"))
            async with driver.enter(conn.transaction()):
                raise psycopg.Rollback(outer)
    assert table() == [1]


async def test_stock_check_never_yields_terminated_connection(driver, postgres):
    pool = await driver.open_pool(check=driver.get_pool_class().check_connection)
    with postgres.connect() as admin:
        for _ in range(20 if driver.library is poolwarden.psycopg_pool else 1):
            pid = await driver.query_pool(pool, PID)
            admin.execute("SELECT pg_terminate_backend(%s)", [pid])
            assert await driver.query_pool(pool, PID) != pid


async def test_check_calls_overridden_check_connection(driver):
    checked_pids = []

    async def reject_first(conn):
        checked_pids.append(conn.info.backend_pid)
        if len(checked_pids) == 1:
            raise psycopg.OperationalError

    pool = await driver.open_pool(min_size=2)
    pool.check_connection = driver.adapt_callback(reject_first)
    await maybe_await(pool.check())
    assert pool.get_stats()["connections_lost"] == 1
    assert not pool.get_stats().get("requests_num")
    async with driver.enter(pool.connection()) as first, driver.enter(pool.connection()) as second:
        pids = {first.info.backend_pid, second.info.backend_pid}
    assert [pid in pids for pid in checked_pids] == [False, True]


async def test_close_override_can_call_putconn(driver):
    class ReturningConnection(psycopg.AsyncConnection if driver.is_async else psycopg.Connection):
        def close(self):
            pool = getattr(self, "_pool", None)
            return pool.putconn(self) if pool else super().close()

    pool = await driver.open_pool(connection_class=ReturningConnection)
    conn = await maybe_await(pool.getconn())
    pid = conn.info.backend_pid
    await maybe_await(conn.close())
    assert await driver.query_pool(pool, PID) == pid


async def test_close_override_can_close_connection(driver):
    class ClosingConnection(psycopg.AsyncConnection if driver.is_async else psycopg.Connection):
        def close(self):
            return super().close()

    pool = await driver.open_pool(connection_class=ClosingConnection)
    async with driver.enter(pool.connection()) as conn:
        pid = conn.info.backend_pid
        await maybe_await(conn.close())
        assert conn.closed
    assert await driver.query_pool(pool, PID) != pid


async def test_failed_background_attempt_is_logged(driver, postgres, caplog):
    await maybe_await(driver.create_pool(postgres.url("missing"), min_size=1).open())
    await await_until(lambda: 'database "missing" does not exist' in caplog.text)


async def test_null_pool_closes_connection_of_cancelled_waiter(pg_url):
    options = {"max_size": 1, "open": False}
    async with poolwarden.psycopg_pool.AsyncNullConnectionPool(pg_url, **options) as pool:
        conn = await pool.getconn()
        waiter = asyncio.create_task(pool.getconn())
        await await_until(lambda: pool.get_stats()["requests_waiting"])
        waiter.cancel()
        await pool.putconn(conn)
        await asyncio.wait([waiter])
        assert pool.get_stats()["pool_available"] == 0
