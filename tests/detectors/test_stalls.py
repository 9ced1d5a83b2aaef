"""A stall of the process is reported as such, with the function that causes it."""

import asyncio
import threading
import time

import pytest

from harness.waiting import await_until, wait_until
from poolwarden import Pool, PoolExhausted
from poolwarden.core.statistics import LONGEST_WINDOW
from tests.detectors.helpers import PIN, expect_async_refusal, expect_refusal, find_line


async def block_event_loop():
    while True:
        time.sleep(0.15)  # line: blocker
        await asyncio.sleep(0)


async def run_queries(conn):
    while True:
        await conn.execute("SELECT 1")


async def test_blocked_event_loop_names_blocking_line_and_records_lag(make_async_pool):
    pool = await make_async_pool()
    async with pool.acquire() as conn:
        await conn.execute(PIN)
        tasks = [asyncio.create_task(each) for each in (run_queries(conn), block_event_loop())]
        error = await asyncio.create_task(expect_async_refusal(pool, 0.8))
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    [finding] = error.diagnosis.findings
    assert (finding.cause, finding.variant) == ("process_stalled", "event_loop")
    assert finding.site.endswith(find_line("blocker")) and "EXPLAIN" not in str(error)
    counters = pool.snapshot().counters
    assert counters.lag.sum >= 0.1 and counters.timeouts == {"process_stalled": 1}


async def test_slow_query_that_outlasts_one_stall_remains_slow_query(make_async_pool):
    pool = await make_async_pool()
    task = asyncio.create_task(pool.query("SELECT pg_sleep(20)"))
    await await_until(lambda: any((h.running or 0) > 0.3 for h in pool.snapshot().holders))
    asyncio.get_running_loop().call_later(0.05, time.sleep, 0.4)
    error = await expect_async_refusal(pool, 0.5)
    task.cancel()
    assert error.diagnosis.cause == "slow_query"


async def test_blocking_checkout_on_event_loop_is_named(anyio_backend, make_pool, pg_url):
    pool, acquired = make_pool(pg_url), asyncio.Event()

    async def hold_connection():
        with pool.acquire() as conn:
            conn.execute(PIN)
            acquired.set()
            await asyncio.sleep(0.05)

    task = asyncio.create_task(hold_connection())
    await acquired.wait()
    with pytest.raises(PoolExhausted) as caught:
        pool.acquire(timeout=0.3)  # line: checkout
    await task
    [finding] = caught.value.diagnosis.findings
    assert (finding.cause, finding.variant) == ("process_stalled", "blocking_checkout")
    assert finding.site.endswith(find_line("checkout"))


def compute_digits(over):
    while not over.is_set():
        for number in range(100_000):
            number *= number


@pytest.mark.parametrize(
    ("sql", "expected"), [("SELECT 1", "process_stalled"), ("SELECT pg_sleep(20)", "slow_query")]
)
def test_gil_contention_explains_only_statements_that_it_delays(
    make_pool, start, over, pg_url, sql, expected
):
    pool, is_pinned = make_pool(pg_url), threading.Event()

    def run_statements():
        with pool.acquire() as conn:
            conn.execute(PIN)
            is_pinned.set()
            while not over.is_set():
                conn.execute(sql)

    start(run_statements)
    wait_until(is_pinned.is_set)
    start(compute_digits, over, count=2)
    error = expect_refusal(pool, 1.5)
    over.set()
    assert error.diagnosis.cause == expected, error
    assert ("in compute_digits()" in str(error)) == (expected == "process_stalled")


def test_sampler_starts_with_waiter_and_exits_on_close(pg_url, start):
    def has_sampler():
        return any(thread.name == "poolwarden sampled sampler" for thread in threading.enumerate())

    with Pool(pg_url, name="sampled", max_size=1) as pool, pool.acquire() as conn:
        conn.execute(PIN)
        wait_until(lambda: pool.snapshot().counters.lag.count)
        assert not has_sampler()
        start(pool.acquire)
        wait_until(has_sampler)
    wait_until(lambda: not has_sampler())


async def test_samples_older_than_any_window_are_discarded(make_async_pool):
    pool = await make_async_pool()
    samples = pool._runtime.exhaustion_detector.stall_monitor._gil_waits
    samples.append(expired := (time.monotonic() - LONGEST_WINDOW - 1, 0.0))
    async with pool.acquire() as conn:
        await conn.execute(PIN)
        waiter = asyncio.create_task(pool.query("SELECT 1"))
        await await_until(lambda: expired not in samples.copy())
    assert await waiter == [(1,)] and samples
