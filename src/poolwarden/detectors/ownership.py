"""Determines from the stacks which thread or task has each checkout, and what it waits for.

An integration's proxy can add what stacks do not show, through two optional methods:
`_pw_list_holders()` returns the objects by which the application refers to the checkout, and
`_pw_is_ambient()` returns whether a thread-local registry holds it instead of a variable.
"""

import functools
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Final, NamedTuple

from poolwarden.callsites import references, requests, stacks
from poolwarden.callsites.execution_graph import ExecutionGraph
from poolwarden.callsites.resolver import CallSite
from poolwarden.connections.context import PoolContext
from poolwarden.connections.entry import PoolEntry
from poolwarden.core.lanes import RejectionReason, Waiter
from poolwarden.core.slots import DETACHED

_WORKER_THREAD_NAME: Final = "AnyIO worker thread"
# Where a request waits for a worker thread, and where Starlette's middleware waits for the rest.
_FRAMEWORK_WAITS: Final = (
    "CapacityLimiter.acquire_on_behalf_of",
    "MemoryObjectReceiveStream.receive",
)
_suspended_blocks: Final = references.SuspendedBlocks()


class CheckoutSnapshot(NamedTuple):
    """A copy of a checkout's fields. Its entry can be assigned to another borrower at any time."""

    entry: PoolEntry
    lane: str
    acquired_at: float
    site: CallSite
    owner: object
    proxy_ref: Any
    statement: str | None
    sql_time: float
    sql_since: float
    sql_ended: float
    in_transaction: bool
    is_detached: bool

    @classmethod
    def from_entry(cls, entry: PoolEntry) -> CheckoutSnapshot:
        checkout = entry.checkout
        # In this order, so that a call that ends between the two reads is not counted twice.
        sql_time, sql_since = checkout.sql_time, checkout.sql_since
        return cls(
            entry=entry,
            lane=checkout.lane.name,
            acquired_at=checkout.acquired_at,
            site=checkout.site,
            owner=checkout.owner,
            proxy_ref=checkout.proxy_ref,
            statement=checkout.statement,
            sql_time=sql_time,
            sql_since=sql_since,
            sql_ended=checkout.sql_ended,
            in_transaction=_is_in_transaction(entry),
            is_detached=entry.state is DETACHED,
        )

    @property
    def is_active(self) -> bool:
        """Whether the checkout has not been released since this copy was made."""
        return self.entry.checkout.proxy_ref is self.proxy_ref


class OwnershipResolver:
    """Valid for one instant. It refers to frames, so it must not be kept or be part of a cycle."""

    def __init__(self, context: PoolContext[PoolEntry], holds: Sequence[CheckoutSnapshot]) -> None:
        self.graph = ExecutionGraph(context.get_current_owner, context.list_other_tasks)
        self._context = context
        self._reachable_ids: dict[object, set[int]] = {}
        self._aliases: dict[int, list[object]] = {}
        # A waiter that is being refused has not yet left its checkout call, so it still counts.
        self.waiters = {
            owner: waiter
            for owner, waiter in context.waiter_of.copy().items()
            if isinstance(waiter.outcome, RejectionReason | None)
        }
        self._holds_by_origin: dict[object, list[CheckoutSnapshot]] = {}
        for hold in holds:
            self._holds_by_origin.setdefault(_get_origin_key(hold), []).append(hold)

    def is_in_own_block(self, hold: CheckoutSnapshot) -> bool:
        """Return whether the checkout's `with` block is on its owner's running stack."""
        block_count = stacks.count_open_blocks(hold.site, self.graph.get_stack(hold.owner))
        return block_count >= len(self._holds_by_origin.get(_get_origin_key(hold), [hold]))

    def may_be_garbage(self, hold: CheckoutSnapshot) -> bool:
        if not _has_proxy(hold):
            waiter = self._context.waiter_of.get(hold.owner)
            return waiter is None or waiter.proxy_ref is not hold.proxy_ref
        return not self.is_in_own_block(hold) and not self._can_reach(hold.owner, hold)

    def find_user(self, hold: CheckoutSnapshot) -> object:
        """Return the thread or task that has the checkout: its owner, or one it was passed to."""
        owner, graph = hold.owner, self.graph
        if not _has_proxy(hold) or self.is_in_own_block(hold):
            return owner if graph.get_stack(owner) else None
        if (hold.site.spans_owner or self._is_ambient(hold)) and (
            task := next(filter(self._serves_request, graph.list_served_tasks(owner)), None)
        ):
            return task
        is_referenced = self._refers_to(owner, hold)
        has_checkout = is_referenced or self._is_running_origin(hold)
        # A worker thread may be running the same function for another request by now.
        is_certain = is_referenced or hold.site.spans_owner or not graph.is_worker_thread(owner)
        if has_checkout and is_certain and owner not in self.waiters:
            return owner
        waiting_user = None
        for other in self._iter_candidates():
            if self._refers_to(other, hold):
                if other not in self.waiters:
                    return other
                waiting_user = waiting_user or other
        if waiting_user is not None and not is_referenced:
            return waiting_user
        return owner if has_checkout else None

    def is_abandoned(self, hold: CheckoutSnapshot) -> bool:
        """Return whether a checkout with no user will never be released by the application."""
        if (proxy := hold.proxy_ref()) is None:
            return True
        if hold.sql_since or getattr(proxy, "_pw_checkout", None) is None:
            return False
        if getattr(proxy, "_pw_entered", True):  # the multiplexer's tokens lack the attribute
            return False
        # A suspended generator is on no stack, and is likely to be resumed.
        if hold.site.frames[0].is_generator and self.graph.get_stack(hold.owner):
            return False
        checkout = hold.entry.checkout
        if checkout.active_call_count or checkout.sql_ended != hold.sql_ended:
            return False
        return not _suspended_blocks.contains_any(self._list_aliases(hold)[1:], hold.acquired_at)

    def find_loop_blocker(self, task: Any) -> Waiter[PoolEntry] | None:
        """Return the blocking checkout that keeps the event loop from resuming `task`."""
        if not hasattr(task, "get_loop") or getattr(task.get_coro(), "cr_running", False):
            return None
        return self.waiters.get(self.graph.loop_threads.get(task.get_loop()))

    def has_waiter_on_event_loop(self) -> bool:
        return any(thread in self.waiters for thread in self.graph.loop_threads.values())

    @functools.cached_property
    def are_workers_all_waiting(self) -> bool:
        """Three quarters suffice: timeouts come together, and the first waiters have left."""
        workers = [thread for thread in threading.enumerate() if thread.name == _WORKER_THREAD_NAME]
        waiting_count = sum(worker.ident in self.waiters for worker in workers)
        # Compare with the limit: idle threads stay alive, and other limiters add threads.
        return any(
            waiting_count > limit * 3 / 4 and used >= limit - 1
            for used, limit in _list_worker_limits()
        )

    def _refers_to(self, owner: object, hold: CheckoutSnapshot) -> bool:
        if self._can_reach(owner, hold):
            return True
        stack = self.graph.get_stack(owner)
        collected_ids = references.find_collected_ids(hold.site.origin.code, stack)
        return not collected_ids.isdisjoint(map(id, self._list_aliases(hold)))

    def _can_reach(self, owner: object, hold: CheckoutSnapshot) -> bool:
        if owner not in self._reachable_ids:
            self._reachable_ids[owner] = references.find_reachable_ids(self.graph.get_stack(owner))
        return not self._reachable_ids[owner].isdisjoint(map(id, self._list_aliases(hold)))

    def _is_running_origin(self, hold: CheckoutSnapshot) -> bool:
        """Return whether the code that acquired it is still running, with no variable for it."""
        site, stack = hold.site, self.graph.get_stack(hold.owner)
        if site.spans_owner or hold.sql_since:
            return bool(stack)
        if self._is_ambient(hold):
            return self._serves_request(hold.owner) or any(
                frame.f_code is location.code for frame in stack for location in site.frames
            )
        # A later checkout from the same line shows that the running call is a different one.
        same_origin = self._holds_by_origin.get(_get_origin_key(hold), [])
        is_superseded = any(other.acquired_at > hold.acquired_at for other in same_origin)
        if is_superseded or site.origin.is_generator:
            return False
        if hold.owner in self.waiters and not getattr(hold.proxy_ref(), "_pw_entered", False):
            return False
        return any(frame.f_code is site.origin.code for frame in stack)

    def _serves_request(self, owner: object) -> bool:
        return requests.find_request(self.graph.get_stack(owner)) is not None

    def _is_ambient(self, hold: CheckoutSnapshot) -> bool:
        proxy = hold.proxy_ref()
        if proxy is None:
            return False
        return id(proxy) in self._thread_local_ids or bool(_call_hook(proxy, "_pw_is_ambient"))

    @functools.cached_property
    def _thread_local_ids(self) -> set[int]:
        return references.find_thread_local_ids()

    def _list_aliases(self, hold: CheckoutSnapshot) -> list[object]:
        """Return the proxy, and then the framework's objects that stand for it."""
        if (key := id(hold.proxy_ref)) not in self._aliases:
            proxy = hold.proxy_ref()
            stand_ins = _call_hook(proxy, "_pw_list_holders") or ()
            self._aliases[key] = [] if proxy is None else [proxy, *stand_ins]
        return self._aliases[key]

    def _iter_candidates(self) -> Iterator[object]:
        """Yield whatever may have been passed a connection. Waiting tasks are too many to read."""
        loop_threads = self.graph.loop_threads.values()
        deferred = {t for t in self.graph.threads if t in self.waiters or t in loop_threads}
        yield from (thread for thread in self.graph.threads if thread not in deferred)
        yield from self._candidate_tasks
        yield from deferred

    @functools.cached_property
    def _candidate_tasks(self) -> list[object]:
        """Thousands of requests may be queued for a thread, and few of those have a checkout."""

        def is_in_framework_wait(task: object) -> bool:
            stack = self.graph.get_stack(task)
            return any(frame.f_code.co_qualname in _FRAMEWORK_WAITS for frame in stack[:3])

        tasks = (task for task in self.graph.tasks if task not in self.waiters)
        return sorted(tasks, key=is_in_framework_wait)


def _list_worker_limits() -> list[tuple[int, float]]:
    """Return the used and total threads of each loop. AnyIO's accessor works only on the loop."""
    key = getattr(sys.modules.get("anyio._backends._asyncio"), "_default_thread_limiter", None)
    loops = getattr(sys.modules.get("anyio.lowlevel"), "_run_vars", {})
    limiters = [variables[key] for variables in list(loops.values()) if key in variables]
    return [(limiter.borrowed_tokens, limiter.total_tokens) for limiter in limiters]


def _get_origin_key(hold: CheckoutSnapshot) -> object:
    return hold.owner, hold.site.origin


def _has_proxy(hold: CheckoutSnapshot) -> bool:
    """False for a single statement, a waiter that has yet to wake, and a dropped proxy."""
    return hasattr(hold.proxy_ref(), "_pw_checkout")


def _call_hook(proxy: object, name: str) -> Any:
    method = getattr(proxy, name, None)
    return method and method()


def _is_in_transaction(entry: PoolEntry) -> bool:
    checkout = entry.checkout
    # SQLite would block this thread, holding the GIL, until a call in progress had ended.
    may_be_busy = checkout.unwrapped_proxy is not None or checkout.active_call_count
    if checkout.transaction_depth or checkout.statement is None or may_be_busy:
        return bool(checkout.transaction_depth)
    return entry.connection.peek_in_transaction(entry)
