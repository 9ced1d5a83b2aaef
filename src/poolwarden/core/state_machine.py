"""The pool's state machine, shared by the thread runtime, the asyncio runtime and the simulator.

    OPENING --> IDLE <--> IN_USE --> RESETTING --> IDLE
                 ^ v
              VALIDATING          any state --> CLOSING --> CLOSED

Every slot that is not CLOSED counts against `max_size`. Methods take the current time, change the
state, and leave three kinds of effect for the runtime:

- `completed_waiters` have an outcome and must be woken.
- `pending_tasks` are slots whose state names a maintenance task to start. The runtime reports the
  result with `handle_opened`, `handle_open_failed`, `handle_ready`, `discard` or `handle_closed`.
- `needs_tick` requests a call of `maintenance.run_tick` before `tick_at`.

A usable connection is never idle while a waiter is eligible for it, so `try_acquire_slot` does not
inspect the queue.

A signal handler may raise inside any method. `Slot.state` and `Waiter.outcome` are therefore the
authoritative state: they are assigned with no call in between, and `repair` derives the rest.
"""

import math
from bisect import insort
from collections import Counter, deque
from collections.abc import Callable
from heapq import heappop, heappush
from operator import attrgetter
from random import Random
from typing import Any, Final

from poolwarden.config import DEFAULT_LANE, Config, convert_none_to_inf
from poolwarden.core.backoff import SUSTAINED_DEMAND_WAIT, ConnectBackoff
from poolwarden.core.budget import BudgetAllocation, MemberTable
from poolwarden.core.lanes import Lanes, LaneState, RejectionReason, Waiter
from poolwarden.core.slots import (
    CLOSED,
    CLOSING,
    DETACHED,
    IDLE,
    IN_USE,
    OPENING,
    RESETTING,
    VALIDATING,
    VALIDATION_BYPASS_WINDOW,
    CloseReason,
    ConnectFailure,
    Slot,
    SlotState,
)
from poolwarden.core.statistics import HEALTHY_HOLD, HistogramBuilder, LongHold
from poolwarden.snapshot import BUCKETS

BUSY_TICK: Final = 0.05  # seconds between ticks while there are waiters or tasks
# A validation or reset that has run this many seconds no longer delays opening a connection.
_SLOW_TASK_THRESHOLD: Final = 0.25
DETACH_DELAY: Final = 0.01  # seconds between statements from which a holder may be detached
# A checkout with fewer seconds in SQL has a local server. Waiting for a pending reply then costs
# less than switching to a backend with cold caches (benchmark: SQLAlchemy on loopback).
_LOCAL_SQL_TIME: Final = 0.00025
_BUSY_GAP: Final = 0.01  # seconds between checkouts, about the longest round trip in one region
_LONE_RELEASES_BEFORE_GROWTH: Final = 50
_FIRST_BUCKET: Final = BUCKETS[0]
_idle_since: Final = attrgetter("idle_since")


class PoolStateMachine[S: Slot]:
    def __init__(self, config: Config, random: Random, new_slot: Callable[[], S]) -> None:
        self.config = config
        self.lanes = Lanes(config)
        self.backoff = ConnectBackoff(random)
        self.allocation = None if config.budget is None else BudgetAllocation(config.budget, random)
        self.slots: list[S] = []
        self.idle: list[S] = []  # ordered by idle_since
        self.maintenance_slots: list[S] = []  # slots that are neither IDLE nor IN_USE
        self.detached: dict[S, None] = {}  # DETACHED placeholders, which are not in `slots`
        self.detach_count = 0
        self._lone_release_count = 0  # see `release_pipelined_slot`
        self.waiting = 0
        self.is_closed = False
        self.validation_requested = False  # validate the next released connection
        # The size that lanes divide: `max_size`, or with reserves see `_update_lendable_size`.
        self.lendable_size = config.max_size

        self.completed_waiters: deque[Waiter[S]] = deque()
        self.pending_tasks: deque[S] = deque()
        self.needs_tick = False
        self.tick_at = math.inf

        self.connects = HistogramBuilder()
        self.closes: Counter[str] = Counter()

        self._random = random
        self._new_slot = new_slot
        self._first_tick_delay = DETACH_DELAY if config.multiplex else BUSY_TICK
        self._has_lanes = bool(config.lanes)
        self._default_lane = self.lanes[DEFAULT_LANE]
        self._deadlines: list[tuple[float, int, Waiter[S]]] = []
        self._sequence_number = 0
        self._expired_slot: S | None = None  # past max_lifetime, awaiting its replacement

    # Checkout and release

    def try_acquire_slot(
        self, lane: LaneState, now: float, site: Any, owner: Any, proxy_ref: Any
    ) -> S | None:
        """Check out the most recently used idle slot, or return None if the caller must wait."""
        idle = self.idle
        if not idle or (
            self._has_lanes and not self.lanes.get_available_capacity(lane, self.lendable_size)
        ):
            return None
        slot = idle[-1]
        if now - slot.last_response_at >= VALIDATION_BYPASS_WINDOW:
            return None
        # Duplicated in `_assign_to_waiter` to avoid a call here (benchmark: checkout).
        checkout = slot.checkout
        slot.state = IN_USE
        checkout.lane = lane
        checkout.acquired_at = now
        checkout.site = site
        checkout.owner = owner
        checkout.proxy_ref = proxy_ref
        lane.in_use += 1
        del idle[-1]
        return slot

    def enqueue(self, waiter: Waiter[S], now: float, *, first: bool = False) -> None:
        """Queue `waiter`. With `first`, it is retrying after `return_for_validation`."""
        lane = waiter.lane
        has_queue_limit = lane.max_waiting is not None or self.config.max_waiting is not None
        if waiter.is_reattach:
            lane.reattach_queue[waiter] = None
        elif self.is_closed:
            return self.reject_waiter(waiter, RejectionReason.CLOSED)
        elif has_queue_limit and not first and self._is_queue_full(lane):
            return self.reject_waiter(waiter, RejectionReason.QUEUE_FULL)
        if not lane.queue:
            lane.queued_since = now
            self.record_sample(lane, now)
        self._sequence_number += 1
        heappush(self._deadlines, (waiter.deadline, self._sequence_number, waiter))
        lane.queue[waiter] = None
        self.waiting += 1
        if first:
            lane.queue.move_to_end(waiter, last=False)
        if waiter.deadline < self.tick_at or now + self._first_tick_delay < self.tick_at:
            self.needs_tick = True
        if self.idle or len(self.slots) < self.config.max_size:
            self.serve_waiters(now)
        if lane.shedder.active:
            self.shed_waiters(lane, now)
        return None

    def cancel(self, waiter: Waiter[S], now: float) -> None:
        """Remove `waiter` from its queue, or release the slot already assigned to it."""
        outcome = waiter.outcome
        if outcome is None:
            self.reject_waiter(waiter, RejectionReason.CANCELLED)
        elif (
            not isinstance(outcome, RejectionReason)
            and outcome.checkout.proxy_ref is waiter.proxy_ref
        ):
            self.release_slot(outcome, now)

    def release_slot(self, slot: S, now: float, task: SlotState | None = None) -> None:
        """End a checkout. Schedule `task` if given; else assign `slot` to a waiter or idle it."""
        if slot.state is not IN_USE:
            return
        checkout = slot.checkout
        lane = checkout.lane
        hold_time = now - checkout.acquired_at
        if hold_time > _FIRST_BUCKET:
            self._record_hold(slot, now)
        if checkout.statement is not None:
            lane.sql_time += checkout.sql_time
            checkout.statement = None
            checkout.sql_time = checkout.sql_since = 0.0
            checkout.transactional = False
        lane.hold_time += hold_time
        lane.released_count += 1
        lane.in_use -= 1
        checkout.proxy_ref = checkout.owner = None
        slot.idle_since = now
        slot.state = IDLE
        if task is not None:
            # No call since `state = IDLE`, so `repair` never finds a dirty connection IDLE.
            slot.state, slot.started = task, False
            self._schedule_task(slot, task, now)
            self.serve_waiters(now)
        elif self.waiting or now >= slot.slow_path_at:
            self._dispatch_slot(slot, now)
        else:
            self.idle.append(slot)

    def release_pipelined_slot(self, slot: S, now: float) -> None:
        """`release_slot` for a connection that has yet to answer its rollback or reset.

        Unless the server is local, the next checkout gets another connection first. If checkouts
        keep following each other closely, a pool with a single connection opens a second for that.
        """
        if slot.checkout.sql_time < _LOCAL_SQL_TIME:
            return self.release_slot(slot, now)
        is_busy = slot.checkout.acquired_at - slot.idle_since < _BUSY_GAP
        self.release_slot(slot, now)
        idle = self.idle
        if len(idle) > 1 and idle[-1] is slot:
            is_fresh = now - idle[-2].last_response_at < VALIDATION_BYPASS_WINDOW / 2
            if is_busy or is_fresh:  # a stale connection would cost a validation
                idle[-1], idle[-2] = idle[-2], slot
        is_alone = is_busy and len(self.slots) == 1 and self.allocation is None
        self._lone_release_count = max(self._lone_release_count + (1 if is_alone else -1), 0)
        if self._lone_release_count >= _LONE_RELEASES_BEFORE_GROWTH:
            self._lone_release_count = 0
            self._open_slots(now, min_count=1)
        return None

    def return_for_validation(self, slot: S, now: float) -> None:
        """Undo the checkout of a connection that may be broken, and schedule its validation."""
        if slot.state is IN_USE:
            slot.checkout.lane.in_use -= 1
            slot.checkout.proxy_ref = slot.checkout.owner = None
            slot.state, slot.started = VALIDATING, False
            self._schedule_task(slot, VALIDATING, now)

    def add_detached(self, placeholder: S) -> None:
        """Track a checkout that has given up its slot, until it reattaches or is released."""
        placeholder.state = DETACHED
        self.detached[placeholder] = None
        self.detach_count += 1

    def remove_detached(self, placeholder: S, now: float) -> None:
        placeholder.state, placeholder.idle_since = CLOSED, now
        self.detached.pop(placeholder, None)
        self.needs_tick |= self.is_closed

    def release_detached(self, placeholder: S, now: float) -> None:
        """End a detached checkout."""
        self.remove_detached(placeholder, now)
        placeholder.checkout.proxy_ref = placeholder.checkout.owner = None

    # Results of maintenance tasks

    def accept_connection(self, slot: S) -> bool:
        """Return whether the new connection of `slot` is accepted.

        A slot removed after `connect_timeout` is restored only if the pool is open and below
        `max_size`.
        """
        if slot.state is CLOSED and not self.is_closed and len(self.slots) < self.config.max_size:
            self.slots.append(slot)
            self.maintenance_slots.append(slot)
            slot.state = OPENING
        return slot.state is OPENING

    def handle_opened(self, slot: S, now: float) -> None:
        self.connects.add(now - slot.scheduled_at)
        self.backoff.record_success()
        # Jitter only shortens the lifetime: max_lifetime often mirrors a proxy's or server's limit.
        slot.expires_at = now + convert_none_to_inf(
            self.config.max_lifetime
        ) * self._random.uniform(0.8, 1.0)
        slot.slow_path_at = slot.idle_since = now
        expired_slot, self._expired_slot = self._expired_slot, None
        if expired_slot is not None:
            # Inherit the idle time, or max_lifetime < idle_timeout would prevent shrinking.
            if expired_slot.state is not IN_USE:
                slot.idle_since = expired_slot.idle_since
            self.mark_evicted(expired_slot, "lifetime", now)
        self.handle_ready(slot, now)

    def handle_open_failed(self, slot: S, failure: ConnectFailure, now: float) -> None:
        self._remove(slot)
        self.backoff.record_failure(failure)
        self.needs_tick = True
        if failure.kind == "rejected" and not self.open_count:
            self.reject_all_waiters(RejectionReason.REJECTED)
        self.serve_waiters(now)

    def handle_ready(self, slot: S, now: float) -> None:
        """Make `slot` available after its maintenance task succeeded."""
        if slot.state in (OPENING, VALIDATING, RESETTING):
            slot.last_response_at, slot.deadline, slot.state = now, math.inf, IDLE
            self.maintenance_slots.remove(slot)
            self._dispatch_slot(slot, now)
            self.serve_waiters(now)

    def discard(self, slot: S, reason: CloseReason, now: float) -> None:
        """Close `slot` in any state. If `reason` is "lost", validate the other connections."""
        if slot.state is DETACHED:
            self.release_detached(slot, now)
        if slot.state in (CLOSING, CLOSED):
            return
        slot.eviction_reason, slot.slow_path_at = reason, -math.inf
        if reason == "lost":
            self._validate_all(slot, now)
        if slot.state is IN_USE:
            self.release_slot(slot, now, CLOSING)
        else:
            self._schedule_task(slot, CLOSING, now)
            self.serve_waiters(now)

    def handle_closed(self, slot: S, now: float) -> None:
        self._remove(slot)
        self.serve_waiters(now)

    # Commands from the runtime

    def mark_evicted(self, slot: S, reason: CloseReason, now: float) -> None:
        """Close `slot` now if it is idle, otherwise when it is next released."""
        slot.eviction_reason, slot.slow_path_at = slot.eviction_reason or reason, -math.inf
        if slot.state is IDLE:
            self._schedule_task(slot, CLOSING, now)

    def evict_all(self, reason: CloseReason, now: float) -> None:
        """Evict every connection except those that are still opening."""
        for slot in self.slots:
            if slot.state is not OPENING:
                self.mark_evicted(slot, reason, now)
        self.serve_waiters(now)

    def schedule_validation(self, slot: S, now: float) -> None:
        self.validation_requested = False
        self._schedule_task(slot, VALIDATING, now)

    def validate_any(self, now: float) -> None:
        """Validate an idle connection or, if there is none, the next one released."""
        if self.idle:
            self.schedule_validation(self.idle[0], now)
        else:
            self.validation_requested = True
            self._force_slow_path()

    def reconfigure(self, config: Config, now: float) -> None:
        """Apply new sizes. Connections above `max_size` close when they are released."""
        self.config, self._expired_slot, self.lendable_size = config, None, config.max_size
        self._evict_surplus(now)

    def update_allocation(self, members: MemberTable | None, demand: int, now: float) -> None:
        """Recompute this process's share of the budget from every member's usage."""
        assert self.allocation is not None
        self.allocation.update_allocation(members, demand, now)
        failure = self.backoff.failure
        if failure and failure.summary and self.open_count < self.allocation.open_limit:
            self.backoff.record_success()  # the exhausted budget has capacity again
        self._evict_surplus(now)

    def get_budget_demand(self, now: float) -> int:
        """Return the number of connections that this process requests from the budget."""
        assert self.allocation is not None
        return self.allocation.compute_demand(
            self.slots,
            now,
            waiter_count=self.waiting,
            reserve_count=self.lanes.count_unclaimed_reserve(),
            min_size=self.target_min_size,
            max_size=self.config.max_size,
        )

    def close(self, now: float) -> None:
        """Refuse new checkouts. A detached one can still reattach, to finish its work."""
        self.is_closed = self.needs_tick = True
        for lane in self.lanes.values():
            for waiter in [waiter for waiter in lane.queue if not waiter.is_reattach]:
                self.reject_waiter(waiter, RejectionReason.CLOSED)
        for slot in self.slots:
            self.mark_evicted(slot, "pool_closed", now)

    def reject_waiter(self, waiter: Waiter[S], reason: RejectionReason) -> None:
        lane = waiter.lane
        self.completed_waiters.append(waiter)
        waiter.outcome = reason
        lane.rejected_count += 1
        lane.reattach_queue.pop(waiter, None)
        if waiter in lane.queue:
            del lane.queue[waiter]
            self.waiting -= 1

    def expire_waiters(self, now: float) -> float:
        """Reject every waiter whose deadline has passed, and return the next deadline."""
        deadlines = self._deadlines
        if len(deadlines) > 2 * self.waiting + 1024:
            deadlines[:] = sorted(entry for entry in deadlines if entry[2].outcome is None)
        while deadlines:
            deadline, _, waiter = deadlines[0]
            if waiter.outcome is None:
                if deadline > now:
                    return deadline
                waiter.lane.head_timeout_count += (
                    bool(waiter.lane.queue) and waiter is waiter.lane.head
                )
                self.reject_waiter(waiter, RejectionReason.TIMEOUT)
            heappop(deadlines)
        return math.inf

    def shed_waiters(self, lane: LaneState, now: float) -> None:
        while lane.shedder.should_shed_head(lane, now) and not lane.head.is_reattach:
            self.reject_waiter(lane.head, RejectionReason.SHED)

    def record_sample(self, lane: LaneState, now: float) -> None:
        if lane.history.is_sample_due(now):
            lane.history.record_sample(lane.get_totals(now), self.config.max_size)

    def repair(self, now: float) -> None:
        """Rebuild the derived state after an exception interrupted a method."""
        self.slots = [slot for slot in self.slots if slot.state is not CLOSED]
        self.idle = []
        self.maintenance_slots = [slot for slot in self.slots if slot.state not in (IDLE, IN_USE)]
        self.pending_tasks = deque(slot for slot in self.maintenance_slots if not slot.started)
        for slot in self.pending_tasks:
            slot.scheduled_at, slot.deadline = now, self._get_task_deadline(slot.state, now)
        for lane in self.lanes.values():
            lane.in_use = sum(
                slot.state is IN_USE and slot.checkout.lane is lane for slot in self.slots
            )
            for waiter in [waiter for waiter in lane.queue if waiter.outcome is not None]:
                del lane.queue[waiter]
            for waiter in [waiter for waiter in lane.reattach_queue if waiter not in lane.queue]:
                del lane.reattach_queue[waiter]
        self.waiting = sum(len(lane.queue) for lane in self.lanes.values())
        self.needs_tick = True
        self.idle = sorted((slot for slot in self.slots if slot.state is IDLE), key=_idle_since)
        for slot in [slot for slot in self.idle if slot.eviction_reason]:
            self._schedule_task(slot, CLOSING, now)
        if self.is_closed:
            self.close(now)
        self.reconfigure(self.config, now)

    # Pool size

    def count_slots(self, state: SlotState) -> int:
        """Return the number of slots in the maintenance state `state`."""
        return sum(slot.state is state for slot in self.maintenance_slots)

    @property
    def open_count(self) -> int:
        """Connections that are open and not being closed."""
        return len(self.slots) - self.count_slots(OPENING) - self.count_slots(CLOSING)

    @property
    def target_min_size(self) -> int:
        """Connections to keep open: at least `min_size`, and one for each unused reserve."""
        if not self._has_lanes or not (reserve := self.lanes.count_unused_reserve()):
            return self.config.min_size
        in_use = sum(lane.in_use for lane in self.lanes.values())
        return min(max(self.config.min_size, in_use + reserve), self.config.max_size)

    @property
    def growth_blocker(self) -> ConnectFailure | None:
        """The failure that prevents the pool from growing to `max_size`, if any."""
        if self.backoff.failure or not self.allocation:
            return self.backoff.failure
        max_size = self.config.max_size
        return (
            self.allocation.build_failure(max_size)
            if self.allocation.open_limit <= self.open_count < max_size
            else None
        )

    def get_relieved_at(self, lane: LaneState) -> float:
        """Return the time of the last release, or -inf if `lane` had waiters throughout."""
        released_at = max((slot.idle_since for slot in self.slots), default=-math.inf)
        return released_at if not lane.queue or lane.queued_since >= released_at else -math.inf

    def serve_waiters(self, now: float) -> None:
        """Assign idle slots to eligible waiters, and validate or open slots for the rest."""
        if self.lanes.total_reserved:
            self._update_lendable_size()
        while self.idle and (lane := self._select_next_lane()):
            slot = self.idle[-1]
            if now - slot.last_response_at < VALIDATION_BYPASS_WINDOW:
                self._assign_to_waiter(slot, lane, now)
                self.idle.pop()
            elif self._count_pending_ready(now) < self.lanes.count_eligible_waiters(
                self.lendable_size
            ):
                self.schedule_validation(slot, now)
            else:
                break
        if len(self.slots) < self.config.max_size and (self.waiting or not self.is_closed):
            self._open_slots(now)

    def renew_slot(self, slot: S, now: float) -> None:
        """Replace one expired connection at a time, opening first if the size limit allows."""
        if self._expired_slot is not None or self.backoff.failure or self.count_slots(OPENING):
            return
        self._expired_slot = slot
        if len(self.slots) >= min(
            self.config.max_size, self.allocation.open_limit if self.allocation else math.inf
        ):
            self.mark_evicted(slot, "lifetime", now)

    def _open_slots(self, now: float, min_count: int = 0) -> None:
        backoff, opening_count = self.backoff, self.count_slots(OPENING)
        unmet_demand = self.waiting and (
            self.lanes.count_eligible_waiters(self.config.max_size)
            + self.lanes.count_unclaimed_reserve()
            - len(self.idle)
            - self._count_pending_ready(now)
        )
        attempt_count = max(
            min_count,
            unmet_demand,
            self.target_min_size - self.open_count,
            self._expired_slot is not None,
        )
        if self.is_closed:
            attempt_count = min(attempt_count, self.waiting)
        if attempt_count <= 0:
            backoff.reset_concurrency()
            return
        if backoff.failure:
            # With unmet demand, a hung attempt must not delay the next one.
            is_due = now >= self.get_next_attempt_at() and (unmet_demand > 0 or not opening_count)
            attempt_count = 1 if is_due else 0
        else:
            attempt_count = (
                min(
                    attempt_count,
                    backoff.get_concurrency_limit(is_sustained=self._is_demand_sustained(now)),
                )
                - opening_count
            )
        if self.allocation:  # one at a time: each exceeds the budget until it has a token
            may_open = self.allocation.may_open(
                len(self.slots), now, has_waiters=bool(self.waiting)
            )
            attempt_count = min(attempt_count, may_open - opening_count)
        for _ in range(min(attempt_count, self.config.max_size - len(self.slots))):
            slot = self._new_slot()
            slot.scheduled_at = now
            self.slots.append(slot)
            self._schedule_task(slot, OPENING, now)
            backoff.record_attempt(now)

    def get_next_attempt_at(self) -> float:
        return self.backoff.get_next_attempt_time(
            has_waiters=bool(self.waiting), has_connections=bool(self.open_count)
        )

    def _is_demand_sustained(self, now: float) -> bool:
        heads = (lane.head for lane in self.lanes.values() if lane.queue)
        return any(
            now - head.enqueued_at >= min(SUSTAINED_DEMAND_WAIT, head.timeout / 4) for head in heads
        )

    def _count_pending_ready(self, now: float) -> int:
        """Count the validations and resets expected to finish before a new connection opens."""
        return sum(
            slot.state in (VALIDATING, RESETTING)
            and now - slot.scheduled_at < _SLOW_TASK_THRESHOLD
            and slot.last_response_at > -math.inf
            for slot in self.maintenance_slots
        )

    def _update_lendable_size(self) -> None:
        """Divide only open connections among lanes, so that every reserve is backed by one.

        A budget or a full server can stop growth at any size, so `max_size` promises nothing. If
        growth stops with no connection beyond the reserves, one is shared, because lanes without a
        reserve would otherwise never be served.
        """
        size = self.open_count
        if size <= self.lanes.total_reserved and (
            self.backoff.failure or (self.allocation and self.allocation.open_limit <= size)
        ):
            size = self.lanes.total_reserved + 1
        self.lendable_size = min(size, self.config.max_size)

    # Transitions

    def _dispatch_slot(self, slot: S, now: float) -> None:
        """Evict, validate, assign or idle a slot that has become available."""
        if now >= slot.slow_path_at and self._evict_or_validate(slot, now):
            self.serve_waiters(now)
        elif (
            self.waiting
            and not self._has_lanes
            and now - slot.last_response_at < VALIDATION_BYPASS_WINDOW
        ):
            self._assign_to_waiter(slot, self._default_lane, now)
        else:
            if self.waiting:  # `serve_waiters` takes the last element
                self.idle.append(slot)
            else:
                insort(self.idle, slot, key=_idle_since)
            self.serve_waiters(now)

    def _evict_or_validate(self, slot: S, now: float) -> bool:
        slot.slow_path_at = slot.expires_at
        if self.is_closed and self.waiting and not slot.eviction_reason:
            slot.slow_path_at = -math.inf  # it serves a reattachment, and closes after that
        elif self.is_closed:
            slot.eviction_reason = "pool_closed"
        elif (reason := self._get_surplus_reason()) and not self._is_needed_for_reserve():
            slot.eviction_reason = slot.eviction_reason or reason
        elif now >= slot.expires_at:
            self.renew_slot(slot, now)
        if slot.eviction_reason and slot.state is IDLE:
            self._schedule_task(slot, CLOSING, now)
        elif self.validation_requested and slot.state is IDLE:
            self.schedule_validation(slot, now)
        return slot.state is not IDLE

    def _select_next_lane(self) -> LaneState | None:
        if not self.waiting:
            return None
        return (
            self.lanes.select_next_lane(self.lendable_size)
            if self._has_lanes
            else self._default_lane
        )

    def _assign_to_waiter(self, slot: S, lane: LaneState, now: float) -> None:
        queue = lane.queue
        waiter, waits = next(iter(queue)), lane.waits
        if lane.reattach_queue:
            waiter, waits = lane.reattach_queue.popitem(last=False)[0], lane.reattach_waits
            lane.reattach_count += 1
        elif lane.shedder.active and lane.shedder.is_sheddable(waiter):
            waiter = next(reversed(queue))
        self.completed_waiters.append(waiter)
        # Without the GIL, an interrupted waiter may clear these once it has an outcome.
        proxy_ref, owner = waiter.proxy_ref, waiter.owner
        waiter.outcome = slot
        slot.checkout.lane = lane
        slot.state = IN_USE
        slot.checkout.proxy_ref = proxy_ref
        slot.checkout.site = waiter.site
        slot.checkout.owner = owner
        slot.checkout.acquired_at = now
        lane.in_use += 1
        del queue[waiter]
        self.waiting -= 1
        waits.add(now - waiter.enqueued_at)

    def _get_task_deadline(self, task: SlotState, now: float) -> float:
        config = self.config
        return now + convert_none_to_inf(
            config.connect_timeout if task is OPENING else config.validation_timeout
        )

    def _schedule_task(self, slot: S, task: SlotState, now: float) -> None:
        deadline = self._get_task_deadline(task, now)
        slot.state, slot.started, slot.scheduled_at, slot.deadline = task, False, now, deadline
        if slot in self.idle:
            self.idle.remove(slot)
        if slot not in self.maintenance_slots:
            self.maintenance_slots.append(slot)
        if task is CLOSING:
            self.closes[slot.eviction_reason or "unclean"] += 1
            if self.lanes.total_reserved:
                self._update_lendable_size()
        self.pending_tasks.append(slot)
        self.needs_tick = True

    def _remove(self, slot: S) -> None:
        if slot.state is not CLOSED:
            slot.state = CLOSED
            self.slots.remove(slot)
            self.maintenance_slots.remove(slot)

    def _record_hold(self, slot: S, now: float) -> None:
        lane = slot.checkout.lane
        lane.holds.add(now - slot.checkout.acquired_at)
        if now - slot.checkout.acquired_at > HEALTHY_HOLD:
            lane.history.record_long_hold(
                LongHold(
                    slot.checkout.acquired_at,
                    now,
                    slot.checkout.sql_time,
                    slot.checkout.site,
                    slot.checkout.statement,
                    slot.checkout.transactional,
                )
            )

    def _validate_all(self, lost: S, now: float) -> None:
        """Validate every other slot: the cause of one lost connection often affects them all."""
        for slot in self.slots:
            if slot is not lost:
                slot.last_response_at = -math.inf
                if slot.state is IDLE:
                    self.schedule_validation(slot, now)

    def _get_surplus_reason(self) -> CloseReason | None:
        if self.open_count > self.config.max_size:
            return "resize"
        return (
            "budget" if self.allocation and self.open_count > self.allocation.retain_limit else None
        )

    def _is_needed_for_reserve(self) -> bool:
        """Whether shrinking must wait for a lane above its reserve to release a connection."""
        lanes = self.lanes.values()
        return any(lane.in_use > lane.reserved for lane in lanes) and (
            self.open_count - sum(lane.in_use for lane in lanes)
            <= self.lanes.count_unused_reserve()
        )

    def _evict_surplus(self, now: float) -> None:
        while (
            self.idle
            and (reason := self._get_surplus_reason())
            and not self._is_needed_for_reserve()
        ):
            self.mark_evicted(self.idle[0], reason, now)
        if self._get_surplus_reason():
            self._force_slow_path()
        self.serve_waiters(now)

    def _force_slow_path(self) -> None:
        for slot in self.slots:
            slot.slow_path_at = -math.inf

    def reject_all_waiters(self, reason: RejectionReason) -> None:
        for lane in self.lanes.values():
            while lane.queue:
                self.reject_waiter(lane.head, reason)

    def _is_queue_full(self, lane: LaneState) -> bool:
        """Apply `max_waiting`, excluding waiters that only await a validation or a connect."""
        size = (
            min(self.open_count, self.config.max_size)
            if self.backoff.failure
            else self.config.max_size
        )
        lane_excess = len(lane.queue) - self.lanes.get_available_capacity(lane, size)
        if lane_excess < 0:
            return False
        pool_excess = self.waiting - self.lanes.count_eligible_waiters(size)
        return lane_excess >= convert_none_to_inf(
            lane.max_waiting
        ) or pool_excess >= convert_none_to_inf(self.config.max_waiting)
