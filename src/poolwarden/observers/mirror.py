"""A pool whose state is a copy of a library's pool. It has no connections and decides nothing."""

import asyncio
import contextlib
import functools
import logging
import math
import weakref
from _thread import RLock
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any, Final, NamedTuple, NoReturn

from poolwarden.base_pool import BasePool, Borrower
from poolwarden.config import DEFAULT_LANE, Config, convert_none_to_inf
from poolwarden.connections.coroutines import run_sync
from poolwarden.connections.entry import PoolEntry
from poolwarden.connections.factory import ConnectionFactory
from poolwarden.connections.server_state import ServerState
from poolwarden.core.lanes import RejectionReason, Waiter
from poolwarden.core.slots import IDLE, IN_USE
from poolwarden.core.state_machine import BUSY_TICK, PoolStateMachine
from poolwarden.core.statistics import HEALTHY_HOLD
from poolwarden.detectors.leaks import LeakDetector
from poolwarden.drivers.registry import classify_connect_error
from poolwarden.errors import DiagnosedError, PoolError
from poolwarden.observers.call_sites import RouteCache
from poolwarden.observers.holds import Hold
from poolwarden.runtime.threaded import ThreadRuntime
from poolwarden.snapshot import BUCKETS
from poolwarden.sql.effects import Grammar
from poolwarden.sql.lexer import DialectName
from poolwarden.text import make_printable

UNLIMITED_SIZE: Final = 100_000
_IDLE_TICK: Final = 0.25
_FIRST_BUCKET: Final = BUCKETS[0]
_MAX_NEW_HOLDS: Final = 100_000  # reached only if the maintenance thread does not run


class Sizes(NamedTuple):
    min_size: int
    max_size: int
    idle_count: int


def _reject_operation(*args: Any, **kwargs: Any) -> NoReturn:
    raise PoolError("this pool only observes a library's pool; use that pool instead")


@dataclass(frozen=True, kw_only=True)
class _MirrorFactory(ConnectionFactory):
    read_sizes: Callable[[], Sizes | None]  # None once the library's pool is closed
    dialect_name: DialectName
    is_async: bool


class _LeakReporter(LeakDetector):
    def _check_entries(self, entries: list[PoolEntry], now: float, *, can_collect: bool) -> None:
        # A forced garbage collection would run the application's finalizers.
        super()._check_entries(entries, now, can_collect=False)


class _RefreshingLock:
    """An `RLock` whose outermost acquisition calls `refresh`. Every reader of a pool takes it."""

    def __init__(self, refresh: Callable[[], None]) -> None:
        lock: Any = RLock()
        self._lock, self._refresh = lock, refresh
        self.release, self._is_owned = lock.release, lock._is_owned

    def acquire(self) -> None:
        is_outermost = not self._is_owned()
        self._lock.acquire()
        try:
            if is_outermost:
                self._refresh()
        except BaseException:
            self.release()
            raise

    __enter__ = acquire

    def __exit__(self, *exception_info: object) -> None:
        self.release()


class MirrorRuntime(ThreadRuntime):
    """Its maintenance loop is a thread for an asyncio pool too, so the program sees no new task."""

    def __init__(self, config: Config, factory: Any, name: str) -> None:
        super().__init__(config, factory, name)
        self.route_cache = RouteCache()
        self.new_holds: deque[Hold] = deque(maxlen=_MAX_NEW_HOLDS)  # not yet in `state_machine`
        self.lock = _RefreshingLock(self._apply_new_holds)
        self._read_sizes = factory.read_sizes
        self.lane = self.state_machine.lanes[DEFAULT_LANE]
        self._leak_detector = _LeakReporter(self)
        self._is_async = factory.is_async
        if self._is_async:
            self.get_current_owner = asyncio.current_task
        # Redaction needs only the dialect's name. `dialect` stays None, which rules out a probe.
        grammar = Grammar(dialect=factory.dialect_name, harmless=None, special=lambda *_: None)
        self.server = ServerState(config, name, grammar)

    def start(self) -> None:
        with contextlib.suppress(RuntimeError):  # the thread limit, or interpreter shutdown
            super().start()
        if self._is_async:  # under gevent, `super().start()` has replaced it
            self.get_current_owner = asyncio.current_task

    # Events of the library's pool

    def record_wait(self, hold: Hold, timeout: float | None) -> None:
        """Queue a request that finds no idle connection. It ends in a checkout or a failure."""
        if not self.started:
            self.start()
        state_machine, lane, now = self.state_machine, self.lane, hold.requested_at
        deadline = now + convert_none_to_inf(timeout)
        hold.waiter = waiter = Waiter[PoolEntry](lane, now, deadline, hold.site, hold.owner)
        with self.lock:
            if not lane.queue:
                lane.queued_since = now
                state_machine.record_sample(lane, now)
                if state_machine.tick_at > now + BUSY_TICK:
                    self.wake_maintenance(None)
            lane.queue[waiter] = None
            self.waiter_of[hold.owner] = waiter
            state_machine.waiting += 1

    def record_served_request(self, hold: Hold) -> None:
        if not self.started:
            self.start()
        with self.lock:
            if hold.waiter is not None:
                del self.lane.queue[hold.waiter]
                self.waiter_of.pop(hold.owner, None)
                self.state_machine.waiting -= 1
                hold.waiter = None
            self.new_holds.append(hold)

    def release_hold(self, hold: Hold) -> None:
        if self.lock._is_owned():  # a finalizer has interrupted a reader or another event
            self.defer_call(functools.partial(self.release_hold, hold))
            return
        with self.lock:
            self._release_entry(hold)

    def record_failure(
        self,
        hold: Hold,
        timeout: float | None,
        error: BaseException,
        reason: RejectionReason | None,
    ) -> None:
        """If the pool rejected the request for `reason`, add the diagnosis to `error` as a note."""
        if hold.waiter is None:
            self.record_wait(hold, timeout)
        waiter = hold.waiter
        waiter.outcome = reason or RejectionReason.CANCELLED
        with self.lock:
            del self.lane.queue[waiter]
            self.state_machine.waiting -= 1
            self.lane.rejected_count += 1
        try:
            if reason is not None:
                self._copy_sizes()
                explanation = run_sync(self.exhaustion_detector.build_checkout_error(waiter))
                assert isinstance(explanation, DiagnosedError)
                error.add_note(f"poolwarden: {explanation}")
                vars(error)["diagnosis"] = explanation.diagnosis
        except Exception:  # the program must get the library's own error
            self.log(logging.ERROR, "could not diagnose a timeout", exc_info=True)
        finally:
            self.waiter_of.pop(waiter.owner, None)

    @contextlib.contextmanager
    def record_connect(self) -> Iterator[None]:
        """Surrounds one connection attempt."""
        if not self.started:
            self.start()
        state_machine, entry = self.state_machine, self._create_entry()
        with self.lock:
            entry.scheduled_at = now = monotonic()
            state_machine.backoff.record_attempt(now)
            state_machine.slots.append(entry)
            state_machine.maintenance_slots.append(entry)
        try:
            yield
        except Exception as error:
            state_machine.backoff.record_failure(replace(classify_connect_error(error), error=None))
            raise
        else:
            state_machine.backoff.record_success()
            state_machine.connects.add(monotonic() - now)
        finally:
            with self.lock:
                state_machine.slots.remove(entry)
                state_machine.maintenance_slots.remove(entry)

    # Under the lock

    def _apply_new_holds(self) -> None:
        lane, new_holds = self.lane, self.new_holds
        for _ in range(len(new_holds)):
            hold = new_holds.popleft()
            # A snapshot counts the waits and holds that these histograms lack in the first bucket.
            if (wait_time := hold.acquired_at - hold.requested_at) > _FIRST_BUCKET:
                lane.waits.add(wait_time)
            if not 0 <= (hold_time := hold.released_at - hold.acquired_at) <= HEALTHY_HOLD:
                self._assign_entry(hold)
                continue
            # The totals of `release_slot`, without the cost of an entry (benchmark: observe).
            if hold_time > _FIRST_BUCKET:
                lane.holds.add(hold_time)
            lane.sql_time += hold.sql_time
            lane.hold_time += hold_time
            lane.released_count += 1

    def _assign_entry(self, hold: Hold) -> None:
        idle = self.state_machine.idle
        entry: Any = idle.pop() if idle else self._add_entry()
        hold.proxy_ref, hold.reported, hold.transactional = weakref.ref(hold), -math.inf, False
        entry.checkout = entry.connection = hold
        entry.state, hold.entry = IN_USE, entry
        self.lane.in_use += 1
        if hold.released_at:
            self._release_entry(hold)

    def _release_entry(self, hold: Hold) -> None:
        state_machine, entry = self.state_machine, hold.entry
        if entry is None:
            return
        # The library chooses the next holder, so the state machine must see no waiter.
        hold.entry, waiter_count, state_machine.waiting = None, state_machine.waiting, 0
        try:
            PoolStateMachine.release_slot(state_machine, entry, hold.released_at)
        finally:
            state_machine.waiting = waiter_count

    # Maintenance

    @property
    def finished(self) -> bool:
        return self.state_machine.is_closed

    def begin_shutdown(self) -> None:
        self.state_machine.is_closed = True
        self.wake_maintenance(None)

    def detach_after_fork(self) -> None:
        """The child may release one of the parent's checkouts, and the lock may be held."""
        self.lock = _RefreshingLock(self._apply_new_holds)

    def step(self) -> float:
        state_machine = self.state_machine
        try:
            while self._deferred_calls:
                self._deferred_calls.popleft()()
            self._copy_sizes()
            with self.lock:
                now = monotonic()
                state_machine.record_sample(self.lane, now)
                entries = [entry for entry in state_machine.slots if entry.state is IN_USE]
            self._leak_detector.run_checks(entries, now)
            self.exhaustion_detector.check_health(now)
        except Exception:
            if monotonic() >= self._failed_at + 10:
                self._failed_at = monotonic()
                self.log(logging.ERROR, "observation failed, and will continue", exc_info=True)
        delay = BUSY_TICK if state_machine.waiting else _IDLE_TICK
        state_machine.tick_at = monotonic() + delay
        return self.exhaustion_detector.stall_monitor.schedule_timer(delay)

    def _copy_sizes(self) -> None:
        if (sizes := self._read_sizes()) is None:
            self.begin_shutdown()
            return
        state_machine = self.state_machine
        with self.lock:
            if (state_machine.config.min_size, state_machine.config.max_size) != sizes[:2]:
                state_machine.config = replace(
                    state_machine.config, min_size=sizes.min_size, max_size=sizes.max_size
                )
            idle_count = max(min(sizes.idle_count, sizes.max_size - self.lane.in_use), 0)
            while len(state_machine.idle) > idle_count:
                state_machine.slots.remove(state_machine.idle.pop(0))
            while len(state_machine.idle) < idle_count:
                state_machine.idle.insert(0, self._add_entry())

    def _add_entry(self) -> PoolEntry:
        entry = self._create_entry()
        entry.state = IDLE
        self.state_machine.slots.append(entry)
        return entry


class MirrorPool(BasePool[Borrower]):
    """Makes a `MirrorRuntime` visible to `pools()`, and so to the exporters and `watch`."""

    _is_async = False
    _runtime: MirrorRuntime
    resize = _create_view = _reject_operation

    def __init__[P](
        self,
        pool: P,
        read_sizes: Callable[[P], Sizes | None],
        *,
        name: str,
        dialect_name: DialectName,
        is_async: bool,
    ) -> None:
        pool_ref = weakref.ref(pool)  # the maintenance loop keeps the factory alive
        factory = _MirrorFactory(
            name=make_printable(name),
            connect=_reject_operation,
            classify_connect_error=classify_connect_error,
            framework_managed=True,
            can_multiplex=False,
            read_sizes=lambda: None if (alive := pool_ref()) is None else read_sizes(alive),
            dialect_name=dialect_name,
            is_async=is_async,
        )
        sizes = read_sizes(pool) or Sizes(0, 1, 0)
        super().__init__(factory, {"min_size": sizes.min_size, "max_size": sizes.max_size})

    def _create_runtime(self, config: Config, source: ConnectionFactory, name: str) -> Any:
        return MirrorRuntime(config, source, name)


def get_mirror[P](pool: P, create_mirror: Callable[[P], MirrorPool]) -> MirrorRuntime:
    """Return the runtime that mirrors `pool`, which keeps its mirror in an attribute."""
    try:
        return pool._pw_mirror._runtime  # type: ignore[attr-defined,no-any-return]
    except AttributeError:
        mirror: MirrorPool = vars(pool).setdefault("_pw_mirror", create_mirror(pool))
        return mirror._runtime


def close_mirror(pool: object) -> None:
    """A later `get_mirror` creates a new one."""
    if mirror := vars(pool).pop("_pw_mirror", None):
        mirror._runtime.begin_shutdown()
