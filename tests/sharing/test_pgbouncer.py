"""Through a real PgBouncer in transaction mode, with two server connections."""

import asyncio
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import psycopg
import pytest

from harness.waiting import await_until
from poolwarden import ConnectFailed, PoolExhausted
from poolwarden.errors import SessionStatementError, TransactionError
from tests.contract.backends import only
from tests.contract.facade import Stopwatch

pytestmark = pytest.mark.anyio

LEAKED_STATE = """
SELECT name FROM pg_settings WHERE source = 'session' AND name <> ALL (
    '{application_name, client_encoding, DateStyle, TimeZone, standard_conforming_strings}')
UNION ALL SELECT name FROM pg_prepared_statements
UNION ALL SELECT locktype FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()
UNION ALL SELECT relname FROM pg_class WHERE relnamespace = pg_my_temp_schema()
"""


@contextmanager
def occupy_backends(url):
    """Other clients take every server connection. Yields the state left in their sessions."""
    with ExitStack() as stack:
        others = [stack.enter_context(psycopg.connect(url)) for _ in range(2)]
        yield [name for conn in others for (name,) in conn.execute(LEAKED_STATE)]


def read_leaked_state(url):
    with occupy_backends(url) as found:
        return found


def count_logins(bouncer, database):
    return bouncer.log.read_text().count(f"login attempt: db={database} ")


@only("postgres")
async def test_repeated_statements_work_and_nothing_is_left_for_other_clients(db, pooled_url):
    db.outside.run("CREATE TYPE mood AS ENUM ('good')")
    pool = db.pool(pooled_url, max_size=6, statement_timeout=20, idle_in_transaction_timeout=20)

    async def client(number):
        for turn in range(12):
            assert await pool.value("SELECT ?::int + 1", turn) == turn + 1
            async with pool.transaction(statement_timeout=7) as conn:
                await conn.run("INSERT INTO items VALUES (?, 'x')", number * 100 + turn)
                await conn.execute("SET LOCAL work_mem = '9MB'")
            async with pool.acquire() as conn:
                assert await conn.value("SELECT 'good'::mood WHERE ?::int > -1", turn) == "good"

    await asyncio.gather(*map(client, range(6)))
    assert len(db.ids()) == 72
    assert pool.closed == 0
    assert read_leaked_state(pooled_url) == []


@only("postgres", "psycopg")
async def test_psycopg_prepares_nothing_even_when_asked(db, pooled_url):
    async with db.pool(pooled_url).acquire() as conn:
        await db.call(conn.raw.execute, "SELECT %s", [1], prepare=True)
        cursor = conn.raw.cursor()
        await db.call(cursor.executemany, "INSERT INTO items VALUES (%s)", [[1], [2]])
    assert db.ids() == [1, 2]
    assert read_leaked_state(pooled_url) == []


@only("asyncpg")
async def test_asyncpgs_own_prepared_statement_follows_from_session_to_session(db, pooled_url):
    async with db.pool(pooled_url).acquire() as conn:
        statement = await conn.raw.prepare("SELECT pg_backend_pid()")
        first = await statement.fetchval()
        with psycopg.connect(pooled_url) as other:
            assert other.execute("SELECT pg_backend_pid()").fetchone() == (first,)
            assert await statement.fetchval() != first


CURSOR = """
import asyncio, sys
from poolwarden import AsyncPool

async def main():
    async with AsyncPool(sys.argv[1]) as pool, pool.transaction() as conn:
        print(sum([row[0] async for row in conn.cursor("SELECT generate_series(1, 100)")]))

asyncio.run(main())
"""


def test_cursors_of_two_asyncpg_processes_do_not_collide(bouncer, pg_database):
    command = [sys.executable, "-c", CURSOR, bouncer.url(pg_database, scheme="postgresql+asyncpg")]
    for _ in range(2):
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert done.stdout == "5050\n", done.stderr


@only("postgres")
async def test_statement_is_stopped_on_the_server_at_its_timeout(db, pooled_url):
    pool = db.pool(pooled_url, max_size=1, statement_timeout=0.3)
    watch = Stopwatch()
    with pytest.raises(Exception, match="cancel"):
        await pool.query(db.sleep(20))
    assert 0.3 <= watch.seconds < 10
    await await_until(lambda: not db.outside.sleeping())
    async with pool.acquire(statement_timeout=20) as conn:
        await conn.run(db.sleep(0.45))


@only("postgres")
async def test_idle_transaction_is_ended_and_its_commit_fails(db, pooled_url):
    pool = db.pool(pooled_url, max_size=1, idle_in_transaction_timeout=0.3)
    with pytest.raises(TransactionError, match="idle_in_transaction_timeout"):
        async with pool.transaction() as conn:
            await conn.run("INSERT INTO items VALUES (1)")
            await await_until(lambda: not db.outside.sessions("state = 'idle in transaction'"))
    assert db.ids() == []
    await pool.use_all()


@only("postgres")
async def test_session_scoped_statement_is_refused_before_it_is_sent(db, pooled_url):
    pool = db.pool(pooled_url)
    async with pool.transaction() as conn:
        for sql in (
            "SET work_mem = '9MB'",
            "SET ROLE pg_monitor",
            "SELECT set_config('work_mem', '9MB', false)",
            "SELECT pg_advisory_lock(1)",
            "CREATE TEMP TABLE scratch (n int)",
            "SELECT 1 AS n INTO TEMP scratch",
            "SELECT 1 AS n INTO pg_temp.scratch",
            "CREATE TABLE pg_temp.scratch (n int)",
            'CREATE TABLE "pg_temp".scratch (n int)',
            "CREATE OR REPLACE TEMP VIEW scratch AS SELECT 1",
            "SELECT set_config('work_mem', '9MB', false), set_config('a.b', 'c', true)",
            "LISTEN news",
        ):
            with pytest.raises(SessionStatementError, match="SET LOCAL"):
                await conn.execute(sql)
        for sql in (
            "SET LOCAL work_mem = '9MB'",
            "SELECT set_config('a.b', lower(upper('C')), true)",
            "SELECT pg_advisory_xact_lock(1)",
            "CREATE TEMP TABLE scratch (n int) ON COMMIT DROP",
            "CREATE TABLE temp (n int); INSERT INTO temp SELECT 1",
        ):
            await conn.execute(sql)
    assert read_leaked_state(pooled_url) == []


@only("postgres")
async def test_set_in_on_connect_fails_the_opening_and_points_to_alter_role(db, pooled_url):
    pool = db.pool(pooled_url, on_connect=db.hook(lambda conn: conn.execute("SET work_mem = 99")))
    with pytest.raises(ConnectFailed, match="ALTER ROLE"):
        await pool.open()
    assert read_leaked_state(pooled_url) == []


@only("postgres", "load")
async def test_pooler_queueing_is_diagnosed_as_server_full_without_connection_storm(
    db, bouncer, pg_database, pooled_url
):
    pool = await db.pool(pooled_url, max_size=4, connect_timeout=0.5, timeout=20).open()
    with occupy_backends(pooled_url):
        before = count_logins(bouncer, pg_database)
        queries = [asyncio.ensure_future(pool.value("SELECT 1")) for _ in range(8)]
        await await_until(lambda: pool.now.in_use == 4)
        with pytest.raises(PoolExhausted, match="inside the pooler") as refused:
            await pool.take(timeout=1.5)
        assert [f.cause for f in refused.value.diagnosis.findings] == ["server_full"]
        assert count_logins(bouncer, pg_database) - before <= 3 + 3  # its growth, and the diagnosis
    assert await asyncio.gather(*queries) == [1] * 8
    assert pool.closed == 0


@only("postgres", "load")
async def test_ping_that_waits_in_the_pooler_does_not_cost_the_connection(db, bouncer, pooled_url):
    pool = await db.pool(pooled_url, max_size=1, keepalive=0.1, validation_timeout=0.2).open()
    with occupy_backends(pooled_url):
        await await_until(
            lambda: any(row["cl_waiting"] for row in bouncer.run_admin_command("SHOW POOLS"))
        )
        with pytest.raises(PoolExhausted, match="inside the pooler"):
            await pool.take(timeout=1)
    assert await pool.value("SELECT 1") == 1
    assert pool.closed == 0


@only("postgres", "load")
async def test_slow_query_is_diagnosed_when_pooler_has_capacity(db, pooled_url):
    pool = await db.pool(pooled_url, max_size=1).open()
    slow = asyncio.ensure_future(pool.query(db.sleep(20)))
    await await_until(db.outside.sleeping)
    # If the probe times out, the cause is server_full, so retry for a loaded machine.
    for _ in range(10):
        with pytest.raises(PoolExhausted) as refused:
            await pool.take(timeout=0.6)
        if refused.value.diagnosis.cause == "slow_query":
            break
    assert refused.value.diagnosis.cause == "slow_query"
    await pool.close(timeout=0.01)
    await asyncio.gather(slow, return_exceptions=True)


@only("postgres", "load")
async def test_statement_that_times_out_in_the_poolers_queue_fails_in_time(db, pooled_url):
    pool = await db.pool(pooled_url, max_size=1, statement_timeout=0.2).open()
    with occupy_backends(pooled_url), pytest.raises(Exception) as failed:
        await asyncio.wait_for(pool.execute("INSERT INTO items VALUES (1)"), 20)
    assert "waiting inside the pooler" in "".join(failed.value.__notes__)
    assert await pool.value("SELECT 1") == 1
