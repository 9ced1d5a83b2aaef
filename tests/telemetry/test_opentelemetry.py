import re
import time

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.semconv._incubating.attributes import db_attributes
from opentelemetry.semconv._incubating.metrics import db_metrics

from poolwarden import PoolExhausted
from poolwarden.telemetry import opentelemetry


@pytest.fixture
def busy(new_pool):
    """A pool that has served three checkouts and refused one, and a way to collect from it."""
    pool, reader = new_pool(max_size=1), InMemoryMetricReader()
    provider = MeterProvider([reader], shutdown_on_exit=False)

    def collect():
        (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
        return {metric.name: metric for metric in scope.metrics}

    with opentelemetry.export(pool, meter_provider=provider):
        pool.query("SELECT 1")
        pool.query("SELECT 1")
        with pool.acquire():
            time.sleep(0.03)
            with pytest.raises(PoolExhausted):
                pool.acquire(timeout=0)
        yield pool, collect


def test_instruments_match_semantic_conventions(busy):
    class Meter:
        def __getattr__(self, create):
            return lambda name, unit, **_: (name, unit, create.removeprefix("create_"))

    conventional = [m for name, m in busy[1]().items() if not name.startswith("poolwarden.")]
    assert len(conventional) == 8
    for metric in conventional:
        create = getattr(db_metrics, f"create_{metric.name.replace('.', '_')}")
        monotonic = getattr(metric.data, "is_monotonic", None)
        kind = {None: "histogram", True: "counter", False: "up_down_counter"}[monotonic]
        assert create(Meter()) == (metric.name, metric.unit, kind)
        assert not re.search("deprecated", create.__doc__, re.IGNORECASE)
        for point in metric.data.data_points:
            assert point.attributes[db_attributes.DB_CLIENT_CONNECTION_POOL_NAME] == busy[0].name


def test_collection_is_current_and_counts_once(busy):
    pool, collect = busy
    collect()
    with pool.acquire():
        points = {name.rpartition(".")[2]: m.data.data_points for name, m in collect().items()}
    state = db_attributes.DB_CLIENT_CONNECTION_STATE
    assert {p.attributes[state]: p.value for p in points["count"]} == {"idle": 0, "used": 1}
    assert sum(point.value for point in points["timeouts"]) == 1
    (used,), hold = points["use_time"], pool.snapshot().lanes["default"].hold
    assert used.count == 3
    assert used.sum == pytest.approx(hold.sum, abs=0.5)
    (used,) = collect()["db.client.connection.use_time"].data.data_points
    assert tuple(used.bucket_counts) == hold.counts
    assert used.sum == pytest.approx(hold.sum, rel=1e-4)


def test_second_export_to_one_provider_reports_metrics(new_pool):
    pool, reader = new_pool(), InMemoryMetricReader()
    provider = MeterProvider([reader], shutdown_on_exit=False)
    opentelemetry.export(pool, meter_provider=provider).stop()
    with opentelemetry.export(pool, meter_provider=provider):
        scopes = reader.get_metrics_data().resource_metrics[0].scope_metrics
    limits = [m for scope in scopes for m in scope.metrics if m.name.endswith("connection.limit")]
    assert [point.value for m in limits for point in m.data.data_points] == [10]
