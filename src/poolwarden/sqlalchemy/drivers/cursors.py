"""Subclasses of a driver's cursor that report their statements to the checkout, as a proxy does.

A driver's C functions accept them, and their fetch methods need no guard (benchmark: Core select).
"""

import functools
import sys
from typing import Any, Final

from poolwarden.adapter_api.checkouts import NEEDS_CLEANUP, require_checkout
from poolwarden.adapter_api.extension import (
    MemberKind,
    classify_members,
    decorate_method,
    guard_method,
)
from poolwarden.errors import PoolError

_GUARDED_METHODS: Final = classify_members(
    executes_sql="execute copy_expert",
    executes_lazily="copy stream",
    needs_connection="mogrify",
    executes_many="executemany",
    writes="copy_from",
    performs_io="copy_to",
    unknown="callproc",
)
# These packages run no SQL through `cursor.connection`.
_TRUSTED_PACKAGES: Final = ("poolwarden", "psycopg", "psycopg2", "sqlalchemy")
# These read its attributes for every statement, so unwrapping would cost every checkout a reset.
_AGENT_PACKAGES: Final = ("ddtrace.", "opentelemetry.", "sentry_sdk.")


def cursor(raw: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A guard looks this name up on the stand-in of a detached connection."""
    return raw.cursor(*args, **kwargs)


# For server-side cursors, and for a connection that instrumentation or the application wraps.
create_proxied_cursor: Final = guard_method(cursor, MemberKind.LOCAL)


@functools.lru_cache(maxsize=256)
def is_trusted_module(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _TRUSTED_PACKAGES


def _refuse_replacement(cursor: Any, replacement: object) -> None:
    """A cursor that cannot be rebound pins its checkout until it is closed."""
    if not cursor.closed:
        raise PoolError("this cursor belongs to a connection that its checkout has left")


@functools.lru_cache(maxsize=64)
def build_guarded_class(cursor_class: Any) -> Any:
    """Return a subclass of `cursor_class`. The caller sets `_pw_proxy` on each instance."""
    get_raw_connection = cursor_class.connection.__get__

    def get_connection(self: Any) -> Any:
        caller = str(sys._getframe(1).f_globals.get("__name__"))
        if is_trusted_module(caller):
            return get_raw_connection(self)
        proxy = self._pw_proxy
        checkout: Any = require_checkout(proxy)
        if proxy._pw_get_record().accepts_proxies or caller.startswith(_AGENT_PACKAGES):
            return proxy
        checkout.pin(NEEDS_CLEANUP)
        # Unwrapping the checkout's own proxy would prevent the reclaim of a dropped connection.
        return checkout.connection.record.proxy.unwrap()

    members: dict[str, Any] = {
        name: guard_method(
            decorate_method(cursor_class, name, getattr(cursor_class, name)),
            kind,
            direct=name == "execute",
        )
        for name, kind in _GUARDED_METHODS.items()
        if hasattr(cursor_class, name)
    }
    members["connection"] = property(get_connection)
    members["_pw_raw"] = property(lambda self: self, _refuse_replacement)
    return type(cursor_class.__name__, (cursor_class,), {**members, "__slots__": ("_pw_proxy",)})
