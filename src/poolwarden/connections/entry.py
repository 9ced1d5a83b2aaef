"""A slot that has a real connection in it."""

from dataclasses import dataclass, field
from typing import Any

from poolwarden.connections.checkout import Checkout
from poolwarden.connections.context import PoolContext
from poolwarden.connections.dialect import Dialect
from poolwarden.connections.driver_connection import DriverConnection
from poolwarden.connections.server_state import ServerState
from poolwarden.core.slots import Slot


@dataclass(slots=True, eq=False, repr=False)
class PoolEntry(Slot):
    """The state machine writes the fields of `Slot`, and `lifecycle` writes these."""

    checkout: Checkout = field(init=False)
    context: PoolContext[PoolEntry] = field(init=False)
    connection: DriverConnection = field(init=False)
    proxy_class: type[Any] = field(init=False)
    is_open: bool = False  # whether `connection` is set
    in_maintenance: bool = False  # a validation or a reset is using the connection
    is_relinquished: bool = False  # the application keeps the connection, so it is not closed
    connect_time: float = 0.0
    was_orphaned: bool = False  # an unexpected exception has ended one of its tasks
    task_procedure: object = None  # the coroutine of the latest maintenance task

    @property
    def server(self) -> ServerState:
        return self.connection.server

    @property
    def dialect(self) -> Dialect:
        dialect: Dialect = self.connection.dialect
        return dialect

    @property
    def is_occupied(self) -> bool:
        return self.in_maintenance or bool(self.checkout.active_call_count)

    def attach(self, checkout: Checkout) -> None:
        """Make `checkout` the one that uses this entry."""
        checkout.entry, checkout.context = self, self.context
        if self.is_open:
            checkout.connection, self.connection.checkout = self.connection, checkout
            checkout.server, checkout.dialect = self.server, self.dialect
        self.checkout = checkout
