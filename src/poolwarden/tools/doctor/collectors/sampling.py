"""Repeats a read for a duration, at a rate that adds little load to a struggling server."""

import random
import time
from collections.abc import Callable
from typing import Final

_PAUSE_PER_READ_SECOND: Final = 4  # so that the server spends at most 20% of the time answering


def take_samples[T](
    read_sample: Callable[[], T], duration: float, min_interval: float
) -> tuple[list[T], float]:
    """Return at least one sample, and the seconds from the start of the first to the last."""
    samples, first_at = [], time.monotonic()
    started_at = first_at
    while True:
        samples.append(read_sample())
        now = time.monotonic()
        remaining = first_at + duration - now
        if remaining <= 0:
            return samples, started_at - first_at
        # Random jitter prevents the samples from staying in phase with a periodic workload.
        pause = max(
            min_interval * random.uniform(1, 2), (now - started_at) * _PAUSE_PER_READ_SECOND
        )
        time.sleep(max(min_interval, min(pause, remaining)))
        started_at = time.monotonic()
