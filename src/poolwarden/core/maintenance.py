"""Time-driven rules: deadlines, idle timeout, lifetime, keepalive and load shedding."""

import math
from typing import Final

from poolwarden.config import Config, convert_none_to_inf
from poolwarden.core.budget import BudgetAllocation
from poolwarden.core.slots import CLOSING, OPENING, VALIDATING, ConnectFailure, Slot
from poolwarden.core.state_machine import BUSY_TICK, PoolStateMachine

_IDLE_TICK: Final = 0.5
# Seconds that an aborted maintenance task has to exit before its slot is removed without it.
_ABORT_GRACE_PERIOD: Final = 2.5


def run_tick[S: Slot](state_machine: PoolStateMachine[S], now: float) -> list[S]:
    """Apply the time-driven rules and set `tick_at`. Return the slots whose I/O to abort."""
    overdue = _handle_overdue_tasks(state_machine, now)
    _maintain_idle_slots(state_machine, now)
    state_machine.serve_waiters(now)
    next_timeout = state_machine.expire_waiters(now)
    is_growing = bool(state_machine.count_slots(OPENING)) and not state_machine.backoff.failure
    is_shedding = False
    for lane in state_machine.lanes.values():
        state_machine.record_sample(lane, now)
        lane.shedder.observe(lane, now, is_growing=is_growing)
        if lane.shedder.active:
            is_shedding = True
            state_machine.shed_waiters(lane, now)
    is_busy = state_machine.waiting or state_machine.maintenance_slots or is_shedding
    wake_times = [
        now + (BUSY_TICK if is_busy else get_idle_tick_interval(state_machine.config)),
        next_timeout,
    ]
    wake_times += [slot.deadline for slot in state_machine.slots if slot.deadline > now]
    if state_machine.backoff.failure and (attempt_at := state_machine.get_next_attempt_at()) > now:
        wake_times.append(attempt_at)
    if (
        state_machine.allocation
        and (sync_at := _schedule_budget_sync(state_machine, state_machine.allocation, now)) > now
    ):
        wake_times.append(sync_at)
    state_machine.tick_at = min(wake_times)
    state_machine.needs_tick = False
    return overdue


def _schedule_budget_sync[S: Slot](
    state_machine: PoolStateMachine[S], allocation: BudgetAllocation, now: float
) -> float:
    """Request a validation, which includes the budget sync, if one is due. Return its time."""
    sync_at = allocation.get_next_sync_time(state_machine.get_budget_demand(now))
    if (
        sync_at <= now
        and state_machine.open_count
        and not (state_machine.validation_requested or state_machine.count_slots(VALIDATING))
    ):
        state_machine.validate_any(now)
    return sync_at


def get_idle_tick_interval(config: Config) -> float:
    limits = (config.idle_timeout, config.keepalive, config.max_lifetime, config.leak_threshold)
    return min(max(min(map(convert_none_to_inf, limits)) / 4, BUSY_TICK), _IDLE_TICK)


def _handle_overdue_tasks[S: Slot](state_machine: PoolStateMachine[S], now: float) -> list[S]:
    overdue = [slot for slot in state_machine.slots if slot.deadline <= now]
    for slot in overdue:
        is_abandoned = now >= slot.deadline + _ABORT_GRACE_PERIOD
        if slot.state is OPENING:
            failure = ConnectFailure(
                "unreachable",
                f"no answer in {state_machine.config.connect_timeout:g} s (connect_timeout)",
            )
            if is_abandoned:
                state_machine.handle_open_failed(slot, failure, now)
            elif not state_machine.backoff.failure:
                state_machine.backoff.record_failure(failure)
        elif is_abandoned and slot.state is CLOSING:
            state_machine.handle_closed(slot, now)
        elif is_abandoned:
            state_machine.discard(slot, "lost", now)
    return overdue


def _maintain_idle_slots[S: Slot](state_machine: PoolStateMachine[S], now: float) -> None:
    config = state_machine.config
    surplus = state_machine.open_count - state_machine.target_min_size
    idle_timeout, keepalive = (
        convert_none_to_inf(config.idle_timeout),
        convert_none_to_inf(config.keepalive),
    )
    for slot in state_machine.idle.copy():
        if state_machine.is_closed and not state_machine.waiting:
            state_machine.mark_evicted(slot, "pool_closed", now)  # its waiter has left
            continue
        if surplus > 0 and now - slot.idle_since >= idle_timeout:
            surplus -= 1
            state_machine.mark_evicted(slot, "idle", now)
            continue
        if now >= slot.expires_at:
            state_machine.renew_slot(slot, now)
        if not slot.eviction_reason and (
            now - slot.last_response_at >= keepalive or slot.last_response_at == -math.inf
        ):
            state_machine.schedule_validation(slot, now)
