"""The SQL that the pool runs for itself, for one kind of server."""

from collections.abc import Callable, Collection
from contextlib import AbstractAsyncContextManager
from typing import ClassVar, Literal

from poolwarden.config import Config
from poolwarden.connections.driver_connection import DriverConnection, Isolation
from poolwarden.connections.server_state import HiddenFunction, ServerState
from poolwarden.diagnosis.evidence import ProbeResult
from poolwarden.sql.effects import SESSION_SCOPED, Grammar

type SessionChangeRisk = Literal["no", "maybe", "yes"]


class Dialect:
    """Stateless: its methods record what they learn in `connection.server`."""

    grammar: ClassVar[Grammar]
    has_catalog: ClassVar[bool] = False  # in which to find a session-mutating function
    can_detach_transaction: ClassVar[bool] = False  # see `confirm_detachable`
    can_probe: ClassVar[bool] = False

    def create_server_state(self, config: Config, name: str) -> ServerState:
        return ServerState(config, name, self.grammar)

    async def set_up(self, connection: DriverConnection) -> None:
        """Read a new session's properties, and apply the pool's settings to it."""
        connection.statement_timeout = connection.server.config.statement_timeout or None

    async def after_on_connect(self, connection: DriverConnection) -> None:
        """Read what on_connect changed."""

    async def reset(self, connection: DriverConnection, *, precautionary: bool = False) -> None:
        """Restore the session to its state after `set_up`, then run `connection.replay`.

        Afterwards the statement timeout must be `connection.timeout`.
        A `precautionary` reset follows a write, and only a new trigger can have left anything.
        """
        raise NotImplementedError

    def send_reset(self, connection: DriverConnection) -> bool:
        """Send a precautionary `reset` and do not wait for it. Return False if nothing was sent."""
        return False

    async def reset_shared_session(
        self, connection: DriverConnection, *, commit: bool, may_commit: bool = False
    ) -> None:
        """Reset the session from inside its open transaction, which is about to end.

        `may_commit`: the driver's commit method comes next, so the reset may take its place.
        """
        raise NotImplementedError

    async def clear_last_id(self, connection: DriverConnection) -> None:
        """Clear what a statement with the effect READS_LAST_ID would read."""

    async def confirm_detachable(self, connection: DriverConnection) -> str | None:
        """Return SQL that begins an equal transaction, if ending the open one would lose nothing.

        Otherwise return None, and leave the transaction as it was.
        """
        raise NotImplementedError

    async def read_backend_id(self, connection: DriverConnection) -> int | None:
        """Ask the server for the session's id, where a pooler may have announced another."""
        return None

    def notify_client(
        self, receiver: DriverConnection, sender: DriverConnection
    ) -> AbstractAsyncContextManager[Callable[[], bool]]:
        """Send a notification, and yield a function that returns whether it has arrived."""
        raise NotImplementedError

    async def may_change_session(self, connection: DriverConnection, sql: str) -> SessionChangeRisk:
        """Judge a statement that has the effect NEEDS_RESET, by reading the functions it calls."""
        return "maybe"

    async def set_timeout(self, connection: DriverConnection, timeout: float | None) -> None:
        """Change the statement timeout, where the server enforces it."""

    def send_timeout(self, connection: DriverConnection, timeout: float | None) -> bool:
        """`set_timeout` without waiting for the reply. Return False if nothing was sent."""
        return False

    async def ping(self, connection: DriverConnection) -> None:
        await connection.fetch_rows("SELECT 1")

    async def read_catalog_version(self, connection: DriverConnection) -> tuple[object, int]:
        """Return a value that changes with the catalog (None if unknown), and its object count."""
        return None, 0

    async def read_trigger_version(self, connection: DriverConnection) -> object:
        """Return a value that changes with any trigger, more cheaply than the catalog's version."""
        return None

    async def find_hidden_function(self, connection: DriverConnection) -> HiddenFunction | None:
        return None

    def build_begin(self, isolation: Isolation | None, *, read_only: bool) -> str:
        sql = f"BEGIN ISOLATION LEVEL {isolation.upper()}" if isolation else "BEGIN"
        return f"{sql} READ ONLY" if read_only else sql

    def outlasts_transaction(self, sql: str, effects: int) -> bool:
        """Return whether `sql` certainly changes the session beyond its transaction."""
        return bool(effects & SESSION_SCOPED)

    def is_read_only_error(self, error: BaseException) -> bool:
        return False

    async def is_read_only(self, connection: DriverConnection) -> bool:
        return False

    async def probe(self, connection: DriverConnection, backends: Collection[int]) -> ProbeResult:
        """Read the activity of `backends`, over a connection that is outside the pool."""
        raise NotImplementedError

    def infer_probe_result(
        self, running: Collection[int], writing: Collection[int]
    ) -> ProbeResult | None:
        """Infer lock waits without I/O, from which backends run a statement and which write."""
        return None

    def abandon(self, connection: DriverConnection) -> None:
        """Record a backend that may outlive its socket, to terminate it from another connection."""
