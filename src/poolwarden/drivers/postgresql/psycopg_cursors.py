"""Reuses psycopg's cursors.

Making a cursor and its adapters is a fifth of a small query's time (benchmark: select). So one is
kept for each recent statement, and used again once nothing refers to its last result.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Final

from poolwarden.connections.driver_connection import DriverConnection
from poolwarden.proxies.wrappers import wrap_result

_MAX_CURSORS: Final = 32
# A cursor's loaders read these once, and SET LOCAL may have changed them.
_FORMAT_SETTINGS: Final = (b"TimeZone", b"DateStyle", b"IntervalStyle", b"client_encoding")
# After one of these, the cursor has other loaders, or may be referred to without its proxy.
_DISQUALIFYING_METHODS: Final = (
    "execute",
    "executemany",
    "copy",
    "stream",
    "__iter__",
    "__aiter__",
)


class Cursors:
    """Valid for one state of the connection's attributes: a change needs a new instance."""

    def __init__(self, connection: DriverConnection) -> None:
        self._connection = weakref.proxy(connection)
        self._raw = raw = connection.raw
        self._pgconn = raw.pgconn
        self._formats = self._read_formats()
        self._idle: dict[object, Any] = {}
        self._in_use: dict[object, tuple[str, Any]] = {}  # by a weak reference to the proxy

    def get_cursor(self, sql: Any) -> Any:
        idle = self._idle
        cursor = idle.pop(sql, None) if sql.__class__ is str else None
        if cursor is not None:
            return cursor
        if len(idle) >= _MAX_CURSORS:
            return idle.pop(next(iter(idle.copy())))
        return self._connection.outer.cursor()

    def cache_cursor[T](self, sql: Any, cursor: Any, result: T) -> T:
        """Keep the cursor, without its rows or parameters, and pass `result` through."""
        if sql.__class__ is str and not cursor._closed and len(self._idle) < _MAX_CURSORS:
            cursor._reset()
            cursor._tx.set_pgresult(None, set_loaders=False)
            self._idle[sql] = cursor
        return result

    def can_reuse_cursor(self, checkout: Any, sql: Any) -> bool:
        # In a pipeline the result arrives later, at a cursor that may have been reused by then.
        if checkout.dirty_flags or sql.__class__ is not str or self._raw._pipeline:
            return False
        return not self._pgconn.transaction_status or self._read_formats() == self._formats

    def wrap_cursor(self, proxy: Any, sql: str, cursor: Any) -> Any:
        # The statement itself may have changed a format, with set_config().
        if self._pgconn.transaction_status and self._read_formats() != self._formats:
            return wrap_result(proxy, proxy, cursor, None)
        child_class = proxy._pw_children.get(type(cursor)) or proxy._pw_find_child_class(cursor)
        child = _derive_reusable_class(child_class)()
        child._pw_raw, child._pw_proxy, child._pw_in_use = cursor, proxy, self._in_use
        self._in_use[weakref.ref(child, self._reclaim_cursor)] = sql, cursor
        return child

    def _reclaim_cursor(self, reference: object) -> None:
        if cached := self._in_use.pop(reference, None):
            self.cache_cursor(*cached, None)

    def _read_formats(self) -> list[bytes | None]:
        read_setting: Callable[[bytes], bytes | None] = self._pgconn.parameter_status
        return list(map(read_setting, _FORMAT_SETTINGS))


@functools.cache
def _derive_reusable_class(base: type) -> type:
    def derive_method(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def disqualify_and_call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            self._pw_in_use.pop(weakref.ref(self), None)
            return method(self, *args, **kwargs)

        return disqualify_and_call

    names = (name for name in _DISQUALIFYING_METHODS if hasattr(base, name))
    methods = {name: derive_method(getattr(base, name)) for name in names}
    return type(base.__name__, (base,), {"__slots__": ("_pw_in_use",), **methods})


def execute(proxy: Any, query: Any, params: Any = None, **options: Any) -> Any:
    """`conn.execute`."""
    checkout = proxy._pw_checkout
    if (
        options
        or checkout is None
        or not ((cursors := checkout.connection.cursors).can_reuse_cursor(checkout, query))
    ):
        return wrap_result(proxy, proxy, proxy._pw_raw.execute(query, params, **options), checkout)
    return cursors.wrap_cursor(proxy, query, cursors.get_cursor(query).execute(query, params))


async def execute_async(proxy: Any, query: Any, params: Any = None, **options: Any) -> Any:
    checkout = proxy._pw_checkout
    if (
        options
        or checkout is None
        or not ((cursors := checkout.connection.cursors).can_reuse_cursor(checkout, query))
    ):
        cursor = await proxy._pw_raw.execute(query, params, **options)
        return wrap_result(proxy, proxy, cursor, checkout)
    return cursors.wrap_cursor(proxy, query, await cursors.get_cursor(query).execute(query, params))
