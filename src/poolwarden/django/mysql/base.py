"""Django's MySQL backend, with connections from a poolwarden pool."""

import sys
from functools import cached_property
from typing import Any, Final

from django.db import OperationalError
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.mysql import base
from django.db.utils import DatabaseErrorWrapper

from poolwarden.adapter_api import checkouts
from poolwarden.adapter_api.extension import MemberKind, guard_method, run_sync
from poolwarden.django.mysql.pools import MysqlPool, is_alive
from poolwarden.django.pool_registry import ConnectionSettings, DjangoPool
from poolwarden.django.wrapper import PooledWrapper

_StockWrapper: Any = base.DatabaseWrapper  # its stubs lack most of what a backend overrides


def get_autocommit(raw: Any) -> bool:
    """Named after the driver's method, so that a detached checkout answers without reattaching."""
    return bool(raw.get_autocommit())


# Through the proxy, `autocommit()` costs a session reset. `release_proxy` restores the mode.
_get_autocommit: Final = guard_method(get_autocommit, MemberKind.LOCAL)
_assign_autocommit: Final = guard_method(
    lambda raw, autocommit: raw.autocommit(autocommit), MemberKind.PERFORMS_IO
)


_ER_LOCK_DEADLOCK: Final = 1213


class _DeadlockRecorder(DatabaseErrorWrapper):
    """A deadlock rolls back the whole transaction, which the pool cannot see under mysqlclient."""

    def __exit__(self, error_type: Any, error: Any, traceback: Any) -> None:
        if error is None:
            return
        wrapper = vars(self)["wrapper"]  # absent from the stubs
        if error.args[:1] == (_ER_LOCK_DEADLOCK,) and wrapper.has_pooled_connection():
            wrapper.has_deadlock_rollback |= checkouts.has_uncommitted_write(wrapper.connection)
        super().__exit__(error_type, error, traceback)


class DatabaseWrapper(PooledWrapper, _StockWrapper):  # type: ignore[misc]
    has_deadlock_rollback = False  # a deadlock discarded a write of the current transaction

    @cached_property
    def wrap_database_errors(self) -> DatabaseErrorWrapper:
        return _DeadlockRecorder(self)

    def commit(self) -> None:
        if self.has_deadlock_rollback and not self.in_atomic_block:
            self._is_atomic_pending = False  # this error reports the lost write
            self.rollback()
            raise OperationalError(
                _ER_LOCK_DEADLOCK,
                "the transaction was rolled back by a deadlock, whose error was caught. "
                "Let the error propagate, and retry the whole transaction",
            )
        super().commit()

    def rollback(self) -> None:
        super().rollback()
        self.has_deadlock_rollback = False

    def get_connection_params(self) -> dict[str, Any]:
        parameters: dict[str, Any] = super().get_connection_params()
        parameters.pop("pool", None)
        return parameters

    def get_session_settings(self) -> tuple[Any, ...]:
        return (self.isolation_level,)

    def create_pool(self, settings: ConnectionSettings, parameters: dict[str, Any]) -> DjangoPool:
        return MysqlPool(self.alias, self.settings_dict, settings, parameters)

    def init_connection_state(self) -> None:
        if self.has_pooled_connection():  # the pool has configured the session
            BaseDatabaseWrapper.init_connection_state(self)
        else:
            super().init_connection_state()

    def is_usable(self) -> bool:
        return is_alive(self.connection) if self.has_pooled_connection() else super().is_usable()

    def try_set_autocommit(self, autocommit: bool) -> bool:
        if not self.has_pooled_connection():
            return False
        with self.wrap_database_errors:
            if _get_autocommit(self.connection) != autocommit:
                _assign_autocommit(self.connection, autocommit)
        return True

    def release_proxy(self, proxy: Any) -> None:
        self.has_deadlock_rollback = False
        try:
            if not checkouts.is_released(proxy) and not _get_autocommit(proxy):
                # Enabling autocommit commits, and mysqlclient does not report open transactions.
                checkouts.mark_dirty(proxy, checkouts.ATTRIBUTES_CHANGED)
                proxy.rollback()
        except BaseException as error:
            checkouts.discard_connection(proxy, "unclean")
            if not isinstance(error, self.Database.Error):
                raise
        checkouts.invalidate_if_write_cannot_be_reset(proxy)
        if procedure := checkouts.release(proxy, sys.exception()):
            run_sync(procedure)
