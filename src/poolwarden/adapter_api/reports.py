"""Everything that `watch` shows of a pool, read without a connection or the event loop."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from poolwarden.base_pool import pools
from poolwarden.connections.entry import PoolEntry
from poolwarden.core.slots import CLOSING, DETACHED, OPENING, SlotState
from poolwarden.core.snapshots import build_snapshot
from poolwarden.detectors.holders import HolderCollector
from poolwarden.detectors.ownership import CheckoutSnapshot
from poolwarden.diagnosis.causes import diagnose
from poolwarden.diagnosis.messages import LEAK_REMEDY
from poolwarden.diagnosis.view_model import SlotDisplayState, get_display_state
from poolwarden.runtime.base import PoolRuntime
from poolwarden.snapshot import Diagnosis, Holder, Snapshot
from poolwarden.text import make_printable

_DISPLAY_STATES: dict[SlotState, SlotDisplayState] = {OPENING: "opening", CLOSING: "dead"}


class HeldSession(NamedTuple):
    holder: Holder
    backend_start: str  # tells sessions with the same id apart; empty if unknown


class PoolReport(NamedTuple):
    runtime_id: int  # changes when the counters restart
    snapshot: Snapshot  # without `holders`
    slot_states: list[SlotDisplayState]
    sessions: list[HeldSession]
    waits: list[tuple[str, float]]  # each waiter's call site, and its seconds in the queue
    detached_groups: list[tuple[Holder, int]]  # each call site's oldest, and its count
    diagnosis: Diagnosis
    leak_remedy: str


def read_pool_reports() -> list[PoolReport]:
    """Return a report for each pool that has started in this process."""
    runtimes = [pool._runtime for pool in pools()]
    return [_read_report(runtime) for runtime in runtimes if runtime.started]


def _read_report(runtime: PoolRuntime) -> PoolReport:
    state_machine = runtime.state_machine
    with runtime.lock:
        snapshot = build_snapshot(state_machine, runtime.name)
        counters = replace(snapshot.counters, reclaimed=dict(runtime.reclaimed))
        collector = HolderCollector(runtime)
        states = {entry: entry.state for entry in state_machine.slots}
        placeholders = list(state_machine.detached)
        waiters = [waiter for lane in state_machine.lanes.values() for waiter in lane.queue]
    holders = {hold.entry: collector.build_detailed_holder(hold) for hold in collector.holds}
    return PoolReport(
        runtime_id=id(runtime),
        snapshot=replace(snapshot, counters=counters),
        slot_states=[
            get_display_state(holders[entry])
            if entry in holders
            else _DISPLAY_STATES.get(state, "idle")
            for entry, state in states.items()
        ],
        sessions=[_describe_session(entry, holder) for entry, holder in holders.items()],
        waits=[
            (make_printable(waiter.site.origin.location), collector.now - waiter.enqueued_at)
            for waiter in waiters
        ],
        detached_groups=list(_iter_detached_groups(runtime, placeholders)),
        diagnosis=diagnose(runtime.exhaustion_detector.collect_evidence()),
        leak_remedy=runtime.factory.leak_remedy or LEAK_REMEDY,
    )


def _describe_session(entry: PoolEntry, holder: Holder) -> HeldSession:
    backend_start = entry.connection.backend_start
    if isinstance(backend_start, tuple):  # MySQL: the first item is the client's address and port
        backend_start = backend_start[0]
    return HeldSession(holder, str(backend_start or ""))


def _iter_detached_groups(
    runtime: PoolRuntime, placeholders: list[PoolEntry]
) -> Iterator[tuple[Holder, int]]:
    """There may be thousands, so only each call site's oldest has its stack examined."""
    by_origin: dict[object, list[PoolEntry]] = defaultdict(list)
    for placeholder in placeholders:
        by_origin[placeholder.checkout.site.origin.location].append(placeholder)
    with runtime.lock:
        holds = [
            (CheckoutSnapshot.from_entry(oldest), len(group))
            for group in by_origin.values()
            if (oldest := next((entry for entry in group if entry.state is DETACHED), None))
        ]
        collector = HolderCollector(runtime)
    collector.holds += [hold for hold, _ in holds]
    for hold, size in holds:
        yield collector.build_detailed_holder(hold), size
