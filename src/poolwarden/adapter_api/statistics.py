"""A pool's counters and sizes, in the terms that frameworks report."""

from typing import NamedTuple

from poolwarden.core.slots import VALIDATING
from poolwarden.runtime.base import PoolRuntime


class Statistics(NamedTuple):
    """Totals since the runtime started, over all lanes. Times are in seconds."""

    request_count: int
    queued_count: int  # requests that entered the queue or were rejected by it
    unserved_count: int
    wait_time: float  # of the requests that were served
    hold_time: float
    connect_count: int
    connect_time: float
    connect_error_count: int
    lost_count: int


def get_statistics(runtime: PoolRuntime) -> Statistics:
    state_machine = runtime.state_machine
    with runtime.lock:
        lanes = state_machine.lanes.values()
        unserved_count = sum(lane.rejected_count for lane in lanes)
        served_from_queue_count = sum(sum(lane.waits.counts) for lane in lanes)
        return Statistics(
            request_count=sum(lane.arrivals for lane in lanes),
            queued_count=served_from_queue_count + unserved_count + state_machine.waiting,
            unserved_count=unserved_count,
            wait_time=sum(lane.waits.sum for lane in lanes),
            hold_time=sum(lane.hold_time for lane in lanes),
            connect_count=sum(state_machine.connects.counts),
            connect_time=state_machine.connects.sum,
            connect_error_count=state_machine.backoff.failures,
            lost_count=state_machine.closes["lost"],
        )


def count_waiters(runtime: PoolRuntime) -> int:
    return runtime.state_machine.waiting


def count_open(runtime: PoolRuntime) -> int:
    return runtime.state_machine.open_count


def count_idle(runtime: PoolRuntime) -> int:
    return len(runtime.state_machine.idle) + runtime.state_machine.count_slots(VALIDATING)


def count_checked_out(runtime: PoolRuntime) -> int:
    """Count the checkouts whose proxy is still alive."""
    references = [entry.checkout.proxy_ref for entry in runtime.state_machine.slots.copy()]
    return sum(reference is not None and reference() is not None for reference in references)
