"""The number of pools that run concurrently."""

import math
from dataclasses import dataclass

from poolwarden.text import format_count


@dataclass(frozen=True)
class Fleet:
    instances: int = 1
    workers: int = 1
    overlap: float = 0.25
    """The share of extra instances in a rolling deploy. The default is Kubernetes's maxSurge."""

    @property
    def pools(self) -> int:
        return self.instances * self.workers

    @property
    def extra_instances(self) -> int:
        return math.ceil(round(self.instances * self.overlap, 9))

    @property
    def pools_in_deploy(self) -> int:
        return (self.instances + self.extra_instances) * self.workers

    def __str__(self) -> str:
        workers = f" x {self.workers:,} workers" if self.workers > 1 else ""
        return format_count(self.instances, "instance") + workers
