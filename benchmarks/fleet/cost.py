"""What coordination costs: 1,000 real pools of one connection each, 50 to a process."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

from benchmarks.fleet.rows import Row, list_errors
from harness.fleet import Fleet, start_load, stop_load
from harness.postgres import Postgres
from poolwarden import Pool

_PROCESSES, _POOLS_PER_PROCESS = 20, 50
_POOLS = _PROCESSES * _POOLS_PER_PROCESS
_SETTLE_TIME = 15  # seconds, in which each pool reads every member's usage
_CASES = {"No budget": None, "`budget=2000`": 2 * _POOLS, "`budget=1000`": _POOLS}


class Instances:
    """The server cannot tell pools in one process from pools on as many machines."""

    def __init__(self, url: str, budget: int | None) -> None:
        logging.disable()
        self._pools = [
            Pool(url, max_size=1, budget=budget, timeout=60) for _ in range(_POOLS_PER_PROCESS)
        ]

    def execute(self, sql: str) -> None:
        for pool in self._pools:
            pool.execute(sql)


def measure(seconds: float) -> Iterator[Row]:
    yield Row(("1,000 idle pools", "Sessions", "Statements/s", "Server CPU", "CPU of each pool"))
    with Postgres(max_connections=_POOLS + 100) as server:
        for title, budget in _CASES.items():
            database = server.create_database()
            with Fleet() as fleet:
                workers = fleet.start_workers(
                    _PROCESSES, partial(Instances, server.url(database), budget)
                )
                start_load(workers, threads=1, sql="SELECT 1")
                errors = list_errors(stop_load(workers))
                time.sleep(_SETTLE_TIME)
                cells = _measure(server, database, [worker.pid for worker in workers], 2 * seconds)
            server.drop_database(database)
            yield Row((title, *cells), errors[0] if errors else None)


def _measure(server: Postgres, database: str, clients: list[int], seconds: float):
    sessions = server.execute("SELECT pid FROM pg_stat_activity WHERE datname = %s", [database])
    backends = [pid for (pid,) in sessions]

    def read_counters() -> tuple[float, ...]:
        [(commits,)] = server.execute(
            "SELECT xact_commit FROM pg_stat_database WHERE datname = %s", [database]
        )
        return time.monotonic(), commits, *map(_sum_cpu_seconds, (backends, clients))

    before = read_counters()
    time.sleep(seconds)
    duration, commits, server_cpu, client_cpu = (
        b - a for a, b in zip(before, read_counters(), strict=True)
    )
    return (
        *(f"{len(sessions):,}", f"{commits / duration:,.0f}"),
        *(f"{server_cpu / duration:.0%} of a core", f"{client_cpu / duration / _POOLS:.3%}"),
    )


def _sum_cpu_seconds(pids: Iterable[int]) -> float:
    total = 0.0
    for pid in pids:
        with suppress(OSError):  # it has ended
            total += time.clock_gettime(~pid << 3 | 2)  # Linux's id for a process's CPU clock
    return total
