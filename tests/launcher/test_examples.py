"""Unmodified applications under real servers, exhausted by holders that are in a transaction."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness.server import HOST
from harness.web import EXAMPLES, Gunicorn, Uvicorn

DIRECTORY = EXAMPLES / "unmodified"
# Set this to the interpreter of an environment that has the wheel, in order to test the wheel.
PYTHON = os.environ.get("TEST_WHEEL_PYTHON", sys.executable)
# The server, and the text of the line that checks a connection out.
APPLICATIONS = {
    "sqlalchemy": (Gunicorn, ("--threads", "8", "--preload"), "INSERT INTO"),
    "django": (Gunicorn, ("--threads", "8"), "transaction.atomic()"),
    "psycopg_pool": (Gunicorn, ("--threads", "8"), "pool.connection()"),
    "asyncpg": (Uvicorn, (), "pool.acquire("),
}


@pytest.fixture
def payments():
    """A service that responds once `is_available` is set."""
    is_available = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            is_available.wait(60)
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer((HOST, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        server.is_available = is_available
        yield server
        is_available.set()
        server.shutdown()


def create_server(library, flags, **environment):
    server_class, options, _ = APPLICATIONS[library]

    class LaunchedServer(server_class):
        kill_signal = signal.SIGTERM  # which also ends uvicorn's workers

        def build_command(self):
            command = super().build_command()
            index = command.index(sys.executable)
            launcher = [PYTHON, "-m", "poolwarden", "run", *flags, "--", PYTHON]
            return [*command[:index], *launcher, *command[index + 1 :]]

    return LaunchedServer(
        f"with_{library}:app", DIRECTORY, "--workers", "2", *options, **environment
    )


@pytest.mark.parametrize("flags", [(), ("--observe",)], ids=["replace", "observe"])
@pytest.mark.parametrize("library", APPLICATIONS)
def test_timeout_names_cause_and_line(library, flags, pg_url, admin, payments):
    source = (DIRECTORY / f"with_{library}.py").read_text()
    assert "poolwarden" not in source
    line = source[: source.index(APPLICATIONS[library][2])].count("\n") + 1
    admin.execute("CREATE TABLE orders (id serial)")
    with (
        tempfile.TemporaryDirectory() as watch_directory,
        create_server(
            library,
            flags,
            DATABASE_URL=pg_url,
            PAYMENTS_URL=f"http://{HOST}:{payments.server_port}/",
            POOLWARDEN_WATCH_DIR=watch_directory,
            no_proxy=HOST,
            **({} if sys.executable == PYTHON else {"PYTHONPATH": ""}),
        ) as server,
        ThreadPoolExecutor(5) as executor,
    ):
        try:
            pool_module = server.get("/pool").raise_for_status().text
            assert pool_module.startswith("poolwarden") == (not flags)
            # Two workers have four connections, so at least one request times out.
            requests = [executor.submit(server.get, "/order") for _ in range(5)]
            assert next(as_completed(requests)).result().status_code == 500
            log = server.wait_for_log("Fix")
            report = subprocess.run(
                [PYTHON, "-m", "poolwarden", "watch", "--json", "--dir", watch_directory],
                capture_output=True,
                text=True,
            ).stdout
        finally:
            payments.is_available.set()
        statuses = [request.result().status_code for request in requests]

    message = log[log.index("no connection from") :]
    assert "2 of 2 in use" in message
    assert "Cause: connections are held while the application does something else" in message
    assert re.search(rf"with_{library}\.py:{line}\b.*create_order", message)
    assert "INSERT INTO orders" in message
    assert json.loads(report)["pools"]
    assert f"with_{library}.py:{line}" in report
    assert admin.execute("SELECT count(*) FROM orders").fetchone()[0] == statuses.count(200) >= 2
