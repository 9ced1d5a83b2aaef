"""Session state that follows one owner, such as an ORM session, from checkout to checkout.

Before each release the owner calls `SessionState.capture`. Settings are saved, to be replayed at
its next checkout. For any other state, and in any doubt, the owner keeps the checkout.
"""

import contextlib
import re
from collections.abc import AsyncIterator
from typing import Any, Final

from poolwarden.adapter_api import postgresql_state
from poolwarden.adapter_api.framework_checkouts import limit_by_validation_timeout
from poolwarden.connections.checkout import Checkout, SessionChange
from poolwarden.connections.coroutines import maybe_await
from poolwarden.connections.driver_connection import MemberKind
from poolwarden.connections.flags import ATTRIBUTES_CHANGED, RELIES_ON_SESSION
from poolwarden.proxies.base import ConnectionProxy
from poolwarden.proxies.shared_session import end_shared_transaction
from poolwarden.proxies.wrappers import guard_method
from poolwarden.sql.effects import ALTERS_SCHEMA, CHANGES_NAMES, NEEDS_RECONNECT, NOT_REPLAYABLE
from poolwarden.sql.lexer import strip_literals

__all__ = ["SessionChange", "SessionState", "may_have_state"]

_MAX_LOGGED_STATEMENTS: Final = 32
_OVERFLOW_SQL: Final = ""  # stands for the changes that `Checkout.session_changes` omits
# Statements never set NOT_REPLAYABLE as a dirty flag. unwrap() and unknown members set both.
_UNTRACKED_USE: Final = NOT_REPLAYABLE | ATTRIBUTES_CHANGED

_PARAMETER: Final = re.compile(r"%s|%\(\w+\)s|\$\d+")
_CONSTANT: Final = r"(?!current_|local|utc_)(?:\?|-?[\w.\"]++)(?:::\w++)?"
_ASSIGNMENT: Final = rf"[\w@.` ]++:?= ?{_CONSTANT}"
_SET_CONFIG: Final = r"(?:pg_catalog\.)?set_config ?\([^()]*+\)(?: as \w++)?"
# Statements that have the same effect whenever they run, and no other effect.
_REPEATABLE: Final = {
    "mysql": re.compile(
        rf"set (?!global |persist|@@global|@@persist){_ASSIGNMENT}(?: ?, ?{_ASSIGNMENT})*+"
        r"|(?:use|set (?:names|role|session transaction)) [^;]++"
    ),
    "postgresql": re.compile(rf"(?:re)?set [^;]++|select {_SET_CONFIG}(?: ?, ?{_SET_CONFIG})*+"),
}
_PARAMETERIZED_NAME: Final = re.compile(r"(?i)set_config\s*+\(\s*+[^']")
_PERMANENT_DDL: Final = re.compile(r"(?is)\s*+(?:create|alter|drop)\b(?!.*(?:temp|#|;\s*+\S))")


def may_have_state(checkout: Checkout) -> bool:
    """Return whether `SessionState.capture` has anything to examine."""
    return bool(checkout.session_changes) or _has_untracked_state(checkout)


def _has_untracked_state(checkout: Checkout) -> bool:
    return bool(
        checkout.dirty_flags & NEEDS_RECONNECT
        or checkout.dirty_flags & _UNTRACKED_USE == _UNTRACKED_USE
        or (checkout.server.has_temp_tables and checkout.has_written)
    )


class SessionState:
    """The settings of one owner on one database. It is false while there is none to replay."""

    def __init__(self) -> None:
        self._settings: dict[str, str] = {}  # as read from a PostgreSQL server
        # For MySQL, and behind a pooler, the owner runs these again through its own cursor.
        self.statements: list[SessionChange] = []

    def __bool__(self) -> bool:
        return bool(self._settings or self.statements)

    async def capture(self, proxy: ConnectionProxy, *, is_committed: bool | None) -> bool:
        """Roll back and save the checkout's settings. Return whether the owner must keep it.

        `is_committed` tells whether the statements of the checkout were all committed (True) or
        all rolled back (False). It is None if a savepoint may have undone some.
        """
        checkout = proxy._pw_require_checkout()
        connection = checkout.connection
        try:
            with limit_by_validation_timeout(checkout):
                if connection.get_status():
                    await end_shared_transaction(checkout, commit=False)
                    await connection.rollback()
                if checkout.server.behind_pooler:
                    return await self._capture_behind_pooler(checkout, is_committed)
                has_other_state = await self._capture_direct(checkout)
        except BaseException:
            # The state is unknown. The owner keeps a dead connection, so that its next statement
            # fails and does not run without that state.
            connection.abort_connection()
            raise
        return has_other_state or _has_untracked_state(checkout)

    async def _capture_direct(self, checkout: Checkout) -> bool:
        if checkout.dialect.grammar.dialect == "postgresql":
            async with _leave_transaction(checkout):
                self._settings, has_other_state = await postgresql_state.read_state(
                    checkout, self._settings
                )
            return has_other_state
        # After an error, any of the statements may be the one that failed.
        unlogged_sql = {
            change.sql
            for change in checkout.session_changes
            if (checkout.had_error or not self._log_statement(checkout, change))
            and not _PERMANENT_DDL.match(change.sql)
        }
        if not unlogged_sql or _OVERFLOW_SQL in unlogged_sql:
            return bool(unlogged_sql)
        async with _leave_transaction(checkout):
            risks = {
                await checkout.dialect.may_change_session(checkout.connection, sql)
                for sql in unlogged_sql
            }
        return risks != {"no"}

    async def _capture_behind_pooler(self, checkout: Checkout, is_committed: bool | None) -> bool:
        """The guards have undone each change. A kept checkout raises for its next statement."""
        if is_committed is False:
            return False
        is_logged = [
            is_committed and self._log_statement(checkout, change)
            for change in checkout.session_changes
            if not change.effects & ALTERS_SCHEMA
        ]
        return not all(is_logged) and bool(checkout.dirty_flags & RELIES_ON_SESSION)

    def _log_statement(self, checkout: Checkout, change: SessionChange) -> bool:
        """Append `change` to `statements` if it can be repeated, and return whether it can."""
        dialect_name = checkout.dialect.grammar.dialect
        code = strip_literals(_PARAMETER.sub("''", change.sql), dialect_name).lower()
        pattern = _REPEATABLE.get(dialect_name)
        if pattern is None or not pattern.fullmatch(" ".join(code.split()).rstrip("; ")):
            return False
        # A statement overrides its own earlier runs, unless a parameter names the setting.
        overrides_any_run = not _PARAMETERIZED_NAME.search(change.sql)
        self.statements = [
            logged
            for logged in self.statements
            if logged.sql != change.sql or not (overrides_any_run or logged == change)
        ]
        if len(self.statements) >= _MAX_LOGGED_STATEMENTS:
            return False
        self.statements.append(change)
        return True

    async def replay_settings(self, proxy: ConnectionProxy) -> None:
        """Apply the saved settings to a new checkout, outside any transaction."""
        if not self._settings:
            return
        checkout = proxy._pw_require_checkout()
        async with _leave_transaction(checkout):
            await _guarded_run(proxy, postgresql_state.build_replay_sql(self._settings))
        if not self._settings.keys().isdisjoint(("role", "session_authorization")):
            checkout.mark_dirty(CHANGES_NAMES)  # through "$user" in search_path
            checkout.connection.forget_prepared_statements()


@contextlib.asynccontextmanager
async def _leave_transaction(checkout: Checkout) -> AsyncIterator[None]:
    """Run the pool's statements, leaving no transaction open and the holder's attributes intact."""
    connection = checkout.connection
    if any("listen" in change.sql.lower() for change in checkout.session_changes):
        # `restore_attributes` would discard the notifications that the holder has not read.
        yield
        if connection.get_status():
            await connection.rollback()
        return
    attributes = connection.save_attributes()
    await connection.enable_autocommit()
    yield
    await maybe_await(connection.restore_attributes(attributes))


async def _run_statement(proxy: Any, sql: str) -> None:
    await proxy._pw_require_checkout().connection.run(sql)


_guarded_run: Final = guard_method(_run_statement, MemberKind.EXECUTES_SQL, direct=True)
