"""Induce incidents in applications under uvicorn, gunicorn and Celery, and score each report."""

import argparse
import sys

from benchmarks.incidents.applications.plan import APPLICATIONS, FAULTS, plan_deployments
from benchmarks.incidents.applications.report import run_applications


def main():
    parser = argparse.ArgumentParser(f"python -m {__package__}", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=2, help="processes of each application")
    parser.add_argument("--jobs", type=int, default=2, help="applications to run at once")
    parser.add_argument("--application", choices=APPLICATIONS, action="append")
    parser.add_argument("--fault", choices=FAULTS, action="append")
    parser.add_argument("--verbose", action="store_true", help="print every message")
    options = parser.parse_args()
    deployments = plan_deployments(
        options.seed, options.rounds, options.application or APPLICATIONS, options.fault or FAULTS
    )
    return not run_applications(deployments, options.jobs, verbose=options.verbose)


if __name__ == "__main__":
    sys.exit(main())
