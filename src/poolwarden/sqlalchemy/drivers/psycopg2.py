"""psycopg2's helpers, such as `sql` and `execute_values`, reject a proxy for a cursor.

Such a cursor cannot move to another connection, so it pins its checkout while it is open.
"""

import functools
import weakref
from typing import Any

from psycopg2 import extensions

from poolwarden.adapter_api import multiplexing
from poolwarden.adapter_api.checkouts import get_checkout, require_checkout
from poolwarden.adapter_api.extension import run_sync, strip_wrappers
from poolwarden.sqlalchemy import checkout_proxy, records
from poolwarden.sqlalchemy.drivers.cursors import build_guarded_class, create_proxied_cursor


@functools.lru_cache(maxsize=64)
def _build_detaching_class(cursor_class: Any) -> Any:
    """Closing the cursor is the first opportunity for `multiplex="always"` to detach."""

    def close(self: Any) -> None:
        cursor_class.close(self)
        proxy = getattr(self, "_pw_proxy", None)  # unset on a closed cursor's replacement
        if proxy is not None and (checkout := get_checkout(proxy)) is not None:
            run_sync(multiplexing.detach_if_always(checkout))

    members = {"close": close, "__slots__": ()}
    return type(cursor_class.__name__, (build_guarded_class(cursor_class),), members)


class CheckoutProxy(checkout_proxy.CheckoutProxy):
    __slots__ = ()

    def cursor(self, name: Any = None, cursor_factory: Any = None, *args: Any, **kw: Any) -> Any:
        checkout, build_class = require_checkout(self), build_guarded_class
        checkout.section_count += 1
        try:
            if checkout.binding:
                multiplexing.attach(checkout)
                build_class = _build_detaching_class
            raw = checkout.connection.outer
            cursor_class = cursor_factory or raw.cursor_factory or extensions.cursor
            # An agent's transparent wrapper passes `isinstance`, and wraps the guarded cursor.
            is_foreign = not isinstance(raw, extensions.connection)
            if name is not None or is_foreign or not issubclass(type(cursor_class), type):
                return create_proxied_cursor(self, name, cursor_factory, *args, **kw)
            cursor = raw.cursor(None, build_class(cursor_class), *args, **kw)
            cursor._pw_proxy, cursor_refs = self, self._pw_get_record().cursor_refs
            cursor_refs.add(weakref.ref(strip_wrappers(cursor), cursor_refs.discard))
            return cursor
        finally:
            checkout.section_count -= 1

    def _pw_get_pin_reason(self) -> str | None:
        if reason := super()._pw_get_pin_reason():
            return reason
        cursors = (reference() for reference in self._pw_record.cursor_refs.copy())
        is_open = any(c is not None and c._pw_proxy is self and not c.closed for c in cursors)
        return "an open psycopg2 cursor or an unread Result" if is_open else None


class Record(records.Record):
    @functools.cached_property
    def cursor_refs(self) -> set[weakref.ref[Any]]:
        return set()
