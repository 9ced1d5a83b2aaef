"""What an error carries, what a storm of them costs, and what the log says."""

import asyncio
import json
import pickle
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.waiting import wait_until
from poolwarden import ConnectFailed, Lane, Pool, PoolExhausted
from poolwarden.core.lanes import Waiter
from poolwarden.detectors import holders
from poolwarden.detectors.diagnosis_cache import DiagnosisCache
from poolwarden.detectors.exhaustion import ExhaustionDetector
from tests.detectors.helpers import (
    expect_async_refusal,
    expect_refusal,
    find_line,
    wait_for_running,
)


def pay(pool, over, sql="SELECT 1", params=()):
    with pool.transaction(read_only=True) as conn:  # line: pay
        conn.execute(sql, params)
        over.wait()  # line: call


def test_error_can_be_pickled_and_its_diagnosis_is_json(make_pool, start, over):
    pool = make_pool()
    start(pay, pool, over)
    wait_until(lambda: pool.snapshot().in_use)
    error = expect_refusal(pool)
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.diagnosis) == (PoolExhausted, str(error), error.diagnosis)
    found = json.loads(json.dumps(error.diagnosis.to_dict(), allow_nan=False))
    assert found["cause"] == "held_idle"
    [holder] = found["holders"]
    assert holder["site"].endswith(find_line("pay")) and holder["statement"] == "SELECT ?"
    assert holder["now_at"].endswith(f"{find_line('call')} in pay() -> threading.Event.wait")
    assert holder["in_transaction"] and holder["held"] >= 0.3


def test_no_literal_parameter_or_password_is_ever_shown(make_pool, start, over, postgres, log):
    url = postgres.url(user=postgres.create_role(password="hunter2"), password="hunter2")
    pool = make_pool(url, size=2, name="watched", leak_threshold=0.2, multiplex=False)
    start(pay, pool, over, "SELECT 'hunter2', $$hunter2$$, %s /* hunter2 */", ["hunter2"])
    start(pool.query, "SELECT pg_sleep(60), E'\\'hunter2' -- hunter2")
    wait_for_running(pool, 1)
    error = expect_refusal(pool)
    wait_until(lambda: len(log) >= 2)
    with pytest.raises(ConnectFailed) as rejected:
        Pool(url.replace("hunter2", "hunter2x")).open()
    shown = [error, error.diagnosis.to_dict(), pool.snapshot(), log, rejected.value]
    assert "pg_sleep(?)" in str(error)
    assert "hunter2" not in repr(shown) + str(pickle.dumps(rejected.value))


def test_server_full_compares_limit_with_max_size(make_pool, postgres):
    url = postgres.url(user=postgres.create_role(connection_limit=5))
    make_pool(url, size=2), make_pool(url, size=2)
    pool = make_pool(url, size=1, max_size=2, multiplex=False)
    with pool.acquire():
        error = expect_refusal(pool)
    assert error.diagnosis.cause == "server_full"
    assert "the limit is 5 (the role's CONNECTION LIMIT)" in str(error)
    assert "room for 2 instances x max_size 2" in str(error) and "5 were in use" in str(error)


def test_lane_diagnosis_lists_only_competing_holders(make_pool, start, over):
    pool = make_pool(size=2, lanes={"api": Lane(reserved=1), "batch": Lane(max_size=1)})
    kept = []
    (lambda: kept.append(pool.lane("api").acquire()))()
    start(pay, pool.lane("batch"), over)
    wait_until(lambda: pool.snapshot().in_use == 2)
    error = expect_refusal(pool.lane("batch"))
    assert [finding.cause for finding in error.diagnosis.findings] == ["held_idle"]
    assert error.diagnosis.lane == "batch" and "lane 'batch'" in str(error)
    assert pool.snapshot().lanes["batch"].timeouts == {"held_idle": 1}


@pytest.fixture
def diagnoses(monkeypatch):
    made, evidence = [], ExhaustionDetector.collect_evidence
    monkeypatch.setattr(
        ExhaustionDetector, "collect_evidence", lambda *args: made.append(1) or evidence(*args)
    )
    return made


async def test_timeout_storm_computes_few_diagnoses_and_logs_two_records(
    make_async_pool, diagnoses, log
):
    pool, errors = await make_async_pool(size=2, name="watched"), []
    slow = [asyncio.ensure_future(pool.query("SELECT pg_sleep(25)")) for _ in range(2)]
    await asyncio.sleep(0.2)
    while len(errors) < 4000 or not log:
        errors += await asyncio.gather(*(expect_async_refusal(pool, 0.1) for _ in range(150)))
    assert {error.diagnosis.cause for error in errors} == {"slow_query"}
    assert pool.snapshot().counters.timeouts == {"slow_query": len(errors)}
    assert len(diagnoses) <= 10
    for task in slow:
        task.cancel()
    async with asyncio.timeout(20):
        while len(log) < 2:
            await asyncio.sleep(0.05)
    warning, recovery = log
    assert "exhausted for" in warning and "pg_sleep(?)" in warning
    assert "recovered after" in recovery


def test_concurrent_timeouts_share_one_slow_diagnosis(make_pool, start, over, monkeypatch):
    pool, calls, errors = make_pool(), [], []
    collect_evidence = ExhaustionDetector.collect_evidence

    def collect_slowly(detector, lane=None, since=None):
        if lane is not None:  # for an error
            calls.append(lane)
            over.wait(0.8)
        return collect_evidence(detector, lane, since)

    monkeypatch.setattr(ExhaustionDetector, "collect_evidence", collect_slowly)
    start(pay, pool, over)
    wait_until(lambda: pool.snapshot().in_use)
    for timeout in (0.1, 0.2, 0.7):
        start(lambda timeout: errors.append(expect_refusal(pool, timeout)), timeout, count=5)
    wait_until(lambda: len(errors) == 15)
    assert len(calls) == 1 and {error.diagnosis.cause for error in errors} == {"held_idle"}


def test_cache_ttl_grows_during_timeout_storm(make_pool):
    pool = make_pool()
    engine, began = pool._runtime, time.monotonic() + 10
    cases, lane = DiagnosisCache(engine), engine.state_machine.lanes["default"]
    with pool.acquire(), engine.lock:
        times = (began + 120 * number / 4000 for number in range(4000))
        new = []
        for now in times:
            cached, is_new = cases.get_entry(Waiter(lane, now - 1, now), now)
            cached.ready.set()
            new.append(is_new)
    assert 5 <= sum(new) <= 15


def test_cached_diagnosis_is_invalidated_when_cause_changes(make_pool, start, over):
    pool, paid, kept, errors = make_pool(), threading.Event(), [], []

    def provoke_timeouts():
        while not over.is_set():
            errors.append(expect_refusal(pool, 0.12))

    start(pay, pool, paid)
    wait_until(lambda: pool.snapshot().in_use)
    start(lambda: kept.append(pool.acquire(timeout=60)))
    wait_until(lambda: pool.snapshot().waiting)
    start(provoke_timeouts, count=8)
    time.sleep(2.3)  # by now a diagnosis keeps for two seconds
    assert errors[-1].diagnosis.cause == "held_idle"
    paid.set()
    wait_until(lambda: kept)
    before = len(errors)
    wait_until(lambda: len(errors) >= before + 8 * 7)
    assert errors[-1].diagnosis.cause == "leak"
    over.set()
    wait_until(
        lambda: not pool.snapshot().waiting
    )  # or one may be served as the test is cleared away


def test_isolated_timeouts_are_diagnosed_separately(make_pool):
    pool, kept = make_pool(), []
    conn = pool.acquire()
    assert expect_refusal(pool, 0.06).diagnosis.cause == "deadlock"
    conn.close()
    (lambda: kept.append(pool.acquire()))()
    assert expect_refusal(pool, 0.06).diagnosis.cause == "leak"


def test_diagnosis_that_races_with_returns_neither_fails_nor_finds_a_leak(make_pool, start, over):
    pool = make_pool(size=3)

    def connect():
        return pool.acquire()

    def work():
        while not over.is_set():
            connect().close()
            with pool.transaction(read_only=True) as conn:
                conn.execute("PRAGMA cache_size = 10" if time.time_ns() % 7 == 0 else "SELECT 1")
            pool.query("SELECT 1")

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        threads, deadline = start(work, count=5), time.monotonic() + 1.5
        while time.monotonic() < deadline:
            pool.snapshot()
            holders = pool.diagnose().holders
            assert not [holder for holder in holders if holder.abandoned or holder.waiting_at]
    finally:
        sys.setswitchinterval(interval)
    assert all(thread.is_alive() for thread in threads)
    assert pool.snapshot().counters.leaks == 0


async def test_pool_of_tasks_can_be_examined_from_another_thread(make_async_pool):
    pool = await make_async_pool()
    async with pool.acquire():
        with ThreadPoolExecutor() as watcher:
            collect = pool._runtime.exhaustion_detector.collect_evidence
            evidence = watcher.submit(collect).result()  # line: awaits
    assert find_line("awaits") in evidence.holders[0].now_at


async def test_diagnosis_reads_only_a_sample_of_many_long_statements(make_async_pool, monkeypatch):
    pool = await make_async_pool(size=10, timeout=30)
    padding = "x" * 20_000
    await asyncio.gather(*(pool.query(f"SELECT pg_sleep(0.11), '{n}{padding}'") for n in range(50)))
    read = []
    monkeypatch.setattr(holders, "redact_sql", lambda sql, dialect: read.append(sql) or "SELECT ?")
    evidence = pool._runtime.exhaustion_detector.collect_evidence(pool._lane, time.monotonic() - 10)
    assert len(read) <= 10 < len(evidence.holders)
    assert evidence.holders[0].statement == "SELECT ?"
