"""The aiosqlite driver: a `Sqlite3Connection` that runs on aiosqlite's worker thread."""

import sys
import threading
from collections.abc import Sequence
from sqlite3 import Connection, OperationalError
from typing import Any, ClassVar

import aiosqlite
from aiosqlite.context import Result

from poolwarden.config import Config
from poolwarden.connections.coroutines import Procedure, run_sync
from poolwarden.connections.driver_connection import (
    DriverConnection,
    MemberKind,
    Status,
    classify_members,
    strip_wrappers,
)
from poolwarden.drivers.cursors import CURSOR
from poolwarden.drivers.sqlite import aiosqlite_internals, sqlite3
from poolwarden.drivers.sqlite.dialect import SqliteDialect
from poolwarden.drivers.sqlite.proxies import get_total_changes
from poolwarden.proxies.connection import AsyncProxy
from poolwarden.proxies.wrappers import guard_method
from poolwarden.sql.effects import NEEDS_RECONNECT

# These return a `Result`, which runs only once it is awaited or entered.
_DEFERRED = classify_members(
    executes_sql="execute execute_insert execute_fetchall",
    executes_many="executemany",
    executes_script="executescript",
    performs_io="cursor",
)


def _guard_deferred(name: str, kind: MemberKind) -> Any:
    method = aiosqlite_internals.get_undecorated_method(getattr(aiosqlite.Connection, name))
    guard = guard_method(method, kind)
    return lambda self, /, *args, **kwargs: Result(guard(self, *args, **kwargs))


_Proxy = type(
    "_Proxy",
    (AsyncProxy,),
    {"__slots__": (), "total_changes": property(get_total_changes)}
    | {name: _guard_deferred(name, kind) for name, kind in _DEFERRED.items()},
)


class AiosqliteConnection(DriverConnection):
    dialect = SqliteDialect()
    is_async = True
    proxy_base = _Proxy
    unwrap_flags = NEEDS_RECONNECT
    members: ClassVar = _DEFERRED | classify_members(
        local="in_transaction total_changes interrupt iterdump row_factory text_factory "
        "isolation_level",
        invalidates="stop",
    )
    child_types: ClassVar = {
        aiosqlite.Cursor: CURSOR
        | classify_members(
            executes_script="executescript",
            local="row_factory iter_chunk_size",
            invalidates="connection",
            composed=aiosqlite_internals.COMPOSED_CURSOR_MEMBERS,
        ),
        # A cursor's `connection` is the blocking one.
        Connection: sqlite3.Sqlite3Connection.members,
        **sqlite3.Sqlite3Connection.child_types,
        Result: classify_members(performs_io="send throw close"),
    }

    def __init__(self, raw: Any) -> None:
        super().__init__(raw)
        outer = aiosqlite_internals.get_sqlite_connection(raw)
        self._inner = sqlite3.Sqlite3Connection(strip_wrappers(outer))
        self._inner.outer = outer
        self.change_counters, self.poll = self._inner.change_counters, self._inner.poll
        self._is_interrupted = False
        self._status = Status.READY
        self._worker_lock = threading.Lock()  # held while the worker thread is in SQLite
        aiosqlite_internals.wrap_worker_calls(raw, self._call_in_worker)

    def _call_in_worker(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._worker_lock:
            if function == self._inner.raw.close:
                return run_sync(self._inner.close())
            if self._is_interrupted:
                raise OperationalError("interrupted")  # cancelled while it was queued
            return function(*args, **kwargs)

    def get_status(self) -> Status:
        if self._is_interrupted:
            return Status.BUSY
        # Reading in_transaction would wait for the running statement while holding the GIL.
        if self._worker_lock.acquire(blocking=False):
            try:
                self._status = self._inner.get_status()
            finally:
                self._worker_lock.release()
        return self._status

    def note_statement(self, effects: int) -> None:
        self._inner.note_statement(effects)

    def note_failure(self) -> None:
        if not isinstance(sys.exception(), Exception):  # cancelled, but the worker still runs it
            self._is_interrupted = True
            self.abort_connection()

    def register_child(self, child: Any) -> int:
        if not isinstance(child, aiosqlite.Cursor):
            return 0
        return self._inner.register_child(aiosqlite_internals.get_sqlite_cursor(child))

    def close_pending_operations(self) -> Status:
        return Status.BUSY if self._is_interrupted else self._inner.close_pending_operations()

    def query(self, sql: Any, params: Any) -> Any:
        return aiosqlite_internals.run_on_worker(self.raw, self._inner.query, sql, params)

    def query_one(self, sql: Any, params: Any) -> Any:
        return aiosqlite_internals.run_on_worker(self.raw, self._inner.query_one, sql, params)

    def execute(self, sql: Any, params: Any) -> Any:
        return aiosqlite_internals.run_on_worker(self.raw, self._inner.execute, sql, params)

    async def _run_procedure[T](self, procedure: Procedure[T]) -> T:
        result: T = await aiosqlite_internals.run_on_worker(self.raw, run_sync, procedure)
        return result

    async def enable_autocommit(self) -> None:
        await self._run_procedure(self._inner.enable_autocommit())

    async def run(self, sql: str) -> None:
        await self._run_procedure(self._inner.run(sql))

    async def fetch_rows(self, sql: str) -> Sequence[Sequence[Any]]:
        return await self._run_procedure(self._inner.fetch_rows(sql))

    async def begin(self, sql: str) -> None:
        await self._run_procedure(self._inner.begin(sql))

    async def commit(self) -> None:
        await self._run_procedure(self._inner.commit())

    async def rollback(self) -> None:
        await self._run_procedure(self._inner.rollback())

    async def cancel(self) -> None:
        self.abort_connection()

    def abort_connection(self) -> None:
        self._inner.abort_connection()

    def end_transaction(self) -> None:
        self._inner.end_transaction()

    def detach_after_fork(self, *, in_use: bool) -> None:
        self._inner.detach_after_fork(in_use=in_use)

    def save_attributes(self) -> Any:
        return self._inner.save_attributes()

    def restore_attributes(self, saved: Any) -> None:
        self._inner.restore_attributes(saved)


class Connector(sqlite3.Connector):
    def connect(self, password: str | None) -> Any:
        connect = super().connect
        raw = aiosqlite.Connection(lambda: connect(password), iter_chunk_size=64)
        aiosqlite_internals.make_worker_daemon(raw)  # an open pool must not block exit
        return raw


def adapt_connection(raw: object) -> DriverConnection | None:
    return AiosqliteConnection(raw) if isinstance(raw, aiosqlite.Connection) else None


def validate_connection(raw: aiosqlite.Connection, config: Config) -> None:
    sqlite3.validate_connection(aiosqlite_internals.get_sqlite_connection(raw), config)
