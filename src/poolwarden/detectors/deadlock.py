"""Detects holders that all wait for a second connection, and rejects one of them."""

from poolwarden.connections.context import PoolContext
from poolwarden.connections.entry import PoolEntry
from poolwarden.core.lanes import RejectionReason, Waiter
from poolwarden.core.slots import IN_USE
from poolwarden.detectors.holders import HolderCollector


class DeadlockDetector:
    def __init__(self, context: PoolContext[PoolEntry]) -> None:
        self._context = context

    def find_blocked_holders(self, waiter: Waiter[PoolEntry]) -> list[PoolEntry]:
        """Return the entries that `waiter` competes for, if it owns one and all their owners wait.

        Called under the lock for each new waiter. A lane always competes with itself, so its first
        holder that is not waiting ends the search, usually at the first slot (benchmark: 1,000
        waiters).
        """
        context, lane = self._context, waiter.lane
        for entry in context.state_machine.slots:
            if entry.state is IN_USE and entry.checkout.lane is lane:
                other = context.waiter_of.get(entry.checkout.owner)
                if other is None or other.outcome is not None:
                    return []
                break
        return self._scan_competing_lanes(waiter)

    def break_if_proven(self, waiter: Waiter[PoolEntry], holders: list[PoolEntry]) -> None:
        """Reject `waiter` if no other thread or task can release any of `holders`."""
        if self._are_in_own_blocks(holders):
            self._context.apply_transition(self._reject_waiter, waiter)

    def _reject_waiter(self, waiter: Waiter[PoolEntry], now: float) -> None:
        if waiter.outcome is None and self._scan_competing_lanes(waiter):
            self._context.state_machine.reject_waiter(waiter, RejectionReason.DEADLOCK)

    def _scan_competing_lanes(self, waiter: Waiter[PoolEntry]) -> list[PoolEntry]:
        context, lane = self._context, waiter.lane
        state_machine = context.state_machine
        if state_machine.lanes.get_available_capacity(lane, state_machine.config.max_size):
            return []
        competing_lanes = state_machine.lanes.get_competing_lanes(lane)
        blocked = []
        for entry in state_machine.slots:
            if entry.state is IN_USE and entry.checkout.lane in competing_lanes:
                other = context.waiter_of.get(entry.checkout.owner)
                if other is None or other.outcome is not None or other.lane is not lane:
                    return []
                if entry.in_maintenance or context.multiplexer.is_detachable(entry):
                    return []
                blocked.append(entry)
        return blocked if any(entry.checkout.owner == waiter.owner for entry in blocked) else []

    def _are_in_own_blocks(self, entries: list[PoolEntry]) -> bool:
        """Return whether each entry's `with` block is on its owner's running stack."""
        collector = HolderCollector(self._context)
        holds = [hold for hold in collector.holds if hold.entry in entries]
        return len(holds) == len(entries) and all(map(collector.ownership.is_in_own_block, holds))
