"""Scans the server's catalog for functions that change a session without being named in SQL."""

import contextlib
import logging
import math
from time import monotonic
from typing import Final

from poolwarden.connections.context import PoolContext
from poolwarden.connections.driver_connection import DriverConnection, Status
from poolwarden.connections.entry import PoolEntry
from poolwarden.connections.server_state import HiddenFunction, ServerState
from poolwarden.lifecycle.common import can_reset_session, set_deadline

_SCAN_INTERVAL: Final = 5.0
# A catalog with more objects is scanned in the background, over a connection of its own.
_MAX_INLINE_OBJECTS: Final = 2000
_BACKGROUND_SCAN_TIMEOUT: Final = 300.0
_RESETS_BEFORE_SCAN: Final = 5  # a pool that serves this many checkouts is not short-lived
_UNSCANNED: Final = HiddenFunction("the catalog, until it is scanned,", is_assumed=True)
_DEFERRED: Final = HiddenFunction("the catalog, while its scan is deferred,", is_assumed=True)
_UNREADABLE: Final = HiddenFunction("the catalog, which cannot be read,", is_assumed=True)


def is_scan_due(context: PoolContext[PoolEntry]) -> bool:
    server, dialect = context.server, context.dialect
    if server is None or dialect is None or server.config.reset == "always":
        return False
    return dialect.has_catalog and monotonic() > server.next_scan_at


async def scan_if_due(entry: PoolEntry) -> None:
    """Call for a new connection. A short-lived pool defers its scan, and resets after each use."""
    server = entry.server
    if server.is_short_lived:
        server.hidden_function, server.catalog_version = _DEFERRED, None
        server.next_scan_at = monotonic() + _SCAN_INTERVAL
        server.resets_before_scan = _RESETS_BEFORE_SCAN
        server.update_implied_effects()
    elif server.hidden_function is _DEFERRED:  # the pool has outgrown one connection
        server.next_scan_at = -math.inf
    if is_scan_due(entry.context):
        await scan_catalog(entry)


def count_deferred_reset(server: ServerState) -> bool:
    """Count a reset while the scan is deferred, and return whether the scan is now due."""
    server.resets_before_scan -= 1
    return not server.resets_before_scan


class CatalogScanner:
    """Runs in the maintenance loop."""

    def __init__(self, context: PoolContext[PoolEntry]) -> None:
        self._context = context
        self._checkout_count = 0  # at the last scan
        self._is_scanning = False
        self._connection: DriverConnection | None = None  # of the background scan
        self._deadline = math.inf

    def schedule_scan(self) -> None:
        context = self._context
        machine, server = context.state_machine, context.server
        if self._connection and (machine.is_closed or monotonic() > self._deadline):
            self._connection.abort_connection()
        if server is None or machine.is_closed:
            return
        if server.needs_background_scan and not self._is_scanning:
            context.spawn(self._scan_in_background(server))
            self._is_scanning, server.needs_background_scan = True, False
        checkout_count = sum(lane.checkouts for lane in machine.lanes.values())
        is_busy = machine.maintenance_slots or machine.validation_requested or self._is_scanning
        if checkout_count != self._checkout_count and not is_busy and is_scan_due(context):
            self._checkout_count = checkout_count
            context.apply_transition(machine.validate_any)  # a validation includes a due scan

    async def _scan_in_background(self, server: ServerState) -> None:
        context, started, connection = self._context, monotonic(), None
        self._deadline = started + _BACKGROUND_SCAN_TIMEOUT
        try:
            with contextlib.suppress(Exception):  # the next validation requests another scan
                self._connection = connection = await context.factory.connect()
                connection.server = server
                await connection.enable_autocommit()
                if server.behind_pooler:
                    connection.stop_preparing()
                version, _ = await connection.dialect.read_catalog_version(connection)
                await _scan(context, connection, version, is_background=True)
        finally:
            _schedule_next_scan(server, started)
            self._connection, self._is_scanning = None, False
            if connection is not None:
                with contextlib.suppress(Exception):
                    await connection.close()


async def scan_catalog(entry: PoolEntry) -> None:
    """Bring `hidden_function` up to date, or request a background scan that will."""
    context, server, connection = entry.context, entry.server, entry.connection
    set_deadline(entry, context.state_machine.config.connect_timeout)
    started, is_first = monotonic(), server.next_scan_at == -math.inf
    try:
        version, object_count = await entry.dialect.read_catalog_version(connection)
        if version is not None and version == server.catalog_version:
            return
        if object_count <= _MAX_INLINE_OBJECTS:
            await _scan(context, connection, version)
            return
        if (is_first or version is not None) and not _is_read_hazard(server.hidden_function):
            _set_hidden_function(context, server, _UNSCANNED)
        server.needs_background_scan = True
        context.wake_maintenance(None)
    except Exception:
        if connection.get_status() is Status.LOST:
            raise
        server.catalog_version = None
        _set_hidden_function(context, server, _UNREADABLE)
    finally:
        _schedule_next_scan(server, started)


def _is_read_hazard(function: HiddenFunction | None) -> bool:
    return function is not None and function.on_read


async def _scan(
    context: PoolContext[PoolEntry],
    connection: DriverConnection,
    version: object,
    *,
    is_background: bool = False,
) -> None:
    server, dialect = connection.server, connection.dialect
    trigger_version = await dialect.read_trigger_version(connection)
    function = await dialect.find_hidden_function(connection)
    # DDL during a long scan makes its result stale, so that result must not stop the resets.
    may_be_stale = is_background and not _is_read_hazard(function)
    if may_be_stale and (await dialect.read_catalog_version(connection))[0] != version:
        return
    _set_hidden_function(context, server, function)
    server.catalog_version, server.trigger_version = version, trigger_version


def _schedule_next_scan(server: ServerState, started: float) -> None:
    # A large catalog is scanned less often, so that scanning takes at most 1% of the time.
    server.next_scan_at = monotonic() + _SCAN_INTERVAL + (monotonic() - started) * 100


def _set_hidden_function(
    context: PoolContext[PoolEntry], server: ServerState, function: HiddenFunction | None
) -> None:
    previous, server.hidden_function = server.hidden_function, function
    server.update_implied_effects()
    if function is None or function == previous:
        return
    if previous is None or function.on_read > previous.on_read:
        # Any open connection may have run the function already, without a reset.
        context.apply_transition(context.state_machine.evict_all, "unclean")
    if function is not _UNSCANNED:
        can_reset = (server.can_reset and not context.factory.has_custom_setup) or any(
            entry.is_open and can_reset_session(entry)
            for entry in context.state_machine.slots.copy()
        )
        context.log(
            logging.INFO if can_reset else logging.WARNING,
            f"{function.description} may change the session, and plain SQL can reach it; each "
            f"connection will be {'reset' if can_reset else 'replaced'} after "
            f"{'use' if function.on_read else 'a write'}",
        )
