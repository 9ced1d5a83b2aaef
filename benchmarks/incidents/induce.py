"""Induces each incident, and compares the first error that it causes with its label."""

import asyncio
import logging
import logging.handlers
import math
from contextlib import AsyncExitStack
from dataclasses import dataclass
from urllib.parse import urlsplit

import psycopg

from benchmarks.incidents.plan import Incident
from benchmarks.incidents.runner import IncidentRunner
from harness.relay import Relay

UNTIL_THE_END = 25
CONTROL_SECONDS = 4.5  # long enough for the health warning
_PERSISTENT_REQUESTS = {
    "leak": ["remember"],
    "slow_query": ["report", UNTIL_THE_END],
    "held_idle": ["pay", UNTIL_THE_END],
}


@dataclass(frozen=True)
class Outcome:
    incident: Incident
    cause: str | None  # as the pool named it
    is_line_correct: bool | None  # None where no line is responsible
    message: str

    @property
    def is_correct(self):
        return self.cause == self.incident.cause and self.is_line_correct is not False


def silence_logs():
    for name in ("poolwarden", "psycopg", "asyncio"):
        logging.getLogger(name).addHandler(logging.NullHandler())


def run(incident, url, create_runner=IncidentRunner):
    """`url` is a superuser's."""
    return asyncio.run(_run(incident, url, create_runner))


async def _run(incident, url, create_runner):
    async with AsyncExitStack() as stack:
        admin = stack.enter_context(psycopg.connect(url, autocommit=True))
        relay = None
        if incident.cause == "server_full":
            slots = 0 if incident.variant == "no_slots" else 1 + incident.seed % (incident.size - 1)
            admin.execute(f"CREATE ROLE app_{incident.seed} LOGIN CONNECTION LIMIT {slots}")
            stack.callback(admin.execute, f"DROP ROLE app_{incident.seed}")
            url = url.replace("//postgres", f"//app_{incident.seed}")
        elif incident.variant == "no_database":
            url = urlsplit(url)._replace(path="/missing").geturl()
        elif incident.cause == "unreachable":
            relay = stack.enter_context(Relay(urlsplit(url).port))
            url = relay.route(url)
        runner = create_runner(incident, url)
        stack.push_async_callback(runner.close)
        if incident.cause not in ("server_full", "unreachable") or incident.variant == "goes_down":
            await runner.call(runner.pool.open, 20)
        if incident.cause is None:
            return await _run_control(runner)
        capacity = incident.size
        if incident.secondary_cause:
            capacity -= (taken := max(incident.size // (3 + incident.seed % 3), 1))
            await runner.occupy(taken, *_PERSISTENT_REQUESTS[incident.secondary_cause])
        expected = await _INDUCERS[incident.cause](runner, capacity, admin=admin, relay=relay)
        _start_healthy_traffic(runner, incident.background * capacity)
        runner.start_stream(10, "browse", 0, True)  # someone is always there to be refused
        try:
            error = await asyncio.wait_for(runner.refusal, 20)
        except TimeoutError:
            return Outcome(incident, None, None, "no request was refused")
        return Outcome(
            incident, error.diagnosis.cause, _shows_expected_lines(error, expected), str(error)
        )


def _shows_expected_lines(error, expected):
    """The first finding must have the expected call site, and the rest in its evidence."""
    if not expected:
        return None
    finding, (site, *others) = error.diagnosis.findings[0], expected
    evidence = "\n".join(finding.evidence)
    return (finding.site or "").endswith(site) and all(text in evidence for text in others)


def _start_healthy_traffic(runner, load):
    incident = runner.incident
    runner.start_stream(load / incident.short_hold, "browse", incident.short_hold, incident.in_sql)


async def _run_control(runner):
    incident = runner.incident
    log = logging.handlers.BufferingHandler(1000)
    log.addFilter(lambda record: record.pool == runner.pool.name)
    logging.getLogger("poolwarden").addHandler(log)
    if incident.variant == "steady":
        _start_healthy_traffic(runner, 0.6 * incident.size)
    else:  # always full, and always with a queue
        runner.start_workers(incident.size * 3 // 2, "browse", incident.short_hold, incident.in_sql)
    alarms = []
    for _ in range(9):
        await asyncio.sleep(CONTROL_SECONDS / 9)
        if (diagnosis := await runner.call(runner.pool.diagnose)).cause:
            alarms.append(str(diagnosis))
    logging.getLogger("poolwarden").removeHandler(log)
    alarms += [record.getMessage() for record in log.buffer]
    alarms += [str(error) for error in runner.errors]
    if runner.refusal.done():
        alarms.append(str(runner.refusal.result()))
    return Outcome(incident, "alarm" if alarms else None, None, "\n".join(alarms))


# Each of these fills `capacity` connections, and returns what the report must show.


async def _induce_leak(runner, capacity, **_):
    incident = runner.incident
    if incident.variant == "beside_busy":
        leaked = math.ceil(capacity * 0.6)
        await runner.occupy(leaked, "remember")
        _start_healthy_traffic(runner, (capacity - leaked) * incident.overload)
        return [runner.find_line("remember")]
    runner.start_stream(capacity * 3, incident.variant)
    return [runner.find_line(incident.variant)]


def _start_long_holds(runner, capacity, recurring):
    incident = runner.incident
    if incident.variant != "recurring":
        runner.send(capacity, incident.variant, UNTIL_THE_END)
        return runner.find_line(incident.variant)
    runner.start_stream(
        capacity / incident.long_hold * incident.overload, recurring, incident.long_hold
    )
    return runner.find_line(recurring)


async def _induce_slow_query(runner, capacity, **_):
    return [_start_long_holds(runner, capacity, "export"), "SELECT pg_sleep(?)"]


async def _induce_held_idle(runner, capacity, **_):
    return [_start_long_holds(runner, capacity, "ship"), runner.find_line("charge_card")]


async def _induce_lock_wait(runner, capacity, *, admin, **_):
    incident = runner.incident
    table = f"stock_{incident.seed}"
    admin.execute(f"DROP TABLE IF EXISTS {table}; CREATE TABLE {table} AS SELECT 0 AS n")
    sql = f"UPDATE {table} SET n = n + 1"
    if incident.variant == "hot_row":
        rate = incident.overload / incident.short_hold
        runner.start_stream(rate, "restock", sql, incident.short_hold)
        return [runner.find_line("restock")]
    if incident.variant == "ours":
        await runner.occupy(1, "restock", sql, UNTIL_THE_END)
        while not any(h.statement and table in h.statement and h.running is None
                      for h in runner.pool.snapshot().holders):  # fmt: skip
            await asyncio.sleep(0.005)
        runner.start_stream(capacity * 5, "sell", sql)
        return [
            runner.find_line("restock"),
            runner.find_line("sell"),
            runner.find_line("charge_card"),
        ]
    admin.execute("BEGIN")
    if incident.variant == "foreign_advisory":
        sql = f"SELECT pg_advisory_xact_lock({incident.seed})"
    if incident.variant == "foreign_table":
        admin.execute(f"LOCK TABLE {table}")
        sql = f"SELECT n FROM {table}"
    else:
        admin.execute(sql)
    runner.start_stream(capacity * 5, "sell", sql)
    return [runner.find_line("sell"), f"blocked by session {admin.info.backend_pid}"]


async def _induce_undersized(runner, capacity, **_):
    incident = runner.incident
    work = "browse", incident.short_hold, incident.in_sql
    request_count = math.ceil(capacity * incident.timeout / incident.short_hold * 1.3)
    if incident.variant == "burst":
        runner.start_bursts(request_count, *work)
    elif incident.variant == "workers":
        runner.start_workers(request_count, *work)
    else:
        _start_healthy_traffic(runner, capacity * incident.overload)


async def _induce_deadlock(runner, capacity, **_):
    runner.send(
        capacity + runner.incident.seed % 5, runner.incident.variant, runner.incident.long_hold / 3
    )
    return [runner.find_line(runner.incident.variant), runner.find_line("audit")]


async def _induce_server_full(runner, capacity, **_):
    _start_healthy_traffic(runner, capacity * runner.incident.overload)


async def _induce_unreachable(runner, capacity, *, relay, **_):
    if runner.incident.variant == "goes_down":
        _start_healthy_traffic(runner, capacity / 4)
        await asyncio.sleep(0.3)
    if runner.incident.variant == "silent":
        relay.stall()
    elif relay:
        relay.refuse()
        relay.drop()


_INDUCERS = {
    "leak": _induce_leak,
    "slow_query": _induce_slow_query,
    "held_idle": _induce_held_idle,
    "lock_wait": _induce_lock_wait,
    "undersized": _induce_undersized,
    "deadlock": _induce_deadlock,
    "server_full": _induce_server_full,
    "unreachable": _induce_unreachable,
}
