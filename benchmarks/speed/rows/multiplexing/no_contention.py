"""Without contention, multiplexing detaches nothing and costs nothing."""

import time
from functools import partial

from django.core.handlers.wsgi import WSGIHandler

import poolwarden.psycopg_pool
from benchmarks.speed import workload
from benchmarks.speed.django_project import OUR_ENGINE, add_database
from benchmarks.speed.in_process import build_wsgi_requests
from benchmarks.speed.measure import (
    OURS,
    Check,
    Contender,
    build_tolerance,
    register_comparison,
    register_measurement,
)
from benchmarks.speed.rows.core.checkout import build_scoped_checkouts
from benchmarks.speed.rows.core.select import build_async_selects, build_selects
from benchmarks.speed.rows.integrations.sqlalchemy_plugin import build_orm_reads, open_engine
from benchmarks.speed.workload import SELECT
from harness.runtimes import THREADS

DISABLED = "`multiplex=False`"
POOL_SIZE = 4  # a pool of one never multiplexes


def build_native_checkouts(environment, options):
    return build_scoped_checkouts(workload.open_pool(environment, POOL_SIZE, **options).acquire)


def build_native_selects(environment, options):
    return build_selects(workload.open_pool(environment, POOL_SIZE, **options).acquire)


def build_asyncpg_selects(environment, options):
    return build_async_selects(workload.open_async_pool(environment, POOL_SIZE, **options).acquire)


def build_drop_in_selects(environment, options):
    pool_class = partial(poolwarden.psycopg_pool.ConnectionPool, **options)
    pool = workload.open_psycopg_pool(environment, POOL_SIZE, kind=pool_class)
    return build_selects(pool.connection)


def build_sqlalchemy_reads(environment, options):
    engine = open_engine(environment, "psycopg", plugins=["poolwarden"], poolwarden=options)
    return build_orm_reads(engine)


def build_django_requests(environment, options):
    alias = add_database(environment, OUR_ENGINE, {"min_size": POOL_SIZE, **options})
    return build_wsgi_requests(WSGIHandler(), f"/{alias}/accounts/7")


def compare_with_disabled(environment, build_work):
    yield Contender(OURS, "poolwarden", build_work(environment, {}))
    yield Contender(DISABLED, "poolwarden, off", build_work(environment, {"multiplex": False}))


for name, build_work in {
    "native checkout": build_native_checkouts,
    "native select, threads": build_native_selects,
    "native select, asyncpg": build_asyncpg_selects,
    "psycopg_pool drop-in select": build_drop_in_selects,
    "SQLAlchemy read request": build_sqlalchemy_reads,
    "Django read request": build_django_requests,
}.items():
    register_comparison(
        f"No contention: {name}",
        build_tolerance(3, DISABLED),
        has_latency_column=build_work is not build_native_checkouts,
        round_count=48,
    )(partial(compare_with_disabled, build_work=build_work))


@register_measurement("No contention: 4 holders pause for 100 ms on a pool of 4")
def count_detaches(environment):
    pool = workload.open_pool(environment, POOL_SIZE)

    async def hold_connection():
        for _ in range(5):
            with pool.transaction() as conn:
                conn.execute(SELECT, [7])
                time.sleep(0.1)

    errors = THREADS.run(THREADS.gather(hold_connection() for _ in range(POOL_SIZE)))
    detach_count = pool.snapshot().counters.detaches
    is_met = not detach_count and not any(errors)
    yield Check("poolwarden", "nothing detached", f"{detach_count} detaches", is_met)
