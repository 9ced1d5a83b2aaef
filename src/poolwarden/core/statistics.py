"""Wait and hold statistics, for metrics and diagnosis."""

import operator
from bisect import bisect_left
from collections import deque
from typing import Any, Final, NamedTuple

from poolwarden.snapshot import BUCKETS, Histogram

# Holds up to this many seconds are only counted. Longer ones are recorded individually.
HEALTHY_HOLD: Final = 0.1
LONGEST_WINDOW: Final = 10.0  # seconds of history available to a diagnosis
_SAMPLE_INTERVAL: Final = 0.04


class HistogramBuilder:
    """A mutable histogram. Callers may skip first-bucket values and pass `count` to `build`."""

    __slots__ = ("counts", "sum")

    def __init__(self) -> None:
        self.counts = [0] * (len(BUCKETS) + 1)
        self.sum = 0.0

    def add(self, value: float) -> None:
        self.counts[bisect_left(BUCKETS, value)] += 1
        self.sum += value

    def build(self, count: int | None = None, total: float | None = None) -> Histogram:
        upper_counts = self.counts[1:]
        first = self.counts[0] if count is None else max(count - sum(upper_counts), 0)
        return Histogram((first, *upper_counts), self.sum if total is None else total)


class LongHold(NamedTuple):
    start: float
    end: float
    sql_time: float
    site: Any
    statement: str | None
    transactional: bool


class Usage(NamedTuple):
    """Totals of a lane's requests and healthy holds, over `span` seconds."""

    span: float = 0.0
    arrivals: int = 0
    holds: int = 0
    hold_time: float = 0.0
    sql_time: float = 0.0

    def subtract(self, earlier: Usage) -> Usage:
        return Usage._make(map(operator.sub, self, earlier, strict=True))


class History:
    """A lane's recent long holds, and periodic samples of its running totals."""

    def __init__(self) -> None:
        self.long_holds: deque[LongHold] = deque(maxlen=2048)
        self.long_count = 0
        self.long_time = 0.0
        self.long_sql_time = 0.0
        self.baseline_sql_time: float | None = None  # mean per healthy hold, under 50% load
        self._samples: deque[Usage] = deque(maxlen=256)

    def record_long_hold(self, hold: LongHold) -> None:
        self.long_holds.append(hold)
        self.long_count += 1
        self.long_time += hold.end - hold.start
        self.long_sql_time += hold.sql_time
        while self.long_holds[0].end < hold.end - LONGEST_WINDOW:
            self.long_holds.popleft()

    def is_sample_due(self, now: float) -> bool:
        return not self._samples or now - self._samples[-1].span >= _SAMPLE_INTERVAL

    def record_sample(self, totals: Usage, max_size: int) -> None:
        if self._samples:
            delta = totals.subtract(self._samples[-1])
            if delta.holds >= 3 and delta.hold_time < delta.span * max_size / 2:
                mean = delta.sql_time / delta.holds
                before = mean if self.baseline_sql_time is None else self.baseline_sql_time
                self.baseline_sql_time = before + (mean - before) / 5
        self._samples.append(totals)

    def compute_usage(self, totals: Usage, start: float) -> Usage:
        """Return `totals` minus the last sample at or before `start`, or the oldest sample."""
        if not self._samples:
            return Usage()
        before = (sample for sample in reversed(self._samples) if sample.span <= start)
        return totals.subtract(next(before, self._samples[0]))
