"""`poolwarden simulate`."""

import csv
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from poolwarden.cli.options import COUNT, COUNT_OR_ZERO, DURATION, POSITIVE_NUMBER, json_option
from poolwarden.cli.output import FINDINGS, NO_FINDINGS, Failure, print_json
from poolwarden.config import Config
from poolwarden.diagnosis.view_model import Sample
from poolwarden.tools.simulation.instance import QueueOverflow
from poolwarden.tools.simulation.presets import PRESETS
from poolwarden.tools.simulation.scenario import ARRIVALS, DISTRIBUTIONS, Scenario, Traffic
from poolwarden.tools.simulation.world import Result, run_scenario

# Without --duration, a load given by --rate and --hold runs long enough for stable statistics.
_DEFAULT_REQUEST_COUNT = 500_000
_MAX_DEFAULT_DURATION = 7200
_PROGRESS_DELAY = 1.0  # seconds before progress shows


@click.command(epilog=f"Presets: {', '.join(PRESETS)}.")
@click.argument("source", metavar="[PRESET|FILE.toml]", required=False)
@click.option("--rate", type=POSITIVE_NUMBER, help="Requests a second.")
@click.option("--hold", type=DURATION, help="Mean time that a request holds its connection.")
@click.option(
    "--distribution", type=click.Choice(list(DISTRIBUTIONS)), help="Distribution of hold times."
)
@click.option("--arrivals", type=click.Choice(list(ARRIVALS)))
@click.option("--leak", type=float, metavar="P", help="Probability of a leak, from 0 to 1.")
@click.option(
    "--writes-first/--reads-first",
    default=None,
    help="Whether a request writes before it pauses or leaks, which prevents a detach.",
)
@click.option("--min-size", type=COUNT_OR_ZERO)
@click.option("--max-size", type=COUNT)
@click.option("--timeout", type=DURATION, help="Checkout timeout.")
@click.option("--duration", type=DURATION, help="Simulated time to run for.")
@click.option("--seed", type=int, metavar="N")
@click.option(
    "--protections",
    type=click.Choice(["on", "off", "both"]),
    default="on",
    help="Off behaves as a conventional pool; both compares the two.",
)
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print the time series as CSV.")
def simulate(
    source: str | None, protections: str, as_json: bool, as_csv: bool, **options: Any
) -> int:
    """Run the pool's own rules on a virtual clock.

    Give a preset, a scenario file, or --rate and --hold. Options override a scenario's values.
    """
    if as_json and as_csv:
        raise Failure("choose one of --json and --csv")
    changes = {name: value for name, value in options.items() if value is not None}
    try:
        scenario = _load_scenario(source, changes).replace_fields(**changes)
    except ValueError as error:
        raise Failure(str(error)) from None
    modes = {"on": [True], "off": [False], "both": [False, True]}[protections]
    try:
        results = _run_scenarios([scenario.replace_fields(protected=mode) for mode in modes])
    except QueueOverflow as error:
        raise Failure(str(error)) from None
    if as_json:
        unprotected = {"unprotected": results[0].to_dict()} if len(results) > 1 else {}
        print_json(results[-1].to_dict() | unprotected)
    elif as_csv:
        _print_csv(results)
    else:
        from poolwarden.cli.simulate.render import print_results

        print_results(results)
    return FINDINGS if results[-1].diagnosis or results[-1].to_dict()["leaked"] else NO_FINDINGS


def _load_scenario(source: str | None, changes: dict[str, Any]) -> Scenario:
    if source in PRESETS:
        return PRESETS[source]
    if source is not None:
        if not source.lower().endswith(".toml") and not Path(source).exists():
            raise Failure(f"{source!r} is no file, and the presets are {', '.join(PRESETS)}")
        from poolwarden.tools.simulation.scenario_file import read_scenario

        return read_scenario(Path(source))
    if "rate" not in changes and "hold" not in changes:
        return PRESETS["normal"]
    if "rate" not in changes or "hold" not in changes:
        raise Failure("without a preset or a file, give both --rate and --hold")
    size = changes.get("max_size", Config.max_size)
    return Scenario(
        traffic=(Traffic(rate=changes["rate"], hold=changes["hold"]),),
        pool=Config(min_size=size, max_size=size),
        duration=min(
            max(round(_DEFAULT_REQUEST_COUNT / changes["rate"]), 10), _MAX_DEFAULT_DURATION
        ),
    )


def _run_scenarios(scenarios: Sequence[Scenario]) -> list[Result]:
    """Run `scenarios`, with progress on stderr: updated in place on a terminal, else per 10%."""
    results: list[Result] = []
    started_at, shown_step, on_terminal = time.monotonic(), -1, sys.stderr.isatty()

    def report_progress(fraction: float) -> None:
        nonlocal shown_step
        done, elapsed = (len(results) + fraction) / len(scenarios), time.monotonic() - started_at
        step = int(done * (1000 if on_terminal else 10))
        if step != shown_step and elapsed > _PROGRESS_DELAY * (1 if on_terminal else 10):
            shown_step = step
            line = f"Simulating: {done:.1%}, about {elapsed / done - elapsed:,.0f} s to go"
            click.echo(f"\r{line}\x1b[K" if on_terminal else line, err=True, nl=not on_terminal)

    try:
        for scenario in scenarios:
            results.append(run_scenario(scenario, report_progress))
    finally:
        if on_terminal and shown_step >= 0:
            click.echo("\r\x1b[K", err=True, nl=False)
    return results


def _print_csv(results: Sequence[Result]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["protections", *Sample._fields])
    for result in results:
        mode = "on" if result.scenario.protected else "off"
        for sample in result.samples:
            writer.writerow([mode, *(round(v, 6) if isinstance(v, float) else v for v in sample)])
