"""Merges psycopg2's round trips.

psycopg2 sends each statement as one string, which can carry BEGIN too. It cannot send while a
reply is pending, so the next checkout waits for that reply.
"""

import functools
import re
import select
import threading
import weakref
from collections.abc import Callable
from typing import Any, Final

import psycopg2
from psycopg2 import errors, extensions

from poolwarden.connections.driver_connection import strip_wrappers
from poolwarden.connections.flags import NEEDS_CLEANUP
from poolwarden.drivers.pipelining import can_skip_rollback_reply, get_sole_checkout
from poolwarden.drivers.postgresql import pipelining
from poolwarden.drivers.postgresql.psycopg2_internals import (
    load_libpq,
    set_connection_closed,
    set_connection_status,
    set_cursor_query,
)

_BEGIN: Final = b"BEGIN;"
_SUCCESSFUL_RESULTS: Final = (1, 2)  # PGRES_COMMAND_OK and PGRES_TUPLES_OK
_IDLE: Final = extensions.TRANSACTION_STATUS_IDLE
_READY: Final = extensions.STATUS_READY
_CLOSED_BY_ERROR: Final = 2  # `connection.closed`, which is 1 after `close()`
_REPLY_POLL_MS: Final = 50  # another thread may read the reply that this one waits for
# The methods of a cursor or a connection that use its socket, or read libpq's status.
_SOCKET_METHODS: Final = re.compile(
    r"execute|executemany|callproc|copy_\w+|commit|rollback|tpc_\w+|set_\w+"
    r"|lobject|reset|poll|fileno|get_transaction_status"
)

_execute: Final[Any] = extensions.cursor.execute
_mogrify: Final[Any] = extensions.cursor.mogrify
_get_connection: Final[Any] = vars(extensions.cursor)["connection"].__get__
_get_server_status: Final = extensions.connection.get_transaction_status
_pipeliners: Final[weakref.WeakValueDictionary[int, Psycopg2Pipeliner]] = (
    weakref.WeakValueDictionary()
)  # by the id of psycopg2's connection
# By the same id, a lock that is held while `status` may differ from the server's.
_status_locks: Final[dict[int, threading.RLock]] = {}
_pending_ids: Final[set[int]] = set()  # of the connections that have a pending reply


class Psycopg2Pipeliner:
    def __init__(self, connection: Any) -> None:
        self.get_connection = weakref.ref(connection)
        self.lock = threading.Lock()  # keeps libpq's connection from being freed while in use
        self._raw = connection.raw
        self._libpq = load_libpq()
        self._disconnect_message: str | None = None  # for the holder's next error
        _pipeliners[id(connection.raw)] = self

    def send_unawaited(self, sql: str) -> bool:
        """Send `sql` and leave its reply for later. Return False if nothing was sent."""
        raw, connection = self._raw, self.get_connection()
        # With a wait callback psycopg2 does not discard a pending reply; it fails.
        if not self._libpq or extensions.get_wait_callback() or not sql.isascii():
            return False
        with self.lock:
            if raw.closed or not self._libpq.PQsendQuery(raw.pgconn_ptr, sql.encode()):
                return False
            assert connection is not None
            connection.has_pending_replies = True
            _pending_ids.add(id(raw))
        return True

    def read_pending(self, timeout_ms: int | None = None) -> bool:
        """Return whether the pending reply has been read. If it is an error, disconnect first.

        Without `timeout_ms`, any notification among the replies is added to `notifies`.
        """
        raw, libpq, connection = self._raw, self._libpq, self.get_connection()
        while connection is not None and connection.has_pending_replies:
            with self.lock:
                if not connection.has_pending_replies:  # libpq may be another thread's by now
                    break
                if raw.closed or self._read_available(libpq, raw.pgconn_ptr):
                    if timeout_ms is None:
                        try:
                            extensions.connection.poll(raw)
                        except psycopg2.Error:
                            self.defer_disconnect_error()
                    connection.has_pending_replies = False
                    _pending_ids.discard(id(raw))
                    break
                (poller := select.poll()).register(raw.fileno(), select.POLLIN)
            if timeout_ms is None:
                poller.poll(_REPLY_POLL_MS)
            elif not poller.poll(timeout_ms):
                return False
        return True

    def close(self) -> None:
        self.read_pending(0)  # unread data would turn the close into a TCP reset
        with self.lock:
            _pending_ids.discard(id(self._raw))
            self._raw.close()

    def _read_available(self, libpq: Any, pgconn: int) -> bool:
        is_healthy = libpq.PQconsumeInput(pgconn)
        while is_healthy:
            if libpq.PQisBusy(pgconn):
                return False
            if not (result := libpq.PQgetResult(pgconn)):
                return True
            is_healthy = libpq.PQresultStatus(result) in _SUCCESSFUL_RESULTS
            libpq.PQclear(result)
        self._disconnect(libpq, pgconn)
        return True

    def _disconnect(self, libpq: Any, pgconn: int) -> None:
        """Unlike after `close()`, the next call raises `OperationalError`, not `InterfaceError`."""
        connection: Any = self.get_connection()
        self._disconnect_message = "the connection was closed: its rollback or reset failed"
        connection.abort_connection()
        while libpq.PQconsumeInput(pgconn):  # at the end of the stream, libpq closes its socket
            if not connection.socket.has_unread_data():  # the shutdown had no effect
                extensions.connection.close(self._raw)
                return

    def defer_disconnect_error(self) -> None:
        """psycopg2 raises `OperationalError` once, then `InterfaceError` while `closed` is set."""
        if self._raw.closed == _CLOSED_BY_ERROR:
            self._disconnect_message = self._disconnect_message or "the connection was lost"
            set_connection_closed(self._raw, 0)

    def complete_disconnect_error(self, error: BaseException | None) -> None:
        """psycopg2 may not have set `closed`, and libpq's message may be empty or quote a reset."""
        if self._disconnect_message and isinstance(error, psycopg2.OperationalError):
            error.args, self._disconnect_message = (self._disconnect_message,), None
            set_connection_closed(self._raw, self._raw.closed or _CLOSED_BY_ERROR)


def run_exclusively(raw: Any, function: Callable[..., bool], *args: Any) -> bool:
    """Return `function(connection, *args)`, or False. Other threads' calls wait for it to end.

    `function` must first check `get_sole_checkout`. Another thread counts its call and then looks
    for the lock, so one sees the other.
    """
    connection = (pipeliner := _pipeliners.get(id(raw))) and pipeliner.get_connection()
    with (lock := threading.RLock()):
        try:
            is_owner = _status_locks.setdefault(id(raw), lock) is lock
            return is_owner and connection is not None and function(connection, *args)
        finally:
            if _status_locks.get(id(raw)) is lock:
                del _status_locks[id(raw)]


def execute(cursor: Any, /, query: Any, vars: Any = None) -> None:  # psycopg2's parameter names
    """`cursor.execute`, with BEGIN in the same string."""
    raw = _get_connection(cursor)
    if id(raw) in _status_locks or id(raw) in _pending_ids:
        _wait_until_sendable(raw)
    if raw.status == _READY and not raw.autocommit and _can_carry_begin(raw, cursor, query):
        query, vars = _mogrify(cursor, query, vars), None  # an adapter may run a statement
        if run_exclusively(raw, _execute_with_begin, cursor, query):
            return
    _execute(cursor, query, vars)


def _execute_with_begin(connection: Any, cursor: Any, query: bytes) -> bool:
    """Return False if `query` has not run, and must be sent without the prefix."""
    raw = connection.raw
    if not get_sole_checkout(connection) or raw.status != _READY:
        return False
    set_connection_status(raw, extensions.STATUS_BEGIN)
    try:
        _execute(cursor, _BEGIN + query)
    except BaseException as error:
        if is_unparsed := _get_server_status(raw) == _IDLE:
            set_connection_status(raw, _READY)
        if not isinstance(error, psycopg2.Error) or isinstance(error, errors.QueryCanceled):
            raise
        if not (error.diag.statement_position or (is_unparsed and error.pgcode)):
            raise
    else:
        return True
    finally:
        if (sent := cursor.query) and sent.startswith(_BEGIN):
            set_cursor_query(cursor, sent[len(_BEGIN) :])
    # Without the prefix, the error has the right position, and a parse error aborts the
    # transaction instead of preventing it.
    extensions.connection.rollback(raw)
    return False


def _can_carry_begin(raw: Any, cursor: Any, query: Any) -> bool:
    return (
        raw.isolation_level is raw.readonly is raw.deferrable is None
        and not (raw.closed or cursor.closed or cursor.name)
        and pipelining.is_single_statement(query)
    )


def _wait_until_sendable(raw: Any) -> None:
    """Wait for another thread's lock, and for a pending reply, which psycopg2 would discard."""
    if lock := _status_locks.get(id(raw)):
        with lock:
            pass
    if id(raw) in _pending_ids and (pipeliner := _pipeliners.get(id(raw))):
        pipeliner.read_pending()


def wait_before(driver_class: type, name: str, method: Callable[..., Any]) -> Any:
    """Wrap `method` if it uses the socket, or is a subclass's own and so may."""
    is_cursor = issubclass(driver_class, extensions.cursor)
    base = extensions.cursor if is_cursor else extensions.connection
    if hasattr(base, name) and not _SOCKET_METHODS.fullmatch(name):
        return method

    @functools.wraps(method)
    def wait_and_call(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        raw = owner if type(owner) is owner.__class__ else strip_wrappers(owner)
        raw = _get_connection(raw) if is_cursor else raw
        if id(raw) in _status_locks or id(raw) in _pending_ids:
            _wait_until_sendable(raw)
        return method(owner, *args, **kwargs)

    return wait_and_call


def rollback(raw: Any, /) -> None:
    """`connection.rollback`, which does not wait if the transaction has only read."""
    if id(raw) in _status_locks:
        _wait_until_sendable(raw)
    if not (raw.status == extensions.STATUS_BEGIN and run_exclusively(raw, _send_rollback)):
        extensions.connection.rollback(raw)


def _send_rollback(connection: Any) -> bool:
    raw = connection.raw
    is_sent = bool(
        can_skip_rollback_reply(connection)
        and _get_server_status(raw) == extensions.TRANSACTION_STATUS_INTRANS
        and connection.pipeliner.send_unawaited("ROLLBACK")
    )
    if is_sent:
        set_connection_status(raw, _READY)
    return is_sent


def execute_with_commit(connection: Any, sql: str) -> bool:
    """For `run_exclusively`. Return False if `sql` has not run."""
    raw, checkout = connection.raw, get_sole_checkout(connection)
    # Only psycopg2's own commit invalidates a large object, whose finalizer would use it again.
    if not checkout or checkout.dirty_flags & NEEDS_CLEANUP:
        return False
    if raw.status != extensions.STATUS_BEGIN:
        return False
    _execute(extensions.cursor(raw), f"{sql}\n; COMMIT")
    set_connection_status(raw, _READY)
    return True
