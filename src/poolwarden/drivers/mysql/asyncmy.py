"""The asyncmy driver."""

import asyncio
from types import ModuleType
from typing import Any, ClassVar, Final

import asyncmy
from asyncmy import connection, cursors, errors

from poolwarden.connections.coroutines import Procedure, maybe_await
from poolwarden.connections.driver_connection import DriverConnection, MemberKind, classify_members
from poolwarden.drivers.mysql import asyncmy_internals
from poolwarden.drivers.mysql.connection import (
    BUFFERED_CURSOR,
    KILL_TIMEOUT,
    MEMBERS,
    UNBUFFERED_CURSOR,
    MysqlConnection,
)
from poolwarden.drivers.mysql.dialect import MysqlDialect
from poolwarden.drivers.mysql.init_statements import build_init_statements, redact_init_error
from poolwarden.drivers.mysql.login import Login
from poolwarden.drivers.mysql.url import MysqlConnector
from poolwarden.proxies.connection import AsyncProxy
from poolwarden.proxies.wrappers import guard_method
from poolwarden.sql.effects import UNKNOWN_EFFECT

_Connection: Any = asyncmy.Connection  # its constructor has no type annotations


async def _fetch_rows(raw: Any, sql: str) -> Any:
    await raw.query(sql)
    return asyncmy_internals.get_last_result(raw).rows


_query: Final = guard_method(_fetch_rows, MemberKind.EXECUTES_SQL)


async def rollback(proxy: Any) -> None:
    """The `rollback` of a framework's proxy."""
    if not proxy._pw_checkout.connection.send_rollback():
        await proxy._pw_raw.rollback()


class _Proxy(AsyncProxy):
    __slots__ = ()
    query: Any

    async def begin(self) -> None:
        await self.query("BEGIN")

    async def ping(self, reconnect: bool = False) -> None:
        """Ignore `reconnect`, which would silently lose the session and its transaction."""
        await self.query("DO 0")

    async def show_warnings(self) -> Any:
        return await _query(self, "SHOW WARNINGS")

    async def ensure_closed(self) -> None:
        await self.close()


class AsyncmyConnection(MysqlConnection):
    dialect = MysqlDialect()
    is_async = True
    proxy_base = _Proxy
    internals: ClassVar[ModuleType] = asyncmy_internals
    driver_class = asyncmy.Connection
    fast_paths: ClassVar = {"rollback": rollback}
    unbuffered_cursor = cursors.SSCursor
    error_class = errors.MySQLError
    members: ClassVar = MEMBERS | classify_members(
        executes_sql="prepare",
        performs_io="begin ping",
        local="connected get_transaction_status last_usage loop",
        invalidates="ensure_closed",
    )
    child_types: ClassVar = {
        cursors.SSCursor: UNBUFFERED_CURSOR,
        cursors.Cursor: BUFFERED_CURSOR,
        connection.PreparedStatement: classify_members(local="parameter_count"),
    }

    def __init__(self, raw: Any) -> None:
        super().__init__(raw, asyncmy_internals.get_fileno(raw))
        self._protocol = asyncmy_internals.get_protocol(raw)
        raw.show_warnings = self._read_cursor_warnings

    async def _read_cursor_warnings(self) -> Any:
        """A cursor reads its warnings to log them, which discards the connection's last result."""
        self._record_outcome()
        warnings = await type(self.raw).show_warnings(self.raw)
        asyncmy_internals.forget_outcome(self.raw)
        return warnings

    def has_buffered_input(self) -> bool:
        # The event loop may already have read the server's final error or EOF from the socket.
        return asyncmy_internals.has_buffered_input(self._protocol)

    def is_connected(self) -> bool:
        return asyncmy_internals.get_protocol(self.raw) is self._protocol and not self._protocol.eof

    def get_encoding(self) -> str:
        return asyncmy_internals.get_encoding(self.raw)

    def register_child(self, child: object) -> int:
        is_server_side = isinstance(child, connection.PreparedStatement)
        return UNKNOWN_EFFECT if is_server_side else super().register_child(child)

    def get_init_statements(self) -> list[str]:
        return build_init_statements(self.raw, *asyncmy_internals.get_init_options(self.raw))

    def describe_login(self) -> Login:
        sql_mode, init_command = asyncmy_internals.get_init_options(self.raw)
        # A COMMIT follows `init_command`.
        statement_count = (sql_mode is not None) + 2 * (init_command is not None)
        return Login(statement_count, init_command, self.raw.autocommit_mode, self.autocommits)

    def forget_prepared_statements(self) -> None:
        super().forget_prepared_statements()
        asyncmy_internals.clear_statement_cache(self.raw)

    async def run_with_timeout(self, procedure: Procedure[None]) -> None:
        async with asyncio.timeout(KILL_TIMEOUT):
            await procedure

    async def open_sibling(self) -> MysqlConnection:
        sibling = _Connection(**asyncmy_internals.get_login_options(self.raw), autocommit=None)
        await sibling.connect()
        return AsyncmyConnection(sibling)

    async def close(self) -> None:
        self.abandon_result()
        try:
            if not self.get_status():  # without COM_QUIT, the server logs an aborted connection
                await asyncmy_internals.send_quit(self.raw)
        finally:
            asyncmy_internals.close_socket(self.raw)

    def import_state(self, detached: Any) -> None:
        super().import_state(detached)
        cursor_class = asyncmy_internals.get_cursor_class(detached.raw)
        asyncmy_internals.set_cursor_class(self.raw, cursor_class)

    def save_attributes(self) -> Any:
        return asyncmy_internals.get_cursor_class(self.raw), self.autocommits

    def restore_attributes(self, saved: Any) -> Any:
        cursor_class, autocommits = saved
        asyncmy_internals.set_cursor_class(self.raw, cursor_class)
        if autocommits == self.autocommits:
            return None
        return maybe_await(self.raw.autocommit(autocommits))


class Connector(MysqlConnector):
    async def connect(self, password: str | None) -> Any:
        # Without TLS, request the server's public key to encrypt the password, as PyMySQL does.
        raw = _Connection(**self.build_options(password), allow_public_key_retrieval=True)
        # With several statements in a string, a later one's error could go unread.
        asyncmy_internals.disable_multi_statements(raw)
        asyncmy_internals.negotiate_tls_on_connect(raw, is_required=self.tls_mode != "preferred")
        try:
            # asyncmy's connect_timeout does not cover the handshake.
            async with asyncio.timeout(self.timeout):
                await raw.connect()
                asyncmy_internals.set_init_options(raw, self.sql_mode, self.init_command)
                with redact_init_error():
                    for sql in build_init_statements(raw, self.sql_mode, self.init_command):
                        await raw.query(sql)
        except BaseException:
            asyncmy_internals.close_socket(raw)
            raise
        return raw


def adapt_connection(raw: object) -> DriverConnection | None:
    return AsyncmyConnection(raw) if isinstance(raw, asyncmy.Connection) else None
