"""What 4,000 timeouts in two minutes cost, and how late each is raised."""

import argparse
import asyncio
import logging.handlers
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from itertools import product
from unittest import mock
from urllib.parse import urlsplit

from benchmarks.incidents.induce import silence_logs
from harness.postgres import Postgres
from harness.relay import Relay
from poolwarden import AsyncPool, Pool, PoolExhausted
from poolwarden.detectors.exhaustion import ExhaustionDetector

TIMEOUTS, SIZE, TIMEOUT = 4000, 10, 1.0
MAX_DELAY = 0.25


async def _run_storm(url, runtime, seconds, on_full):
    """By how much each timeout was late. Slow SQL fills the pool, so the server is asked too."""
    kind = Pool if runtime == "threads" else AsyncPool
    pool = kind(url, min_size=SIZE, max_size=SIZE, timeout=TIMEOUT, statement_timeout=600)
    threads, delays = ThreadPoolExecutor(500), []

    def call(function, *args):
        if kind is Pool:
            return asyncio.wrap_future(threads.submit(function, *args))
        return asyncio.ensure_future(function(*args))

    def request():
        due = time.monotonic() + TIMEOUT
        with suppress(PoolExhausted):
            pool.acquire()
        delays.append(time.monotonic() - due)

    async def async_request():
        due = time.monotonic() + TIMEOUT
        with suppress(PoolExhausted):
            await pool.acquire()
        delays.append(time.monotonic() - due)

    await call(pool.open, 30)
    holders = [call(pool.query, "SELECT pg_sleep(500)") for _ in range(SIZE)]
    while sum((holder.running or 0) > 0.2 for holder in pool.snapshot().holders) < SIZE:
        await asyncio.sleep(0.01)
    on_full()
    began, requests = time.monotonic(), []
    for number in range(TIMEOUTS):
        await asyncio.sleep(began + seconds * number / TIMEOUTS - time.monotonic())
        requests.append(call(request if kind is Pool else async_request))
    await asyncio.gather(*requests)
    counted = pool.snapshot().counters.timeouts
    await asyncio.gather(call(pool.close, 0), *holders, return_exceptions=True)
    if counted != {"slow_query": TIMEOUTS}:
        raise AssertionError(f"the storm was not as planned: {counted}")
    return sorted(delays)


def measure(url, runtime, server, seconds):
    log = logging.handlers.BufferingHandler(10 * TIMEOUTS)
    logging.getLogger("poolwarden").addHandler(log)
    spy = mock.patch.object(
        ExhaustionDetector,
        "collect_evidence",
        autospec=True,
        side_effect=ExhaustionDetector.collect_evidence,
    )
    with Relay(urlsplit(url).port) as relay, spy as diagnoses:
        on_full = relay.stall if server == "silent" else lambda: None
        delays = asyncio.run(_run_storm(relay.route(url), runtime, seconds, on_full))
    return diagnoses.call_count, len(log.buffer), delays[TIMEOUTS * 99 // 100], delays[-1]


def measure_stalls(seconds):
    """The most by which a plain sleep overruns meanwhile: the machine's part in any delay."""
    end, worst = time.monotonic() + seconds, 0.0
    while (began := time.monotonic()) < end:
        time.sleep(0.01)
        worst = max(worst, time.monotonic() - began - 0.01)
    return worst


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.incidents.storm", description=__doc__)
    parser.add_argument("--seconds", type=float, default=120)
    seconds = parser.parse_args().seconds
    cases = list(product(["threads", "asyncio"], ["answers", "silent"]))
    with Postgres() as server, ProcessPoolExecutor(len(cases), initializer=silence_logs) as workers:
        jobs = [workers.submit(measure, server.url(), *case, seconds) for case in cases]
        stall = measure_stalls(seconds + 3)
        results = [job.result() for job in jobs]
    print("| Runtime | Server | Diagnoses | Log records | Delay, p99 | Longest |")
    print("|---" * 6 + "|")
    for case, (diagnoses, records, p99, longest) in zip(cases, results, strict=True):
        figures = diagnoses, records, f"{p99 * 1000:.0f} ms", f"{longest * 1000:.0f} ms"
        print(f"| {' | '.join(map(str, (*case, *figures)))} |")
    print(f"\nThe longest delay of a plain sleep meanwhile: {stall * 1000:.0f} ms")
    return any(longest > MAX_DELAY for *_, longest in results)


if __name__ == "__main__":
    sys.exit(main())
