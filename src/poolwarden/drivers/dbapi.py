"""A generic driver for any other DB-API 2 connection, to an unknown kind of server."""

import contextlib
import re
from typing import Any, ClassVar, Final, cast

from poolwarden.config import Config
from poolwarden.connections.dialect import Dialect
from poolwarden.connections.driver_connection import (
    DriverConnection,
    MemberKind,
    Status,
    classify_members,
)
from poolwarden.connections.flags import NEEDS_CLEANUP
from poolwarden.connections.server_state import ServerState
from poolwarden.drivers.cursors import CURSOR, CursorConnection
from poolwarden.drivers.mysql import grammar as mysql_grammar
from poolwarden.drivers.postgresql import grammar as postgres_grammar
from poolwarden.sql.effects import (
    BEGINS,
    COMMITS,
    NEEDS_RECONNECT,
    ROLLS_BACK,
    SESSION_SCOPED,
    UNKNOWN_EFFECT,
    WRITES,
    Grammar,
)

_PINGS: Final = ("SELECT 1", "SELECT 1 FROM DUAL", "VALUES 1", "SELECT 1 FROM RDB$DATABASE")
# Syntax that changes session state on at least one kind of server.
_SESSION_SYNTAX: Final = re.compile(r"@|:=|\b(?:set|exec|execute|declare|pragma|use)\b")


def _classify_special_statement(verb: str, statement: str) -> int | None:
    if verb in ("set", "use", "listen"):
        return UNKNOWN_EFFECT | SESSION_SCOPED
    if verb == "update":
        statement = statement.replace("set", "", 1)
    if _SESSION_SYNTAX.search(statement.replace("update set", "")):
        return UNKNOWN_EFFECT | WRITES
    return postgres_grammar.GRAMMAR.special(verb, statement)


class GenericServer(ServerState):
    ping_sql = _PINGS[0]


class GenericDialect(Dialect):
    """With no way to reset a session, a dirty connection is replaced."""

    grammar = Grammar(
        dialect="unknown",
        harmless=postgres_grammar.HARMLESS | mysql_grammar.HARMLESS,
        special=_classify_special_statement,
    )

    def create_server_state(self, config: Config, name: str) -> ServerState:
        return GenericServer(config, name, self.grammar)

    async def set_up(self, connection: DriverConnection) -> None:
        await super().set_up(connection)
        failures = []
        for ping in (cast(GenericServer, connection.server).ping_sql, *_PINGS):
            try:
                await connection.fetch_rows(ping)
            except Exception as error:
                failures.append(error)
            else:
                cast(GenericServer, connection.server).ping_sql = ping
                return
            finally:
                await connection.rollback()
        raise failures[0]

    async def ping(self, connection: DriverConnection) -> None:
        await connection.fetch_rows(cast(GenericServer, connection.server).ping_sql)
        await connection.rollback()


class _DuckTypedCursors(dict[type, dict[str, MemberKind]]):
    """Cursors have no common base class, so they are recognized by their methods."""

    def __contains__(self, kind: object) -> bool:
        return hasattr(kind, "execute") and hasattr(kind, "fetchone")

    def __missing__(self, kind: type) -> dict[str, MemberKind]:
        return CURSOR


class DbapiConnection(CursorConnection):
    """DB-API exposes no transaction status, so it is inferred from the statements."""

    dialect = GenericDialect()
    guesses_status = True
    unwrap_flags = NEEDS_RECONNECT
    members: ClassVar = classify_members(
        executes_sql="execute", executes_many="executemany", local="cursor closed"
    )
    child_types: ClassVar = _DuckTypedCursors()

    def __init__(self, raw: Any) -> None:
        super().__init__(raw, raw.fileno() if hasattr(raw, "fileno") else None)
        self._status = Status.READY
        self._autocommits = False
        self._left_autocommit = False  # for the duration of a transaction block
        self._was_used = False  # without autocommit, even a read may begin a transaction
        self._has_failed = False
        readable = self.poll
        self.poll = lambda timeout: self._has_failed or readable(timeout)

    def get_status(self) -> Status:
        return self._status

    @property
    def autocommits(self) -> bool:
        if self._left_autocommit or not self._autocommits:
            return self._autocommits
        return self._get_autocommit(default=True)  # the borrower may have turned it off

    def _get_autocommit(self, *, default: bool) -> bool:
        autocommit = getattr(self.raw, "autocommit", False)
        if not callable(autocommit):
            return bool(autocommit)
        return bool(self.raw.get_autocommit()) if hasattr(self.raw, "get_autocommit") else default

    def note_statement(self, effects: int) -> None:
        if effects & BEGINS or (effects & WRITES and not self.autocommits):
            self._status = self._status or Status.IN_TRANSACTION
        elif effects & (COMMITS | ROLLS_BACK):
            self._status = Status.READY

    def note_failure(self) -> None:
        # The connection may be lost, and on some servers any error aborts the transaction.
        self._has_failed = True
        if self._status:
            self._status = Status.ABORTED

    def register_child(self, child: object) -> int:
        self._was_used = not self._autocommits
        return NEEDS_CLEANUP if self._was_used else 0

    def close_pending_operations(self) -> Status:
        unfinished = self._was_used or self._left_autocommit
        return self._status or (Status.IN_TRANSACTION if unfinished else Status.READY)

    def _run_statement(self, cursor: Any, *statement: Any) -> Any:
        result = super()._run_statement(cursor, *statement)
        self._has_failed = False
        return result

    def query(self, sql: Any, params: Any) -> Any:
        return self._run_and_commit(super().query, sql, params)

    def query_one(self, sql: Any, params: Any) -> Any:
        return self._run_and_commit(super().query_one, sql, params)

    def execute(self, sql: Any, params: Any) -> Any:
        return self._run_and_commit(super().execute, sql, params)

    def _run_and_commit(self, method: Any, sql: Any, params: Any) -> Any:
        if self._autocommits:
            return method(sql, params)
        self._status = Status.IN_TRANSACTION
        result = method(sql, params)
        self._finish_transaction("commit")
        return result

    async def enable_autocommit(self) -> None:
        self._finish_transaction("commit")
        self._autocommits = self._set_autocommit(on=True)

    def _set_autocommit(self, *, on: bool) -> bool:
        """DB-API defines no autocommit, but most drivers have it as a method or an attribute."""
        autocommit = getattr(self.raw, "autocommit", None)
        if callable(autocommit):
            autocommit(on)
        elif autocommit is not None:
            self.raw.autocommit = on
        return on and autocommit is not None

    async def run(self, sql: str) -> None:
        await super().run(sql)
        if sql.startswith("ROLLBACK TO"):
            self._status = Status.IN_TRANSACTION

    async def begin(self, sql: str) -> None:
        self._status = Status.IN_TRANSACTION
        self._leave_autocommit()
        if modes := sql.removeprefix("BEGIN"):
            await self.run(
                "SET TRANSACTION" + modes.replace(" READ ONLY", ", READ ONLY", "LEVEL" in modes)
            )

    async def commit(self) -> None:
        self._finish_transaction("commit")

    async def rollback(self) -> None:
        self._finish_transaction("rollback")

    def end_transaction(self) -> None:
        with contextlib.suppress(Exception):
            self._finish_transaction("rollback")

    def _finish_transaction(self, method: str) -> None:
        self._leave_autocommit()  # some drivers ignore the call in autocommit
        getattr(self.raw, method)()
        if self._left_autocommit:
            self._set_autocommit(on=True)
        self._status, self._was_used, self._left_autocommit = Status.READY, False, False

    def _leave_autocommit(self) -> None:
        if self.autocommits:
            self._left_autocommit = True
            self._set_autocommit(on=False)

    async def cancel(self) -> None:
        if cancel := getattr(self.raw, "cancel", None) or getattr(self.raw, "interrupt", None):
            cancel()

    def save_attributes(self) -> Any:
        return self._get_autocommit(default=self._autocommits)

    def restore_attributes(self, saved: Any) -> None:
        """Restore the commit mode. A change to any other attribute replaces the connection."""
        self._autocommits = self._set_autocommit(on=saved)


def adapt_connection(raw: object) -> DriverConnection | None:
    is_dbapi = all(hasattr(raw, name) for name in ("cursor", "commit", "close"))
    return DbapiConnection(raw) if is_dbapi else None
