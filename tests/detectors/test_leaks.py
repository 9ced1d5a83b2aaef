"""Dropped proxies are reclaimed, referenced ones are reported, and none in use is reclaimed."""

import asyncio
import contextlib
import gc
import logging
import queue
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.waiting import wait_until
from poolwarden import PoolExhausted
from poolwarden.detectors.stalls import StallMonitor
from tests.detectors.helpers import expect_async_refusal, expect_refusal, find_line


@pytest.fixture
def no_automatic_collection():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def full_collections(no_automatic_collection):
    """The full collections that have run since the test began."""
    collections = []

    def record_collection(phase, info):
        if phase == "stop" and info["generation"] == 2:
            collections.append(info)

    gc.callbacks.append(record_collection)
    yield collections
    gc.callbacks.remove(record_collection)


def leak_in_old_cycle(pool):
    cycle = [pool.acquire()]
    cycle.append(cycle)
    gc.collect()  # promotes the cycle, so only a full collection frees it


def hold_in_thread_local(pool, seconds):
    """No variable refers to the proxy, so the stack does not prove that it is reachable."""
    state = threading.local()
    state.conn = pool.acquire()
    time.sleep(seconds)
    pool.release(state.conn)


def test_stack_sample_does_not_keep_dropped_proxy_alive(make_pool, no_automatic_collection):
    pool = make_pool()
    monitor = StallMonitor(pool._runtime)

    def drop_proxy_after_sample():
        conn = pool.acquire()
        monitor._sample_threads(time.monotonic())
        return weakref.ref(conn)

    with ThreadPoolExecutor(1) as executor:
        proxy_ref = executor.submit(drop_proxy_after_sample).result()
    wait_until(lambda: proxy_ref() is None, timeout=10)


def test_normal_releases_cause_no_full_collection(make_pool, start, full_collections):
    pool = make_pool(size=2, timeout=30)
    for thread in start(hold_in_thread_local, pool, 0.2, count=10):
        thread.join(30)
    assert pool.snapshot().counters.checkouts == 10
    assert full_collections == []


def test_timeouts_behind_normal_holds_cause_no_full_collection(make_pool, start, full_collections):
    pool = make_pool()
    hold_in_thread_local(pool, 0.8)
    [thread] = start(hold_in_thread_local, pool, 0.8)
    wait_until(lambda: pool.snapshot().in_use)
    expect_refusal(pool, timeout=0.2)
    thread.join(30)
    assert full_collections == []


def test_running_holder_past_leak_threshold_causes_no_full_collection(make_pool, full_collections):
    pool, state = make_pool(leak_threshold=0.1), threading.local()
    state.conn = pool.acquire()
    wait_until(lambda: pool.snapshot().counters.leaks)
    assert full_collections == []


def test_old_cycle_is_reclaimed_before_waiter_times_out(make_pool, no_automatic_collection):
    pool = make_pool(timeout=3)
    leak_in_old_cycle(pool)
    assert pool.query("SELECT 1") == [(1,)]


def test_old_cycle_is_reclaimed_when_requests_never_wait(make_pool, no_automatic_collection):
    pool = make_pool(timeout=1, max_waiting=0)
    leak_in_old_cycle(pool)

    def try_query():
        with contextlib.suppress(PoolExhausted):
            return pool.query("SELECT 1")

    assert wait_until(try_query, timeout=20) == [(1,)]


def test_old_cycle_is_reclaimed_at_leak_threshold(make_pool, no_automatic_collection):
    pool = make_pool(leak_threshold=1)
    leak_in_old_cycle(pool)
    wait_until(lambda: pool.snapshot().idle)
    assert pool.snapshot().counters.leaks == 1


def test_dropped_proxy_is_rolled_back_reclaimed_and_reported(make_pool, pg_url, admin, log):
    admin.execute("CREATE TABLE items (id int)")
    pool = make_pool(pg_url, name="watched")

    def leak_connection():
        conn = pool.acquire()  # line: dropped
        conn.execute("BEGIN")
        conn.execute("INSERT INTO items VALUES (1)")

    leak_connection()
    assert pool.query("SELECT * FROM items") == []
    [message] = wait_until(lambda: log)
    assert find_line("dropped") in message and "rolled back" in message
    assert pool.snapshot().counters.leaks == 1


def test_proxy_in_cycle_is_reclaimed_before_waiter_times_out(make_pool, no_automatic_collection):
    pool = make_pool()

    def leak_connection():
        cycle = [pool.acquire()]
        cycle.append(cycle)

    for _ in range(3):
        leak_connection()
    assert pool.query("SELECT 1") == [(1,)]


def test_proxy_that_becomes_garbage_after_collection_is_reclaimed(
    make_pool, no_automatic_collection
):
    pool, kept = make_pool(), []

    def leak_connection():
        kept.append(cycle := [pool.acquire()])
        cycle.append(cycle)

    leak_connection()
    assert expect_refusal(pool).diagnosis.cause == "leak"
    kept.clear()
    with pool.acquire(timeout=60):  # a full collection is rare in a large process
        assert pool.snapshot().counters.leaks == 1


async def test_failed_task_does_not_retain_connection(make_async_pool, no_automatic_collection):
    pool = await make_async_pool(size=2)

    async def leak_connection():
        conn = await pool.acquire()
        await conn.execute("SELECT 1 / 0")
        await pool.release(conn)

    for _ in range(5):
        asyncio.ensure_future(leak_connection()).add_done_callback(asyncio.Task.exception)
    await asyncio.sleep(0)
    async with pool.acquire(timeout=30), pool.acquire(timeout=30):
        assert pool.snapshot().counters.leaks == 5


def test_live_cursor_retains_checkout_and_is_not_leak(make_pool, start):
    pool = make_pool()

    def rows():
        return pool.acquire().execute("SELECT 1 UNION SELECT 2")

    cursor = rows()
    gc.collect()
    assert pool.diagnose().cause != "leak"
    assert expect_refusal(pool).diagnosis.cause != "leak"
    assert cursor.fetchall() == [(1,), (2,)]
    del cursor
    assert pool.query("SELECT 3") == [(3,)]


def test_referenced_proxy_is_diagnosed_as_leak_and_not_reclaimed(make_pool):
    pool, kept = make_pool(), []

    def leak_connection():
        kept.append(pool.acquire())  # line: kept

    leak_connection()
    assert pool.diagnose().cause == "leak"
    diagnosis = expect_refusal(pool).diagnosis
    assert diagnosis.cause == "leak" and diagnosis.holders[0].site.endswith(find_line("kept"))
    assert kept[0].execute("SELECT 1").fetchall() == [(1,)]


def test_leak_is_diagnosed_while_worker_reruns_same_function(make_pool, start, over):
    pool, kept = make_pool(size=3), []

    def handle(last):
        conn = pool.acquire()
        if last:
            over.wait()
        kept.append(conn)

    start(lambda: [handle(last) for last in (False, False, True)])
    wait_until(lambda: pool.snapshot().in_use == 3)
    assert [f.cause for f in expect_refusal(pool).diagnosis.findings] == ["leak", "held_idle"]


def test_connection_passed_to_another_thread_is_not_leak(make_pool, start, over):
    pool, inbox, working = make_pool(), queue.SimpleQueue(), threading.Event()

    def worker():
        job = inbox.get()
        working.set()
        over.wait()  # line: worker
        job.conn.close()

    class Job:
        __slots__ = ("conn",)

    def submit():
        job = Job()
        job.conn = pool.acquire()
        inbox.put(job)

    start(worker)
    submit()
    working.wait(10)
    error = expect_refusal(pool)
    assert error.diagnosis.cause == "held_idle" and find_line("worker") in str(error)


def test_connections_in_local_list_are_not_leaks(make_pool, start, over):
    pool = make_pool(size=3)

    def fan_out():
        conns = [pool.acquire() for _ in range(3)]
        over.wait()
        for conn in conns:
            conn.close()

    start(fan_out)
    wait_until(lambda: pool.snapshot().in_use == 3)
    assert [f.cause for f in expect_refusal(pool).diagnosis.findings] == ["held_idle"]


async def test_connection_passed_to_another_task_is_not_leak(make_async_pool):
    pool = await make_async_pool()

    async def work(conn):
        await asyncio.sleep(60)  # line: task

    async def submit():
        return asyncio.ensure_future(work(await pool.acquire()))

    task = await asyncio.ensure_future(submit())
    error = await expect_async_refusal(pool)
    task.cancel()
    assert error.diagnosis.cause == "held_idle" and find_line("task") in str(error)


def test_diagnosis_retains_no_proxy_or_frame(make_pool, start, no_automatic_collection):
    pool, finish = make_pool(), threading.Event()

    def leak_connection():
        conn = pool.acquire()
        finish.wait()
        conn.execute("SELECT 1")

    [thread] = start(leak_connection)
    wait_until(lambda: pool.snapshot().in_use)
    kept = expect_refusal(pool), pool.diagnose(), pool.snapshot()
    finish.set()
    thread.join()
    wait_until(lambda: pool.snapshot().idle)  # nobody waits, so no collection is made
    assert kept[0].diagnosis.cause == "held_idle"


def test_long_hold_is_logged_once_with_stack_and_again_on_release(make_pool, log):
    pool = make_pool(name="watched", leak_threshold=0.1)

    def connect():
        return pool.acquire()  # line: helper

    def pay():
        with connect() as conn:  # line: long
            conn.execute("SELECT 'card number'")
            wait_until(lambda: log)
            time.sleep(0.3)

    pay()  # line: caller
    wait_until(lambda: len(log) > 1)
    report, release = log
    assert all(find_line(name) in report for name in ("helper", "long", "caller")), report
    assert "now at" in report and "SELECT ?" in report and "card" not in report
    assert "come back" in release and find_line("long") in release


def test_leak_records_are_rate_limited_and_all_leaks_are_counted(make_pool, log):
    pool = make_pool(name="watched", size=10)
    for _ in range(300):
        pool.acquire()
    wait_until(lambda: pool.snapshot().counters.leaks == 300)
    pool.close()
    wait_until(lambda: any("297 more" in message for message in log))
    assert len(log) == 4


def test_long_hold_records_are_rate_limited(make_pool, log):
    pool = make_pool(name="watched", size=20, leak_threshold=0.05)
    conns = [pool.acquire() for _ in range(20)]
    wait_until(lambda: pool.snapshot().counters.leaks == 20)
    for conn in conns:
        conn.close()
    wait_until(lambda: sum("come back" in message for message in log) == 3)
    assert len(log) == 6


@pytest.mark.parametrize("fault", ["raises", "hangs"])
def test_broken_log_handler_does_not_affect_checkouts(make_pool, over, fault):
    called = threading.Event()

    class Broken(logging.Handler):
        def handle(self, record):
            called.set()
            if fault == "hangs":
                over.wait()
            raise OSError("disk full")

    pool, handler = make_pool(), Broken()
    logging.getLogger("poolwarden").addHandler(handler)
    try:
        for _ in range(3):
            pool.acquire().execute("BEGIN")
        assert called.wait(10)
        with pool.acquire(), pytest.raises(PoolExhausted):
            pool.acquire()
    finally:
        logging.getLogger("poolwarden").removeHandler(handler)
