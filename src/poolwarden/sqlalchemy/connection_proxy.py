"""One checkout as SQLAlchemy sees it: the object that `engine.raw_connection()` returns."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

from poolwarden.adapter_api import checkouts, framework_checkouts, multiplexing
from poolwarden.adapter_api.checkouts import get_checkout
from poolwarden.errors import TransactionError
from poolwarden.sqlalchemy import internals
from poolwarden.sqlalchemy.drivers.cursors import is_trusted_module
from poolwarden.sqlalchemy.records import Record


class _NoFinalizer:
    """SQLAlchemy's finalizer would do I/O in the garbage collector. The pool reclaims instead."""

    def detach(self) -> None:
        pass


class PooledConnectionProxy(internals.ConnectionFairy):
    __slots__ = ("_checkout_proxy", "_connection_ref", "_is_committed", "_transaction_ended_at")
    _checkout_proxy: Any
    _is_committed: bool
    _connection_ref: Any  # a weak reference to the `Connection` that made the checkout, if any
    _transaction_ended_at: float  # `Checkout.sql_ended` after the latest commit or rollback
    _pool: Any  # a `WardenPool`, whose module imports this one
    _connection_record: Record | None
    _finalizer: Any = _NoFinalizer()

    @property
    def driver_connection(self) -> Any:  # type: ignore[override]
        record = self._connection_record
        if record is None or record.dbapi_connection is None:
            return None
        proxy = self._checkout_proxy
        if record.adapter is not None:  # outside a greenlet, a plain method cannot reattach
            proxy._pw_pin_reason = "driver_connection"
        return proxy if record.accepts_proxies else proxy.unwrap()

    def cursor(self, *args: Any, **kwargs: Any) -> Any:
        cursor = self.dbapi_connection.cursor(*args, **kwargs)
        record = self._connection_record
        if (
            record is not None
            and record.needs_fetch_after_release
            and is_trusted_module(sys._getframe(1).f_globals.get("__name__"))
        ):  # programs read a `Result` after they have closed its `Connection`
            framework_checkouts.allow_fetch_after_release(cursor)
        return cursor

    def rollback(self) -> None:
        checkout = get_checkout(self._checkout_proxy)
        if self._connection_record is not None and (
            checkout is None or (checkout.statement is None and not checkout.dirty_flags)
        ):
            return  # the connection is the parent process's, or nothing has reached the server
        self.dbapi_connection.rollback()
        if checkout is not None:
            self._transaction_ended_at = checkout.sql_ended

    def commit(self) -> None:
        try:
            self.dbapi_connection.commit()
        except TransactionError as error:
            self._raise_database_error(error)
        self._is_committed = True
        if (checkout := get_checkout(self._checkout_proxy)) is not None:
            self._transaction_ended_at = checkout.sql_ended

    def _raise_database_error(self, error: TransactionError) -> NoReturn:
        dbapi = self._pool._dialect.loaded_dbapi
        if isinstance(error, dbapi.Error):
            raise error
        raise dbapi.InternalError(str(error)) from error

    def invalidate(self, e: BaseException | None = None, soft: bool = False) -> None:
        record = self._connection_record
        if record is not None and not soft and get_checkout(self._checkout_proxy) is not None:
            # After a cancellation the connection still works. The pool waits for its rollback,
            # whereas the server frees the locks of a closed connection at some later time.
            is_cancelled = e is not None and not isinstance(e, Exception)
            self._stop_moving(can_wait=not (is_cancelled and self._pool._is_asyncio))
            self._share_with_record(record)
            record.is_closed_by_pool = is_cancelled
        super().invalidate(e, soft)

    def _stop_moving(self, *, can_wait: bool = True) -> None:
        """Prevent any further detach, and wait for one that is in progress."""
        proxy, pool = self._checkout_proxy, self._pool
        proxy._pw_pin_reason = "its release"
        checkout = get_checkout(proxy)
        if checkout and multiplexing.is_moving(checkout) and can_wait and pool._can_wait():
            try:
                pool._run_procedure(multiplexing.wait_for_binding(checkout))
            except BaseException as error:
                self.invalidate(error)
                raise

    def _share_with_record(self, record: Record) -> None:
        """Make the record pass this checkout's connection to listeners, until the release."""
        if record.dbapi_connection is not None and self.dbapi_connection is not None:
            record.dbapi_connection = self.dbapi_connection

    def detach(self) -> None:
        proxy, record = self._checkout_proxy, self._connection_record
        if record is not None and (checkout := get_checkout(proxy)) is not None:
            checkouts.relinquish_connection(proxy)
            shared_proxy = (record.attached_record or record).proxy
            framework_checkouts.move_to_standalone_checkout(checkout, proxy, shared_proxy)
        super().detach()

    def _checkin(self, transaction_was_reset: bool = False) -> None:
        record, pool = self._connection_record, self._pool
        checkout = get_checkout(self._checkout_proxy)
        if record is not None and not (record.finalize_callback or self._echo):
            # Nothing has reached the server, or nothing since the end of the transaction.
            is_reset = (
                checkout is not None
                and (checkout.statement is None or checkout.sql_ended == self._transaction_ended_at)
                and not checkout.dirty_flags
            ) or (transaction_was_reset and pool._reset_on_return is not internals.reset_commit)
            if is_reset and not ((dispatch := pool.dispatch).reset or dispatch.checkin):
                # `finalize_fairy` would do no more than this (benchmark: Core select).
                record.fairy_ref = self.dbapi_connection = self._connection_record = None  # type: ignore[assignment]
                pool._release(self, record)
                return
        if record is not None and checkout is not None:
            self._stop_moving(can_wait=self.dbapi_connection is not None)
            self._share_with_record(record)
            if record.is_detached:  # they would reattach, only to restore attributes
                record.finalize_callback.clear()
        try:
            internals.finalize_fairy(
                self.dbapi_connection, record, pool, self._echo, transaction_was_reset, self
            )
        finally:
            if record is not None:
                if record.dbapi_connection is not None:
                    record.dbapi_connection = record.get_shared_connection()
                pool._release(self, record)


class DeferredReplayProxy(PooledConnectionProxy):
    """Replays a `Session`'s settings inside its transaction, as a transaction-mode pooler requires.

    It waits for the first cursor, since SQLAlchemy sets the isolation level after the checkout.
    """

    __slots__ = ()
    _replay: Callable[[], None] | None

    def cursor(self, *args: Any, **kwargs: Any) -> Any:
        if self._replay is not None:
            self._replay()
            self._replay = None
        return super().cursor(*args, **kwargs)
