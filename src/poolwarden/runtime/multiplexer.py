"""Detaches idle holders from their connections, and reattaches them.

A holder and the multiplexer exclude each other without a lock on the holder's path. Each writes
its own field and then reads the other's:

- The holder increments `active_call_count` or `section_count`, sets a dirty flag that pins, or
  clears its proxy's `_pw_checkout`. It then reads `binding`, and takes the slow path unless that
  is ATTACHED.
- The multiplexer sets `binding` to DETACHING. It then reads those fields, and undoes the change if
  any is set.

So at least one sees the other, and the holder never uses a connection that is changing hands.
"""

import math
import weakref
from time import monotonic
from typing import Any, Final, Protocol

from poolwarden.callsites.resolver import CallSite
from poolwarden.config import Unset
from poolwarden.connections.checkout import (
    ATTACHED,
    DETACHED,
    DETACHING,
    MOVED,
    REATTACHING,
    Checkout,
)
from poolwarden.connections.context import PoolContext
from poolwarden.connections.coroutines import Procedure, run_sync
from poolwarden.connections.detached import DetachedConnection
from poolwarden.connections.driver_connection import Status
from poolwarden.connections.entry import PoolEntry
from poolwarden.connections.flags import ATTRIBUTES_CHANGED, INTERRUPTED, NEEDS_CLEANUP
from poolwarden.core import slots
from poolwarden.core.lanes import LaneState
from poolwarden.core.multiplexing import DetachPolicy
from poolwarden.core.slots import IN_USE
from poolwarden.errors import DiagnosedError, PoolError, TransactionError
from poolwarden.lifecycle.common import set_deadline
from poolwarden.lifecycle.reset import LEFT_OPEN, reset_and_release
from poolwarden.proxies.base import build_released_error
from poolwarden.sql.effects import NEEDS_RECONNECT, PINS_TRANSACTION

_POLL_INTERVALS: Final = (0.0002, 0.005)  # first and longest, while another flow moves a checkout


class Acquirer(Protocol):
    """The part of the runtime that gets a checkout a connection."""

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
    ) -> PoolEntry: ...

    def abort_checkout(self, proxy: object, error: BaseException) -> None: ...

    def create_checkout(self) -> Checkout: ...


class _Token:
    """Stands for the proxy on an entry that the checkout has left, or has yet to join."""

    __slots__ = ("__weakref__", "_pw_checkout")

    def __init__(self, checkout: Checkout) -> None:
        self._pw_checkout: Checkout | None = checkout


class Multiplexer:
    def __init__(self, context: PoolContext[PoolEntry], acquirer: Acquirer) -> None:
        self._context = context
        self._acquirer = acquirer
        self._policy = DetachPolicy(context.state_machine, _get_origin)
        self._detaching: set[PoolEntry] = set()
        self._pinned_origins: set[object] = set()  # call sites that could not follow a detach
        self.is_always = context.state_machine.config.multiplex == "always"
        # With "always", every call takes the slow path, which ends in a detach.
        self.initial_binding = MOVED if self.is_always else ATTACHED

    def count_holders(self) -> int:
        """Count the borrowers' checkouts, attached or detached, whose proxy is alive."""
        state_machine = self._context.state_machine
        with self._context.lock:
            entries = [*state_machine.slots, *state_machine.detached]
            references = [entry.checkout.proxy_ref for entry in entries]
        proxies = (reference() for reference in references if reference is not None)
        return sum(proxy is not None and type(proxy) is not _Token for proxy in proxies)

    # Detaching

    def run_checks(self, now: float) -> float:
        """Start the detaches that are due, and return the time of the next check."""
        context = self._context
        if not (context.state_machine.waiting or self.is_always) or not self._is_enabled():
            return math.inf
        with context.lock:
            entries, next_check_at = self._policy.select_slots(
                now, self.is_detachable, len(self._detaching)
            )
            claims = [claim for entry in entries if (claim := self._claim(entry))]
        for claim in claims:
            try:
                context.spawn(self._detach(*claim))
            except RuntimeError:  # the process is out of threads
                self._restore(*claim)
        return next_check_at

    async def detach_if_always(self, checkout: Checkout) -> None:
        if self.is_always and self._is_enabled():
            with self._context.lock:
                claim = self.is_detachable(checkout.entry) and self._claim(checkout.entry)
            if claim:
                await self._detach(*claim)

    def _is_enabled(self) -> bool:
        context = self._context
        config = context.state_machine.config
        # Programs use a pool of one as a mutex.
        return bool(config.multiplex) and config.max_size > 1 and context.factory.can_multiplex

    def is_detachable(self, entry: PoolEntry) -> bool:
        """Return whether nothing that the pool knows of pins `entry`. Called under the lock."""
        checkout = entry.checkout
        if entry.state is not IN_USE or checkout.binding > MOVED or not self._is_enabled():
            return False
        return entry.connection.can_detach and self._is_unpinned(entry)

    def may_detach_after_call(self, entry: PoolEntry) -> bool:
        """Return whether only its call in progress is known to pin `entry`."""
        if not (self._is_enabled() and entry.connection.can_detach):
            return False
        is_pinned = (
            not entry.dialect.can_detach_transaction and entry.connection.peek_in_transaction(entry)
        )
        return not (is_pinned or entry.checkout.get_recorded_pin_reason()) and self._may_move(entry)

    def _is_unpinned(self, entry: PoolEntry) -> bool:
        checkout, connection = entry.checkout, entry.connection
        if checkout.active_call_count or checkout.section_count or entry.in_maintenance:
            return False
        if entry.deadline < math.inf or connection.abort_reason or checkout.get_pin_reason():
            return False
        return self._may_move(entry) and connection.get_status() <= Status.IN_TRANSACTION

    def _may_move(self, entry: PoolEntry) -> bool:
        """Return whether the proxy, the call site and the other connections allow a detach."""
        checkout, server_id = entry.checkout, entry.connection.server_id
        proxy = checkout.proxy_ref()
        if getattr(proxy, "_pw_checkout", None) is not checkout or type(proxy) is _Token:
            return False
        if checkout.recording is not None or proxy._pw_get_pin_reason():
            return False
        # Replicas at one address differ in how current they are.
        others = (other for other in self._context.state_machine.slots if other.is_open)
        if any(other.connection.server_id not in (None, server_id) for other in others):
            return False
        return _get_origin(entry) not in self._pinned_origins

    def _claim(self, entry: PoolEntry) -> tuple[PoolEntry, Any, DetachedConnection] | None:
        """Exclude the holder, and give it a stand-in. Called under the lock."""
        checkout = entry.checkout
        proxy, binding = checkout.proxy_ref(), checkout.binding
        detached = None
        try:
            checkout.binding = DETACHING
            if not self._is_unpinned(entry):
                return None
            detached = entry.connection.export_state(checkout.driver_block)
        finally:
            if detached is None:  # or the holder would wait for ever
                checkout.binding = binding
        detached.proxy_ref = checkout.proxy_ref
        checkout.connection, proxy._pw_raw = detached, detached.raw
        entry.in_maintenance = True
        self._detaching.add(entry)
        return entry, proxy, detached

    async def _detach(self, entry: PoolEntry, proxy: Any, detached: DetachedConnection) -> None:
        context, checkout = self._context, entry.checkout
        token, begin_sql = _Token(checkout), None
        try:
            if detached.in_transaction:
                # A slow answer must not cost the holder its connection sooner than a query would.
                set_deadline(entry, context.state_machine.config.connect_timeout)
                try:
                    begin_sql = await entry.dialect.confirm_detachable(entry.connection)
                except Exception:
                    entry.connection.defer_disconnect_error()
            else:
                begin_sql = detached.begin_sql
            with context.lock:
                is_held = entry.state is IN_USE and proxy._pw_checkout is checkout
                if begin_sql is not None and is_held:
                    detached.begin_sql = begin_sql
                    self._move_to_placeholder(entry, proxy, token)
        except BaseException:  # the confirmation was interrupted
            checkout.mark_dirty(INTERRUPTED | NEEDS_CLEANUP)
            raise
        finally:
            if entry.checkout is checkout:
                if begin_sql is None:
                    checkout.transaction_effects |= PINS_TRANSACTION
                self._restore(entry, proxy, detached)
        if entry.checkout is not checkout:
            del proxy
            try:
                await reset_and_release(entry, quietly=True)
            finally:
                self._detaching.discard(entry)
                context.wake_maintenance(None)

    def _restore(self, entry: PoolEntry, proxy: Any, detached: DetachedConnection) -> None:
        """Undo `_claim`."""
        with self._context.lock:
            entry.deadline, entry.in_maintenance = math.inf, False
            self._detaching.discard(entry)
            _bind(entry.checkout, proxy, entry, detached)

    def _move_to_placeholder(self, entry: PoolEntry, proxy: Any, token: _Token) -> None:
        """Leave on `entry` a copy of its checkout, for the reset. Called under the lock."""
        context, checkout, now = self._context, entry.checkout, monotonic()
        remnant = self._acquirer.create_checkout()
        remnant.lane, remnant.site = checkout.lane, checkout.site
        remnant.acquired_at, remnant.proxy_ref = checkout.acquired_at, weakref.ref(token)
        remnant.statement, remnant.sql_time = checkout.statement, checkout.sql_time
        remnant.transactional, remnant.has_written = checkout.transactional, checkout.has_written
        remnant.reported = remnant.acquired_at
        remnant.mark_dirty(ATTRIBUTES_CHANGED)

        placeholder = PoolEntry()
        placeholder.context, placeholder.proxy_class = context, entry.proxy_class
        placeholder.connection, placeholder.is_open = checkout.connection, True
        checkout.lost_last_id |= checkout.has_written
        checkout.has_written = False
        entry.deadline, entry.in_maintenance = math.inf, False
        entry.attach(remnant)
        placeholder.attach(checkout)
        context.state_machine.add_detached(placeholder)
        self._policy.record_detach(placeholder, now)
        proxy._pw_on_detach(remnant)
        checkout.binding = DETACHED

    # Reattaching

    async def wait_for_binding(self, checkout: Checkout) -> None:
        """Wait for a detach or reattachment that another thread or task is running."""
        context, (interval, longest) = self._context, _POLL_INTERVALS
        while checkout.binding in (DETACHING, REATTACHING):
            await context.sleep(interval)
            interval = min(interval * 2, longest)

    async def attach(self, checkout: Checkout) -> None:
        """Make sure that `checkout` has a connection. The caller keeps it from detaching again."""
        while checkout.binding > MOVED:
            await self.wait_for_binding(checkout)
            with self._context.lock:
                if checkout.binding != DETACHED:
                    continue
                if checkout.entry.state is not slots.DETACHED:
                    raise build_released_error()
                checkout.binding = REATTACHING
            try:
                await self._reattach(checkout)
            except DiagnosedError as error:
                raise self._context.factory.translate_error(error) from error.__cause__
            finally:
                if checkout.binding == REATTACHING:
                    checkout.binding = DETACHED

    def attach_without_await(self, checkout: Checkout) -> None:
        """`attach` from a plain function. On an event loop it fails unless it needs no waiting."""
        context = self._context
        if not checkout.connection.is_async:
            return run_sync(self.attach(checkout))
        if checkout.binding <= MOVED:
            return None
        if (await_function := context.factory.get_await_function()) is not None:
            await_function(self.attach(checkout))
            return None
        if checkout.binding == DETACHED and not checkout.connection.get_status():
            token, timeout = _Token(checkout), checkout.connection.timeout_override
            with context.lock:
                entry = context.state_machine.try_acquire_slot(
                    checkout.lane, monotonic(), checkout.site, checkout.owner, weakref.ref(token)
                )
                if entry is not None and (
                    entry.connection.timeout_override == timeout and not entry.connection.poll(0)
                ):
                    checkout.lane.reattach_count += 1
                    return self._move_to_entry(checkout, entry)
                if entry is not None:
                    context.reclaim_entry(entry)
        self._pinned_origins.add(_get_origin(checkout.entry))
        raise PoolError(
            "this call needs the checkout's connection and cannot await one, but the checkout was "
            "detached while it was idle. Await a statement first; from now on the pool does not "
            "detach checkouts from this call site"
        )

    async def _reattach(self, checkout: Checkout) -> None:
        context, lane = self._context, checkout.lane
        detached: Any = checkout.connection
        token, timeout = _Token(checkout), lane.timeout
        deadline = None if timeout is None else monotonic() + timeout
        try:
            while True:
                entry = await self._acquirer.checkout(
                    lane, checkout.site, token, timeout, detached.timeout_override, is_reattach=True
                )
                if await self._validate(entry, detached) and (
                    not detached.in_transaction or await self._resume(entry, detached)
                ):
                    break
                timeout = None if deadline is None else max(deadline - monotonic(), 0.0)
            with context.lock:
                if entry.state is not IN_USE or checkout.entry.state is not slots.DETACHED:
                    raise build_released_error()
                self._move_to_entry(checkout, entry)
        except BaseException as error:
            self._acquirer.abort_checkout(token, error)
            raise

    async def _validate(self, entry: PoolEntry, detached: DetachedConnection) -> bool:
        """Return whether the integration accepts `entry`. Otherwise discard it."""
        context = self._context
        validate = context.factory.validate_reattach
        if reason := validate and await validate(entry.checkout, detached.in_transaction):
            context.apply_transition(context.state_machine.discard, entry, reason)
        return not reason

    async def _resume(self, entry: PoolEntry, detached: DetachedConnection) -> bool:
        """Begin the checkout's transaction again. Return False if the connection proved dead."""
        context = self._context
        entry.checkout.mark_dirty(INTERRUPTED | NEEDS_CLEANUP | ATTRIBUTES_CHANGED)  # if cancelled
        set_deadline(entry, context.state_machine.config.connect_timeout)
        entry.checkout.active_call_count += 1
        try:
            await entry.connection.resume_transaction(detached, detached.begin_sql)
        except Exception:
            context.apply_transition(context.state_machine.discard, entry, "lost")
            return False
        finally:
            entry.checkout.active_call_count -= 1
        entry.deadline = math.inf
        return True

    def _move_to_entry(self, checkout: Checkout, entry: PoolEntry) -> None:
        """Called under the lock, with `entry` checked out for a token."""
        now, proxy, placeholder = monotonic(), checkout.proxy_ref(), checkout.entry
        if proxy is None:  # a finalizer is using it
            raise build_released_error()
        is_reported = checkout.reported == checkout.acquired_at
        checkout.earlier_hold += now - checkout.acquired_at
        checkout.acquired_at, checkout.sql_time = now, 0.0
        checkout.reported = now if is_reported else -math.inf
        checkout.mark_dirty(ATTRIBUTES_CHANGED)
        self._context.state_machine.remove_detached(placeholder, now)
        _bind(checkout, proxy, entry, placeholder.connection)
        proxy._pw_on_attach(entry.connection)

    # Releasing

    def release(self, checkout: Checkout, error: BaseException | None) -> Procedure[None] | None:
        """`release_checkout` for a checkout whose `binding` is not ATTACHED."""
        context = self._context
        if context.lock._is_owned() or (
            checkout.binding in (DETACHING, REATTACHING) and not isinstance(error, Exception | None)
        ):  # a finalizer, or a cancelled holder, cannot wait
            context.defer_call(
                lambda: context.spawn(self._release_when_bound(checkout, Exception()))
            )
            return None
        with context.lock:
            binding = checkout.binding
            if binding == DETACHED:
                context.apply_transition(context.state_machine.release_detached, checkout.entry)
            elif binding <= MOVED:
                checkout.binding = self.initial_binding
        if binding == DETACHED:
            is_native = not context.factory.framework_managed
            return (
                _raise_left_open()
                if is_native and error is None and checkout.connection.get_status()
                else None
            )
        if binding > MOVED:
            return self._release_when_bound(checkout, error)
        return context.release_checkout(checkout, error, is_attached=True)

    async def _release_when_bound(self, checkout: Checkout, error: BaseException | None) -> None:
        try:
            await self.wait_for_binding(checkout)
        except BaseException as interruption:
            self.release(checkout, interruption)
            raise
        if procedure := self.release(checkout, error):
            await procedure


async def _raise_left_open() -> None:
    raise TransactionError(LEFT_OPEN)


def _get_origin(entry: PoolEntry) -> object:
    return entry.checkout.site.origin


def _bind(checkout: Checkout, proxy: Any, entry: PoolEntry, detached: Any) -> None:
    connection = entry.connection
    try:
        connection.import_state(detached)
        for child in detached.unbound_children:
            connection.rebind_child(child)
    except Exception:  # the driver has closed a lost connection, which the next call reports
        checkout.mark_dirty(NEEDS_RECONNECT)
        connection.abort_connection()
    finally:
        entry.attach(checkout)
        proxy._pw_raw = connection.outer
        checkout.binding = MOVED
