"""Hides earlier borrowers' writes from last_insert_rowid(), changes() and total_changes()."""

import sqlite3
from typing import Final

# Only an insert sets last_insert_rowid(). A temporary table takes no lock on the database file.
# The DELETE matches no row, so changes() becomes 0.
_CLEAR_SCRIPT: Final = """
CREATE TEMP TABLE IF NOT EXISTS poolwarden_last_rowid (unused);
INSERT OR REPLACE INTO temp.poolwarden_last_rowid (rowid) VALUES (0);
DELETE FROM temp.poolwarden_last_rowid WHERE rowid = 1;
"""


class ChangeCounters:
    def __init__(self, raw: sqlite3.Connection) -> None:
        self._raw = raw
        self._baseline = 0  # SQLite's own total cannot be reset

    def get_total_changes(self) -> int:
        return self._raw.total_changes - self._baseline

    def clear(self) -> None:
        """Set all three to zero. No transaction of a borrower may be open."""
        if not self._baseline:
            self._raw.create_function("total_changes", 0, self.get_total_changes)
        # Unlike execute(), this opens no implicit transaction in any commit mode.
        self._raw.executescript(_CLEAR_SCRIPT)
        self._baseline = self._raw.total_changes
