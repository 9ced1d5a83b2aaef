"""psycopg's cursors, without the cost of a proxy (benchmark: Core select)."""

import functools
from typing import Any, Final

import psycopg
from sqlalchemy.dialects.postgresql.psycopg import (
    AsyncAdapt_psycopg_cursor,
    AsyncAdapt_psycopg_ss_cursor,
)
from sqlalchemy.util.concurrency import in_greenlet

from poolwarden.adapter_api import multiplexing
from poolwarden.adapter_api.checkouts import get_checkout, require_checkout
from poolwarden.sqlalchemy import async_adapters, checkout_proxy, records
from poolwarden.sqlalchemy.drivers.cursors import build_guarded_class, create_proxied_cursor

_MAX_CACHED_DESCRIPTIONS: Final = 256
_STOCK_DESCRIPTION: Final[Any] = psycopg.Cursor.description


@functools.lru_cache(maxsize=64)
def _build_cursor_class(cursor_class: Any) -> Any:
    """Cache `description`: SQLAlchemy reads it after each query, and psycopg rebuilds it."""
    guarded_class = build_guarded_class(cursor_class)
    if cursor_class.description is not _STOCK_DESCRIPTION:
        return guarded_class
    build_description = _STOCK_DESCRIPTION.fget

    def get_description(self: Any) -> Any:
        result = self.pgresult
        checkout: Any = get_checkout(self._pw_proxy)
        # A dirty flag may stand for a change of the encoding or of the registered types.
        if (
            result is None
            or checkout is None
            or checkout.dirty_flags
            or not (column_count := result.nfields)
        ):
            return build_description(self)
        indexes, cache = range(column_count), self._pw_proxy._pw_get_record().descriptions
        key = *map(result.fname, indexes), *map(result.ftype, indexes), *map(result.fmod, indexes)
        if (columns := cache.get(key)) is None:
            if len(cache) >= _MAX_CACHED_DESCRIPTIONS:
                cache.clear()
            columns = cache[key] = build_description(self)
        return columns.copy()

    members = {"description": property(get_description), "__slots__": ()}
    return type(cursor_class.__name__, (guarded_class,), members)


@functools.lru_cache(maxsize=64)
def _has_stock_cursor_method(connection_class: type) -> bool:
    """Return False for a wrapper, a subclass or a patch whose `cursor()` must be called."""
    method = getattr(connection_class, "cursor", None)
    code = getattr(method, "__code__", None)
    return (
        issubclass(connection_class, psycopg.BaseConnection)
        and not hasattr(method, "__wrapped__")
        and getattr(code, "co_qualname", None) in ("Connection.cursor", "AsyncConnection.cursor")
        and method.__module__.startswith("psycopg.")
    )


class CheckoutProxy(checkout_proxy.CheckoutProxy):
    __slots__ = ()

    def cursor(self, *args: Any, **kwargs: Any) -> Any:
        checkout = require_checkout(self)
        raw = (connection := checkout.connection).outer
        if checkout.binding and self._pw_get_record().is_wrapped:
            if connection.is_async and in_greenlet():  # a stand-in's cursor would not be traced
                multiplexing.attach(checkout)
            return create_proxied_cursor(self, *args, **kwargs)
        if (
            args
            or kwargs
            or not _has_stock_cursor_method(type(raw))  # type: ignore[arg-type]
            or raw.closed
            or not issubclass(type(cursor_class := raw.cursor_factory), type)
        ):
            return create_proxied_cursor(self, *args, **kwargs)
        cursor = _build_cursor_class(cursor_class)(raw, row_factory=raw.row_factory)
        cursor._pw_proxy = self
        # After a concurrent detach, the factories and adapters may have been another borrower's.
        return cursor if checkout.connection is connection else self.cursor()


class _AsyncCursor(AsyncAdapt_psycopg_cursor):
    __slots__ = ()

    def _aenter_cursor(self, cursor: Any) -> Any:
        return cursor  # the result of psycopg's `__aenter__`, without two greenlet switches


class _AdapterMixin(async_adapters.AdapterMixin):
    __slots__ = ()

    def cursor(self: Any, name: Any = None, /) -> Any:
        return AsyncAdapt_psycopg_ss_cursor(self, name) if name else _AsyncCursor(self)  # type: ignore[no-untyped-call]


class Record(records.Record):
    adapter_mixin = _AdapterMixin

    @functools.cached_property
    def descriptions(self) -> dict[object, Any]:
        return {}
