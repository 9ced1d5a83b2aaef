"""Managed services and relatives of PostgreSQL, as loopback mocks in front of a real server."""

import asyncio
import re
import subprocess
import sys
import time

import pytest

from harness.waiting import await_until, wait_until
from poolwarden import ConnectFailed, Pool, PoolExhausted
from poolwarden.config import Config
from poolwarden.drivers.postgresql.addresses import plan_attempts
from tests.contract.backends import only
from tests.drivers.postgresql_proxy import PostgresqlProxy

pytestmark = pytest.mark.anyio

READ_SETTING = "SELECT coalesce(current_setting('app.tenant', true), '')"


@pytest.fixture
def proxy(postgres):
    with PostgresqlProxy(postgres.port) as proxy:
        yield proxy


def count_active_queries(admin, text):
    sql = "SELECT count(*) FROM pg_stat_activity WHERE state = 'active' AND query = %s"
    return admin.execute(sql, [text]).fetchone()[0]


@only("postgres", "load")
async def test_second_address_serves_when_first_is_silent(db, relay):
    relay.stall()
    pool = db.pool(db.url.replace("@", f"@{relay.host}:{relay.port},"))
    assert await pool.value("SELECT 1") == 1
    assert relay.accepted >= 1


@pytest.mark.parametrize(
    ("url", "expected_timeouts"),
    [
        ("postgresql://user:a,b@one/db", [5]),
        ("postgresql://[::1]:1,two/db", [2, 5]),
        ("postgresql:///db?host=one,two", [2, 5]),
        ("dbname=db host='one,two,three'", [2, 5]),
    ],
)
def test_connect_timeout_is_divided_and_then_retried_whole(url, expected_timeouts):
    attempts = plan_attempts(url, Config(), is_libpq=True)
    assert [config.connect_timeout for _, config in attempts] == expected_timeouts


@only("postgres", "load")
@pytest.mark.parametrize(
    "refusal",
    [
        ("08P01", "client connections exceeded (max_db_client_connections)"),
        ("XX000", "Max client connections reached"),
        ("XX000", "MaxClientsInSessionMode: max clients reached in session mode"),
    ],
)
async def test_full_pooler_is_retried(db, proxy, refusal):
    proxy.refusal = refusal
    request = asyncio.create_task(db.pool(proxy.route(db.url), timeout=30).value("SELECT 1"))
    await await_until(lambda: proxy.accepted >= 2 or request.done())
    proxy.refusal = None
    assert await request == 1


@only("postgres", "load")
@pytest.mark.parametrize("announced_pid", [-12345, 0], ids=["neon", "rds_proxy"])
async def test_invented_pid_keeps_timeouts_and_resets(db, proxy, admin, announced_pid):
    proxy.announced_pid = announced_pid
    pool = db.pool(proxy.route(db.url), max_size=1, statement_timeout=0.3, timeout=30)
    async with pool.acquire() as conn:
        await conn.execute("SET app.tenant = 'a'")
        assert await conn.value(READ_SETTING) == "a"
    assert await pool.value(READ_SETTING) == ""
    with pytest.raises(Exception, match="statement timeout"):  # the proxy drops cancel requests
        await pool.query("SELECT pg_sleep(60)")
    await await_until(lambda: count_active_queries(admin, "SELECT pg_sleep(60)") == 0)


def test_invented_pid_keeps_budget(pg_url, proxy):
    proxy.announced_pid = -12345
    options = {"budget": 1, "multiplex": False, "name": "shared"}
    with Pool(proxy.route(pg_url), **options) as first, first.acquire():
        second = Pool(proxy.route(pg_url), **options)
        with pytest.raises((PoolExhausted, ConnectFailed), match="budget"):
            second.acquire(timeout=1.5)
        second.close()


@pytest.mark.parametrize("budget", [None, 2])
def test_idle_pool_without_min_size_sends_nothing(pg_url, proxy, budget):
    durations = {"idle_timeout": 0.2, "keepalive": 0.05, "max_lifetime": 0.3}
    with Pool(proxy.route(pg_url), min_size=0, budget=budget, **durations) as pool:
        pool.query("SELECT 1")
        wait_until(lambda: proxy.open_count == 0 and pool.snapshot().total == 0)
        traffic = proxy.accepted, proxy.bytes_sent
        time.sleep(1.2)  # several of each interval, in which nothing may happen
        assert (proxy.accepted, proxy.bytes_sent) == traffic
        assert pool.query("SELECT 1") == [(1,)]


@only("postgres", "load")
@pytest.mark.parametrize(
    "missing_names",
    [("pg_stat_get_activity", "pg_postmaster_start_time", "pg_stat_activity"), ("xmin",)],
)
async def test_server_without_catalog_object_opens(db, proxy, missing_names):
    proxy.replacements = {name.encode(): name[:-1].encode() + b"_" for name in missing_names}
    pool = db.pool(proxy.route(db.url), max_size=1)
    async with pool.acquire() as conn:
        await conn.execute("SET app.tenant = 'a'")
    assert await pool.value(READ_SETTING) == ""
    assert await pool.value("SHOW statement_timeout") == "30s"
    assert (await pool.diagnose()).cause is None
    assert missing_names[0].encode() in proxy.sent


@pytest.mark.parametrize("budget", [None, 2])
def test_own_sql_qualifies_functions_and_relations(pg_url, proxy, admin, budget):
    admin.execute("CREATE FUNCTION f() RETURNS int RETURN 1; CREATE VIEW v AS SELECT f()")
    with (
        Pool(
            proxy.route(pg_url),
            max_size=1,
            budget=budget,
            on_connect=lambda conn: conn.execute("SET a.b = 1"),
        ) as pool,
        pool.acquire() as conn,
    ):
        conn.execute("SET a.b = 2")
        with pytest.raises(PoolExhausted):
            pool.acquire(timeout=0.2)
    sql = re.sub(r"'[\w{},]*'", "", proxy.sent.decode(errors="replace"))
    assert "pg_catalog.pg_rewrite" in sql
    names = re.findall(r"(?<![\w.])([a-z_]\w*(?=\()|pg_\w+\b(?!\.))", sql)
    catalog_names = admin.execute(
        "SELECT proname FROM pg_proc WHERE oid < 16384 UNION SELECT relname FROM pg_class "
        "EXCEPT SELECT word FROM pg_get_keywords() WHERE catcode = 'C'"  # syntax, as `extract` is
    )
    assert set(names) & {name for (name,) in catalog_names} == set()


WITHOUT_POSIX_PROGRAM = """
import asyncio, os, random, select, sys, threading, psycopg, asyncpg
del os.register_at_fork, os.fork, select.poll
sys.modules["fcntl"] = None
from poolwarden import AsyncPool, Pool

async def query_async():
    async with AsyncPool(sys.argv[1].replace("postgresql", "postgresql+asyncpg")) as pool:
        return (await pool.query_one("SELECT 2"))[0]

with Pool(sys.argv[1]) as pool:
    print(pool.query_one("SELECT 1")[0], asyncio.run(query_async()))
"""


def test_pools_work_without_fork_and_poll(pg_url):
    command = [sys.executable, "-c", WITHOUT_POSIX_PROGRAM, pg_url]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.stdout == "1 2\n", done.stderr
