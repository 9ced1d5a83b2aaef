"""Django and the psycopg_pool drop-in under APM agents."""

import pytest

from tests.instrumentation.agents import AGENTS, run_under_agent


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize(
    ("import_order", "mode"), [("agent_first", "app"), ("agent_last", "engine")]
)
def test_sessions_are_isolated_and_queries_are_traced(pg_url, agent, import_order, mode):
    traced_sql = run_under_agent(
        agent, "-m", "tests.django.instrumented_program", import_order, mode, pg_url
    )
    assert "CREATE TABLE lost" in traced_sql
    if agent != "sentry":  # which has no psycopg integration
        assert "blocking_marker" in traced_sql
        assert "async_marker" in traced_sql
