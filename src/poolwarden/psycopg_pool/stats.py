"""The counters of `get_stats()`, derived from the pool's own statistics."""

from collections import Counter

from poolwarden.adapter_api.pools import PoolRuntime
from poolwarden.adapter_api.statistics import get_statistics


class StatsCollector:
    def __init__(self) -> None:
        self._runtime: PoolRuntime | None = None
        self._extra_counts: Counter[str] = Counter()  # events that the pool does not count
        self._popped_totals: dict[str, int] = {}

    def increment(self, runtime: PoolRuntime, key: str, amount: int = 1) -> None:
        with runtime.lock:
            self._bind_runtime(runtime)
            self._extra_counts[key] += amount

    def read_counters(self, runtime: PoolRuntime, *, pop: bool) -> dict[str, int]:
        """Return the counts since the last call with `pop`."""
        with runtime.lock:
            self._bind_runtime(runtime)
            totals, popped_totals = self._compute_totals(runtime), self._popped_totals
            if pop:
                self._popped_totals = totals
        return {key: max(total - popped_totals.get(key, 0), 0) for key, total in totals.items()}

    def _compute_totals(self, runtime: PoolRuntime) -> dict[str, int]:
        statistics, extra_counts = get_statistics(runtime), self._extra_counts
        return {
            "requests_num": statistics.request_count - extra_counts["internal_checkouts"],
            "requests_queued": statistics.queued_count - extra_counts["not_queued"],
            "requests_wait_ms": int(statistics.wait_time * 1000) + extra_counts["wait_ms"],
            "requests_errors": statistics.unserved_count,
            "usage_ms": int(statistics.hold_time * 1000),
            "returns_bad": extra_counts["returns_bad"],
            "connections_num": statistics.connect_count + statistics.connect_error_count,
            "connections_ms": int(statistics.connect_time * 1000),
            "connections_errors": statistics.connect_error_count,
            "connections_lost": statistics.lost_count - extra_counts["returns_lost"],
        }

    def _bind_runtime(self, runtime: PoolRuntime) -> None:
        """Restart from zero with each new runtime: in a forked child or a new event loop."""
        if runtime is not self._runtime:
            self._runtime, self._extra_counts, self._popped_totals = runtime, Counter(), {}
