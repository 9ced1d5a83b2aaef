"""A pool's options, checked once and then frozen."""

import enum
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from types import MappingProxyType
from typing import Any, Final, Literal, TypedDict

type Duration = float | timedelta | None

DEFAULT_LANE: Final = "default"


class Unset(enum.Enum):
    """Stands for "not given" where `None` already means "no limit"."""

    UNSET = enum.auto()

    def __repr__(self) -> str:
        return "UNSET"


UNSET: Final = Unset.UNSET


class Fallback(float):
    """A server timeout that yields to one which the server, role or URL sets. Zero is off."""


def parse_timeout(option: str, value: object, *, zero: bool = False) -> float | None:
    """A duration in seconds, or None for no limit."""
    if value is None or isinstance(value, Fallback):
        return value
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError(
            f"{option} must be seconds, a timedelta or None, not {_get_type_name(value)}"
        )
    if not (0 <= value <= _MAX_DURATION) or (value == 0 and not zero):
        least = "zero or more" if zero else "above zero"
        raise ValueError(
            f"{option} must be {least} and at most 24 days, not {value}; None turns it off"
        )
    return float(value)


def convert_none_to_inf(duration: float | None) -> float:
    """A duration as a number that can be compared: no limit is infinity."""
    return math.inf if duration is None else duration


# Servers keep their timeouts as 32-bit milliseconds.
_MAX_DURATION: Final = 24 * 86400


def _get_type_name(value: object) -> str:
    return type(value).__name__


def check_count(option: str, value: object, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise ValueError(f"{option} must be a whole number, not {_get_type_name(value)}")
    if value < minimum:
        raise ValueError(f"{option} must be at least {minimum}, not {value}")


def _check_boolean(option: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{option} must be True or False, not {_get_type_name(value)}")


@dataclass(frozen=True, kw_only=True)
class Lane:
    """A class of traffic with its own share of the pool. What is left out follows the pool."""

    reserved: int = 0
    max_size: int | None = None
    timeout: Duration | Unset = UNSET
    statement_timeout: Duration | Unset = UNSET
    max_waiting: int | None = None
    shed: bool | Unset = UNSET

    def __post_init__(self) -> None:
        check_count("reserved", self.reserved, 0)
        if self.max_size is not None:
            check_count("max_size", self.max_size, 1)
            if self.reserved > self.max_size:
                raise ValueError(f"reserved ({self.reserved}) is above max_size ({self.max_size})")
        if self.max_waiting is not None:
            check_count("max_waiting", self.max_waiting, 0)
        if self.shed is not UNSET:
            _check_boolean("shed", self.shed)
        for option in ("timeout", "statement_timeout"):
            if (value := getattr(self, option)) is not UNSET:
                object.__setattr__(self, option, parse_timeout(option, value))


class Options(TypedDict, total=False):
    """What `Pool` and `AsyncPool` accept. `Config` has the defaults."""

    min_size: int
    max_size: int
    timeout: Duration
    max_waiting: int | None
    shed: bool
    idle_timeout: Duration
    max_lifetime: Duration
    keepalive: Duration
    validation_timeout: Duration
    connect_timeout: Duration
    leak_threshold: Duration
    statement_timeout: Duration
    idle_in_transaction_timeout: Duration
    on_connect: Callable[[Any], object] | None
    password: str | Callable[[], object] | None
    name: str | None
    lanes: Mapping[str, Lane]
    budget: int | None
    pooler: bool | None
    reset: Literal["auto", "always"]
    multiplex: bool | Literal["always"]
    max_hold: Duration
    on_checkout: Callable[[Any], object] | None
    pipeline: bool


@dataclass(frozen=True, kw_only=True)
class Config:
    """Checked options, with every duration in seconds."""

    min_size: int = 1
    max_size: int = 10
    timeout: float | None = 5.0
    max_waiting: int | None = None
    shed: bool = True
    idle_timeout: float | None = 120.0
    max_lifetime: float | None = 1800.0
    keepalive: float | None = 60.0
    validation_timeout: float | None = 1.0
    connect_timeout: float | None = 5.0
    leak_threshold: float | None = 30.0
    statement_timeout: float | None = Fallback(30)
    idle_in_transaction_timeout: float | None = Fallback(60)
    on_connect: Callable[[Any], object] | None = None
    password: str | Callable[[], object] | None = field(default=None, repr=False)
    name: str | None = None
    lanes: Mapping[str, Lane] = field(default_factory=dict)
    budget: int | None = None
    pooler: bool | None = None  # None: detect it
    reset: Literal["auto", "always"] = "auto"
    multiplex: bool | Literal["always"] = True
    max_hold: float | None = None
    on_checkout: Callable[[Any], object] | None = None
    pipeline: bool = True

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Config:
        """Like the constructor, but a misspelt option is a ValueError too."""
        known = cls.__dataclass_fields__
        if unknown := [option for option in options if option not in known]:
            raise ValueError(f"unknown option {unknown[0]}; the options are {', '.join(known)}")
        return cls(**options)

    def __post_init__(self) -> None:
        check_count("min_size", self.min_size, 0)
        check_count("max_size", self.max_size, 1)
        if self.min_size > self.max_size:
            raise ValueError(f"min_size ({self.min_size}) is above max_size ({self.max_size})")
        if self.max_waiting is not None:
            check_count("max_waiting", self.max_waiting, 0)
        _check_boolean("shed", self.shed)
        _check_boolean("pipeline", self.pipeline)
        if not isinstance(self.multiplex, bool) and self.multiplex != "always":
            raise ValueError(f"multiplex must be True, False or 'always', not {self.multiplex!r}")
        if self.reset not in ("auto", "always"):
            raise ValueError(f"reset must be 'auto' or 'always', not {self.reset!r}")
        for option in _DURATIONS:
            object.__setattr__(self, option, parse_timeout(option, getattr(self, option)))
        for option, hook in (("on_connect", self.on_connect), ("on_checkout", self.on_checkout)):
            if not (hook is None or callable(hook)):
                raise ValueError(f"{option} must be a callable, not {_get_type_name(hook)}")
        if not (isinstance(self.password, str | None) or callable(self.password)):
            raise ValueError(
                f"password must be a string or a callable, not {_get_type_name(self.password)}"
            )
        if self.name is not None:
            _check_label("name", self.name)
        self._check_sharing()
        self._check_lanes()
        object.__setattr__(self, "lanes", MappingProxyType(dict(self.lanes)))

    def _check_sharing(self) -> None:
        if self.pooler is not None:
            _check_boolean("pooler", self.pooler)
        if self.budget is not None:
            check_count("budget", self.budget, 1)
            if self.min_size > self.budget:
                raise ValueError(f"min_size ({self.min_size}) is above budget ({self.budget})")
            if self.pooler:
                raise ValueError("budget cannot work behind a pooler, which has a limit of its own")

    def _check_lanes(self) -> None:
        if not isinstance(self.lanes, Mapping):
            raise ValueError(
                f"lanes must map names to Lane objects, not {_get_type_name(self.lanes)}"
            )
        for name, lane in self.lanes.items():
            _check_label("each name in lanes", name)
            if not isinstance(lane, Lane):
                raise ValueError(f"lanes[{name!r}] must be a Lane, not {_get_type_name(lane)}")
            if (lane.max_size or 0) > self.max_size:
                raise ValueError(
                    f"lanes[{name!r}] has max_size {lane.max_size}, "
                    f"above the pool's max_size ({self.max_size})"
                )
        reserved = sum(lane.reserved for lane in self.lanes.values())
        if reserved > self.max_size:
            raise ValueError(f"lanes reserve {reserved}, above max_size ({self.max_size})")
        for name, lane in self.lanes.items():
            if reserved == self.max_size and not lane.reserved:
                raise ValueError(f"lanes reserve all of max_size, which leaves none for {name!r}")


def _check_label(option: str, value: object) -> None:
    if not (isinstance(value, str) and value and value.isprintable()):
        raise ValueError(f"{option} must be a non-empty line of text")


_DURATIONS: Final = (
    "timeout",
    "idle_timeout",
    "max_lifetime",
    "keepalive",
    "validation_timeout",
    "connect_timeout",
    "leak_threshold",
    "max_hold",
    "statement_timeout",
    "idle_in_transaction_timeout",
)
