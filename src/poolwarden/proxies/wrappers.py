"""Guards: the wrappers around a driver's methods.

A guard checks that the checkout is still valid, records the call on it, and wraps any result that
could reach the server. A child proxy keeps its connection proxy alive, so a checkout is never
reclaimed while one of its cursors is in use.
"""

import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping
from time import monotonic
from types import CoroutineType
from typing import Any, Final

from poolwarden.connections.checkout import Checkout
from poolwarden.connections.coroutines import run_sync
from poolwarden.connections.driver_connection import MemberKind
from poolwarden.connections.flags import ATTRIBUTES_CHANGED, INTERCEPTED, NEEDS_CLEANUP
from poolwarden.errors import TransactionError
from poolwarden.proxies.base import ConnectionProxy, Proxy, build_released_error
from poolwarden.proxies.caller_time import exclude_caller_time
from poolwarden.proxies.hook_replay import is_hook_sensitive
from poolwarden.proxies.interception import run_intercepted
from poolwarden.proxies.rerouting import Member, reroute, reroute_async
from poolwarden.sql.effects import (
    COMMITS,
    NEEDS_RECONNECT,
    PINS_SESSION,
    PLAIN,
    ROLLS_BACK,
    UNKNOWN_EFFECT,
    WRITES,
)

UNTRACKED_USE: Final = UNKNOWN_EFFECT | NEEDS_CLEANUP | ATTRIBUTES_CHANGED
DIRTY_FLAGS: Final = {
    MemberKind.ATTRIBUTE: ATTRIBUTES_CHANGED,
    MemberKind.INVALIDATES: NEEDS_RECONNECT,
    MemberKind.IDENTIFIES: PINS_SESSION,
    MemberKind.UNKNOWN: UNTRACKED_USE,
    MemberKind.LISTENS: UNTRACKED_USE,
    MemberKind.SUBSCRIBES: UNTRACKED_USE,
}
# By a driver's method, what proxies call in its place. The driver's classes are not patched.
METHOD_REPLACEMENTS: Final[dict[object, Callable[..., Any]]] = {}
# By a driver's base class, a function of (class, name, method) that may wrap any other method. It
# also reaches the overrides of a subclass or of an APM agent.
METHOD_DECORATORS: Final[dict[type, Callable[[Any, str, Any], Any]]] = {}
_IMPLIED_EFFECTS: Final = {
    MemberKind.WRITES: WRITES,
    MemberKind.COMMITS: COMMITS,
    MemberKind.ROLLS_BACK: ROLLS_BACK,
}
_LOCAL_KINDS: Final = (
    MemberKind.LOCAL,
    MemberKind.BUFFERED,
    MemberKind.ATTRIBUTE,
    MemberKind.IDENTIFIES,
    MemberKind.NEEDS_CONNECTION,
)
_TAKES_SQL: Final = (
    MemberKind.EXECUTES_SQL,
    MemberKind.EXECUTES_LAZILY,
    MemberKind.EXECUTES_MANY,
    MemberKind.EXECUTES_SCRIPT,
)
_ROW_TYPES: Final = frozenset([tuple, list, dict, str, int, type(None)])  # never need a proxy


def wrap_result(
    parent: Proxy, proxy: ConnectionProxy, result: Any, checkout: Checkout | None
) -> Any:
    """Return `result` of a member of `parent`, in a proxy if it can reach the server."""
    if result is parent._pw_raw:
        return parent
    if result is proxy._pw_raw:
        return proxy
    try:
        child_class = proxy._pw_children[type(result)]
    except KeyError:
        if proxy._pw_is_same_connection(result):
            return proxy
        child_class = proxy._pw_find_child_class(result)
    if child_class is None:
        return result
    child = child_class()
    child._pw_raw = result
    child._pw_proxy = proxy
    if checkout is not None:
        checkout.dirty_flags |= (
            checkout.connection.register_child(result)
            if child._pw_tracked
            else child._pw_dirty_flags
        )
    return child


def decorate_method(driver_class: type, name: str, method: Callable[..., Any]) -> Any:
    """Apply the entry of `METHOD_DECORATORS` for `driver_class`, unless `method` is replaced."""
    for base in driver_class.__mro__:
        if base in METHOD_DECORATORS and method not in METHOD_REPLACEMENTS:
            return METHOD_DECORATORS[base](driver_class, name, method)
    return method


def guard_method(
    method: Callable[..., Any],
    kind: MemberKind,
    *,
    on_connection: bool = False,
    direct: bool = False,
) -> Callable[..., Any]:
    """Wrap `method`, which takes the driver's object as its first argument.

    `on_connection`: the guard is a method of the connection proxy, which saves a lookup.
    `direct`: `method` takes the proxy instead, and wraps its own result.
    """
    if kind is MemberKind.LISTENS:
        return _guard_listening(method)
    name = getattr(method, "__name__", "")
    method = METHOD_REPLACEMENTS.get(method, method)
    build_guard: Callable[..., Any]
    if kind in _LOCAL_KINDS:
        build_guard = functools.partial(_guard_local, kind=kind, on_connection=on_connection)
    else:
        build_guard = functools.partial(
            _guard_io, kind=kind, on_connection=on_connection, direct=direct
        )

    def use_stand_in(proxy: ConnectionProxy, /, *args: Any, **kwargs: Any) -> Any:
        checkout = proxy._pw_require_checkout()
        checkout.mark_dirty(DIRTY_FLAGS.get(kind, 0))
        result = getattr(proxy._pw_raw, name)(*args, **kwargs)
        return wrap_result(proxy, proxy, result, checkout)

    member = Member(name, kind, build_guard(method, member=None), use_stand_in)
    guard: Callable[..., Any] = build_guard(method, member=member)
    if kind is MemberKind.EXECUTES_SCRIPT:
        return _refuse_in_blocks(guard)
    if kind is MemberKind.EXECUTES_LAZILY:
        return _record_lazy_statement(guard)
    if kind is MemberKind.SUBSCRIBES:
        return _retain_proxy(guard)
    return guard


def _guard_local(
    method: Callable[..., Any], *, kind: MemberKind, on_connection: bool, member: Member | None
) -> Callable[..., Any]:
    dirty_flags, is_buffered = DIRTY_FLAGS.get(kind, 0), kind is MemberKind.BUFFERED
    uses_connection = kind is MemberKind.NEEDS_CONNECTION

    def local(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        proxy = self if on_connection else self._pw_proxy
        if (checkout := proxy._pw_checkout) is None:
            if not (is_buffered and proxy._pw_framework_managed):
                raise build_released_error()
        elif self is proxy or uses_connection:
            checkout.section_count += 1
            try:
                if checkout.binding and member is not None:
                    return reroute(self, checkout, member, args, kwargs)
                checkout.dirty_flags |= dirty_flags
                result = method(self._pw_raw, *args, **kwargs)
                return None if result is None else wrap_result(self, proxy, result, checkout)
            except Exception as error:
                if checkout.aborted and checkout.connection.abort_reason:  # the pool closed it
                    raise checkout.build_abort_error() from error
                raise
            finally:
                checkout.section_count -= 1
        elif dirty_flags:
            checkout.dirty_flags |= dirty_flags
        # A call without `*` stays inside the interpreter's loop (benchmark: select).
        result = method(self._pw_raw, *args, **kwargs) if args or kwargs else method(self._pw_raw)
        return result if type(result) in _ROW_TYPES else wrap_result(self, proxy, result, checkout)

    async def local_async(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        proxy = self if on_connection else self._pw_proxy
        if (checkout := proxy._pw_checkout) is None:
            if not (is_buffered and proxy._pw_framework_managed):
                raise build_released_error()
        elif self is proxy:
            checkout.section_count += 1
            try:
                if checkout.binding and member is not None:
                    return await reroute_async(
                        self, checkout, member, args, kwargs, is_awaited=True
                    )
                checkout.dirty_flags |= dirty_flags
                result = await method(self._pw_raw, *args, **kwargs)
                return wrap_result(self, proxy, result, checkout)
            finally:
                checkout.section_count -= 1
        elif dirty_flags:
            checkout.dirty_flags |= dirty_flags
        result = await method(self._pw_raw, *args, **kwargs)
        return result if type(result) in _ROW_TYPES else wrap_result(self, proxy, result, checkout)

    return local_async if inspect.iscoroutinefunction(method) else local


def _guard_io(
    method: Callable[..., Any],
    *,
    kind: MemberKind,
    on_connection: bool,
    direct: bool,
    member: Member | None,
) -> Callable[..., Any]:
    dirty_flags, implied = DIRTY_FLAGS.get(kind, 0), _IMPLIED_EFFECTS.get(kind, PLAIN)
    takes_sql, is_prepared = kind in _TAKES_SQL, kind is MemberKind.EXECUTES_PREPARED
    is_lazy = kind is MemberKind.EXECUTES_LAZILY
    # asyncpg's decorators hide that these are coroutine functions.
    is_async = inspect.iscoroutinefunction(
        inspect.unwrap(method, stop=inspect.iscoroutinefunction)
        if is_prepared or implied & (COMMITS | ROLLS_BACK)
        else method
    )
    is_many, takes_proxy = kind is MemberKind.EXECUTES_MANY, direct
    name = getattr(method, "__name__", "")
    concerns_hook = kind is MemberKind.WRITES or is_hook_sensitive(name, on_connection)
    if is_many or name.startswith("copy_"):
        method, takes_proxy = _guard_bulk(method, is_many=is_many, direct=direct), True

    def record_without_sql(self: Any, checkout: Checkout) -> int:
        if is_prepared:
            return checkout.record_statement(self._pw_raw.get_query())
        effects = checkout.record_effects(implied) if implied else PLAIN
        return effects | replay.check_method(name) if (replay := checkout.hook_replay) else effects

    def intercept(checkout: Checkout, effects: int, target: Any, args: Any, kwargs: Any) -> Any:
        async def call() -> Any:
            result = method(target, *args, **kwargs)
            return await result if is_async else result

        if (replay := checkout.hook_replay) and replay.is_recording:
            raw = target._pw_raw if takes_proxy else target
            replay.record_call(checkout, effects, name, raw, args, kwargs)
        can_wait = is_async or not checkout.connection.is_async
        arguments = *args[takes_sql:], *kwargs.values()
        return run_intercepted(
            checkout, effects, call, arguments, is_lazy=is_lazy or not can_wait, can_wait=can_wait
        )

    # There is no call between reading `_pw_checkout` and incrementing `active_call_count`, so no
    # other thread runs between them. The two guards differ only by `await` (benchmark: select).
    def blocking(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        proxy = self if on_connection else self._pw_proxy
        started = monotonic()
        if (checkout := proxy._pw_checkout) is None:
            raise build_released_error()
        checkout.active_call_count += 1
        if checkout.binding and member is not None:
            checkout.active_call_count -= 1
            return reroute(self, checkout, member, args, kwargs)
        checkout.sql_since = started
        checkout.dirty_flags |= dirty_flags
        effects = PLAIN
        try:
            if takes_sql:
                effects = checkout.record_statement(args[0] if args else _find_sql(kwargs))
            elif implied or is_prepared or concerns_hook:
                effects = record_without_sql(self, checkout)
            target = self if takes_proxy else self._pw_raw
            if effects & INTERCEPTED:
                result = run_sync(intercept(checkout, effects, target, args, kwargs))
            else:
                result = method(target, *args, **kwargs) if args or kwargs else method(target)
        except BaseException as error:
            checkout.record_call_error(started, error, effects)
            raise
        else:
            checkout.record_call_end(started, effects)
        finally:
            checkout.active_call_count -= 1
        if type(result) in _ROW_TYPES:
            return result
        if type(result) is CoroutineType:
            checkout.section_count += 1  # the coroutine is bound to this connection
            return _finish_call(self, checkout, result)
        return result if direct else wrap_result(self, proxy, result, checkout)

    async def awaiting(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        proxy = self if on_connection else self._pw_proxy
        started = monotonic()
        if (checkout := proxy._pw_checkout) is None:
            raise build_released_error()
        checkout.active_call_count += 1
        if checkout.binding and member is not None:
            checkout.active_call_count -= 1
            return await reroute_async(self, checkout, member, args, kwargs, is_awaited=True)
        checkout.sql_since = started
        checkout.dirty_flags |= dirty_flags
        effects = PLAIN
        try:
            if takes_sql:
                effects = checkout.record_statement(args[0] if args else _find_sql(kwargs))
            elif implied or is_prepared or concerns_hook:
                effects = record_without_sql(self, checkout)
            target = self if takes_proxy else self._pw_raw
            if effects & INTERCEPTED:
                result = await intercept(checkout, effects, target, args, kwargs)
            else:
                result = await method(target, *args, **kwargs)
        except BaseException as error:
            checkout.record_call_error(started, error, effects)
            raise
        else:
            checkout.record_call_end(started, effects)
        finally:
            checkout.active_call_count -= 1
        if direct or type(result) in _ROW_TYPES:
            return result
        return wrap_result(self, proxy, result, checkout)

    return awaiting if is_async else blocking


def _find_sql(kwargs: Mapping[str, Any]) -> Any:
    names = ("query", "sql", "command", "statement", "operation")
    return next((kwargs[name] for name in names if name in kwargs), "unknown")


def _guard_bulk(method: Callable[..., Any], *, is_many: bool, direct: bool) -> Callable[..., Any]:
    """Wrap executemany() or a COPY, which runs the caller's code. The result takes the proxy."""

    def run_bulk(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        checkout = self._pw_proxy._pw_require_checkout()
        connection, was_autocommitted = checkout.connection, checkout.autocommitted
        if is_many:
            checkout.batch_at = monotonic()
            # If it fails partway in autocommit, the earlier rows stay committed.
            if not connection.executemany_is_atomic and not checkout.transaction_depth:
                is_autocommit = connection.autocommits and not connection.get_status()
                checkout.autocommitted = was_autocommitted or is_autocommit
        args = tuple(exclude_caller_time(checkout, value) for value in args)
        kwargs = {name: exclude_caller_time(checkout, value) for name, value in kwargs.items()}
        return method(self if direct else self._pw_raw, *args, **kwargs)

    return run_bulk


async def _await_call(raw: object, call: Coroutine[Any, Any, Any]) -> Any:
    return await call


_guard_coroutine: Final = guard_method(_await_call, MemberKind.PERFORMS_IO)


async def _finish_call(owner: Proxy, checkout: Checkout, call: Coroutine[Any, Any, Any]) -> Any:
    try:
        return await _guard_coroutine(owner, call)
    finally:
        checkout.section_count -= 1


def guard_await(self: Proxy) -> Any:
    """The `__await__` of a proxy."""
    return _guard_coroutine(self, self._pw_raw).__await__()


def _refuse_in_blocks(guard: Callable[..., Any]) -> Callable[..., Any]:
    def run_script(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        if self._pw_proxy._pw_require_checkout().transaction_depth:
            raise TransactionError("a script would commit the transaction block that it is in")
        return guard(self, *args, **kwargs)

    return run_script


def _record_lazy_statement(guard: Callable[..., Any]) -> Callable[..., Any]:
    def start(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        result = guard(self, *args, **kwargs)
        self._pw_proxy._pw_require_checkout().record_lazy_statement()
        return result

    return start


def _retain_proxy(guard: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(guard)
    def subscribe(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        self._pw_proxy._pw_require_checkout().unwrapped_proxy = self._pw_proxy
        return guard(self, *args, **kwargs)

    return subscribe


def _guard_listening(method: Callable[..., Any]) -> Callable[..., Any]:
    def listen(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        proxy = self._pw_proxy
        proxy._pw_require_checkout().mark_dirty(UNTRACKED_USE)
        relay = _relay_events_async if proxy._pw_connection_class.is_async else _relay_events
        return relay(proxy, lambda: method(self._pw_raw, *args, **kwargs))

    return listen


def _relay_events(proxy: ConnectionProxy, start: Callable[[], Any]) -> Iterator[Any]:
    proxy._pw_require_checkout().pin(UNTRACKED_USE)
    with contextlib.closing(start()) as events:
        for event in events:
            yield event
            proxy._pw_require_checkout()


async def _relay_events_async(
    proxy: ConnectionProxy, start: Callable[[], Any]
) -> AsyncIterator[Any]:
    await proxy._pw_pin()
    async with contextlib.aclosing(start()) as events:
        async for event in events:
            yield event
            proxy._pw_require_checkout()
