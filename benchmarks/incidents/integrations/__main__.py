"""Run the set through each integration, print each miss and a table, and fail below the target."""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor

from benchmarks.incidents.integrations.adapters import INTEGRATIONS
from benchmarks.incidents.integrations.runner import run, silence_logs
from benchmarks.incidents.plan import TARGET_ACCURACY, VARIANTS, plan
from harness.postgres import Postgres


def main():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.incidents.integrations", description=__doc__
    )
    parser.add_argument(
        "--integration", choices=INTEGRATIONS, action="append", help="the default is all"
    )
    parser.add_argument(
        "--cause", choices=[cause or "healthy" for cause in VARIANTS], action="append"
    )
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--each", type=int, default=10, help="incidents of each cause")
    parser.add_argument("--jobs", type=int, default=3, help="incidents to run at once")
    options = parser.parse_args()
    incidents = [
        incident
        for incident in plan(options.seed, options.each)
        if not options.cause or (incident.cause or "healthy") in options.cause
    ]
    with Postgres() as server:
        results = {
            integration: _run_all(integration, incidents, server.url(), options.jobs)
            for integration in options.integration or INTEGRATIONS
        }
    print("| Integration | Right cause | Right line | False alarms |\n|---|---|---|---|")
    return not all([_print_row(integration, outcomes) for integration, outcomes in results.items()])  # noqa: C419


def _run_all(integration, incidents, url, jobs):
    outcomes = []
    with ProcessPoolExecutor(jobs, initializer=silence_logs) as workers:
        for future in [workers.submit(run, integration, incident, url) for incident in incidents]:
            if outcome := future.result():
                outcomes.append(outcome)
                if not outcome.is_correct:
                    print(
                        f"INCORRECT in {integration}: {outcome.incident!r}\n{outcome.message}\n",
                        flush=True,
                    )
    return outcomes


def _print_row(integration, outcomes):
    """Returns whether the integration meets the native pool's target."""
    causes = [o.cause == o.incident.cause for o in outcomes if o.incident.cause]
    lines = [o.is_line_correct for o in outcomes if o.is_line_correct is not None]
    alarms = [not o.is_correct for o in outcomes if not o.incident.cause]
    cells = (f"{sum(column)} of {len(column)}" for column in (causes, lines, alarms))
    print(f"| {integration} | {' | '.join(cells)} |")
    return sum(causes) >= TARGET_ACCURACY * len(causes) and all(lines) and not any(alarms)


if __name__ == "__main__":
    sys.exit(main())
