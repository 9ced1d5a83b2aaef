"""Options and inputs that the fast paths were not written for, beside the plain case."""

import asyncio
import itertools
import logging
import socket
import time
from contextlib import nullcontext
from functools import partial

import datadog
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from prometheus_client import CollectorRegistry

from benchmarks.speed import workload
from benchmarks.speed.measure import (
    AHEAD_OF_TUNED,
    BARE,
    OURS,
    TUNED,
    Check,
    Contender,
    build_target,
    register_comparison,
    register_measurement,
)
from benchmarks.speed.rows.core.checkout import build_scoped_checkouts
from benchmarks.speed.workload import SELECT
from harness.server import HOST
from poolwarden import AsyncPool, Lane, Pool, PoolExhausted
from poolwarden.telemetry import opentelemetry, prometheus, statsd

PLAIN = "plain"
NEAR_PLAIN = build_target(0.9, PLAIN)
NEAR_BARE = build_target(0.9, BARE)


def build_queries(pool, statements=None, params=(7,)):
    statements = itertools.cycle(statements or [SELECT])

    def work(n):
        for sql in itertools.islice(statements, n):
            pool.query_one(sql, params)

    return work


def build_checkout_queries(block, statements):
    statements = itertools.cycle(statements)

    def work(n):
        for sql in itertools.islice(statements, n):
            with block() as conn:
                conn.execute(sql).fetchone()

    return work


@register_comparison("One select with lanes or a budget", NEAR_PLAIN)
def compare_options(environment):
    lanes = {"api": Lane(reserved=1, statement_timeout=5), "batch": Lane(max_size=1)}
    api = environment.enter(Pool(environment.url, max_size=3, lanes=lanes)).lane("api")
    yield Contender(OURS, "In a lane", build_queries(api))
    yield Contender(
        OURS, "Under a budget", build_queries(environment.enter(Pool(environment.url, budget=5)))
    )
    yield Contender(PLAIN, "Plain", build_queries(workload.open_pool(environment)))


@register_comparison(
    "One select with Prometheus, OpenTelemetry or DogStatsD",
    NEAR_PLAIN,
    batch_duration=0.05,
    round_count=18,
)
def compare_exporters(environment):
    """Each batch ends with a flush, so that it pays for its own export."""

    def build_exported_queries(export, **destination):
        pool = workload.open_pool(environment)
        exporter = export(pool, interval=3600, **destination)
        environment.callback(exporter.stop)
        work = build_queries(pool)
        return lambda n: work(n) or exporter.flush()

    provider = MeterProvider([InMemoryMetricReader()])
    agent = environment.enter(socket.socket(type=socket.SOCK_DGRAM))
    agent.bind((HOST, 0))
    client = datadog.DogStatsd(*agent.getsockname(), disable_telemetry=True)
    yield Contender(
        OURS, "Prometheus", build_exported_queries(prometheus.export, registry=CollectorRegistry())
    )
    yield Contender(
        OURS, "OpenTelemetry", build_exported_queries(opentelemetry.export, meter_provider=provider)
    )
    yield Contender(OURS, "DogStatsD", build_exported_queries(statsd.export, client=client))
    yield Contender(PLAIN, "Plain", build_queries(workload.open_pool(environment)))


@register_comparison(
    "A checkout from a pool of 500", NEAR_PLAIN, has_latency_column=False, setup_count=1
)
def compare_large_pool(environment):
    for kind, size in [(OURS, 500), (PLAIN, 1)]:
        pool = environment.enter(Pool(environment.url, min_size=size, max_size=size, timeout=60))
        yield Contender(kind, f"Pool of {size}", build_scoped_checkouts(pool.acquire))


@register_comparison(
    "A checkout through a helper, 900 frames deep",
    NEAR_PLAIN,
    has_latency_column=False,
    batch_duration=0.03,
    round_count=18,
)
def compare_deep_stack(environment):
    pool = workload.open_pool(environment)

    def acquire_in_helper():
        return pool.acquire()

    def run_at_depth(depth, n):
        return run_at_depth(depth - 1, n) if depth else build_scoped_checkouts(acquire_in_helper)(n)

    yield Contender(OURS, "900 frames", partial(run_at_depth, 900))
    yield Contender(PLAIN, "10 frames", partial(run_at_depth, 0))


def build_unprepared_contenders(environment, statements):
    bare = workload.connect_psycopg(environment)
    peer = workload.open_psycopg_pool(environment, tuned=True)
    cycle = itertools.cycle(statements)

    def run_on_bare(n):
        for sql in itertools.islice(cycle, n):
            bare.execute(sql).fetchone()

    yield Contender(
        OURS, "poolwarden", build_queries(workload.open_pool(environment), statements, None)
    )
    yield Contender(
        TUNED, "psycopg_pool, autocommit", build_checkout_queries(peer.connection, statements)
    )
    yield Contender(BARE, "Bare connection", run_on_bare)


@register_comparison(
    "Statements that never repeat", AHEAD_OF_TUNED, NEAR_BARE, batch_duration=0.03, round_count=24
)
def compare_distinct_statements(environment):
    select = "SELECT id, lower(owner) FROM accounts WHERE id = {} AND owner <> 'name {}'"
    return build_unprepared_contenders(
        environment, [select.format(n % 1000, n) for n in range(100_000)]
    )


@register_comparison("New statements of 1 MB", NEAR_BARE, round_count=9, setup_count=1)
def compare_large_statements(environment):
    rows = ",".join(f"({n},'owner {n}')" for n in range(48_000))
    select = "SELECT count(*) + {} FROM (VALUES {}) AS given"
    return build_unprepared_contenders(environment, [select.format(n, rows) for n in range(40)])


@register_comparison("A t-string with a 30 MB parameter", NEAR_BARE, round_count=6, setup_count=1)
def compare_large_parameter(environment):
    pool, bare = workload.open_pool(environment), workload.connect_psycopg(environment)
    document = "x" * 30_000_000

    def build_work(acquire):
        def work(count):
            for _ in range(count):
                with acquire() as conn:
                    conn.execute(t"SELECT octet_length({document}::text)").fetchone()

        return work

    yield Contender(OURS, "poolwarden", build_work(pool.acquire))
    yield Contender(BARE, "Bare connection", build_work(lambda: nullcontext(bare)))


@register_measurement("A storm of 10,000 timeouts")
def measure_timeout_storm(environment):
    waiters, timeout = 10_000, 1.0
    pool = environment.enter(AsyncPool(environment.url, max_size=1, timeout=timeout, shed=False))

    causes = []

    async def measure_lateness(delay):
        await asyncio.sleep(delay)
        started_at = time.perf_counter()
        try:
            await pool.query_one("SELECT 1")
        except PoolExhausted as error:
            causes.append(error.diagnosis.cause)
        return time.perf_counter() - started_at - timeout

    async def hold_connection():
        async with pool.acquire():
            await asyncio.sleep(2 + 2 * timeout)

    async def run():
        requests = (measure_lateness(0.1 + n * 2 / waiters) for n in range(waiters))
        return (await asyncio.gather(hold_connection(), *requests))[1:]

    logging.getLogger("poolwarden").disabled = True
    environment.callback(setattr, logging.getLogger("poolwarden"), "disabled", False)
    latest = max(environment.resolve(run()))
    target = "no timeout over 250 ms late"
    yield Check("5,000 a second", target, f"{latest * 1000:.0f} ms", latest <= 0.25)
    correct_count = causes.count("held_idle")
    measured = f"{correct_count:,} of {len(causes):,}"
    yield Check("5,000 a second", "each says `held_idle`", measured, correct_count == waiters)
