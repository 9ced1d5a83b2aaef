"""Ends the session of a holder that keeps its connection past `max_hold`."""

import logging
import math

from poolwarden.connections.context import PoolContext
from poolwarden.connections.entry import PoolEntry
from poolwarden.core.max_hold import Pin, get_end_time
from poolwarden.text import format_duration


def end_overdue_holds(
    context: PoolContext[PoolEntry], entries: list[PoolEntry], now: float
) -> float:
    """End the holders that are due, and return the time of the next check."""
    if (max_hold := context.state_machine.config.max_hold) is None:
        return math.inf
    next_check_at = now + max_hold
    for entry in entries:
        with context.lock:
            checkout = entry.checkout
            if entry.in_maintenance or entry.deadline < math.inf:
                continue
            if (due_at := get_end_time(entry, max_hold, now, _get_pin)) > now:
                next_check_at = min(next_check_at, due_at)
                continue
            limit, origin = format_duration(max_hold), checkout.site.origin
            pin_reason = checkout.get_pin_reason()
            entry.connection.abort_reason = f"ended the session, held past max_hold ({limit})"
            checkout.aborted = True  # the holder's next statement or commit raises
            context.apply_transition(context.state_machine.discard, entry, "unclean")
        context.log(
            logging.WARNING,
            f"ended the session of the connection taken at {origin}, which was held past max_hold "
            f"({limit})" + (f", pinned by {pin_reason}" if pin_reason else ""),
            site=origin.location,
        )
    return next_check_at


def _get_pin(entry: PoolEntry, now: float) -> Pin:
    """Return what pins `entry`. Its holder takes no lock, so a call may start or end meanwhile."""
    checkout, multiplexer = entry.checkout, entry.context.multiplexer
    call_count, sql_ended = checkout.active_call_count + checkout.section_count, checkout.sql_ended
    if multiplexer.is_detachable(entry):
        return "none", None
    call_count += checkout.active_call_count + checkout.section_count
    met_call = call_count or checkout.sql_ended != sql_ended
    if not (met_call and multiplexer.may_detach_after_call(entry)):
        return "session", None
    started_at = checkout.batch_at if checkout.batch_at > checkout.sql_ended else checkout.sql_since
    return "call", started_at or None
