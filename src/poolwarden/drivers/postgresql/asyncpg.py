"""asyncpg."""

import asyncio
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any, ClassVar
from urllib.parse import unquote, urlsplit

import asyncpg
import asyncpg.cursor
import asyncpg.prepared_stmt
import asyncpg.transaction
from asyncpg.cursor import CursorFactory
from asyncpg.prepared_stmt import PreparedStatement

from poolwarden.config import Config
from poolwarden.connections.driver_connection import DriverConnection, Status, classify_members
from poolwarden.connections.flags import NEEDS_CLEANUP
from poolwarden.drivers.postgresql.asyncpg_bulk import BulkCallGuard
from poolwarden.drivers.postgresql.asyncpg_detached import (
    DetachedAsyncpgConnection,
    move_transaction,
    rebind_resource,
)
from poolwarden.drivers.postgresql.asyncpg_pipelining import AsyncpgPipeliner
from poolwarden.drivers.postgresql.asyncpg_pooled import introspect_in_transactions
from poolwarden.drivers.postgresql.dialect import PostgresqlDialect, is_stale_plan_error
from poolwarden.errors import TransactionError
from poolwarden.proxies.connection import AsyncProxy


class _Proxy(AsyncProxy, asyncpg.connection._ConnectionProxy):
    """asyncpg's `isinstance` check looks for this base class and nothing else."""

    __slots__ = ()

    def is_closed(self) -> bool:
        return self._pw_checkout is None or bool(self._pw_raw.is_closed())


_READY = Status.READY
_CURSORS = classify_members(performs_io="fetch fetchrow forward")
_CALLBACKS = ("_listeners", "_log_listeners", "_termination_listeners", "_query_loggers")


async def _fetch_records(raw: Any, sql: Any, arguments: Any, limit: int) -> Any:
    """Return all rows or, if `limit` is 1, the first row or None.

    A statement that asyncpg has cached skips five layers of its coroutines (benchmark: select).
    """
    protocol = raw._protocol
    statement = protocol and raw._stmt_cache.get((sql, protocol.get_record_class(), False))
    if statement is not None and not raw._query_loggers:
        try:
            rows = await protocol.bind_execute(statement, arguments, "", limit, False, None)
        except asyncpg.OutdatedSchemaCacheError:
            await raw.reload_schema_state()
            raise
        except asyncpg.InvalidCachedStatementError:
            # The server refused it unrun. Outside a transaction asyncpg prepares it again.
            raw._drop_local_statement_cache()
            if protocol.is_in_transaction():
                raise
        else:
            return (rows[0] if rows else None) if limit else rows
    return await (raw.fetchrow if limit else raw.fetch)(sql, *arguments)


def _build_fast_path(name: str, limit: int) -> Callable[..., Any]:
    @inspect.markcoroutinefunction
    def fetch(proxy: Any, query: Any, *arguments: Any, **options: Any) -> Any:
        if options:
            return getattr(proxy._pw_raw, name)(query, *arguments, **options)
        return _fetch_records(proxy._pw_raw, query, arguments, limit)

    return fetch


def _is_instrumented() -> bool:
    """Return whether an APM agent has replaced a method that `_fetch_records` would skip."""
    methods = (vars(asyncpg.Connection)[name] for name in ("fetch", "fetchrow", "_execute"))
    namespace = vars(asyncpg.connection)
    return any(type(m) is not FunctionType or m.__globals__ is not namespace for m in methods)


def _iter_prefetched(cursor: Any) -> Iterator[Any]:
    buffer = cursor._buffer
    while buffer:
        yield buffer.popleft()


class AsyncpgConnection(DriverConnection):
    dialect = PostgresqlDialect()
    is_async = can_detach = executemany_is_atomic = True
    proxy_base = _Proxy
    fast_paths: ClassVar = {
        "fetch": _build_fast_path("fetch", 0),
        "fetchrow": _build_fast_path("fetchrow", 1),
    }
    tracked_child_types = (asyncpg.transaction.Transaction, CursorFactory, PreparedStatement)
    buffered_row_readers: ClassVar = {asyncpg.cursor.CursorFactory: _iter_prefetched}
    members: ClassVar = classify_members(
        executes_sql="execute fetch fetchrow fetchval prepare copy_from_query",
        executes_lazily="cursor",
        subscribes="add_listener",
        executes_many="executemany fetchmany",
        performs_io="copy_from_table reload_schema_state",
        writes="copy_to_table copy_records_to_table",
        identifies="get_server_pid",
        local="get_server_version get_settings get_reset_query is_in_transaction "
        "terminate is_closed",
        attribute="add_log_listener remove_log_listener add_termination_listener "
        "remove_termination_listener add_query_logger remove_query_logger query_logger",
        invalidates="set_type_codec reset_type_codec set_builtin_type_codec",
    )
    child_types: ClassVar = {
        asyncpg.transaction.Transaction: classify_members(performs_io="start commit rollback"),
        asyncpg.cursor.CursorFactory: _CURSORS,
        asyncpg.cursor.BaseCursor: _CURSORS,
        asyncpg.prepared_stmt.PreparedStatement: classify_members(
            executes_prepared="fetch fetchrow fetchval fetchmany executemany explain",
            local="cursor get_name get_query get_statusmsg get_parameters get_attributes",
        ),
    }

    def __init__(self, raw: Any) -> None:
        super().__init__(raw, raw._transport.get_extra_info("socket").fileno())
        self._protocol = protocol = raw._protocol
        readable = self.poll
        # The event loop may have read the server's termination message already.
        self.poll = lambda timeout: (
            not protocol.is_connected() or (not self.has_pending_replies and readable(timeout))
        )
        self._pipeliner = AsyncpgPipeliner(self)
        BulkCallGuard(raw)  # which `protocol` keeps alive
        self._may_be_aborted = False
        self._is_instrumented = _is_instrumented()

    def get_status(self) -> Status:
        protocol = self._protocol
        if not protocol.is_connected():
            return Status.LOST
        return Status.IN_TRANSACTION if protocol.is_in_transaction() else _READY

    @property
    def announced_backend(self) -> int | None:
        return int(self.raw.get_server_pid())

    def stop_preparing(self) -> None:
        self.raw._stmt_cache.set_max_size(0)
        self.raw._stmt_cache_enabled = False
        introspect_in_transactions(self.raw)
        # Its cursors are always named, from a counter that starts alike in every process.
        asyncpg.connection._uid = int.from_bytes(os.urandom(8))  # type: ignore[attr-defined]

    def note_failure(self) -> None:
        self._may_be_aborted = True
        if is_stale_plan_error(sys.exception()):
            self.forget_prepared_statements()

    def forget_prepared_statements(self) -> None:
        super().forget_prepared_statements()
        self.raw._drop_local_statement_cache()

    def get_error_class(self) -> type[Exception]:
        return asyncpg.InFailedSQLTransactionError

    def get_disconnect_error_class(self) -> type[Exception]:
        return asyncpg.InterfaceError

    @property
    def is_stock(self) -> bool:
        return type(self.outer) is asyncpg.Connection and not _is_instrumented()

    def send_unawaited(self, sql: str) -> bool:
        return self._pipeliner.send_unawaited(sql)

    send_statement_unawaited = send_unawaited

    async def run_before_commit(self, sql: str) -> None:
        await self._pipeliner.run_before_commit(sql)

    async def run_reset(self, sql: str) -> None:
        # An unknown function may have made temporary tables, and statements were prepared for them.
        status = await self.raw.execute(
            f"{sql}\n; SELECT WHERE pg_catalog.pg_my_temp_schema() <> 0"
        )
        if status != "SELECT 0":
            self.forget_prepared_statements()

    async def is_aborted(self) -> bool:
        # asyncpg does not expose that status, so after an error the server is queried.
        if self._may_be_aborted and self.get_status() is Status.IN_TRANSACTION:
            try:
                await self.raw.execute("SELECT", timeout=5)
            except asyncpg.InFailedSQLTransactionError:
                return True
        self._may_be_aborted = False
        return False

    def close_pending_operations(self) -> Status:
        self.raw._top_xact = None
        return self.get_status()

    def register_child(self, child: object) -> int:
        # SQL can refer to a statement that has a name of the borrower's, so that must stay here.
        if isinstance(child, PreparedStatement) and child.get_name()[:10] in ("", "__asyncpg_"):
            return 0
        return NEEDS_CLEANUP

    def export_state(self, block: Any) -> DetachedAsyncpgConnection:
        return DetachedAsyncpgConnection(self, self.save_attributes())

    def import_state(self, detached: Any) -> None:
        self.restore_attributes(detached.attributes)
        move_transaction(detached.raw, self.raw)

    def rebind_child(self, child: Any) -> Any:
        return rebind_resource(child, self.raw)

    @staticmethod
    def needs_connection(child: Any, name: str) -> bool:
        return name not in ("commit", "rollback", "__aexit__")

    async def count_rows(self, sql: str) -> int:
        return int((await self.raw.execute(sql)).rpartition(" ")[2])

    def query(self, sql: Any, params: Any) -> Any:
        if self._is_instrumented:
            return self.outer.fetch(sql, *_convert_arguments(params))
        return _fetch_records(
            self.raw, sql, params if type(params) is list else _convert_arguments(params), 0
        )

    def query_one(self, sql: Any, params: Any) -> Any:
        if self._is_instrumented:
            return self.outer.fetchrow(sql, *_convert_arguments(params))
        return _fetch_records(
            self.raw, sql, params if type(params) is list else _convert_arguments(params), 1
        )

    async def execute(self, sql: Any, params: Any) -> int:
        count = (await self.raw.execute(sql, *_convert_arguments(params))).rpartition(" ")[2]
        return int(count) if count.isdigit() else 0

    async def run(self, sql: str) -> None:
        await self.raw.execute(sql)

    async def fetch_rows(self, sql: str) -> Sequence[Sequence[Any]]:
        # Unnamed, uncached, and with the stock codecs whatever on_connect has registered.
        raw = self.raw
        statement = await raw._get_statement(sql, None, use_cache=False, ignore_custom_codec=True)
        statement.mark_unprepared()
        records = await raw._protocol.bind_execute(statement, (), "", 0, False, None)
        return [tuple(record) for record in records]

    async def begin(self, sql: str) -> None:
        await self.raw.execute(sql)
        self._may_be_aborted = False
        # asyncpg makes savepoints only inside a transaction that it knows of.
        self.raw._top_xact = asyncpg.transaction.Transaction(self.raw, None, False, False)

    async def commit(self) -> None:
        self.raw._top_xact = None
        try:
            outcome = await self.raw.execute("COMMIT")
        except asyncpg.InternalClientError as error:  # it has read the server's termination message
            self.raw.terminate()
            raise TransactionError(
                "the transaction was not committed: its connection was lost"
            ) from error
        if outcome == "ROLLBACK":
            raise TransactionError("the transaction was rolled back, because an error aborted it")

    async def rollback(self) -> None:
        self.raw._top_xact = None
        await self.raw.execute("ROLLBACK")

    async def cancel(self) -> None:
        async with asyncio.timeout(1):
            await self.raw._cancel(asyncio.Future())

    async def close(self) -> None:
        self.raw.terminate()

    def save_attributes(self) -> Any:
        return [_copy_callbacks(getattr(self.raw, name)) for name in _CALLBACKS]

    def restore_attributes(self, saved: Any) -> None:
        for name, callbacks in zip(_CALLBACKS, saved, strict=True):
            setattr(self.raw, name, _copy_callbacks(callbacks))


def _copy_callbacks(callbacks: Any) -> Any:
    if isinstance(callbacks, dict):
        return {channel: set(listeners) for channel, listeners in callbacks.items()}
    return set(callbacks)


def _convert_arguments(params: Any) -> Any:
    if params.__class__ is list or params.__class__ is tuple:
        return params
    if params is None:
        return ()
    if isinstance(params, str | bytes) or not isinstance(params, Sequence):
        raise TypeError(f"asyncpg takes a list of parameters, not {type(params).__name__}")
    return params


class Connector:
    def __init__(self, url: str, config: Config, *, is_async: bool) -> None:
        try:
            parts = urlsplit(url)
        except ValueError:
            raise ValueError("it has a stray bracket or control character") from None
        for address in parts.netloc.rpartition("@")[2].split(","):
            port = address.rpartition("]")[2].partition(":")[2]
            if port and not port.isdigit():
                raise ValueError("its port is not a number")
        self.name = unquote(parts.path.removeprefix("/"))
        self._url = url
        self._timeout: Any = config.connect_timeout

    def connect(self, password: str | None) -> Any:
        return asyncpg.connect(self._url, password=password, timeout=self._timeout)


def adapt_connection(raw: object) -> DriverConnection | None:
    return AsyncpgConnection(raw) if isinstance(raw, asyncpg.Connection) else None
