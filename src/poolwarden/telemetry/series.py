"""The metric definitions, and their values in a snapshot. Each exporter maps the names."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Final, Literal, NamedTuple, get_args

from poolwarden.adapter_api.inspection import CLOSE_REASONS
from poolwarden.snapshot import BUCKETS, Cause, Histogram, Snapshot


class Metric(NamedTuple):
    kind: Literal["gauge", "counter", "histogram"]
    labels: tuple[str, ...]
    help: str


_POOL: Final = ("pool",)
_LANE: Final = ("pool", "lane")
METRICS: Final = {
    "connections": Metric("gauge", ("pool", "state"), "Open connections, idle or in use."),
    "connections_total_size": Metric("gauge", _POOL, "Open connections."),
    "connections_max": Metric("gauge", _POOL, "The max_size option."),
    "connections_min": Metric("gauge", _POOL, "The min_size option."),
    "waiting": Metric("gauge", _POOL, "Checkouts that wait for a connection."),
    "detached": Metric("gauge", _POOL, "Checkouts that multiplexing has detached."),
    "lane_in_use": Metric("gauge", _LANE, "Connections that a lane holds."),
    "lane_waiting": Metric("gauge", _LANE, "Checkouts that wait in a lane."),
    "lane_max": Metric("gauge", _LANE, "The most connections that a lane may hold."),
    "lane_shedding": Metric("gauge", _LANE, "Pools in which the lane is shedding load."),
    "wait_seconds": Metric("histogram", _LANE, "The wait of checkouts that were served."),
    "reattach_wait_seconds": Metric("histogram", _LANE, "The wait of detached checkouts."),
    "hold_seconds": Metric("histogram", _LANE, "Time from checkout to return."),
    "connect_seconds": Metric("histogram", _POOL, "Time to open a connection and set it up."),
    "lag_seconds": Metric("histogram", _POOL, "How late the pool's maintenance timer fired."),
    "timeouts": Metric("counter", (*_LANE, "cause"), "Checkouts that timed out or were refused."),
    "detaches": Metric("counter", _POOL, "Times that an idle holder was detached."),
    "leaks": Metric("counter", _POOL, "Connections dropped, or held past leak_threshold."),
    "resets": Metric("counter", _POOL, "Sessions that were reset on their return."),
    "connect_failures": Metric("counter", _POOL, "Connection attempts that failed."),
    "connections_opened": Metric("counter", _POOL, "Connections opened."),
    "connections_closed": Metric("counter", ("pool", "reason"), "Connections closed."),
}


class Series(NamedTuple):
    name: str
    values: tuple[str, ...]  # of the metric's labels

    @property
    def metric(self) -> Metric:
        return METRICS[self.name]

    @property
    def labels(self) -> dict[str, str]:
        return dict(zip(self.metric.labels, self.values, strict=True))


# One number for a counter. For a histogram, the count of each bucket and then the sum.
type Amounts = Sequence[float]


def iter_gauges(snapshot: Snapshot, pool: str) -> Iterator[tuple[Series, int]]:
    yield Series("connections", (pool, "idle")), snapshot.idle
    yield Series("connections", (pool, "in_use")), snapshot.in_use
    yield Series("connections_total_size", (pool,)), snapshot.total
    yield Series("connections_max", (pool,)), snapshot.max_size
    yield Series("connections_min", (pool,)), snapshot.min_size
    yield Series("waiting", (pool,)), snapshot.waiting
    yield Series("detached", (pool,)), snapshot.detached
    for name, lane in snapshot.lanes.items():
        yield Series("lane_in_use", (pool, name)), lane.in_use
        yield Series("lane_waiting", (pool, name)), lane.waiting
        yield Series("lane_max", (pool, name)), lane.max_size
        yield Series("lane_shedding", (pool, name)), int(lane.shedding)


def iter_counters(snapshot: Snapshot, pool: str) -> Iterator[tuple[Series, Amounts]]:
    counters = snapshot.counters
    yield Series("connect_seconds", (pool,)), _flatten_histogram(counters.connect)
    yield Series("lag_seconds", (pool,)), _flatten_histogram(counters.lag)
    yield Series("detaches", (pool,)), [counters.detaches]
    yield Series("leaks", (pool,)), [counters.leaks]
    yield Series("resets", (pool,)), [counters.resets]
    yield Series("connect_failures", (pool,)), [counters.connect_failures]
    yield Series("connections_opened", (pool,)), [counters.opened]
    for reason, count in _fill_zeros(counters.closed, CLOSE_REASONS):
        yield Series("connections_closed", (pool, reason)), [count]
    for name, lane in snapshot.lanes.items():
        yield Series("wait_seconds", (pool, name)), _flatten_histogram(lane.wait)
        yield Series("reattach_wait_seconds", (pool, name)), _flatten_histogram(lane.reattach_wait)
        yield Series("hold_seconds", (pool, name)), _flatten_histogram(lane.hold)
        for cause, count in _fill_zeros(lane.timeouts, get_args(Cause.__value__)):
            yield Series("timeouts", (pool, name, cause)), [count]


def iter_observations(histogram: Amounts) -> Iterator[tuple[float, int]]:
    """Yield (value, count) pairs that reproduce `histogram`'s bucket counts and sum."""
    *bucket_counts, total = histogram
    bounds = zip(
        (0.0, *BUCKETS), (*BUCKETS, max(total, 2 * BUCKETS[-1])), bucket_counts, strict=True
    )
    spans = [(low, high - low, int(count)) for low, high, count in bounds if count]
    if not spans:
        return
    min_sum = sum(low * count for low, _, count in spans)
    sum_range = sum(width * count for _, width, count in spans)
    # A bucket does not include its lower bound, and rounding must not pass its upper one.
    fraction = min(max((total - min_sum) / sum_range, 1e-9), 1 - 1e-9)
    for low, width, count in spans:
        yield low + width * fraction, count


def _flatten_histogram(histogram: Histogram) -> Amounts:
    return [*histogram.counts, histogram.sum]


def _fill_zeros(counted: Mapping[str, int], known: Sequence[str]) -> Iterator[tuple[str, int]]:
    # A rate query misses the first increase of a series that had no earlier sample.
    return iter({**dict.fromkeys(known, 0), **counted}.items())
