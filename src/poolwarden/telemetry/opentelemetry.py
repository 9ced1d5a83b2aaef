"""OpenTelemetry, by the `db.client.connection.*` conventions."""

import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any, Final

from opentelemetry import metrics

from poolwarden.base_pool import BasePool
from poolwarden.config import Duration
from poolwarden.snapshot import BUCKETS
from poolwarden.telemetry.exporter import Exporter
from poolwarden.telemetry.opentelemetry_sdk import record_repeated
from poolwarden.telemetry.series import METRICS, Series, iter_observations
from poolwarden.telemetry.tracker import Reading

# A metric that the conventions lack has the prefix `poolwarden.`.
_INSTRUMENTS: Final = {
    "connections": ("db.client.connection.count", "{connection}"),
    "connections_max": ("db.client.connection.limit", "{connection}"),
    "connections_min": ("db.client.connection.idle.min", "{connection}"),
    "waiting": ("db.client.connection.pending_requests", "{request}"),
    "timeouts": ("db.client.connection.timeouts", "{timeout}"),
    "connect_seconds": ("db.client.connection.create_time", "s"),
    "lag_seconds": ("poolwarden.lag", "s"),
    "wait_seconds": ("db.client.connection.wait_time", "s"),
    "hold_seconds": ("db.client.connection.use_time", "s"),
    "lane_in_use": ("poolwarden.lane.used", "{connection}"),
    "lane_waiting": ("poolwarden.lane.pending_requests", "{request}"),
    "lane_max": ("poolwarden.lane.limit", "{connection}"),
    "lane_shedding": ("poolwarden.lane.shedding", "{pool}"),
    "detached": ("poolwarden.checkout.detached", "{checkout}"),
    "detaches": ("poolwarden.checkout.detaches", "{detach}"),
    "reattach_wait_seconds": ("poolwarden.checkout.reattach_time", "s"),
    "leaks": ("poolwarden.connection.leaks", "{connection}"),
    "resets": ("poolwarden.connection.resets", "{reset}"),
    "connect_failures": ("poolwarden.connection.failures", "{attempt}"),
    "connections_opened": ("poolwarden.connection.opened", "{connection}"),
    "connections_closed": ("poolwarden.connection.closed", "{connection}"),
}
_export_counts: Final[Counter[int]] = Counter()  # by provider


def export(
    *pools: BasePool[Any],
    meter_provider: metrics.MeterProvider | None = None,
    interval: Duration = 1,
) -> Exporter:
    """Report the given pools, or every pool of the process, to a provider or to the global one.

    Each collection is up to date. Counts are also recorded every `interval`, to spread the work.
    """
    return _OpenTelemetryExporter(meter_provider, pools, interval).start()


class _OpenTelemetryExporter(Exporter):
    def __init__(
        self,
        provider: metrics.MeterProvider | None,
        pools: tuple[BasePool[Any], ...],
        interval: Duration,
    ) -> None:
        self._provider = provider
        self._gauges: dict[Series, int] = {}
        self._instruments: dict[str, Any] = {}
        super().__init__(provider, pools, interval)

    def _attach(self) -> None:
        # A meter keeps the first callback for a name, so each export needs a meter of its own.
        export_index = _export_counts[id(self._provider)]
        _export_counts[id(self._provider)] += 1
        scope = f"poolwarden.{export_index}" if export_index else "poolwarden"
        meter = metrics.get_meter(scope, meter_provider=self._provider)
        for metric_name, (name, unit) in _INSTRUMENTS.items():
            kind, _, description = METRICS[metric_name]
            if kind == "gauge":
                observe = functools.partial(self._observe, metric_name)
                meter.create_observable_up_down_counter(name, [observe], unit, description)
            elif kind == "counter":
                self._instruments[metric_name] = meter.create_counter(name, unit, description)
            else:
                self._instruments[metric_name] = meter.create_histogram(
                    name, unit, description, explicit_bucket_boundaries_advisory=BUCKETS
                )

    def _observe(self, name: str, _: metrics.CallbackOptions) -> Iterator[metrics.Observation]:
        if self._stopped:
            return
        if name == "connections":  # the first callback of a collection; the rest reuse its reading
            self.flush()
        for series, gauge_value in self._gauges.items():
            if series.name == name:
                yield metrics.Observation(gauge_value, _build_attributes(series))

    def _publish(self, reading: Reading) -> None:
        self._gauges = reading.gauges
        for series, delta in reading.deltas.items():
            instrument, attributes = self._instruments[series.name], _build_attributes(series)
            if series.metric.kind == "counter":
                instrument.add(delta[0], attributes)
                continue
            for value, count in iter_observations(delta):
                record_repeated(instrument, value, count, attributes)


def _build_attributes(series: Series) -> dict[str, str]:
    labels = series.labels
    attributes = {"db.client.connection.pool.name": labels.pop("pool")}
    if state := labels.pop("state", None):
        attributes["db.client.connection.state"] = "used" if state == "in_use" else state
    return attributes | {f"poolwarden.{label}": value for label, value in labels.items()}
