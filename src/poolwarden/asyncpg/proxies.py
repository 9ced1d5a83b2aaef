"""A connection proxy that behaves as asyncpg's `PoolConnectionProxy` does."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import asyncpg
from asyncpg.connresource import ConnectionResource
from asyncpg.pool import PoolConnectionProxy

from poolwarden.adapter_api import checkouts
from poolwarden.adapter_api.checkouts import Checkout, Status, get_checkout
from poolwarden.adapter_api.extension import FrameworkProxy
from poolwarden.asyncpg import private
from poolwarden.errors import ConnectionReleased


class ReleasedError(asyncpg.InterfaceError, ConnectionReleased):
    """A connection was used after its release."""


def _build_released_error(action: str) -> ReleasedError:
    return ReleasedError(f"cannot {action}: connection has been released back to the pool")


def _guard_public_methods(proxy_class: type, class_name: str) -> None:
    for name, member in list(vars(proxy_class).items()):
        if inspect.isfunction(member) and not name.startswith("_"):
            setattr(proxy_class, name, _require_checkout(member, f"{class_name}.{name}"))


def _require_checkout(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    """asyncpg raises at the call, and not when its result is awaited."""

    @functools.wraps(method)
    def call(proxy: Any, /, *args: Any, **kwargs: Any) -> Any:
        if proxy._pw_proxy._pw_checkout is None:
            raise _build_released_error(f"call {name}()")
        return method(proxy, *args, **kwargs)

    return inspect.markcoroutinefunction(call) if inspect.iscoroutinefunction(method) else call


@functools.cache
def _derive_transaction_class(base: Any) -> Any:
    names = ("start", "commit", "rollback")
    methods = {
        name: _require_checkout(getattr(base, name), f"Transaction.{name}") for name in names
    }
    return type("Transaction", (base,), methods)


class PooledProxy(FrameworkProxy, private.ConnectionMarker):  # type: ignore[misc]
    _pw_guards_children = False
    _pw_pool_token: object = None  # identifies the pool without keeping it alive

    def __init_subclass__(cls) -> None:
        _guard_public_methods(cls, "Connection")

    def _pw_guard_children(self) -> None:
        """Apply the same check to statements, cursors and transactions. Call once for a class."""
        proxy_class: Any = type(self)
        find_stock_class, guarded_classes = proxy_class._pw_find_child_class, set()

        def find_child_class(proxy: PooledProxy, sample: object) -> Any:
            child_class = find_stock_class(proxy, sample)
            is_resource = child_class and isinstance(sample, ConnectionResource)
            if is_resource and child_class not in guarded_classes:
                guarded_classes.add(child_class)
                _guard_public_methods(child_class, child_class.__name__)
            return child_class

        def transaction(proxy: PooledProxy, /, *args: Any, **kwargs: Any) -> Any:
            block = create_block(proxy, *args, **kwargs)
            block.__class__, block._pw_proxy = _derive_transaction_class(block.__class__), proxy
            return block

        create_block = proxy_class.transaction
        proxy_class.transaction = _require_checkout(transaction, "Connection.transaction")
        proxy_class._pw_find_child_class = find_child_class
        proxy_class._pw_guards_children = True

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # its `__slots__` rule out inheriting from it
        return PoolConnectionProxy

    @property
    def _con(self) -> Any:
        """Libraries read the driver's connection from this attribute of asyncpg's proxy."""
        return None if checkouts.is_released(self) else self.unwrap()

    def __repr__(self) -> str:
        raw = checkouts.peek_raw_connection(self)
        state = "[released]" if checkouts.is_released(self) else repr(raw) if raw else "[detached]"
        return f"<PoolConnectionProxy {state} {id(self):#x}>"

    def _pw_require_checkout(self) -> Checkout:
        if (checkout := get_checkout(self)) is None:
            raise _build_released_error("use the connection")
        return checkout

    def is_closed(self) -> bool:
        return checkouts.is_released(self) or checkouts.get_status(self) is Status.LOST

    def terminate(self) -> None:
        """Close the connection at once, which also releases it."""
        raw = checkouts.peek_raw_connection(self)
        checkouts.discard_connection(self, "unclean")
        if raw is not None:
            raw.terminate()

    async def close(self, *, timeout: float | None = None) -> None:
        """Close the connection, which also releases it."""
        try:
            if (raw := checkouts.peek_raw_connection(self)) is not None:
                checkouts.invalidate_connection(self)  # which pins it during the await
                await raw.close(timeout=timeout)
        finally:
            checkouts.discard_connection(self, "unclean")
