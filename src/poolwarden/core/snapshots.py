"""Builds the public `Snapshot` from a state machine."""

from collections import Counter

from poolwarden.core.slots import CLOSING, OPENING, VALIDATING, Slot
from poolwarden.core.state_machine import PoolStateMachine
from poolwarden.snapshot import Counters, Holder, LaneSnapshot, Snapshot


def build_snapshot[S: Slot](
    state_machine: PoolStateMachine[S],
    name: str,
    holders: tuple[Holder, ...] = (),
    resets: int = 0,
    leaks: int = 0,
) -> Snapshot:
    config, open_count = state_machine.config, state_machine.open_count
    idle = len(state_machine.idle) + state_machine.count_slots(VALIDATING)
    lanes = {
        lane.name: LaneSnapshot(
            in_use=lane.in_use,
            waiting=len(lane.queue),
            reserved=lane.reserved,
            max_size=lane.max_size or config.max_size,
            shedding=lane.shedder.active,
            checkouts=lane.checkouts - lane.reattach_count,
            timeouts=dict(lane.timeouts),
            wait=lane.waits.build(lane.checkouts - lane.reattach_count),
            reattach_wait=lane.reattach_waits.build(),
            hold=lane.holds.build(lane.released_count, lane.hold_time),
        )
        for lane in state_machine.lanes.values()
    }
    connects = state_machine.connects.build()
    return Snapshot(
        name=name,
        total=open_count,
        idle=idle,
        in_use=open_count - idle,
        opening=state_machine.count_slots(OPENING),
        closing=state_machine.count_slots(CLOSING),
        waiting=state_machine.waiting,
        detached=len(state_machine.detached),
        min_size=config.min_size,
        max_size=config.max_size,
        holders=holders,
        lanes=lanes,
        counters=Counters(
            checkouts=sum(lane.checkouts for lane in lanes.values()),
            detaches=state_machine.detach_count,
            resets=resets,
            leaks=leaks,
            opened=connects.count,
            connect_failures=state_machine.backoff.failures,
            closed=dict(state_machine.closes),
            timeouts=dict(sum((lane.timeouts for lane in state_machine.lanes.values()), Counter())),
            connect=connects,
        ),
    )
