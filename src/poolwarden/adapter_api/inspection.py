"""Read-only access to running pools, for exporters and the pytest plugin."""

import gc
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from types import FunctionType, ModuleType
from typing import Any, Final, get_args

from poolwarden.base_pool import BasePool
from poolwarden.connections.context import PoolContext
from poolwarden.connections.forks import add_fork_callback
from poolwarden.connections.listener import CheckoutTrace, PoolListener
from poolwarden.connections.log_queue import logger
from poolwarden.core.slots import CloseReason, Slot
from poolwarden.core.snapshots import build_snapshot
from poolwarden.detectors.ownership import CheckoutSnapshot, OwnershipResolver
from poolwarden.runtime.base import PoolRuntime, on_start
from poolwarden.runtime.listeners import add_listener, remove_listener
from poolwarden.snapshot import Snapshot

__all__ = [
    "CLOSE_REASONS",
    "CheckoutTrace",
    "PoolListener",
    "RuntimeView",
    "add_fork_callback",
    "add_listener",
    "add_start_callback",
    "get_runtime_view",
    "is_dropped",
    "is_held",
    "is_in_transaction",
    "is_left_behind",
    "is_reachable_from",
    "logger",
    "remove_listener",
]

CLOSE_REASONS: Final[tuple[str, ...]] = get_args(CloseReason.__value__)


@dataclass(frozen=True)
class RuntimeView:
    """A pool in one process and event loop, where its counters start at zero. Hashable."""

    _runtime: PoolRuntime

    @property
    def name(self) -> str:
        return self._runtime.name

    @property
    def is_started(self) -> bool:
        return self._runtime.started

    @property
    def is_closed(self) -> bool:
        return self._runtime.state_machine.is_closed

    @property
    def is_finished(self) -> bool:
        """Whether it is closed and has no connection left, so that its counters are final."""
        return self._runtime.finished

    def take_snapshot(self) -> Snapshot:
        """Omit `holders`, whose cost grows with the number of detached checkouts."""
        runtime = self._runtime
        with runtime.lock:
            snapshot = build_snapshot(
                runtime.state_machine, runtime.name, resets=runtime.resets, leaks=runtime.leaks
            )
            lag = runtime.exhaustion_detector.stall_monitor.get_lag()
        return replace(snapshot, counters=replace(snapshot.counters, lag=lag))


def get_runtime_view(pool: BasePool[Any]) -> RuntimeView:
    return RuntimeView(pool._runtime)


def add_start_callback(callback: Callable[[], object]) -> None:
    """Call `callback` from the maintenance loop of each runtime that starts, once."""
    if callback not in on_start:
        on_start.append(callback)


def is_held(trace: CheckoutTrace) -> bool:
    return trace.checkout is not None


def is_dropped(trace: CheckoutTrace) -> bool:
    """Return whether the proxy was garbage-collected without a release."""
    proxy_ref = checkout.proxy_ref if (checkout := trace.checkout) else None
    return trace.release_reason == "dropped" or (proxy_ref is not None and proxy_ref() is None)


def is_in_transaction(trace: CheckoutTrace) -> bool:
    return (hold := _take_checkout_snapshot(trace)) is not None and hold.in_transaction


def is_left_behind(trace: CheckoutTrace, finished_owners: Collection[object]) -> bool:
    """Return whether no thread or task, apart from `finished_owners`, is using the checkout."""
    hold = trace.final_snapshot or _take_checkout_snapshot(trace)
    checkout = trace.checkout_ref() if trace.checkout_ref else None
    if hold is None or checkout is None:
        return False
    # Django keeps the main thread's connection for life, and marks it as already reported.
    if checkout.reported == hold.acquired_at and not trace.context.leaks:
        return False
    ownership = OwnershipResolver(trace.context, [hold])
    return not ownership.is_in_own_block(hold) and ownership.find_user(hold) in (
        None,
        *finished_owners,
    )


def is_reachable_from(trace: CheckoutTrace, roots: Iterable[object]) -> bool:
    """Return whether `roots` refer to the proxy, other than through a module, class or pool."""
    if (hold := _take_checkout_snapshot(trace)) is None or (proxy := hold.proxy_ref()) is None:
        return False
    pending, visited = list(roots), set()
    while pending:
        if (value := pending.pop()) is proxy:
            return True
        if id(value) in visited or issubclass(type(value), ModuleType | type | PoolContext | Slot):
            continue
        visited.add(id(value))
        if type(value) is FunctionType:  # not its globals
            pending += value.__closure__ or ()
        else:
            pending += filter(gc.is_tracked, gc.get_referents(value))
    return False


def _take_checkout_snapshot(trace: CheckoutTrace) -> CheckoutSnapshot | None:
    with trace.context.lock:
        checkout = trace.checkout
        return None if checkout is None else CheckoutSnapshot.from_entry(checkout.entry)
