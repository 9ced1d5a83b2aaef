import pytest
from opentelemetry.sdk.metrics import Histogram, MeterProvider
from opentelemetry.sdk.metrics.export import AggregationTemporality, InMemoryMetricReader
from opentelemetry.sdk.metrics.view import (
    DropAggregation,
    ExplicitBucketHistogramAggregation,
    ExponentialBucketHistogramAggregation,
    View,
)

from poolwarden.telemetry import opentelemetry_sdk
from poolwarden.telemetry.opentelemetry_sdk import record_repeated

VIEWS = {
    "default": [],
    "filtered": [View(instrument_name="wait", attribute_keys={"pool"})],
    "two_views": [
        View(instrument_name="wait", aggregation=ExplicitBucketHistogramAggregation([1], False)),
        View(instrument_name="wait", aggregation=DropAggregation()),
    ],
    "exponential": [
        View(instrument_name="wait", aggregation=ExponentialBucketHistogramAggregation())
    ],
}


def record_in_loop(histogram, value, count, attributes):
    for _ in range(count):
        histogram.record(value, attributes)


def collect_points(record, views):
    delta_reader = InMemoryMetricReader({Histogram: AggregationTemporality.DELTA})
    readers, points = [InMemoryMetricReader(), delta_reader], []
    provider = MeterProvider(readers, views=views, shutdown_on_exit=False)
    histogram = provider.get_meter("test").create_histogram("wait")
    for value, count, lane in [(0.25, 100, "api"), (8.0, 1, "api"), (32.0, 7, "batch")]:
        record(histogram, value, count, {"pool": "shop", "lane": lane})
        for reader in readers:
            [metric] = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
            points += [
                {name: field for name, field in vars(point).items() if "time" not in name}
                for point in metric.data.data_points
            ]
    return points


@pytest.mark.parametrize("views", VIEWS.values(), ids=VIEWS)
def test_repeated_record_equals_separate_records(views):
    assert collect_points(record_repeated, views) == collect_points(record_in_loop, views)


@pytest.mark.parametrize(("is_supported", "expected_call_count"), [(True, 1), (False, 50)])
def test_only_supported_sdk_version_is_updated_in_bulk(
    monkeypatch, is_supported, expected_call_count
):
    """Fails when the installed SDK is not in SUPPORTED_VERSIONS: check its source, then add it."""
    if not is_supported:
        monkeypatch.setattr(opentelemetry_sdk, "SUPPORTED_VERSIONS", set())
    provider, calls = MeterProvider([InMemoryMetricReader()], shutdown_on_exit=False), []
    histogram = provider.get_meter("test").create_histogram("wait")
    monkeypatch.setattr(histogram, "record", lambda *args: calls.append(args))
    record_repeated(histogram, 0.5, 50, {})
    assert len(calls) == expected_call_count
