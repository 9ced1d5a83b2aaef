"""The process's memory, threads and sockets over time, and whether they stay flat."""

import ctypes
import gc
import os
import resource
import stat
import statistics
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self


def count_sockets() -> int:
    count = 0
    for descriptor in os.listdir("/dev/fd"):
        with suppress(OSError):
            count += stat.S_ISSOCK(os.fstat(int(descriptor)).st_mode)
    return count


def get_peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def get_resident_megabytes() -> float:
    """Less the free pages that glibc keeps, or one spike would look like growth ever after."""
    if not hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        return get_peak_megabytes()
    libc.malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


class ResourceUsage(NamedTuple):
    megabytes: float  # resident memory, which shows what C libraries keep too
    blocks: float  # Python's live allocations, which show a leak long before that does
    threads: float
    sockets: float

    @classmethod
    def sample(cls) -> Self:
        gc.collect()
        megabytes = get_resident_megabytes()
        return cls(megabytes, sys.getallocatedblocks(), threading.active_count(), count_sockets())

    @classmethod
    def median(cls, samples: Sequence[Self]) -> Self:
        """A fault moves any one sample, either way."""
        return cls._make(map(statistics.median, zip(*samples, strict=True)))


NAMES = ("MB of memory", "Python blocks", "threads", "sockets")
# What chance moves a median by. It is the same for any length, so a longer run is stricter.
TOLERANCE = ResourceUsage(megabytes=4, blocks=5000, threads=3, sockets=8)


def check_growth(samples: Sequence[ResourceUsage]) -> dict[str, bool]:
    """The last third of a run against the middle one, and whether each gain is more than noise.

    The first third is left for caches and histories to fill.
    """
    third = len(samples) // 3
    before, after = (
        ResourceUsage.median(samples[third:-third]),
        ResourceUsage.median(samples[-third:]),
    )
    return {
        f"{round(late - early, 1):+,g} {name} in the last third (at most {max_growth:,})": (
            late - early > max_growth
        )
        for name, early, late, max_growth in zip(NAMES, before, after, TOLERANCE, strict=True)
    }
