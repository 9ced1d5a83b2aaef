"""Checkout operations for a framework that ends transactions and validates connections itself."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Final

from poolwarden.connections.checkout import ATTACHED, DETACHING, Checkout
from poolwarden.connections.coroutines import Procedure
from poolwarden.connections.driver_connection import DriverConnection, Status
from poolwarden.connections.flags import ATTRIBUTES_CHANGED, NEEDS_CLEANUP
from poolwarden.core.slots import Slot
from poolwarden.lifecycle.common import set_deadline
from poolwarden.proxies.base import ChildProxy, ConnectionProxy
from poolwarden.proxies.connection import keep_attributes
from poolwarden.sql.effects import NEEDS_RESET

__all__ = ["keep_attributes"]

_set_class: Final = vars(object)["__class__"].__set__  # `Proxy.__class__` is a read-only property


def is_lost(connection: DriverConnection) -> bool:
    return connection.get_status() is Status.LOST


def is_reset_due(checkout: Checkout) -> bool:
    """Return whether the release of `checkout` undoes a change that its borrower made."""
    return bool(checkout.dirty_flags & NEEDS_RESET)


def require_custom_setup(checkout: Checkout) -> None:
    """Replace dirty connections from now on, since a reset would undo the connect's own SQL."""
    checkout.context.factory = replace(checkout.context.factory, has_custom_setup=True)


def keep_cursors_open(connection: DriverConnection) -> None:
    """Do not close the cursors of `connection` when it is released."""
    vars(connection)["register_child"] = lambda child: 0


def move_to_standalone_checkout(checkout: Checkout, *proxies: Any) -> None:
    """Keep `proxies` usable after their connection has left the pool, and stop counting calls."""
    standalone = Checkout()
    standalone.context, standalone.server = checkout.context, checkout.server
    standalone.connection, standalone.dialect = checkout.connection, checkout.dialect
    standalone.entry = Slot()
    standalone.entry.checkout = standalone
    standalone.binding = checkout.binding  # so that a cursor of an earlier connection is rebound
    for proxy in proxies:
        proxy._pw_checkout = standalone


def bind_to_checkout(proxy: ConnectionProxy, checkout: Checkout) -> None:
    """Make `proxy`, which lasts as long as its connection, report its calls to `checkout`."""
    proxy._pw_checkout = checkout


def allow_calls_during_close(proxy: ConnectionProxy) -> None:
    """Let the closing thread use `proxy`. A holder's calls still wait for the close to end."""
    if (checkout := proxy._pw_checkout) is not None and checkout.binding == DETACHING:
        proxy._pw_checkout = duplicate = copy.copy(checkout)
        duplicate.binding = ATTACHED


@contextlib.contextmanager
def exclude_from_setup(checkout: Checkout) -> Iterator[None]:
    """During on_connect, run statements that a reset does not have to repeat."""
    recording, dirty_flags = checkout.recording, checkout.dirty_flags
    checkout.recording = []
    try:
        yield
    finally:
        checkout.recording, checkout.dirty_flags = recording, dirty_flags


def reset_in_background(checkout: Checkout, procedure: Procedure[None]) -> None:
    """Complete a release whose caller cannot run its reset `procedure`, as in a finalizer."""
    procedure.close()
    checkout.context.reclaim_entry(checkout.entry)


@contextlib.contextmanager
def limit_by_validation_timeout(checkout: Checkout) -> Iterator[None]:
    if not checkout.server.behind_pooler:  # where a statement may have to wait for a backend
        set_deadline(checkout.entry, checkout.context.state_machine.config.validation_timeout)
    try:
        yield
    finally:
        checkout.entry.deadline = math.inf


@contextlib.contextmanager
def exclude_from_session_changes(proxy: ConnectionProxy) -> Iterator[None]:
    """Run statements that the framework runs at every checkout, so no owner has to save them."""
    checkout = proxy._pw_require_checkout()
    session_changes = checkout.session_changes
    yield
    if proxy._pw_checkout is checkout:
        checkout.session_changes = session_changes


def is_behind_pooler(proxy: ConnectionProxy) -> bool:
    return proxy._pw_require_checkout().server.behind_pooler


def run_ping(proxy: ConnectionProxy, ping: Callable[[], bool]) -> bool:
    """Run a framework's `ping` at the start of a checkout, within `validation_timeout`.

    A ping restores what it changes, so a successful one leaves the checkout unused.
    """
    checkout = proxy._pw_require_checkout()
    if checkout.hook_replay or checkout.connection.get_status():  # on_checkout has just run SQL
        return True
    with limit_by_validation_timeout(checkout):
        is_alive = ping()
    if is_alive and not checkout.connection.get_status():
        checkout.dirty_flags &= ~(ATTRIBUTES_CHANGED | NEEDS_CLEANUP)
        checkout.statement, checkout.sql_time = None, 0.0
    return is_alive


def allow_fetch_after_release(cursor: Any) -> None:
    """Let a proxied cursor's fetch methods, and no others, reach the driver after the release."""
    if issubclass(type(cursor), ChildProxy):
        cursor_class: Any = type(cursor)
        _set_class(cursor, _build_fetchable_class(cursor_class))


@functools.lru_cache(maxsize=64)
def _build_fetchable_class(cursor_class: Any) -> type:
    def build_method(name: str) -> Callable[..., Any]:
        guarded_fetch = getattr(cursor_class, name)

        def fetch(self: ChildProxy, /, *args: Any) -> Any:
            if self._pw_proxy._pw_checkout is None:
                return getattr(self._pw_raw, name)(*args)
            return guarded_fetch(self, *args)

        return fetch

    methods = {name: build_method(name) for name in ("fetchone", "fetchmany", "fetchall")}
    return type(cursor_class.__name__, (cursor_class,), {**methods, "__slots__": ()})
