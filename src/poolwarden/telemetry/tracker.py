"""Sums the counters of pools that open, close, restart or share a name into monotonic totals."""

import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, Final, NamedTuple

from poolwarden.adapter_api.inspection import RuntimeView, get_runtime_view
from poolwarden.base_pool import BasePool, pools
from poolwarden.telemetry.series import Amounts, Series, iter_counters, iter_gauges

MAX_POOL_NAMES: Final = 100
OVERFLOW: Final = "(other)"
_CLOSED_POOL_TTL: Final = 60.0  # seconds; a closed pool whose event loop has ended never finishes


class Reading(NamedTuple):
    gauges: dict[Series, int]  # of the pools that are open
    totals: dict[Series, Amounts]  # since tracking began in this process
    deltas: dict[Series, Amounts]  # since the previous reading


@dataclass
class _TrackedRuntime:
    name: str
    open_at: float = 0.0  # when it was last seen open
    counted: dict[Series, Amounts] = field(default_factory=dict)


class Tracker:
    """Tracks runtimes, not pools: a pool gets a new runtime and counters in each event loop."""

    def __init__(self, selected_pools: Sequence[BasePool[Any]] = ()) -> None:
        self._pools = selected_pools
        self._lock = threading.Lock()
        self._tracked: dict[RuntimeView, _TrackedRuntime] = {}
        self._names: set[str] = set()
        self._totals: dict[Series, Amounts] = {}
        self._previous_totals: dict[Series, Amounts] = {}

    def discover_pools(self) -> bool:
        """Track new pools, drop finished ones, and return whether any is running."""
        with self._lock:
            current = self._track_open_runtimes()
            for runtime in self._tracked.keys() - current:
                self._update_totals(runtime)
            return any(runtime.is_started for runtime in current)

    def read(self) -> Reading:
        with self._lock:
            current = self._track_open_runtimes()
            summed: Counter[Series] = Counter()
            for runtime in list(self._tracked):
                found = self._update_totals(runtime)
                if runtime in current:
                    summed.update(found)
            totals, before = self._totals.copy(), self._previous_totals
            self._previous_totals = totals
            deltas = {
                series: _compute_delta(now, before.get(series)) for series, now in totals.items()
            }
            return Reading(dict(summed), totals, deltas)

    def _track_open_runtimes(self) -> set[RuntimeView]:
        now, current = monotonic(), set()
        for pool in self._pools or pools():
            runtime = get_runtime_view(pool)
            if not runtime.is_closed:
                current.add(runtime)
                if runtime not in self._tracked:
                    self._tracked[runtime] = _TrackedRuntime(self._get_label(runtime.name))
                self._tracked[runtime].open_at = now
        return current

    def _update_totals(self, runtime: RuntimeView) -> dict[Series, int]:
        """Add `runtime`'s counter deltas to the totals, and return its gauge values."""
        tracked = self._tracked[runtime]
        is_final = runtime.is_finished or monotonic() - tracked.open_at > _CLOSED_POOL_TTL
        snapshot = runtime.take_snapshot()
        for series, now in iter_counters(snapshot, tracked.name):
            delta = _compute_delta(now, tracked.counted.get(series))
            tracked.counted[series] = _add_amounts(tracked.counted.get(series), delta)
            self._totals[series] = _add_amounts(self._totals.get(series), delta)
        if is_final:
            del self._tracked[runtime]
        return dict(iter_gauges(snapshot, tracked.name))

    def _get_label(self, name: str) -> str:
        if len(self._names) < MAX_POOL_NAMES:
            self._names.add(name)
        # A name derived from a file name may contain surrogates.
        return name.encode(errors="replace").decode() if name in self._names else OVERFLOW


def _add_amounts(total: Amounts | None, delta: Amounts) -> Amounts:
    return delta if total is None else [a + b for a, b in zip(total, delta, strict=True)]


def _compute_delta(now: Amounts, before: Amounts | None) -> Amounts:
    # A counter decreases briefly when an assigned connection is returned for validation.
    return now if before is None else [max(a - b, 0) for a, b in zip(now, before, strict=True)]
