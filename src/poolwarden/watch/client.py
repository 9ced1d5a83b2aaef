"""Reads the report of every watched process on this machine, and merges the reports."""

import json
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Final, NamedTuple

from poolwarden.diagnosis.view_model import PoolViewModel, Sample, Totals, merge_rows
from poolwarden.watch import socket_directory
from poolwarden.watch.process_tracker import ProcessTracker

_READ_TIMEOUT: Final = 2.0
_MAX_REPORT_SIZE: Final = 50_000_000


class _Report(NamedTuple):
    pid: int
    pools: list[PoolViewModel]
    problem: str | None = None  # why the process could not be read


def fetch_reports(directory: Path) -> tuple[list[PoolViewModel], list[str]]:
    """Return the pools, and a message for each process that could not be read."""
    return _split_reports(_read_reports(directory))


def _split_reports(reports: list[_Report]) -> tuple[list[PoolViewModel], list[str]]:
    pools = [pool for report in reports for pool in report.pools]
    return pools, [report.problem for report in reports if report.problem]


def _read_reports(directory: Path) -> list[_Report]:
    try:
        # The superuser may watch any user's processes.
        socket_directory.check_permissions(directory, allow_any_owner=os.geteuid() == 0)
        sockets = socket_directory.list_sockets(directory)
    except FileNotFoundError:
        return []
    with ThreadPoolExecutor(64) as executor:
        reports = executor.map(_read_report, sockets.keys(), sockets.values())
    return sorted(filter(None, reports), key=lambda report: report.pid)


def _read_report(path: Path, pid: int) -> _Report | None:
    """Return None if no process listens at `path`."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_READ_TIMEOUT)
            connection.connect(str(path))
            with connection.makefile("rb") as stream:
                report = json.loads(stream.readline(_MAX_REPORT_SIZE))
    except ConnectionRefusedError, ConnectionResetError, FileNotFoundError:
        return None
    except TimeoutError, BlockingIOError:
        problem = "does not respond: it is stopped, or in C code that holds the GIL."
    except OSError, ValueError:
        problem = "sent no valid report. Check its log."
    else:
        if report.get("version") == socket_directory.VERSION:
            return _Report(pid, report["pools"])
        problem = "runs another version of poolwarden. Watch it with that version."
    return _Report(pid, [], f"Process {pid} {problem}")


class Watcher:
    """Keeps state between polls, to compute rates and to detect processes that have ended."""

    def __init__(self, directory: Path, pool_filter: str | None = None) -> None:
        self._directory = directory
        self._pool_filter = pool_filter
        self._started_at = self._polled_at = time.monotonic()
        self._totals: dict[tuple[int, int], Totals] = {}
        self._reattach_totals: dict[tuple[int, int], tuple[int, float]] = {}
        self._process_tracker = ProcessTracker()

    def poll_processes(self) -> PoolViewModel:
        reports = _read_reports(self._directory)
        all_pools, problems = _split_reports(reports)
        pools = [pool for pool in all_pools if self._pool_filter in (None, pool["name"])]
        diagnosed = [pool for pool in pools if pool["diagnosis"]]
        worst = max(diagnosed, key=lambda pool: (pool["waiting"], pool["in_use"]), default=None)
        listening_pids = {report.pid for report in reports}
        return {
            "pools": pools,
            "holders": merge_rows(pools, "holders"),
            "waiters": merge_rows(pools, "waiters"),
            "reclaimed": merge_rows(pools, "reclaimed"),
            "detached": sum(pool["detached"] for pool in pools),
            "reattach_wait": self._measure_reattach_wait(pools),
            "diagnosis": worst and worst["diagnosis"] | {"process": worst["process"]},
            "problems": problems,
            "ended": self._process_tracker.update_processes(
                pools, listening_pids, time.monotonic()
            ),
            "pool_filter": self._pool_filter,
            "other_pools": sorted(
                {pool["name"] for pool in all_pools} - {pool["name"] for pool in pools}
            ),
            "sample": self._record_sample(pools, worst)._asdict(),
        }

    def _measure_reattach_wait(self, pools: list[PoolViewModel]) -> float | None:
        """Return the mean since the previous poll, or for a new pool since it opened."""
        previous, self._reattach_totals = self._reattach_totals, {}
        count, wait_time = 0, 0.0
        for pool in pools:
            key = pool["process"], pool["id"]
            earlier_count, earlier_time = previous.get(key, (0, 0.0))
            self._reattach_totals[key] = pool["reattaches"], pool["reattach_wait_time"]
            count += pool["reattaches"] - earlier_count
            wait_time += pool["reattach_wait_time"] - earlier_time
        return wait_time / count if count else None

    def _record_sample(self, pools: list[PoolViewModel], worst: PoolViewModel | None) -> Sample:
        totals = {(pool["process"], pool["id"]): Totals(*pool["totals"]) for pool in pools}
        deltas = [totals[key].subtract(self._totals[key]) for key in totals.keys() & self._totals]
        now = time.monotonic()
        rates = Totals(*map(sum, zip(*deltas, strict=True))).compute_rates(now - self._polled_at)
        self._totals, self._polled_at = totals, now
        sizes = {
            key: sum(pool[key] for pool in pools) for key in ("total", "idle", "in_use", "waiting")
        }
        cause = worst["diagnosis"]["cause"] if worst else None
        return Sample(time=now - self._started_at, cause=cause, **sizes, **rates)
