"""Runs a program under an APM agent, in a process of its own, since agents patch globally.

The program calls `start_agent()` before or after its imports, and `list_traced_sql()` at its end.
ddtrace sends to a mock on loopback; the other two keep their spans in memory.
"""

import http.server
import importlib
import os
import subprocess
import sys
import threading
from pathlib import Path

AGENTS = ["ddtrace", "opentelemetry", "sentry"]
_OPENTELEMETRY_INSTRUMENTORS = {
    "psycopg": "PsycopgInstrumentor",
    "psycopg2": "Psycopg2Instrumentor",
    "asyncpg": "AsyncPGInstrumentor",
    "pymysql": "PyMySQLInstrumentor",
    "sqlite3": "SQLite3Instrumentor",
    "sqlalchemy": "SQLAlchemyInstrumentor",
}
_readers = []


def run_under_agent(agent, *arguments, timeout=100, **environment):
    """Run `python *arguments`, in which `start_agent` starts `agent`. Returns its output."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"AGENT": agent} | environment,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def start_agent(*libraries):
    """Instrument `libraries`, by their import names, with the agent named in $AGENT."""
    starters = {
        "ddtrace": _start_ddtrace,
        "opentelemetry": _start_opentelemetry,
        "sentry": _start_sentry,
    }
    if agent := os.environ.get("AGENT"):
        _readers.append(starters[agent](libraries))


def list_traced_sql():
    return [str(text) for read in _readers for text in read()]


class _MockAgent(http.server.BaseHTTPRequestHandler):
    def do_PUT(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"{}")

    do_GET = do_POST = do_PUT

    def log_message(self, *arguments):
        pass


def _start_ddtrace(libraries):
    mock = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _MockAgent)
    threading.Thread(target=mock.serve_forever, daemon=True).start()
    os.environ.update(
        DD_TRACE_AGENT_URL=f"http://127.0.0.1:{mock.server_port}",
        DD_DOGSTATSD_URL=f"udp://127.0.0.1:{mock.server_port}",
        DD_CRASHTRACKING_ENABLED="false",
        DD_INSTRUMENTATION_TELEMETRY_ENABLED="false",
        DD_REMOTE_CONFIGURATION_ENABLED="false",
    )
    import ddtrace
    from ddtrace.trace import TraceFilter, tracer

    spans = []

    class SpanRecorder(TraceFilter):
        def process_trace(self, trace):
            spans.extend(trace)  # returning None drops the trace

    tracer.configure(trace_processors=[SpanRecorder()])
    ddtrace.patch(**{name.removesuffix("2"): True for name in libraries})
    return lambda: [span.resource for span in spans]


def _start_opentelemetry(libraries):
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    for name in _OPENTELEMETRY_INSTRUMENTORS.keys() & set(libraries):
        module = importlib.import_module(f"opentelemetry.instrumentation.{name}")
        getattr(module, _OPENTELEMETRY_INSTRUMENTORS[name])().instrument(skip_dep_check=True)
    return lambda: [
        span.attributes.get("db.statement") or span.attributes.get("db.query.text")
        for span in exporter.get_finished_spans()
    ]


def _start_sentry(libraries):
    import sentry_sdk
    from sentry_sdk.transport import Transport

    class DiscardingTransport(Transport):
        def capture_envelope(self, envelope):
            pass

    messages = []
    sentry_sdk.init(
        dsn="http://key@127.0.0.1:1/1",
        transport=DiscardingTransport,
        traces_sample_rate=1.0,
        before_breadcrumb=lambda crumb, hint: messages.append(crumb.get("message")),
    )
    return lambda: messages
