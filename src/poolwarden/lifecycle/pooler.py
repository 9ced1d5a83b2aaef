"""Finds out whether a pooler shares server sessions between clients.

A backend id that differs from the announced one shows a proxy, but not its mode. Stable ids do not
show it either: PgBouncer reuses the backend that was released last, and two clients may reach two
PgBouncer processes. So transaction mode is assumed unless one of these proves session mode:

- An idle client receives a notification, which needs a backend that stays linked to it.
- A client waits for a backend while another is idle, and gets that one's when it disconnects.
"""

import contextlib
import logging
from time import monotonic
from typing import Final

from poolwarden.connections.driver_connection import DriverConnection
from poolwarden.connections.entry import PoolEntry
from poolwarden.lifecycle.common import set_deadline

_ROUND_COUNT: Final = 4
_ROUND_TIMEOUT: Final = 0.06
_MAX_ATTEMPTS: Final = 4
# One handover could be a query that the network delayed until the other client had disconnected.
_REQUIRED_HANDOVERS: Final = 2
_NOTIFICATION_TIMEOUT: Final = 1.0
_POLL_INTERVAL: Final = 0.002


async def detect_pooler(entry: PoolEntry) -> None:
    """Set `behind_pooler` on the server's state. May replace `entry.connection`."""
    context, server = entry.context, entry.server
    if (announced := entry.connection.announced_backend) is None:
        return
    while True:  # concurrent detections would take each other's backends
        with context.lock:
            if server.pooler_is_known:
                return
            if not server.is_detecting_pooler:
                server.is_detecting_pooler = True
                break
        await context.sleep(_POLL_INTERVAL)
    try:
        if server.config.pooler is not None:
            server.behind_pooler = server.has_invented_pids = server.config.pooler
        elif (backend := await entry.dialect.read_backend_id(entry.connection)) != announced:
            server.behind_pooler |= not await _prove_session_mode(entry, backend)
            server.has_invented_pids = True
        server.update_implied_effects()
        server.pooler_is_known = True
    finally:
        server.is_detecting_pooler = False


async def verify_session_mode(entry: PoolEntry) -> None:
    """Switch to transaction mode if the connection's backend has changed, as after a RELOAD."""
    context, server, connection = entry.context, entry.server, entry.connection
    if server.behind_pooler or not server.has_invented_pids or server.config.pooler is not None:
        return
    if await entry.dialect.read_backend_id(connection) != connection.backend:
        server.behind_pooler = True
        server.update_implied_effects()
        context.apply_transition(context.state_machine.evict_all, "unclean")
        context.log(logging.WARNING, "the pooler has changed from session to transaction mode")


class _SecondClient:
    """A second connection, whose calls run in the background since the pooler may queue them."""

    def __init__(self, entry: PoolEntry) -> None:
        self._entry, self._context = entry, entry.context
        self.connection: DriverConnection | None = None
        self.backend: int | None = None  # None until the first query has succeeded
        self.connected = self._context.create_event()
        self.finished = self._context.create_event()
        self._is_closed = False
        self._context.spawn(self._connect_and_query())

    async def _connect_and_query(self) -> None:
        try:
            with contextlib.suppress(Exception):
                self.connection = connection = await self._context.factory.connect()
                if self._is_closed:
                    await connection.close()
                    return
                connection.server = self._entry.server
                connection.attributes = connection.save_attributes()
                await connection.enable_autocommit()
                self.connected.set()
                self.backend = await connection.dialect.read_backend_id(connection)
        finally:
            self.connected.set()
            self.finished.set()

    async def replace_first_client(self) -> None:
        """Close the entry's connection, put this one in its place, and wait for its backend."""
        entry, first = self._entry, self._entry.connection
        assert self.connection is not None
        with self._context.lock:
            entry.connection, self.connection = self.connection, None
            entry.attach(entry.checkout)
        await first.close()
        while not await self._context.wait_for(self.finished, 1.0):
            pass  # the entry's deadline aborts the query
        if self.backend is None:
            raise ConnectionError("the pooler gave a new connection no backend")

    async def close(self) -> None:
        self._is_closed = True
        if (connection := self.connection) is None:
            return
        if not self.finished.is_set():
            connection.abort_connection()
            await self._context.wait_for(self.finished, 1.0)
        with contextlib.suppress(Exception):
            await connection.close()


async def _prove_session_mode(entry: PoolEntry, backend: int | None) -> bool:
    context, handover_count = entry.context, 0
    for _ in range(_MAX_ATTEMPTS):
        set_deadline(entry, context.state_machine.config.connect_timeout)
        second = _SecondClient(entry)
        try:
            if not await context.wait_for(second.connected, 2.0 + 2 * entry.connect_time):
                return False
            set_deadline(entry, context.state_machine.config.connect_timeout)
            if await _observe_sharing(entry, backend, second):
                return False
            if second.finished.is_set():
                return await _is_notified_while_idle(entry, second)
            await second.replace_first_client()
        finally:
            await second.close()
        handover_count += second.backend == backend
        if handover_count == _REQUIRED_HANDOVERS:
            return True
        backend = second.backend
    return False


async def _observe_sharing(entry: PoolEntry, backend: int | None, second: _SecondClient) -> bool:
    """Return True if a backend changes client, which spares most shared sessions the LISTEN."""
    for _ in range(_ROUND_COUNT):
        if await entry.context.wait_for(second.finished, _ROUND_TIMEOUT):
            if second.connection is None or second.backend in (None, backend):
                return True
            try:
                if await entry.dialect.read_backend_id(second.connection) != second.backend:
                    return True
            except Exception:
                return True
        # Twice, or with server_round_robin two backends would alternate with the two clients.
        for _ in range(2):
            if await entry.dialect.read_backend_id(entry.connection) != backend:
                return True
    return False


async def _is_notified_while_idle(entry: PoolEntry, second: _SecondClient) -> bool:
    if second.connection is None or second.backend is None:
        return False
    try:
        async with entry.dialect.notify_client(second.connection, entry.connection) as has_arrived:
            deadline = monotonic() + _NOTIFICATION_TIMEOUT
            while not (is_notified := has_arrived()) and monotonic() < deadline:
                await entry.context.sleep(_POLL_INTERVAL)
    except Exception:  # a standby refuses LISTEN
        return False
    return is_notified
