import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from poolwarden import Pool
from poolwarden.telemetry import opentelemetry


@pytest.fixture
def pool(pg_url):
    """A pool that has detached two holders, of which one has reattached."""
    with (
        Pool(pg_url, name="multiplexed", max_size=2) as pool,
        pool.acquire(),
        pool.acquire() as conn,
    ):
        with pool.transaction() as pinned:
            pinned.execute("SELECT now()")
            pool.query("SELECT 1")
        conn.execute("SELECT 1")
        yield pool


def test_prometheus_exports_detached_checkouts(registry, pool):
    labels = {"pool": pool.name}
    assert registry.get_sample_value("poolwarden_detached", labels) == 1
    assert registry.get_sample_value("poolwarden_detaches_total", labels) == 2
    lane_labels = labels | {"lane": "default"}
    assert registry.get_sample_value("poolwarden_reattach_wait_seconds_count", lane_labels) == 1


def test_opentelemetry_exports_detached_checkouts(pool):
    reader = InMemoryMetricReader()
    with opentelemetry.export(pool, meter_provider=MeterProvider([reader], shutdown_on_exit=False)):
        [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
    points = {metric.name: metric.data.data_points[0] for metric in scope.metrics}
    assert points["poolwarden.checkout.detached"].value == 1
    assert points["poolwarden.checkout.detaches"].value == 2
    assert points["poolwarden.checkout.reattach_time"].count == 1
