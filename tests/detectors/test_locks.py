"""Lock chains, as the server reports them and as the pool infers them."""

import time

import psycopg
import pytest

from harness.pgbouncer import PgBouncer
from harness.waiting import wait_until
from poolwarden import Lane
from tests.detectors.helpers import expect_refusal, find_line, wait_for_running

UPDATE = "UPDATE stock SET n = 4111"


@pytest.fixture(autouse=True)
def stock(admin):
    admin.execute("CREATE TABLE stock AS SELECT 0 AS n")


def expect_probed_refusal(pool):
    """Return the first refusal whose probe answered in time, which on a busy machine may fail."""
    return wait_until(lambda: "locks, so" not in str(error := expect_refusal(pool)) and error)


def test_queued_ddl_is_shown_with_its_blocker_and_cancel_statement(make_pool, start, pg_url, admin):
    pool = make_pool(pg_url, size=3)
    admin.execute("BEGIN")
    admin.execute(UPDATE)
    with psycopg.connect(pg_url, autocommit=True) as migration:
        migration_pid = migration.info.backend_pid
        [thread] = start(migration.execute, "ALTER TABLE stock ADD m int")
        wait_until(lambda: admin.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchall())
        start(pool.query, "SELECT * FROM stock", count=3)
        wait_for_running(pool, 3)
        error = expect_probed_refusal(pool)
        admin.execute("ROLLBACK")
        thread.join()
    assert error.diagnosis.cause == "lock_wait"
    assert str(error).count("blocked by") == 2
    assert f"pg_cancel_backend({migration_pid})" in str(error) and "ALTER TABLE" in str(error)
    assert f"which is blocked by session {admin.info.backend_pid}" in str(error)
    assert "pg_terminate_backend" not in str(error)
    assert "idle in transaction" in str(error) and "4111" not in str(error)


def restock(pool, locked, over):
    with pool.transaction() as conn:  # line: blocker
        conn.execute(UPDATE)
        locked.append(True)
        over.wait()  # line: call


def create_lock_wait(start, over, blocker, blocked, count):
    locked = []
    start(restock, blocker, locked, over)
    wait_until(lambda: locked)
    start(blocked.execute, UPDATE, count=count)


def test_blocker_in_another_lane_is_named_by_call_site(make_pool, start, over, pg_url):
    pool = make_pool(pg_url, size=3, lanes={"batch": Lane(reserved=1)})
    create_lock_wait(start, over, pool.lane("batch"), pool, 2)
    wait_for_running(pool, 2)
    error = expect_probed_refusal(pool)
    assert error.diagnosis.cause == "lock_wait"
    assert error.diagnosis.findings[0].site.endswith(find_line("blocker"))
    assert find_line("call") in str(error)


@pytest.mark.parametrize("fault", ["refuse", "hang"])
def test_without_the_server_the_pool_infers_the_lock_and_is_not_delayed(
    make_pool, start, over, pg_url, relay, fault
):
    pool = make_pool(relay.route(pg_url), size=3)
    create_lock_wait(start, over, pool, pool, 2)
    wait_for_running(pool, 2)
    if fault == "refuse":
        relay.refuse()
    else:
        relay.connect_delay = 60
    began = time.monotonic()
    error = expect_refusal(pool)
    assert time.monotonic() - began < 0.3 + 0.25 + 0.4  # the last for a busy machine
    assert error.diagnosis.cause == "lock_wait"
    assert find_line("blocker") in str(error) and "inferred" in str(error)


def test_slow_probe_starts_early_or_serves_next_timeout(make_pool, start, pg_url, admin, relay):
    pool = make_pool(relay.route(pg_url))
    admin.execute("BEGIN")
    admin.execute(UPDATE)
    start(pool.execute, UPDATE)
    wait_for_running(pool, 1)
    relay.connect_delay = 0.5
    first = expect_refusal(pool)
    assert first.diagnosis.cause == "slow_query" and "may be blocked" in str(first)
    assert expect_probed_refusal(pool).diagnosis.cause == "lock_wait"

    other = make_pool(relay.route(pg_url))
    start(other.execute, UPDATE)
    wait_for_running(other, 1)
    assert expect_refusal(other, timeout=3).diagnosis.cause == "lock_wait"


def test_sqlites_writer_is_named(make_pool, start, over):
    pool = make_pool(size=3)
    pool.execute("CREATE TABLE stock AS SELECT 0 AS n")
    create_lock_wait(start, over, pool, pool, 2)
    wait_for_running(pool, 2)
    error = expect_refusal(pool)
    assert error.diagnosis.cause == "lock_wait"
    assert find_line("blocker") in str(error) and "session" not in str(error)


def test_wait_for_external_sqlite_lock_is_lock_wait(make_pool, start, over):
    other, pool = make_pool(), make_pool()
    with other.transaction():
        start(restock, pool, [], over)
        wait_for_running(pool, 1)
        assert expect_refusal(pool).diagnosis.cause == "lock_wait"


def test_sql_that_queues_inside_a_pooler_is_not_called_slow(make_pool, start, postgres):
    with PgBouncer(postgres, default_pool_size=1) as pooler:
        pool = make_pool(pooler.url(), size=2)
        start(pool.query, "SELECT pg_sleep(20)", count=2)
        wait_for_running(pool, 2)
        error = expect_refusal(pool, timeout=2)  # while the early probe is still queued
        pool.close(0)
    assert [finding.cause for finding in error.diagnosis.findings] == ["server_full"]
    assert "inside the pooler" in str(error)
