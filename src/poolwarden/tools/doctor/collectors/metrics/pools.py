"""Groups a page's series by pool."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Final

from poolwarden.tools.common.errors import InputError
from poolwarden.tools.doctor.collectors.metrics import names
from poolwarden.tools.doctor.collectors.metrics.formats import Page, Series
from poolwarden.tools.doctor.views import PoolLibrary, PoolMetrics

type _Labels = frozenset[tuple[str, str]]

_UNNAMED: Final = "(unnamed)"
_FIELD_BY_STATE: Final = {"idle": "idle", "in_use": "in_use", "used": "in_use"}


@dataclass
class Peak:
    """The highest number of connections in use in any process of one pool."""

    in_use: int | None = None
    max_size: int | None = None


def build_pools(page: Page, source_name: str) -> list[PoolMetrics]:
    values = defaultdict[tuple[PoolLibrary, _Labels], dict[str, dict[_Labels, float]]](dict)
    for series in page.series:
        if not (field_name := _get_field_name(series)):
            continue
        value = series.value
        if series.name.endswith(("_millis_sum", "_milliseconds_sum")):
            value /= 1000
        library, _ = names.LIBRARY_AND_FIELD[series.name]
        # Lanes and causes are summed. A gauge that is exported under two names is not.
        parts = values[library, _get_identity(series)].setdefault(field_name, {})
        parts[frozenset(series.labels.items())] = value
    _check_duplicates(page.series, source_name)
    uptimes = {_get_identity(s): s.value for s in page.series if s.name == names.UPTIME}
    pools = []
    for ((library, identity), fields), name in zip(
        values.items(), _name_pools([identity for _, identity in values]), strict=True
    ):
        totals = {field_name: sum(parts.values()) for field_name, parts in fields.items()}
        if (open_count := totals.pop("open_count", None)) is not None:
            if "idle" in totals:
                totals.setdefault("in_use", max(0, open_count - totals["idle"]))
            if "in_use" in totals:
                totals.setdefault("idle", max(0, open_count - totals["in_use"]))
        if "in_use" not in totals:
            continue
        if "max_size" not in totals and "waiting" not in totals:
            raise InputError(f"{source_name} gives neither the size of pool {name} nor its waiters")
        counts: dict[str, Any] = {
            key: value if key in ("returns", "held") else round(value)
            for key, value in totals.items()
        }
        process = frozenset(item for item in identity if item[0] not in names.POOL_LABELS)
        pools.append(
            PoolMetrics(
                name,
                library,
                uptime=uptimes.get(process, uptimes.get(frozenset())),
                application=_find_label(dict(identity), names.APPLICATION_LABELS),
                sums_workers=page.sums_workers and library == "poolwarden",
                **counts,
            )
        )
    if not pools and page.is_query_result:
        raise InputError(
            f"{source_name} is a query result without a pool's gauges; to size a pool from a "
            "peak, use `poolwarden size --metrics`"
        )
    if not pools:
        raise InputError(
            f"{source_name} has no metrics of a poolwarden, HikariCP, OpenTelemetry or "
            "node-postgres pool"
        )
    return pools


def find_peaks(page: Page) -> dict[str, Peak]:
    """Return each pool's peak in a query result. An unnamed series counts connections in use."""
    peaks = defaultdict[_Labels, Peak](Peak)
    for series in page.series:
        field_name = _get_field_name(series) if series.name else _get_state_field(series)
        if field_name not in ("in_use", "max_size"):
            continue
        identity = _get_identity(series)
        peak = peaks[frozenset(item for item in identity if item[0] in names.SERVICE_LABELS)]
        setattr(peak, field_name, max(getattr(peak, field_name) or 0, math.ceil(series.peak)))
    named = zip(_name_pools(list(peaks)), peaks.values(), strict=True)
    return {name: peak for name, peak in named if peak.in_use is not None}


def _get_field_name(series: Series) -> str | None:
    _, field_name = names.LIBRARY_AND_FIELD.get(series.name, (None, None))
    return _get_state_field(series) if field_name == names.BY_STATE else field_name


def _get_state_field(series: Series) -> str | None:
    return _FIELD_BY_STATE.get(_find_label(series.labels, names.STATE_LABELS) or "in_use")


def _get_identity(series: Series) -> _Labels:
    return frozenset(
        (key, value)
        for key, value in series.labels.items()
        if value and key not in names.DIMENSION_LABELS and not key.startswith("otel_scope_")
    )


def _find_label(labels: dict[str, str], keys: Iterable[str]) -> str | None:
    return next((labels[key] for key in keys if labels.get(key)), None)


def _check_duplicates(all_series: Iterable[Series], source_name: str) -> None:
    values: dict[tuple[str, _Labels], float] = {}
    for name, labels, value, _ in all_series:
        if (earlier := values.setdefault((name, frozenset(labels.items())), value)) != value:
            raise InputError(
                f"{source_name} has {name} twice with the same labels ({earlier:g} and {value:g}); "
                "save each scrape in its own file, and repeat --metrics"
            )


def _name_pools(identities: list[_Labels]) -> list[str]:
    """Use the pool and process labels, plus any other label on which equal names differ."""
    named_keys = {*names.POOL_LABELS, *names.PROCESS_LABELS}

    def format_name(labels: dict[str, str], extra_keys: Iterable[str] = ()) -> str:
        keys = (*(key for key in extra_keys if key not in named_keys), *names.PROCESS_LABELS)
        suffix = "".join(f"@{labels[key]}" for key in keys if key in labels)
        return (_find_label(labels, names.POOL_LABELS) or _UNNAMED) + suffix

    base_names = [format_name(dict(identity)) for identity in identities]
    name_counts = Counter(base_names)
    label_counts = Counter(
        (name, item) for name, items in zip(base_names, identities, strict=True) for item in items
    )
    return [
        format_name(
            dict(identity),
            sorted(item[0] for item in identity if label_counts[name, item] < name_counts[name]),
        )
        for name, identity in zip(base_names, identities, strict=True)
    ]
