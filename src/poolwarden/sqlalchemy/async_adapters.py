"""One DB-API adapter for each checkout of an async connection.

SQLAlchemy puts a blocking adapter around each async driver connection. The record keeps that
object as a template, and each checkout gets a copy that refers to the checkout's own proxy.
"""

import asyncio
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

from sqlalchemy.engine import AdaptedConnection

from poolwarden.adapter_api.checkouts import require_checkout


class AdapterMixin:
    __slots__ = ()
    _connection: Any
    _pw_copy: Callable[[Any], Self]  # takes the proxy of a checkout

    def _pw_forget_transaction(self) -> None:
        """Record that the pool has rolled back without SQLAlchemy."""

    def _pw_replace_mutex(self: Any) -> None:
        """Leave the shared mutex to a detached copy, which holds it while it waits to reattach."""
        self._execute_mutex = asyncio.Lock()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AdapterMixin) and self._connection == other._connection

    def __hash__(self) -> int:
        return hash(self._connection)


def find_adapter(dbapi_connection: Any) -> Any:
    """Return SQLAlchemy's adapter, which a `do_connect` listener may have wrapped."""
    if issubclass(type(dbapi_connection), AdaptedConnection):
        return dbapi_connection
    return dbapi_connection.run_async.__self__


def convert_to_template(adapter: Any, mixin: Any, proxy: object) -> None:
    adapter_class: Any = type(adapter)
    adapter._connection = proxy
    adapter.__class__ = _build_adapter_class(mixin, adapter_class)


@functools.cache
def _build_adapter_class(mixin: type, adapter_class: Any) -> type:
    slots = {name for base in adapter_class.__mro__ for name in vars(base).get("__slots__", ())}
    slots -= {"_connection", "__weakref__"}
    if adapter_class.__dictoffset__:  # the copies share an application subclass's attributes
        slots.add("__dict__")
    members = {"__slots__": (), "_pw_copy": _compile_copy_method(sorted(slots))}
    return type(adapter_class.__name__, (mixin, adapter_class), members)


def _compile_copy_method(slots: list[str]) -> Any:
    """Generate plain assignments, as `dataclasses` does, for speed (benchmark: Core select)."""
    lines = [
        "def copy(self, proxy):",
        "adapter = new_object(type(self))",
        *(f"adapter.{name} = self.{name}" for name in slots),
        "adapter._connection = proxy",
        "return adapter",
    ]
    namespace: dict[str, Any] = {"new_object": object.__new__}
    exec("\n    ".join(lines), namespace)
    return namespace["copy"]


class _CheckedObject:
    __slots__ = ("_pw_proxy", "_pw_target")
    _pw_proxy: Any
    _pw_target: Any

    def __init__(self, proxy: object, target: object) -> None:
        object.__setattr__(self, "_pw_proxy", proxy)
        object.__setattr__(self, "_pw_target", target)

    def __setattr__(self, name: str, value: object) -> None:
        require_checkout(self._pw_proxy)
        setattr(self._pw_target, name, value)


class CheckedWrapper(_CheckedObject):
    """Ties an application's wrapper of the adapter, which cannot be copied, to one checkout."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # `isinstance` falls back on it
        return type(self._pw_target)

    def __getattr__(self, name: str) -> Any:
        require_checkout(self._pw_proxy)
        return getattr(self._pw_target, name)

    @property
    def driver_connection(self) -> Any:
        return self._pw_proxy

    def cursor(self, *args: Any, **kwargs: Any) -> Any:
        return _CheckedCursor(self._pw_proxy, self.__getattr__("cursor")(*args, **kwargs))


class _CheckedCursor(_CheckedObject):
    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        # Buffered rows stay readable after the release.
        is_fetch = name.startswith("fetch") and getattr(self._pw_target, "server_side", False)
        if is_fetch or name in ("execute", "executemany", "nextset"):
            require_checkout(self._pw_proxy)
        return getattr(self._pw_target, name)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.fetchone, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
