"""Every process is as busy as it can be: 20 threads on a pool of 20, with a 5 s timeout."""

import logging
import statistics
import time
from collections.abc import Iterator
from functools import partial
from itertools import batched

import psycopg_pool

from benchmarks.fleet.rows import Row, list_errors
from harness.fleet import Fleet, SessionMonitor, Worker, start_load, stop_load
from harness.pgbouncer import PgBouncer
from harness.postgres import Postgres
from poolwarden import Pool

SIZE = 20
BUDGET = 80
_HEADING = ("Served", "Failed", "Per process", "Fairness", "p99", "Sessions: median, peak")


def create_poolwarden(url: str, **options) -> Pool:
    logging.disable()
    return Pool(url, name="shop", max_size=SIZE, **options)


class StockPool:
    def __init__(self, url: str, **connect) -> None:
        logging.disable()
        kwargs = {"autocommit": True, **connect}
        self._pool = psycopg_pool.ConnectionPool(
            url, kwargs=kwargs, min_size=1, max_size=SIZE, timeout=5, open=True
        )

    def execute(self, sql: str) -> None:
        with self._pool.connection() as conn:
            conn.execute(sql)


def _run_load(workers: list[Worker], waves: int, sql: str, seconds: float):
    """All the errors, and each process's requests that were served while all were at work."""
    for number, wave in enumerate(batched(workers, len(workers) // waves, strict=True)):
        time.sleep(1 if number else 0)
        started_at = start_load(wave, threads=SIZE, sql=sql)
    time.sleep(seconds)
    reports = stop_load(workers)
    served = [
        [
            r.ended_at - r.started_at
            for r in requests
            if not r.error and 0 < r.ended_at - started_at < seconds
        ]
        for requests in reports
    ]
    return list_errors(reports), served


def _build_cells(
    errors: list[str], served: list[list[float]], monitor: SessionMonitor
) -> tuple[str, ...]:
    counts = [len(times) for times in served]
    if sum(counts) < 2:
        raise RuntimeError(f"{sum(counts)} requests were served in --seconds; errors: {errors[:1]}")
    jain = sum(counts) ** 2 / (len(counts) * sum(count**2 for count in counts))
    p99 = statistics.quantiles((duration for times in served for duration in times), n=100)[-1]
    return (
        *(f"{sum(counts):,}", f"{len(errors):,}", f"{min(counts):,}-{max(counts):,}"),
        *(f"{jain:.2f}", f"{p99:.1f} s"),
        f"{statistics.median_high(monitor.session_counts)}, {max(monitor.session_counts)}",
    )


def measure_budget(seconds: float) -> Iterator[Row]:
    yield Row(("Pool", "Start", *_HEADING, "Logins refused"))
    pools = {f"poolwarden, `budget={BUDGET}`": partial(create_poolwarden, budget=BUDGET)}
    pools["psycopg_pool"] = StockPool
    with Postgres(max_connections=100) as server:
        # A managed server's administrator is no superuser, and cannot use the reserved slots.
        app, administrator = server.create_role(), server.create_role()
        for start, waves in (("At once", 1), ("5 a second", 6)):
            for title, kind in pools.items():
                database = server.create_database()
                create_pool = partial(kind, server.url(database, user=app))
                with SessionMonitor(server, database, administrator) as monitor, Fleet() as fleet:
                    workers = fleet.start_workers(30, create_pool)
                    errors, served = _run_load(workers, waves, "SELECT pg_sleep(0.1)", seconds)
                server.drop_database(database)
                refused = monitor.format_refusals()
                failure = (
                    errors[0]
                    if errors
                    else monitor.refused_login_count and f"{refused} logins refused"
                )
                yield Row(
                    (title, start, *_build_cells(errors, served, monitor), refused),
                    None if kind is StockPool else failure or None,
                )


def measure_pgbouncer(seconds: float) -> Iterator[Row]:
    yield Row(("Pool", "Clients", *_HEADING))
    pools = {
        "poolwarden": create_poolwarden,
        "psycopg_pool": StockPool,
        "psycopg_pool, `prepare_threshold=None`": partial(StockPool, prepare_threshold=None),
    }
    settings = {"default_pool_size": 20, "max_client_conn": 1100, "listen_backlog": 1024}
    with Postgres(max_connections=100) as server:
        for title, kind in pools.items():
            database = server.create_database()
            with PgBouncer(server, **settings) as pgbouncer, Fleet() as fleet:
                workers = fleet.start_workers(50, partial(kind, pgbouncer.url(database)))
                with SessionMonitor(server, database) as monitor:
                    errors, served = _run_load(workers, 1, "SELECT pg_sleep(0.01)", seconds)
                clients = sum(
                    c["database"] == database for c in pgbouncer.run_admin_command("SHOW CLIENTS")
                )
            failure = errors[0] if errors and kind is create_poolwarden else None
            yield Row((title, f"{clients:,}", *_build_cells(errors, served, monitor)), failure)
