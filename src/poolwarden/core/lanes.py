"""Lanes: separate wait queues with their own limits, over one set of connections."""

import enum
import math
from collections import Counter, OrderedDict
from dataclasses import dataclass
from typing import Any

from poolwarden.config import DEFAULT_LANE, UNSET, Config, Lane, Unset, parse_timeout
from poolwarden.core.shedding import Shedder
from poolwarden.core.statistics import HistogramBuilder, History, Usage


class RejectionReason(enum.Enum):
    TIMEOUT = enum.auto()
    QUEUE_FULL = enum.auto()
    SHED = enum.auto()
    DEADLOCK = enum.auto()
    REJECTED = enum.auto()  # the server rejected the login, so waiting cannot help
    CLOSED = enum.auto()
    CANCELLED = enum.auto()


@dataclass(slots=True, eq=False, repr=False)
class Waiter[S]:
    """A checkout in the queue. `outcome` is set once."""

    lane: LaneState
    enqueued_at: float
    deadline: float
    site: Any = None
    owner: Any = None
    proxy_ref: Any = None
    wakeup: Any = None  # the runtime's lock or future
    outcome: S | RejectionReason | None = None
    is_reattach: bool = False  # it has a detached checkout, and is in the middle of its work

    @property
    def timeout(self) -> float:
        return self.deadline - self.enqueued_at


class LaneState:
    def __init__(self, name: str, lane: Lane, config: Config) -> None:
        self.name = name
        self.reserved = lane.reserved
        self.max_size = lane.max_size
        self.max_waiting = lane.max_waiting
        self.timeout = (
            config.timeout if lane.timeout is UNSET else parse_timeout("timeout", lane.timeout)
        )
        self.statement_timeout: float | Unset | None = (
            UNSET
            if lane.statement_timeout is UNSET
            else parse_timeout("statement_timeout", lane.statement_timeout)
        )
        self.shedder = Shedder(enabled=config.shed if lane.shed is UNSET else lane.shed)
        # An OrderedDict keeps arrival order and removes any waiter in constant time.
        self.queue: OrderedDict[Waiter[Any], None] = OrderedDict()
        self.reattach_queue: OrderedDict[Waiter[Any], None] = OrderedDict()  # part of `queue`
        self.queued_since = 0.0  # when the queue was last empty
        self.in_use = 0
        self.turn = 0  # higher for a lane whose queue was served more recently
        self.refused_at = -math.inf

        self.released_count = 0
        self.reattach_count = 0
        self.hold_time = 0.0
        self.sql_time = 0.0
        self.rejected_count = 0
        self.head_timeout_count = 0  # waiters that timed out at the head of the queue
        self.timeouts: Counter[str] = Counter()  # by cause; written after diagnosis
        self.waits = HistogramBuilder()
        self.reattach_waits = HistogramBuilder()
        self.holds = HistogramBuilder()
        self.history = History()

    @property
    def checkouts(self) -> int:
        return self.released_count + self.in_use

    @property
    def arrivals(self) -> int:
        return self.checkouts + self.rejected_count + len(self.queue)

    @property
    def head(self) -> Waiter[Any]:
        return next(iter(self.queue))

    def get_totals(self, now: float) -> Usage:
        history = self.history
        return Usage(
            now,
            self.arrivals,
            self.released_count - history.long_count,
            self.hold_time - history.long_time,
            self.sql_time - history.long_sql_time,
        )


class Lanes(dict[str, LaneState]):
    """A pool's lanes by name, and the rule that divides connections among them.

    A lane may always use its reserve. An unreserved connection goes to the waiting lane that holds
    the fewest of them, with ties broken round-robin. Global FIFO order would make a lane with a
    short timeout wait behind another lane's long queue.
    """

    def __init__(self, config: Config) -> None:
        for name, lane in {DEFAULT_LANE: Lane(), **config.lanes}.items():
            self[name] = LaneState(name, lane, config)
        self.total_reserved = sum(lane.reserved for lane in self.values())
        self._turn_count = 0
        # The lane last selected, and its checkout count at that time.
        self._last_selection: tuple[LaneState, int] | None = None

    def count_unused_reserve(self) -> int:
        return sum(max(lane.reserved - lane.in_use, 0) for lane in self.values())

    def count_unclaimed_reserve(self) -> int:
        """Count reserved connections that their lanes neither use nor wait for."""
        if not self.total_reserved:
            return 0
        return sum(max(lane.reserved - lane.in_use - len(lane.queue), 0) for lane in self.values())

    def _get_shared_capacity(self, size: int) -> int:
        for lane in self.values():
            size -= lane.in_use if lane.in_use > lane.reserved else lane.reserved
        return max(size, 0)

    def get_available_capacity(self, lane: LaneState, size: int) -> int:
        """Return how many more connections `lane` may check out from a pool of `size`."""
        capacity = max(lane.reserved - lane.in_use, 0) + self._get_shared_capacity(size)
        return capacity if lane.max_size is None else min(capacity, lane.max_size - lane.in_use)

    def count_eligible_waiters(self, size: int) -> int:
        """Count the waiters that lane limits allow to be served in a pool of `size`."""
        eligible_count = sum(
            min(len(lane.queue), self.get_available_capacity(lane, size)) for lane in self.values()
        )
        return min(eligible_count, self._get_shared_capacity(size) + self.count_unused_reserve())

    def select_next_lane(self, size: int) -> LaneState | None:
        # A selection counts as a turn only if it led to a checkout, not just to a validation.
        if (
            self._last_selection
            and (last := self._last_selection[0]).checkouts > self._last_selection[1]
        ):
            last.turn = self._turn_count = self._turn_count + 1
        eligible_lanes = [
            lane for lane in self.values() if lane.queue and self.get_available_capacity(lane, size)
        ]
        selected = min(eligible_lanes, key=_get_priority, default=None)
        self._last_selection = None if selected is None else (selected, selected.checkouts)
        return selected

    def get_competing_lanes(self, lane: LaneState) -> list[LaneState]:
        """Return the lanes whose releases could serve a waiter of `lane`."""
        if lane.in_use == lane.max_size:
            return [lane]
        return [other for other in self.values() if other is lane or other.in_use > other.reserved]


def _get_priority(lane: LaneState) -> tuple[bool, int, int, float]:
    return not lane.reattach_queue, lane.in_use - lane.reserved, lane.turn, lane.head.enqueued_at
