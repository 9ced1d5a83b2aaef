"""Raises an error when a caught exception makes Django discard an earlier write."""

import sys
from typing import Any

from django.db import Error
from django.db.transaction import TransactionManagementError

from poolwarden.adapter_api.checkouts import has_uncommitted_write
from poolwarden.adapter_api.extension import FrameworkProxy
from poolwarden.errors import TransactionError


class LostWriteCheck:
    """A mixin for a pooled wrapper.

    After an error in raw SQL, Django calls `commit()`, and the connection proxy raises. After an
    error in the ORM, `atomic` calls `rollback()` instead, and ignores any error from it. That case
    is detected here, and raised from the `set_autocommit(True)` that ends the block.
    """

    connection: Any
    rollback_exc: BaseException | None
    run_on_commit: list[Any]
    _is_atomic_pending = False  # the outermost `atomic` has neither committed nor rolled back
    _is_rollback_requested = False
    _has_lost_write = False
    _outer_exception_id = 0  # of the exception that was being handled when that block began

    def set_autocommit(
        self, autocommit: bool, force_begin_transaction_with_broken_autocommit: bool = False
    ) -> None:
        is_atomic = force_begin_transaction_with_broken_autocommit  # only `atomic` passes it
        has_lost_write, self._has_lost_write = self._has_lost_write, False
        super().set_autocommit(autocommit, is_atomic)  # type: ignore[misc]
        self._is_atomic_pending, self._is_rollback_requested = is_atomic, False
        self._outer_exception_id = id(sys.exception())
        if has_lost_write:
            raise TransactionManagementError(
                "the atomic block's writes were rolled back, because an error was caught inside "
                "it. Let the error propagate, or put the failing statement in its own atomic "
                "block. To roll back on purpose, call transaction.set_rollback(True)"
            ) from self.rollback_exc

    def set_rollback(self, rollback: bool) -> None:
        super().set_rollback(rollback)  # type: ignore[misc]
        self._is_rollback_requested = rollback

    def savepoint_rollback(self, sid: str) -> None:
        super().savepoint_rollback(sid)  # type: ignore[misc]
        self._is_rollback_requested = False  # the request applied to an inner block

    def commit(self) -> None:
        try:
            super().commit()  # type: ignore[misc]
        except Error as error:
            if isinstance(error.__cause__, TransactionError):
                self.run_on_commit = []  # or they would run after the next commit
            raise

    def rollback(self) -> None:
        wrapper: Any = self
        if self._is_atomic_pending and not wrapper.in_atomic_block:
            self._is_atomic_pending = False
            self._has_lost_write = (
                not self._is_rollback_requested
                and id(sys.exception()) == self._outer_exception_id
                and isinstance(self.connection, FrameworkProxy)
                and has_uncommitted_write(self.connection)
            )
        super().rollback()  # type: ignore[misc]
