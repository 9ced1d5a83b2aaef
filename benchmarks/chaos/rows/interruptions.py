"""Signals, cancellation, forks and gevent."""

import asyncio
import gc
import os
import signal
import sys
import time
from contextlib import suppress
from random import Random

from benchmarks.chaos.cell import OTHER_BACKENDS, register_row
from harness.runtimes import ASYNCIO, THREADS

SLEEPING = f"SELECT count(*) {OTHER_BACKENDS} AND wait_event = 'PgSleep'"


def build_runtime_filter(runtime):
    return lambda kind: kind.runtime is runtime


@register_row(
    "B8", "300 `KeyboardInterrupt`s at random moments", applies_to=build_runtime_filter(THREADS)
)
async def raise_interrupts(cell):
    pool, generator = await cell.open_pool(), Random(8)
    armed, wrong_count = False, 0

    def interrupt(*_):
        if armed:
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    sys.unraisablehook = lambda _: None  # some land in a finalizer
    cell.set_timeout(15)
    for _ in range(300):
        with suppress(KeyboardInterrupt, Exception):
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, generator.uniform(1e-5, 1e-3))
                for n in range(20):
                    with pool.open_block() as conn:
                        if n % 2:
                            wrong_count += await pool.run(conn, f"SELECT {n}") != n
            finally:
                armed = False
    gc.collect()
    capacity = await cell.measure_capacity(pool)
    return (
        capacity == 5 and not wrong_count,
        f"{capacity} of 5 left" + f"; {wrong_count} wrong results" * bool(wrong_count),
    )


@register_row(
    "B9",
    "500 tasks are cancelled at random moments, and one mid-query",
    applies_to=build_runtime_filter(ASYNCIO),
)
async def cancel_tasks(cell):
    pool, generator = await cell.open_pool(), Random(9)
    swallowed = 0

    async def cancel_after(seconds, sql):
        nonlocal swallowed
        task = asyncio.create_task(pool.request(sql))
        await asyncio.sleep(seconds)
        if task.cancel():
            await asyncio.wait([task])
            swallowed += not task.cancelled()

    for _ in range(50):
        delays = [generator.uniform(0, 0.006) for _ in range(10)]
        await cell.gather(cancel_after(delay, "SELECT pg_sleep(0.002)") for delay in delays)
    await cell.measure_capacity(pool)
    await cancel_after(0.5, "SELECT pg_sleep(20)")
    stopped = await cell.runtime.wait_until(lambda: not cell.run_as_admin(SLEEPING), timeout=2)
    capacity = await cell.measure_capacity(pool)
    query = "query stopped" if stopped else "query runs on"
    text = f"{capacity} of 5 left; {query}" + f"; {swallowed} swallowed" * bool(swallowed)
    return capacity == 5 and stopped and not swallowed, text


@register_row("B10", "A used pool is forked")
async def fork_pool(cell):
    pool = await cell.open_pool(size=1)
    backend = "SELECT pg_backend_pid()"
    parent_backend = await pool.request(backend)
    read_descriptor, write_descriptor = os.pipe()

    async def run_child():
        result, _ = await cell.time_call(pool.request(backend))
        report = str(result) if isinstance(result, int) else type(result).__name__
        os.write(write_descriptor, report.encode())
        os._exit(0)

    if (pid := os.fork()) == 0:
        try:
            signal.alarm(5)
            cell.runtime.run(run_child())
        finally:
            os._exit(1)
    os.close(write_descriptor)
    os.waitpid(pid, 0)
    result = os.read(read_descriptor, 100).decode()
    if result == str(parent_backend):
        return False, "the child uses the parent's connection"
    if not result.isdigit():
        return False, f"the child gets `{result}`" if result else "the child hangs for 5 s"
    untouched = (await cell.time_call(pool.request(backend)))[0] == parent_backend
    return untouched, "each has its own" if untouched else "the parent's connection is lost"


@register_row(
    "B11", "gevent, patched late, times out in mid-read", applies_to=build_runtime_filter(THREADS)
)
async def time_out_greenlet(cell):
    import gevent.monkey

    gevent.monkey.patch_all()
    pool = await cell.open_pool(size=1)
    started_at = time.monotonic()
    with suppress(Exception), gevent.Timeout(0.1, False):
        await pool.request("SELECT 'theirs' FROM pg_sleep(3)")
    if time.monotonic() - started_at >= 3:
        return False, "the query blocks every greenlet"
    result, _ = await cell.time_call(pool.request("SELECT 'mine'"))
    return result == "mine", "the next request is " + ("right" if result == "mine" else "wrong")
