"""The events of a checkout, and the protocol of those who observe them."""

import weakref
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from poolwarden.connections.checkout import Checkout
from poolwarden.connections.context import PoolContext

# "invalid": the connection failed its check before the borrower got it. A new request follows.
type ReleaseReason = Literal["released", "dropped", "pool_closed", "invalid"]


@dataclass(slots=True, eq=False, repr=False, weakref_slot=True)
class CheckoutTrace:
    """One request for a connection, up to its rejection or release. Listeners only read it.

    Times are from `time.monotonic`. A field may be set before its event is delivered.
    """

    context: PoolContext[Any]
    lane_name: str
    site: Any  # a `CallSite`
    requested_at: float
    acquired_at: float | None = None
    ended_at: float | None = None
    rejection_reason: str | None = None  # the lower-case name of a `RejectionReason`
    release_reason: ReleaseReason | None = None
    checkout_ref: weakref.ref[Checkout] | None = None
    final_snapshot: Any = None  # a `CheckoutSnapshot`, if `release_reason` is "pool_closed"

    @property
    def checkout(self) -> Checkout | None:
        """The checkout while it is held, whichever pool entry it has."""
        checkout = self.checkout_ref() if self.checkout_ref else None
        is_held = checkout and self.ended_at is None and checkout.proxy_ref is not None
        return checkout if is_held else None


class PoolListener(Protocol):
    """Observes checkouts. A subclass overrides the events that it needs.

    Each method is called without the pool's lock. An exception from one is logged and ignored.
    A trace has `on_request`, then either `on_reject`, or `on_acquire` and `on_release`, in that
    order. Only `on_request` and `on_statement` are certain to run in the borrower's thread or task.
    """

    def on_request(self, trace: CheckoutTrace) -> None:
        """A borrower has asked for a connection, and has not yet begun to wait."""
        return

    def on_acquire(self, trace: CheckoutTrace) -> None:
        """A connection was assigned to the request."""
        return

    def on_reject(self, trace: CheckoutTrace) -> None:
        """The request ended without a connection."""
        return

    def on_statement(self, trace: CheckoutTrace) -> None:
        """The holder is about to run a statement."""
        return

    def on_release(self, trace: CheckoutTrace) -> None:
        """The checkout has ended."""
        return
