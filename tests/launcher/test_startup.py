"""What `poolwarden run` does to a process, apart from its pools' behaviour."""

import os
import re
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from harness.server import HOST, reserve_port
from poolwarden.launcher.activation import SUPPORTED_SERIES

LAUNCHER = [sys.executable, "-m", "poolwarden", "run"]
PRINT_POOL_MODULE = """
    import psycopg_pool
    print(type(psycopg_pool.ConnectionPool(open=False)).__module__.partition(".")[0])
"""


def test_command_gets_arguments_and_signals_and_sets_the_exit_status():
    script = 'trap "exit 42" TERM; echo "$1"; while :; do sleep 0.02; done'
    command = [*LAUNCHER, "sh", "-c", script, "sh", "--observe"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        first_line = process.stdout.readline()
        process.terminate()
    assert (first_line, process.returncode) == (b"--observe\n", 42)


def test_command_does_not_inherit_an_ignored_sigpipe():
    assert subprocess.run([*LAUNCHER, "sh", "-c", "kill -PIPE $$"]).returncode == -signal.SIGPIPE


def test_missing_command_exits_with_127():
    process = subprocess.run([*LAUNCHER, "no-such-program"], capture_output=True, text=True)
    assert process.returncode == 127
    assert "cannot run 'no-such-program'" in process.stderr


def test_startup_runs_own_sitecustomize_and_imports_no_library(run_program, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARKER = 'own'")
    program = "import sitecustomize, sys; print(sitecustomize.MARKER, *sys.modules)"
    python_path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    marker, *modules = run_program(program, PYTHONPATH=python_path).stdout.split()
    assert marker == "own"
    assert {*modules}.isdisjoint([*SUPPORTED_SERIES, "asyncio", "ssl", "poolwarden.base_pool"])


@pytest.mark.parametrize("position", ["before", "after"])
@pytest.mark.parametrize("agent", ["ddtrace-run", "opentelemetry-instrument"])
def test_apm_launcher_works_in_either_order(run_program, agent, position):
    port, port_holder = reserve_port()  # refuses whatever the agent sends
    program = f"""{PRINT_POOL_MODULE}
    import psycopg
    print(hasattr(psycopg.connect, "__wrapped__"))
    """
    with port_holder:
        process = run_program(
            program,
            **{position: [Path(sys.executable).with_name(agent)]},
            DD_TRACE_AGENT_URL=f"http://{HOST}:{port}",
            DD_INSTRUMENTATION_TELEMETRY_ENABLED="false",
            DD_REMOTE_CONFIGURATION_ENABLED="false",
            DD_CRASHTRACKING_ENABLED="false",
            OTEL_TRACES_EXPORTER="none" if agent != "ddtrace-run" else "",
            OTEL_METRICS_EXPORTER="none",
            OTEL_LOGS_EXPORTER="none",
        )
    assert process.stdout.split() == ["poolwarden", "True"]


def test_only_default_pool_classes_are_replaced(run_program):
    program = """
    import inspect
    import psycopg_pool
    from sqlalchemy import create_engine, pool
    from sqlalchemy.dialects import registry
    from sqlalchemy.dialects.sqlite.pysqlite import SQLiteDialect_pysqlite
    from sqlalchemy.ext.asyncio import create_async_engine

    class OtherDialect(SQLiteDialect_pysqlite):
        name = "other"

    class OwnPool(pool.QueuePool):
        pass

    registry.register("other", "__main__", "OtherDialect")
    for engine in [
        create_engine("sqlite:///a.db"),
        create_async_engine("mysql+asyncmy://"),
        create_engine("sqlite:///a.db", poolclass=pool.NullPool),
        create_engine("sqlite://", poolclass=pool.StaticPool),
        create_engine("sqlite://", poolclass=pool.QueuePool),
        create_engine("sqlite:///a.db", poolclass=OwnPool),
        create_engine("other:///a.db"),
    ]:
        print(type(engine.pool).__name__)
    assert type(psycopg_pool.NullConnectionPool(open=False)) is psycopg_pool.NullConnectionPool
    assert "min_size" in inspect.signature(psycopg_pool.ConnectionPool).parameters
    """
    process = run_program(program)
    assert process.stdout.split() == [
        *("WardenPool", "AsyncWardenPool", "NullPool", "StaticPool"),
        *("QueuePool", "OwnPool", "QueuePool"),
    ]
    assert "other+pysqlite is not supported" in process.stderr


def test_unsupported_library_version_keeps_its_pool(run_program, tmp_path):
    (metadata_directory := tmp_path / "psycopg-3.30.0.dist-info").mkdir()
    (metadata_directory / "METADATA").write_text("Name: psycopg\nVersion: 3.30.0\n")
    process = run_program(PRINT_POOL_MODULE)
    assert process.stdout == "psycopg_pool\n"
    assert "psycopg 3.30.0 is left unchanged" in process.stderr


def test_supported_series_match_the_extras():
    project = tomllib.loads(Path(__file__).parents[2].joinpath("pyproject.toml").read_text())
    extras = str(project["project"]["optional-dependencies"]).replace("-", "_")
    for library, series in SUPPORTED_SERIES.items():
        assert re.search(rf"'{library}(\[\w+])?>={re.escape(series)}\b", extras)


def test_options_override_the_arguments_of_every_pool(run_program, tmp_path, pg_url, mysql_url):
    (tmp_path / "options.toml").write_text('max_size = 9\ntimeout = "2s"\nlanes.batch.max_size = 1')
    program = """
    import asyncio, os
    from urllib.parse import urlsplit
    import asyncpg, django, psycopg_pool, pymysql, sqlalchemy
    from django.conf import settings
    from django.db import connections
    import poolwarden

    def describe(backend, url):
        url = urlsplit(url)
        return dict(ENGINE=f"django.db.backends.{backend}", NAME=url.path[1:], USER=url.username,
                    PASSWORD=url.password or "", HOST=url.hostname, PORT=url.port)

    pymysql.install_as_MySQLdb()
    settings.configure(DATABASES={
        "default": describe("postgresql", os.environ["PG_URL"]),
        "mysql": describe("mysql", os.environ["MYSQL_URL"]),
    })
    django.setup()
    for connection in connections.all():
        connection.cursor().execute("SELECT 1")

    async def main():
        kept = psycopg_pool.ConnectionPool(open=False), sqlalchemy.create_engine("sqlite:///a.db")
        assert (kept[0].min_size, kept[0].max_size, kept[0].timeout) == (3, 3, 2)
        async with asyncpg.create_pool(os.environ["PG_URL"]) as pool:
            assert pool.get_size() == 3
            for each in poolwarden.pools():
                print(each.config.max_size, each.config.timeout, *each.config.lanes)

    asyncio.run(main())
    """
    process = run_program(
        program,
        "--options=options.toml",
        POOLWARDEN_MAX_SIZE="3",
        PG_URL=pg_url,
        MYSQL_URL=mysql_url,
    )
    assert process.stdout.splitlines() == ["3 2.0 batch"] * 5


def test_observing_django_without_a_pool_says_so(run_program):
    program = """
    import django
    from django.conf import settings
    settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.postgresql"}})
    django.setup()
    """
    assert "no pool to observe" in run_program(program, "--observe").stderr
