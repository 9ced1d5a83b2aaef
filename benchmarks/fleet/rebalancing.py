"""How soon the shares of an exhausted budget follow a change in the fleet."""

import time
from collections.abc import Iterator
from functools import partial

from benchmarks.fleet.rows import Row, build_duration_row, list_errors, time_until
from benchmarks.fleet.saturation import BUDGET, SIZE, create_poolwarden
from harness.fleet import Fleet, Request, SessionMonitor, Worker, start_load, stop_load
from harness.postgres import Postgres

SHORT, ENDLESS = "SELECT pg_sleep(0.1)", "SELECT pg_sleep(1000)"
HEADING = Row(("Event", "Target", "Measured", "Runs"))
_BUSY = 10  # processes


def measure(seconds: float) -> Iterator[Row]:
    yield HEADING
    with Postgres(max_connections=100) as server:
        database = server.create_database()
        url = server.url(database, user=server.create_role())
        with SessionMonitor(server, database) as monitor, Fleet() as fleet:
            start_workers = partial(
                fleet.start_workers, create_pool=partial(create_poolwarden, url, budget=BUDGET)
            )
            old = start_workers(_BUSY)
            start_load(old, threads=SIZE, sql=SHORT)
            times = [_time_first_request(monitor, *start_workers(1)) for _ in range(10)]
            yield build_duration_row("A new process's first request is served", 2, times)
            times = [_time_recovery_from_kill(monitor, *start_workers(1)) for _ in range(5)]
            yield build_duration_row(
                "The share of a process killed in mid-query is in use again", 5, times
            )
            yield _build_failure_row("Requests of the others that fail meanwhile", stop_load(old))
        database = server.create_database()
        url = server.url(database, user=server.create_role())
        with SessionMonitor(server, database, server.create_role()) as monitor, Fleet() as fleet:
            old, new = (
                fleet.start_workers(30, partial(create_poolwarden, url, budget=BUDGET))
                for _ in range(2)
            )
            for workers in (old, new):
                start_load(workers, threads=SIZE, sql=SHORT)
                time.sleep(seconds / 2)
            reports = stop_load(old)
            for worker in old:
                worker.kill()
            time.sleep(seconds / 2)
            reports += stop_load(new)
        yield _build_failure_row(
            "Requests that fail when 30 new processes join 30 at once", reports
        )
        refused = monitor.format_refusals()
        yield Row(
            ("Logins refused in that deploy", 0, refused, 1),
            refused if monitor.refused_login_count else None,
        )


def _build_failure_row(title: str, reports: list[list[Request]]) -> Row:
    errors = list_errors(reports)
    failed = f"{len(errors):,} of {sum(map(len, reports)):,}"
    return Row((title, 0, failed, 1), errors[0] if errors else None)


def _wait_for_even_shares(monitor: SessionMonitor, processes: int) -> None:
    def is_even() -> bool:
        shares = monitor.count_sessions().values()
        return (len(shares), sum(shares), min(shares, default=0)) == (
            processes,
            BUDGET,
            BUDGET // processes,
        )

    time_until(is_even)


def _time_first_request(monitor: SessionMonitor, worker: Worker) -> float:
    _wait_for_even_shares(monitor, _BUSY)
    started_at = start_load([worker], threads=1, sql="SELECT 1")
    [[first, *_]] = stop_load([worker])
    worker.kill()
    return float("inf") if first.error else first.ended_at - started_at


def _time_recovery_from_kill(monitor: SessionMonitor, worker: Worker) -> float:
    start_load([worker], threads=BUDGET // (_BUSY + 1), sql=ENDLESS)
    time_until(
        lambda: (
            sum(monitor.count_sessions(f"query = '{ENDLESS}'").values()) == BUDGET // (_BUSY + 1)
        )
    )
    _wait_for_even_shares(monitor, _BUSY + 1)
    worker.kill()
    return time_until(
        lambda: (
            sum(monitor.count_sessions(f"query <> '{ENDLESS}'").values()) >= BUDGET
            and not monitor.count_sessions(f"query = '{ENDLESS}'")
        )
    )
