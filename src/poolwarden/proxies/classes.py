"""Builds a proxy class for each driver class, with one guard for each member."""

import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import _GeneratorContextManagerBase
from types import (
    AsyncGeneratorType,
    FunctionType,
    GeneratorType,
    MethodDescriptorType,
    WrapperDescriptorType,
)
from typing import Any, Final

from poolwarden.connections.driver_connection import (
    BufferedRowReader,
    MemberKind,
    classify_members,
    strip_wrappers,
)
from poolwarden.connections.flags import ATTRIBUTES_CHANGED, NEEDS_CLEANUP
from poolwarden.proxies import iteration
from poolwarden.proxies.base import ChildProxy, ConnectionProxy, Proxy, build_released_error
from poolwarden.proxies.rerouting import Member, reroute
from poolwarden.proxies.wrappers import (
    DIRTY_FLAGS,
    METHOD_REPLACEMENTS,
    UNTRACKED_USE,
    decorate_method,
    guard_await,
    guard_method,
    wrap_result,
)

_PROTOCOLS: Final = classify_members(
    performs_io="__enter__ __exit__ __aenter__ __aexit__ __next__ __anext__ "
    "__getitem__ __setitem__",
    local="__iter__ __aiter__ __len__",
)
_PROTOCOL_NAMES: Final = {*_PROTOCOLS, "__await__"}
_CLOSERS: Final = ("close", "aclose", "__exit__", "__aexit__")
_PLAIN_METHOD_TYPES: Final = (FunctionType, MethodDescriptorType, WrapperDescriptorType)
# Work that a driver starts lazily: streams, and blocks such as COPY and pipelines.
_LAZY_TYPES: Final = (GeneratorType, AsyncGeneratorType, _GeneratorContextManagerBase)
_LAZY_MEMBERS: Final = classify_members(performs_io="send asend throw athrow close aclose")
# An object of an unlisted type that has one of these methods may reach the server.
_DATABASE_METHODS: Final = ("execute", "executemany", "cursor", "commit")
_MAX_CHILD_CLASSES: Final = 1000  # a row factory may make a class for each query


def build_proxy_class[P: Proxy](
    base: type[P],
    sample: object,
    members: Mapping[str, MemberKind],
    fast_paths: Mapping[str, Callable[..., Any]] | None = None,
    read_buffered_rows: BufferedRowReader | None = None,
) -> type[P]:
    """Return a subclass of `base` with a guard for each member of `sample` that `base` lacks."""
    driver_class = type(strip_wrappers(sample))
    on_connection = issubclass(base, ConnectionProxy)
    is_wrapped = driver_class is not type(sample)
    namespace: dict[str, Any] = {"__slots__": ()}
    # Some drivers set an attribute only once it has a value.
    optional = (n for n, kind in members.items() if kind is MemberKind.LOCAL and n[0] != "_")
    for name in {*dir(strip_wrappers(sample)), *optional}:
        if hasattr(base, name) or (name.startswith("__") and name not in _PROTOCOL_NAMES):
            continue
        kind = members.get(name) or _PROTOCOLS.get(name, MemberKind.UNKNOWN)
        member: Any = inspect.getattr_static(driver_class, name, None)
        if name == "__await__":
            namespace[name] = guard_await
        elif kind is MemberKind.COMPOSED:
            namespace[name] = METHOD_REPLACEMENTS.get(member, member)
        elif _is_error_class(member):
            namespace[name] = member
        elif not _is_method(member):
            namespace[name] = _guard_attribute(name, kind, on_connection=on_connection)
        elif fast_paths and name in fast_paths:
            guard = guard_method(fast_paths[name], kind, on_connection=True, direct=True)
            namespace[name] = functools.wraps(member)(guard)
        else:
            is_plain = not is_wrapped and _is_plain_method(member)
            method = member if is_plain else _forward_call(name, member)
            method = decorate_method(driver_class, name, method)
            if driver_class is AsyncGeneratorType and kind is MemberKind.PERFORMS_IO:
                method = _mark_awaitable(method)
            guard = guard_method(method, kind, on_connection=on_connection)
            if name in ("__iter__", "__aiter__") and kind is MemberKind.BUFFERED:
                guard = iteration.guard_buffered_iteration(guard)
            elif name in ("__iter__", "__aiter__") and read_buffered_rows:
                guard = iteration.guard_paged_iteration(
                    guard, read_buffered_rows, is_async=name == "__aiter__"
                )
            elif name == "fetchone" and kind is MemberKind.BUFFERED:
                guard = iteration.guard_fetchone(guard, method)
            elif name in _CLOSERS:
                guard = _guard_closer(guard, name, is_harmless=hasattr(driver_class, "close"))
            namespace[name] = functools.wraps(member)(guard)
    return type(driver_class.__name__, (base,), namespace)


def find_child_class(proxy: ConnectionProxy, sample: object) -> type[ChildProxy] | None:
    """Return the proxy class for `sample`, or None if it cannot reach the server."""
    children, driver_class = proxy._pw_children, type(strip_wrappers(sample))
    # One wrapper class can stand for several driver classes.
    key: Any = driver_class if driver_class is type(sample) else (type(sample), driver_class)
    if key not in children:
        if len(children) > _MAX_CHILD_CLASSES:
            children.clear()
        children[key] = _build_child_class(proxy, sample, driver_class)
    return children[key]


def _build_child_class(
    proxy: ConnectionProxy, sample: object, driver_class: type
) -> type[ChildProxy] | None:
    connection_class, is_tracked = proxy._pw_connection_class, False
    if isinstance(sample, _LAZY_TYPES):
        members, dirty_flags = _LAZY_MEMBERS, NEEDS_CLEANUP
    elif (listed := _find_by_class(connection_class.child_types, driver_class)) is not None:
        members, dirty_flags = dict(listed), 0
        is_tracked = issubclass(driver_class, connection_class.tracked_child_types)
    elif _may_reach_server(sample):
        members, dirty_flags = {}, UNTRACKED_USE
    else:
        return None
    read_buffered_rows = _find_by_class(connection_class.buffered_row_readers, driver_class)
    base = _DelegatingProxy if not members and hasattr(driver_class, "__getattr__") else ChildProxy
    child_class = build_proxy_class(base, sample, members, read_buffered_rows=read_buffered_rows)
    child_class._pw_dirty_flags, child_class._pw_tracked = dirty_flags, is_tracked
    return child_class


class _DelegatingProxy(ChildProxy):
    """For an unknown object whose members `dir` does not list."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        checkout = self._pw_proxy._pw_require_checkout()
        member = getattr(self._pw_raw, name)
        if callable(member):
            return guard_method(_forward_call(name, member), MemberKind.UNKNOWN).__get__(self)
        return wrap_result(self, self._pw_proxy, member, checkout)


def _find_by_class[T](table: Mapping[type, T], driver_class: type) -> T | None:
    return next((table[base] for base in driver_class.__mro__ if base in table), None)


def _may_reach_server(sample: object) -> bool:
    if inspect.isclass(sample):  # such as a cursor_factory
        return False
    try:
        return any(callable(getattr(sample, name, None)) for name in _DATABASE_METHODS)
    except LookupError:  # a row class whose `__getattr__` looks a column up
        return False


def _is_error_class(member: object) -> bool:
    return isinstance(member, type) and issubclass(member, Exception)


def _is_plain_method(member: object) -> bool:
    kind = type(member)
    return kind in _PLAIN_METHOD_TYPES or kind.__name__ == "cython_function_or_method"


def _is_method(member: object) -> bool:
    """Instrumentation replaces a method with a wrapper object that imitates it."""
    return _is_plain_method(strip_wrappers(member)) or isinstance(member, functools.partialmethod)


def _mark_awaitable(method: Callable[..., Any]) -> Callable[..., Any]:
    """An async generator's methods return awaitables, and their guards must cover the await."""

    @inspect.markcoroutinefunction
    @functools.wraps(method)
    def call(*args: Any) -> Any:
        return method(*args)

    return call


def _forward_call(name: str, member: Any) -> Callable[..., Any]:
    """Return a function that calls the method `name` through any wrapper."""

    def call(raw: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = getattr(raw, name)(*args, **kwargs)
        return raw if result is strip_wrappers(raw) else result

    async def call_async(raw: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = await getattr(raw, name)(*args, **kwargs)
        return raw if result is strip_wrappers(raw) else result

    return functools.wraps(member)(call_async if inspect.iscoroutinefunction(member) else call)


def _guard_attribute(name: str, kind: MemberKind, *, on_connection: bool) -> property:
    dirty_flags = DIRTY_FLAGS.get(kind, 0)

    def read(self: Proxy) -> Any:
        proxy = self._pw_proxy
        if (checkout := proxy._pw_checkout) is not None:
            if dirty_flags:
                checkout.dirty_flags |= dirty_flags
                if name in ("pgconn", "pgconn_ptr", "notifies"):
                    checkout.connection.flush_pipeline()
        elif name == "closed":
            return True
        # A cursor's own `rowcount` and `description` stay readable after the release.
        elif self is proxy or kind is not MemberKind.LOCAL:
            raise build_released_error()
        return wrap_result(self, proxy, getattr(self._pw_raw, name), checkout)

    def write(self: Proxy, value: Any) -> None:
        proxy = self._pw_proxy
        checkout = proxy._pw_require_checkout()
        is_unchanged = kind is MemberKind.LOCAL and getattr(self._pw_raw, name, None) is value
        # A cursor's attribute matters only where a fast path reuses cursors.
        if not is_unchanged and (self is proxy or proxy._pw_connection_class.fast_paths):
            checkout.mark_dirty(dirty_flags | ATTRIBUTES_CHANGED)
        setattr(self._pw_raw, name, value)

    def write_stand_in(self: Proxy, value: Any) -> None:
        # A blocking driver's setter may need the server, and it can wait for a connection.
        checkout = self._pw_proxy._pw_require_checkout()
        if not checkout.connection.is_async:
            checkout.context.multiplexer.attach_without_await(checkout)
        write(self, value)

    def guard_access(access: Callable[..., Any], member: Member) -> Callable[..., Any]:
        def guarded_access(self: Proxy, /, *args: Any) -> Any:
            if (checkout := self._pw_proxy._pw_checkout) is None:
                return access(self, *args)
            checkout.section_count += 1
            try:
                if checkout.binding:
                    return reroute(self, checkout, member, args, {})
                return access(self, *args)
            finally:
                checkout.section_count -= 1

        return guarded_access

    if not on_connection and kind is not MemberKind.UNKNOWN:
        return property(read, write)
    return property(
        guard_access(read, Member(name, MemberKind.LOCAL, read, read)),
        guard_access(write, Member(name, MemberKind.LOCAL, write, write_stand_in)),
    )


def _guard_closer(guard: Callable[..., Any], name: str, *, is_harmless: bool) -> Callable[..., Any]:
    """After the release, closing does nothing, unless that could be taken for a commit."""
    is_async = name in ("aclose", "__aexit__")

    def close(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        proxy = self._pw_proxy
        if proxy._pw_checkout is None and (is_harmless or (args and args[0] is not None)):
            is_awaited = is_async or (name == "close" and proxy._pw_connection_class.is_async)
            return _do_nothing() if is_awaited else None
        # psycopg compares the target of a `Rollback` by identity.
        target = getattr(args[1], "transaction", None) if len(args) == 3 else None
        if isinstance(target, ChildProxy):
            args[1].transaction = target._pw_raw
        return guard(self, *args, **kwargs)

    return close


async def _do_nothing() -> None:
    pass
