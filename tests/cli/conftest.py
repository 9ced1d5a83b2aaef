import json
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from click.testing import CliRunner
from prometheus_client import CollectorRegistry, generate_latest

from poolwarden.cli.main import main
from poolwarden.telemetry import prometheus


@pytest.fixture
def run():
    """Run the command on an 80-column terminal without colour."""

    def run_command(*args, **env):
        env = {"COLUMNS": "80", "POOLWARDEN_TRACEBACK": "1", **env}
        return CliRunner().invoke(main, list(map(str, args)), env=env, catch_exceptions=False)

    return run_command


@pytest.fixture
def report(run):
    """Return the command's JSON output, with its exit status under `status`."""

    def get_report(*args, **env):
        result = run(*args, "--json", **env)
        assert result.exit_code in (0, 1), result.stderr
        return json.loads(result.stdout) | {"status": result.exit_code}

    return get_report


@pytest.fixture
def refusal(run):
    """Return the single error line of a command that exits with status 2."""

    def get_error_line(*args, **env):
        result = run(*args, **env)
        assert (result.exit_code, result.stdout) == (2, "")
        (line,) = result.stderr.splitlines()
        return line

    return get_error_line


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start():
    """Execute a statement in a thread, for statements that block until they are terminated."""

    def start_statement(conn, sql):
        def execute():
            with suppress(Exception):
                conn.cursor().execute(sql)

        thread = threading.Thread(target=execute, daemon=True)
        thread.start()
        return thread

    return start_statement


@pytest.fixture
def start_loop(cleanup):
    """Repeat `run_request(conn)` in one thread per connection, until the test ends."""
    stopped = threading.Event()

    def start_threads(connections, run_request):
        barrier = threading.Barrier(len(connections) + 1)

        def repeat_request(conn):
            barrier.wait()
            with suppress(Exception):  # teardown terminates the session
                while not stopped.is_set():
                    run_request(conn)

        for conn in connections:
            threading.Thread(target=repeat_request, args=[conn], daemon=True).start()
        barrier.wait()

    cleanup.callback(stopped.set)
    return start_threads


@pytest.fixture
def serve_metrics(cleanup):
    """Serve the text that `get_page()` returns on loopback, and return the URL."""

    def start_server(get_page):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = get_page().encode()
                with suppress(OSError):  # the client may have timed out
                    self.send_response(200)
                    self.end_headers()
                    self.wfile.write(body)

            def log_message(self, *args):
                pass

        server = cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        cleanup.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}/metrics"

    return start_server


@pytest.fixture
def serve_pool_metrics(cleanup, serve_metrics):
    def export_pool(pool):
        registry = CollectorRegistry()
        cleanup.enter_context(prometheus.export(pool, registry=registry))
        return serve_metrics(lambda: generate_latest(registry).decode())

    return export_pool
