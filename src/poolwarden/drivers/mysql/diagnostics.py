"""Tracks whether a session's warnings and row counts belong to its current borrower.

Even a plain SELECT leaves them behind, and a warning quotes the statement's values. Clearing them
on every release would double the round trips. They are cleared only before a statement that reads
them, and only if the borrower's own statements have not replaced them.

A detach leaves them behind too. A statement that reads one then gets an equal value where that can
be reproduced, and raises otherwise.
"""

from typing import Any, Final, Self

from poolwarden.drivers.mysql.grammar import (
    COUNTS_ROWS,
    READS_FOUND_ROWS,
    READS_ROW_COUNT,
    READS_WARNINGS,
)
from poolwarden.errors import SessionStatementError
from poolwarden.sql.effects import WRITES

# MariaDB clears warnings only for a statement that uses a table, and a derived table counts.
CLEAR_DIAGNOSTICS_SQL: Final = "SELECT 1 FROM (SELECT 1) AS t LIMIT 0"


class DiagnosticsTracker:
    """A set of values is a mask of the `READS_` effects that read them."""

    # Class-level defaults keep `begin_checkout` to one call (benchmark: checkout).
    has_warnings = False
    _owned = 0  # the values in this session that are the borrower's
    _lost = 0  # the borrower's values that a detach left in another session
    _has_used_table = False
    _returned_rows = False  # the last statement did, so ROW_COUNT() is -1
    _has_unseen_results = False  # since the last write. Plain statements are not all recorded
    _is_reading_warnings = False

    def begin_checkout(self) -> None:
        self.__dict__.clear()

    def copy_with_result(self, result: Any) -> Self:
        tracker = type(self)()
        vars(tracker).update(vars(self))
        tracker.record_result(result)
        return tracker

    def get_immovable_values(self) -> int:
        """Return the borrower's values that another session may be unable to reproduce."""
        return self._owned & ~(READS_ROW_COUNT if self._returned_rows else 0)

    def record_move(self) -> None:
        self._lost |= self._owned
        self._owned, self._has_used_table = 0, False

    def record_result(self, result: Any) -> None:
        """Record the driver's last result, which is None until the borrower has one."""
        if result is None:
            return
        replaced = READS_ROW_COUNT
        if result.warning_count or self._has_used_table:
            replaced |= READS_WARNINGS
        self.has_warnings |= bool(result.warning_count)
        self._returned_rows = bool(result.field_count)
        if result.field_count:
            self._has_unseen_results = True
            if not self._is_reading_warnings:  # SHOW WARNINGS leaves FOUND_ROWS() as it is
                replaced |= READS_FOUND_ROWS
        self._record_replaced(replaced)

    def record_error(self) -> None:
        self._record_replaced(READS_WARNINGS | READS_ROW_COUNT)

    def record_clear(self) -> None:
        self._owned |= READS_WARNINGS | READS_FOUND_ROWS
        self._lost &= ~READS_WARNINGS

    def record_statement(self, effects: int) -> bool:
        """Return whether a statement that is about to run would read another borrower's values."""
        if lost := effects & self._lost:
            self._check_reproducible(lost)
        foreign = effects & ~self._owned & (READS_WARNINGS | READS_FOUND_ROWS)
        if effects & self._owned & READS_ROW_COUNT:  # which clearing would overwrite
            foreign &= ~READS_FOUND_ROWS
        if effects & (WRITES | COUNTS_ROWS):
            self._has_used_table = True
            self.has_warnings = self._has_unseen_results = False
        self._is_reading_warnings = bool(effects & READS_WARNINGS)
        self._returned_rows = False
        self._record_replaced(READS_ROW_COUNT)
        return bool(foreign or lost)

    def _record_replaced(self, values: int) -> None:
        self._owned |= values
        self._lost &= ~values

    def _check_reproducible(self, lost: int) -> None:
        """Raise unless CLEAR_DIAGNOSTICS_SQL, which leaves no warning, gives the `lost` values."""
        reproducible = READS_ROW_COUNT if self._returned_rows else 0
        if not self._has_unseen_results:  # a warning that was seen would have pinned the checkout
            reproducible |= READS_WARNINGS
        if lost & ~reproducible:
            raise SessionStatementError(
                "this statement reads the warnings or a row count of an earlier one, but the "
                "checkout has changed connections since. From now on the pool keeps such "
                "checkouts on one connection; cursor.rowcount needs no session"
            )
