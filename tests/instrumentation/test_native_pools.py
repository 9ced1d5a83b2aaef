import pytest

from tests.instrumentation.agents import AGENTS, run_under_agent


@pytest.mark.parametrize("order", ["first", "after_use"])
@pytest.mark.parametrize("agent", AGENTS)
def test_agent_sees_each_statement_and_sessions_stay_isolated(admin, pg_url, agent, order):
    admin.execute("CREATE TABLE items (id integer PRIMARY KEY)")
    output = run_under_agent(agent, "-m", "tests.instrumentation.native_pools", pg_url, order)
    # Of these drivers, Sentry instruments only asyncpg.
    assert output.count("traced: 0") == (3 if agent == "sentry" else 0), output
    assert output.count("traced:") == 4, output
