"""Decides when `max_hold` ends a holder's session."""

import math
from collections.abc import Callable
from typing import Final, Literal

from poolwarden.core.slots import IN_USE, Slot

_RECHECK_INTERVAL: Final = 0.05  # seconds, after a check that coincided with a call's start or end

# What prevents a detach: nothing, only the call in progress, or the state of the session.
type PinKind = Literal["none", "call", "session"]
# With "call", the time at which that call started, if it is known.
type Pin = tuple[PinKind, float | None]


def get_end_time[S: Slot](
    slot: S, max_hold: float, now: float, get_pin: Callable[[S, float], Pin]
) -> float:
    """Return when to end the holder of `slot`, unless its state changes first.

    `get_pin(slot, now)` is called only once the checkout has lasted `max_hold` seconds.
    """
    if slot.state is not IN_USE:
        return math.inf
    if (due_at := slot.checkout.acquired_at + max_hold) > now:
        return due_at
    kind, call_started_at = get_pin(slot, now)
    if kind == "none":  # it blocks no waiter, since it can be detached
        return math.inf
    if kind == "session":
        return now
    # Otherwise a check that coincided with a short statement would end its holder.
    return now + _RECHECK_INTERVAL if call_started_at is None else call_started_at + max_hold
