"""The simulator against Erlang C and a real PostgreSQL, and its speed and memory.

make simulator ARGS="[erlang] [postgres] [speed]"
"""

import argparse
import asyncio
import logging
import os
import time
import tracemalloc
from dataclasses import replace
from statistics import fmean

from benchmarks.manual import TablePrinter, add_write_option, describe_conditions, write_table
from harness.postgres import Postgres
from poolwarden import AsyncPool, PoolExhausted
from poolwarden.config import Config
from poolwarden.diagnosis.erlang import wait_probability
from poolwarden.tools.simulation.presets import PRESETS
from poolwarden.tools.simulation.scenario import Scenario, Traffic
from poolwarden.tools.simulation.world import World, run_scenario


def build_scenario(rate: float, hold: float, size: int, duration: float, **options) -> Scenario:
    return Scenario(
        traffic=(Traffic(rate=rate, hold=hold),),
        pool=Config(min_size=size, max_size=size, **options),
        duration=duration,
    )


def describe_load(scenario: Scenario) -> str:
    traffic = scenario.traffic[0]
    return f"{traffic.rate:g}/s x {traffic.hold * 1000:g} ms on {scenario.pool.max_size}"


def compare_with_erlang(duration_scale: float) -> str:
    table = TablePrinter("Load", "Wait probability", "Error", "Mean wait", "Error")
    for rate, hold, size in [(500, 0.02, 12), (500, 0.02, 15), (500, 0.02, 19), (2000, 0.025, 58)]:
        scenario = build_scenario(rate, hold, size, 5_000_000 * duration_scale / rate)
        result, probability = run_scenario(scenario).to_dict(), wait_probability(rate * hold, size)
        wait = probability / (size / hold - rate)
        table.add_line(
            describe_load(scenario),
            f"{result['wait_probability']:.2%}",
            format_error(result["wait_probability"], probability),
            f"{result['wait_mean'] * 1000:.3g} ms",
            format_error(result["wait_mean"], wait),
        )
    return table.text


def format_error(simulated: float, expected: float) -> str:
    return f"{simulated / expected - 1:+.1%}"


def list_requests(scenario: Scenario) -> list[tuple[float, float]]:
    """Return each simulated request's arrival time and SQL duration."""
    world, requests = World(scenario), []
    world.instances[0].arrive = lambda request, now: requests.append((now, request[1]))
    world.clock.run_until(scenario.duration)
    return requests


async def replay(url: str, scenario: Scenario) -> tuple[float, float, float]:
    """Return the throughput, the mean wait, and the mean overrun of a hold over its sleep."""
    config, waits, overruns = scenario.pool, [], []
    options = {name: getattr(config, name) for name in ("min_size", "max_size", "timeout", "shed")}

    async def request(sleep: float) -> None:
        requested_at = time.monotonic()
        try:
            async with pool.acquire() as conn:
                acquired_at = time.monotonic()
                waits.append(acquired_at - requested_at)
                await conn.execute("SELECT pg_sleep(%s)", [sleep])
            overruns.append(time.monotonic() - acquired_at - sleep)
        except PoolExhausted:
            pass

    async with AsyncPool(url, **options) as pool, asyncio.TaskGroup() as tasks:
        requests, started_at = list_requests(scenario), time.monotonic()
        for arrival, sleep in requests:
            await asyncio.sleep(started_at + arrival - time.monotonic())
            tasks.create_task(request(sleep))
        await asyncio.sleep(started_at + scenario.duration - time.monotonic())
        return len(overruns) / scenario.duration, fmean(waits), fmean(overruns)


def simulate_mean_wait(scenario: Scenario, overrun: float) -> float:
    """Simulate the same requests, with `overrun` seconds added to each hold."""
    world = World(scenario)
    arrive = world.instances[0].arrive
    world.instances[0].arrive = lambda r, now: arrive((r[0], r[1] + overrun, *r[2:]), now)
    world.clock.run_until(scenario.duration)
    return world.outcomes["requests"].to_dict()["wait_mean"]


def compare_with_postgres(duration_scale: float) -> str:
    table = TablePrinter(
        *("Load", "Served a second", "Error", "Mean wait", "Error"),
        *("Overrun", "Wait's error, given the overrun"),
    )
    duration = 60 * duration_scale
    scenarios = [
        build_scenario(12, 0.25, 4, duration),
        build_scenario(40, 0.2, 10, duration),
        build_scenario(40, 0.2, 5, duration, timeout=2, shed=False),
        build_scenario(100, 0.2, 10, duration, timeout=2),
    ]

    async def replay_all(url: str) -> list[tuple[float, float, float]]:
        return await asyncio.gather(*(replay(url, scenario) for scenario in scenarios))

    logging.getLogger("poolwarden").setLevel(logging.ERROR)  # exhaustion is the point
    with Postgres() as server:
        real = asyncio.run(replay_all(server.url()))
    for scenario, (served, wait, overrun) in zip(scenarios, real, strict=True):
        result = run_scenario(scenario).to_dict()
        note = "" if not result["refused"] else ", shedding" if scenario.pool.shed else ", timeouts"
        table.add_line(
            describe_load(scenario) + note,
            *(f"{result['throughput']:.1f}", format_error(result["throughput"], served)),
            *(f"{result['wait_mean'] * 1000:,.1f} ms", format_error(result["wait_mean"], wait)),
            *(
                f"{overrun * 1000:.1f} ms",
                format_error(simulate_mean_wait(scenario, overrun), wait),
            ),
        )
    return table.text


def measure_speed(duration_scale: float) -> str:
    table = TablePrinter(
        "Scenario", "Requests per CPU second", "Peak memory", "In a run 5 times as long"
    )
    loads = [
        build_scenario(500, 0.02, 15, 400),
        build_scenario(1000, 0.02, 10, 200),
        build_scenario(20, 0.2, 6, 2000),
    ]
    loads.append(build_scenario(5, 1, 8, 7200))
    presets = [replace(PRESETS["undersized"], duration=600), PRESETS["fleet"]]
    for scenario in [*loads, *presets]:
        name = describe_load(scenario) if scenario in loads else f"`{scenario.name}`"
        scenario = replace(scenario, duration=scenario.duration * duration_scale)
        started_at = time.process_time()
        rate = run_scenario(scenario).to_dict()["requests"] / (time.process_time() - started_at)
        peaks = []
        for duration in (scenario.duration / 2, scenario.duration * 2.5):
            tracemalloc.start()
            run_scenario(replace(scenario, duration=duration))
            peaks.append(tracemalloc.get_traced_memory()[1] / 1e6)
            tracemalloc.stop()
        table.add_line(name, f"{rate:,.0f}", *(f"{peak:.1f} MB" for peak in peaks))
    return table.text


PARTS = {"erlang": compare_with_erlang, "postgres": compare_with_postgres, "speed": measure_speed}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.simulator")
    parser.add_argument("parts", nargs="*", choices=PARTS, help="all, if none is named")
    parser.add_argument("--effort", type=float, default=1, help="multiplies every duration")
    add_write_option(parser)
    args = parser.parse_args()
    if args.effort <= 0 or (args.write and args.effort != 1):
        parser.error("--effort must be positive, and 1 with --write")
    for name in args.parts or PARTS:
        conditions = describe_conditions(os.getloadavg()[0])
        table = PARTS[name](args.effort)
        print(f"\n{conditions}\n")
        if args.write:
            write_table(f"make simulator: {name}", f"{table}\n{conditions}")


if __name__ == "__main__":
    main()
