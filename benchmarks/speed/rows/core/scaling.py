"""Costs that must stay flat: memory with use, CPU while idle, a checkout as the queue grows."""

import asyncio
import gc
import time
import tracemalloc

from benchmarks.speed import workload
from benchmarks.speed.measure import (
    OURS,
    REFERENCE,
    Check,
    Contender,
    Target,
    register_comparison,
    register_measurement,
)
from benchmarks.speed.rows.core.checkout import build_async_scoped_checkouts, build_scoped_checkouts

SHORT_QUEUE = "short queue"


@register_measurement("Memory over 200,000 checkouts")
def measure_memory(environment):
    def get_traced_bytes():
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    for runtime, work in [
        ("threads", build_scoped_checkouts(workload.open_pool(environment).acquire)),
        ("asyncio", build_async_scoped_checkouts(workload.open_async_pool(environment).acquire)),
    ]:
        tracemalloc.start()
        environment.resolve(work(20_000))  # fills the bounded caches
        before = get_traced_bytes()
        environment.resolve(work(200_000))
        growth = get_traced_bytes() - before
        tracemalloc.stop()
        yield Check(runtime, "under 100 kB of growth", f"{growth / 1000:+.1f} kB", growth < 100_000)


@register_measurement("CPU of an idle pool")
def measure_idle_cpu(environment):
    async def measure_cpu_share(seconds=2):
        await asyncio.sleep(0.2)  # lets the tasks that open() started finish
        before = time.process_time()
        await asyncio.sleep(seconds)
        return (time.process_time() - before) / seconds

    for runtime, open_pool in [
        ("threads", workload.open_pool),
        ("asyncio", workload.open_async_pool),
    ]:
        pool = open_pool(environment, 10)
        environment.resolve(pool.query_one("SELECT 1"))
        share = environment.resolve(measure_cpu_share())
        environment.resolve(pool.close())
        yield Check(runtime, "under 0.1% of a core", f"{share:.3%}", share < 0.001)


def build_queued_checkouts(block, waiter_count):
    """Time `count` checkouts while `waiter_count` tasks are queued."""

    async def work(count):
        checkout_count, timestamps = 0, []

        async def worker():
            nonlocal checkout_count
            while len(timestamps) < 2:
                async with block():
                    await asyncio.sleep(0)
                    checkout_count += 1
                    if checkout_count in (2, count + 2):
                        timestamps.append(time.perf_counter())

        await asyncio.gather(*(worker() for _ in range(waiter_count + 1)))
        return timestamps[1] - timestamps[0]

    return work


@register_comparison(
    "A checkout behind 10,000 waiters",
    Target("within 50% of its cost behind 10", SHORT_QUEUE, 1 / 1.5),
    has_latency_column=False,
    round_count=4,
    setup_count=1,
    min_batch_size=10_000,
)
def compare_long_queue(environment):
    pool, semaphore = workload.open_async_pool(environment), asyncio.Semaphore()
    yield Contender(
        OURS, "poolwarden, 10,000 waiters", build_queued_checkouts(pool.acquire, 10_000)
    )
    yield Contender(SHORT_QUEUE, "poolwarden, 10 waiters", build_queued_checkouts(pool.acquire, 10))
    # What so many tasks cost the processor's caches, with no pool at all.
    for waiter_count in [10_000, 10]:
        name = f"asyncio.Semaphore, {waiter_count:,} waiters"
        yield Contender(REFERENCE, name, build_queued_checkouts(lambda: semaphore, waiter_count))
