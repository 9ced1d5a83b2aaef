"""The sqlite3 connection proxy of a native pool, with a faster guard for loops over a cursor."""

import sqlite3
from collections.abc import Iterator
from time import monotonic
from typing import Any

from poolwarden.connections.checkout import DETACHING
from poolwarden.connections.driver_connection import MemberKind
from poolwarden.proxies.base import ConnectionProxy, build_released_error
from poolwarden.proxies.connection import BlockingProxy
from poolwarden.proxies.wrappers import guard_method, wrap_result


def get_total_changes(proxy: ConnectionProxy) -> Any:
    connection: Any = proxy._pw_require_checkout().connection
    return connection.change_counters.get_total_changes()


def _iterate_rows(cursor: Any) -> Iterator[Any]:
    """The guard of `__next__`, inlined (benchmark: a million rows on sqlite3).

    Each row runs SQL, for any length of time, so each needs the release check and the timestamps
    that the timeouts depend on. Reading ahead would change what a loop that writes or breaks sees.
    """
    proxy, raw = cursor._pw_proxy, cursor._pw_raw
    while True:
        started = monotonic()
        if (checkout := proxy._pw_checkout) is None:
            raise build_released_error()
        checkout.active_call_count += 1
        if checkout.binding == DETACHING:  # another thread may be closing the connection
            checkout.active_call_count -= 1
            yield from iter(cursor.__next__, object())
            return
        checkout.sql_since = started
        try:
            row = next(raw)
        except BaseException as error:
            checkout.record_call_error(started, error)
            if isinstance(error, StopIteration):
                return
            raise
        else:
            checkout.sql_ended = now = monotonic()
            checkout.sql_time += now - started
            checkout.sql_since = now if checkout.active_call_count > 1 else 0.0
        finally:
            checkout.active_call_count -= 1
        yield row


def _wrap_cursor(proxy: ConnectionProxy, cursor: Any) -> Any:
    children = proxy._pw_children
    if type(cursor) is sqlite3.Cursor and (
        getattr(children.get(sqlite3.Cursor), "__iter__", None) is not _iterate_rows
    ):
        cursor_class: Any = proxy._pw_find_child_class(cursor)
        cursor_class.__iter__ = _iterate_rows
    return wrap_result(proxy, proxy, cursor, proxy._pw_checkout)


def _execute(proxy: ConnectionProxy, /, *args: Any, **kwargs: Any) -> Any:
    return _wrap_cursor(proxy, proxy._pw_raw.execute(*args, **kwargs))


class Sqlite3Proxy(BlockingProxy):
    __slots__ = ()
    total_changes = property(get_total_changes)
    execute = guard_method(_execute, MemberKind.EXECUTES_SQL, on_connection=True, direct=True)

    def cursor(self, /, *args: Any, **kwargs: Any) -> Any:
        self._pw_require_checkout()
        return _wrap_cursor(self, self._pw_raw.cursor(*args, **kwargs))
