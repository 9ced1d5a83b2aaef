"""One fault against one pool, in a process of its own that is killed if it hangs."""

import logging
import multiprocessing
import os
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import urlsplit

import psycopg

from benchmarks.chaos.contenders import Contender, Settings
from harness.relay import Relay

OTHER_BACKENDS = (
    "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    " AND backend_type = 'client backend'"
)


class Outcome(NamedTuple):
    passed: bool
    text: str
    is_row_error: bool = False  # the row itself failed, so nothing was measured


@dataclass(frozen=True)
class Row:
    key: str
    title: str
    scenario: Callable
    timeout: float  # seconds until the cell's process is killed
    concurrency: int  # cells that may run together: few, if they are CPU-bound or measure time
    applies_to: Callable[[type[Contender]], bool]


ROWS: dict[str, Row] = {}


def register_row(
    key: str, title: str, *, timeout: float = 30, concurrency: int = 7, applies_to=lambda _: True
):
    def register(scenario):
        ROWS[key] = Row(key, title, scenario, timeout, concurrency, applies_to)
        return scenario

    return register


def register_reference(key: str, title: str, command: str) -> None:
    register_row(key, f"{title}: see `{command}`", applies_to=lambda _: False)(None)


def format_duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def get_cause(error: object) -> str | None:
    return getattr(getattr(error, "diagnosis", None), "cause", None)


class Cell(logging.Handler):
    """A row's environment: an empty database, a kind of pool, and that pool's runtime."""

    def __init__(self, kind: type[Contender], url: str, reports) -> None:
        super().__init__()
        self.kind, self.url, self.runtime = kind, url, kind.runtime
        self.sleep, self.gather = self.runtime.sleep, self.runtime.gather
        self.log: list[str] = []
        self.servers = ExitStack()
        self._reports = reports

    def emit(self, record: logging.LogRecord) -> None:
        self.log.append(record.getMessage())

    async def open_pool(self, url: str | None = None, **settings) -> Contender:
        pool = self.kind(url or self.url, Settings(**settings))
        await pool.open()
        return pool

    def start_relay(self, target: int | None = None, **options) -> Relay:
        return Relay(target or urlsplit(self.url).port, **options)

    def run_as_admin(self, sql: str):
        """Run a statement outside the pool, and return its first value."""
        with psycopg.connect(self.url, autocommit=True) as conn:
            cursor = conn.execute(sql)
            return cursor.fetchone()[0] if cursor.description else None

    def create_role_url(self, clauses: str) -> tuple[str, str]:
        parts = urlsplit(self.url)
        role = f"user_{parts.path[1:]}"
        self.run_as_admin(f"CREATE ROLE {role} LOGIN {clauses}")
        return role, parts._replace(netloc=f"{role}@{parts.hostname}:{parts.port}").geturl()

    def set_timeout(self, seconds: float) -> None:
        """Report a hang unless the scenario finishes within `seconds` from now."""
        self._reports.send(seconds)

    async def time_call(self, coroutine) -> tuple[object, float]:
        """Return the result or exception of `coroutine`, and its duration."""
        started_at = time.monotonic()
        try:
            result = await coroutine
        except Exception as error:
            result = error
        return result, time.monotonic() - started_at

    async def count_failures(self, pool: Contender, count: int, sql: str = "SELECT 1") -> int:
        results = [(await self.time_call(pool.request(sql)))[0] for _ in range(count)]
        return sum(isinstance(result, Exception) for result in results)

    async def measure_capacity(self, pool: Contender) -> int:
        """Return the number of working connections that can be held at once."""
        held = await self.gather(pool.acquire_pinned() for _ in range(pool.settings.size))
        working = [conn for conn in held if not isinstance(conn, Exception)]
        for conn in working:
            await pool.release(conn)
        return len(working)


def _run_scenario(scenario: Callable, kind: type[Contender], url: str, reports) -> None:
    cell = Cell(kind, url, reports)
    logging.getLogger().addHandler(cell)
    warnings.simplefilter("ignore")

    async def run_scenario() -> None:
        try:
            outcome = Outcome(*await scenario(cell))
        except Exception as error:
            traceback.print_exc()
            outcome = Outcome(False, f"unexpected {type(error).__name__}", is_row_error=True)
        cell.servers.close()
        reports.send(outcome)
        os._exit(0)  # a pool in the state that a row leaves it in may never close

    kind.runtime.run(run_scenario())


_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["benchmarks.chaos.rows"])


def run_cell(row: Row, kind: type[Contender], url: str) -> Outcome:
    reports, child_pipe = _processes.Pipe(duplex=False)
    process = _processes.Process(target=_run_scenario, args=(row.scenario, kind, url, child_pipe))
    process.start()
    child_pipe.close()
    timeout = row.timeout
    try:
        while reports.poll(timeout):
            if isinstance(report := reports.recv(), Outcome):
                return report
            timeout = report
        return Outcome(False, f"hangs; killed after {timeout:g} s")
    except EOFError:
        return Outcome(False, "the process died")
    finally:
        process.kill()
        process.join()
        reports.close()
