"""The MySQL and SQLite drivers under APM agents, which wrap connections and cursors."""

import sqlite3
from contextlib import closing

import pytest

from tests.instrumentation.agents import AGENTS, run_under_agent

# Both trace PyMySQL and sqlite3, and through sqlite3 also aiosqlite. Sentry traces none of them.
EXPECTED_SPAN_COUNTS = {"ddtrace": 3, "opentelemetry": 3, "sentry": 0}


@pytest.mark.parametrize("order", ["agent-first", "pool-first"])
@pytest.mark.parametrize("agent", AGENTS)
def test_sessions_are_isolated_and_statements_traced(agent, order, mariadb, mysql_url, tmp_path):
    mariadb.execute(
        "CREATE TABLE serials (id int AUTO_INCREMENT PRIMARY KEY)",
        database=mysql_url.rpartition("/")[2],
    )
    with closing(sqlite3.connect(path := tmp_path / "test.db")) as conn:
        conn.execute("CREATE TABLE serials (id integer PRIMARY KEY)")
    program = "-m", "tests.drivers.instrumented_program"
    output = run_under_agent(agent, *program, mysql_url, f"sqlite:///{path}", order)
    assert int(output) == EXPECTED_SPAN_COUNTS[agent]
