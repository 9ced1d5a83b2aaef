"""Slots, their states, and the record of a checkout."""

import enum
import math
from dataclasses import dataclass, field
from typing import Any, Final, Literal

from poolwarden.core.lanes import LaneState

# A connection with a server response in the last this many seconds is not validated at checkout.
VALIDATION_BYPASS_WINDOW: Final = 1.0


class SlotState(enum.Enum):
    """OPENING, VALIDATING, RESETTING and CLOSING each name a maintenance task for the runtime."""

    OPENING = enum.auto()
    IDLE = enum.auto()
    IN_USE = enum.auto()
    VALIDATING = enum.auto()
    RESETTING = enum.auto()
    CLOSING = enum.auto()
    CLOSED = enum.auto()
    DETACHED = enum.auto()  # a placeholder for a checkout without a connection


OPENING: Final = SlotState.OPENING
IDLE: Final = SlotState.IDLE
IN_USE: Final = SlotState.IN_USE
VALIDATING: Final = SlotState.VALIDATING
RESETTING: Final = SlotState.RESETTING
CLOSING: Final = SlotState.CLOSING
CLOSED: Final = SlotState.CLOSED
DETACHED: Final = SlotState.DETACHED

type CloseReason = Literal[
    "idle", "lifetime", "lost", "unclean", "failover", "resize", "budget", "pool_closed"
]


@dataclass(slots=True, eq=False, repr=False, weakref_slot=True)
class CheckoutRecord:
    """One borrower's hold on a slot. The core only stores `site`, `owner` and `proxy_ref`."""

    # Written by the state machine, under the pool's lock.
    lane: LaneState = field(init=False)
    acquired_at: float = 0.0
    site: Any = None
    owner: Any = None
    proxy_ref: Any = None  # identifies the checkout; None once it is released

    # Written by the holder, and cleared by the state machine on release.
    statement: str | None = None  # the latest; None until the holder reaches the server
    sql_time: float = 0.0
    sql_since: float = 0.0  # zero between calls
    transactional: bool = False
    sql_ended: float = 0.0  # when the latest call ended; not cleared


@dataclass(slots=True, eq=False, repr=False, weakref_slot=True)
class Slot:
    """One unit of `max_size`: a connection, from before it is opened until it is closed."""

    state: SlotState = OPENING
    last_response_at: float = -math.inf  # -inf forces a validation before the next checkout
    idle_since: float = 0.0
    expires_at: float = math.inf
    slow_path_at: float = math.inf  # a release from this time on checks for eviction
    eviction_reason: CloseReason | None = None

    # The pending maintenance task.
    scheduled_at: float = 0.0
    deadline: float = math.inf
    started: bool = False

    # Valid while IN_USE. The next borrower reuses it, to save an allocation (benchmark: checkout).
    checkout: CheckoutRecord = field(default_factory=CheckoutRecord)


@dataclass(frozen=True)
class ConnectFailure:
    """Why a connection attempt failed."""

    kind: Literal["unreachable", "full", "rejected"]
    message: str
    error: BaseException | None = None
    answered: bool = False  # the server or a callback refused, so the network is not the cause
    summary: str | None = None  # with `remedy`, overrides the diagnosis's default text
    remedy: str | None = None
