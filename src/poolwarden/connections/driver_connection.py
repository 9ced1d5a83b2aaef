"""The interface that each driver implements, and the factory of its connections."""

import abc
import enum
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal

from poolwarden.config import UNSET, Unset
from poolwarden.connections.coroutines import maybe_await
from poolwarden.connections.server_state import ServerState

# Given a driver's cursor, yields the rows that it can return without I/O.
type BufferedRowReader = Callable[[Any], Iterable[Any]]
type Isolation = Literal["read uncommitted", "read committed", "repeatable read", "serializable"]


class Status(enum.IntEnum):
    """Only READY is false."""

    READY = 0
    IN_TRANSACTION = 1
    ABORTED = 2  # in a transaction that can only roll back
    BUSY = 3  # in the middle of an exchange, so it cannot be used again
    LOST = 4


class MemberKind(enum.Enum):
    """What the use of a member of a driver's object means to the pool."""

    LOCAL = enum.auto()  # no I/O, and no effect that outlasts the checkout
    BUFFERED = enum.auto()  # LOCAL, and still allowed after the release under a framework
    COMPOSED = enum.auto()  # uses only other members, so it runs on the proxy itself
    EXECUTES_SQL = enum.auto()  # its first argument is SQL
    EXECUTES_LAZILY = enum.auto()  # the same, but the SQL runs when the result is used
    EXECUTES_MANY = enum.auto()  # its second argument is an iterable of parameters
    EXECUTES_SCRIPT = enum.auto()  # commits any open transaction first
    EXECUTES_PREPARED = enum.auto()  # runs the SQL that the object's `get_query()` returns
    PERFORMS_IO = enum.auto()  # reaches the server with no new SQL
    WRITES = enum.auto()  # writes, through SQL that the driver composes
    COMMITS = enum.auto()
    ROLLS_BACK = enum.auto()
    LISTENS = enum.auto()  # may wait for the server indefinitely without being hung
    SUBSCRIBES = enum.auto()  # registers a callback, so the connection is in use unreferenced
    IDENTIFIES = enum.auto()  # reveals the backend or its socket, and so pins the checkout
    NEEDS_CONNECTION = enum.auto()  # no I/O, but it reads a live connection, as escaping does
    ATTRIBUTE = enum.auto()  # changes what `DriverConnection.restore_attributes` restores
    INVALIDATES = enum.auto()  # changes what no reset restores
    UNKNOWN = enum.auto()  # any member that is not listed; it forces a reset


def classify_members(**names: str) -> dict[str, MemberKind]:
    """Build a member table: `classify_members(executes_sql="execute fetch", local="closed")`."""
    return {
        name: MemberKind[kind.upper()] for kind, listed in names.items() for name in listed.split()
    }


def strip_wrappers(value: Any) -> Any:
    """Return the object inside any transparent proxies, such as those of an APM agent."""
    while type(value) is not value.__class__ and hasattr(value, "__wrapped__"):
        value = value.__wrapped__
    return value


class DriverConnection(abc.ABC):
    """One connection, as a driver presents it. The pool's own statements run in autocommit."""

    dialect: ClassVar[Any]  # a `Dialect`, whose module imports this one
    server: ServerState
    is_async: ClassVar[bool] = False
    # The members of the driver's connection, and of each type of object that it returns.
    members: ClassVar[Mapping[str, MemberKind]]
    child_types: ClassVar[Mapping[type, Mapping[str, MemberKind]]]
    buffered_row_readers: ClassVar[Mapping[type, BufferedRowReader]] = {}  # for paging cursors
    # Faster replacements for the connection's methods, called with the proxy as `self`.
    fast_paths: ClassVar[Mapping[str, Callable[..., Any]]] = {}
    tracked_child_types: ClassVar[tuple[type, ...]] = (object,)  # passed to `register_child`
    proxy_base: ClassVar[type[Any] | None] = None
    guesses_status: ClassVar[bool] = False  # then every commit() and rollback() reaches the driver
    executemany_is_atomic: ClassVar[bool] = False  # in autocommit too
    extra_members: ClassVar[Mapping[str, Any]] = {}  # set on the proxy class in place of guards
    can_detach: ClassVar[bool] = False
    unwrap_flags: ClassVar[int] = 0  # further dirty flags for a checkout that calls unwrap()

    def __init__(self, raw: Any, fileno: int | None = None) -> None:
        # ctypes and socket would slow `import poolwarden`.
        from poolwarden.connections.sockets import SocketHandle

        self.raw = raw  # the driver's own object, for the pool's statements
        self.outer = raw  # `raw` inside any instrumentation wrapper, for the borrower's statements
        self.socket = (
            None if fileno is None else SocketHandle(fileno, among_threads=not self.is_async)
        )
        # Called with 0 on each checkout. A true result forces a validation.
        self.poll: Callable[[int], object] = self.socket.poll if self.socket else bool
        self.abort_reason: str | None = None  # why the pool cut the connection, if it did
        self.backend: int | None = None
        self.backend_start: Any = None  # distinguishes this backend from a later one with its id
        self.server_id: object = None  # distinguishes servers at the same address
        self.read_only = False
        self.statement_timeout: float | None = None  # after setup
        self.timeout_override: float | Unset | None = UNSET  # as the latest borrower requested
        self.settings = ""  # SQL that applies the pool's own settings
        self.driver_settings: tuple[str, ...] = ()  # SQL for what the driver set, and relies on
        self.replay: list[str] | None = []  # SQL that repeats on_connect; None to call it again
        self.is_setup_replayable = False  # its source is proven to have run no SQL of its own
        self.attributes: Any = None  # driver attributes after on_connect
        self.first_attributes: Any = None  # and before it
        self.checkout: Any = None  # the `Checkout` that uses it, whose module imports this one
        self.has_pending_replies = False  # of `send_unawaited`, or of a read-only rollback
        self.has_been_reset = False  # so the reset's SQL is known to work
        self.has_last_id = False  # an earlier borrower may have left a generated id in the session
        self.statement_generation = 0  # incremented when prepared statements must not be reused

    @property
    def is_stock(self) -> bool:
        """Whether no subclass or instrumentation has changed the methods that `fast_paths` skip."""
        return False

    @property
    def timeout(self) -> float | None:
        """The statement timeout in force."""
        return self.statement_timeout if self.timeout_override is UNSET else self.timeout_override

    @abc.abstractmethod
    def get_status(self) -> Status: ...

    # The borrower's statements. On an async driver they return an awaitable.

    @abc.abstractmethod
    def query(self, sql: Any, params: Any) -> Any: ...

    @abc.abstractmethod
    def query_one(self, sql: Any, params: Any) -> Any: ...

    @abc.abstractmethod
    def execute(self, sql: Any, params: Any) -> Any: ...

    # The pool's statements.

    @abc.abstractmethod
    async def run(self, sql: str) -> None:
        """Run SQL that has no parameters."""

    @abc.abstractmethod
    async def fetch_rows(self, sql: str) -> Sequence[Sequence[Any]]:
        """Run one query and return tuples, whatever row factory is set."""

    async def run_reset(self, sql: str) -> None:
        """`run`, for SQL that resets a session which an unknown function may have changed."""
        await self.run(sql)

    def send_unawaited(self, sql: str) -> bool:
        """Send `sql`, and check its reply later. Return False if nothing was sent."""
        return False

    def send_statement_unawaited(self, sql: str) -> bool:
        """`send_unawaited` for one statement, if a transaction can be sent before its reply."""
        return False

    async def run_as_trial(self, sql: str) -> None:
        """`run`, for the first time, SQL that `send_unawaited` will send from then on."""
        await self.run(sql)

    async def run_before_commit(self, sql: str) -> None:
        """`run`, directly before the driver's commit. It may commit too, in the same round trip."""
        await self.run(sql)

    def flush_pipeline(self) -> None:  # noqa: B027
        """Complete any merged round trips, before the holder uses what is under the driver."""

    async def enable_autocommit(self) -> None:  # noqa: B027
        """Commit any open transaction, and enable autocommit."""

    async def begin(self, sql: str) -> None:
        await self.run(sql)

    async def commit(self) -> None:
        await self.run("COMMIT")

    async def rollback(self) -> None:
        await self.run("ROLLBACK")

    async def cancel(self) -> None:  # noqa: B027
        """Ask the server to stop the running statement. Any thread may call this."""

    async def close(self) -> None:
        await maybe_await(self.raw.close())

    def abort_connection(self) -> None:
        """Make any call on the connection fail at once. Any thread may call this."""
        if self.socket:
            self.socket.abort_connection()

    def detach_after_fork(self, *, in_use: bool) -> None:
        """In a forked child: make sure that nothing reaches the parent's connection."""
        if self.socket:
            self.socket.redirect_to_devnull()

    @property
    def announced_backend(self) -> int | None:
        """The backend id that the server announced at login. A pooler generates its own."""
        return None

    def stop_preparing(self) -> None:  # noqa: B027
        """Make no named prepared statements, which a pooler would lose."""

    def forget_prepared_statements(self) -> None:
        """Stop reusing the statements prepared so far. Performs no I/O."""
        self.statement_generation += 1

    # Multiplexing. A driver that sets `can_detach` implements these.

    def has_unread_results(self) -> bool:
        """Return whether a cursor has rows that it could not deliver without this connection."""
        return False

    def get_pin_reason(self) -> str | None:
        """Return what pins the checkout that only the driver knows of, as a noun phrase."""
        return "an unread result" if self.has_unread_results() else None

    def export_state(self, block: Any) -> Any:
        """Move the borrower's driver-side state into a new `DetachedConnection`, with no I/O.

        `block` is what the driver's open transaction block returned on entry, or None.
        """
        raise NotImplementedError

    async def resume_transaction(self, detached: Any, sql: str) -> None:
        """Begin the transaction of `detached` with `sql`, before `import_state`."""
        await self.begin(sql)

    def import_state(self, detached: Any) -> None:
        """Undo `export_state`, on the same connection or on another, with no I/O."""
        raise NotImplementedError

    def rebind_child(self, child: Any) -> Any:
        """Return `child`, or an equivalent, bound to this connection. May return a coroutine."""
        return child

    @staticmethod
    def needs_connection(child: Any, name: str) -> bool:
        """Return whether the method `name` of `child`, which may perform I/O, really does."""
        return True

    async def count_rows(self, sql: str) -> int:
        """Run several statements in one round trip, and return the last one's row count."""
        raise NotImplementedError

    def get_error_class(self) -> type[Exception]:
        """Return the driver's error class for a transaction that cannot commit."""
        return self._find_error_class("InternalError")

    def get_disconnect_error_class(self) -> type[Exception]:
        """Return the driver's error class for a commit on a lost connection."""
        return self._find_error_class("OperationalError")

    def _find_error_class(self, name: str) -> type[Exception]:
        driver = sys.modules.get(type(self.raw).__module__.partition(".")[0])
        holders = self.raw, driver, getattr(driver, "errors", None)
        return next(filter(None, (getattr(holder, name, None) for holder in holders)), Exception)

    def defer_disconnect_error(self) -> None:  # noqa: B027
        """If the pool's own call has met a lost connection, make the holder's next call meet it."""

    def note_statement(self, effects: int) -> None:  # noqa: B027
        """Record the `effects` of a statement that is about to run, unless they are PLAIN."""

    def note_failure(self) -> None:  # noqa: B027
        """Record that a call has raised. The exception is `sys.exception()`."""

    async def is_aborted(self) -> bool:
        """Return whether the open transaction can only roll back."""
        return self.get_status() is Status.ABORTED

    def end_transaction(self) -> None:
        """End the open transaction from outside, while the holder makes no call."""
        self.abort_connection()

    def has_uncommitted_work(self) -> bool:
        return self.get_status() in (Status.IN_TRANSACTION, Status.ABORTED)

    def peek_in_transaction(self, checkout: Any) -> bool:
        """`has_uncommitted_work` for another thread: it never waits for the holder's call."""
        return self.has_uncommitted_work()

    @property
    def autocommits(self) -> bool:
        """Whether a statement outside a transaction is committed as it runs."""
        return True

    @property
    def is_pipelining(self) -> bool:
        """Whether the borrower has opened a pipeline, in which a string holds one statement."""
        return False

    def save_attributes(self) -> Any:
        return None

    def restore_attributes(self, saved: Any) -> Any:  # noqa: B027
        """Undo each `MemberKind.ATTRIBUTE` and each assignment, the commit mode included.

        An async driver may return an awaitable.
        """

    def register_child(self, child: object) -> int:
        """Record an object made from the connection, and return dirty flags for the checkout."""
        return 0

    def close_pending_operations(self) -> Status:
        """Close unfinished operations where that needs no I/O, and return the status."""
        return self.get_status()

    def get_sql_text(self, sql: object) -> str:
        """Return the text of a statement that is not a `str`."""
        return sql.decode(errors="replace") if isinstance(sql, bytes) else str(sql)
