"""Runs the deployments, and prints their scores."""

from concurrent.futures import ProcessPoolExecutor
from itertools import repeat

from benchmarks.incidents.applications.induce import run_deployment
from benchmarks.incidents.plan import TARGET_ACCURACY
from harness.postgres import Postgres


def run_applications(deployments, job_count, *, verbose=False):
    """Print each miss and a table, and return whether the targets are met."""
    outcomes = []
    with Postgres() as server, ProcessPoolExecutor(job_count) as workers:
        for results in workers.map(run_deployment, deployments, repeat(server.url())):
            outcomes += results
            for outcome in results:
                if verbose or not outcome.is_correct:
                    verdict = "correct" if outcome.is_correct else "INCORRECT"
                    print(f"{verdict} in {outcome.application}: {outcome.incident}")
                    print(f"{outcome.message}\n", flush=True)
    print("| Application | Cause | Variant and evidence | Route or task | False leaks |")
    print("|---" * 5 + "|")
    for name in dict.fromkeys(outcome.application for outcome in outcomes):
        _print_row(name, [outcome for outcome in outcomes if outcome.application == name])
    _print_row("All", outcomes)
    return (
        sum(outcome.has_cause for outcome in outcomes) >= TARGET_ACCURACY * len(outcomes)
        and all(outcome.has_request for outcome in outcomes)
        and not any(outcome.is_false_leak for outcome in outcomes)
    )


def _print_row(label, outcomes):
    fields = "has_cause", "has_remedy", "has_request", "is_false_leak"
    counts = (sum(getattr(outcome, field) for outcome in outcomes) for field in fields)
    print(f"| {label} | {' | '.join(f'{count} of {len(outcomes)}' for count in counts)} |")
