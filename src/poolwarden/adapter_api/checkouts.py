"""Operations on one checkout, given its connection proxy.

Adapters reach `_pw_checkout` and `_pw_raw` only through this module, and store neither result.
Unless its docstring says otherwise, a function does nothing once the proxy is released.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, Final

from poolwarden.connections.checkout import DETACHING, MAY_WRITE, Checkout
from poolwarden.connections.coroutines import Procedure
from poolwarden.connections.driver_connection import Status
from poolwarden.connections.flags import ATTRIBUTES_CHANGED, NEEDS_CLEANUP, OPENED_BLOCK
from poolwarden.core.slots import CloseReason
from poolwarden.proxies.base import ConnectionProxy
from poolwarden.runtime.checkout import release_proxy
from poolwarden.sql.effects import COMMITS, NEEDS_RECONNECT, NEEDS_RESET, PINS_SESSION, ROLLS_BACK

__all__ = [
    "ATTRIBUTES_CHANGED",
    "COMMITS",
    "NEEDS_CLEANUP",
    "NEEDS_RESET",
    "ROLLS_BACK",
    "Checkout",
    "ConnectionProxy",
    "Status",
    "discard_connection",
    "evict_on_release",
    "exempt_from_leak_detection",
    "get_checkout",
    "get_raw_connection",
    "get_status",
    "has_failed_call",
    "has_session_state",
    "has_uncommitted_write",
    "invalidate_connection",
    "invalidate_if_write_cannot_be_reset",
    "is_released",
    "is_stateless",
    "mark_dirty",
    "peek_raw_connection",
    "release",
    "release_proxy",
    "relinquish_connection",
    "require_checkout",
    "set_owner",
]

# Returns None after the release. `attrgetter` adds no Python frame (benchmark: checkout).
get_checkout: Final[Callable[[Any], Checkout | None]] = attrgetter("_pw_checkout")
# Raises `ConnectionReleased` after the release.
require_checkout: Final[Callable[[Any], Checkout]] = ConnectionProxy._pw_require_checkout
# `release(proxy, error)` returns the procedure that resets the connection, if it needs one.
release: Final[Callable[[Any, BaseException | None], Procedure[None] | None]] = (
    ConnectionProxy._pw_release
)


def is_released(proxy: ConnectionProxy) -> bool:
    return proxy._pw_checkout is None


def get_raw_connection(proxy: ConnectionProxy) -> Any:
    """Pin the checkout, and return the driver's connection for one untracked use."""
    proxy._pw_require_checkout().pin(PINS_SESSION)
    return proxy._pw_raw


def peek_raw_connection(proxy: ConnectionProxy) -> Any:
    """Return the driver's connection without pinning it, or None if the checkout has none.

    For asyncio only, and valid until the next `await`.
    """
    checkout = proxy._pw_checkout
    return None if checkout is None or checkout.binding >= DETACHING else checkout.connection.raw


def get_status(proxy: ConnectionProxy) -> Status:
    """Return the transaction status. It is READY after the release."""
    checkout = proxy._pw_checkout
    return Status.READY if checkout is None else checkout.connection.get_status()


def is_behind_pooler(proxy: ConnectionProxy) -> bool:
    """Return whether other clients get this session when its transaction ends."""
    return require_checkout(proxy).server.behind_pooler


def has_session_state(proxy: ConnectionProxy) -> bool:
    """Return whether a release would undo a setting, lock, listener or temporary table."""
    checkout = proxy._pw_checkout
    return checkout is not None and bool(checkout.dirty_flags & (NEEDS_RESET | NEEDS_RECONNECT))


def has_uncommitted_write(proxy: ConnectionProxy) -> bool:
    """Return whether a statement that may have written succeeded in the current transaction."""
    checkout = proxy._pw_checkout
    if checkout is None:
        return False
    return checkout.lost_write or bool(checkout.transaction_effects & MAY_WRITE)


def has_failed_call(proxy: ConnectionProxy) -> bool:
    checkout = proxy._pw_checkout
    return checkout is not None and checkout.had_error


def is_stateless(proxy: ConnectionProxy) -> bool:
    """Return whether a release would lose nothing: no transaction, session state or open cursor."""
    checkout = proxy._pw_checkout
    if checkout is None or checkout.connection.get_status():
        return False
    return not checkout.dirty_flags & (NEEDS_RESET | NEEDS_RECONNECT | NEEDS_CLEANUP | OPENED_BLOCK)


def mark_dirty(proxy: ConnectionProxy, flags: int) -> None:
    if (checkout := proxy._pw_checkout) is not None:
        checkout.mark_dirty(flags)


def set_owner(proxy: ConnectionProxy, owner: object) -> None:
    """Attribute the checkout to `owner`, a task or a thread ID, in diagnoses."""
    if (checkout := proxy._pw_checkout) is not None:
        checkout.owner = owner


def exempt_from_leak_detection(proxy: ConnectionProxy) -> None:
    """Do not report this checkout when it exceeds `leak_threshold`."""
    if (checkout := proxy._pw_checkout) is not None:
        checkout.reported = checkout.acquired_at


def invalidate_connection(proxy: ConnectionProxy) -> None:
    """Close the connection as unclean when it is released."""
    mark_dirty(proxy, NEEDS_RECONNECT)


def invalidate_if_write_cannot_be_reset(proxy: ConnectionProxy) -> None:
    """A write may leave a generated ID or a trigger's variables, which a generic driver keeps."""
    checkout = proxy._pw_checkout
    if checkout is not None and checkout.has_written and not checkout.server.can_reset:
        checkout.mark_dirty(NEEDS_RECONNECT)


def evict_on_release(proxy: ConnectionProxy, reason: CloseReason) -> None:
    """Close the connection when it is released, after the usual rollback."""
    if (checkout := proxy._pw_checkout) is not None:
        context = checkout.context
        context.apply_transition(context.state_machine.mark_evicted, checkout.entry, reason)


def discard_connection(proxy: ConnectionProxy, reason: CloseReason) -> None:
    """End the checkout now, and close its connection in the background."""
    if (checkout := proxy._pw_checkout) is not None:
        proxy._pw_checkout, context = None, checkout.context
        with context.lock:  # which a detach holds while it changes `checkout.entry`
            context.apply_transition(context.state_machine.discard, checkout.entry, reason)


def relinquish_connection(proxy: ConnectionProxy) -> None:
    """End the checkout and free its slot. The connection stays open, and the caller owns it."""
    if (checkout := proxy._pw_checkout) is not None:
        checkout.pin(PINS_SESSION)
        checkout.entry.is_relinquished, checkout.dirty_flags = True, 0
        discard_connection(proxy, "unclean")
