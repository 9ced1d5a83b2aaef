"""Prometheus, through prometheus_client: in one process, or summed over a server's workers."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Final

from prometheus_client import REGISTRY, CollectorRegistry, Metric
from prometheus_client.mmap_dict import MmapedDict, mmap_key
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.utils import floatToGoString

from poolwarden.adapter_api.inspection import logger
from poolwarden.base_pool import BasePool
from poolwarden.config import Duration
from poolwarden.snapshot import BUCKETS
from poolwarden.telemetry.exporter import Exporter
from poolwarden.telemetry.series import METRICS, Amounts, Series
from poolwarden.telemetry.tracker import Reading

_BOUNDS: Final = [floatToGoString(bound) for bound in (*BUCKETS, "inf")]  # type: ignore[no-untyped-call]
_GAUGES: Final = "gauge_livesum"
_serials: Final = itertools.count()


def export(
    *pools: BasePool[Any], registry: CollectorRegistry = REGISTRY, interval: Duration = 1
) -> Exporter:
    """Put the given pools, or every pool of the process, into `registry`.

    With PROMETHEUS_MULTIPROC_DIR set, each worker writes its numbers there every `interval`, and a
    scrape of any worker gives the sum.
    """
    if directory := os.environ.get("PROMETHEUS_MULTIPROC_DIR"):
        if not os.path.isdir(directory):
            raise ValueError(f"PROMETHEUS_MULTIPROC_DIR is {directory!r}, which is not a directory")
        return _MultiprocessExporter(registry, pools, interval, Path(directory)).start()
    if os.environ.get("SERVER_SOFTWARE", "").startswith("gunicorn"):
        logger.warning("without PROMETHEUS_MULTIPROC_DIR, a scrape sees one gunicorn worker only")
    return _Collector(registry, pools, None).start()


class _Collector(Exporter):
    """Reads the pools when it is scraped."""

    def __init__(
        self, registry: CollectorRegistry, pools: tuple[BasePool[Any], ...], interval: Duration
    ) -> None:
        self._registry = registry
        self._latest = Reading({}, {}, {})
        super().__init__(registry, pools, interval)

    def describe(self) -> Iterable[Metric]:
        return _create_families().values()

    def collect(self) -> Iterable[Metric]:
        self.flush()
        reading, families = self._latest, _create_families()
        for series, gauge_value in reading.gauges.items():
            families[series.name].add_sample(*next(_iter_samples(series, [gauge_value])))
        for series, amounts in reading.totals.items():
            family = families[series.name]
            if series.metric.kind == "histogram":
                amounts = [*itertools.accumulate(amounts[:-1]), amounts[-1]]
            for sample in _iter_samples(series, amounts):
                family.add_sample(*sample)
            if series.metric.kind == "histogram":
                family.add_sample(f"{family.name}_count", series.labels, amounts[-2])
        return families.values()

    def _publish(self, reading: Reading) -> None:
        self._latest = reading

    def _attach(self) -> None:
        self._registry.register(self)

    def _detach(self) -> None:
        self._registry.unregister(self)


class _MultiprocessExporter(_Collector):
    """Writes the files that prometheus_client's `MultiProcessCollector` reads.

    They are named apart from the application's own, so that a dead worker's gauges can be removed
    here, with no hook in the server. Its counters stay, so that the sums never fall.
    """

    _published_gauges: set[Series]  # in the file of gauges

    def __init__(
        self,
        registry: CollectorRegistry,
        pools: tuple[BasePool[Any], ...],
        interval: Duration,
        directory: Path,
    ) -> None:
        self._directory = directory
        self._serial = next(_serials)
        self._files: dict[str, MmapedDict] = {}
        super().__init__(registry, pools, interval)

    def collect(self) -> Iterable[Metric]:
        self.flush()
        if any(isinstance(c, MultiProcessCollector) for c in self._registry._collector_to_names):
            return []  # it reads the same files
        files = [str(path) for path in self._directory.glob("*_poolwarden-*.db")]
        merged: Iterable[Metric] = MultiProcessCollector.merge(files)  # type: ignore[no-untyped-call]
        return merged

    def _publish(self, reading: Reading) -> None:
        self._remove_dead_worker_gauges()
        if (
            self._published_gauges != reading.gauges.keys()
        ):  # a series cannot be deleted from a file
            self._drop_gauges()
            self._published_gauges = set(reading.gauges)
        for series, gauge_value in reading.gauges.items():
            self._write(_GAUGES, series, [gauge_value])
        for series, delta in reading.deltas.items():
            if any(delta) or series not in self._written:
                self._write(series.metric.kind, series, delta)
                self._written.add(series)

    def _write(self, kind: str, series: Series, amounts: Amounts) -> None:
        if kind not in self._files:
            self._files[kind] = MmapedDict(str(self._get_path(kind)))  # type: ignore[no-untyped-call]
        file: Any = self._files[kind]
        family = f"poolwarden_{series.name}"
        for name, labels, amount in _iter_samples(series, amounts):
            key = mmap_key(family, name, list(labels), list(labels.values()), series.metric.help)
            # A process that had this pid before may have left counts.
            file.write_value(key, amount + (0 if kind == _GAUGES else file.read_value(key)[0]), 0)

    def _get_path(self, kind: str) -> Path:
        return self._directory / f"{kind}_poolwarden-{os.getpid()}-{self._serial}.db"

    def _remove_dead_worker_gauges(self) -> None:
        for path in self._directory.glob(f"{_GAUGES}_poolwarden-*.db"):
            try:
                with contextlib.suppress(PermissionError):  # alive, and another user's
                    os.kill(int(path.name.split("-")[1]), 0)
            except ProcessLookupError:
                path.unlink(missing_ok=True)

    def _drop_gauges(self) -> None:
        if file := self._files.pop(_GAUGES, None):
            file.close()  # type: ignore[no-untyped-call]
        self._get_path(_GAUGES).unlink(missing_ok=True)

    def _close_files(self) -> None:
        while self._files:
            self._files.popitem()[1].close()  # type: ignore[no-untyped-call]

    def _reset_state(self) -> None:
        super()._reset_state()
        self._published_gauges = set()
        self._written: set[Series] = set()
        with self._log_errors():
            self._close_files()
            self._remove_dead_worker_gauges()  # a new worker often replaces a dead one

    def _detach(self) -> None:
        super()._detach()
        self._drop_gauges()
        self._close_files()


def _create_families() -> dict[str, Metric]:
    return {name: Metric(f"poolwarden_{name}", m.help, m.kind) for name, m in METRICS.items()}


def _iter_samples(series: Series, amounts: Amounts) -> Iterator[tuple[str, dict[str, str], float]]:
    name, labels = f"poolwarden_{series.name}", series.labels
    match series.metric.kind:
        case "gauge":
            yield name, labels, amounts[0]
        case "counter":
            yield f"{name}_total", labels, amounts[0]
        case "histogram":
            for bound, count in zip(_BOUNDS, amounts, strict=False):
                yield f"{name}_bucket", {**labels, "le": bound}, count
            yield f"{name}_sum", labels, amounts[-1]
