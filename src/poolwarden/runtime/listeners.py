"""Connects pools to the process's listeners.

A pool runs none of this code until there is a listener. Its state machine and checkouts then
become traced subclasses, and its lock is wrapped.
"""

import weakref
from operator import attrgetter
from time import monotonic
from typing import Any, Final

from poolwarden.connections.checkout import Checkout
from poolwarden.connections.entry import PoolEntry
from poolwarden.connections.listener import CheckoutTrace, PoolListener, ReleaseReason
from poolwarden.core.lanes import LaneState, RejectionReason, Waiter
from poolwarden.core.slots import DETACHED, IN_USE
from poolwarden.core.state_machine import PoolStateMachine
from poolwarden.detectors.ownership import CheckoutSnapshot
from poolwarden.runtime.event_queue import DeliveringLock, Event, EventQueue

_ON_REQUEST: Final[Event] = attrgetter("on_request")
_ON_ACQUIRE: Final[Event] = attrgetter("on_acquire")
_ON_REJECT: Final[Event] = attrgetter("on_reject")
_ON_STATEMENT: Final[Event] = attrgetter("on_statement")
_ON_RELEASE: Final[Event] = attrgetter("on_release")

_listeners: Final[list[PoolListener]] = []
_runtimes: Final[weakref.WeakValueDictionary[int, Any]] = weakref.WeakValueDictionary()


def add_listener(listener: PoolListener) -> None:
    """Send `listener` the events of every later request, in existing and future pools."""
    _listeners.append(listener)
    for reference in _runtimes.valuerefs():
        if (runtime := reference()) is not None:
            _enable_tracing(runtime)


def remove_listener(listener: PoolListener) -> None:
    """`listener` still gets the remaining events of the requests that it has seen."""
    _listeners.remove(listener)


def attach_listeners(runtime: Any) -> None:
    """Called once for each `PoolRuntime`, whose module imports this one."""
    _runtimes[id(runtime)] = runtime
    if _listeners:
        _enable_tracing(runtime)


def _enable_tracing(runtime: Any) -> None:
    with runtime.lock:
        if isinstance(runtime.lock, DeliveringLock):
            return
        runtime.lock = DeliveringLock(runtime.lock)
        runtime.checkout_class = _TracedCheckout
        state_machine = runtime.state_machine
        state_machine.tracer = _Tracer(runtime)
        state_machine.__class__ = _TracedStateMachine
        for entry in state_machine.slots:
            entry.checkout.__class__ = _TracedCheckout


class _Tracer:
    """Records one pool's events. Its `record_` methods are called under the pool's lock."""

    def __init__(self, runtime: Any) -> None:
        self._runtime = runtime
        self.waiting: dict[Waiter[PoolEntry], EventQueue] = {}
        # By checkout, not by entry: a checkout may move from one entry to another.
        self.held: weakref.WeakKeyDictionary[Checkout, EventQueue] = weakref.WeakKeyDictionary()

    def record_request(
        self, lane: LaneState, site: object, proxy_ref: Any, requested_at: float
    ) -> EventQueue | None:
        # A proxy that has a checkout already is only changing its entry.
        if not _listeners or getattr(proxy_ref and proxy_ref(), "_pw_checkout", None) is not None:
            return None
        queue = EventQueue(CheckoutTrace(self._runtime, lane.name, site, requested_at), _listeners)
        queue.events.append(_ON_REQUEST)
        self._runtime.lock.pending_calls.append(queue.deliver_first)
        return queue

    def record_acquire(self, queue: EventQueue, checkout: Checkout) -> None:
        queue.trace.acquired_at = checkout.acquired_at
        queue.trace.checkout_ref = weakref.ref(checkout)
        if previous := self.held.get(checkout):  # its release was interrupted by an exception
            self.record_end(previous, _ON_RELEASE, checkout.acquired_at)
        self.held[checkout] = queue
        self._record_event(queue, _ON_ACQUIRE)

    def record_release(self, entry: PoolEntry, now: float, reason: ReleaseReason) -> None:
        """Called before the state machine clears `entry.checkout`."""
        if (
            entry.state not in (IN_USE, DETACHED)
            or (queue := self.held.pop(entry.checkout, None)) is None
        ):
            return
        if (proxy_ref := entry.checkout.proxy_ref) is not None and proxy_ref() is None:
            reason = "dropped"
        elif entry.connection.abort_reason and self._runtime.state_machine.is_closed:
            reason, queue.trace.final_snapshot = "pool_closed", CheckoutSnapshot.from_entry(entry)
        queue.trace.release_reason = reason
        self.record_end(queue, _ON_RELEASE, now)

    def record_end(self, queue: EventQueue, event: Event, now: float) -> None:
        queue.trace.ended_at = now
        self._record_event(queue, event)

    def _record_event(self, queue: EventQueue, event: Event) -> None:
        queue.events.append(event)
        self._runtime.lock.pending_calls.append(queue.deliver)


class _TracedStateMachine(PoolStateMachine[PoolEntry]):
    tracer: _Tracer

    def try_acquire_slot(
        self, lane: LaneState, now: float, site: Any, owner: Any, proxy_ref: Any
    ) -> PoolEntry | None:
        entry = super().try_acquire_slot(lane, now, site, owner, proxy_ref)
        if entry is not None and (queue := self.tracer.record_request(lane, site, proxy_ref, now)):
            self.tracer.record_acquire(queue, entry.checkout)
        return entry

    def enqueue(self, waiter: Waiter[PoolEntry], now: float, **options: Any) -> None:
        tracer = self.tracer
        if queue := tracer.record_request(
            waiter.lane, waiter.site, waiter.proxy_ref, waiter.enqueued_at
        ):
            tracer.waiting[waiter] = queue
        super().enqueue(waiter, now, **options)

    def _assign_to_waiter(self, slot: PoolEntry, *args: Any, **kwargs: Any) -> None:
        super()._assign_to_waiter(slot, *args, **kwargs)
        if queue := self.tracer.waiting.pop(self.completed_waiters[-1], None):
            self.tracer.record_acquire(queue, slot.checkout)

    def reject_waiter(self, waiter: Waiter[PoolEntry], reason: RejectionReason) -> None:
        super().reject_waiter(waiter, reason)
        if queue := self.tracer.waiting.pop(waiter, None):
            queue.trace.rejection_reason = reason.name.lower()
            self.tracer.record_end(queue, _ON_REJECT, monotonic())

    def release_slot(self, slot: PoolEntry, now: float, *args: Any, **kwargs: Any) -> None:
        self.tracer.record_release(slot, now, "released")
        super().release_slot(slot, now, *args, **kwargs)

    def release_detached(self, placeholder: PoolEntry, now: float) -> None:
        self.tracer.record_release(placeholder, now, "released")
        super().release_detached(placeholder, now)

    def return_for_validation(self, slot: PoolEntry, now: float) -> None:
        self.tracer.record_release(slot, now, "invalid")
        super().return_for_validation(slot, now)


class _TracedCheckout(Checkout):
    __slots__ = ()

    def record_statement(self, *args: Any, **kwargs: Any) -> int:
        state_machine: Any = self.context.state_machine
        if queue := state_machine.tracer.held.get(self):
            queue.notify_listeners(_ON_STATEMENT)
        return super().record_statement(*args, **kwargs)
