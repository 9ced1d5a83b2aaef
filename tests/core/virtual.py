"""The simulator's runtime with scripted load, fault injection and a record of every request."""

import math
from dataclasses import dataclass
from random import Random

from poolwarden.config import DEFAULT_LANE, Config, convert_none_to_inf
from poolwarden.core.lanes import RejectionReason, Waiter
from poolwarden.core.slots import CLOSING, OPENING, VALIDATING, ConnectFailure, Slot
from poolwarden.core.state_machine import PoolStateMachine
from poolwarden.tools.simulation.clock import Clock
from poolwarden.tools.simulation.runtime import SimulatedRuntime
from poolwarden.tools.simulation.server import FULL

ROUND_TRIP = 0.0005
UNREACHABLE = ConnectFailure("unreachable", "connection refused")


@dataclass(slots=True, eq=False)
class Request:
    lane: str
    arrived_at: float
    hold: float
    on_done: object
    timeout: float | None  # overrides the lane's
    wait: float = math.inf
    rejection: RejectionReason | None = None

    @property
    def answered_at(self):
        return self.arrived_at + self.wait


def get_percentile(values, quantile):
    values = sorted(values)
    return values[math.ceil(len(values) * quantile) - 1]


class VirtualPool(SimulatedRuntime):
    """A pool that is open at time zero. `min_size` defaults to `max_size`."""

    def __init__(self, max_size, *, seed=1, connect_time=0.005, **options):
        config = Config(**{"min_size": max_size, "max_size": max_size} | options)
        super().__init__(PoolStateMachine(config, Random(seed), Slot), Clock())
        self.random = Random(seed)
        self.connect_time = connect_time
        self.hold_multiplier = 1
        self.stalled_until = -math.inf  # no hold ends before this time
        self.paused_until = -math.inf  # the process is suspended; maintenance resumes first
        self.failure = None  # the result of each connection attempt
        self.attempts_hang = False
        self.server_limit = math.inf
        self.connected = set()
        self.unresponsive = set()
        self.requests, self.attempt_times = [], []
        self.state_machine.needs_tick = True
        self.apply_effects(-0.9)
        self.run_until(0)

    def run_until(self, end):
        self.clock.run_until(end)
        return self

    def call_at(self, time, callback):
        self.clock.schedule(time, self._run_callback, callback)

    def set_at(self, time, **attributes):
        self.call_at(time, lambda _: vars(self).update(attributes))

    def collect_samples(self, measure, start, end, interval=0.01):
        """Return a list that fills with the results of `measure()` as the clock runs."""
        values = []
        for index in range(round((end - start) / interval)):
            self.call_at(start + index * interval, lambda _: values.append(measure()))
        return values

    # Load. `hold` is a number of seconds, or a function that returns one.

    def create_exponential(self, mean):
        return lambda: self.random.expovariate(1 / mean)

    def add_burst(self, time, count, hold, lane=DEFAULT_LANE, timeout=None):
        for _ in range(count):
            self.call_at(time, lambda now: self._send_request(now, hold, lane, timeout=timeout))

    def add_traffic(self, rate, hold, start=0, end=math.inf, lane=DEFAULT_LANE):
        """Add open-loop load with Poisson arrivals."""
        random = Random(f"{self.random.random()}")
        next_at = start + random.expovariate(rate)

        def send_request(now):
            nonlocal next_at
            if now < end:
                self._send_request(now, hold, lane)
                next_at += random.expovariate(rate)
                self.call_at(max(next_at, now), send_request)

        self.call_at(next_at, send_request)

    def add_workers(self, count, hold, *, think=0, retry=0.001, end=math.inf, lane=DEFAULT_LANE):
        """Add closed-loop load. A rejected worker waits `retry`, or its think time if None."""
        draw_think_time = self.create_exponential(think) if think else lambda: 0

        def send_request(now):
            if now < end:
                self._send_request(now, hold, lane, schedule_next)

        def schedule_next(request, now):
            delay = retry if request.rejection and retry is not None else draw_think_time()
            self.call_at(now + delay, send_request)

        for _ in range(count):
            self.call_at(draw_think_time(), send_request)

    # Results. `start` and `end` bound the time at which a request was served or rejected.

    def list_served(self, start=-math.inf, end=math.inf, lane=None):
        return [each for each in self._iter_answered(start, end, lane) if not each.rejection]

    def list_rejected(self, start=-math.inf, end=math.inf, lane=None):
        return [each for each in self._iter_answered(start, end, lane) if each.rejection]

    def get_p99_wait(self, start=-math.inf, end=math.inf, lane=None):
        return get_percentile((each.wait for each in self.list_served(start, end, lane)), 0.99)

    def _iter_answered(self, start, end, lane):
        return (
            request
            for request in self.requests
            if start <= request.answered_at < end and lane in (None, request.lane)
        )

    # Borrowers

    def _run_callback(self, callback, now):
        if now < self.paused_until:
            return self.call_at(self.paused_until + ROUND_TRIP, callback)
        callback(now)
        return self.apply_effects(now)

    def _send_request(self, now, hold, lane_name, on_done=None, timeout=None):
        request = Request(lane_name, now, hold() if callable(hold) else hold, on_done, timeout)
        self.requests.append(request)
        lane = self.state_machine.lanes[lane_name]
        if slot := self.state_machine.try_acquire_slot(lane, now, None, request, request):
            self._hold_slot(slot, now)
        else:
            deadline = now + (timeout or convert_none_to_inf(lane.timeout))
            self.state_machine.enqueue(Waiter(lane, now, deadline, None, request, request), now)

    def _hold_slot(self, slot, now):
        assert slot not in self.unresponsive, "a dead connection was checked out"
        request = slot.checkout.owner
        request.wait = now - request.arrived_at
        self.call_at(
            now + request.hold * self.hold_multiplier, lambda now: self._release_slot(slot, now)
        )

    def _release_slot(self, slot, now):
        if now < self.stalled_until:
            self.call_at(self.stalled_until, lambda now: self._release_slot(slot, now))
            return
        request, slot.last_response_at = slot.checkout.owner, now
        self.state_machine.release_slot(slot, now)
        if request.on_done:
            request.on_done(request, now)

    def handle_assignment(self, waiter, slot, now):
        self._hold_slot(slot, now)

    def handle_rejection(self, waiter, now):
        request = waiter.owner
        request.wait, request.rejection = now - request.arrived_at, waiter.outcome
        if request.on_done:
            request.on_done(request, now)

    # Maintenance

    def handle_tick(self, _, now):
        if now < self.paused_until:
            self.clock.schedule(self.paused_until, self.handle_tick, None)
        else:
            super().handle_tick(None, now)

    def start_task(self, slot, now):
        state_machine = self.state_machine
        if slot.state is OPENING:
            self.attempt_times.append(now)
            if not self.attempts_hang:
                self.call_at(now + self.connect_time, lambda now: self._finish_connect(slot, now))
        elif slot.state is CLOSING:
            self.connected.discard(slot)
            self.call_at(now + ROUND_TRIP, lambda now: state_machine.handle_closed(slot, now))
        elif slot.state is VALIDATING and slot not in self.unresponsive:
            self.call_at(now + ROUND_TRIP, lambda now: state_machine.handle_ready(slot, now))

    def _finish_connect(self, slot, now):
        if failure := self.failure or (len(self.connected) >= self.server_limit and FULL):
            self.state_machine.handle_open_failed(slot, failure, now)
        elif self.state_machine.accept_connection(slot):
            self.connected.add(slot)
            self.state_machine.handle_opened(slot, now)
