"""The runtime's logic for threads and asyncio: lock, call the state machine, unlock, do the I/O."""

import abc
import contextlib
import functools
import logging
import math
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from time import monotonic
from typing import Any, Final

from poolwarden.callsites.resolver import CallSite
from poolwarden.config import Config, Unset, convert_none_to_inf
from poolwarden.connections.checkout import Checkout
from poolwarden.connections.context import PoolContext
from poolwarden.connections.coroutines import Procedure
from poolwarden.connections.entry import PoolEntry
from poolwarden.connections.factory import ConnectionFactory
from poolwarden.core import maintenance
from poolwarden.core.lanes import LaneState, RejectionReason, Waiter
from poolwarden.core.slots import CLOSED, CLOSING, DETACHED, IN_USE, RESETTING, CloseReason
from poolwarden.detectors.deadlock import DeadlockDetector
from poolwarden.detectors.exhaustion import ExhaustionDetector
from poolwarden.detectors.hung_statements import HungStatementDetector
from poolwarden.detectors.leaks import LeakDetector
from poolwarden.detectors.max_hold import end_overdue_holds
from poolwarden.detectors.server_probe import ServerProbe
from poolwarden.errors import DiagnosedError, PoolClosed, PoolError
from poolwarden.lifecycle import dispatch
from poolwarden.lifecycle.catalog import CatalogScanner
from poolwarden.lifecycle.reset import try_reset_without_waiting
from poolwarden.runtime.listeners import attach_listeners
from poolwarden.runtime.multiplexer import Multiplexer
from poolwarden.runtime.tracing import record_wait

# For exporters. The maintenance loop calls these when a pool starts in a process or event loop.
on_start: Final[list[Callable[[], object]]] = []


# Those that a pool has left behind too: a fork must disown their connections as well.
RUNTIMES: Final[weakref.WeakSet[PoolRuntime]] = weakref.WeakSet()


# Entered while a reattachment waits. It blocks a thread that its framework did not expect to block.
reattach_wait_scope: Final[ContextVar[Callable[[], AbstractContextManager[object]] | None]] = (
    ContextVar("reattach_wait_scope", default=None)
)


def _announce_start() -> None:
    for listener in on_start.copy():
        listener()


class CheckoutToken:
    """Stands for the proxy of a checkout that has none, so that a dropped one is detected."""

    __slots__ = ("__weakref__",)


class PoolRuntime(PoolContext[PoolEntry]):
    # Errors that are never raised inside a transition. A signal handler may raise any other.
    expected_errors: tuple[type[BaseException], ...] = (PoolError,)

    cancellation_errors: tuple[type[BaseException], ...] = ()

    def __init__(self, config: Config, source: ConnectionFactory, name: str) -> None:
        super().__init__(config, source, name)
        self.proxy_class = CheckoutToken
        self.on_checkout = config.on_checkout
        self.checkout_class = Checkout
        self.multiplexer: Multiplexer = Multiplexer(self, self)
        self.server_probe = ServerProbe(self)
        self.exhaustion_detector = ExhaustionDetector(self, self.server_probe)
        self._deadlock_detector = DeadlockDetector(self)
        self._leak_detector = LeakDetector(self)
        self._hung_statement_detector = HungStatementDetector(self, self.server_probe)
        self._catalog_scanner = CatalogScanner(self)
        self._deferred_calls.append(_announce_start)
        self._failed_at = -math.inf
        self._may_have_lost_tasks = False  # a slot may be `started` with no task running
        attach_listeners(self)
        RUNTIMES.add(self)

    # What differs between the runtimes

    @abc.abstractmethod
    def start(self) -> None:
        """Start the maintenance loop, which calls `step` until `finished`."""

    @abc.abstractmethod
    def create_wakeup(self) -> Any: ...

    @abc.abstractmethod
    def wait(self, waiter: Waiter[PoolEntry]) -> Any:
        """Return an awaitable that ends once `waiter.wakeup` is signalled."""

    async def find_writable_server(self) -> bool:
        return await self.server_probe.find_writable_server()

    # Borrowing

    async def checkout(
        self,
        lane: LaneState,
        site: CallSite,
        proxy: object,
        timeout: float | None,
        statement_timeout: float | Unset | None,
        entry: PoolEntry | None = None,
        *,
        is_reattach: bool = False,
    ) -> PoolEntry:
        """Return a checked-out entry that is ready for use, waiting if necessary."""
        if not self.started and not self.state_machine.is_closed:
            self.start()
        since = monotonic()
        deadline = since + convert_none_to_inf(timeout)
        is_retry = False
        while True:
            if entry is None:
                waiter: Waiter[PoolEntry] = Waiter(
                    lane, since, deadline, site, self.get_current_owner()
                )
                waiter.proxy_ref, waiter.wakeup = (
                    weakref.ref(proxy, self.wake_maintenance),
                    self.create_wakeup(),
                )
                waiter.is_reattach = is_reattach
                try:
                    if self._enqueue(waiter, first=is_retry):
                        self.exhaustion_detector.stall_monitor.record_waiter()
                        if is_reattach and (wait_scope := reattach_wait_scope.get()):
                            with wait_scope():
                                await self.wait(waiter)
                        else:
                            await self.wait(waiter)
                        if isinstance(waiter.outcome, PoolEntry):
                            record_wait(self.name, waiter, None)
                    if not isinstance(waiter.outcome, PoolEntry):
                        raise await self._build_rejection_error(waiter)
                except BaseException as error:
                    if waiter.outcome is None:
                        self.apply_transition(self.state_machine.cancel, waiter)
                    record_wait(self.name, waiter, error)
                    raise
                finally:
                    self.waiter_of.pop(waiter.owner, None)
                    # The core may keep the waiter a while. A task keeps what it raised, and a
                    # weak reference would wake the maintenance loop when its proxy is collected.
                    waiter.owner = waiter.wakeup = None
                    if waiter.outcome is not None:
                        waiter.proxy_ref = None
                    else:  # its cancellation was interrupted; `proxy_ref` covers a second failure
                        self.recover()
                        self.apply_transition(self.state_machine.cancel, waiter)
                entry = waiter.outcome
            connection = entry.connection
            if connection.poll(0):
                self.apply_transition(self.state_machine.return_for_validation, entry)
            elif (
                connection.timeout_override == statement_timeout
                or await dispatch.apply_statement_timeout(entry, statement_timeout)
            ):
                return entry
            entry, is_retry = None, True

    def abort_checkout(self, proxy: object, error: BaseException) -> None:
        """Reclaim any entry of `proxy`, whose checkout was interrupted at an unknown point."""
        if not isinstance(error, self.expected_errors):
            self.recover()
        for entry in self.state_machine.slots.copy():
            if (proxy_ref := entry.checkout.proxy_ref) is not None and proxy_ref() is proxy:
                self.reclaim_entry(entry)

    def release_checkout(
        self, checkout: Checkout, error: BaseException | None, is_attached: bool = False
    ) -> Procedure[None] | None:
        if checkout.binding and not is_attached:
            return self.multiplexer.release(checkout, error)
        entry, proxy_ref = checkout.entry, checkout.proxy_ref
        try:
            lock = self.lock
            if lock._is_owned():  # a finalizer has interrupted the pool's own code
                self.defer_call(functools.partial(self._reclaim_if_held, entry, proxy_ref))
                return None
            if checkout.statement is not None or checkout.dirty_flags or checkout.active_call_count:
                if (
                    checkout.dirty_flags
                    or checkout.active_call_count
                    or checkout.transaction_depth
                    or checkout.connection.get_status()
                    or (checkout.has_written and not try_reset_without_waiting(checkout))
                ):
                    return self._begin_reset(entry, error)
                checkout.transaction_effects, checkout.timeout_changed = 0, False
            state_machine = self.state_machine
            with lock:
                if entry.connection.has_pending_replies:
                    state_machine.release_pipelined_slot(entry, monotonic())
                else:
                    state_machine.release_slot(entry, monotonic())
                if state_machine.completed_waiters or state_machine.needs_tick:
                    self._flush()
        except BaseException:
            self.recover()
            self._reclaim_if_held(entry, proxy_ref)
            raise
        return None

    def _begin_reset(self, entry: PoolEntry, error: BaseException | None) -> Procedure[None] | None:
        if error is None or isinstance(error, Exception):
            return dispatch.reset_and_release(entry, quietly=error is not None)
        # The holder was cancelled, and may be again, so the reset runs in the background.
        self.reclaim_entry(entry)
        # A generator that is being closed cannot wait.
        return None if isinstance(error, GeneratorExit) else self._wait_for_reset(entry)

    async def _wait_for_reset(self, entry: PoolEntry) -> None:
        """Wait until a cancelled holder's transaction is rolled back and its locks are free."""
        timeout = min(convert_none_to_inf(self.state_machine.config.validation_timeout), 5.0)
        deadline = monotonic() + timeout
        while entry.state in (RESETTING, CLOSING) and monotonic() < deadline:
            # The first cancellation is already propagating. anyio repeats it at every await.
            with contextlib.suppress(*self.cancellation_errors):
                await self.sleep(0.0005)

    def _reclaim_if_held(self, entry: PoolEntry, proxy_ref: object) -> None:
        with self.lock:
            if entry.checkout.proxy_ref is proxy_ref:
                self.reclaim_entry(entry)

    def reclaim_entry(self, entry: PoolEntry) -> None:
        """End a checkout from outside its holder's flow. A reset runs in the background."""
        with self.lock:
            if entry.state is DETACHED:
                if hasattr(proxy := entry.checkout.proxy_ref(), "_pw_checkout"):
                    proxy._pw_checkout = None
                self.apply_transition(self.state_machine.release_detached, entry)
            if entry.state is not IN_USE:
                return
            if (proxy := entry.checkout.proxy_ref()) is None:
                # The collector clears weak references before it runs finalizers, and one of
                # those may still use the proxy, so the connection cannot be reused.
                entry.connection.abort_reason = "closed the connection, which had been dropped"
                self.state_machine.discard(entry, "unclean", monotonic())
            else:
                if hasattr(proxy, "_pw_checkout"):
                    proxy._pw_checkout = None
                used = (
                    entry.checkout.statement is not None
                    or entry.checkout.dirty_flags
                    or entry.checkout.active_call_count
                )
                self.state_machine.release_slot(entry, monotonic(), RESETTING if used else None)
            self._flush()

    def _enqueue(self, waiter: Waiter[PoolEntry], *, first: bool) -> bool:
        """Return whether it must wait. Without the GIL, an outcome may precede its checkout."""
        state_machine = self.state_machine
        with self.lock:
            waiter_of = self.waiter_of
            waiter_of[waiter.owner] = waiter
            state_machine.enqueue(waiter, monotonic(), first=first)
            if state_machine.completed_waiters or state_machine.needs_tick:
                self._flush()
            if waiter.outcome is not None:
                return False
            blocked_holders = self._deadlock_detector.find_blocked_holders(waiter)
        if blocked_holders:
            self._deadlock_detector.break_if_proven(waiter, blocked_holders)
        return True

    async def _build_rejection_error(self, waiter: Waiter[PoolEntry]) -> Exception:
        if waiter.outcome is RejectionReason.CLOSED:
            return self.build_closed_error()
        error = await self.exhaustion_detector.build_checkout_error(waiter)
        if isinstance(error, DiagnosedError):
            error.early = waiter.outcome in (RejectionReason.QUEUE_FULL, RejectionReason.SHED)
        return error

    def build_closed_error(self) -> PoolClosed:
        return PoolClosed(f"the pool {self.name!r} is closed")

    @property
    def finished(self) -> bool:
        machine = self.state_machine
        return machine.is_closed and not (machine.slots or machine.detached)

    def step(self) -> float:
        """Run one iteration of the maintenance loop, and return the seconds until the next."""
        next_check_at = math.inf
        try:
            if self._needs_repair:
                self.recover()
            try:
                while self._deferred_calls:
                    self._deferred_calls.popleft()()
                next_check_at = self._run_detectors()
            finally:  # timeouts and maintenance tasks must not depend on the detectors
                tick_at = self._tick(next_check_at)
        except Exception:
            if monotonic() >= self._failed_at + 10:  # each repair causes another iteration
                self.log(logging.ERROR, "maintenance failed, and will continue", exc_info=True)
                self._needs_repair, self._failed_at = True, monotonic()
            tick_at = monotonic() + 0.1
        return self.exhaustion_detector.stall_monitor.schedule_timer(max(tick_at - monotonic(), 0))

    def _run_detectors(self) -> float:
        """Return the time at which a detector next needs to run."""
        now = monotonic()
        entries = [entry for entry in self.state_machine.slots.copy() if entry.state is IN_USE]
        self._leak_detector.run_checks(entries, now)
        self._catalog_scanner.schedule_scan()
        self.server_probe.abort_overdue_requests(now)
        self.exhaustion_detector.check_health(now)
        return min(
            self._hung_statement_detector.run_checks(entries, now),
            end_overdue_holds(self, entries, now),
            self.multiplexer.run_checks(monotonic()),
        )

    def _tick(self, next_check_at: float) -> float:
        state_machine = self.state_machine
        with self.lock:
            overdue = maintenance.run_tick(state_machine, monotonic())
            state_machine.tick_at = tick_at = min(state_machine.tick_at, next_check_at)
            self._flush()
            ordered, self._may_have_lost_tasks = [], True
            while state_machine.pending_tasks:
                entry = state_machine.pending_tasks.popleft()
                if not entry.started and entry.state is not CLOSED:
                    entry.started = True
                    ordered.append((entry, entry.state))
        for entry in overdue:
            dispatch.abort_task(entry)
        for entry, state in ordered:
            dispatch.start_task(entry, state)
        self._may_have_lost_tasks = False
        return tick_at

    # Opening and closing

    async def open(self, timeout: float | None) -> None:
        """Start, and wait for `min_size` connections."""
        state_machine = self.state_machine
        since, failures = monotonic(), state_machine.backoff.failures
        if not self.started and not state_machine.is_closed:
            self.start()
        while True:
            with self.lock:
                if state_machine.is_closed:
                    raise self.build_closed_error()
                allocation = state_machine.allocation
                if state_machine.open_count >= min(
                    state_machine.target_min_size,
                    max(allocation.open_limit, 1) if allocation else math.inf,
                ):
                    return
                failure = (
                    state_machine.backoff.failure
                    if state_machine.backoff.failures > failures
                    else None
                )
            rejected = failure is not None and failure.kind == "rejected"
            if rejected or monotonic() >= since + convert_none_to_inf(timeout):
                raise await self.exhaustion_detector.build_open_error(since)
            await self.sleep(0.002)

    async def close(self, timeout: float | None) -> None:
        """Refuse new work, give holders `timeout` to finish, then end what is left."""
        state_machine = self.state_machine
        self.begin_shutdown()
        await self.wait_until(
            lambda: (
                not state_machine.detached
                and all(s.state is not IN_USE for s in state_machine.slots)
            ),
            convert_none_to_inf(timeout),
        )
        self.apply_transition(self._end_detached)
        for entry in state_machine.slots.copy():
            if entry.is_open:
                entry.connection.abort_reason = "ended the call because the pool was closed"
            self.reclaim_entry(entry)
        bound = min(convert_none_to_inf(state_machine.config.validation_timeout), 5.0) + 0.5
        await self.wait_until(lambda: not state_machine.slots, bound)
        for entry in state_machine.slots.copy():
            if entry.state is not CLOSING and entry.is_open:
                entry.connection.abort_connection()
        self.wake_maintenance(None)
        await self.join()
        await self.wait_until(lambda: self.log_queue.is_written, 0.25)
        self.factory.close()

    def _end_detached(self, now: float) -> None:
        for placeholder in list(self.state_machine.detached):
            placeholder.connection.abort_reason = "ended the checkout because the pool was closed"
            self.reclaim_entry(placeholder)
        self.state_machine.reject_all_waiters(RejectionReason.CLOSED)

    def evict_connections(self, reason: CloseReason = "lifetime") -> None:
        """Replace every connection: idle ones now, the others when they are released or opened."""
        state_machine = self.state_machine

        def mark_all_evicted(now: float) -> None:
            for entry in state_machine.slots.copy():
                state_machine.mark_evicted(entry, reason, now)
            state_machine.serve_waiters(now)

        self.apply_transition(mark_all_evicted)

    def begin_shutdown(self) -> None:
        """Close each connection once it is free, and wait for none."""
        self.apply_transition(self.state_machine.close)

    @abc.abstractmethod
    async def join(self) -> None:
        """Wait briefly for the maintenance loop and its tasks to end."""

    async def wait_until(self, condition: Callable[[], bool], timeout: float) -> None:
        deadline, pause = monotonic() + timeout, 0.0005
        while not condition() and monotonic() < deadline:
            await self.sleep(pause)
            pause = min(pause * 2, 0.02)

    def detach_after_fork(self) -> None:
        """In a forked child: let go of the parent's connections without ever closing them."""
        import ctypes

        for entry in [*self.state_machine.slots, *self.state_machine.detached]:
            if entry.checkout.proxy_ref and hasattr(
                proxy := entry.checkout.proxy_ref(), "_pw_checkout"
            ):
                proxy._pw_checkout = None
            if entry.is_open:
                with contextlib.suppress(Exception):
                    entry.connection.detach_after_fork(in_use=entry not in self.state_machine.idle)
        # A reference that is never dropped, so that no driver's finalizer runs even at exit.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _create_entry(self) -> PoolEntry:
        entry = PoolEntry()
        entry.context = self
        entry.attach(self.create_checkout())
        return entry

    def create_checkout(self) -> Checkout:
        checkout = self.checkout_class()
        checkout.binding = self.multiplexer.initial_binding
        return checkout
