"""The plugin works under APM agents, and they record what they do under QueuePool."""

import pytest

from tests.instrumentation.agents import AGENTS, run_under_agent
from tests.sqlalchemy.conftest import DRIVERS, create_database


@pytest.mark.parametrize("import_order", ["agent_first", "poolwarden_first"])
@pytest.mark.parametrize("agent", AGENTS)
def test_each_driver_is_isolated_and_traced(request, agent, import_order):
    drivers = [driver for server_drivers in DRIVERS.values() for driver in server_drivers]
    urls = [create_database(request, driver).url.render_as_string(False) for driver in drivers]
    output = run_under_agent(
        agent, "-m", "tests.sqlalchemy.instrumented_program", import_order, *urls
    )
    trace_counts = dict(line.split() for line in output.splitlines())
    assert list(trace_counts) == drivers
    assert min(map(int, trace_counts.values())) >= 3
