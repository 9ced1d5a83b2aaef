"""A sample of benchmarks/incidents/applications: faults that last, which load cannot blur."""

from dataclasses import replace

import pytest

from benchmarks.incidents.applications.induce import run_deployment
from benchmarks.incidents.applications.plan import UNTIL_THE_END, plan_deployments


@pytest.mark.parametrize(
    ("application", "fault"),
    [
        ("fastapi-async", "websocket"),
        ("flask", "stream"),
        # These are each process's first requests, which begin before Django loads the backend.
        ("django-wsgi", "stream"),
        ("django-asgi", "async_view"),
        ("celery", "external_call"),
    ],
)
def test_report_has_cause_variant_and_request(postgres, application, fault):
    [deployment] = plan_deployments(1, 1, [application], [fault])
    incident = replace(deployment.incidents[0], seconds=UNTIL_THE_END, client_count=3)
    deployment = replace(deployment, pool_size=2, timeout=0.6, incidents=(incident,))
    [outcome] = run_deployment(deployment, postgres.url())
    assert outcome.is_correct, outcome.message
