"""Induce incidents in the native pools, then in applications, and fail below the targets."""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat

from benchmarks.incidents.applications.plan import plan_deployments
from benchmarks.incidents.applications.report import run_applications
from benchmarks.incidents.induce import run, silence_logs
from benchmarks.incidents.plan import TARGET_ACCURACY, VARIANTS, plan
from harness.postgres import Postgres


def main():
    parser = argparse.ArgumentParser(prog="make incidents", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--each", type=int, default=30, help="incidents of each cause")
    parser.add_argument("--jobs", type=int, default=3, help="incidents to run at once")
    parser.add_argument("--cause", choices=[cause or "healthy" for cause in VARIANTS])
    parser.add_argument("--rounds", type=int, default=2, help="processes of each application")
    parser.add_argument("--verbose", action="store_true", help="print every message")
    options = parser.parse_args()
    incidents = plan(options.seed, options.each)
    incidents = [each for each in incidents if options.cause in (None, each.cause or "healthy")]

    outcomes = []
    with (
        Postgres() as server,
        ProcessPoolExecutor(options.jobs, initializer=silence_logs) as workers,
    ):
        for outcome in workers.map(run, incidents, repeat(server.url())):
            outcomes.append(outcome)
            if options.verbose or not outcome.is_correct:
                verdict = "correct" if outcome.is_correct else "INCORRECT"
                print(f"{verdict}: {outcome.incident!r}\n{outcome.message}\n", flush=True)

    faults = [outcome for outcome in outcomes if outcome.incident.cause]
    controls = [outcome for outcome in outcomes if not outcome.incident.cause]
    print("| Induced | Right cause | Right line |\n|---|---|---|")
    for cause in filter(None, VARIANTS):
        _print_row(f"`{cause}`", [outcome for outcome in faults if outcome.incident.cause == cause])
    _print_row("All", faults)
    alarms = sum(not control.is_correct for control in controls)
    print(f"\nHealthy busy pools that raised an alarm: {alarms} of {len(controls)}")
    named = sum(outcome.cause == outcome.incident.cause for outcome in faults)
    wrong_lines = sum(outcome.is_line_correct is False for outcome in faults)
    print()
    deployments = [] if options.cause else plan_deployments(options.seed, options.rounds)
    if deployments and not run_applications(deployments, 2, verbose=options.verbose):
        return True
    return named < TARGET_ACCURACY * len(faults) or wrong_lines > 0 or alarms > 0


def _print_row(label, outcomes):
    named = sum(outcome.cause == outcome.incident.cause for outcome in outcomes)
    lines = [outcome.is_line_correct for outcome in outcomes if outcome.is_line_correct is not None]
    shown = f"{sum(lines)} of {len(lines)}" if lines else "not applicable"
    print(f"| {label} | {named} of {len(outcomes)} | {shown} |")


if __name__ == "__main__":
    sys.exit(main())
