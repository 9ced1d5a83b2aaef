"""A checkout that waits is a span in OpenTelemetry, ddtrace and Sentry."""

import json
import os
import subprocess
import sys
import textwrap

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

from harness.server import HOST, reserve_port
from harness.waiting import wait_until
from tests.detectors.helpers import expect_refusal, find_line

# ddtrace and Sentry change the whole process, so each runs in its own.
SCENARIO = """
import json, sys, threading
from poolwarden import Pool, PoolExhausted

pool = Pool(sys.argv[1], name="shop", max_size=1)
pool.open()
acquired = threading.Event()

def hold_connection():
    with start_trace() as span, pool.acquire():
        output["holder_trace"] = span.trace_id
        acquired.set()
        threading.Event().wait()

output = {}
threading.Thread(target=hold_connection, daemon=True).start()
acquired.wait()
with start_trace() as span:
    output["parent"] = span.span_id
    try:
        pool.acquire(timeout=0.3)
    except PoolExhausted as error:
        report_error(error)
print(json.dumps(output | collect_output()))
"""


def run_scenario(setup, tmp_path):
    port, reservation = reserve_port()  # nothing listens on it
    environment = os.environ | {
        "DD_TRACE_AGENT_URL": f"http://{HOST}:{port}",
        "DD_INSTRUMENTATION_TELEMETRY_ENABLED": "false",
        "DD_REMOTE_CONFIGURATION_ENABLED": "false",
        "DD_CRASHTRACKING_ENABLED": "false",
    }
    (script := tmp_path / "shop.py").write_text(textwrap.dedent(setup) + SCENARIO)
    command = [sys.executable, script, f"sqlite:///{tmp_path}/shop.db", f"{HOST}:{port}"]
    with reservation:
        result = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=60
        )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture
def tracer(monkeypatch):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr("opentelemetry.trace._TRACER_PROVIDER", provider)
    tracer = provider.get_tracer("test")
    tracer.list_waits = lambda: [
        span for span in exporter.get_finished_spans() if span.name == "poolwarden.wait"
    ]
    return tracer


def test_opentelemetry_span_only_for_checkout_that_waits_in_a_trace(make_pool, start, tracer):
    pool = make_pool(name="shop")
    with tracer.start_as_current_span("immediate"):
        conn = pool.acquire()
    expect_refusal(pool, 0.05)
    assert tracer.list_waits() == []
    start(lambda: wait_until(lambda: pool.snapshot().waiting) and conn.close())
    with tracer.start_as_current_span("request") as parent:
        pool.acquire().close()  # line: waiter
    [span] = tracer.list_waits()
    assert span.parent.span_id == parent.get_span_context().span_id
    assert span.status.status_code is StatusCode.UNSET
    assert span.attributes["db.client.connection.pool.name"] == "shop"
    assert find_line("waiter") in span.attributes["poolwarden.call_site"]


def test_opentelemetry_timeout_span_has_cause_and_call_site(make_pool, start, over, tracer):
    pool = make_pool()

    def hold_connection():
        with pool.acquire():  # line: holder
            over.wait()

    start(hold_connection)
    wait_until(lambda: pool.snapshot().in_use)
    with tracer.start_as_current_span("request"):
        expect_refusal(pool, 0.3)
    [span] = tracer.list_waits()
    assert span.status.status_code is StatusCode.ERROR
    assert span.end_time - span.start_time >= 0.29e9
    assert span.attributes["poolwarden.cause"] == "held_idle"
    assert span.attributes["poolwarden.holder.call_site"].endswith(find_line("holder"))


def test_tracer_failure_does_not_replace_pool_error(make_pool, tracer, monkeypatch):
    pool = make_pool()
    monkeypatch.setattr("opentelemetry.trace.get_tracer", lambda name: 1 / 0)
    with tracer.start_as_current_span("request"), pool.acquire():
        assert expect_refusal(pool, 0.05).diagnosis.cause == "deadlock"


def test_ddtrace_timeout_span_has_cause_and_holder_trace(tmp_path):
    setup = """
    from ddtrace.trace import TraceFilter, tracer

    spans = []

    class Collector(TraceFilter):
        def process_trace(self, trace):
            spans.extend(span for span in trace if span.name == "poolwarden.wait")

    tracer.configure(trace_processors=[Collector()])
    start_trace, report_error = lambda: tracer.trace("request"), lambda error: None

    def collect_output():
        [span] = spans
        fields = {"parent_id": span.parent_id, "error": span.error, "duration": span.duration}
        return fields | span.get_tags()
    """
    output = run_scenario(setup, tmp_path)
    assert (output["parent_id"], output["error"]) == (output["parent"], 1)
    assert output["duration"] >= 0.29 and output["poolwarden.cause"] == "held_idle"
    assert "shop.py:" in output["poolwarden.holder.call_site"]
    assert int(output["poolwarden.holder.trace_id"], 16) == output["holder_trace"]


def test_sentry_event_and_span_have_cause_and_later_event_does_not(tmp_path):
    setup = """
    import sys
    import sentry_sdk
    from sentry_sdk.transport import Transport

    items = []

    class Collector(Transport):
        def capture_envelope(self, envelope):
            items.extend(envelope.items)

    sentry_sdk.init(
        f"http://key@{sys.argv[2]}/1",
        transport=Collector,
        traces_sample_rate=1,
        default_integrations=False,
    )

    def start_trace():
        sentry_sdk.traces.new_trace()
        return sentry_sdk.start_span(name="request")

    def report_error(error):
        wrapper = RuntimeError("checkout failed")
        wrapper.__cause__ = error
        sentry_sdk.capture_exception(wrapper)
        sentry_sdk.capture_exception(ValueError("unrelated"))

    def collect_output():
        sentry_sdk.flush()
        events = [item.payload.json for item in items if item.type == "event"]
        batches = [item.payload.json["items"] for item in items if item.type == "span"]
        spans = [span for batch in batches for span in batch]
        return {"events": events, "spans": spans}
    """
    output = run_scenario(setup, tmp_path)
    timeout, unrelated = output["events"]
    assert timeout["tags"]["poolwarden.cause"] == "held_idle"
    assert timeout["tags"]["poolwarden.holder.trace_id"] == output["holder_trace"]
    assert "shop.py:" in timeout["tags"]["poolwarden.holder.call_site"]
    assert "Fix: " in timeout["contexts"]["poolwarden"]["report"]
    assert "poolwarden.cause" not in unrelated.get("tags", {})
    [span] = [span for span in output["spans"] if span["name"] == "poolwarden.wait"]
    assert (span["parent_span_id"], span["status"]) == (output["parent"], "error")
    assert span["attributes"]["poolwarden.cause"]["value"] == "held_idle"
