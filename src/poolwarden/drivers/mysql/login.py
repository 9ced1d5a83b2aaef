"""Determines whether a new connection has run any statement besides the driver's own."""

from collections.abc import Mapping
from typing import Final, NamedTuple

# `Questions` counts each statement and COM_INIT_DB, including this one, but not COM_STMT_PREPARE.
STATEMENT_COUNTERS_SQL: Final = """
SHOW SESSION STATUS WHERE variable_name IN ('Questions', 'Com_stmt_prepare')
"""


class Login(NamedTuple):
    """A connection as its source returned it."""

    statement_count: int  # run by the driver's `connect`, apart from `SET autocommit`
    init_command: str | None
    autocommit_option: bool | None  # None leaves the server's default
    autocommits: bool

    def has_only_driver_statements(
        self, counters: Mapping[str, str], *, server_autocommits: bool
    ) -> bool:
        """Return whether the driver's options explain every statement in `counters`.

        `counters` must be read directly after the pool's `enable_autocommit`. The expected count
        is a lower bound, so any other statement makes the result False.
        """
        option = server_autocommits if self.autocommit_option is None else self.autocommit_option
        if self.autocommits != option or "autocommit" in str(self.init_command).lower():
            return False  # the driver may have skipped its `SET autocommit`
        driver_count = self.statement_count + (option != server_autocommits)
        pool_count = 1 + (not self.autocommits)
        return counters == {"Questions": str(driver_count + pool_count), "Com_stmt_prepare": "0"}
