"""Parses Prometheus text, Prometheus query results and Spring actuator pages into series."""

import json
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from poolwarden.tools.doctor.collectors.metrics.names import LIBRARY_AND_FIELD, UPTIME

_MAX_VALUE: Final = 1e18
_POOL_METRIC_LINE: Final = re.compile(
    rf"\n[ \t]*((?:{'|'.join((*LIBRARY_AND_FIELD, UPTIME))})(?![\w:]).*)"
)
_FIRST_HISTOGRAM_SAMPLE: Final = re.compile(r"\npoolwarden_hold_seconds_(sum|bucket)\b")
_WHITESPACE: Final = re.compile(r"\s*")
_ACTUATOR_SUFFIXES: Final = {"VALUE": "", "COUNT": "_total"}
_ACTUATOR_TIMER_SUFFIXES: Final = {"COUNT": "_seconds_count", "TOTAL_TIME": "_seconds_sum"}


class Series(NamedTuple):
    name: str
    """Empty for the result of a PromQL function, which drops the metric name."""
    labels: dict[str, str]
    value: float
    """The latest value."""
    peak: float


@dataclass(frozen=True)
class Page:
    series: list[Series]
    is_query_result: bool = False
    sums_workers: bool = False


def parse_page(text: str) -> Page:
    text = unicodedata.normalize("NFC", text.strip())
    if text.startswith("```"):
        raise ValueError("it has a Markdown code fence")
    if not text.startswith(("{", "[")):
        return _parse_exposition(f"\n{text}")
    documents = list(_decode_json_documents(text))
    if results := [result for document in documents for result in _list_query_results(document)]:
        return Page(list(_parse_query_results(results)), is_query_result=True)
    return Page(
        [
            series
            for document in documents
            if "measurements" in document
            for series in parse_actuator_page(document, "+".join(list_actuator_pools(document)))
        ]
    )


def list_actuator_pools(page: dict[str, Any]) -> list[str]:
    tags = {tag["tag"]: tag["values"] for tag in page.get("availableTags", ())}
    return sorted(tags.get("pool", ()))


def parse_actuator_page(page: dict[str, Any], pool: str) -> Iterator[Series]:
    """Yield the measurements under the names that Micrometer gives them for Prometheus."""
    name = page["name"].replace(".", "_")
    suffixes = _ACTUATOR_TIMER_SUFFIXES if name.endswith("_usage") else _ACTUATOR_SUFFIXES
    for measurement in page["measurements"]:
        statistic, value = measurement["statistic"], float(measurement["value"])
        if statistic == "TOTAL_TIME" and page.get("baseUnit") == "milliseconds":
            value /= 1000
        if statistic in suffixes:
            yield from _build_series(name + suffixes[statistic], {"pool": pool}, [value])


def _parse_exposition(text: str) -> Page:
    # An application's other metrics can take many megabytes, and the parser is slow.
    lines = "\n".join(_POOL_METRIC_LINE.findall(text))
    series = [
        series
        for family in text_string_to_metric_families(lines)
        for sample in family.samples
        for series in _build_series(sample.name, sample.labels, [sample.value])
    ]
    # The page has no count of workers. prometheus_client's multiprocess collector is recognizable
    # because it writes a histogram's _sum before the buckets, and a single process writes it after.
    first_sample = _FIRST_HISTOGRAM_SAMPLE.search(text)
    sums_workers = bool(
        first_sample and first_sample[1] == "sum" and "\npoolwarden_hold_seconds_bucket" in text
    )
    return Page(series, sums_workers=sums_workers)


def _decode_json_documents(text: str) -> Iterator[Any]:
    """Accept one document, an array of them, or several in sequence."""
    decoder, position = json.JSONDecoder(), 0
    while position < len(text):
        value, position = decoder.raw_decode(text, position)
        yield from value if isinstance(value, list) else [value]
        if whitespace := _WHITESPACE.match(text, position):
            position = whitespace.end()


def _list_query_results(document: Any) -> list[Any]:
    """Accept a response of Prometheus's HTTP API, or one element of `promtool query -o json`."""
    if "metric" in document:
        return [document]
    if document.get("status") == "error":
        raise ValueError(f"the Prometheus query failed: {document.get('error')}")
    if "data" not in document:
        return []
    result = document["data"]["result"]
    if not result:
        raise ValueError("the Prometheus query matched no series")
    is_scalar = document["data"].get("resultType") == "scalar"
    return [{"metric": {}, "value": result}] if is_scalar else list(result)


def _parse_query_results(results: Iterable[Any]) -> Iterator[Series]:
    for result in results:
        labels = {key: str(value) for key, value in result["metric"].items()}
        points = result["values"] if "values" in result else [result["value"]]
        name = labels.pop("__name__", "")
        yield from _build_series(name, labels, [float(value) for _, value in points])


def _build_series(name: str, labels: dict[str, str], values: Iterable[float]) -> Iterator[Series]:
    """Yield nothing if every value is NaN, which exporters write for a missing measurement."""
    numbers = [value for value in values if not math.isnan(value)]
    if invalid := [value for value in numbers if not 0 <= value < _MAX_VALUE]:
        raise ValueError(f"{name or 'a value'} is {invalid[0]}")
    if numbers:
        yield Series(name, labels, numbers[-1], max(numbers))
