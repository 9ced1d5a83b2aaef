"""One checkout from an observed pool, and the wrappers that time its calls to the server.

This is all the code that an uncontended checkout runs (benchmark: observe).
"""

import functools
import inspect
import math
from collections.abc import Callable
from time import monotonic
from typing import Any

from poolwarden.callsites.resolver import CallSite


class Hold:
    """Stands for the checkout, the connection and its proxy, which is all that the detectors read.

    It must not keep alive any object whose finalizer the library relies on.
    """

    __slots__ = (
        "__weakref__", "acquired_at", "entry", "owner", "proxy_ref", "query", "released_at",
        "reported", "requested_at", "route", "runtime", "sql_ended", "sql_since", "sql_time",
        "target", "transactional", "waiter",
    )  # fmt: skip
    acquired_at: float
    target: Any  # what the subclass needs of the library's objects
    # Set once the runtime has given the hold an entry.
    proxy_ref: Any
    reported: float
    transactional: bool

    # Fields of `Checkout` and `DriverConnection` that are constant for an observed pool.
    backend_start = unwrapped_proxy = None
    can_detach = False
    collected = -math.inf
    earlier_hold = 0.0
    transaction_depth = 0

    def __init__(self, runtime: Any) -> None:
        """Call from the wrapper of the library's method, before the request."""
        self.runtime = runtime
        self.route = runtime.route_cache.find_route()
        try:
            self.owner = runtime.get_current_owner()
        except RuntimeError:  # no event loop is running, which is for the library to report
            self.owner = None
        self.entry: Any = None
        self.waiter: Any = None  # set while the request is in the runtime's queue
        self.query: object = None  # the SQL of the latest call that had any
        self.released_at = self.sql_time = self.sql_since = self.sql_ended = 0.0
        self.requested_at = monotonic()

    def record_checkout(self, target: object) -> None:
        self.target = target
        self.acquired_at = monotonic()
        runtime = self.runtime
        if self.waiter is None and runtime.started:
            runtime.new_holds.append(self)
        else:
            runtime.record_served_request(self)

    def record_release(self) -> None:
        # `MirrorRuntime` sets `entry` before it reads `released_at`, so one of them ends the hold.
        self.released_at = monotonic()
        self.owner = None
        if self.entry is not None:
            self.runtime.release_hold(self)

    # Read by the detectors

    @property
    def site(self) -> CallSite:
        return self.route.site  # type: ignore[no-any-return]

    @property
    def statement(self) -> str | None:
        if type(query := self.query) is str:
            return query
        return "" if self.sql_since or self.sql_ended else None

    @statement.setter
    def statement(self, statement: str | None) -> None:
        self.query = statement

    @property
    def lane(self) -> Any:
        return self.runtime.lane

    @property
    def active_call_count(self) -> int:
        return int(bool(self.sql_since))

    @property
    def raw(self) -> Any:
        """The driver's connection, or None if it is gone or unknown."""
        return None

    @property
    def backend(self) -> int | None:
        return None

    def peek_in_transaction(self, entry: object) -> bool:
        raise NotImplementedError

    @property
    def _pw_checkout(self) -> Hold | None:
        return None if self.released_at else self

    @property
    def _pw_entered(self) -> bool:
        """Whether a `with` block is known to release it."""
        return False

    def _pw_list_holders(self) -> list[object]:
        """Return the objects by which the application refers to the checkout."""
        raise NotImplementedError


def wrap_method(owner: type, name: str) -> Callable[[Callable[[Any], Any]], None]:
    """Return a decorator that replaces the method `name` with `decorated(original)`."""

    def replace_method(build_wrapper: Callable[[Any], Any]) -> None:
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(build_wrapper(original)))

    return replace_method


def time_method(
    owner: type,
    name: str,
    get_hold: Callable[[Any], Hold | None],
    get_statement: Callable[[tuple[Any, ...]], object] | None = None,
) -> None:
    """Count the method's calls as SQL time of `get_hold(self)`.

    `get_statement` takes the positional arguments, `self` included. A call that is nested in a
    timed call is not counted again.
    """

    @wrap_method(owner, name)
    def build_wrapper(original: Any) -> Any:
        # The two timers differ only in `await`. A shared helper would add calls to each statement.
        def call(*args: Any, **kwargs: Any) -> Any:
            if (hold := get_hold(args[0])) is None or hold.sql_since:
                return original(*args, **kwargs)
            if get_statement is not None:
                hold.query = get_statement(args)
            hold.sql_since = started_at = monotonic()
            try:
                return original(*args, **kwargs) if kwargs else original(*args)
            finally:
                hold.sql_ended = now = monotonic()
                hold.sql_since = 0.0
                hold.sql_time += now - started_at

        async def await_call(hold: Hold, args: Any, kwargs: Any) -> Any:
            if hold.sql_since:
                return await original(*args, **kwargs)
            if get_statement is not None:
                hold.query = get_statement(args)
            hold.sql_since = started_at = monotonic()
            try:
                return await original(*args, **kwargs)
            finally:
                hold.sql_ended = now = monotonic()
                hold.sql_since = 0.0
                hold.sql_time += now - started_at

        @inspect.markcoroutinefunction
        def call_async(*args: Any, **kwargs: Any) -> Any:
            if (hold := get_hold(args[0])) is None:
                return original(*args, **kwargs)
            return await_call(hold, args, kwargs)

        return call_async if inspect.iscoroutinefunction(original) else call
