"""Fills in a plan's missing inputs from pool metrics or from a Prometheus query result."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Final

from poolwarden.text import format_count, format_duration
from poolwarden.tools.common.errors import InputError
from poolwarden.tools.doctor.collectors.metrics.formats import Page
from poolwarden.tools.doctor.collectors.metrics.pools import build_pools, find_peaks
from poolwarden.tools.doctor.collectors.metrics.source import MetricsSource
from poolwarden.tools.doctor.views import PoolMetrics
from poolwarden.tools.sizing.size_plan import SizePlan

_MAX_LISTED_POOLS: Final = 20
_MULTIPLEXING_NOTE: Final = (
    "If poolwarden_detaches_total is rising, idle holders fill this pool whatever its size. Raise "
    "the size only if checkouts or reattachments wait too long."
)


def apply_metrics(
    plan: SizePlan, source: MetricsSource, pool_name: str | None, interval: float
) -> tuple[SizePlan, list[str]]:
    """Return the plan and notes on the measurement. Values that `plan` has take precedence."""
    page = source.read_page()
    if page.is_query_result:
        return _apply_peak(plan, page, source.name, pool_name)
    pools = build_pools(page, source.name)
    pool = _select_pool(pools, pool_name)
    if source.is_url:
        pool = _select_pool(source.read_changes(pools, interval), pool_name)
    plan, notes = _apply_pool(plan, pool)
    if pool.library == "poolwarden" and plan.current_size and plan.recommended > plan.current_size:
        notes.append(_MULTIPLEXING_NOTE)
    return plan, notes


def _select_name(names: Iterable[str], requested: str | None) -> str:
    """`requested` may omit trailing `@` parts if only one pool then matches."""
    candidates = list(dict.fromkeys(names))
    if requested in candidates:
        return requested
    matching = [n for n in candidates if requested is None or n.startswith(f"{requested}@")]
    if len(matching) != 1:
        raise InputError(f"choose a pool with --pool: {', '.join(candidates[:_MAX_LISTED_POOLS])}")
    return matching[0]


def _select_pool(pools: Sequence[PoolMetrics], requested: str | None) -> PoolMetrics:
    name = _select_name((pool.name for pool in pools), requested)
    return next(pool for pool in pools if pool.name == name)


def _apply_peak(
    plan: SizePlan, page: Page, source_name: str, pool_name: str | None
) -> tuple[SizePlan, list[str]]:
    peaks = find_peaks(page)
    if not peaks:
        raise InputError(f"{source_name} has no series that counts connections in use")
    name = _select_name(peaks, pool_name)
    peak = peaks[name]
    notes = [f"The highest value of pool {name} in the query result is {peak.in_use:,}."]
    if plan.fleet.workers > 1:
        notes.append(
            "That is taken as one worker's peak. If each series sums an instance's workers, the "
            "size is for all of them together."
        )
    current_size = plan.current_size or peak.max_size
    return replace(plan, peak=plan.peak or peak.in_use, current_size=current_size), notes


def _apply_pool(plan: SizePlan, pool: PoolMetrics) -> tuple[SizePlan, list[str]]:
    worker_count = plan.fleet.workers if pool.sums_workers else 1
    current_size = plan.current_size or (pool.max_size and math.ceil(pool.max_size / worker_count))
    notes = []
    if pool.sums_workers:
        notes.append(
            "These metrics sum one instance's workers, so they are divided among "
            f"{format_count(worker_count, 'worker')}. Give --workers if that count is wrong."
        )
    if not pool.mean_hold and plan.hold is None:
        if pool.returns is not None:
            period = f"in {format_duration(pool.window)}" if pool.window else "in these metrics"
            raise InputError(
                f"pool {pool.name} finished no timed checkout {period}; give --rate and --hold"
            )
        in_use = math.ceil(pool.in_use / worker_count)
        notes.append(
            f"Pool {pool.name} has no hold times, so one reading ({pool}) is taken as its peak. "
            "A 24-hour peak is more reliable."
        )
        if pool.is_full and current_size is None:
            current_size = in_use
        return replace(plan, peak=plan.peak or in_use, current_size=current_size), notes

    if pool.window:
        notes.append(f"Measured on pool {pool.name} over {format_duration(pool.window)}.")
    else:
        notes.append(f"The figures of pool {pool.name} are means since it started, not its peak.")
    rate = plan.rate
    if rate is None:
        period_seconds = pool.window or pool.uptime
        if not (period_seconds and pool.returns):
            raise InputError("one reading of these metrics gives no rate; give --rate")
        rate = pool.returns / period_seconds / worker_count * plan.fleet.pools
        if pool.is_full:
            notes.append("That pool is full, so the rate is its throughput. The demand is higher.")
    hold = plan.hold or pool.mean_hold
    return replace(plan, rate=rate, hold=hold, current_size=current_size), notes
