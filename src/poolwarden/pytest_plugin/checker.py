"""Tracks each checkout and its holder, and records leaks, nested checkouts and network I/O."""

import asyncio
import contextvars
import gc
import inspect
import linecache
import sys
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from types import FrameType
from typing import Any, Final, Literal

from poolwarden.adapter_api.inspection import (
    CheckoutTrace,
    PoolListener,
    is_dropped,
    is_held,
    is_in_transaction,
    is_left_behind,
    is_reachable_from,
)
from poolwarden.callsites import stacks
from poolwarden.callsites.resolver import (
    CallSite,
    CodeLocation,
    get_package,
    is_framework,
    is_installed,
)
from poolwarden.text import make_printable

type Check = Literal["leak", "nested", "network"]

_DRIVERS: Final = {
    "poolwarden", "asyncpg", "psycopg", "psycopg2", "pymysql", "aiomysql", "asyncmy",
}  # fmt: skip


@dataclass(eq=False)
class _TrackedCheckout:
    trace: CheckoutTrace
    holder: object  # the task or thread that acquired it, or that last ran SQL on it
    scope: object  # the pytest node by whose end it must be released
    by_fixture: bool
    is_exempt: bool = False  # it has a fixture's transaction, which wraps the whole test
    is_reported: bool = False  # as a leak

    @property
    def site(self) -> CallSite:
        site: CallSite = self.trace.site
        return site

    @property
    def is_active(self) -> bool:
        return not self.is_reported and is_held(self.trace)


@dataclass(frozen=True)
class ActiveFixture:
    scope: object
    value: object
    function: Callable[..., object]

    def list_roots(self) -> list[object]:
        """Return the fixture's value, and the globals that its function names."""
        function = inspect.unwrap(self.function)
        names = function.__code__.co_names if hasattr(function, "__code__") else ()
        return [self.value, *(function.__globals__.get(name) for name in names)]


# A thread's id is not enough, since a server's worker thread goes on to other requests, and the
# context is not, since tasks inherit it. A checkout belongs to the running code only if both match.
_in_context: Final = contextvars.ContextVar[tuple[_TrackedCheckout, ...]](
    "poolwarden checkouts", default=()
)
# Not a context variable, since `asyncio.to_thread` runs its function in another context.
_delegation: Final = threading.local()


class Checker(PoolListener):
    def __init__(self) -> None:
        self.scope: object = None
        self.in_fixture = self.has_seen_checkout = False
        self.fixtures: dict[object, ActiveFixture] = {}
        self._checkouts: dict[CheckoutTrace, _TrackedCheckout] = {}
        self._findings: dict[object, tuple[Check, str]] = {}
        # The maintenance loop may find a leak just as its test ends.
        self._findings_lock = threading.RLock()

    # Called by pools and sockets, in any thread

    def on_request(self, trace: CheckoutTrace) -> None:
        self.has_seen_checkout = True
        for first in _list_own_checkouts():
            if first.trace.context is trace.context and not (
                first.by_fixture or is_dropped(first.trace)
            ):
                self._record_finding(
                    "nested",
                    (first.site.origin, trace.site.origin),
                    "a second connection was taken while the first was held. Under load every "
                    "holder waits for another, and the pool deadlocks.",
                    [*_format_site("first ", first.site), *_format_site("second", trace.site)],
                    "pass the first connection on, or release it before.",
                )
        tracked = _TrackedCheckout(trace, _list_current_owners()[0], self.scope, self.in_fixture)
        self._checkouts[trace] = tracked
        _add_to_context(tracked)

    def on_reject(self, trace: CheckoutTrace) -> None:
        self._stop_tracking(trace)

    def on_statement(self, trace: CheckoutTrace) -> None:
        if (tracked := self._checkouts.get(trace)) and tracked not in _list_own_checkouts():
            tracked.holder = _list_current_owners()[0]
            _add_to_context(tracked)

    def on_release(self, trace: CheckoutTrace) -> None:
        if (tracked := self._checkouts.get(trace)) is None:
            return
        if is_dropped(trace):
            self._record_leak(tracked, "was dropped without being returned")
        elif trace.release_reason == "pool_closed" and is_left_behind(
            trace, _list_current_owners()
        ):
            self._record_leak(tracked, "was still checked out when its pool closed")
        self._stop_tracking(trace)

    def check_network_io(self, frame: FrameType) -> None:
        for tracked in _list_own_checkouts():
            is_fixture_code = tracked.is_exempt or (tracked.by_fixture and self.in_fixture)
            if is_fixture_code or _is_database_traffic(frame):
                continue
            if is_in_transaction(tracked.trace) and not is_dropped(tracked.trace):
                call = _find_application_location(frame, tracked.site)
                self._record_finding(
                    "network",
                    (tracked.site.origin, str(call)),
                    "network I/O inside a transaction. The connection and its locks are held for "
                    "as long as the other side takes.",
                    [*_format_site("taken", tracked.site), *_format_location("I/O  ", call)],
                    "commit and release before the call, or record it in an outbox.",
                )

    def bind_to_current_task(self, work: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `work`, which will run in another thread, so that its I/O counts as this task's."""
        if not (checkouts := tuple(_list_own_checkouts())):
            return work
        submitted_at = _find_application_location(sys._getframe(), checkouts[0].site)

        def delegated(*args: Any) -> Any:
            _delegation.checkouts, _delegation.submitted_at = checkouts, submitted_at
            try:
                return work(*args)
            finally:
                vars(_delegation).clear()

        return delegated

    # Called by pytest

    def exempt_open_transactions(self) -> None:
        for tracked in list(self._checkouts.values()):
            tracked.is_exempt = is_in_transaction(tracked.trace)

    def find_dropped(self, scope: object) -> None:
        checkouts = [
            tracked for tracked in list(self._checkouts.values()) if tracked.scope is scope
        ]
        if any(
            tracked.is_active and not (tracked.by_fixture or is_dropped(tracked.trace))
            for tracked in checkouts
        ):
            gc.collect()
        for tracked in checkouts:
            if is_dropped(tracked.trace):
                self._record_leak(tracked, "was dropped without being returned")

    def find_held(self, ended_scopes: Collection[object]) -> None:
        for tracked in list(self._checkouts.values()):
            if tracked.scope not in ended_scopes or not tracked.is_active:
                continue
            # A wider fixture's value, such as a Session, may acquire lazily during a test.
            if fixture := self._find_owning_fixture(tracked):
                tracked.scope, tracked.by_fixture = fixture.scope, True
            elif is_left_behind(tracked.trace, _list_current_owners()):
                self._record_leak(tracked, "was never returned")

    def _find_owning_fixture(self, tracked: _TrackedCheckout) -> ActiveFixture | None:
        for fixture in self.fixtures.values():
            if is_reachable_from(tracked.trace, fixture.list_roots()):
                return fixture
        return None

    def take_findings(self) -> list[tuple[Check, str]]:
        with self._findings_lock:
            findings, self._findings = self._findings, {}
        return list(findings.values())

    def _record_leak(self, tracked: _TrackedCheckout, description: str) -> None:
        fix = "take it in a `with` block, which returns it on every path."
        with self._findings_lock:
            if not tracked.is_reported:
                tracked.is_reported = True
                self._stop_tracking(tracked.trace)
                lines = _format_site("taken", tracked.site)
                self._record_finding(
                    "leak", tracked.site.origin, f"a connection {description}.", lines, fix
                )

    def _stop_tracking(self, trace: CheckoutTrace) -> None:
        if tracked := self._checkouts.pop(trace, None):
            tracked.holder = None

    def _record_finding(
        self, check: Check, key: object, summary: str, lines: list[str], fix: str
    ) -> None:
        if self.scope is not None:
            text = "\n".join([f"poolwarden [{check}]: {summary}", *lines, f"Fix: {fix}"])
            self._findings.setdefault((check, key), (check, text))


def _list_current_owners() -> list[object]:
    """Return the running task, the tasks that await it, and the thread's id."""
    owners: list[object] = []
    if asyncio._get_running_loop() and (task := asyncio.current_task()):
        owners.append(task)
        for each in owners:
            owners += [
                p for p in stacks.list_awaiters(each) if p not in owners and _awaits_children(p)
            ]
    return [*owners, threading.get_ident()]


def _awaits_children(task: object) -> bool:
    """A task group's owner counts as an awaiter from the start, while it still does other work."""
    return stacks.awaits_tasks(stacks.Stacks(asyncio.current_task).get_stack(task))


def _list_own_checkouts() -> list[_TrackedCheckout]:
    checkouts = [tracked for tracked in _in_context.get() if tracked.is_active]
    owners = _list_current_owners() if checkouts else []
    delegated = [tracked for tracked in getattr(_delegation, "checkouts", ()) if tracked.is_active]
    return [tracked for tracked in checkouts if tracked.holder in owners] + delegated


def _add_to_context(tracked: _TrackedCheckout) -> None:
    _in_context.set(
        (
            *(
                old
                for old in _in_context.get()
                if old.trace.ended_at is None and old is not tracked
            ),
            tracked,
        )
    )


def _is_database_traffic(frame: FrameType | None) -> bool:
    while frame is not None and is_framework(frame):
        is_wrapper = frame.f_globals.get("__package__") == __package__
        if get_package(frame) in _DRIVERS and not is_wrapper:
            return True
        frame = frame.f_back
    return False


def _find_application_location(innermost: FrameType, site: CallSite) -> CodeLocation:
    frame: FrameType | None = innermost
    while frame is not None:
        is_library = is_installed(frame) and get_package(frame) != site.origin.package
        if not is_framework(frame) and not is_library and get_package(frame) != "__main__":
            return CodeLocation(frame)
        frame = frame.f_back
    return getattr(_delegation, "submitted_at", None) or CodeLocation(innermost)


def _format_site(label: str, site: CallSite) -> list[str]:
    # Above a fixture there is only pytest's own launcher.
    frames = [location for location in site.frames if location.package != "__main__"] or [
        site.origin
    ]
    origin, *callers = frames[frames.index(site.origin) if site.origin in frames else -1 :]
    return [
        *_format_location(label, origin),
        *(make_printable(f"    from {location}") for location in callers),
    ]


def _format_location(label: str, location: CodeLocation) -> list[str]:
    source = linecache.getline(location.code.co_filename, location.line).strip()
    return [
        make_printable(f"  {label} at {location}"),
        *([make_printable(f"      {source}")] if source else []),
    ]
