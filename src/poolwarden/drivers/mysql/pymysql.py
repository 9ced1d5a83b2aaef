"""The PyMySQL driver.

After `install_as_MySQLdb()`, importing `MySQLdb.cursors` or another submodule loads a second copy,
and rebinds the attribute of `pymysql` to it. So classes are imported by their module's full name.
"""

import copy
from collections.abc import Sequence
from types import ModuleType
from typing import Any, ClassVar, Final

import pymysql
from pymysql.connections import Connection
from pymysql.constants import CLIENT
from pymysql.converters import decoders
from pymysql.cursors import Cursor, SSCursor

from poolwarden.connections.driver_connection import (
    DriverConnection,
    MemberKind,
    Status,
    classify_members,
    strip_wrappers,
)
from poolwarden.drivers.mysql import pymysql_internals
from poolwarden.drivers.mysql.connection import (
    BUFFERED_CURSOR,
    IN_TRANSACTION,
    KILL_TIMEOUT,
    MEMBERS,
    UNBUFFERED_CURSOR,
    MysqlConnection,
    Rows,
)
from poolwarden.drivers.mysql.dialect import MysqlDialect
from poolwarden.drivers.mysql.init_statements import build_init_statements, redact_init_error
from poolwarden.drivers.mysql.login import Login
from poolwarden.drivers.mysql.url import MysqlConnector
from poolwarden.proxies.connection import BlockingProxy
from poolwarden.proxies.wrappers import guard_method
from poolwarden.sql.effects import WRITES

_ATTRIBUTES: Final = (
    *("cursorclass", "use_unicode", "encoding", "encoders", "decoders"),
    *("max_allowed_packet", *pymysql_internals.TIMEOUT_ATTRIBUTES),
)


def _fetch_rows(raw: Any, sql: str) -> Any:
    raw.query(sql)
    return pymysql_internals.get_last_result(raw).rows


_query: Final = guard_method(_fetch_rows, MemberKind.EXECUTES_SQL)
_ping: Final = guard_method(lambda raw: raw.ping(False), MemberKind.PERFORMS_IO)


def rollback(proxy: Any) -> None:
    """The `rollback` of a framework's proxy."""
    if not proxy._pw_checkout.connection.send_rollback():
        proxy._pw_raw.rollback()


class _Proxy(BlockingProxy):
    __slots__ = ()

    def begin(self) -> None:
        _query(self, "BEGIN")

    def ping(self, reconnect: bool = False) -> None:
        """Ignore `reconnect`, which would silently lose the session and its transaction."""
        _ping(self)

    def show_warnings(self) -> Any:
        return _query(self, "SHOW WARNINGS")


class PymysqlConnection(MysqlConnection):
    dialect = MysqlDialect()
    proxy_base = _Proxy
    internals: ClassVar[ModuleType] = pymysql_internals
    driver_class = Connection
    fast_paths: ClassVar = {"rollback": rollback}
    unbuffered_cursor = SSCursor
    error_class = pymysql.MySQLError
    members: ClassVar = MEMBERS | classify_members(
        performs_io="begin ping",
        local="open cursorclass use_unicode encoding charset host port user db",
        attribute="encoders decoders",
        invalidates="set_character_set",
    )
    child_types: ClassVar = {SSCursor: UNBUFFERED_CURSOR, Cursor: BUFFERED_CURSOR}

    def __init__(self, raw: Any) -> None:
        self._socket = pymysql_internals.get_socket(raw)
        super().__init__(raw, self._socket.fileno())

    def is_connected(self) -> bool:
        return pymysql_internals.get_socket(self.raw) is self._socket

    def get_encoding(self) -> str:
        return str(self.raw.encoding)

    def get_status(self) -> Status:
        if (status := super().get_status()) or self.autocommits:
            return status
        # Without autocommit a query opens a transaction, and PyMySQL ignores the status after rows.
        result = pymysql_internals.get_last_result(self.raw)
        is_open = self._is_status_stale or (result and result.description)
        return Status.IN_TRANSACTION if is_open else Status.READY

    def note_statement(self, effects: int) -> None:
        super().note_statement(effects)
        if effects & WRITES and not self.autocommits:  # it may return rows too
            self.raw.server_status |= IN_TRANSACTION

    def has_uncommitted_work(self) -> bool:
        return super().get_status() is Status.IN_TRANSACTION

    def get_init_statements(self) -> list[str]:
        return build_init_statements(self.raw, self.raw.sql_mode, self.raw.init_command)

    def describe_login(self) -> Login:
        raw = self.raw
        # The first statement is SET NAMES.
        statement_count = 1 + (raw.sql_mode is not None) + (raw.init_command is not None)
        return Login(statement_count, raw.init_command, raw.autocommit_mode, self.autocommits)

    async def run_pipeline(self, statements: Sequence[str], *, reset: bool = False) -> list[Rows]:
        raw = self.raw
        saved = raw.decoders, raw.use_unicode
        raw.decoders, raw.use_unicode = decoders, True
        try:
            return await super().run_pipeline(statements, reset=reset)
        finally:
            raw.decoders, raw.use_unicode = saved

    async def open_sibling(self) -> MysqlConnection:
        sibling = pymysql_internals.copy_unconnected(self.raw)
        vars(sibling).pop("query", None)  # set by `_clear_diagnostics_before_next_query`
        sibling.init_command = sibling.db = None
        sibling.client_flag &= ~CLIENT.CONNECT_WITH_DB
        sibling.connect_timeout = KILL_TIMEOUT
        pymysql_internals.set_socket_timeout(sibling, KILL_TIMEOUT)
        sibling.connect()
        return PymysqlConnection(sibling)

    def import_state(self, detached: Any) -> None:
        super().import_state(detached)
        for name in _ATTRIBUTES:
            setattr(self.raw, name, getattr(detached.raw, name))

    def save_attributes(self) -> Any:
        return {name: copy.copy(getattr(self.raw, name)) for name in _ATTRIBUTES}, self.autocommits

    def restore_attributes(self, saved: Any) -> None:
        values, autocommits = saved
        for name, value in values.items():
            setattr(self.raw, name, copy.copy(value))
        self.raw.autocommit(autocommits)


class Connector(MysqlConnector):
    def connect(self, password: str | None) -> Any:
        # PyMySQL's connect_timeout does not cover the handshake.
        outer: Any = pymysql.connect(
            **self.build_options(password),
            ssl_disabled=self.tls_mode == "disabled",
            read_timeout=self.timeout,
            write_timeout=self.timeout,
            defer_connect=True,
        )
        raw = strip_wrappers(outer)
        if self.tls_mode == "preferred":
            pymysql_internals.make_tls_optional(raw)
        raw.connect()
        raw.sql_mode, raw.init_command = self.sql_mode, self.init_command
        try:
            with redact_init_error():
                for sql in build_init_statements(raw, self.sql_mode, self.init_command):
                    raw.query(sql)
        except BaseException:
            pymysql_internals.close_socket(raw)
            raise
        pymysql_internals.set_socket_timeout(raw, None)
        return outer


def adapt_connection(raw: object) -> DriverConnection | None:
    return PymysqlConnection(raw) if isinstance(raw, Connection) else None
