"""The read-only interface through which a diagnosis sees a pool."""

from collections.abc import Sequence
from typing import Protocol

from poolwarden.config import Config
from poolwarden.core.lanes import Lanes, LaneState
from poolwarden.core.slots import ConnectFailure, Slot


class BackoffView(Protocol):
    @property
    def failure(self) -> ConnectFailure | None:
        """Why the latest connection attempt failed, until one succeeds."""


class PoolView(Protocol):
    """`PoolStateMachine` implements it. Read it with the pool's lock held."""

    @property
    def config(self) -> Config: ...

    @property
    def lanes(self) -> Lanes:
        """The waiters and the usage history of each lane."""

    @property
    def slots(self) -> Sequence[Slot]:
        """Every connection, each with its checkout."""

    @property
    def waiting(self) -> int: ...

    @property
    def open_count(self) -> int: ...

    @property
    def target_min_size(self) -> int: ...

    @property
    def backoff(self) -> BackoffView: ...

    @property
    def growth_blocker(self) -> ConnectFailure | None:
        """What keeps the pool from growing to `max_size`."""

    def get_next_attempt_at(self) -> float:
        """Return the time of the next connection attempt after a failure."""

    def get_relieved_at(self, lane: LaneState) -> float:
        """Return the time of the latest release, if the queue of `lane` has since been empty."""
