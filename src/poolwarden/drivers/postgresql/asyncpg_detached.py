"""A detached asyncpg connection, and the moving of asyncpg's objects between connections."""

import weakref
from typing import Any

import asyncpg
from asyncpg.connresource import ConnectionResource
from asyncpg.prepared_stmt import PreparedStatement

from poolwarden.connections.detached import DetachedConnection, StandIn
from poolwarden.connections.driver_connection import DriverConnection
from poolwarden.connections.flags import NEEDS_CLEANUP


class _StandIn(StandIn):
    """What asyncpg's `Transaction` and `CursorFactory` need of a connection."""

    _pool_release_ctr = 0
    _top_xact = None
    cursor = asyncpg.Connection.cursor

    def __init__(self, raw: Any, detached: DetachedConnection) -> None:
        super().__init__(raw)
        self._detached = weakref.proxy(detached)
        version, settings = raw.get_server_version(), raw.get_settings()
        self.get_server_version, self.get_settings = lambda: version, lambda: settings

    def is_closed(self) -> bool:
        return False

    def is_in_transaction(self) -> bool:
        return bool(self._detached.in_transaction)

    def _check_open(self) -> None:
        pass

    async def execute(self, sql: str) -> None:
        if sql not in ("COMMIT;", "ROLLBACK;"):
            self._detached.query(sql, None)
        self._detached.end_transaction()


class DetachedAsyncpgConnection(DetachedConnection):
    local_names = frozenset(
        ["is_closed", "is_in_transaction", "get_server_version", "get_settings"]
    )

    def __init__(self, original: DriverConnection, attributes: Any) -> None:
        super().__init__(original, _StandIn(original.raw, self))
        self.attributes = attributes
        move_transaction(original.raw, self.raw)

    def end_transaction(self) -> None:
        super().end_transaction()
        self.raw._top_xact = None

    def register_child(self, child: object) -> int:
        return NEEDS_CLEANUP


def move_transaction(source: Any, target: Any) -> None:
    transaction, source._top_xact = source._top_xact, None
    target._top_xact = transaction
    if transaction is not None:
        _bind(transaction, target)


def rebind_resource(resource: Any, raw: Any) -> Any:
    """Bind `resource` to `raw` in place. A prepared statement is replaced, by a coroutine."""
    child: Any = resource
    if not isinstance(resource, ConnectionResource) or child._connection is raw:
        return child
    if isinstance(resource, PreparedStatement):
        return _prepare_again(child, raw)
    if (state := getattr(child, "_state", None)) is not None and hasattr(state, "detach"):
        state.detach()  # a cursor that has not started prepares its statement when it does
        child._state = None
    _bind(child, raw)
    return child


async def _prepare_again(statement: Any, raw: Any) -> Any:
    return await raw.prepare(statement._query, record_class=statement._state.record_class)


def _bind(resource: Any, raw: Any) -> None:
    resource._connection, resource._con_release_ctr = raw, raw._pool_release_ctr
