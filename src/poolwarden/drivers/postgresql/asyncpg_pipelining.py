"""Merges asyncpg's round trips, by writing to its transport and reading replies ahead of it.

asyncpg sends a string without parameters through its protocol's `query`, and awaits
`_wait_for_cancellation` just before every request. Both are replaced on one protocol object.
"""

import asyncio
import collections
import re
import struct
import weakref
from collections.abc import Callable
from typing import Any, Final

from poolwarden.drivers.pipelining import can_skip_rollback_reply, get_sole_checkout
from poolwarden.drivers.postgresql import pipelining

_HEADER: Final = struct.Struct("!cI")
_CLOSE_COMPLETE, _READY_FOR_QUERY, _ERROR = b"3", b"Z", b"E"
_ASYNCHRONOUS_MESSAGES: Final = (b"S", b"A", b"N")  # parameter status, notification, notice
_READY_MESSAGE: Final = re.compile(b"Z\0\0\0\5[ITE]")
_ENDINGS: Final = {"ROLLBACK", "ROLLBACK;", "COMMIT", "COMMIT;"}


def build_message(kind: bytes, body: bytes) -> bytes:
    return _HEADER.pack(kind, len(body) + 4) + body


# Bind, Execute and Close for the unnamed statement. No Sync follows. Without the Close, a statement
# that the borrower prepared with no name would run BEGIN in its place.
_RUN_UNNAMED: Final = (
    build_message(b"B", bytes(8)) + build_message(b"E", bytes(5)) + build_message(b"C", b"S\0")
)


async def _return_status(value: object) -> object:
    return value


class AsyncpgPipeliner(asyncio.Protocol):
    """It is the transport's protocol from its own first request until asyncpg's next reply."""

    def __init__(self, connection: Any) -> None:
        raw = connection.raw
        self._connection = weakref.ref(connection)
        self._protocol = protocol = raw._protocol
        self._transport = raw._transport
        self._deferred_begin: str | None = None
        self._in_transaction: bool | None = None  # set while asyncpg's own status is out of date
        self._awaited_types: collections.deque[bytes] = collections.deque()  # each ends a reply
        self._is_committed = False  # by `run_before_commit`
        self._buffer = b""
        self._drained: asyncio.Event | None = None
        protocol.query = self.query

    def query(self, sql: str, timeout: Any) -> Any:
        return self._run_or_abort(self._route_query, sql, timeout)

    def send_unawaited(self, sql: str) -> bool:
        """Send `sql`, which leaves no transaction open. Return False if nothing was sent."""
        return self._run_or_abort(self._send_unawaited, sql)

    def _run_or_abort[T](self, function: Callable[..., T], *args: Any) -> T:
        """A signal handler's exception could leave this state and the server's inconsistent."""
        try:
            return function(*args)
        except BaseException:
            self._protocol.abort()
            raise

    def _route_query(self, sql: str, timeout: Any) -> Any:
        protocol, connection = self._protocol, self._connection()
        is_committed, self._is_committed = self._is_committed, False
        if is_committed and sql in ("COMMIT", "COMMIT;") and not protocol.is_in_transaction():
            return _return_status("COMMIT")
        if sql.__class__ is str and connection is not None and self._is_usable(connection):
            if sql in _ENDINGS and self._deferred_begin:
                self._deferred_begin, self._in_transaction = None, False
                return _return_status(sql.rstrip(";"))
            if sql.startswith("BEGIN"):
                if not protocol.is_in_transaction() and pipelining.can_defer_begin(connection, sql):
                    self._deferred_begin = sql
                    self._install_filter(in_transaction=True)
                    return _return_status("BEGIN")
            elif (
                sql in ("ROLLBACK", "ROLLBACK;")
                and protocol.is_in_transaction()
                and can_skip_rollback_reply(connection)
                and self.send_unawaited("ROLLBACK")
            ):
                return _return_status("ROLLBACK")
        # Instrumentation may have patched the class since the connection was opened.
        return type(protocol).query(protocol, sql, timeout)

    def _is_usable(self, connection: Any) -> bool:
        protocol = self._protocol
        return (
            "query" not in vars(type(protocol))  # ddtrace would not see what skips its wrapper
            and not connection.raw._listeners  # asyncpg may hold part of a notification
            and protocol.is_connected()
            and not protocol._is_cancelling()
            # A TLS transport may have scheduled asyncpg's `connection_lost`, and never call ours.
            and not self._transport.is_closing()
        )

    def _send_unawaited(self, sql: str) -> bool:
        connection: Any = self._connection()
        if self._awaited_types or not sql.isascii() or not self._is_usable(connection):
            return False
        self._install_filter(in_transaction=False)
        self._awaited_types.append(_READY_FOR_QUERY)
        self._buffer, connection.has_pending_replies = b"", True
        self._transport.write(build_message(b"Q", sql.encode() + b"\0"))
        return True

    async def run_before_commit(self, sql: str) -> None:
        connection: Any = self._connection()
        is_merged = bool(self._is_usable(connection) and get_sole_checkout(connection))
        await connection.run(f"{sql}\n; COMMIT" if is_merged else sql)
        self._is_committed = is_merged

    def _install_filter(self, *, in_transaction: bool) -> None:
        if self._in_transaction is None:
            protocol = self._protocol
            protocol.is_in_transaction = self._is_in_transaction
            protocol._wait_for_cancellation = self._prepare_request
            self._transport.set_protocol(self)
        self._in_transaction = in_transaction

    def _remove_filter(self) -> None:
        protocol, self._in_transaction, self._buffer = self._protocol, None, b""
        del protocol.is_in_transaction, protocol._wait_for_cancellation
        self._transport.set_protocol(protocol)

    def _is_in_transaction(self) -> bool | None:
        return self._in_transaction

    async def _prepare_request(self, timeout: float | None = None) -> Any:
        protocol, connection = self._protocol, self._connection()
        can_overlap = self._deferred_begin and connection and pipelining.can_overlap(connection)
        if connection and connection.has_pending_replies and not can_overlap:
            self._drained = self._drained or asyncio.Event()
            async with asyncio.timeout(timeout):
                await self._drained.wait()
        if (sql := self._deferred_begin) and protocol.is_connected():
            self._run_or_abort(self._send_begin, sql)
        return await type(protocol)._wait_for_cancellation(protocol, timeout)

    def _send_begin(self, sql: str) -> None:
        if not self._awaited_types:
            self._buffer = b""
        self._deferred_begin = None
        self._awaited_types.append(_CLOSE_COMPLETE)
        parse = build_message(b"P", b"\0" + sql.encode() + bytes(3))
        self._transport.write(parse + _RUN_UNNAMED)

    def _end_pending(self) -> None:
        if connection := self._connection():
            connection.has_pending_replies = False
        if self._drained is not None:
            self._drained.set()
            self._drained = None

    # The transport calls these.

    def data_received(self, data: bytes) -> None:
        if self._awaited_types and not (data := self._consume_own_replies(self._buffer + data)):
            return
        # With asyncpg's next ReadyForQuery its own status is right again.
        recent = self._buffer + data
        if not self._deferred_begin and _READY_MESSAGE.search(recent):
            self._remove_filter()
        else:
            self._buffer = recent[-5:]
        self._protocol.data_received(data)

    def _consume_own_replies(self, data: bytes) -> bytes:
        """Return the part of `data` that is for asyncpg."""
        start, awaited_types = 0, self._awaited_types
        while awaited_types and len(data) - start >= _HEADER.size:
            kind, length = _HEADER.unpack_from(data, start)
            if (end := start + 1 + length) > len(data):
                break
            if kind == _ERROR:  # the session is in doubt, and the server skips what follows BEGIN
                self._transport.abort()
                return b""
            if kind in _ASYNCHRONOUS_MESSAGES:
                self._protocol.data_received(data[start:end])
            elif kind == awaited_types[0] and awaited_types.popleft() == _READY_FOR_QUERY:
                self._end_pending()
            start = end
        self._buffer = data[start:] if awaited_types else b""
        return b"" if awaited_types else data[start:]

    def connection_lost(self, exc: Exception | None) -> None:
        self._protocol.connection_lost(exc)
        self._end_pending()

    def pause_writing(self) -> None:
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._protocol.resume_writing()
