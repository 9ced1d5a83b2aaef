"""Row L7, with real processes. How soon each thing happens is tested on a virtual clock, in
tests/core/test_budget.py, and measured in benchmarks/fleet: here the limits are generous."""

import json
import statistics
import subprocess
import sys
from functools import partial
from time import monotonic

import pytest

from harness.fleet import SessionMonitor, start_load, stop_load
from harness.waiting import await_until
from poolwarden import Pool

pytestmark = pytest.mark.anyio

SHORT, ENDLESS = "SELECT pg_sleep(0.2)", "SELECT pg_sleep(25)"
BUSY = "wait_event = 'PgSleep'"


@pytest.fixture
def database(small_postgres):
    name = small_postgres.create_database()
    yield name
    small_postgres.drop_database(name)


@pytest.fixture
def monitor(small_postgres, database):
    with SessionMonitor(small_postgres, database) as monitor:
        yield monitor


@pytest.fixture
def shop(small_postgres, database):
    def shop(user="postgres", **options):
        url = small_postgres.url(database, user=user)
        return partial(Pool, url, name="shop", timeout=60, shed=False, **options)

    return shop


def list_errors(reports):
    return [request.error for requests in reports for request in requests if request.error]


@pytest.mark.parametrize("role", ["ordinary", "superuser"])
async def test_budget_serves_30_concurrent_starts_and_leaves_room_for_administrator(
    fleet, monitor, shop, small_postgres, role
):
    user = "postgres" if role == "superuser" else small_postgres.create_role()
    workers = fleet.start_workers(30, shop(user, max_size=20, budget=80))
    start_load(workers, threads=4, sql=SHORT)

    def is_shared_evenly():
        shares = monitor.count_sessions().values()
        return (len(shares), sum(shares), min(shares, default=0)) == (30, 80, 2)

    await await_until(is_shared_evenly, timeout=60)
    assert not list_errors(stop_load(workers))
    assert monitor.login_count > 0 == monitor.refused_login_count
    assert statistics.median(monitor.session_counts) <= 80


async def test_rolling_deploy_that_doubles_processes_fails_no_request(fleet, monitor, shop):
    old, new = (fleet.start_workers(4, shop(max_size=6, budget=16)) for _ in range(2))
    start_load(old, threads=6, sql=SHORT)
    await await_until(lambda: list(monitor.count_sessions().values()) == [4] * 4, timeout=30)
    start_load(new, threads=6, sql=SHORT)
    await await_until(lambda: list(monitor.count_sessions().values()) == [2] * 8, timeout=30)
    reports = stop_load(old)
    for worker in old:
        worker.kill()
    await await_until(lambda: list(monitor.count_sessions().values()) == [4] * 4, timeout=30)
    assert not list_errors(reports + stop_load(new))
    assert statistics.median(monitor.session_counts) <= 16


async def test_share_of_process_killed_during_query_is_reused(fleet, monitor, shop):
    victim, survivor = fleet.start_workers(2, shop(max_size=6, budget=6))
    start_load([victim], threads=3, sql=ENDLESS)
    await await_until(lambda: list(monitor.count_sessions(BUSY).values()) == [3], timeout=30)
    start_load([survivor], threads=6, sql=SHORT)
    await await_until(lambda: list(monitor.count_sessions(BUSY).values()) == [3, 3], timeout=10)
    victim.kill()
    killed_at = monotonic()
    await await_until(lambda: list(monitor.count_sessions(BUSY).values()) == [6], timeout=20)
    assert monotonic() - killed_at < 10  # long before its queries would have ended
    assert not list_errors(stop_load([survivor]))


FORKS = """
import json, os, sys
from poolwarden import Pool, PoolExhausted

pool = Pool(sys.argv[1], max_size=3, budget=3, timeout=20, multiplex=False)
held = pool.acquire()
if os.fork() == 0:
    mine = [pool.acquire(), pool.acquire()]
    try:
        pool.acquire(timeout=0.6)
    except PoolExhausted as error:
        print(json.dumps(str(error)), flush=True)
    os._exit(0)
os.wait()
later = [pool.acquire(), pool.acquire()]
print(json.dumps(held.execute("SELECT 1").fetchone()))
"""


def test_forked_child_is_separate_member_and_parent_keeps_share(pg_url):
    done = subprocess.run(
        [sys.executable, "-c", FORKS, pg_url], capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0, done.stderr
    refusal, row = map(json.loads, done.stdout.splitlines())
    assert "this process holds 2 (max_size 3); 1 other holds 1" in refusal
    assert row == [1]
