"""Decides which holds were long only because this process could not run them."""

from typing import Final, NamedTuple

from poolwarden.core.statistics import HEALTHY_HOLD
from poolwarden.snapshot import Activity, Holder

# A driver releases the GIL about this many times in a statement: to send, poll and receive.
_GIL_WAITS_PER_STATEMENT: Final = 5
_MIN_STATEMENTS: Final = 3  # assumed for a hold: BEGIN, one query and the end of the transaction


class Blocker(NamedTuple):
    """The application code that most often had the event loop or the GIL."""

    position: str
    activity: Activity | None = None
    request: str | None = None


class Stall(NamedTuple):
    # Disjoint periods in which no holder could run, each as (end, start) in seconds before now.
    intervals: tuple[tuple[float, float], ...] = ()
    gil_wait: float = 0.0  # mean time to reacquire the GIL, if a CPU-bound thread contends for it
    blocker: Blocker | None = None
    is_event_loop: bool = False

    def get_overlap(self, duration: float, ended: float = 0.0) -> float:
        """Return the stalled part of `duration` seconds that finished `ended` seconds ago."""
        return sum(
            max(min(start, ended + duration) - max(end, ended), 0.0)
            for end, start in self.intervals
        )

    def get_gil_delay(self, statement_count: int = 0) -> float:
        return self.gil_wait * _GIL_WAITS_PER_STATEMENT * max(statement_count, _MIN_STATEMENTS)

    def get_lost_time(self, holder: Holder) -> float:
        overlap = self.get_overlap(holder.held, holder.ended or 0.0)
        return min(overlap + self.get_gil_delay(holder.statement_count), holder.held)

    def delays_holder(self, holder: Holder, window: float) -> bool:
        """Return whether the stall accounts for at least half of the hold within `window`."""
        # A call or pause that continues while the process runs normally has its own cause.
        pause = holder.running or holder.quiet or 0.0
        if pause - self.get_overlap(pause) - self.get_gil_delay() >= HEALTHY_HOLD:
            return False
        return self.get_lost_time(holder) >= min(holder.held, window) / 2 > 0

    def delays_pool(self, window: float, mean_hold: float) -> bool:
        """Return whether the stall accounts for at least half of the pool's short holds."""
        return self.get_overlap(window) >= window / 2 or 0 < mean_hold <= self.get_gil_delay()
