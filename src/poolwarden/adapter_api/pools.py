"""Operations on a whole pool. Most take its runtime, which adapters treat as an opaque value.

A pool gets a new runtime after a fork and in each new event loop, so never store one.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter
from time import monotonic
from typing import Any, Final
from weakref import ref

from poolwarden.base_pool import Borrower
from poolwarden.callsites.resolver import CallSite
from poolwarden.config import DEFAULT_LANE
from poolwarden.connections.driver_connection import Status
from poolwarden.core.lanes import LaneState
from poolwarden.core.slots import IN_USE, VALIDATING
from poolwarden.proxies.base import ConnectionProxy
from poolwarden.runtime.base import CheckoutToken, PoolRuntime, reattach_wait_scope
from poolwarden.runtime.checkout import (
    Transaction,
    acquire_proxy,
    begin_acquire,
    bind_proxy,
    resolve_timeouts,
)
from poolwarden.runtime.health import check_health
from poolwarden.snapshot import Diagnosis

__all__ = [
    "Borrower",
    "LaneState",
    "PoolRuntime",
    "Transaction",
    "abort_pool",
    "acquire_idle",
    "acquire_proxy",
    "begin_acquire",
    "can_serve_without_queueing",
    "check_health",
    "diagnose",
    "get_async_runtime",
    "get_lane",
    "get_runtime",
    "has_connected",
    "limit_idle_time",
    "reattach_wait_scope",
    "replace_lost_idle",
    "require_custom_setup",
    "resolve_timeouts",
    "retry_connect",
    "start_pool",
    "trim_idle",
    "update_config",
    "validate_idle",
    "wait_for_shutdown",
]

# Each takes a pool or one of its lanes. `attrgetter` adds no Python frame (benchmark: checkout).
get_runtime: Final[Callable[[Any], PoolRuntime]] = attrgetter("_runtime")
get_lane: Final[Callable[[Any], LaneState]] = attrgetter("_lane")


def get_async_runtime(pool: Any) -> PoolRuntime:
    """Return the runtime of an `AsyncPool`, or of one of its lanes, for the running event loop."""
    runtime: PoolRuntime = pool._get_current_runtime()
    return runtime


def start_pool(runtime: PoolRuntime) -> None:
    """Start opening `min_size` connections in the background."""
    if not runtime.started:
        runtime.start()


def has_connected(runtime: PoolRuntime) -> bool:
    """Return whether any connection attempt has succeeded."""
    return runtime.server is not None


def retry_connect(runtime: PoolRuntime) -> None:
    """If connection attempts are failing, make the next one now instead of after its backoff."""
    state_machine = runtime.state_machine

    def clear_backoff_delay(now: float) -> None:
        if state_machine.backoff.failure:
            state_machine.backoff.record_attempt(-math.inf)
            state_machine.serve_waiters(now)

    runtime.apply_transition(clear_backoff_delay)


def acquire_idle(runtime: PoolRuntime, site: CallSite) -> list[ConnectionProxy]:
    """Check out each connection that needs no validation. Call `validate_idle` first."""
    state_machine, token, proxies = runtime.state_machine, CheckoutToken(), []
    with runtime.lock:
        for lane in state_machine.lanes.values():
            while entry := state_machine.try_acquire_slot(
                lane, monotonic(), site, runtime.get_current_owner(), ref(token)
            ):
                proxies.append(bind_proxy(token, entry.checkout, entered=True))
    return proxies


async def diagnose(runtime: PoolRuntime) -> Diagnosis:
    return await runtime.exhaustion_detector.diagnose()


def can_serve_without_queueing(runtime: PoolRuntime, lane: LaneState) -> bool:
    """Return whether a new request in `lane` would wait only for a connect or a validation."""
    state_machine = runtime.state_machine
    with runtime.lock:
        capacity = state_machine.lanes.get_available_capacity(lane, state_machine.config.max_size)
        return capacity > len(lane.queue) and not state_machine.backoff.failure


def update_config(runtime: PoolRuntime, **options: Any) -> None:
    """Change options that are read at each use, such as `timeout` or `max_lifetime`."""
    state_machine = runtime.state_machine
    with runtime.lock:
        runtime.update_config(**options)
        if "timeout" in options:
            state_machine.lanes[DEFAULT_LANE].timeout = state_machine.config.timeout


def limit_idle_time(runtime: PoolRuntime, idle_timeout: float) -> None:
    """Close every connection that is idle for `idle_timeout`, including those of `min_size`."""
    config = runtime.state_machine.config
    if config.min_size or (config.idle_timeout or math.inf) > idle_timeout:
        runtime.update_config(min_size=0, idle_timeout=idle_timeout)
        runtime.wake_maintenance(None)


def trim_idle(runtime: PoolRuntime, max_idle_count: float) -> None:
    """Close the longest-idle connection if over `max_idle_count` are idle, down to `min_size`."""
    state_machine = runtime.state_machine
    if len(state_machine.idle) > max_idle_count:
        runtime.apply_transition(_evict_longest_idle, runtime, max_idle_count)


def _evict_longest_idle(runtime: PoolRuntime, max_idle_count: float, now: float) -> None:
    state_machine = runtime.state_machine
    if (
        len(state_machine.idle) > max_idle_count
        and state_machine.open_count > state_machine.target_min_size
    ):
        state_machine.mark_evicted(state_machine.idle[0], "idle", now)


async def validate_idle(runtime: PoolRuntime) -> None:
    """Ping each idle connection and wait for the results. `validation_timeout` bounds each ping."""
    state_machine, scheduled_times = runtime.state_machine, {}

    def schedule_validations(now: float) -> None:
        for slot in state_machine.idle.copy():
            state_machine.schedule_validation(slot, now)
            scheduled_times[slot] = now

    def is_finished() -> bool:
        return not any(
            slot.state is VALIDATING and slot.scheduled_at == scheduled_at
            for slot, scheduled_at in scheduled_times.items()
        )

    runtime.apply_transition(schedule_validations)
    await runtime.wait_until(is_finished, math.inf)


def replace_lost_idle(runtime: PoolRuntime) -> None:
    """Validate, and so discard, each idle connection that its driver knows to be closed."""
    state_machine = runtime.state_machine

    def schedule_validations(now: float) -> None:
        for slot in state_machine.idle.copy():
            if slot.connection.get_status() is Status.LOST:
                state_machine.schedule_validation(slot, now)

    if not state_machine.is_closed:
        runtime.apply_transition(schedule_validations)


async def wait_for_shutdown(runtime: PoolRuntime, timeout: float) -> None:
    """After `runtime.begin_shutdown()`, wait until only checked-out connections are open."""
    state_machine = runtime.state_machine
    await runtime.wait_until(
        lambda: all(slot.state is IN_USE for slot in state_machine.slots), timeout
    )
    if runtime.finished:
        await runtime.close(0)


def abort_pool(runtime: PoolRuntime) -> None:
    """Close the pool and every connection without waiting. Calls in progress fail."""
    state_machine = runtime.state_machine
    runtime.begin_shutdown()
    for entry in [*state_machine.slots, *state_machine.detached]:
        if entry.is_open and entry in state_machine.slots:
            entry.connection.abort_reason = "ended the call because the pool was terminated"
            entry.connection.abort_connection()
        runtime.reclaim_entry(entry)


def require_custom_setup(runtime: PoolRuntime) -> None:
    """Replace dirty connections from now on, since a reset would undo the connect's own SQL."""
    runtime.factory = replace(runtime.factory, has_custom_setup=True)
