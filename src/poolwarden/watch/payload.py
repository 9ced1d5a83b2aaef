"""Builds the report that a process sends to watchers."""

import os
from typing import Any

from poolwarden.adapter_api.reports import HeldSession, PoolReport, read_pool_reports
from poolwarden.diagnosis.view_model import (
    PoolViewModel,
    Totals,
    build_diagnosis_model,
    build_view_model,
    get_display_state,
)
from poolwarden.snapshot import Snapshot
from poolwarden.watch.detached import DetachedGroup, add_detached_rows
from poolwarden.watch.socket_directory import VERSION


def build_report() -> dict[str, Any]:
    return {"version": VERSION, "pools": [_describe_pool(each) for each in read_pool_reports()]}


def _describe_pool(report: PoolReport) -> PoolViewModel:
    snapshot = report.snapshot
    holder_states = [(each.holder, get_display_state(each.holder)) for each in report.sessions]
    view_model = build_view_model(snapshot, report.slot_states, holder_states, report.waits)
    reattach_waits = [lane.reattach_wait for lane in snapshot.lanes.values()]
    return add_detached_rows(view_model, map(DetachedGroup._make, report.detached_groups)) | {
        "detaches": snapshot.counters.detaches,
        "reattaches": sum(histogram.count for histogram in reattach_waits),
        "reattach_wait_time": sum(histogram.sum for histogram in reattach_waits),
        "id": report.runtime_id,
        "process": os.getpid(),
        "totals": _get_totals(snapshot),
        "diagnosis": build_diagnosis_model(report.diagnosis),
        "leak_remedy": report.leak_remedy,
        "backends": [_describe_backend(session) for session in report.sessions],
    }


def _get_totals(snapshot: Snapshot) -> Totals:
    lanes = snapshot.lanes.values()
    holds = sum(lane.hold.count for lane in lanes)
    return Totals(
        served=holds,
        errors=sum(snapshot.counters.timeouts.values()),
        waits=snapshot.counters.checkouts,
        wait_time=sum(lane.wait.sum for lane in lanes),
        holds=holds,
        hold_time=sum(lane.hold.sum for lane in lanes),
    )


def _describe_backend(session: HeldSession) -> dict[str, Any]:
    """For `doctor`, which identifies a session by its backend ID and start time."""
    holder = session.holder
    fields = {key: getattr(holder, key) for key in ("site", "function", "held", "now_at")}
    return {
        "birth": session.backend_start,
        "holder": {"pid": holder.backend, "state": get_display_state(holder), **fields},
    }
