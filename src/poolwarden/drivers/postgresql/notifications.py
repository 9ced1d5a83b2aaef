"""Sends a notification from one connection to another, to test a pooler's mode."""

import contextlib
import os
from collections.abc import AsyncIterator, Callable

from poolwarden.connections.driver_connection import DriverConnection


@contextlib.asynccontextmanager
async def notify_client(
    receiver: DriverConnection, sender: DriverConnection
) -> AsyncIterator[Callable[[], bool]]:
    """Yield a function that returns whether the notification has arrived, with no query."""
    channel = f"poolwarden_{os.urandom(8).hex()}"
    payloads: list[object] = []
    # asyncpg's event loop reads the socket. libpq leaves it readable until the next call.
    if add_listener := getattr(receiver.raw, "add_listener", None):
        await add_listener(channel, lambda *notification: payloads.append(notification))
    else:
        await receiver.run(f"LISTEN {channel}")
    try:
        await sender.run(f"NOTIFY {channel}")
        yield lambda: bool(payloads if add_listener else receiver.poll(0))
    finally:
        await receiver.run(f"UNLISTEN {channel}")  # raises if `poll` saw a closed socket
