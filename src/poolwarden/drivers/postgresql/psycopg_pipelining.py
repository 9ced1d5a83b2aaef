"""Merges psycopg's round trips, with libpq's pipeline mode.

psycopg performs all I/O by passing a generator to `Connection.wait`. Replacing that method on one
connection therefore covers every cursor class, both runtimes, and any wrapper around them.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Generator
from time import monotonic
from typing import Any, Final

import psycopg
from psycopg import errors, generators, waiting
from psycopg._cursor_base import BaseCursor
from psycopg._pipeline_base import BasePipeline
from psycopg.pq import ExecStatus, TransactionStatus
from psycopg.transaction import BaseTransaction

from poolwarden.connections.checkout import DETACHING, Checkout
from poolwarden.connections.coroutines import maybe_await, run_sync
from poolwarden.core.slots import IN_USE
from poolwarden.drivers.pipelining import can_skip_rollback_reply, get_sole_checkout
from poolwarden.drivers.postgresql import pipelining

type Steps = Generator[Any, Any, Any]

_FLUSH_TIMEOUT: Final = 5.0
_IDLE: Final = int(TransactionStatus.IDLE)
_IN_TRANSACTION: Final = int(TransactionStatus.INTRANS)
_FATAL_ERROR: Final = int(ExecStatus.FATAL_ERROR)
_PIPELINE_SYNC: Final = int(ExecStatus.PIPELINE_SYNC)
_EXECUTE: Final = BaseCursor._execute_gen.__code__
_COMMIT: Final = psycopg.BaseConnection._commit_gen.__code__
_ROLLBACK: Final = psycopg.BaseConnection._rollback_gen.__code__
_SET_AUTOCOMMIT: Final = psycopg.BaseConnection._set_autocommit_gen.__code__
_ENTER_BLOCK: Final = BaseTransaction._enter_gen.__code__
_PIPELINE_READS: Final = (BasePipeline._fetch_gen.__code__, BasePipeline._sync_gen.__code__)


class _Collector:
    """Takes the place of psycopg's pipeline, so that a cursor queues its commands here."""

    __slots__ = ("_communicate_gen", "command_queue", "result_queue")

    def __init__(self, communicate: Callable[[], Steps]) -> None:
        self.command_queue: list[Callable[[], None]] = []
        self.result_queue: list[Any] = []
        self._communicate_gen = communicate


class PsycopgPipeliner:
    def __init__(self, connection: Any) -> None:
        raw = connection.raw
        self._connection = weakref.ref(connection)
        self._raw, self._pgconn = weakref.ref(raw), raw.pgconn
        self._wait = type(raw).wait
        self._poll = connection.poll
        self.deferred_begin: bytes | None = None  # of a block that the server has yet to see
        self.is_pending = False  # libpq has unread replies, and reports the status ACTIVE
        raw.wait, connection.poll = self.wait, self.poll

    def wait(self, steps: Any, /, *args: Any, **kwargs: Any) -> Any:
        raw: Any = self._raw()
        code = getattr(steps, "gi_code", None)
        if self.is_pending or self.deferred_begin:
            steps = self._reroute(raw, steps, code)
        elif code is _EXECUTE:
            if not raw._autocommit and self._pgconn.transaction_status == _IDLE:
                steps = self._reroute(raw, steps, code)
        elif code is _ROLLBACK:
            if self._can_skip_rollback_reply(raw):
                steps = self._send_rollback(raw)
        elif code is _ENTER_BLOCK and self._pgconn.transaction_status == _IDLE:
            steps = self._reroute(raw, steps, code)
        elif raw._pipeline and code in _PIPELINE_READS:
            return self._record_as_call(functools.partial(self._wait, raw, steps, *args, **kwargs))
        return self._wait(raw, steps, *args, **kwargs)

    def _record_as_call(self, wait: Callable[[], Any]) -> Any:
        """In the holder's pipeline, a fetch or a status check waits for the server with no guard.

        The hung statement detector sees only calls.
        """
        connection = self._connection()
        checkout = connection and connection.checkout
        if not checkout or checkout.active_call_count or checkout.entry.state is not IN_USE:
            return wait()
        procedure = _run_as_call(checkout, wait)
        return procedure if checkout.connection.is_async else run_sync(procedure)

    def _reroute(self, raw: Any, steps: Any, code: object) -> Any:
        """Return what to run in place of `steps`, when the server has no open transaction."""
        connection: Any = self._connection()
        if raw._pipeline or raw._tpc or connection is None:
            return self._flush_before(steps)
        if code is _EXECUTE and (self.deferred_begin or not raw._autocommit):
            is_single = pipelining.is_single_statement(steps.gi_frame.f_locals["query"])
            if is_single and get_sole_checkout(connection):
                return self._execute_with_begin(raw, steps)
        elif code is _ENTER_BLOCK and not self.deferred_begin:
            block, sql = steps.gi_frame.f_locals["self"], raw._get_tx_start_command()
            if not block.savepoint_name and pipelining.can_defer_begin(connection, sql.decode()):
                block.status, block._outer_transaction = block.Status.ACTIVE, True
                block._stack_index, raw._num_transactions = 0, 1
                self.deferred_begin = sql
                return do_nothing()
        elif code is _SET_AUTOCOMMIT and not self.deferred_begin:
            raw._autocommit = bool(steps.gi_frame.f_locals["value"])
            return do_nothing()
        elif (code is _COMMIT or code is _ROLLBACK) and not raw._num_transactions:
            self.deferred_begin = None
            return do_nothing()
        return self._flush_before(steps)

    # Replies that are read later

    def _can_skip_rollback_reply(self, raw: Any) -> bool:
        if self._pgconn.transaction_status != _IN_TRANSACTION:
            return False
        if raw._pipeline or raw._tpc or raw._num_transactions:
            return False
        connection = self._connection()
        return connection is not None and can_skip_rollback_reply(connection)

    def _send_rollback(self, raw: Any) -> Steps:
        prepared, statements = raw._prepared, ["ROLLBACK"]
        if prepared.clear():  # as psycopg does after each rollback
            prepared._to_flush.clear()
            statements.append("DEALLOCATE ALL")
        self._send_unawaited(statements)
        yield from generators.send(self._pgconn)

    def send_unawaited(self, sql: str, *, is_single: bool) -> bool:
        """Send `sql` and leave its reply for later. Return False if nothing was sent."""
        if self.is_pending or self._pgconn.transaction_status != _IDLE or not sql.isascii():
            return False
        self._send_unawaited([sql], use_pipeline=is_single)
        if self._pgconn.flush():  # the socket's buffer is full
            self.flush_pipeline()
        return True

    def _send_unawaited(self, statements: list[str], *, use_pipeline: bool = True) -> None:
        pgconn, connection = self._pgconn, self._connection()
        assert connection is not None
        # A cursor that an APM agent has wrapped bypasses `psycopg_flushing`.
        if (
            use_pipeline
            and pipelining.can_overlap(connection)
            and connection.outer is connection.raw
        ):
            pgconn.enter_pipeline_mode()
            for statement in statements:
                pgconn.send_query_params(statement.encode(), None)
            pgconn.pipeline_sync()
        else:
            pgconn.send_query(";".join(statements).encode())
        self.is_pending = connection.has_pending_replies = True

    def _read_pending(self, *, stay_in_pipeline: bool = False) -> Steps:
        has_input = was_interrupted = False
        while not self._read_available(has_input, stay_in_pipeline=stay_in_pipeline):
            has_input = yield waiting.Wait.R
            # After a cancellation or Ctrl-C, psycopg resumes the generator with `next`.
            was_interrupted |= has_input is None
        if was_interrupted and not stay_in_pipeline:
            raise errors.QueryCanceled("the statement was cancelled before it was sent")

    def _read_available(self, has_input: bool, *, stay_in_pipeline: bool = False) -> bool:
        """Return whether every pending reply has been read. After an error, close and raise."""
        pgconn = self._pgconn
        is_pipeline = pgconn.pipeline_status
        try:
            if has_input:
                pgconn.consume_input()
            while True:
                if pgconn.is_busy():
                    return False
                if (result := pgconn.get_result()) is None:
                    if pgconn.status:
                        raise errors.OperationalError("the connection is lost")
                    if not is_pipeline:
                        break
                elif (status := result.status) == _PIPELINE_SYNC:
                    break
                elif status == _FATAL_ERROR:
                    raise errors.error_from_result(result, encoding=pgconn._encoding)
            if is_pipeline and not stay_in_pipeline:
                pgconn.exit_pipeline_mode()
        except psycopg.Error as error:
            is_lost = pgconn.status or (error.sqlstate or "").startswith(("57P", "08"))
            self._abandon()
            if is_lost:
                raise
            raise errors.OperationalError(
                "the connection was closed, because its rollback or reset failed"
            ) from None
        self._clear_pending()
        while notification := pgconn.notifies():  # the server sends them as a transaction ends
            pgconn.notify_handler(notification)
        return True

    def _clear_pending(self) -> None:
        self.is_pending = False
        if connection := self._connection():
            connection.has_pending_replies = False

    def poll(self, timeout: int) -> object:
        """Read the pending replies if they have arrived, and then poll as usual."""
        if not self.is_pending:
            return self._poll(timeout)
        connection: Any = self._connection()
        (checkout := connection.checkout).section_count += 1  # excludes a close by another thread
        try:
            if checkout.binding == DETACHING:
                return True
            while self._poll(timeout):  # the end of the stream may follow part of the replies
                if self._read_available(True):
                    return self._poll(timeout)
            return False
        except psycopg.Error:
            return True
        finally:
            checkout.section_count -= 1

    def read_before_close(self) -> None:
        """Unread data would turn the close into a TCP reset, which the server logs."""
        raw: Any = self._raw()
        if self.is_pending and not raw.lock.locked() and self._poll(0):
            with contextlib.suppress(psycopg.Error):
                self._read_available(True)

    def flush_pipeline(self) -> None:
        """Make libpq's state the one that the holder expects. Blocks, even on an event loop."""
        raw: Any = self._raw()
        if (self.is_pending or self.deferred_begin) and not raw.lock.locked():
            is_async = isinstance(raw, psycopg.AsyncConnection)
            with contextlib.nullcontext() if is_async else raw.lock:
                steps = self._flush_before(do_nothing())
                waiting.wait(steps, self._pgconn.socket, interval=0.1, timeout=_FLUSH_TIMEOUT)

    def _flush_before(self, steps: Any) -> Steps:
        pgconn = self._pgconn
        if self.is_pending:
            yield from self._read_pending()
        if sql := self.deferred_begin:
            pgconn.send_query(sql)
            self.deferred_begin = None
            _raise_first_error([(yield from generators.execute(pgconn))], pgconn)
        return (yield from steps)

    # BEGIN with the first statement

    def _execute_with_begin(self, raw: Any, steps: Any) -> Steps:
        if self.is_pending and not self._pgconn.pipeline_status:
            yield from self._read_pending()
        autocommit = raw._autocommit

        def communicate() -> Steps:
            collector, raw._pipeline, raw._autocommit = raw._pipeline, None, autocommit
            return self._exchange(raw, collector)

        # psycopg converts the statement and queues it, and then calls `communicate`.
        raw._pipeline, raw._autocommit = _Collector(communicate), True
        try:
            yield from steps
        finally:
            if type(raw._pipeline) is _Collector:  # the conversion failed
                raw._pipeline, raw._autocommit = None, autocommit

    def _exchange(self, raw: Any, collector: _Collector) -> Steps:
        pgconn, replies = self._pgconn, []
        was_pending, self.is_pending = self.is_pending, False  # so the status is ACTIVE meanwhile
        try:
            pgconn.enter_pipeline_mode()
            pgconn.send_query_params(self.deferred_begin or raw._get_tx_start_command(), None)
            self.deferred_begin = None
            command_count, send_error = _send_commands(collector, pgconn)
            pgconn.pipeline_sync()
            yield from generators.send(pgconn)
            if was_pending:
                yield from self._read_pending(stay_in_pipeline=True)
            for _ in range(command_count + 2):  # BEGIN first, and Sync last
                replies.append((yield from generators.fetch_many(pgconn)))
            pgconn.exit_pipeline_mode()
        except GeneratorExit:
            raise
        except BaseException:
            self.deferred_begin = None
            self._abandon()
            _raise_first_error(replies, pgconn)  # the server's reason for closing the connection
            raise
        if send_error:
            _raise_first_error(replies, pgconn)
            raise send_error
        cursor, preparation = collector.result_queue[-1]
        results = replies[-2]
        raw._prepared.validate(*preparation, results)
        _raise_first_error(replies[:-2], pgconn)
        cursor._check_results(results)
        cursor._set_results(results)

    def _abandon(self) -> None:
        """Close a connection whose replies can no longer be matched with its requests."""
        self._clear_pending()
        if not self._pgconn.status:
            self._pgconn.finish()


async def _run_as_call(checkout: Checkout, wait: Callable[[], Any]) -> None:
    """Unlike a guard, keep `transaction_effects`, which has the writes that an error rolls back."""
    # As in any batch, the statement timeout applies to each statement.
    checkout.batch_at = checkout.record_call_start()
    try:
        await maybe_await(wait())
    except BaseException as error:
        checkout.add_abort_note(error)
        raise
    finally:
        # Sharing these with `record_call_end` would slow every guard (benchmark: select).
        checkout.sql_ended = now = monotonic()
        checkout.sql_since = now if checkout.active_call_count > 1 else 0.0
        checkout.active_call_count -= 1


def _send_commands(collector: _Collector, pgconn: Any) -> tuple[int, Exception | None]:
    """Return the number of commands that libpq accepted, and its error for the next one."""
    for index, command in enumerate(collector.command_queue):
        try:
            command()
        except errors.OperationalError as error:  # such as more than 65535 parameters
            if pgconn.status:
                raise
            return index, error
    return len(collector.command_queue), None


def _raise_first_error(replies: list[list[Any]], pgconn: Any) -> None:
    for results in replies:
        for result in results:
            if result.status == _FATAL_ERROR:
                encoding = "utf-8" if pgconn.status else pgconn._encoding
                raise errors.error_from_result(result, encoding=encoding) from None


def do_nothing() -> Steps:
    yield from ()
