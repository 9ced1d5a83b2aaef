"""Load shedding: reject waiters early, but only under sustained overload.

Model. A lane is a queue with arrival rate A and capacity C = connections / mean hold time, both in
checkouts per second. Arrivals are assumed to be Poisson, so a count of n has a standard deviation
of sqrt(n). An open-loop load keeps A however long the queue is. A closed-loop load (a fixed set of
workers) loses one source of arrivals for each waiter, so its queue levels off without help.

Detection. Overload is declared when, for one whole timeout, the queue was never empty and the lane
kept serving; A still exceeds C; and the queue is too long to serve within the timeout. A stall
fails the first condition, and a burst or a closed-loop load fails the second.

Shedding. The queue becomes LIFO, and waiters older than a target delay are rejected. This is
adaptive LIFO with a CoDel-style target, as in Ben Maurer, "Fail at Scale" (ACM Queue, 2015). A
waiter with a longer timeout than the lane's is exempt: it is served when it reaches the head.
Rejections are suspended while the recent arrival rate is below C.

Recovery. Shedding stops on any of three signals:

1. Slack, the cumulative sum of C - A floored at zero (a CUSUM test), becomes significant.
2. Throughput rises well above its level at detection, so the detection no longer applies.
3. A probe finds a closed loop. Workers that retry after a rejection look like open-loop overload,
   so rejections pause periodically. Closed-loop arrivals then fall, and open-loop arrivals do not.
   The queue stays LIFO during a probe, so the requests that are served still wait little.
"""

import math
import operator
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Final, NamedTuple, Protocol

from poolwarden.config import convert_none_to_inf

# Times are in seconds. A constant that ends in _CHECKOUTS is a number of checkouts.

# Detection
_WINDOW_COUNT: Final = 5  # a timeout is split into this many windows, and each must serve a waiter
_MIN_WINDOW: Final = 0.1  # two ticks
_OVERLOAD_RATIO: Final = 1.05  # arrivals exceed service if above served * ratio + margin
_OVERLOAD_MARGIN: Final = 2

# Shedding
_TARGET_QUEUE_DELAY: Final = 0.012  # older waiters are rejected, except the protected newest ones
_MIN_PROTECTED_WAITERS: Final = 2
_MAX_PROTECTED_WAITERS: Final = 8  # bounds the wait of served requests under mild overload
_TARGET_IDLE_PROBABILITY: Final = 0.08  # that a released connection finds no protected waiter
_TIMEOUT_TOLERANCE: Final = 0.001  # absorbs rounding in deadline - enqueued_at
_MIN_RATE_WINDOW: Final = 1.0  # the recent arrival rate is measured over at least this long
_RATE_WINDOW_CHECKOUTS: Final = 100  # and this many checkouts, but at most one timeout

# Recovery
_HOLD_AVERAGE_CHECKOUTS: Final = 30  # the span of the moving average of hold time
_SLACK_Z_SCORE: Final = 5.0  # high, because slack is tested on every tick
_SUFFICIENT_SLACK_CHECKOUTS: Final = 60  # significant however slowly it accumulated
_MIN_SLACK_TIME: Final = 0.3  # less slack than this can be scheduling jitter in a fast lane
_RECOVERY_RATIO: Final = 1.4  # of throughput to its level at detection
_Z_SCORE: Final = 3.5  # for a rise in throughput, and a fall in arrivals during a probe
_PROCESS_PAUSE_THRESHOLD: Final = 0.2  # a longer gap between ticks means the process was suspended
_PAUSE_SETTLE_TIME: Final = 0.1  # for the arrivals and releases that the pause delayed

# Probes
_PROBE_INTERVAL: Final = 1.5
_MIN_STAGE_DURATION: Final = 0.1
_MIN_STAGE_CHECKOUTS: Final = 20
_FULL_PROBE_PERIOD: Final = 10  # every nth probe runs to full length, to find slow closed loops
_FULL_PROBE_LOAD_RATIO: Final = 0.75  # as does one after A / C falls to this fraction of its peak


class LaneCounters(Protocol):
    """The part of a lane that the shedder reads."""

    timeout: float | None
    queued_since: float
    in_use: int
    head_timeout_count: int
    hold_time: float

    @property
    def queue(self) -> Collection[Any]: ...
    @property
    def head(self) -> Any: ...
    @property
    def arrivals(self) -> int: ...
    @property
    def checkouts(self) -> int: ...


class _Sample(NamedTuple):
    """A lane's totals at `time` or, after `subtract`, their increase over `time` seconds."""

    time: float
    arrivals: int
    served: int
    timed_out: int
    hold_time: float

    def subtract(self, earlier: _Sample) -> _Sample:
        return _Sample._make(map(operator.sub, self, earlier, strict=True))

    @property
    def excess_arrivals(self) -> int:
        return self.arrivals - self.served

    @property
    def is_overloaded(self) -> bool:
        return self.arrivals > self.served * _OVERLOAD_RATIO + _OVERLOAD_MARGIN


@dataclass(slots=True, eq=False, repr=False)
class _Probe:
    """A pause in rejections, measured in stages of doubling length.

    The first stage is not evaluated, because workers rejected before it are still retrying.
    """

    baseline: _Sample  # the interval of shedding before the probe
    is_full_length: bool  # if not, it ends at the first stage that looks open-loop
    started_at: float
    stage_start: _Sample
    stage_duration: float
    min_queue_length: float = math.inf
    max_queue_length: int = 0
    previous_stage: _Sample | None = None

    def predict_open_loop_growth(self, stage: _Sample) -> float:
        return self.baseline.arrivals / self.baseline.time * stage.time - stage.served

    def has_arrival_rate_fallen(self, stage: _Sample) -> bool:
        growth = self.predict_open_loop_growth(stage)
        deviation = math.sqrt((growth + stage.served) * (1 + stage.time / self.baseline.time))
        return growth - stage.excess_arrivals > max(_Z_SCORE * deviation, growth / 4)

    def is_queue_steady(self, stage: _Sample) -> bool:
        """Whether the queue length varied much less than it does under Poisson arrivals."""
        spread = self.max_queue_length - self.min_queue_length
        return stage.served >= _MIN_STAGE_CHECKOUTS and spread <= math.sqrt(stage.served) / 2 - 2

    def will_queue_stabilize(self, stage: _Sample, headroom: float) -> bool:
        """Whether A, extrapolated linearly in queue length, meets C within `headroom` waiters."""
        previous = self.previous_stage
        assert previous is not None
        rate_drop = previous.arrivals / previous.time - stage.arrivals / stage.time
        queue_growth = max(previous.excess_arrivals + stage.excess_arrivals, 1) / 2
        projected_drop = rate_drop / queue_growth * (headroom + stage.excess_arrivals / 2)
        return projected_drop >= stage.excess_arrivals / stage.time


class Shedder:
    def __init__(self, *, enabled: bool) -> None:
        self.enabled = enabled
        self.active = False
        # The start of the current detection window or, while active, of the time between probes.
        self._interval_start: _Sample | None = None
        self._windows: deque[_Sample] = deque(maxlen=_WINDOW_COUNT)

        # The rest is valid only while active.
        self._timeout = 0.0  # the timeout for which overload was detected
        self._overloaded_since = 0.0
        self._max_sheddable_timeout = 0.0
        self._recent_samples: deque[_Sample] = deque()  # one for each tick in the rate window
        self._is_below_capacity = False
        self._settled_at = -math.inf
        self._connection_count = 1  # that the lane gets while it has waiters
        self._mean_hold_time = 1.0
        self._slack = 0.0  # in checkouts
        self._slack_since = 0.0  # when slack was last zero
        self._protected_waiter_count = _MAX_PROTECTED_WAITERS
        self._detected_throughput = 0.0
        self._peak_load = 0.0  # of A / C; zero until the first probe
        self._probe: _Probe | None = None
        self._probe_count = 0

    def is_sheddable(self, waiter: Any) -> bool:
        """Whether shedding may reject `waiter` or serve newer waiters first. Requires `active`."""
        return bool(waiter.timeout <= self._max_sheddable_timeout)

    def should_shed_head(self, lane: LaneCounters, now: float) -> bool:
        """Whether to reject the oldest waiter. Requires `active`."""
        if self._probe or self._is_below_capacity:
            return False
        if len(lane.queue) <= self._protected_waiter_count:
            return False
        head = lane.head
        return now - head.enqueued_at > _TARGET_QUEUE_DELAY and self.is_sheddable(head)

    def observe(self, lane: LaneCounters, now: float, *, is_growing: bool) -> None:
        """Update the state from the counters of `lane`. Called on every tick."""
        sample = _Sample(
            now, lane.arrivals, lane.checkouts, lane.head_timeout_count, lane.hold_time
        )
        if self.active:
            if not self._is_settling_after_pause(now):
                self._detect_recovery(lane, sample)
        elif self.enabled and lane.queue and not is_growing:
            self._detect_overload(lane, sample)
        else:
            self._interval_start = None
        if self.active:
            # If callers with short timeouts triggered detection, those with the lane's timeout
            # are exempt until the overload has lasted that long.
            covered_timeout = min(convert_none_to_inf(lane.timeout), now - self._overloaded_since)
            self._max_sheddable_timeout = max(self._timeout, covered_timeout) + _TIMEOUT_TOLERANCE

    @property
    def _capacity(self) -> float:
        return self._connection_count / self._mean_hold_time

    @property
    def _max_probe_duration(self) -> float:
        """Half the timeout, so that waiters queued during a probe can still be served after it."""
        return self._timeout / 2

    # Detection

    def _detect_overload(self, lane: LaneCounters, sample: _Sample) -> None:
        if self._interval_start is None or self._interval_start.time < lane.queued_since:
            self._interval_start = sample
            self._windows.clear()
        timeout, windows = lane.head.timeout, self._windows
        latest = sample.subtract(self._interval_start)
        if latest.time < max(timeout / _WINDOW_COUNT, _MIN_WINDOW):
            return
        self._interval_start = sample
        windows.append(latest)
        duration = sum(window.time for window in windows)
        if len(windows) < _WINDOW_COUNT or duration < timeout - _TIMEOUT_TOLERANCE:
            return
        rates = [window.served / window.time for window in windows]
        is_queue_too_long = latest.timed_out or len(lane.queue) > max(rates) * timeout
        if all(rates) and latest.is_overloaded and is_queue_too_long:
            self._timeout, self._overloaded_since = timeout, sample.time - duration
            self._recent_samples, self._is_below_capacity = deque([sample]), False
            self._detected_throughput = sum(rates) / _WINDOW_COUNT
            self._connection_count = max(lane.in_use, 1)
            self._mean_hold_time = self._connection_count / self._detected_throughput
            self._slack, self._slack_since = 0.0, sample.time
            self._probe, self._probe_count, self._peak_load = None, 0, 0.0
            self._update_protected_waiter_count(latest.arrivals / latest.served)
            self.active = True

    def _update_protected_waiter_count(self, load: float) -> None:
        """Solve an M/M/1/K queue at `load` for the K that meets `_TARGET_IDLE_PROBABILITY`."""
        excess = max(load - 1, 0.01)
        count = math.ceil(math.log1p(excess / _TARGET_IDLE_PROBABILITY) / math.log1p(excess) - 1)
        self._protected_waiter_count = min(
            max(count, _MIN_PROTECTED_WAITERS), _MAX_PROTECTED_WAITERS
        )

    # Recovery

    def _is_settling_after_pause(self, now: float) -> bool:
        """Whether to skip this tick: a process pause looks like slack until its backlog is seen."""
        if self._settled_at <= self._recent_samples[-1].time < now - _PROCESS_PAUSE_THRESHOLD:
            self._settled_at = now + _PAUSE_SETTLE_TIME
        return now < self._settled_at

    def _detect_recovery(self, lane: LaneCounters, sample: _Sample) -> None:
        assert self._interval_start is not None
        self._update_slack(lane, sample)
        self._update_arrival_rate(sample)
        if self._is_slack_significant(sample.time):
            self._stop_shedding()
        elif self._probe is not None:
            self._evaluate_probe(self._probe, len(lane.queue), sample)
        elif (interval := sample.subtract(self._interval_start)).time >= _PROBE_INTERVAL:
            expected = self._detected_throughput * interval.time
            deviation = math.sqrt(expected * (1 + interval.time / self._timeout))
            if interval.served >= max(expected * _RECOVERY_RATIO, expected + _Z_SCORE * deviation):
                self._stop_shedding()
            elif self._has_load_just_fallen(interval, sample):
                self._interval_start = sample  # a probe would take that fall for its own effect
            else:
                self._start_probe(interval, sample)

    def _has_load_just_fallen(self, interval: _Sample, sample: _Sample) -> bool:
        """Whether arrivals in the last quarter of `interval` were significantly below its mean."""
        cutoff = sample.time - interval.time / 4
        recent = sample.subtract(next(s for s in self._recent_samples if s.time >= cutoff))
        expected = interval.arrivals / interval.time * recent.time
        return expected - recent.arrivals > _Z_SCORE * math.sqrt(expected)

    def _update_slack(self, lane: LaneCounters, sample: _Sample) -> None:
        delta = sample.subtract(self._recent_samples[-1])
        if lane.queue:
            self._connection_count = max(lane.in_use, 1)
        error = delta.hold_time - delta.served * self._mean_hold_time
        self._mean_hold_time = max(
            self._mean_hold_time + error / max(delta.served, _HOLD_AVERAGE_CHECKOUTS), 1e-6
        )
        idle_time = self._connection_count * delta.time - delta.hold_time
        self._slack += idle_time / self._mean_hold_time - delta.excess_arrivals
        if self._slack <= 0:
            self._slack, self._slack_since = 0.0, sample.time

    def _is_slack_significant(self, now: float) -> bool:
        deviation = math.sqrt(self._capacity * (now - self._slack_since))
        threshold = min(_SLACK_Z_SCORE * deviation, _SUFFICIENT_SLACK_CHECKOUTS)
        return self._slack > max(threshold, _MIN_SLACK_TIME * self._capacity)

    def _update_arrival_rate(self, sample: _Sample) -> None:
        samples = self._recent_samples
        samples.append(sample)
        window = min(max(_MIN_RATE_WINDOW, _RATE_WINDOW_CHECKOUTS / self._capacity), self._timeout)
        while sample.time - samples[1].time >= window and len(samples) > 2:
            samples.popleft()
        recent = sample.subtract(samples[0])
        self._is_below_capacity = (
            recent.time >= window and recent.arrivals <= self._capacity * recent.time
        )

    def _stop_shedding(self) -> None:
        self.active, self._interval_start = False, None

    # Probes

    def _start_probe(self, baseline: _Sample, sample: _Sample) -> None:
        arrival_rate = baseline.arrivals / baseline.time
        load = arrival_rate / self._capacity
        self._update_protected_waiter_count(load)
        self._probe_count += 1
        peak_load = self._peak_load or arrival_rate / self._detected_throughput
        is_full_length = (
            load < peak_load * _FULL_PROBE_LOAD_RATIO or self._probe_count % _FULL_PROBE_PERIOD == 0
        )
        self._peak_load = load if is_full_length else max(peak_load, load)
        duration = max(_MIN_STAGE_DURATION, _MIN_STAGE_CHECKOUTS / self._capacity)
        duration = min(duration, self._max_probe_duration / 2)
        self._probe = _Probe(baseline, is_full_length, sample.time, sample, duration)

    def _evaluate_probe(self, probe: _Probe, queue_length: int, sample: _Sample) -> None:
        probe.min_queue_length = min(probe.min_queue_length, queue_length)
        probe.max_queue_length = max(probe.max_queue_length, queue_length)
        stage = sample.subtract(probe.stage_start)
        if stage.time < probe.stage_duration:
            return None
        elapsed = sample.time - probe.started_at
        remaining = self._max_probe_duration - elapsed
        if probe.previous_stage is not None:
            # Waiters that the queue can still gain and serve within the timeout.
            headroom = max(self._capacity, stage.served / stage.time) * self._timeout - queue_length
            has_fallen = probe.has_arrival_rate_fallen(stage)
            is_open_loop = not has_fallen and stage.excess_arrivals >= max(
                probe.predict_open_loop_growth(stage) / 2, 1
            )
            if headroom < 0 or (is_open_loop and not probe.is_full_length):
                return self._resume_rejections(sample)
            if has_fallen and not stage.is_overloaded:
                return self._stop_shedding()
            if remaining <= 0:
                is_closed_loop = probe.is_queue_steady(stage) or (
                    has_fallen and probe.will_queue_stabilize(stage, headroom)
                )
                return self._stop_shedding() if is_closed_loop else self._resume_rejections(sample)
        probe.previous_stage, probe.stage_start = stage, sample
        probe.stage_duration = (
            elapsed if remaining >= 2 * elapsed else max(remaining, _MIN_STAGE_DURATION)
        )
        probe.min_queue_length = probe.max_queue_length = queue_length
        return None

    def _resume_rejections(self, sample: _Sample) -> None:
        self._probe, self._interval_start = None, sample
