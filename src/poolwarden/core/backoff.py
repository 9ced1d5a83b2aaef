"""Limits on connection attempts: a concurrency ramp on success, exponential backoff on failure."""

import math
from random import Random
from typing import Final

from poolwarden.core.slots import ConnectFailure

_INITIAL_CONCURRENCY: Final = 2
_MAX_CONCURRENCY: Final = 32
# A wait of this many seconds, or a quarter of the waiter's timeout, skips the concurrency ramp.
SUSTAINED_DEMAND_WAIT: Final = 0.2

_INITIAL_DELAY: Final = 0.05
_MAX_DELAY_WITH_WAITERS: Final = 0.3
_MAX_DELAY_WHILE_SERVING: Final = 2.0  # the server refuses new connections, but open ones work
_MAX_DELAY_WITHOUT_WAITERS: Final = 5.0


class ConnectBackoff:
    def __init__(self, random: Random) -> None:
        self.failure: ConnectFailure | None = None  # the latest, until an attempt succeeds
        self.failures = 0
        self._random = random
        self._consecutive_failures = 0
        self._concurrency = _INITIAL_CONCURRENCY
        self._attempted_at = -math.inf
        self._jitter = 1.0

    def get_next_attempt_time(self, *, has_waiters: bool, has_connections: bool) -> float:
        """Return the earliest time of the next attempt after a failure."""
        if not has_waiters:
            max_delay = _MAX_DELAY_WITHOUT_WAITERS
        elif has_connections and self.failure and self.failure.kind != "unreachable":
            max_delay = _MAX_DELAY_WHILE_SERVING
        else:
            max_delay = _MAX_DELAY_WITH_WAITERS
        delay = min(_INITIAL_DELAY * 2.0 ** min(self._consecutive_failures - 1, 10), max_delay)
        return self._attempted_at + delay * self._jitter

    def get_concurrency_limit(self, *, is_sustained: bool) -> int:
        """Return how many attempts may run at once while they succeed."""
        return _MAX_CONCURRENCY if is_sustained else self._concurrency

    def record_attempt(self, now: float) -> None:
        self._attempted_at = now
        self._jitter = self._random.uniform(0.6, 1.0)

    def record_success(self) -> None:
        # As in TCP slow start, each success allows two more attempts while demand is unmet.
        self.failure, self._consecutive_failures = None, 0
        self._concurrency = min(self._concurrency + 1, _MAX_CONCURRENCY)

    def record_failure(self, failure: ConnectFailure) -> None:
        self.failure, self._concurrency = failure, _INITIAL_CONCURRENCY
        self._consecutive_failures += 1
        self.failures += 1

    def reset_concurrency(self) -> None:
        self._concurrency = _INITIAL_CONCURRENCY
