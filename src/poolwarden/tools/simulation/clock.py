"""A virtual clock with an event queue."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from typing import Any


class Clock:
    def __init__(self, now: float = 0.0) -> None:
        self.now = now
        self._events: list[tuple[float, int, Callable[[Any, float], object], Any]] = []
        self._sequence = count()  # events with equal times run in scheduling order

    def schedule[T](self, time: float, callback: Callable[[T, float], object], argument: T) -> None:
        """Schedule a call of `callback(argument, time)`."""
        heappush(self._events, (time, next(self._sequence), callback, argument))

    def run_until(self, end: float) -> None:
        events = self._events
        while events and events[0][0] <= end:
            time, _, callback, argument = heappop(events)
            callback(argument, time)
        self.now = end
