"""Request outcome counters, in memory independent of the number of requests."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any, Final

_BINS_PER_E: Final = 100  # logarithmic bins; a percentile is accurate to 1%


@dataclass(slots=True)
class Outcomes:
    requests: int = 0
    queued: int = 0  # found no idle connection
    checkouts: int = 0
    served: int = 0
    refused: int = 0  # got no connection, at its checkout or to reattach
    failed: int = 0  # lost its connection, or exceeded a server-side timeout or max_hold
    leaked: int = 0  # served, and never released its checkout
    detaches: int = 0
    reattaches: int = 0
    reattach_wait_time: float = 0.0
    wait_time: float = 0.0  # summed over checkouts
    hold_time: float = 0.0  # summed over served requests
    waits: Counter[int] = field(default_factory=Counter)  # nonzero waits, by bin

    @classmethod
    def sum_outcomes(cls, parts: Iterable[Outcomes]) -> Outcomes:
        total = cls()
        for part in parts:
            for name in (each.name for each in fields(cls)):
                setattr(total, name, getattr(total, name) + getattr(part, name))
        return total

    def add_wait(self, wait: float) -> None:
        if wait > 0:
            self.wait_time += wait
            self.waits[round(math.log(wait) * _BINS_PER_E)] += 1

    def get_wait_percentile(self, quantile: float) -> float:
        tail_count = self.checkouts * (1 - quantile)
        for bin_index in sorted(self.waits, reverse=True):
            tail_count -= self.waits[bin_index]
            if tail_count < 0:
                return math.exp(bin_index / _BINS_PER_E)
        return 0.0

    def to_dict(self) -> dict[str, Any]:
        return {
            "requests": self.requests,
            "served": self.served,
            "refused": self.refused,
            "failed": self.failed,
            "unfinished": self.requests - self.served - self.refused - self.failed,
            "leaked": self.leaked,
            "detaches": self.detaches,
            "reattach_wait_mean": self.reattach_wait_time / (self.reattaches or 1),
            "wait_probability": self.queued / (self.requests or 1),
            "wait_mean": self.wait_time / (self.checkouts or 1),
            "wait_p99": self.get_wait_percentile(0.99),
        }
