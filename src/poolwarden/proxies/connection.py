"""The proxy that a borrower gets in place of the driver's connection."""

import inspect
import sys
from types import TracebackType
from typing import Any, Final, Self

from poolwarden.connections.checkout import Checkout
from poolwarden.connections.coroutines import run_sync
from poolwarden.connections.driver_connection import DriverConnection, MemberKind, classify_members
from poolwarden.connections.factory import ConnectionFactory
from poolwarden.proxies import transactions
from poolwarden.proxies.base import FREE_THREADED, ConnectionProxy
from poolwarden.proxies.classes import build_proxy_class, find_child_class
from poolwarden.proxies.wrappers import guard_method, wrap_result


class FrameworkProxy(ConnectionProxy):
    """Under a framework, `with`, `close`, `commit` and `rollback` stay the driver's own."""

    __slots__ = ()
    _pw_framework_managed = True


class _NativeProxy(ConnectionProxy):
    __slots__ = ()
    _pw_blocks: tuple[transactions.Block, ...] = ()  # of the inner `with` statements

    def transaction(self, *args: Any, **kwargs: Any) -> Any:
        """Return a block for a transaction, or for a savepoint if one is open."""
        self._pw_require_checkout()
        driver_method = getattr(self.__class__, "transaction", None)
        has_pool_options = not kwargs.keys().isdisjoint(("isolation", "read_only"))
        if driver_method is None or (
            has_pool_options
            and not kwargs.keys() <= inspect.signature(driver_method).parameters.keys()
        ):
            return transactions.Block(self, *args, **kwargs)
        return _create_driver_block(self, *args, **kwargs)


_FRAMEWORK_MEMBERS: Final = classify_members(
    commits="commit", rolls_back="rollback", local="transaction", invalidates="close"
)
_driver_block = guard_method(
    lambda raw, *args, **kwargs: raw.transaction(*args, **kwargs), MemberKind.LOCAL
)


def _create_driver_block(proxy: ConnectionProxy, /, *args: Any, **kwargs: Any) -> Any:
    proxy._pw_require_checkout()
    return transactions.DriverBlock(proxy, lambda: _driver_block(proxy, *args, **kwargs))


class BlockingProxy(_NativeProxy):
    __slots__ = ()

    def __enter__(self) -> Self:
        if self._pw_entered or self._pw_checkout is None:
            block = transactions.Block(self)
            block.__enter__()
            self._pw_blocks += (block,)
        self._pw_entered = True
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._pw_blocks:
            block, self._pw_blocks = self._pw_blocks[-1], self._pw_blocks[:-1]
            block.__exit__(kind, error, traceback)
        # This is `_pw_release`, without the call (benchmark: checkout).
        elif (checkout := self._pw_checkout) is not None and not (
            FREE_THREADED and self._pw_is_late()
        ):
            self._pw_checkout = None
            if steps := checkout.context.release_checkout(checkout, error):
                run_sync(steps)

    def close(self) -> None:
        """Release the connection to the pool."""
        if steps := self._pw_release(sys.exception()):
            run_sync(steps)

    def commit(self) -> None:
        run_sync(transactions.commit_explicitly(self._pw_require_checkout()))

    def rollback(self) -> None:
        run_sync(transactions.rollback_explicitly(self._pw_require_checkout()))


class AsyncProxy(_NativeProxy):
    __slots__ = ()

    async def __aenter__(self) -> Self:
        if self._pw_entered or self._pw_checkout is None:
            block = transactions.Block(self)
            await block.__aenter__()
            self._pw_blocks += (block,)
        self._pw_entered = True
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._pw_blocks:
            block, self._pw_blocks = self._pw_blocks[-1], self._pw_blocks[:-1]
            await block.__aexit__(kind, error, traceback)
        elif steps := self._pw_release(error):
            await steps

    async def close(self, *, timeout: float | None = None) -> None:
        """Release the connection to the pool."""
        if steps := self._pw_release(sys.exception()):
            await steps

    async def commit(self) -> None:
        await transactions.commit_explicitly(self._pw_require_checkout())

    async def rollback(self) -> None:
        await transactions.rollback_explicitly(self._pw_require_checkout())


_classes: dict[object, type[ConnectionProxy]] = {}


def get_proxy_class(
    connection: DriverConnection, factory: ConnectionFactory
) -> type[ConnectionProxy]:
    if factory.framework_managed:
        base = factory.proxy_base or FrameworkProxy
    else:
        base = connection.proxy_base or (AsyncProxy if connection.is_async else BlockingProxy)
    driver_class, is_stock = type(connection.raw), connection.is_stock
    # Instrumentation may replace the driver's methods after a class was built for them.
    execute_id = id(inspect.getattr_static(driver_class, "execute", None))
    key = type(connection), type(connection.outer), driver_class, base, is_stock, execute_id
    if key not in _classes:
        members = {**_FRAMEWORK_MEMBERS, **connection.members}
        fast_paths = connection.fast_paths if is_stock else None
        proxy_class: Any = build_proxy_class(base, connection.outer, members, fast_paths)
        if factory.framework_managed and "transaction" in vars(proxy_class):
            proxy_class.transaction = _create_driver_block
        for name, member in connection.extra_members.items():
            setattr(proxy_class, name, member)
        proxy_class._pw_connection_class = type(connection)
        proxy_class._pw_children = {}
        proxy_class._pw_find_child_class = find_child_class
        _classes[key] = proxy_class
    return _classes[key]


class _ConnectionAttribute:
    """Reads from the connection. It has no `__set__`, so a borrower's value stays on the proxy."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, proxy: ConnectionProxy | None, kind: type) -> Any:
        if proxy is None:
            return self
        checkout = proxy._pw_require_checkout()
        return wrap_result(proxy, proxy, getattr(proxy._pw_raw, self._name), checkout)


def keep_attributes(proxy: ConnectionProxy) -> None:
    """Make what on_connect stored on its proxy part of the connection."""
    for name, value in vars(proxy).items():
        if not name.startswith("_pw_"):
            setattr(proxy._pw_raw, name, value)
            setattr(type(proxy), name, _ConnectionAttribute(name))


def create_proxy(checkout: Checkout, *, entered: bool) -> ConnectionProxy:
    proxy: ConnectionProxy = checkout.entry.proxy_class()
    proxy._pw_raw = checkout.connection.outer
    proxy._pw_entered = entered
    proxy._pw_checkout = checkout
    return proxy
