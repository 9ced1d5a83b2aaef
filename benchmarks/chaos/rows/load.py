"""More demand than connections."""

import asyncio
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from random import Random
from typing import Annotated, Any

from benchmarks.chaos.cell import (
    OTHER_BACKENDS,
    format_duration,
    get_cause,
    register_reference,
    register_row,
)
from benchmarks.chaos.contenders import TIMEOUT, Asyncpg, SQLAlchemy
from harness.runtimes import THREADS
from poolwarden import Lane

QUERY = "SELECT pg_sleep(0.02)"
STARTUP_DELAY = 0.5  # for threads to start in, so that the first get no extra checkouts


def compute_p99(values) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[-1]


async def send_poisson_arrivals(cell, rate: float, seconds: float, request) -> None:
    """Start `request(offset)` at Poisson times, without waiting for earlier requests."""
    generator, started_at, offset, started = Random(1), time.monotonic(), 0.0, []
    start = cell.runtime.start
    if cell.runtime is THREADS:  # reused, since waiting for a new one to start delays the next
        start = partial(ThreadPoolExecutor(5000).submit, THREADS.run)
    while (offset := offset + generator.expovariate(rate)) < seconds:
        await cell.sleep(started_at + offset - time.monotonic())
        started.append(start(request(offset)))
    for error in await cell.runtime.join(started):
        if error:
            raise error


async def run_workers(cell, pool, workers: int, seconds: float, sql: str = QUERY):
    """Return each worker's checkout count, and the time of each failure. Workers retry at once."""
    checkout_counts, refused_at = Counter(dict.fromkeys(range(workers), 0)), []
    start = time.monotonic() + STARTUP_DELAY
    end = start + seconds

    async def worker(n):
        await cell.sleep(start - time.monotonic())
        while time.monotonic() < end:
            if await cell.count_failures(pool, 1, sql):
                refused_at.append(time.monotonic())
                await cell.sleep(0.001)
            else:
                checkout_counts[n] += time.monotonic() < end

    await cell.gather(worker(n) for n in range(workers))
    return checkout_counts, refused_at


@register_row("L1", "Twice the capacity keeps arriving", timeout=60, concurrency=1)
async def send_overload(cell):
    pool = await cell.open_pool()
    capacity = (await run_workers(cell, pool, 10, 2))[0].total() / 2
    start, span = 3 * TIMEOUT, 5
    started_at, waits = time.monotonic(), []

    async def request(_):
        requested_at = time.monotonic()
        async with pool.checkout() as conn:
            if start <= (now := time.monotonic()) - started_at < start + span:
                waits.append(now - requested_at)
            await pool.run(conn, QUERY)

    async def try_request(offset):
        await cell.time_call(request(offset))

    await send_poisson_arrivals(cell, 2 * capacity, start + span, try_request)
    share = len(waits) / span / capacity
    text = (
        f"serves {share:.0%} of capacity; their p99 wait is {format_duration(compute_p99(waits))}"
    )
    return share >= 0.95 and compute_p99(waits) <= 0.1, text


@register_row(
    "L2",
    "A burst of 250, then 40 workers, all of which fit; then pinned holders stall the pool for 3 s",
    concurrency=4,
)
async def send_bursts(cell):
    pool = await cell.open_pool()
    refused = sum(await cell.gather(cell.count_failures(pool, 1, QUERY) for _ in range(250)))
    refused += len((await run_workers(cell, pool, 40, 3))[1])
    held = [await pool.acquire_pinned() for _ in range(5)]
    workers = cell.runtime.start(run_workers(cell, pool, 40, 3 + 6))
    await cell.sleep(STARTUP_DELAY + 3)
    for conn in held:
        await pool.release(conn)
    ended_at = time.monotonic()
    [(_, refused_at)] = await cell.runtime.join([workers])
    lasted = max(refused_at, default=ended_at) - ended_at
    after = f"refusals last {format_duration(lasted)} past" if lasted > 0 else "none after"
    return not refused and lasted <= 5, f"{refused} refused; {after} the stall"


@register_row("L3", "64 workers share 5 connections", concurrency=4)
async def measure_fairness(cell):
    checkout_counts, _ = await run_workers(
        cell, await cell.open_pool(), 64, 3, "SELECT pg_sleep(0.01)"
    )
    min_count, max_count = min(checkout_counts.values()), max(checkout_counts.values())
    return min_count >= 0.8 * max_count, f"{min_count} to {max_count} checkouts each"


@register_row(
    "L4", "50 requests of 2 ms at once; 5 idle, room for 50, connecting takes 150 ms", concurrency=1
)
async def send_spike(cell):
    relay = cell.start_relay()
    relay.connect_delay = 0.15
    pool = await cell.open_pool(relay.route(cell.url), min_size=5, size=50)
    work = (cell.count_failures(pool, 1, "SELECT pg_sleep(0.002)") for _ in range(50))
    failed = sum(await cell.gather(work))
    await cell.sleep(0.4)
    return relay.accepted <= 8 and not failed, f"{relay.accepted} connections opened in all"


@register_row(
    "L5", "12, or 24, batch workers run 15 s queries on a pool of 20", timeout=60, concurrency=2
)
async def run_batch_jobs(cell):
    """Three pools take the same API traffic at the same time: one alone, two beside batch jobs."""
    lanes = {"api": Lane(reserved=5), "batch": Lane(timeout=60)}
    pools = {n: await cell.open_pool(size=20, lanes=lanes, timeout=3) for n in (0, 12, 24)}
    slow = "SELECT pg_sleep(15)"
    jobs = [pool.lane("batch") for workers, pool in pools.items() for _ in range(workers)]
    jobs = [cell.runtime.start(cell.count_failures(job, 1, slow)) for job in jobs]
    await cell.sleep(0.5)
    times, failed, order = {n: [] for n in pools}, Counter(), Random(5)

    async def call(workers):
        api = pools[workers].lane("api")
        failures, seconds = await cell.time_call(
            cell.count_failures(api, 1, "SELECT pg_sleep(0.03)")
        )
        times[workers].append(seconds)
        failed[workers] += failures

    async def request(_):
        await cell.gather(call(workers) for workers in order.sample(list(pools), 3))

    await send_poisson_arrivals(cell, 30, 14, request)
    cell.run_as_admin(f"SELECT count(pg_terminate_backend(pid)) {OTHER_BACKENDS}")
    change = {n: compute_p99(times[n]) / compute_p99(times[0]) - 1 for n in (12, 24)}
    descriptions = [
        f"{failed[n] / len(times[n]):.0%} fail" if failed[n] else f"p99 {change[n]:+.0%}"
        for n in change
    ]
    return not failed.total() and max(
        change.values()
    ) <= 0.1, f"API {descriptions[0]}; {descriptions[1]}"


async def send_fastapi_requests(cell, has_own_dependency, is_pinned=False):
    import httpx2 as httpx
    from fastapi import Depends, FastAPI

    from poolwarden.fastapi import connection

    pool, app = await cell.open_pool(), FastAPI()

    sql = f"SELECT {'pg_backend_pid()' if is_pinned else 1} FROM pg_sleep(0.005)"

    def usual_dependency():
        with pool.open_block() as conn:
            yield conn

    dependency = connection(pool.pool) if has_own_dependency else Depends(usual_dependency)

    @app.get("/", response_model=dict[str, int])
    def route(conn: Annotated[Any, dependency]):
        return {"n": THREADS.run(pool.run(conn, sql))}

    async def send():
        transport = httpx.ASGITransport(app, raise_app_exceptions=False)
        async with httpx.AsyncClient(transport=transport, base_url="http://app") as client:
            return await asyncio.gather(*(client.get("/") for _ in range(100)))

    failed = sum(response.status_code != 200 for response in asyncio.run(send()))
    return not failed, f"{failed} of 100 fail"


@register_row(
    "L6",
    "100 requests at once to a sync FastAPI route with a `yield` dependency and a `response_model`",
    applies_to=lambda kind: kind.runtime is THREADS,
    concurrency=3,
)
async def use_yield_dependency(cell):
    return await send_fastapi_requests(cell, has_own_dependency=False)


@register_row(
    "L6P",
    "The same, with pinned holders; poolwarden uses its own dependency",
    applies_to=lambda kind: kind.runtime is THREADS,
    concurrency=3,
)
async def use_own_dependency(cell):
    return await send_fastapi_requests(cell, has_own_dependency=cell.kind.is_ours, is_pinned=True)


register_reference("L7", "30 processes of 20 connections, `max_connections = 100`", "make fleet")


@register_row(
    "L8",
    "The pool is resized 30 times, between 1 and 12, under 20 workers",
    applies_to=lambda kind: kind not in (SQLAlchemy, Asyncpg),  # they cannot be resized
    concurrency=3,
)
async def resize_pool(cell):
    pool = await cell.open_pool()
    workers = cell.runtime.start(run_workers(cell, pool, 20, 4, "SELECT pg_sleep(0.005)"))
    await cell.sleep(STARTUP_DELAY)
    for size in [1, 12, 2, 8, 3] * 6:
        await pool.resize(size)
        await cell.sleep(0.08)
    [(_, refused_at)] = await cell.runtime.join([workers])
    open_count = cell.run_as_admin(f"SELECT count(*) {OTHER_BACKENDS}")
    return (
        not refused_at and open_count == 3,
        f"{len(refused_at)} fail; {open_count} open for a size of 3",
    )


async def hold_across_call(cell, first_sql: str) -> list[Exception]:
    """Return the errors of 60 concurrent transactions that pause between two statements."""
    cell.run_as_admin("CREATE TABLE orders (id integer)")
    pool = await cell.open_pool()

    async def request():
        async with pool.transaction() as conn:
            await pool.run(conn, first_sql)
            await cell.sleep(0.3)
            await pool.run(conn, "INSERT INTO orders VALUES (1)")

    errors = list(filter(None, await cell.gather(request() for _ in range(60))))
    committed_count = cell.run_as_admin("SELECT count(*) FROM orders WHERE id = 1")
    assert committed_count == 60 - len(errors), f"{committed_count} commits, {len(errors)} errors"
    return errors


@register_row(
    "L9", "60 transactions at once read, wait 300 ms for a service, and write", concurrency=2
)
async def pause_after_read(cell):
    errors = await hold_across_call(cell, "SELECT count(*) FROM orders")
    return not errors, f"{len(errors)} of 60 fail"


@register_row("L9P", "The same, with a write first", concurrency=2)
async def pause_after_write(cell):
    errors = await hold_across_call(cell, "INSERT INTO orders VALUES (0)")
    is_explained = bool(errors) and all(
        get_cause(error) == "held_idle" and "pinned by" in str(error) for error in errors
    )
    explanation = "as `held_idle`, with what pins them" if is_explained else "unexplained"
    return is_explained, f"{len(errors)} of 60 fail, {explanation}"
