"""One borrower's use of a connection: its calls, its transaction and its dirty flags."""

import functools
import math
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, Final, NamedTuple

from poolwarden.connections.context import PoolContext
from poolwarden.connections.dialect import Dialect
from poolwarden.connections.driver_connection import DriverConnection, Status
from poolwarden.connections.flags import (
    ATTRIBUTES_CHANGED,
    INTERCEPTED,
    INTERRUPTED,
    NEEDS_CLEANUP,
    OPENED_BLOCK,
    WRITE_REFUSED,
)
from poolwarden.connections.server_state import ServerState
from poolwarden.core.slots import CheckoutRecord
from poolwarden.errors import TransactionError
from poolwarden.sql.effects import (
    ALTERS_SCHEMA,
    BEGINS,
    CALLS_UNKNOWN,
    CHANGES_NAMES,
    COMMITS,
    COMMITS_FIRST,
    GENERATES_ID,
    HIDDEN_EFFECT,
    NEEDS_RECONNECT,
    NEEDS_RESET,
    PINS_SESSION,
    PINS_TRANSACTION,
    PLAIN,
    READS_LAST_ID,
    ROLLS_BACK,
    SETS_LOCAL,
    SHARES_SESSION,
    WRITES,
)

MAY_WRITE: Final = WRITES | CALLS_UNKNOWN
MAY_GENERATE_ID: Final = MAY_WRITE | GENERATES_ID
ENDS_TRANSACTION: Final = COMMITS | ROLLS_BACK
_DIRTY_EFFECTS: Final = (
    NEEDS_RESET | NEEDS_RECONNECT | ALTERS_SCHEMA | HIDDEN_EFFECT | CHANGES_NAMES | PINS_SESSION
)
_ALWAYS_INTERCEPTED: Final = (
    NEEDS_RESET | READS_LAST_ID | SETS_LOCAL | CHANGES_NAMES | SHARES_SESSION
)


_PINS_TRANSACTION: Final = MAY_WRITE | SETS_LOCAL | PINS_TRANSACTION
_WRITE_VERBS: Final = ("INSERT", "UPDATE", "DELETE", "MERGE", "TRUNCATE", "COPY")

# Values of `Checkout.binding`. Every value but the first sends a guard through its slow path.
ATTACHED: Final = 0
MOVED: Final = 1  # attached, but its cursors may belong to an earlier connection
DETACHING: Final = 2
DETACHED: Final = 3
REATTACHING: Final = 4


class SessionChange(NamedTuple):
    """A statement that may have changed the session."""

    sql: str
    effects: int
    arguments: tuple[Any, ...]  # of the driver's method, keyword values last


@dataclass(slots=True, eq=False, repr=False)
class Checkout(CheckoutRecord):
    """The state of one use of the pool, from acquire to release."""

    context: PoolContext[Any] = field(init=False)
    # Set by `PoolEntry.attach`. The last three save the guards a lookup (benchmark: select).
    entry: Any = field(init=False)  # a `PoolEntry`, whose module imports this one
    connection: DriverConnection = field(init=False)
    server: ServerState = field(init=False)
    dialect: Dialect = field(init=False)

    # Calls.
    active_call_count: int = 0
    batch_at: float = -math.inf  # when the latest executemany() began

    # The session.
    dirty_flags: int = 0  # zero if the connection can be released as it is
    has_written: bool = False  # so a trigger may have run, or a sequence advanced
    timeout_changed: bool = False  # the holder's own SQL has set statement_timeout
    session_changes: tuple[SessionChange, ...] = ()  # the last one stands for any overflow
    recording: list[tuple[str, int]] | None = None  # during on_connect: statements and effects
    hook_replay: Any = None  # a `HookReplay`, whose module imports this one
    unwrapped_proxy: object = None  # kept alive, since the raw connection may be in use without it

    # The transaction.
    transaction_depth: int = 0  # open transaction and savepoint blocks
    transaction_effects: int = PLAIN  # of the statements that succeeded in it
    begun: bool = False  # the holder's own BEGIN is still in force
    aborted: bool = False  # the server ended the transaction of an open block, or of that BEGIN
    lost_write: bool = False  # the server rolled a write back, and the holder has not
    had_error: bool = False  # a call has raised since the transaction began
    autocommitted: bool = False  # a write is committed that rollback() cannot undo

    # Multiplexing. `runtime.multiplexer` describes the protocol.
    binding: int = ATTACHED  # written by the multiplexer
    section_count: int = 0  # uses of `connection` in progress that are not calls
    earlier_hold: float = 0.0  # seconds held before `acquired_at`, which a reattachment resets
    lost_last_id: bool = False  # a detach left behind what READS_LAST_ID would read
    driver_block: Any = None  # what the outermost open block of the driver returned on entry
    pinning_statement: str = ""  # the first one that pinned the open transaction

    # Owned by `detectors.leaks`. Each is an `acquired_at`, so a release need not clear it.
    collected: float = -math.inf  # the checkout last offered to the garbage collector
    reported: float = -math.inf  # the checkout last reported as held past leak_threshold

    @property
    def statement_timeout(self) -> float | None:
        """The statement timeout in force, or None if there is none or the holder has changed it."""
        return None if self.timeout_changed else self.connection.timeout

    def mark_dirty(self, flags: int) -> None:
        self.dirty_flags |= flags

    def clear_state(self) -> None:
        """Forget the holder's session and transaction, once the connection is clean."""
        self.dirty_flags = self.transaction_depth = self.transaction_effects = 0
        self.has_written = self.timeout_changed = self.had_error = False
        self.begun = self.aborted = self.lost_write = self.autocommitted = False
        self.session_changes, self.driver_block, self.hook_replay = (), None, None
        self.earlier_hold, self.lost_last_id = 0.0, False

    def pin(self, dirty_flags: int) -> None:
        """Add `dirty_flags`, which must be ones that pin, and make sure of a connection."""
        self.dirty_flags |= dirty_flags
        if self.binding:
            self.context.multiplexer.attach_without_await(self)

    def flush_pipeline(self) -> None:
        """Call `DriverConnection.flush_pipeline`, unless the connection is changing hands."""
        self.section_count += 1
        try:
            if self.binding <= MOVED:
                self.connection.flush_pipeline()
        finally:
            self.section_count -= 1

    def get_pin_reason(self) -> str | None:
        """Return what keeps this checkout from being detached, as a noun phrase, or None."""
        if reason := self.get_recorded_pin_reason():
            return reason
        if self.active_call_count or self.section_count:
            return "a call in progress"
        if self.connection.get_status() and not self.dialect.can_detach_transaction:
            return "an open transaction"
        return self.connection.get_pin_reason()

    def get_recorded_pin_reason(self) -> str | None:
        """The part of `get_pin_reason` that does not ask the driver, and so holds during a call."""
        flags, effects = self.dirty_flags, self.transaction_effects
        if effects & MAY_WRITE:
            verb = self.pinning_statement.upper().lstrip("( \n\t").partition(" ")[0].strip()
            fallback = "write" if effects & WRITES else "call of a function that may write"
            return f"an uncommitted {verb if verb in _WRITE_VERBS else fallback}"
        if self.unwrapped_proxy is not None:
            return "unwrap() or a listener"
        if flags & (NEEDS_RESET | NEEDS_RECONNECT):
            return self._describe_session_state()
        if flags & HIDDEN_EFFECT:
            return self.server.describe_hidden_effect()
        if flags & PINS_SESSION:
            return "a read of the backend's identity, or a sequence"
        if effects & SETS_LOCAL:
            return "SET LOCAL"
        if effects & PINS_TRANSACTION or self.transaction_depth > 1:
            return "a lock, savepoint, start time or isolation level of its transaction"
        if self.aborted or self.lost_write or flags & ~(ATTRIBUTES_CHANGED | OPENED_BLOCK):
            return (
                "a failed statement" if self.had_error else "a server-side cursor, COPY or pipeline"
            )
        if self.server.reads_last_id and self.has_written:
            return "a generated id, in a process that reads them"
        return None

    def _describe_session_state(self) -> str:
        if not self.session_changes:
            return "a server-side cursor, or a driver method that may change the session"
        if all(change.effects & CALLS_UNKNOWN for change in self.session_changes):
            return "a call of a function that may change the session"
        return "session state, such as a setting, role, lock or temporary table"

    def record_statement(self, sql: Any) -> int:
        """Record a statement that is about to run, and return its effects."""
        if sql.__class__ is not str:
            sql = self.connection.get_sql_text(sql)
        self.statement = sql
        effects = self.server.classifier[sql]
        if effects or self.aborted:
            self._check_allowed(effects)
            if self.recording is not None:
                self.recording.append((sql, effects))
            return self.record_effects(effects)
        return PLAIN

    def _check_allowed(self, effects: int) -> None:
        if self.aborted:
            is_final = self.transaction_depth or self.connection.abort_reason
            if is_final or not effects & (BEGINS | ROLLS_BACK):
                raise self.build_abort_error()
            self.aborted = False
        if not self.transaction_depth or self.context.factory.framework_managed:
            return
        if effects & COMMITS_FIRST:
            raise TransactionError(
                "the server would commit the transaction block before it ran this statement. "
                "Run it outside the block"
            )
        if effects & ENDS_TRANSACTION:
            raise TransactionError(
                "COMMIT or ROLLBACK would end the transaction inside its block, so the block "
                "would not be atomic. Leave the block to commit, or raise to roll back"
            )

    def record_effects(self, effects: int) -> int:
        """Record the effects of a call that is about to run. May add INTERCEPTED to them."""
        self.dirty_flags |= effects & _DIRTY_EFFECTS
        self.connection.note_statement(effects)
        intercepted = effects & _ALWAYS_INTERCEPTED
        if effects & MAY_GENERATE_ID and not self.has_written:
            if intercepted or self.server.last_id_call_sites:
                intercepted = True  # interception reads `has_written`, and then sets it
            else:
                self.has_written = True
        if effects & ENDS_TRANSACTION:
            self.begun = False  # if the call fails, its own error reports that
            intercepted |= self.had_error or self.dirty_flags
        return effects | INTERCEPTED if intercepted else effects

    def record_call_start(self) -> float:
        """Count a call that the holder is known to be allowed, and return its start time."""
        self.sql_since = now = monotonic()
        self.active_call_count += 1
        return now

    def record_call_end(self, started: float, effects: int = PLAIN) -> None:
        """Record a successful call. The caller decrements `active_call_count`, in a `finally`."""
        self.sql_ended = self.entry.last_response_at = now = monotonic()
        self.sql_time += now - started
        self.sql_since = now if self.active_call_count > 1 else 0.0
        if self.statement is None:
            self.statement = ""
        if effects or self.begun or self.transaction_effects:
            self._track_transaction(effects)

    def _track_transaction(self, effects: int) -> None:
        connection = self.connection
        is_open = bool(connection.get_status())
        if self.begun or (effects & BEGINS and not self.context.factory.framework_managed):
            self.begun = is_open
        if effects & ROLLS_BACK:
            self.lost_write = False
        if effects & ENDS_TRANSACTION and not effects & BEGINS:
            self.transaction_effects = PLAIN
        elif is_open:
            if effects & _PINS_TRANSACTION and not self.transaction_effects & _PINS_TRANSACTION:
                self.pinning_statement = (self.statement or "")[:16]
            self.transaction_effects |= effects
        else:
            self.transaction_effects = PLAIN
            if effects & MAY_WRITE and not self.transaction_depth and connection.autocommits:
                self.autocommitted = True
        if self.timeout_changed and not is_open and not self.dirty_flags & NEEDS_RESET:
            self.timeout_changed = False  # it was SET LOCAL

    def record_lazy_statement(self) -> None:
        """Keep the effects of a COPY or stream that will begin a transaction when it is used."""
        if not (self.connection.autocommits or self.connection.get_status()):
            self.pinning_statement = (sql := self.statement or "")[:16]
            self.transaction_effects |= self.server.classifier[sql] & MAY_WRITE

    def record_call_error(self, started: float, error: BaseException, effects: int = PLAIN) -> None:
        """Record a call that raised `error`."""
        connection, entry = self.connection, self.entry
        was_open, has_uncommitted_write = self.begun, self.transaction_effects & MAY_WRITE
        last_response_at = entry.last_response_at
        self.record_call_end(started)
        if isinstance(error, StopIteration | StopAsyncIteration):
            return
        # The error may be the client's own, which says nothing about the connection's health.
        entry.last_response_at = last_response_at
        # MySQL's drivers show the status from before the error until `note_failure`.
        was_open |= connection.has_uncommitted_work() and connection.autocommits
        self.had_error = True
        self.dirty_flags |= NEEDS_CLEANUP  # a signal handler can leave the driver's lock held
        connection.note_failure()
        if not isinstance(error, Exception) or isinstance(error, TimeoutError):
            self.dirty_flags |= INTERRUPTED
        elif self.dialect.is_read_only_error(error):
            self.dirty_flags |= WRITE_REFUSED
        # SQLite and MySQL roll back by themselves, and would autocommit the rest of the block.
        if not connection.get_status() and not effects & ENDS_TRANSACTION:
            self.aborted |= bool(self.transaction_depth or was_open)
            self.lost_write |= bool(has_uncommitted_write) and not connection.autocommits
        self.add_abort_note(error)

    def add_abort_note(self, error: BaseException) -> None:
        if reason := self.connection.abort_reason:
            error.add_note(f"poolwarden {reason}")

    async def cannot_commit(self) -> bool:
        connection = self.connection
        if self.aborted or self.lost_write or connection.get_status() is Status.LOST:
            return True
        return await connection.is_aborted()

    async def would_lose_work(self) -> bool:
        """Return whether a commit now must raise, since it would roll back instead.

        Under a framework it is quiet, as on the stock pool, if the transaction wrote nothing.
        """
        is_quiet = self.context.factory.framework_managed and not (
            self.aborted or self.lost_write or self.transaction_effects & MAY_WRITE
        )
        if is_quiet or (self.context.factory.framework_managed and self.connection.guesses_status):
            return False
        return await self.cannot_commit()

    def build_abort_error(self) -> TransactionError:
        connection = self.connection
        if connection.abort_reason:
            message = f"the transaction was rolled back: poolwarden {connection.abort_reason}"
        elif connection.get_status() is Status.LOST:
            driver_class: Any = connection.get_disconnect_error_class()
            error_class = _derive_error_class(driver_class)
            return error_class("the transaction was not committed: its connection was lost")
        else:
            message = (
                "the transaction was rolled back, because an error that aborted it was caught. "
                "Let the error propagate, or put the failing statement in a savepoint"
            )
        if self.context.factory.framework_managed:
            driver_class = connection.get_error_class()
            return _derive_error_class(driver_class)(message)
        return TransactionError(message)


@functools.cache
def _derive_error_class(driver_class: type[Exception]) -> type[TransactionError]:
    """Frameworks and retry logic recognize only their driver's errors."""
    namespace = {
        "__module__": TransactionError.__module__,
        "__reduce__": lambda self: (TransactionError, self.args),
    }
    return type(TransactionError.__name__, (TransactionError, driver_class), namespace)
