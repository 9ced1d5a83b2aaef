"""The standard library's sqlite3 driver."""

import contextlib
import os
import sqlite3
import threading
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar, Final
from urllib.parse import parse_qs, quote, unquote

from poolwarden.config import Config
from poolwarden.connections.checkout import DETACHING, Checkout
from poolwarden.connections.driver_connection import DriverConnection, Status, classify_members
from poolwarden.connections.flags import NEEDS_CLEANUP
from poolwarden.drivers.sqlite.change_counters import ChangeCounters
from poolwarden.drivers.sqlite.dialect import BEGIN_READ_ONLY, DEFAULT_BUSY_TIMEOUT, SqliteDialect
from poolwarden.drivers.sqlite.proxies import Sqlite3Proxy
from poolwarden.sql.effects import NEEDS_RECONNECT, WRITES

_ATTRIBUTES: Final = ("row_factory", "text_factory", "autocommit", "isolation_level")
_EXECUTE_METHODS: Final = classify_members(
    executes_sql="execute", executes_many="executemany", executes_script="executescript"
)


class Sqlite3Connection(DriverConnection):
    dialect = SqliteDialect()
    proxy_base = Sqlite3Proxy
    unwrap_flags = NEEDS_RECONNECT
    members: ClassVar = _EXECUTE_METHODS | classify_members(
        local="cursor in_transaction total_changes interrupt getlimit getconfig iterdump "
        + " ".join(_ATTRIBUTES),
        performs_io="blobopen serialize",
    )
    child_types: ClassVar = {
        sqlite3.Cursor: _EXECUTE_METHODS
        | classify_members(
            performs_io="fetchone fetchmany fetchall",
            needs_connection="close",
            local="arraysize connection description lastrowid row_factory rowcount "
            "setinputsizes setoutputsize",
        ),
        sqlite3.Blob: classify_members(performs_io="read close", writes="write", local="seek tell"),
    }

    def __init__(self, raw: sqlite3.Connection) -> None:
        super().__init__(raw)
        self._children: set[weakref.ref[Any]] = set()
        self._query_only = False
        self._has_written = False  # a failed insert sets last_insert_rowid(), but counts no change
        self.change_counters = ChangeCounters(raw)
        self.poll = self._prepare_checkout
        self.checkout = Checkout()  # an entry replaces it, except inside an aiosqlite connection

    def _prepare_checkout(self, timeout: int) -> bool:
        """Clear the change counters after a write. On failure, close and force a validation."""
        checkout = self.checkout
        checkout.section_count += 1  # excludes a close by another thread
        try:
            if checkout.binding == DETACHING:
                return True
            if self._has_written or self.change_counters.get_total_changes():
                self._clear_change_counters()
        except sqlite3.Error:
            self.raw.close()
            return True
        finally:
            checkout.section_count -= 1
        return False

    def _clear_change_counters(self) -> None:
        try:
            self.change_counters.clear()
        except sqlite3.OperationalError as error:
            # With query_only set by on_connect, no borrower can have written.
            if error.sqlite_errorcode != sqlite3.SQLITE_READONLY:
                raise
        self._has_written = False

    def note_statement(self, effects: int) -> None:
        self._has_written |= bool(effects & WRITES)

    def get_status(self) -> Status:
        try:
            return Status.IN_TRANSACTION if self.raw.in_transaction else Status.READY
        except sqlite3.ProgrammingError:
            return Status.LOST

    def register_child(self, child: object) -> int:
        # A WeakSet's callback is Python code, which would swallow a KeyboardInterrupt.
        self._children.add(weakref.ref(child, self._children.discard))
        return NEEDS_CLEANUP

    def close_pending_operations(self) -> Status:
        # A partly read cursor holds a lock on the database file.
        for reference in self._children.copy():
            if (child := reference()) is not None:
                child.close()
        self._children.clear()
        self._allow_writes()
        return self.get_status()

    def query(self, sql: Any, params: Any) -> Any:
        return self.outer.execute(sql, params or ()).fetchall()

    def query_one(self, sql: Any, params: Any) -> Any:
        cursor = self.outer.execute(sql, params or ())
        try:
            row = cursor.fetchone()
            # A write is committed, and can still fail, only after its last row.
            if sql.lstrip()[:6].lower() != "select":
                cursor.fetchall()
            return row
        finally:
            cursor.close()

    def execute(self, sql: Any, params: Any) -> int:
        before = self.raw.total_changes
        cursor = self.outer.execute(sql, params or ())
        cursor.fetchall()
        # rowcount is -1 for a statement that starts with WITH.
        return int(cursor.rowcount if cursor.rowcount >= 0 else self.raw.total_changes - before)

    async def enable_autocommit(self) -> None:
        self.raw.commit()
        if self.raw.autocommit is not sqlite3.LEGACY_TRANSACTION_CONTROL:
            self.raw.autocommit = True  # ends the transaction that False keeps open
            self.raw.autocommit = sqlite3.LEGACY_TRANSACTION_CONTROL
        self.raw.isolation_level = None

    async def run(self, sql: str) -> None:
        self.raw.execute(sql)

    async def fetch_rows(self, sql: str) -> Sequence[Sequence[Any]]:
        cursor = self.raw.cursor()
        cursor.row_factory = None
        rows: Sequence[Sequence[Any]] = cursor.execute(sql).fetchall()
        return rows

    async def begin(self, sql: str) -> None:
        self.raw.execute(sql)
        if sql == BEGIN_READ_ONLY and (await self.fetch_rows("PRAGMA query_only")) == [(0,)]:
            self._query_only = True
            self.raw.execute("PRAGMA query_only = ON")

    async def commit(self) -> None:
        self._allow_writes()
        self.raw.execute("COMMIT")

    async def rollback(self) -> None:
        self._allow_writes()
        self.end_transaction()

    def end_transaction(self) -> None:
        if self.raw.in_transaction:
            self.raw.execute("ROLLBACK")

    def _allow_writes(self) -> None:
        if self._query_only:
            self.raw.execute("PRAGMA query_only = OFF")
            self._query_only = False

    async def close(self) -> None:
        # SQLite defers the close, and keeps its locks, while any statement is unfinalized.
        with contextlib.suppress(sqlite3.Error):
            self.close_pending_operations()
            self.end_transaction()
        self.raw.close()

    async def cancel(self) -> None:
        self.abort_connection()

    def abort_connection(self) -> None:
        # Do not call `get_status`: it would wait for the running statement while holding the GIL.
        with contextlib.suppress(sqlite3.ProgrammingError):
            self.raw.interrupt()

    def detach_after_fork(self, *, in_use: bool) -> None:
        # SQLite shares its file locks among a process's connections. While an inherited one is
        # open, the child's own would rely on locks that only the parent holds.
        if not in_use:
            self.raw.close()

    def save_attributes(self) -> Any:
        return {name: getattr(self.raw, name) for name in _ATTRIBUTES}

    def restore_attributes(self, saved: Any) -> None:
        if self.raw.autocommit is False:
            self.raw.autocommit = True
        for name, value in saved.items():
            setattr(self.raw, name, value)


class Connector:
    def __init__(self, url: str, config: Config, *, is_async: bool) -> None:
        location, _, query = url.partition("://")[2].partition("?")
        if location and not location.startswith("/"):
            raise ValueError("a file is named as sqlite:///relative.db or sqlite:////absolute.db")
        if unknown := parse_qs(query, keep_blank_values=True).keys() - {"mode", "immutable", "vfs"}:
            raise ValueError(f"SQLite has no parameter {min(unknown)!r}")
        path = unquote(location[1:])
        self._in_memory = path in ("", ":memory:", "file::memory:") or "mode=memory" in query
        if self._in_memory:
            # One database for all of this pool's connections, with ordinary locking.
            self.name, self._uri = "memory", f"file:/poolwarden-{os.urandom(8).hex()}?vfs=memdb"
        else:
            self.name = os.path.splitext(os.path.basename(path))[0]
            self._uri = f"file:{quote(os.path.abspath(path))}?{query}"
        self._busy_timeout = config.statement_timeout or DEFAULT_BUSY_TIMEOUT
        self._keepalive_connections: list[
            sqlite3.Connection
        ] = []  # keeps an in-memory database alive

    def connect(self, password: str | None) -> Any:
        if self._in_memory and not self._keepalive_connections:
            self._keepalive_connections.append(self._open())
        return self._open()

    def _open(self) -> sqlite3.Connection:
        return sqlite3.connect(
            self._uri, timeout=self._busy_timeout, check_same_thread=False, uri=True
        )

    def close(self) -> None:
        while self._keepalive_connections:
            self._keepalive_connections.pop().close()


def adapt_connection(raw: object) -> DriverConnection | None:
    return Sqlite3Connection(raw) if isinstance(raw, sqlite3.Connection) else None


def validate_connection(raw: sqlite3.Connection, config: Config) -> None:
    """Raise if a connection from a callable is bound to one thread or has a private database."""
    files: list[str] = []

    def read_database_file() -> None:
        try:
            cursor = raw.cursor()
        except sqlite3.ProgrammingError:
            return
        cursor.row_factory = None
        files.append(cursor.execute("PRAGMA database_list").fetchall()[0][2])

    thread = threading.Thread(target=read_database_file)
    thread.start()
    thread.join()
    if not files:
        raise ValueError("a pool's sqlite3 connections need check_same_thread=False")
    if not files[0]:
        raise ValueError(
            "each connection would get a database of its own; for one that they share, "
            'use Pool("sqlite:///:memory:")'
        )
