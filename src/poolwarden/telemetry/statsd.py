"""DogStatsD, through Datadog's client."""

import fcntl
import functools
import itertools
import math
import os
import tempfile
from typing import Any

from datadog.dogstatsd.base import DogStatsd, statsd

from poolwarden.adapter_api.inspection import logger
from poolwarden.base_pool import BasePool
from poolwarden.config import Duration
from poolwarden.telemetry.exporter import Exporter
from poolwarden.telemetry.series import Series, iter_observations
from poolwarden.telemetry.tracker import Reading


def export(*pools: BasePool[Any], client: DogStatsd = statsd, interval: Duration = 10) -> Exporter:
    """Send the given pools, or every pool of the process, every `interval` and at exit."""
    return _StatsdExporter(client, pools, interval).start()


class _StatsdExporter(Exporter):
    def __init__(
        self, client: DogStatsd, pools: tuple[BasePool[Any], ...], interval: Duration
    ) -> None:
        self._client = client
        super().__init__(client, pools, interval)

    def _reset_state(self) -> None:
        super()._reset_state()
        self._published_gauges: list[Series] = []

    def _publish(self, reading: Reading) -> None:
        client = self._client
        worker = f"worker:{_claim_worker_number(os.getpid())}"
        for series, gauge_value in (
            dict.fromkeys(self._published_gauges, 0) | reading.gauges
        ).items():
            client.gauge(
                f"poolwarden.{series.name}", gauge_value, [*_build_tags(series), worker], 1
            )
        self._published_gauges = list(reading.gauges)
        for series, delta in reading.deltas.items():
            name, tags = f"poolwarden.{series.name}", _build_tags(series)
            if series.metric.kind == "histogram":
                # One line at a rate of 1/n stands for n. `distribution` would drop it at random.
                for value, count in iter_observations(delta):
                    client._report(
                        name, "d", value, tags, _compute_sample_rate(count), sampling=False
                    )
            elif delta[0]:
                client.increment(name, delta[0], tags, 1)
        client.flush_aggregated_metrics()
        client.flush_buffered_metrics()


def _build_tags(series: Series) -> list[str]:
    return [f"{label}:{value}" for label, value in series.labels.items()]


def _compute_sample_rate(count: int) -> float:
    """A rate whose inverse is `count` even when it is rounded down."""
    rate = 1 / count
    return rate if 1 / rate >= count else math.nextafter(rate, 0)


@functools.cache
def _claim_worker_number(pid: int) -> int:
    """The lowest number that no running process on this machine has.

    Gauges with the same tags overwrite each other, and a pid would add series at every restart.
    """
    try:
        path = os.path.join(tempfile.gettempdir(), f"poolwarden-workers-{os.getuid()}.lock")
        # Left open: the lock on its byte lasts as long as the process, and no child inherits it.
        file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        for number in itertools.count():
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, number)
            except BlockingIOError, PermissionError:
                continue
            return number
    except OSError as error:
        logger.warning(
            "gauges are tagged with the pid, because the lock file cannot be opened: %s", error
        )
    return pid
