"""Runs a framework's callback on a connection that is being returned."""

from collections.abc import Callable
from typing import Any

from poolwarden.config import UNSET
from poolwarden.connections.checkout import Checkout
from poolwarden.connections.coroutines import maybe_await
from poolwarden.connections.flags import ATTRIBUTES_CHANGED
from poolwarden.proxies.connection import create_proxy
from poolwarden.sql.effects import NEEDS_RESET


async def run_reset_callback(checkout: Checkout, callback: Callable[[Any], object]) -> None:
    """Call `callback(proxy)` from `ConnectionFactory.after_reset`. Its changes persist."""
    if checkout.entry.eviction_reason in ("idle", "pool_closed"):  # it has no next borrower
        return
    connection, statement = checkout.connection, checkout.statement
    proxy = create_proxy(checkout, entered=True)
    checkout.dirty_flags, checkout.recording = 0, []
    try:
        await maybe_await(callback(proxy))
        if status := connection.close_pending_operations():
            raise RuntimeError(f"the reset callback left the connection in status {status.name}")
    finally:
        proxy._pw_checkout = checkout.recording = checkout.unwrapped_proxy = None
        checkout.statement = statement
    if checkout.dirty_flags & ATTRIBUTES_CHANGED:
        connection.attributes = connection.save_attributes()
    if checkout.dirty_flags & NEEDS_RESET:  # DISCARD ALL also clears the pool's own settings
        await connection.enable_autocommit()
        await connection.run(connection.settings)
        if connection.timeout_override is not UNSET:
            await checkout.dialect.set_timeout(connection, connection.timeout)
        await maybe_await(connection.restore_attributes(connection.attributes))
