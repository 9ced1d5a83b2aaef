"""A budget's tokens as advisory locks, which PostgreSQL releases however a session ends.

    (key, 0 .. budget - 1)      a token; each connection holds one
    (key, -2 .. -1)             an admission queue slot, held while waiting for a token
    [tag|member|serial|demand]  the demand lock: a connection's process, and that process's demand

`key` is the CRC-32 of the pool's name with the top bit cleared. Processes of different releases
share these locks, so the layout must not change.
"""

import weakref
import zlib
from collections.abc import Iterable
from typing import Final, NamedTuple

from poolwarden.connections.driver_connection import DriverConnection
from poolwarden.connections.server_state import BudgetLocks
from poolwarden.core.budget import MemberTable, MemberUsage

ADMISSION_QUEUE_SIZE: Final = 2
_TAG: Final = 0x70
_MAX_DEMAND: Final = (1 << 12) - 1
_SERIAL_MODULUS: Final = 1 << 20

# One row for each connection of any pool that has a budget, in any database.
BUDGET_LOCKS_SQL: Final = f"""
SELECT pid, pg_catalog.max(database::bigint),
       pg_catalog.max(classid::bigint) FILTER (WHERE objsubid = 1),
       pg_catalog.max(objid::bigint) FILTER (WHERE objsubid = 1),
       pg_catalog.array_agg(classid) FILTER (WHERE objsubid = 2 AND objid::bigint < 1 << 30),
       pg_catalog.array_agg(classid) FILTER (WHERE objsubid = 2 AND objid::bigint >= 1 << 30)
FROM pg_catalog.pg_locks
WHERE locktype = 'advisory' AND granted AND (objsubid = 2 AND mode = 'ExclusiveLock'
      OR objsubid = 1 AND mode = 'ShareLock' AND classid::bigint >> 24 = {_TAG})
GROUP BY pid HAVING pg_catalog.bool_or(objsubid = 1)
"""


class AdvisoryLockRow(NamedTuple):
    """A row of `BUDGET_LOCKS_SQL`. `high` and `low` are the halves of the demand lock's key."""

    pid: int
    database: int
    high: int
    low: int
    tokens: list[int] | None
    admission_slots: list[int] | None

    @property
    def member(self) -> int:
        return self.high & 0xFFFFFF

    @property
    def keys(self) -> list[int]:
        """The budget's key, and the first key of any two-key lock that a borrower holds."""
        return [*(self.tokens or ()), *(self.admission_slots or ())]


def get_budget_key(name: str) -> int:
    return zlib.crc32(name.encode()) & 0x7FFFFFFF


def build_member_table(rows: Iterable[AdvisoryLockRow], key: int) -> dict[int, MemberUsage]:
    """Use each member's highest serial: a checked-out connection keeps an older demand lock."""
    held_counts: dict[int, int] = {}
    latest: dict[int, int] = {}
    for row in rows:
        has_token = key in (row.tokens or ())
        if has_token or key in (row.admission_slots or ()):
            held_counts[row.member] = held_counts.get(row.member, 0) + has_token
            earlier = latest.get(row.member)
            if earlier is None or (row.low - earlier) % (1 << 32) < 1 << 31:
                latest[row.member] = row.low
    return {
        member: MemberUsage(held_counts[member], latest[member] & _MAX_DEMAND)
        for member in held_counts
    }


class AdvisoryBudgetLocks(BudgetLocks):
    def __init__(self, name: str, budget: int) -> None:
        self._key = get_budget_key(name)
        self._budget = budget
        self._serial = 0
        self._demand = -1
        self._tokens: weakref.WeakKeyDictionary[DriverConnection, int] = weakref.WeakKeyDictionary()
        self._demand_keys: weakref.WeakKeyDictionary[DriverConnection, int] = (
            weakref.WeakKeyDictionary()
        )

    async def acquire_token(self, connection: DriverConnection) -> bool:
        # Take the lowest free token, so that a free highest token shows spare capacity.
        if (token := await self._lock_first_free(connection, f"0, {self._budget - 1}")) is not None:
            self._tokens[connection] = token
        return token is not None

    async def join_admission_queue(self, connection: DriverConnection) -> bool:
        return await self._lock_first_free(connection, f"-{ADMISSION_QUEUE_SIZE}, -1") is not None

    async def leave_admission_queue(self, connection: DriverConnection) -> None:
        await connection.run(
            self.wrap_reset(connection, "SELECT pg_catalog.pg_advisory_unlock_all()")
        )

    async def restore_token(self, connection: DriverConnection) -> None:
        token = f"{self._key}, {self._tokens[connection]}"
        demand_key = self._demand_keys[connection]
        await connection.run(
            f"SELECT 1 / pg_catalog.pg_try_advisory_lock({token})::int, "
            f"pg_catalog.pg_try_advisory_lock_shared({demand_key}) "
            "WHERE NOT EXISTS (SELECT FROM pg_catalog.pg_locks "
            "WHERE pid = pg_catalog.pg_backend_pid() AND locktype = 'advisory' "
            f"AND (classid::bigint, objid::bigint, objsubid) = ({token}, 2))"
        )

    async def exchange_usage(
        self, connection: DriverConnection, member: int, demand: int, *, always: bool
    ) -> MemberTable | None:
        if demand != self._demand:
            self._serial, self._demand = (self._serial + 1) % _SERIAL_MODULUS, demand
        demand_key = _TAG << 56 | member << 32 | self._serial << 12 | min(demand, _MAX_DEMAND)
        calls = [f"pg_catalog.pg_try_advisory_xact_lock_shared({self._key}, {self._budget - 1})"]
        if (previous_key := self._demand_keys.get(connection)) != demand_key:
            calls.append(f"pg_catalog.pg_try_advisory_lock_shared({demand_key})")
            calls += (
                [f"pg_catalog.pg_advisory_unlock_shared({previous_key})"] if previous_key else []
            )
        rows = await connection.fetch_rows(f"SELECT {', '.join(calls)}")
        is_last_token_free = rows[0][0]
        self._demand_keys[connection] = demand_key
        if is_last_token_free and not always and self._tokens.get(connection) != self._budget - 1:
            return None
        rows = await connection.fetch_rows(
            f"{BUDGET_LOCKS_SQL} AND pg_catalog.max(database::bigint) = "
            "(SELECT oid::bigint FROM pg_catalog.pg_database "
            "WHERE datname = pg_catalog.current_database())"
        )
        return build_member_table(map(AdvisoryLockRow._make, rows), self._key)

    def wrap_reset(self, connection: DriverConnection, reset: str) -> str:
        """Wrap the SQL `reset` so that the session keeps its token and demand lock.

        A transaction-level lock survives `pg_advisory_unlock_all()` and covers the gap. If the
        borrower released the token and another session took it, division by zero fails the reset.
        """
        token = f"{self._key}, {self._tokens[connection]}"
        demand_key = self._demand_keys[connection]
        return (
            f"SELECT 1 / pg_catalog.pg_try_advisory_xact_lock({token})::int, "
            f"pg_catalog.pg_try_advisory_xact_lock_shared({demand_key}); {reset}; "
            f"SELECT pg_catalog.pg_advisory_lock({token}), "
            f"pg_catalog.pg_try_advisory_lock_shared({demand_key})"
        )

    async def _lock_first_free(self, connection: DriverConnection, numbers: str) -> int | None:
        rows = await connection.fetch_rows(
            f"SELECT n FROM pg_catalog.generate_series({numbers}) AS n "
            f"WHERE pg_catalog.pg_try_advisory_lock({self._key}, n) LIMIT 1"
        )
        return int(rows[0][0]) if rows else None
