"""Applies each sizing rule whose inputs are given, and determines which one sets the size."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Final

from poolwarden.diagnosis.erlang import recommend_size, wait_probability
from poolwarden.text import format_duration
from poolwarden.tools.common.fleet import Fleet

TARGET_WAIT_PROBABILITY: Final = 0.01
_PGBOUNCER_ADVICE: Final = "PgBouncer in front, in transaction mode, so that the pools share slots."


@dataclass(frozen=True, kw_only=True)
class SizePlan:
    """Most property names are JSON keys. A property is None if its inputs are missing."""

    fleet: Fleet
    rate: float | None = None
    """Checkouts a second, across the whole service."""
    hold: float | None = None
    max_connections: int | None = None
    reserved: int = 3
    cores: int | None = None
    spindles: int = 1
    peak: int | None = None
    """The highest number of connections observed in use in one pool."""
    current_size: int | None = None

    @property
    def little(self) -> float | None:
        """By Little's law, the mean number of connections in use across the service."""
        return None if self.rate is None or self.hold is None else round(self.rate * self.hold, 9)

    @property
    def load(self) -> float | None:
        """The mean number of connections in use in one pool."""
        return None if self.little is None else self.little / self.fleet.pools

    @cached_property
    def erlang_size(self) -> int | None:
        return None if self.load is None else recommend_size(self.load, TARGET_WAIT_PROBABILITY)

    @property
    def peak_is_capped(self) -> bool:
        """A peak that reached `current_size` measures that limit, not the demand."""
        return bool(self.peak and self.current_size and self.peak >= self.current_size)

    @property
    def peak_range(self) -> tuple[int, int] | None:
        if self.peak is None or self.peak_is_capped:
            return None
        return max(1, math.ceil(self.peak * 6 / 5)), max(1, math.ceil(self.peak * 3 / 2))

    @property
    def core_limit(self) -> int | None:
        return None if self.cores is None else self.cores * 2 + self.spindles

    @property
    def usable(self) -> int | None:
        if self.max_connections is None:
            return None
        return max(0, self.max_connections - self.reserved)

    @property
    def largest_that_fits(self) -> int | None:
        return None if self.usable is None else self.usable // self.fleet.pools_in_deploy

    @cached_property
    def _size_and_basis(self) -> tuple[int, str]:
        """Use the measured demand, else the current size, else the lower of the upper bounds."""
        demands = {"load": self.erlang_size, "peak": self.peak_range and self.peak_range[0]}
        if sizes := {basis: size for basis, size in demands.items() if size}:
            basis = max(sizes, key=sizes.__getitem__)
            return sizes[basis], basis
        if self.current_size:
            return self.current_size, "current_size"
        bounds = {
            "cores": self.core_limit and self.core_limit // self.fleet.pools,
            "max_connections": self.largest_that_fits,
        }
        sizes = {basis: size for basis, size in bounds.items() if size is not None}
        basis = min(sizes, key=sizes.__getitem__)
        return max(1, sizes[basis]), basis

    @property
    def has_input(self) -> bool:
        inputs = (self.little, self.peak, self.current_size, self.cores, self.max_connections)
        return any(value is not None for value in inputs)

    @property
    def recommended(self) -> int:
        return self._size_and_basis[0]

    @property
    def basis(self) -> str:
        """The input from which `recommended` is derived."""
        return self._size_and_basis[1]

    @property
    def wait_probability(self) -> float | None:
        return None if self.load is None else wait_probability(self.load, self.recommended)

    @property
    def fleet_total(self) -> int:
        return self.recommended * self.fleet.pools

    @property
    def deploy_total(self) -> int:
        return self.recommended * self.fleet.pools_in_deploy

    @property
    def fits(self) -> bool | None:
        return None if self.usable is None else self.deploy_total <= self.usable

    @property
    def overloads_cores(self) -> bool:
        # Idle connections use no core, so the limit applies to those in use, not to fleet_total.
        return self.core_limit is not None and (self.little or 0) > self.core_limit

    @property
    def binds(self) -> str:
        if self.fits is False:
            return "max_connections"
        return "cores" if self.overloads_cores else self.basis

    def list_advice(self) -> list[str]:
        advice = self._list_slot_advice() if self.fits is False else []
        largest = self.largest_that_fits
        if self.fits and largest and (self.current_size or 0) > largest:
            advice.append(
                f"The current size of {self.current_size:,} does not fit the server during a "
                f"deploy: each pool can have at most {largest:,}."
            )
        if self.core_limit and self.rate and self.overloads_cores:
            advice.append(
                f"The cores are a limit: {self.little:,.6g} connections are in use on average, and "
                f"the database runs about {self.core_limit:,} efficiently. If they spend that time "
                "in SQL, a larger pool only slows it down. Shorten the holds to "
                f"{format_duration(self.core_limit / self.rate)}, or add cores."
            )
        elif self.core_limit and self.little is None and self.fleet_total > self.core_limit:
            advice.append(
                f"The pools can run {self.fleet_total:,} statements at once, and the database runs "
                f"about {self.core_limit:,} efficiently. Give --rate and --hold to check the load."
            )
        if self.basis == "peak" and self.erlang_size:
            advice.append(
                f"The observed peak sets the size: steady traffic would need {self.erlang_size:,}, "
                "so this traffic is bursty."
            )
        if self.basis in ("cores", "max_connections"):
            advice.append(
                "This size is an upper bound. For the size that the traffic needs, give --peak, or "
                "--rate and --hold."
            )
        if self.peak_is_capped:
            advice.append(
                f"The peak of {self.peak:,} is ignored: the pool's own size capped it, so it does "
                "not show the demand." + (" Give --rate and --hold." if self.little is None else "")
            )
        return advice

    def _list_slot_advice(self) -> list[str]:
        size, pgbouncer = self.largest_that_fits or 0, _PGBOUNCER_ADVICE
        if self.little is not None and self.little >= (self.usable or 0):
            pgbouncer += " That is enough only if much of each hold is outside any transaction."
        if size == 0:
            return ["The server has fewer usable slots than there are pools.", f"Put {pgbouncer}"]
        limit = f"max_connections limits each pool to {size:,}"
        if self.load is None or self.rate is None or self.erlang_size is None:
            return [f"{limit}. Lower the size, or run fewer processes.", f"Or put {pgbouncer}"]
        probability = wait_probability(self.load, size)
        outcome = f"{format_probability(probability)} wait"
        advice = (
            f"{limit}, at which {'the queue grows without bound' if probability == 1 else outcome}."
        )
        if size >= self.erlang_size:
            return [advice, f"Put {pgbouncer}"]
        hold = format_duration(_find_max_load(size) * self.fleet.pools / self.rate)
        return [
            advice,
            f"Shorten the holds to {hold}, and {size:,} is enough.",
            f"Or put {pgbouncer}",
        ]


def _find_max_load(size: int) -> float:
    """Return the highest load at which a pool of `size` meets TARGET_WAIT_PROBABILITY."""
    low, high = 0.0, float(size)
    for _ in range(30):
        middle = (low + high) / 2
        if wait_probability(middle, size) < TARGET_WAIT_PROBABILITY:
            low = middle
        else:
            high = middle
    return low * 0.995  # so that it still meets the target when rounded to three digits


def format_probability(probability: float) -> str:
    if probability < 0.0001:
        return "<0.01%"
    return f"{probability:.0%}" if probability >= 0.1 else f"{probability * 100:.2g}%"
