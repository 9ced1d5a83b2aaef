"""The modelled database and network, and the connections to it."""

from dataclasses import dataclass
from typing import Final

from poolwarden.config import convert_none_to_inf
from poolwarden.core.slots import ConnectFailure, Slot
from poolwarden.tools.simulation.budgeting import SimulatedBudgetLocks
from poolwarden.tools.simulation.scenario import Database

# Seconds for which Linux retransmits unacknowledged data before failing (tcp_retries2 = 15).
TCP_RETRANSMISSION_TIMEOUT: Final = 924.6

FULL: Final = ConnectFailure("full", "FATAL: sorry, too many clients already", answered=True)


@dataclass(slots=True, eq=False, repr=False)
class Connection(Slot):
    last_packet_at: float = 0.0  # the network's view; `last_response_at` is the pool's
    hung: bool = False

    # The attributes of `PoolEntry` that `lifecycle.budget` reads.
    context: object = None
    server: object = None

    @property
    def connection(self) -> Connection:
        return self


class Server:
    def __init__(self, database: Database, budget: int | None) -> None:
        self.database = database
        self.idle_drop = convert_none_to_inf(database.idle_drop)
        self.budget_locks = SimulatedBudgetLocks(budget, database.round_trip) if budget else None
        self.connections = 0
        self.peak = 0

    @property
    def free_slots(self) -> int | None:
        limit = self.database.max_connections
        return None if limit is None else limit - self.connections

    def admit_session(self) -> bool:
        if self.free_slots == 0:
            return False
        self.connections += 1
        self.peak = max(self.peak, self.connections)
        return True

    def end_session(self, connection: Connection) -> None:
        self.connections -= 1
        if self.budget_locks:
            self.budget_locks.end_session(connection)

    def is_dropped(self, connection: Connection, now: float) -> bool:
        return now - connection.last_packet_at >= self.idle_drop
