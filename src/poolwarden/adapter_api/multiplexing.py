"""For adapter code that uses a checkout's connection outside a guard.

`runtime.multiplexer` describes the protocol. Each function is for a checkout whose `binding` is
non-zero, so a caller tests that first and an uncontended checkout pays nothing more.
"""

from poolwarden.connections.checkout import DETACHING, REATTACHING, Checkout
from poolwarden.proxies.rerouting import run_in_section
from poolwarden.runtime.base import PoolRuntime

__all__ = [
    "attach",
    "count_holders",
    "detach_if_always",
    "is_moving",
    "run_in_section",
    "wait_for_binding",
]


def attach(checkout: Checkout) -> None:
    """Make sure of a connection. The caller keeps the checkout from being detached again."""
    checkout.context.multiplexer.attach_without_await(checkout)


def is_moving(checkout: Checkout) -> bool:
    """Return whether another thread or task is detaching or reattaching `checkout`."""
    return checkout.binding in (DETACHING, REATTACHING)


async def wait_for_binding(checkout: Checkout) -> None:
    await checkout.context.multiplexer.wait_for_binding(checkout)


async def detach_if_always(checkout: Checkout) -> None:
    """With `multiplex="always"`, detach now unless something pins `checkout`."""
    await checkout.context.multiplexer.detach_if_always(checkout)


def count_holders(runtime: PoolRuntime) -> int:
    """Count the checkouts, attached or detached, whose proxy is alive."""
    return runtime.multiplexer.count_holders()
