"""The view model of a real or simulated pool, for `watch` and the playground."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from poolwarden.core.statistics import HEALTHY_HOLD
from poolwarden.snapshot import Cause, Diagnosis, Holder, Snapshot

type SlotDisplayState = Literal["opening", "idle", "sql", "held", "leaked", "dead"]
type PoolViewModel = dict[str, Any]  # JSON-serializable


class Sample(NamedTuple):
    """The sizes at `time`, with per-second rates and means since the previous sample."""

    time: float
    total: int
    idle: int
    in_use: int
    waiting: int
    served: float
    errors: float
    wait: float | None  # mean
    latency: float | None  # mean wait time plus mean hold time
    cause: Cause | None


class Totals(NamedTuple):
    """Cumulative counters. The difference between two gives a sample's rates and means."""

    served: float = 0
    errors: float = 0
    waits: float = 0
    wait_time: float = 0.0
    holds: float = 0
    hold_time: float = 0.0

    def subtract(self, earlier: Totals) -> Totals:
        return Totals._make(now - then for now, then in zip(self, earlier, strict=True))

    def compute_rates(self, duration: float) -> dict[str, Any]:
        wait = self.wait_time / self.waits if self.waits else None
        return {
            "served": self.served / duration,
            "errors": self.errors / duration,
            "wait": wait,
            "latency": self.hold_time / self.holds + (wait or 0.0) if self.holds else None,
        }


def get_display_state(holder: Holder) -> SlotDisplayState:
    if holder.abandoned:
        return "leaked"
    # A short hold counts as in SQL even between two statements.
    return "sql" if holder.running is not None or holder.held < HEALTHY_HOLD / 10 else "held"


def build_view_model(
    snapshot: Snapshot,
    slot_states: Sequence[SlotDisplayState],
    holders: Iterable[tuple[Holder, SlotDisplayState]],
    waits: Iterable[tuple[str, float]],
) -> PoolViewModel:
    """`waits` has the call site and the wait time of each waiter."""
    by_site: dict[tuple[str, SlotDisplayState], list[Holder]] = defaultdict(list)
    for holder, state in sorted(holders, key=lambda pair: -pair[0].held):
        by_site[holder.site, state].append(holder)
    wait_times: dict[str, list[float]] = defaultdict(list)
    for site, wait_time in waits:
        wait_times[site].append(wait_time)
    sizes = ("name", "min_size", "max_size", "total", "idle", "in_use", "waiting")
    return {
        **{size: getattr(snapshot, size) for size in sizes},
        "shedding": any(lane.shedding for lane in snapshot.lanes.values()),
        "connections": list(slot_states),
        "holders": [
            {
                "site": site,
                "function": group[0].function,
                "state": state,
                "count": len(group),
                "longest": group[0].held,
                "statement": group[0].statement,
                "now_at": group[0].now_at,
            }
            for (site, state), group in by_site.items()
        ],
        "waiters": [
            {"site": site, "count": len(times), "longest": max(times)}
            for site, times in wait_times.items()
        ],
        "reclaimed": [
            {"site": site, "count": count} for site, count in snapshot.counters.reclaimed.items()
        ],
    }


def build_diagnosis_model(diagnosis: Diagnosis | None) -> PoolViewModel | None:
    if diagnosis is None or diagnosis.cause is None:
        return None
    return replace(diagnosis, holders=()).to_dict() | {"report": str(diagnosis)}


def merge_rows(
    pools: Iterable[PoolViewModel], key: Literal["holders", "waiters", "reclaimed"]
) -> list[PoolViewModel]:
    """Merge the pools' rows by call site and state, and list the processes of each row.

    Holders and waiters are sorted by descending duration, and reclaimed leaks by descending count.
    """
    sort_key = "count" if key == "reclaimed" else "longest"
    merged_rows: dict[object, PoolViewModel] = {}
    rows = [(row, pool["process"]) for pool in pools for row in pool[key]]
    for row, pid in sorted(rows, key=lambda pair: -pair[0][sort_key]):
        initial_row = row | {"count": 0, "processes": []}
        merged_row = merged_rows.setdefault((row["site"], row.get("state")), initial_row)
        merged_row["count"] += row["count"]
        if pid not in merged_row["processes"]:
            merged_row["processes"].append(pid)
    return sorted(merged_rows.values(), key=lambda row: -row[sort_key])
