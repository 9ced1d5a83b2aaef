"""Computes the pool size that the measured load needs, and whether growing would help."""

from typing import Final

from poolwarden.diagnosis.erlang import recommend_size
from poolwarden.diagnosis.evidence import Evidence
from poolwarden.text import format_duration

_MIN_SLOWDOWN: Final = 2.0  # of SQL under load; less may be only a different mix of statements
_MIN_SLOWDOWN_SECONDS: Final = 0.002
_MIN_CPU_WAIT_SHARE: Final = 0.5  # of a server session's time
_MAX_LOAD: Final = 100_000
# A backlog is draining if arrivals are below this share of releases, in a sample of this size.
_MAX_DRAINING_RATIO: Final = 0.5
_MIN_DRAINING_HOLDS: Final = 10


def get_recommended_size(evidence: Evidence) -> int | None:
    """Return the size that the load needs, or None if the pool should not grow."""
    if is_backlog_draining(evidence) or _find_growth_objection(evidence):
        return None
    return _compute_required_size(evidence)


def is_backlog_draining(evidence: Evidence) -> bool:
    recent = evidence.recent
    is_slower = recent.arrivals < recent.holds * _MAX_DRAINING_RATIO
    return is_slower and recent.holds >= _MIN_DRAINING_HOLDS and recent.span > 0


def format_size_advice(evidence: Evidence) -> str:
    if is_backlog_draining(evidence):
        recent = evidence.recent
        return (
            f"no change of size is needed: {recent.arrivals / recent.span:,.0f} requests arrive "
            f"and {recent.holds / recent.span:,.0f} finish each second. If such bursts recur, "
            "limit their concurrency or raise the timeout."
        )
    if objection := _find_growth_objection(evidence):
        return f"growing the pool will hurt: {objection}. Send less work, or make it cheaper."
    option = "max_size" if evidence.lane is None else f"the share of lane {evidence.lane!r}"
    if (size := _compute_required_size(evidence)) is None:
        return f"raise {option}, or allow a longer wait."
    advice = f"raise {option} to {size}, at which under 1% of this load waits."
    if _is_mostly_sql(evidence):
        advice += " Most of each hold is SQL, so check that the server has CPU to spare."
    return advice


def _compute_required_size(evidence: Evidence) -> int | None:
    usage = evidence.healthy
    if not usage.holds or not usage.span:
        return None
    load = usage.arrivals / usage.span * usage.hold_time / usage.holds
    # A worker that is waiting makes no new request, so a full pool hides some of its demand.
    return recommend_size(min(max(load, evidence.size), _MAX_LOAD))


def _find_growth_objection(evidence: Evidence) -> str | None:
    """Return why a larger pool would not help, if the evidence shows that."""
    if _is_mostly_sql(evidence) and (
        reason := _find_server_contention(evidence) or _find_sql_slowdown(evidence)
    ):
        return f"{reason}, so the database is the bottleneck"
    free_slots = evidence.probe_result.free_slots if evidence.probe_result else None
    size = _compute_required_size(evidence)
    if free_slots is not None and size and size - evidence.size > free_slots:
        return (
            f"the load needs {size} connections, and the server has room for only {free_slots} more"
        )
    return None


def _is_mostly_sql(evidence: Evidence) -> bool:
    return evidence.healthy.sql_time > evidence.healthy.hold_time / 2


def _find_sql_slowdown(evidence: Evidence) -> str | None:
    usage, baseline = evidence.healthy, evidence.baseline_sql_time
    sql_time = usage.sql_time / max(usage.holds, 1)
    if not baseline or sql_time < max(baseline * _MIN_SLOWDOWN, baseline + _MIN_SLOWDOWN_SECONDS):
        return None
    # If the server is mostly idle, the time is spent on the network or in this process.
    states = (
        [b.running for b in evidence.probe_result.backends.values()]
        if evidence.probe_result
        else []
    )
    if states.count(False) > len(states) * 3 / 4:
        return None
    return (
        f"SQL takes {format_duration(sql_time)} a hold now, and {format_duration(baseline)} when "
        "few run at once"
    )


def _find_server_contention(evidence: Evidence) -> str | None:
    if (probe := evidence.probe_result) is None:
        return None
    if probe.cpu_wait is not None and probe.cpu_wait >= _MIN_CPU_WAIT_SHARE:
        return f"a session on the server spends {probe.cpu_wait:.0%} of its time waiting for a CPU"
    waits = [backend.contends_for for backend in probe.backends.values() if backend.contends_for]
    if len(waits) >= max(len(probe.backends) / 2, 3):
        wait_event = max(waits, key=waits.count)
        return f"{len(waits)} of {len(probe.backends)} sessions queue in the server ({wait_event})"
    return None
