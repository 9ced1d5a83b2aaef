"""Base classes of the proxies that bind a driver's objects to one checkout."""

import sys
from _thread import get_ident
from collections.abc import Callable
from typing import Any, Final, Self

from poolwarden.connections.checkout import Checkout
from poolwarden.connections.coroutines import Procedure
from poolwarden.connections.driver_connection import DriverConnection
from poolwarden.connections.flags import ATTRIBUTES_CHANGED, NEEDS_CLEANUP
from poolwarden.errors import ConnectionReleased
from poolwarden.sql.effects import UNKNOWN_EFFECT

FREE_THREADED: Final = not sys._is_gil_enabled()  # once enabled, it stays so


def build_released_error() -> ConnectionReleased:
    return ConnectionReleased(
        "this connection has gone back to the pool, and another borrower may have it. "
        "Use it, and anything made from it, only before its block ends or it is released"
    )


class Proxy:
    """Names start with `_pw_`, so that none collides with a driver's."""

    __slots__ = ("__weakref__", "_pw_raw")
    _pw_raw: Any
    _pw_proxy: ConnectionProxy
    _pw_children: dict[type, type[ChildProxy] | None]

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # what `isinstance` falls back on
        return self._pw_raw.__class__  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        state = "released" if self._pw_proxy._pw_checkout is None else "borrowed"
        kind = self.__class__
        return f"<{kind.__module__}.{kind.__qualname__}, {state}>"

    def __reduce__(self) -> Any:
        raise TypeError("a borrowed connection cannot be copied or pickled")


class ChildProxy(Proxy):
    __slots__ = ("_pw_proxy",)
    _pw_dirty_flags: int
    _pw_tracked: bool


class ConnectionProxy(Proxy):
    # What a borrower stores on the connection lands in `__dict__`, and ends with the proxy.
    __slots__ = ("__dict__", "_pw_checkout", "_pw_entered")
    _pw_checkout: Checkout | None
    _pw_entered: bool  # by the outermost `with`, which releases
    _pw_connection_class: type[DriverConnection]
    _pw_find_child_class: Callable[[object], type[ChildProxy] | None]
    _pw_framework_managed = False

    @property
    def _pw_proxy(self) -> Self:  # type: ignore[override]
        return self

    def unwrap(self) -> Any:
        """Return the driver's own connection, unguarded. The session is reset on release."""
        checkout = self._pw_require_checkout()
        if checkout.hook_replay:
            checkout.hook_replay.check_method("unwrap")
        checkout.pin(NEEDS_CLEANUP)
        checkout.mark_dirty(
            UNKNOWN_EFFECT | NEEDS_CLEANUP | ATTRIBUTES_CHANGED | checkout.connection.unwrap_flags
        )
        checkout.unwrapped_proxy = self
        checkout.connection.flush_pipeline()
        return self._pw_raw

    def _pw_is_same_connection(self, value: object) -> bool:
        """Return whether `value` is a driver connection that this proxy stands or stood for."""
        return value.__class__ is self._pw_raw.__class__

    # An integration that keeps state of its own for each connection overrides these three. They
    # are called under the pool's lock.

    def _pw_get_pin_reason(self) -> str | None:
        return None

    def _pw_on_detach(self, successor: Checkout) -> None:
        """The checkout has left its connection, whose checkout is now `successor`."""

    def _pw_on_attach(self, connection: DriverConnection) -> None:
        """The checkout has `connection` now."""

    async def _pw_pin(self) -> None:
        """Make sure of a connection, and keep it for the rest of the checkout."""
        checkout = self._pw_require_checkout()
        checkout.mark_dirty(NEEDS_CLEANUP)
        if checkout.binding:
            await checkout.context.multiplexer.attach(checkout)

    def _pw_require_checkout(self) -> Checkout:
        if (checkout := self._pw_checkout) is None:
            raise build_released_error()
        return checkout

    def _pw_release(self, error: BaseException | None) -> Procedure[None] | None:
        """End the checkout. If its connection needs a reset, return the procedure that runs it."""
        checkout = self._pw_checkout
        if (
            checkout is None
            or checkout.recording is not None
            or (FREE_THREADED and self._pw_is_late())
        ):
            return None
        self._pw_checkout = None
        return checkout.context.release_checkout(checkout, error)

    def _pw_is_late(self) -> bool:
        """Without the GIL, two threads can release at once. Return True in all but the first."""
        return bool(self.__dict__.setdefault("_pw_releaser", get_ident()) != get_ident())
