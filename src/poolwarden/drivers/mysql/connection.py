"""The driver connection shared by PyMySQL and asyncmy, which derives from it."""

import abc
import contextlib
import inspect
import re
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any, ClassVar, Final

from poolwarden.connections.coroutines import Procedure, maybe_await
from poolwarden.connections.driver_connection import Status, classify_members, strip_wrappers
from poolwarden.connections.flags import NEEDS_CLEANUP
from poolwarden.drivers.cursors import CURSOR, CursorConnection
from poolwarden.drivers.mysql import errors
from poolwarden.drivers.mysql.detached import OFFLINE_CURSOR_METHODS, DetachedMysqlConnection
from poolwarden.drivers.mysql.diagnostics import CLEAR_DIAGNOSTICS_SQL, DiagnosticsTracker
from poolwarden.drivers.mysql.grammar import READS_DIAGNOSTICS
from poolwarden.drivers.mysql.kill import kill_backends
from poolwarden.drivers.mysql.login import Login
from poolwarden.drivers.mysql.pending_replies import PendingReplies, build_packets
from poolwarden.drivers.mysql.server_state import get_server
from poolwarden.drivers.pipelining import can_skip_rollback_reply, get_sole_checkout
from poolwarden.errors import PoolError
from poolwarden.sql.effects import ALTERS_SCHEMA, NOT_REPLAYABLE, ROLLS_BACK, WRITES

type Rows = Sequence[Sequence[Any]]

IN_TRANSACTION: Final = 1  # bits of the server status in each response
AUTOCOMMIT: Final = 2
_COM_QUERY: Final = b"\x03"
_COM_RESET_CONNECTION: Final = b"\x1f"
# The options are explicit, because `completion_type` can make these chain or disconnect.
_COMMIT: Final = "COMMIT AND NO CHAIN NO RELEASE"
_ROLLBACK: Final = "ROLLBACK AND NO CHAIN NO RELEASE"
_READ_OR_BEGIN: Final = re.compile(rb"[\s(]*+(?:select|start transaction)\b", re.IGNORECASE)
KILL_TIMEOUT: Final = 1  # seconds for the connection that sends KILL QUERY

MEMBERS: Final = classify_members(
    executes_sql="query",
    performs_io="kill next_result show_warnings",
    local="cursor affected_rows character_set_name escape escape_string get_autocommit "
    "get_host_info get_proto_info get_server_info insert_id literal server_status server_version",
    identifies="thread_id",
    invalidates="connect set_charset",
)
UNBUFFERED_CURSOR: Final = CURSOR | classify_members(
    performs_io="read_next",
    local="max_stmt_length warning_count dict_type",
    needs_connection="mogrify",
)
BUFFERED_CURSOR: Final = UNBUFFERED_CURSOR | classify_members(
    buffered="fetchone fetchmany fetchall scroll __iter__ __aiter__ __next__ __anext__"
)


class MysqlConnection(CursorConnection):
    can_detach = True
    internals: ClassVar[ModuleType]  # `pymysql_internals` or `asyncmy_internals`
    driver_class: ClassVar[type]
    unbuffered_cursor: ClassVar[type]
    error_class: ClassVar[type[Exception]]

    def __init__(self, raw: Any, fileno: int) -> None:
        super().__init__(raw, fileno)
        self.login = self.describe_login()
        self.identities: list[Sequence[Any]] = []  # (database, role) before and after on_connect
        self.rolls_back_on_lock_timeout = False
        self.may_have_temporary_table = False
        self.has_initial_temporary_table = False  # created before `set_up`
        self._is_interrupted = False  # a response is partly read
        self._is_retired = False  # the holder may continue, but the next validation fails
        self._is_status_stale = False  # an error packet carries no server status
        self._has_written = False  # since the checkout began or reattached
        self._diagnostics = DiagnosticsTracker()
        self._imported_result: Any = None  # the borrower's last result, from another session
        self.is_serializable = False  # by default, in which case a plain read takes row locks
        self.is_reset_rowless = False  # each statement that the last reset replayed answered OK
        self.result_set_count = 0  # of the last `run_pipeline`
        self._began_serializable = False
        self._may_overlap = False  # no statement but plain reads has followed the pending replies
        self._pending = PendingReplies(
            raw, self.internals, self._can_overlap, is_async=self.is_async
        )
        self._poll_socket, self.poll = self.poll, self._prepare_checkout

    @abc.abstractmethod
    def is_connected(self) -> bool: ...

    @abc.abstractmethod
    def get_encoding(self) -> str: ...

    @abc.abstractmethod
    def get_init_statements(self) -> list[str]:
        """Return the SQL for the driver's `sql_mode` and `init_command` options."""

    @abc.abstractmethod
    def describe_login(self) -> Login: ...

    @abc.abstractmethod
    async def open_sibling(self) -> MysqlConnection:
        """Open another connection to the same server and account."""

    def _prepare_checkout(self, timeout: int) -> object:
        """Discard the previous borrower's result, and return whether a validation is needed."""
        result = self.internals.get_last_result(self.raw)
        has_unread_result = result is not None and result.has_next
        if not has_unread_result:
            self.internals.set_last_result(self.raw, None, 0)
        self._has_written, self._imported_result = False, None
        self._diagnostics.begin_checkout()
        if self._is_retired or has_unread_result:
            return True
        if self.has_pending_replies:
            while count := self._pending.count:  # the socket may end after part of the replies
                was_readable = self._poll_socket(timeout)
                if not self._pending.read_arrived():
                    return True
                if self._pending.count == count:
                    # A blocking driver's readable socket that yields no reply is at its end.
                    return (was_readable and not self.is_async) or not self.is_connected()
            self.has_pending_replies = False
        return self.has_buffered_input() or self._poll_socket(timeout)

    def has_buffered_input(self) -> bool:
        return False

    @property
    def is_stock(self) -> bool:
        rollback = inspect.getattr_static(type(self.raw), "rollback")
        return type(self.outer) is self.driver_class and strip_wrappers(rollback) is rollback

    def get_status(self) -> Status:
        if self._is_interrupted:
            return Status.BUSY
        if not self.is_connected():
            return Status.LOST
        return Status.IN_TRANSACTION if self.raw.server_status & IN_TRANSACTION else Status.READY

    @property
    def autocommits(self) -> bool:
        return bool(self.raw.server_status & AUTOCOMMIT)

    def note_statement(self, effects: int) -> None:
        if effects & NOT_REPLAYABLE and effects & WRITES and not effects & ALTERS_SCHEMA:
            self.may_have_temporary_table = True
        self._may_overlap = False
        self._has_written |= bool(effects & WRITES)
        if effects & READS_DIAGNOSTICS:
            get_server(self).diagnostics_in_use |= effects & READS_DIAGNOSTICS
        self._record_outcome()
        if self._diagnostics.record_statement(effects):
            self._clear_diagnostics_before_next_query()

    def _get_outcome(self) -> Any:
        """Return the result of the borrower's last statement in this session, or None."""
        outcome = self.internals.get_last_outcome(self.raw)
        return None if outcome is self._imported_result else outcome

    def _record_outcome(self) -> None:
        self._diagnostics.record_result(self._get_outcome())
        self.internals.forget_outcome(self.raw)

    def _clear_diagnostics_before_next_query(self) -> None:
        """Shadow `raw.query` for one call, since `note_statement` cannot await."""
        raw = self.raw

        def query(*args: Any, **kwargs: Any) -> Any:
            del raw.query
            raw.query(CLEAR_DIAGNOSTICS_SQL)
            self._diagnostics.record_clear()
            return raw.query(*args, **kwargs)

        async def query_async(*args: Any, **kwargs: Any) -> Any:
            del raw.query
            await raw.query(CLEAR_DIAGNOSTICS_SQL)
            self._diagnostics.record_clear()
            return await raw.query(*args, **kwargs)

        raw.query = query_async if self.is_async else query

    def note_failure(self) -> None:
        error = sys.exception()
        number = errors.get_error_number(error)
        self._is_status_stale = True
        if number is not None:
            self._diagnostics.record_error()
            self.internals.forget_outcome(self.raw)
        if number in errors.CONNECTION_LOST:
            # After a client-side timeout, the server is still running the statement.
            self._is_interrupted = isinstance(error and error.__context__, TimeoutError)
            self.internals.close_socket(self.raw)
        elif number in errors.ROLLS_BACK_TRANSACTION or (
            number == errors.LOCK_TIMEOUT and self.rolls_back_on_lock_timeout
        ):
            self.raw.server_status &= ~IN_TRANSACTION
        elif not isinstance(error, Exception):
            self._is_interrupted = True
        elif not isinstance(error, self.error_class | PoolError):
            self._is_retired = True  # a converter may have raised in the middle of a response

    async def is_aborted(self) -> bool:
        if self._is_status_stale and self.get_status() is Status.IN_TRANSACTION:
            await self.run("DO 0")  # refreshes server_status
        self._is_status_stale = False
        return False

    def register_child(self, child: object) -> int:
        return NEEDS_CLEANUP if isinstance(child, self.unbuffered_cursor) else 0

    def close_pending_operations(self) -> Status:
        # The rest of a partly read result may be unbounded, so it is not drained.
        result = self.internals.get_last_result(self.raw)
        self._is_interrupted |= bool(result and result.unbuffered_active)
        return self.get_status()

    def get_pin_reason(self) -> str | None:
        server, result = get_server(self), self.internals.get_last_result(self.raw)
        if self._is_retired or (result is not None and result.has_next):
            return "an unread result, or a cancelled statement"
        if self.attributes is None or self.autocommits != self.attributes[1]:
            return "a change of the autocommit mode"
        if server.has_session_view or (self._has_written and server.has_session_routine):
            return "a view, trigger or routine that may read the session's identity or last id"
        if self._has_written and self.has_initial_temporary_table:
            return "a write in a session that has a temporary table"
        diagnostics = self._diagnostics.copy_with_result(self._get_outcome())
        if diagnostics.has_warnings:
            return "a warning that SHOW WARNINGS would return"
        if diagnostics.get_immovable_values() & server.diagnostics_in_use:
            return "FOUND_ROWS(), ROW_COUNT() or warnings, in a process that reads them"
        return None

    def export_state(self, block: Any) -> DetachedMysqlConnection:
        diagnostics = self._diagnostics.copy_with_result(self._get_outcome())
        diagnostics.record_move()
        return DetachedMysqlConnection(self, diagnostics)

    def import_state(self, detached: Any) -> None:
        stand_in, internals = detached.raw, self.internals
        self._diagnostics, self._has_written = detached.diagnostics, False
        self._imported_result = internals.get_last_result(stand_in)
        internals.set_last_result(self.raw, self._imported_result, stand_in.affected_rows())

    def rebind_child(self, child: Any) -> Any:
        cursor = strip_wrappers(child)
        if isinstance(getattr(cursor, "connection", None), type(self.raw)):  # None once closed
            cursor.connection = self.raw
        return child

    @staticmethod
    def needs_connection(child: Any, name: str) -> bool:
        return name not in OFFLINE_CURSOR_METHODS

    async def enable_autocommit(self) -> None:
        if self.get_status():
            await self.commit()
        await maybe_await(self.raw.autocommit(True))

    async def run(self, sql: str) -> None:
        self._record_outcome()
        await maybe_await(self.raw.query(sql))

    async def fetch_rows(self, sql: str) -> Sequence[Sequence[Any]]:
        [rows] = await self.run_pipeline([sql])
        return rows

    async def run_pipeline(self, statements: Sequence[str], *, reset: bool = False) -> list[Rows]:
        """Send `statements` in one write, and return the rows of each.

        With `reset`, COM_RESET_CONNECTION precedes them. No cursor is used, since asyncmy's cursors
        query and log every warning.
        """
        raw, internals = self.raw, self.internals
        commands = self._build_commands(statements, reset=reset)
        await self._pending.read_all()
        await self._drain_results()
        internals.write_packets(raw, build_packets(commands))
        results: list[Rows] = []
        self.result_set_count = 0
        try:
            for _ in commands:
                await maybe_await(internals.read_response(raw))
                result = internals.get_last_result(raw)
                results.append(result.rows or ())
                self.result_set_count += bool(result.field_count or result.has_next)
                await self._drain_results()
        except BaseException:
            self._is_interrupted |= len(results) + 1 < len(commands)  # later responses are unread
            raise
        return results[reset:]

    async def _drain_results(self) -> None:
        while (result := self.internals.get_last_result(self.raw)) and result.has_next:
            await maybe_await(self.raw.next_result())

    def _build_commands(self, statements: Sequence[str], *, reset: bool) -> list[bytes]:
        encoding = self.get_encoding()
        if reset:  # which deallocates them
            self.forget_prepared_statements()
        queries = [_COM_QUERY + sql.encode(encoding) for sql in statements]
        return [_COM_RESET_CONNECTION] * reset + queries

    def send_pipeline(self, statements: Sequence[str], *, reset: bool = False) -> bool:
        """Send `statements`, which end any transaction and return no rows, and do not wait.

        Return False if nothing was sent.
        """
        raw, result = self.raw, self.internals.get_last_result(self.raw)
        if self._is_retired or (
            result is not None and (result.has_next or result.unbuffered_active)
        ):
            return False
        self._record_outcome()
        self._diagnostics.record_statement(ROLLS_BACK)
        self.internals.set_last_result(raw, None, 0)
        self.has_pending_replies = self._may_overlap = True
        self._pending.send(self._build_commands(statements, reset=reset))
        raw.server_status &= ~IN_TRANSACTION
        self._is_status_stale = False
        return True

    def _can_overlap(self, command: int, payload: Any) -> bool:
        """Return whether a command has no effect if the connection is closed before its result."""
        is_harmless = command == _COM_QUERY[0] and self._may_overlap
        if not is_harmless or get_sole_checkout(self) is None:
            return False
        return not isinstance(payload, str) and bool(_READ_OR_BEGIN.match(payload))

    def send_rollback(self) -> bool:
        """Roll back without waiting, if that frees no row lock. Return False if it might."""
        if self.is_serializable or self._began_serializable or not can_skip_rollback_reply(self):
            return False
        # While a reply is pending, no statement has run since the last transaction ended.
        return bool(self._pending.count) or self.send_pipeline([_ROLLBACK])

    async def begin(self, sql: str) -> None:
        self._is_status_stale, self._began_serializable = False, "SERIALIZABLE" in sql
        for statement in sql.split("; "):
            await self.run(statement)

    async def commit(self) -> None:
        await self._end_transaction(_COMMIT)

    async def rollback(self) -> None:
        if not self.send_rollback():
            await self._end_transaction(_ROLLBACK)

    async def _end_transaction(self, sql: str) -> None:
        await self.run(sql)
        self._is_status_stale = self._began_serializable = False

    async def ping(self) -> None:
        if self._is_retired:
            raise ConnectionError("the connection cannot be reused after a cancel or client error")
        await maybe_await(self.raw.ping(False))

    async def cancel(self) -> None:
        self._is_retired = True  # a late KILL must not hit the next borrower
        await self.run_with_timeout(self._kill_query())

    async def run_with_timeout(self, procedure: Procedure[None]) -> None:
        await procedure

    async def _kill_query(self) -> None:
        sibling = await self.open_sibling()
        sibling.server = self.server
        try:
            await kill_backends(sibling, "QUERY", {self.backend or 0: self.backend_start})
        finally:
            await sibling.close()

    def abandon_result(self) -> None:
        """Keep an unbuffered cursor's finalizer, or `close`, from waiting for the server."""
        self._pending.discard()
        if result := self.internals.get_last_result(self.raw):
            result.unbuffered_active = result.has_next = False

    async def close(self) -> None:
        self._pending.read_arrived()  # with unread data, the server logs an aborted connection
        self.abandon_result()
        with contextlib.suppress(self.error_class):
            await super().close()

    def detach_after_fork(self, *, in_use: bool) -> None:
        self.abandon_result()
        super().detach_after_fork(in_use=in_use)
