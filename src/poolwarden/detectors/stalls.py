"""Measures the time in which this process could not run its holders, and finds what blocked it.

The maintenance timer's lateness is always recorded. While checkouts wait, a sampler thread also
sends a heartbeat to the event loop, reads the loop's stack when the heartbeat is late, and measures
its own wait for the GIL.
"""

import contextlib
import math
import sys
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Collection
from itertools import takewhile
from time import monotonic
from typing import TYPE_CHECKING, Final, NamedTuple

from poolwarden.callsites import activities, requests, stacks
from poolwarden.callsites.execution_graph import ExecutionGraph, get_asyncio
from poolwarden.callsites.resolver import get_module, get_package
from poolwarden.connections.context import PoolContext
from poolwarden.connections.entry import PoolEntry
from poolwarden.core.exhaustion import is_backed_up
from poolwarden.core.slots import IN_USE
from poolwarden.core.statistics import HEALTHY_HOLD, LONGEST_WINDOW, HistogramBuilder
from poolwarden.detectors.statement_counter import start_counting
from poolwarden.diagnosis.stalls import Blocker, Stall
from poolwarden.snapshot import Histogram

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_SAMPLE_INTERVAL: Final = 0.01
_SCAN_INTERVAL: Final = 0.05  # between readings of every thread's CPU time and every checkout
_IDLE_TIMEOUT: Final = 2.0  # the sampler exits after this long without a waiter
_MIN_LOOP_LAG: Final = 0.02  # a heartbeat that is this late marks a blocked event loop
_MIN_THREAD_LAG: Final = 0.1  # a timer that is this late marks a stalled process
_MIN_GIL_WAIT: Final = 0.003  # CPython asks the running thread to release the GIL after 5 ms
_MIN_CPU_SHARE: Final = 0.1  # of one core, below which no thread is considered CPU-bound
_MAX_SAMPLES: Final = 2048  # of each kind: more than the longest diagnosis window produces
_LOOP_MODULES: Final = ("asyncio.events", "asyncio.base_events", "asyncio.runners")


class _Sample(NamedTuple):
    time: float
    weight: float  # seconds that the loop was blocked, or CPU seconds that a thread used
    function: str
    blocker: Blocker | None  # None for work that is not the application's


class StallMonitor:
    def __init__(self, context: PoolContext[PoolEntry]) -> None:
        self.is_sampling = False
        self._context = context
        self._lag = HistogramBuilder()
        self._timer_due_at = math.inf
        self._loop: AbstractEventLoop | None = None
        self._loop_thread: int | None = None
        self._heartbeat_sent_at: float | None = None
        self._intervals: deque[tuple[float, float]] = deque(maxlen=_MAX_SAMPLES)
        self._loop_intervals: deque[tuple[float, float]] = deque(maxlen=_MAX_SAMPLES)
        self._gil_waits: deque[tuple[float, float]] = deque(maxlen=_MAX_SAMPLES)
        self._loop_samples: deque[_Sample] = deque(maxlen=_MAX_SAMPLES)
        self._cpu_samples: deque[_Sample] = deque(maxlen=_MAX_SAMPLES)
        self._decoding_times: deque[tuple[float, float]] = deque(maxlen=_MAX_SAMPLES)
        self._thread_cpu_times: dict[int, float] = {}

    @property
    def _is_async(self) -> bool:
        return hasattr(self._context, "loop")

    # Called by the runtime

    def schedule_timer(self, delay: float) -> float:
        """Record that the maintenance timer is set for `delay` seconds, and return `delay`."""
        self._timer_due_at = monotonic() + delay
        return delay

    def record_wakeup(self, now: float) -> None:
        due_at, self._timer_due_at = self._timer_due_at, math.inf
        if now >= due_at:
            self._lag.add(now - due_at)
            if now - due_at >= _MIN_THREAD_LAG:
                self._intervals.append((due_at, now))

    def get_lag(self) -> Histogram:
        return self._lag.build()

    def record_waiter(self) -> None:
        """Start sampling now, since the event loop may be blocked before maintenance next runs."""
        if not self.is_sampling and self._is_async:
            self.start_sampling()

    def start_sampling(self) -> None:
        """Call from one thread only: the event loop's, or else the maintenance thread."""
        if self.is_sampling:
            return
        with self._context.lock:
            now, lanes = monotonic(), self._context.state_machine.lanes.values()
            # A brief wait for the first connections to open is not worth a thread.
            if not any(lane.in_use or is_backed_up(lane, now) for lane in lanes):
                return
        if self._is_async:
            self._loop, self._loop_thread = get_asyncio().get_running_loop(), threading.get_ident()
        name = f"poolwarden {self._context.name} sampler"
        with contextlib.suppress(RuntimeError):  # the thread limit, or interpreter shutdown
            self.is_sampling = True
            try:
                threading.Thread(target=self._run_sampler, name=name, daemon=True).start()
            except BaseException:
                self.is_sampling = False
                raise

    # Read by a diagnosis

    def get_decoding_times(self) -> dict[float, float]:
        """Return how long the event loop has decoded each checkout's rows, by `acquired_at`."""
        totals: defaultdict[float, float] = defaultdict(float)
        for acquired_at, duration in self._decoding_times.copy():
            totals[acquired_at] += duration
        return totals

    def build_stall(
        self, now: float, window: float, holder_loops: Collection[object]
    ) -> Stall | None:
        """`holder_loops` are the event loops that most holders need in order to continue."""
        start = now - window
        intervals = list(self._intervals.copy())
        loop_sample = None
        if needs_loop := self._is_async or self._loop in holder_loops:
            intervals += self._loop_intervals.copy()
            if (sent_at := self._heartbeat_sent_at) is not None and now - sent_at >= _MIN_LOOP_LAG:
                intervals.append((sent_at, now))
            loop_sample = _find_dominant_sample(self._loop_samples, start)
        merged: list[tuple[float, float]] = []
        for begin, end in sorted(each for each in intervals if each[1] > start):
            if merged and begin <= merged[-1][1]:
                merged[-1] = (merged[-1][0], max(merged[-1][1], end))
            else:
                merged.append((begin, end))
        cpu_sample = _find_dominant_sample(self._cpu_samples, start)
        if cpu_sample and cpu_sample.weight < _MIN_CPU_SHARE * window:
            cpu_sample = None
        waits = [wait for sampled_at, wait in self._gil_waits.copy() if sampled_at > start]
        gil_wait = sum(waits) / len(waits) if waits and cpu_sample else 0.0
        if gil_wait < _MIN_GIL_WAIT:
            gil_wait = 0.0
        if not merged and not gil_wait:
            return None
        # An event loop that waits for the GIL is sampled at arbitrary lines of its own.
        is_on_loop = loop_sample and cpu_sample and loop_sample.function == cpu_sample.function
        gil_sample = cpu_sample if gil_wait and not is_on_loop else None
        sample = gil_sample or loop_sample or cpu_sample
        return Stall(
            intervals=tuple((now - end, now - begin) for begin, end in merged),
            gil_wait=gil_wait if gil_sample else 0.0,
            blocker=sample.blocker if sample else None,
            is_event_loop=needs_loop and sample is loop_sample,
        )

    # The sampler thread

    def _run_sampler(self) -> None:
        state_machine = self._context.state_machine
        waited_at = scanned_at = monotonic()
        process_time = time.process_time()
        try:
            if not self._is_async:  # under ASGI, a blocking pool's holders need the loop too
                self._loop, self._loop_thread = _find_event_loop()
            self._thread_cpu_times = _read_thread_cpu_times()
            while not state_machine.is_closed and monotonic() - waited_at < _IDLE_TIMEOUT:
                now = self._take_sample()
                if state_machine.waiting:
                    waited_at = now
                if now - scanned_at >= _SCAN_INTERVAL:
                    cpu_time = time.process_time() - process_time
                    if cpu_time >= _MIN_CPU_SHARE * (now - scanned_at):
                        self._sample_threads(now)
                    scanned_at, process_time = now, process_time + cpu_time
                    self._count_statements(now)
                    self._discard_samples(now - LONGEST_WINDOW)
        finally:
            self.is_sampling, self._heartbeat_sent_at = False, None

    def _discard_samples(self, cutoff: float) -> None:
        """Otherwise rare stalls would take hours to fill the histories, and look like a leak."""
        for samples in (self._loop_samples, self._cpu_samples, self._gil_waits):
            while samples and samples[0][0] < cutoff:
                samples.popleft()
        for intervals in (self._intervals, self._loop_intervals):
            while intervals and intervals[0][1] < cutoff:
                intervals.popleft()

    def _take_sample(self) -> float:
        """Sleep for one interval, and return the time."""
        started = monotonic()
        if (loop := self._loop) is not None and not loop.is_running():
            self._heartbeat_sent_at = None
        elif loop is not None and self._heartbeat_sent_at is None:
            self._heartbeat_sent_at = started
            with contextlib.suppress(RuntimeError):  # the loop has just been closed
                loop.call_soon_threadsafe(self._receive_heartbeat)
        sleep_started = monotonic()
        time.sleep(_SAMPLE_INTERVAL)
        now = monotonic()
        overshoot = max(now - sleep_started - _SAMPLE_INTERVAL, 0.0)
        self._gil_waits.append((now, overshoot))
        if overshoot >= _MIN_THREAD_LAG:
            self._intervals.append((now - overshoot, now))
        if (sent_at := self._heartbeat_sent_at) is not None:
            self._sample_event_loop(started, now, lag=now - sent_at)
        return now

    def _sample_event_loop(self, started: float, now: float, lag: float) -> None:
        stack = stacks.walk_stack(sys._current_frames().get(self._loop_thread or 0))
        callback = list(takewhile(lambda frame: get_module(frame) not in _LOOP_MODULES, stack))
        if not callback or get_module(callback[0]) == "selectors":
            return
        # A large result arrives in chunks, and decoding one may take less than _MIN_LOOP_LAG.
        if is_decoding := activities.find_call_activity(callback) == "decoding":
            self._loop_intervals.append((started, now))
            for protocol in filter(None, map(activities.get_asyncpg_protocol, callback)):
                self._record_decoding(protocol, now - started)
        if is_decoding or lag >= _MIN_LOOP_LAG:
            self._loop_samples.append(_create_sample(now, now - started, callback))

    def _record_decoding(self, protocol: object, duration: float) -> None:
        for entry in self._context.state_machine.slots.copy():
            if entry.state is IN_USE and getattr(entry.connection.raw, "_protocol", 0) is protocol:
                self._decoding_times.append((entry.checkout.acquired_at, duration))

    def _receive_heartbeat(self) -> None:
        now = monotonic()
        if (sent_at := self._heartbeat_sent_at) is not None and now - sent_at >= _MIN_LOOP_LAG:
            self._loop_intervals.append((sent_at, now))
        self._heartbeat_sent_at = None

    def _sample_threads(self, now: float) -> None:
        previous, self._thread_cpu_times = self._thread_cpu_times, _read_thread_cpu_times()
        # This frame in its own local would be a cycle that keeps every thread's variables alive.
        frames = {
            thread_id: frame
            for thread_id, frame in sys._current_frames().items()
            if frame is not sys._getframe()
        }
        # An event loop does not contend with its own tasks for the GIL.
        excluded = (threading.get_ident(), self._is_async and self._loop_thread)
        for thread_id, cpu_time in self._thread_cpu_times.items():
            used = cpu_time - previous.get(thread_id, 0.0)
            if used < 0.001 or thread_id in excluded:
                continue
            if stack := stacks.walk_stack(frames.get(thread_id)):
                sample = _create_sample(now, used, stack)
                # Running statements is the holders' own work, however much CPU it takes.
                callees = takewhile(lambda frame: not stacks.is_application(frame), stack)
                is_sql = any(map(activities.is_database_library, callees))
                if is_sql and not (sample.blocker and sample.blocker.activity):
                    sample = sample._replace(function="", blocker=None)
                self._cpu_samples.append(sample)

    def _count_statements(self, now: float) -> None:
        context = self._context
        if context.state_machine.waiting:
            with context.lock:
                for entry in context.state_machine.slots:
                    if (
                        entry.state is IN_USE
                        and now - entry.checkout.acquired_at >= HEALTHY_HOLD / 2
                    ):
                        start_counting(entry.checkout)


def _create_sample(now: float, weight: float, stack: stacks.Stack) -> _Sample:
    activity = activities.find_call_activity(stack)
    activity = activity if activity in ("decoding", "logging") else None
    library_frames = (each for each in stack if get_package(each) not in sys.stdlib_module_names)
    application_frame = next(filter(stacks.is_application, stack), None)
    frame = application_frame or next(library_frames, stack[0] if activity else None)
    if frame is None or (get_package(frame) == "poolwarden" and not activity):
        return _Sample(now, weight, "", None)
    position = stacks.format_position(stack) or stacks.format_frame(frame)
    function = f"{frame.f_code.co_filename}:{frame.f_code.co_qualname}"
    request = requests.find_request(stack)
    blocker = Blocker(position, activity, request.label if request else None)
    return _Sample(
        now, weight, activity if activity and not application_frame else function, blocker
    )


def _find_dominant_sample(samples: deque[_Sample], start: float) -> _Sample | None:
    """Merge the samples since `start` of the top function, if it has a third of their weight."""
    recent = [sample for sample in samples.copy() if sample.time > start]
    weights: defaultdict[str, float] = defaultdict(float)
    for sample in recent:
        weights[sample.function] += sample.weight
    function = max(weights, key=weights.__getitem__, default="")
    if not function or weights[function] < sum(weights.values()) / 3:
        return None
    blockers = Counter(sample.blocker for sample in recent if sample.function == function)
    return _Sample(start, weights[function], function, blockers.most_common(1)[0][0])


def _find_event_loop() -> tuple[AbstractEventLoop | None, int | None]:
    """Return a running event loop and its thread, preferring the main thread's."""
    loop_threads = ExecutionGraph(threading.get_ident, list).loop_threads
    main_thread = threading.main_thread().ident
    return max(loop_threads.items(), key=lambda item: item[1] == main_thread, default=(None, None))


def _read_thread_cpu_times() -> dict[int, float]:
    """Return the CPU seconds of each thread by its ID. Only Linux is supported."""
    cpu_times = {}
    for thread in threading.enumerate() if sys.platform == "linux" else ():
        if thread.ident and thread.native_id:
            # The kernel's clock ID for a thread. `time.pthread_getcpuclockid` computes the same,
            # but can crash on a thread that has just exited.
            with contextlib.suppress(OSError):
                cpu_times[thread.ident] = time.clock_gettime(~thread.native_id << 3 | 6)
    return cpu_times
