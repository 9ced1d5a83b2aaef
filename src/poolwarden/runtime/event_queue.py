"""Delivers events that were recorded under a pool's lock, once that lock is released."""

import logging
from _thread import allocate_lock
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from poolwarden.connections.listener import CheckoutTrace, PoolListener

type Event = Callable[[PoolListener], Callable[[CheckoutTrace], None]]  # selects the method


class EventQueue:
    """One trace's undelivered events. Several threads add to it, and one at a time delivers."""

    def __init__(self, trace: CheckoutTrace, listeners: Sequence[PoolListener]) -> None:
        self.trace = trace
        self.events: deque[Event] = deque()
        # A copy, so that a listener gets all of a trace's events or none.
        self._listeners = tuple(listeners)
        self._delivery_lock = allocate_lock()
        self._delivery_lock.acquire()  # held for the borrower, who must deliver the first event

    def deliver_first(self) -> None:
        self._deliver_next()
        self.deliver()

    def deliver(self) -> None:
        """Never blocks: a thread that is already delivering also takes the newer events."""
        while self.events and self._delivery_lock.acquire(blocking=False):
            self._deliver_next()

    def notify_listeners(self, event: Event) -> None:
        for listener in self._listeners:
            try:
                event(listener)(self.trace)
            except Exception:
                if type(listener) not in _failed_listener_types:
                    _failed_listener_types.add(type(listener))
                    message = f"the listener {type(listener).__name__} raised an exception"
                    self.trace.context.log(logging.ERROR, message, exc_info=True)

    def _deliver_next(self) -> None:
        try:
            if self.events:
                self.notify_listeners(self.events.popleft())
        finally:
            self._delivery_lock.release()


_failed_listener_types: set[type] = set()  # each is logged once


class DeliveringLock:
    """Wraps a pool's `RLock`. Its outermost release calls `pending_calls` in the same thread."""

    def __init__(self, lock: Any) -> None:
        self._lock = lock
        self.acquire = lock.acquire
        self._is_owned = lock._is_owned
        self.pending_calls: list[Callable[[], None]] = []  # guarded by the lock

    def release(self) -> None:
        calls, self.pending_calls = self.pending_calls, []
        self._lock.release()
        if self._is_owned():
            self.pending_calls[:0] = calls
        else:
            for call in calls:
                call()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception_info: object) -> None:
        self.release()
