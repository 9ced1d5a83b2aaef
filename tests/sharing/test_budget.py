"""The budget on each driver. Pools in one process share it just as processes do."""

import asyncio

import pytest

from harness.waiting import await_until
from poolwarden import ConnectFailed, Lane, Pool, PoolExhausted
from poolwarden.psycopg_pool import ConnectionPool
from tests.contract.backends import only

pytestmark = pytest.mark.anyio

TOKENS = (
    "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 2 AND objid < 1000 AND "
    "mode = 'ExclusiveLock' AND pid IN (SELECT pid FROM pg_stat_activity "
    "WHERE datname = current_database())"
)


def get_token_holders(db):
    return {pid for (pid,) in db.outside.run(TOKENS)}


async def acquire_many(pool, count):
    return await asyncio.gather(*(pool.take(timeout=10) for _ in range(count)))


@only("postgres")
async def test_budget_limits_unprivileged_role_and_error_lists_usage(db, pg_database):
    url = db.outside.server.url(pg_database, user=db.outside.server.create_role())
    first, second = (
        db.pool(url, name="shop", max_size=3, budget=4, multiplex=False) for _ in range(2)
    )
    held = [*await acquire_many(first, 3), *await acquire_many(second, 1)]
    with pytest.raises(PoolExhausted) as refused:
        await second.take(timeout=0.6)
    assert refused.value.diagnosis.cause == "server_full"
    assert "4 of the budget of 4 are held" in str(refused.value)
    assert "this process holds 1 (max_size 3); 1 other holds 3" in str(refused.value)
    assert {await conn.value("SELECT pg_backend_pid()") for conn in held} == get_token_holders(db)

    await first.release(held[0])
    await second.take(timeout=10)


@only("postgres", "threads", "psycopg")
async def test_each_pool_name_has_separate_budget(db):
    held = [await acquire_many(db.pool(name=name, max_size=2, budget=2), 2) for name in ("a", "b")]
    assert len(get_token_holders(db)) == sum(map(len, held)) == 4


@only("postgres")
async def test_lane_reserve_holds_under_budget_below_max_size(db):
    lanes = {"api": Lane(reserved=2, timeout=10), "batch": Lane(timeout=60)}
    pool = await db.pool(max_size=10, budget=4, lanes=lanes).open()
    db.outside.run("SELECT pg_advisory_lock(1)")
    blocked_sql = "SELECT pg_advisory_xact_lock_shared(1)"
    batch = asyncio.gather(*(pool.lane("batch").query(blocked_sql) for _ in range(4)))
    try:
        await await_until(lambda: pool.now.total == 4 and pool.now.lanes["batch"].in_use >= 2)
        async with pool.lane("api").acquire(), pool.lane("api").acquire():
            assert pool.now.lanes["batch"].in_use == 2
    finally:
        db.outside.run("SELECT pg_advisory_unlock(1)")
    assert len(await batch) == 4


@only("postgres")
async def test_token_survives_reset_and_borrower_unlock(db):
    pool = db.pool(max_size=1, budget=1)
    backend = await pool.value("SELECT pg_backend_pid()")
    for sql in ("SELECT pg_advisory_lock(7)", "SELECT pg_advisory_unlock_all()", "RESET ALL"):
        async with pool.acquire() as conn:
            await conn.execute(sql)
        assert get_token_holders(db) == {backend}
    assert pool.now.counters.resets == 3
    assert db.outside.run("SELECT pg_try_advisory_lock(7)") == [(True,)]


@only("postgres", "threads", "psycopg")
async def test_connection_that_lost_its_token_is_closed_on_release(db):
    unlocking_pool, other = (db.pool(name="shop", min_size=0, budget=1) for _ in range(2))
    async with unlocking_pool.acquire() as conn:
        await conn.execute("SELECT pg_advisory_unlock_all()")
        other_connection = await other.take()
    backend = await other_connection.value("SELECT pg_backend_pid()")
    await await_until(lambda: db.outside.sessions() == {backend})


@only("postgres", "load")
async def test_budget_holds_after_server_restart(db, small_postgres):
    url = small_postgres.url(small_postgres.create_database())
    first, second = (
        db.pool(url, name="shop", max_size=3, budget=4, multiplex=False) for _ in range(2)
    )
    await first.use_all(2)
    await second.use_all(2)
    small_postgres.restart()
    held = [*await acquire_many(first, 1), *await acquire_many(second, 3)]
    assert [await conn.value("SELECT 1") for conn in held] == [1] * 4
    with pytest.raises(PoolExhausted, match="budget of 4"):
        await first.take(timeout=0.5)


@only("asyncpg")
async def test_busy_pool_gets_whole_budget_and_idle_pools_recover(db):
    busy, *idle = (db.pool(name="shop", min_size=1, max_size=6, budget=6) for _ in range(4))
    await asyncio.gather(*(pool.use_all(2) for pool in idle))
    for conn in await acquire_many(busy, 6):
        await busy.release(conn)
    assert await asyncio.gather(*(pool.value("SELECT 1") for pool in idle)) == [1, 1, 1]


@only("postgres", "threads", "psycopg")
async def test_remedy_is_pgbouncer_when_processes_exceed_budget(db):
    *early, late = (db.pool(name="shop", budget=2, multiplex=False) for _ in range(3))
    held = [await pool.take() for pool in early]
    with pytest.raises(ConnectFailed, match=r"more processes than connections.*PgBouncer") as error:
        await late.take(timeout=1.5)
    assert error.value.diagnosis.cause == "server_full"
    await early[0].release(held[0])
    await late.take(timeout=10)


@only("postgres", "threads", "psycopg")
async def test_checkout_makes_no_round_trip(db):
    pool = await db.pool(max_size=1, budget=5).open()
    await pool.query("SELECT 1")
    entry = pool.raw._runtime.state_machine.slots[0]
    response_times = set()
    for _ in range(1000):
        with pool.raw.acquire():
            response_times.add(entry.last_response_at)
    assert len(response_times) < 50  # the maintenance loop's budget syncs


@only("postgres")
async def test_open_behind_pooler_fails_and_leaves_no_lock(db, pooled_url):
    with pytest.raises(ConnectFailed, match="budget cannot work behind a pooler"):
        await db.pool(pooled_url, budget=5).open()
    assert not db.outside.run(
        "SELECT FROM pg_locks JOIN pg_stat_activity USING (pid) "
        "WHERE locktype = 'advisory' AND datname = current_database()"
    )


@only("-postgres")
async def test_open_fails_on_other_databases(db):
    with pytest.raises(ConnectFailed, match="budget works only on PostgreSQL"):
        await db.pool(budget=5).open()


def test_first_query_fails_on_other_databases(tmp_path):
    pool = Pool(f"sqlite:///{tmp_path}/shop.db", budget=5)
    with pytest.raises(ConnectFailed, match="budget works only on PostgreSQL"):
        pool.query("SELECT 1")
    pool.close()


@only("postgres", "threads", "psycopg")
async def test_tcp_settings_detect_dead_member_within_a_minute(db, pg_database):
    db.outside.run(f"ALTER DATABASE {pg_database} SET tcp_keepalives_idle = 300")
    pool = db.pool(budget=5)
    async with pool.acquire() as conn:
        await conn.execute("RESET ALL")
    rows = await pool.query("SELECT name, setting::int FROM pg_settings WHERE name ~ '^tcp_'")
    tcp = {name.removeprefix("tcp_"): value for name, value in rows}
    keepalive_time = tcp["keepalives_idle"] + tcp["keepalives_interval"] * tcp["keepalives_count"]
    assert tcp["user_timeout"] > 0
    assert keepalive_time + tcp["user_timeout"] / 1000 < 55


@only("postgres")
async def test_pools_without_budget_warn_once_if_they_could_fill_server(
    db, small_postgres, warnings
):
    url = small_postgres.url(small_postgres.create_database())
    name = f"shop-{db.backend.name}"
    for _ in range(2):
        await db.pool(url, name=name, max_size=40).open()
    await db.pool(url, name=f"{name}-other", max_size=40).open()
    third = db.pool(url, name=name, max_size=40)
    await third.use_all(3)
    await third.close()
    (warning,) = await await_until(lambda: warnings("could run out of connections"))
    assert "3 pool(s) of this name may open 120 between them, and it allows 97" in warning


@only("postgres", "threads", "psycopg")
async def test_reset_callback_cannot_release_token(db):
    def discard(conn):
        conn.execute("DISCARD ALL")

    options = {"min_size": 1, "max_size": 1, "kwargs": {"autocommit": True}, "open": True}
    with ConnectionPool(db.url, name="shop", budget=1, reset=discard, **options) as pool:
        for _ in range(2):
            with pool.connection() as conn:
                assert get_token_holders(db) == {conn.info.backend_pid}
                conn.execute("SELECT 1")
