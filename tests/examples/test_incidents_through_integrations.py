"""A sample of benchmarks/incidents/integrations: faults that last, which load cannot blur."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import pytest

from benchmarks.incidents.integrations.adapters import INTEGRATIONS
from benchmarks.incidents.integrations.runner import run, silence_logs
from benchmarks.incidents.plan import plan

BASE_INCIDENT = replace(
    plan(seed=1, each=1)[0], size=2, timeout=0.5, background=0, secondary_cause=None
)
FAULTS = [
    replace(BASE_INCIDENT, cause="leak", variant="remember", runtime="threads"),
    replace(BASE_INCIDENT, cause="held_idle", variant="pay", runtime="asyncpg"),
]


@pytest.fixture(scope="module")
def process():
    """Django can be set up only once in a process, and other tests have settings of their own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), silence_logs) as process:
        yield process


@pytest.mark.parametrize(
    "integration", [integration for integration in INTEGRATIONS if integration != "native"]
)
def test_cause_and_the_applications_line_are_named(integration, process, postgres):
    for incident in FAULTS:
        outcome = process.submit(run, integration, incident, postgres.url()).result(60)
        assert (outcome.cause, outcome.is_line_correct) == (incident.cause, True), outcome.message
