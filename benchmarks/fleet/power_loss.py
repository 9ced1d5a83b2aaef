"""A machine loses power, which the server detects only by its own TCP timers."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.fleet.rebalancing import ENDLESS, HEADING, SHORT
from benchmarks.fleet.rows import Row, build_duration_row, time_until
from benchmarks.fleet.saturation import create_poolwarden
from harness.fleet import Fleet, SessionMonitor, start_load, stop_load
from harness.postgres import Postgres

_BUDGET = 6
# The last is the worst: a reply is sent just before the keepalives would time out.
_CASES = {
    "idle": None,
    "in mid-query": ENDLESS,
    "just before a late reply": "SELECT pg_sleep(24)",
}


def measure(seconds: float) -> Iterator[Row]:
    with Postgres() as server, ThreadPoolExecutor() as threads:
        databases = [server.create_database() for _ in _CASES]
        times = list(
            threads.map(partial(_time_recovery_from_power_loss, server), databases, _CASES.values())
        )
    yield HEADING
    for case, duration in zip(_CASES, times, strict=True):
        yield build_duration_row(
            f"The share of a machine that lost power {case} is in use again", 60, [duration]
        )


def _time_recovery_from_power_loss(server: Postgres, database: str, sql: str | None) -> float:
    def pool(application: str, **options):
        url = server.url(database, application_name=application)
        return partial(
            create_poolwarden, url, budget=_BUDGET, statement_timeout=None, timeout=90, **options
        )

    with SessionMonitor(server, database) as monitor, Fleet() as fleet:
        [victim] = fleet.start_workers(1, pool("victim", min_size=3))
        [survivor] = fleet.start_workers(1, pool("survivor"))
        start_load([victim], threads=3, sql=sql or SHORT)
        time_until(lambda: monitor.count_sessions("wait_event = 'PgSleep'") == {"victim": 3})
        if sql is None:
            stop_load([victim])
        time.sleep(0.5)  # or it would go on resending a statement that was not yet acknowledged
        victim.simulate_power_loss()
        start_load([survivor], threads=_BUDGET, sql=SHORT)
        return time_until(
            lambda: monitor.count_sessions("wait_event = 'PgSleep'") == {"survivor": _BUDGET}
        )
