"""A scenario: pool options, traffic and database. Times are in seconds."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any, Final

from poolwarden.config import DEFAULT_LANE, Config
from poolwarden.core.state_machine import DETACH_DELAY
from poolwarden.snapshot import Diagnosis

# Each takes a random generator and a mean, and returns a sampling function.
DISTRIBUTIONS: Final[Mapping[str, Callable[[Random, float], Callable[[], float]]]] = {
    "exponential": lambda random, mean: lambda: -mean * math.log(1.0 - random.random()),
    "constant": lambda random, mean: lambda: mean,
    "uniform": lambda random, mean: lambda: mean * (0.5 + random.random()),
    "lognormal": lambda random, mean: lambda: mean * random.lognormvariate(-0.5, 1.0),
}
ARRIVALS: Final = {"poisson": "exponential", "even": "constant"}

MAX_DURATION: Final = 24 * 86400
MAX_CONNECTIONS: Final = 20_000
MAX_TRAFFIC_ENTRIES: Final = 100


def _check_number(name: str, value: object, minimum: float, maximum: float, unit: str = "") -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError(f"{name} must be a number, not {repr(value)[:40]}")
    if not minimum <= value <= maximum:
        span = " to ".join(f"{bound:,}".removesuffix(".0") for bound in (minimum, maximum))
        raise ValueError(f"{name} must be from {span}{unit}, not {str(value)[:40]}")


def _check_time(name: str, value: object, minimum: float = 0.0) -> None:
    _check_number(name, value, minimum, MAX_DURATION, " s")


def _check_integer(name: str, value: object, minimum: int, maximum: int) -> None:
    _check_number(name, value, minimum, maximum)
    if not isinstance(value, int):
        raise ValueError(f"{name} must be a whole number, not {value}")


def _check_text(name: str, value: object, choices: Mapping[str, object] | None = None) -> None:
    if not isinstance(value, str):
        raise ValueError(f"{name} must be text, not {repr(value)[:40]}")
    if choices is not None and value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value[:40]!r}")


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """One kind of request: a checkout, SQL, optional work outside SQL, more SQL, a release."""

    rate: float  # requests per second, over all instances
    hold: float  # mean time in SQL
    outside: float = 0.0  # mean time idle in transaction after the SQL
    hold_after: float = 0.0  # mean time in SQL after `outside`
    writes_first: bool = False  # an uncommitted write pins it, so it cannot be detached
    leak: float = 0.0  # the probability that the connection is never released
    distribution: str = "exponential"
    arrivals: str = "poisson"
    lane: str = DEFAULT_LANE
    start: float = 0.0
    busy: float | None = None  # the length of each active period
    quiet: float | None = None  # the pause between active periods; None for a single period

    # Labels, used only in the diagnosis.
    name: str = "requests"
    site: str = "app.py:1"
    function: str = ""
    statement: str = "SELECT ?"
    outside_at: str = ""

    def __post_init__(self) -> None:
        _check_number("rate", self.rate, 1e-6, 1e6)
        _check_number("leak", self.leak, 0, 1)
        for name in ("hold", "outside", "hold_after", "start"):
            _check_time(name, getattr(self, name))
        if not isinstance(self.writes_first, bool):
            value = repr(self.writes_first)[:40]
            raise ValueError(f"writes_first must be true or false, not {value}")
        for name in ("busy", "quiet"):
            if getattr(self, name) is not None:
                _check_time(name, getattr(self, name), 0.001)
        if self.quiet is not None and self.busy is None:
            raise ValueError("quiet needs busy, which sets when the quiet period begins")
        _check_text("distribution", self.distribution, DISTRIBUTIONS)
        _check_text("arrivals", self.arrivals, ARRIVALS)
        for name in ("lane", "name", "site", "function", "statement", "outside_at"):
            _check_text(name, getattr(self, name))

    def get_clock_time(self, active: float) -> float:
        """Return the clock time at which this traffic has been active for `active` seconds."""
        if self.busy is None or active < self.busy:
            return self.start + active
        if self.quiet is None:
            return math.inf
        return self.start + active + active // self.busy * self.quiet

    def get_active_time(self, now: float) -> float:
        """The inverse of `get_clock_time`."""
        elapsed = max(now - self.start, 0.0)
        if self.busy is None:
            return elapsed
        if self.quiet is None:
            return min(elapsed, self.busy)
        period_count, remainder = divmod(elapsed, self.busy + self.quiet)
        return period_count * self.busy + min(remainder, self.busy)


@dataclass(frozen=True, kw_only=True)
class Database:
    connect_time: float = 0.01
    round_trip: float = 0.0002  # of a ping
    max_connections: int | None = None  # available to the application
    idle_drop: float | None = None  # the network silently drops a connection idle for this long

    def __post_init__(self) -> None:
        _check_time("connect_time", self.connect_time, 0.0001)
        _check_number("round_trip", self.round_trip, 0, 0.5, " s")
        if self.max_connections is not None:
            _check_integer("max_connections", self.max_connections, 1, 10_000_000)
        if self.idle_drop is not None:
            _check_time("idle_drop", self.idle_drop, 2)


@dataclass(frozen=True, kw_only=True)
class Scenario:
    traffic: tuple[Traffic, ...]
    pool: Config = field(default_factory=Config)
    database: Database = Database()
    instances: int = 1  # processes, each with its own pool
    stagger: float = 0.0  # the interval between instance starts
    duration: float = 120.0
    seed: int = 0
    protected: bool = True
    name: str = "custom"
    description: str = ""

    def __post_init__(self) -> None:
        _check_integer("instances", self.instances, 1, 1000)
        _check_integer("seed", self.seed, 0, 2**63)
        _check_time("stagger", self.stagger)
        _check_time("duration", self.duration, 0.001)
        _check_text("name", self.name)
        _check_text("description", self.description)
        if self.instances * self.pool.max_size > MAX_CONNECTIONS:
            raise ValueError(f"instances x max_size must be at most {MAX_CONNECTIONS:,}")
        if not 1 <= len(self.traffic) <= MAX_TRAFFIC_ENTRIES:
            raise ValueError(f"traffic must have from 1 to {MAX_TRAFFIC_ENTRIES} entries")
        names = [traffic.name for traffic in self.traffic]
        for number, traffic in enumerate(self.traffic, 1):
            lanes = dict.fromkeys([DEFAULT_LANE, *self.pool.lanes])
            _check_text(f"traffic[{number}].lane", traffic.lane, lanes)
            if traffic.name in names[: number - 1]:
                raise ValueError(f"traffic[{number}].name {traffic.name[:40]!r} is used twice")

    @property
    def config(self) -> Config:
        """The effective options. Unless `protected`, only sizes and basic timeouts apply."""
        pool = self.pool
        if self.protected:
            return pool
        return Config(
            name=pool.name,
            min_size=pool.min_size,
            max_size=pool.max_size,
            timeout=pool.timeout,
            idle_timeout=pool.idle_timeout,
            multiplex=False,
            shed=False,
            keepalive=None,
            max_lifetime=None,
            leak_threshold=None,
            statement_timeout=None,
            idle_in_transaction_timeout=None,
        )

    def can_detach(self, traffic: Traffic) -> bool:
        config = self.config
        return bool(config.multiplex) and config.max_size > 1 and not traffic.writes_first

    def get_load(self, traffic: Traffic) -> float:
        """Return the mean number of connections that `traffic` occupies under contention."""
        pause = min(traffic.outside, DETACH_DELAY) if self.can_detach(traffic) else traffic.outside
        return traffic.rate * (traffic.hold + pause + traffic.hold_after)

    def is_contained(self, diagnosis: Diagnosis) -> bool:
        """Whether `diagnosis` concerns only a lane that the first traffic does not use."""
        return diagnosis.lane not in (None, self.traffic[0].lane)

    def replace_fields(self, **changes: Any) -> Scenario:
        """Return a copy with each of `changes` applied to the scenario, pool or first traffic."""

        def pop_fields(kind: Any) -> dict[str, Any]:
            return {key: changes.pop(key) for key in kind.__dataclass_fields__ if key in changes}

        scenario_changes, options = pop_fields(Scenario), pop_fields(Config)
        if "max_size" in options:
            options.setdefault("min_size", min(self.pool.min_size, options["max_size"]))
        traffic = (replace(self.traffic[0], **changes), *self.traffic[1:])
        return replace(
            self, **scenario_changes, pool=replace(self.pool, **options), traffic=traffic
        )
