import json
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

from poolwarden.tools.common.errors import InputError
from poolwarden.tools.doctor.collectors.metrics.source import MetricsSource
from poolwarden.tools.doctor.views import PoolMetrics

SAMPLES = Path(__file__).parents[2] / "cli" / "samples"
ORDERS = PoolMetrics("orders", "HikariCP", 10, 0, 10, 37, 4, returns=50_000, held=1000)
PAGES = json.loads((SAMPLES / "actuator.json").read_text())
NATIVE = """
hikaricp_active_connections{pool="orders",} 10.0
hikaricp_idle_connections{pool="orders",} 0.0
hikaricp_max_connections{pool="orders",} 10.0
hikaricp_pending_threads{pool="orders",} 37.0
hikaricp_connection_timeout_total{pool="orders",} 4.0
hikaricp_connection_usage_millis{pool="orders",quantile="0.5",} NaN
hikaricp_connection_usage_millis_count{pool="orders",} 50000.0
hikaricp_connection_usage_millis_sum{pool="orders",} 1000000.0
"""


@pytest.fixture
def read_saved(tmp_path):
    def read_text(text):
        (file := tmp_path / "metrics").write_text(text, encoding="utf-8-sig", newline="\r\n")
        return MetricsSource(str(file), timeout=30).read_pools()

    return read_text


@pytest.fixture(scope="module")
def actuator():
    """Spring's pages, for the pool `orders` and an unused one, behind the login `ops:p@ss`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            name = url.path.removeprefix("/actuator/metrics/")
            page = next((page for page in PAGES if page["name"] == name), {"names": []})
            page = page | {"availableTags": [{"tag": "pool", "values": ["orders", "un used"]}]}
            if parse_qs(url.query).get("tag") == ["pool:un used"]:
                page["measurements"] = [m | {"value": 0} for m in page["measurements"]]
            self.send_response(
                200 if self.headers["Authorization"] == "Basic b3BzOnBAc3M=" else 401
            )
            self.end_headers()
            self.wfile.write(json.dumps(page).encode())

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{server.server_port}/actuator"
        server.shutdown()


def test_every_hikaricp_format_gives_same_pool(read_saved):
    assert read_saved((SAMPLES / "micrometer.txt").read_text()) == [
        replace(ORDERS, uptime=100, application="shop")
    ]
    assert read_saved(NATIVE) == [ORDERS]
    assert read_saved(json.dumps(PAGES)) == [ORDERS]
    assert read_saved("".join(json.dumps(page) for page in PAGES)) == [ORDERS]


@pytest.mark.parametrize("path", ["", "/metrics/", "/metrics/hikaricp.connections.active"])
def test_any_actuator_page_gives_every_pool(actuator, path):
    orders, unused = MetricsSource(f"http://ops:p%40ss@{actuator}{path}", timeout=30).read_pools()
    assert (orders, unused.name, unused.in_use) == (ORDERS, "un used", 0)


def test_second_reading_counts_only_new_checkouts(actuator):
    source = MetricsSource(f"http://ops:p%40ss@{actuator}", timeout=30)
    orders, _ = source.read_changes(source.read_pools(), 0.01)
    assert (orders.returns, orders.held) == (0, 0)
    assert orders.window >= 0.01


def test_rejected_login_error_omits_password(actuator):
    with pytest.raises(InputError, match=r"^the metrics URL answered 401 for /actuator$"):
        MetricsSource(f"http://ops:wrong@{actuator}", timeout=30).read_pools()


def test_processes_are_separate_and_lanes_are_summed(read_saved):
    lines = [
        f'poolwarden_{name}{{pool="shop",pid="{pid}"{labels}}} {value}'
        for pid in (1, 2)
        for name, labels, value in [
            ("connections", ',state="in_use"', pid),
            ("connections", ',state="idle"', 0),
            ("connections_max", "", 2),
            ("timeouts_total", ',lane="api"', 3),
            ("timeouts_total", ',lane="batch"', 4),
        ]
    ]
    pools = read_saved("\n".join(lines))
    assert [(p.name, p.is_full, p.timeouts) for p in pools] == [
        ("shop@1", False, 7),
        ("shop@2", True, 7),
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<html>Log in</html>", "no metrics of"),
        ('hikaricp_connections_active{pool="a"} many', "malformed"),
        ('hikaricp_connections_active{pool="a"} +Inf', "malformed"),
        ('{"name": ', "malformed"),
        ("db_pool_connections_in_use 1\ndb_pool_connections_in_use 2", "twice"),
        ('{"status": "error", "error": "parse error"}', "query failed: parse error"),
        ((SAMPLES / "peak.json").read_text(), "use `poolwarden size"),
        (json.dumps(PAGES[0]), "neither the size"),
    ],
)
def test_metrics_without_valid_pool_are_rejected(read_saved, text, expected):
    with pytest.raises(InputError, match=expected):
        read_saved(text)


def test_pools_with_equal_names_in_different_applications_are_separate(read_saved):
    text = (SAMPLES / "micrometer.txt").read_text()
    other = text.replace('"shop"', '"billing"').replace("} 10.0", "} 30.0")
    assert [(pool.name, pool.max_size, pool.uptime) for pool in read_saved(text + other)] == [
        ("orders@shop", 10, 100),
        ("orders@billing", 30, 100),
    ]


@pytest.mark.parametrize(
    ("prefix", "gauge", "limit", "pool_label", "state_label"),
    [
        (
            "connection",
            "count",
            "max",
            "db_client_connection_pool_name",
            "db_client_connection_state",
        ),
        (
            "connection",
            "count",
            "limit",
            "db_client_connection_pool_name",
            "db_client_connection_state",
        ),
        ("connections", "usage", "max", "pool_name", "state"),
    ],
)
def test_opentelemetry_gauges_are_read(read_saved, prefix, gauge, limit, pool_label, state_label):
    labels = f'otel_scope_name="db",{pool_label}="shop"'
    assert read_saved(
        f'db_client_{prefix}_{gauge}{{{labels},{state_label}="used"}} 7\n'
        f'db_client_{prefix}_{gauge}{{{labels},{state_label}="idle"}} 1\n'
        f"db_client_{prefix}_{limit}{{{labels}}} 8\n"
        f"db_client_{prefix}_pending_requests{{{labels}}} 5\n"
    ) == [PoolMetrics("shop", "OpenTelemetry", in_use=7, idle=1, max_size=8, waiting=5)]


@pytest.mark.parametrize("gauge", ["in_use 6", "idle 2"])
def test_node_postgres_total_is_open_count_and_not_max_size(read_saved, gauge):
    lines = (f"db_pool_connections_{line}\n" for line in ("total 8", gauge, "waiting 0"))
    assert read_saved("".join(lines)) == [PoolMetrics("(unnamed)", "node-postgres", 6, idle=2)]


def test_pool_exported_by_two_libraries_keeps_its_name(read_saved):
    pools = read_saved(
        'poolwarden_connections{pool="shop",state="in_use"} 1\npoolwarden_waiting{pool="shop"} 0\n'
        'db_client_connections_usage{pool_name="shop",state="used"} 1\n'
        'db_client_connections_max{pool_name="shop"} 5\n'
    )
    assert [pool.name for pool in pools] == ["shop", "shop"]


def test_label_in_two_unicode_forms_is_one_pool(read_saved):
    (pool,) = read_saved(
        'hikaricp_connections_active{pool="caf\xe9"} 3\n'
        'hikaricp_connections_max{pool="cafe\u0301"} 4\n'
    )
    assert (pool.in_use, pool.max_size) == (3, 4)
