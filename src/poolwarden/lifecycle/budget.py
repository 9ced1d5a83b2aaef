"""The server round trips of a budget: admission and sync. `core.budget` has the policy."""

from typing import Final

from poolwarden.config import convert_none_to_inf
from poolwarden.connections.entry import PoolEntry
from poolwarden.connections.server_state import BudgetLocks
from poolwarden.core.budget import BudgetAllocation
from poolwarden.core.slots import ConnectFailure

_ADMISSION_QUEUE_TIMEOUT: Final = 1.0
_TOKEN_POLL_INTERVAL: Final = 0.02


class BudgetExhausted(Exception):
    def __init__(self, failure: ConnectFailure) -> None:
        self.failure = failure


async def admit_connection(entry: PoolEntry, allocation: BudgetAllocation) -> None:
    """Acquire a token for a new connection, or raise `BudgetExhausted`."""
    context, connection, budget_locks = entry.context, entry.connection, entry.server.budget_locks
    if budget_locks is None:
        raise ValueError("budget works only on PostgreSQL, through psycopg, psycopg2 or asyncpg")
    await sync_budget(entry, allocation, joining=True)
    held_count = allocation.members[allocation.member_id].held_count
    duration = context.clock() - entry.scheduled_at
    has_token = held_count < allocation.open_limit and await budget_locks.acquire_token(connection)
    if not has_token and held_count < allocation.fair_share:
        has_token = await _wait_for_token(entry, allocation, budget_locks)
    if not has_token:
        context.apply_transition(allocation.record_rejection, duration)
        raise BudgetExhausted(allocation.build_failure(context.state_machine.config.max_size))
    with context.lock:
        allocation.record_admission()


async def _wait_for_token(
    entry: PoolEntry, allocation: BudgetAllocation, budget_locks: BudgetLocks
) -> bool:
    """Poll for a token from the admission queue, where other members can see the demand."""
    context, connection = entry.context, entry.connection
    if not await budget_locks.join_admission_queue(connection):
        return False
    deadline = min(context.clock() + _ADMISSION_QUEUE_TIMEOUT, entry.deadline - 0.1)
    while not await budget_locks.acquire_token(connection):
        if context.clock() >= deadline or context.state_machine.is_closed:
            return False
        await context.sleep(_TOKEN_POLL_INTERVAL)
    await budget_locks.leave_admission_queue(connection)
    return True


async def sync_budget(
    entry: PoolEntry, allocation: BudgetAllocation, *, joining: bool = False
) -> None:
    """Publish this process's demand, read every member's usage, and update `allocation`."""
    context, budget_locks = entry.context, entry.server.budget_locks
    state_machine = context.state_machine
    with context.lock:
        demand = state_machine.get_budget_demand(context.clock())
        is_due = context.clock() >= allocation.get_next_sync_time(demand)
        is_limited = (
            min(allocation.open_limit, allocation.retain_limit) < state_machine.config.max_size
        )
    if budget_locks is not None and (joining or is_due):
        if not joining:  # the ping succeeded, so validation_timeout no longer applies
            entry.deadline = context.clock() + convert_none_to_inf(
                state_machine.config.connect_timeout
            )
        members = await budget_locks.exchange_usage(
            entry.connection, allocation.member_id, demand, always=joining or is_limited
        )
        context.apply_transition(state_machine.update_allocation, members, demand)
