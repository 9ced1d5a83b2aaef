"""10,000 checkouts that read once and stay referenced, on a pool of 10."""

import gc
import inspect
import logging
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from logging.handlers import BufferingHandler

import psycopg_pool

from benchmarks.speed import workload
from benchmarks.speed.measure import Check, register_measurement
from benchmarks.speed.workload import SELECT
from poolwarden import PoolExhausted

LEAK_COUNT, TRACED_COUNT, POOL_SIZE, QUERY_COUNT = 10_000, 1000, 10, 50
MAX_BYTES_PER_LEAK = 10_000
LEAK_THRESHOLD = 1  # seconds, since the default of 30 would outlast the row


def leak_connections(acquire, leaked: list, total: int) -> None:
    """Leak until `leaked` has `total` connections, or the pool is exhausted."""
    with suppress(PoolExhausted, psycopg_pool.PoolTimeout):
        while len(leaked) < total:
            leaked.append(conn := acquire())
            conn.execute(SELECT, [7])


def get_leaking_location() -> str:
    lines, first_number = inspect.getsourcelines(leak_connections)
    offset = next(index for index, line in enumerate(lines) if "acquire()" in line)
    return f"leaks.py:{first_number + offset}"


def count_leaks_until_stock_is_exhausted(environment) -> int:
    pool, leaked = workload.open_psycopg_pool(environment, POOL_SIZE), []
    leak_connections(partial(pool.getconn, timeout=0.1), leaked, LEAK_COUNT)
    for conn in leaked:
        conn.rollback()
        pool.putconn(conn)
    return len(leaked)


@register_measurement("10,000 referenced leaks on a pool of 10")
def measure_leaks(environment):
    logger, log = logging.getLogger("poolwarden"), BufferingHandler(10 * LEAK_COUNT)
    logger.addHandler(log)
    environment.callback(logger.removeHandler, log)
    pool = workload.open_pool(environment, POOL_SIZE, leak_threshold=LEAK_THRESHOLD)
    leaked, started_at = [], time.monotonic()
    environment.callback(lambda: [pool.release(conn) for conn in leaked])
    leak_connections(pool.acquire, leaked, LEAK_COUNT - TRACED_COUNT)
    rate = len(leaked) / (time.monotonic() - started_at)
    tracemalloc.start()
    leak_connections(pool.acquire, leaked, LEAK_COUNT)
    gc.collect()
    bytes_per_leak = tracemalloc.get_traced_memory()[0] / TRACED_COUNT
    tracemalloc.stop()
    has_survived = len(leaked) == LEAK_COUNT

    with ThreadPoolExecutor(QUERY_COUNT) as executor:
        queries = [executor.submit(pool.query_one, SELECT, [7]) for _ in range(QUERY_COUNT)]
    served_count = sum(query.exception() is None for query in queries)
    measured = (
        f"{len(leaked):,} leaks at {rate:,.0f}/s, then {served_count} of {QUERY_COUNT} served"
    )
    measured += f" (stock: exhausted after {count_leaks_until_stock_is_exhausted(environment)})"
    yield Check("Service", "continues", measured, has_survived and served_count == QUERY_COUNT)

    location = get_leaking_location()
    naming_count = sum(location in record.getMessage() for record in log.buffer)
    measured = f"in {naming_count:,} of {len(log.buffer):,} records"
    yield Check("The log", "names the leaking line", measured, naming_count > 0)

    target, measured = f"under {MAX_BYTES_PER_LEAK // 1000} kB", f"{bytes_per_leak / 1000:.1f} kB"
    is_met = has_survived and bytes_per_leak < MAX_BYTES_PER_LEAK
    yield Check("Memory for each leak", target, measured, is_met)
