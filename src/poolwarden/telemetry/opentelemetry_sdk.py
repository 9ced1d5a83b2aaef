"""Records one value many times in an OpenTelemetry histogram, in constant time.

The API takes one value for each call, which costs two calls for each checkout. This is the only
module that uses private names of opentelemetry-sdk. With another version, provider or aggregation
it makes those calls.
"""

from bisect import bisect_left
from collections.abc import Mapping
from typing import Any, Final

# The releases whose source this module was checked against, as (major, minor).
SUPPORTED_VERSIONS: Final = {("1", "46")}


def record_repeated(
    histogram: Any, value: float, count: int, attributes: Mapping[str, str]
) -> None:
    """Have the effect of `count` calls of `histogram.record(value, attributes)`."""
    # This call creates the aggregations, and updates their minimum, maximum and exemplars.
    histogram.record(value, attributes)
    if count > 1 and not _add_to_aggregations(histogram, value, count - 1, attributes):
        for _ in range(count - 1):
            histogram.record(value, attributes)


def _add_to_aggregations(
    histogram: Any, value: float, count: int, attributes: Mapping[str, str]
) -> bool:
    """Return False, having changed nothing, if any of `histogram`'s views is not supported."""
    # A histogram created before the global provider was set is a proxy.
    histogram = getattr(histogram, "_real_instrument", histogram)
    if type(histogram).__module__ != "opentelemetry.sdk.metrics._internal.instrument":
        return histogram is None  # there is no provider yet, so values are discarded
    from opentelemetry.sdk.version import __version__

    if tuple(__version__.split(".")[:2]) not in SUPPORTED_VERSIONS:
        return False
    from opentelemetry.sdk.metrics._internal import _view_instrument_match, aggregation

    if not histogram._is_enabled():
        return True
    matches = [
        match
        for storage in histogram._measurement_consumer._reader_storages.values()
        for match in storage._get_or_init_view_instrument_match(histogram)
        if type(match._aggregation) is not aggregation._DropAggregation
    ]
    supported_type = aggregation._ExplicitBucketHistogramAggregation
    if any(type(match._aggregation) is not supported_type for match in matches):
        return False
    for match in matches:
        keys = match._attribute_keys
        selected = {key: text for key, text in attributes.items() if keys is None or key in keys}
        hashed = _view_instrument_match._hash_attributes(selected)
        with match._lock:  # a delta reader discards the aggregations when it collects
            _add_to_buckets(match._get_or_create_aggregation(hashed, selected), value, count)
    return True


def _add_to_buckets(aggregation: Any, value: float, count: int) -> None:
    with aggregation._lock:
        if aggregation._value is None:  # a reader has collected since `record`
            aggregation._value = aggregation._get_empty_bucket_counts()
        if aggregation._record_min_max:
            aggregation._min = min(aggregation._min, value)
            aggregation._max = max(aggregation._max, value)
        aggregation._sum += value * count
        aggregation._value[bisect_left(aggregation._boundaries, value)] += count
