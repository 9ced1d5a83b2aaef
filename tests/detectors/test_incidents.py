"""A sample of benchmarks/incidents: two of each cause, with holds that load cannot blur."""

import subprocess
import sys
from dataclasses import replace

import pytest

from benchmarks.incidents.induce import run
from benchmarks.incidents.plan import plan

SAMPLE = [incident for incident in plan(seed=7, each=2) if incident.cause]


@pytest.mark.parametrize("incident", SAMPLE, ids=str)
def test_cause_and_the_line_are_named(incident, postgres):
    quick = replace(
        incident,
        size=min(incident.size, 6),
        timeout=0.5,
        short_hold=0.02,
        long_hold=max(incident.long_hold, 0.3),
    )
    outcome = run(quick, postgres.url())
    assert outcome.is_correct, outcome.message


def test_outbox_example_removes_exhaustion(pg_url, pytestconfig):
    command = [sys.executable, pytestconfig.rootpath / "examples/outbox.py", pg_url]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    before, after = done.stdout.split("With an outbox")
    assert "while the application does something else" in before and "charge_card()" in before
    assert "12 accepted, 0 refused" in after and "12 charged" in after
