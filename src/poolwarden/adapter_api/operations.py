"""Defaults, error translation and `lane()` blocks, which all integrations share.

An integration is a `Pool` or `AsyncPool` over a framework-managed factory. Its connections keep
the commit mode that the framework and on_connect set, its proxies keep the driver's `with`,
`close`, `commit` and `rollback`, and a release rolls back an open transaction without an error.
"""

import abc
import functools
import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Final

from poolwarden.adapter_api.callsites import get_definition_location
from poolwarden.adapter_api.checkouts import invalidate_connection, relinquish_connection
from poolwarden.config import Config, Fallback
from poolwarden.connections.factory import ConnectionFactory
from poolwarden.drivers.registry import create_factory
from poolwarden.errors import DiagnosedError

__all__ = [
    "DEFAULTS",
    "LaneBlock",
    "create_framework_factory",
    "get_definition_location",
    "invalidate_connection",
    "relinquish_connection",
    "translate_duration",
    "translate_error",
]

# An existing program must keep its behaviour, so these options are off unless it sets them.
DEFAULTS: Final[Mapping[str, Any]] = {
    "statement_timeout": Fallback(0),
    "idle_in_transaction_timeout": Fallback(0),
    "shed": False,
}
_MAX_DURATION: Final = 24 * 86400


def create_framework_factory(
    connect: Callable[[], Any], name: str, *, is_async: bool, has_custom_setup: bool = False
) -> ConnectionFactory:
    """`connect` returns a driver's connection, and may run SQL on it if `has_custom_setup`."""
    factory = create_factory(connect, Config(), is_async=is_async)
    return replace(
        factory,
        name=name,
        framework_managed=True,
        can_multiplex=False,
        has_custom_setup=has_custom_setup,
    )


def translate_duration(value: Any) -> Any:
    """Programs write "no limit" as infinity or as years. Return None for such a `value`."""
    return None if isinstance(value, int | float) and value > _MAX_DURATION else value


def translate_error[E: BaseException](error_class: Callable[[str], E], error: DiagnosedError) -> E:
    """Return `error`, with its diagnosis, as an instance of the framework's `error_class`."""
    translated = error_class(str(error))
    translated.diagnosis = error.diagnosis  # type: ignore[attr-defined]
    return translated


class LaneBlock[T](abc.ABC):
    """An integration's `lane()`: a context manager, and a decorator of sync or async functions."""

    _selection_variable: ContextVar[T]
    # The previous value for each open block. Threads and tasks may share one instance.
    _outer: ContextVar[tuple[T, ...]]

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError('lane() takes the name of a lane, as in @lane("batch")')
        self._name = name

    @abc.abstractmethod
    def _build_selection(self) -> T: ...

    def _wrap_result(self, result: Any) -> Any:
        return result

    def __enter__(self) -> None:
        self._outer.set((*self._outer.get(()), self._selection_variable.get()))
        self._selection_variable.set(self._build_selection())

    def __exit__(self, *outcome: object) -> None:
        outer = self._outer.get()
        self._selection_variable.set(outer[-1])
        self._outer.set(outer[:-1])

    def __call__[F: Callable[..., Any]](self, function: F) -> F:
        def blocking(*args: Any, **kwargs: Any) -> Any:
            with self:
                return self._wrap_result(function(*args, **kwargs))

        async def awaiting(*args: Any, **kwargs: Any) -> Any:
            with self:
                return self._wrap_result(await function(*args, **kwargs))

        wrapper = awaiting if inspect.iscoroutinefunction(function) else blocking
        return functools.wraps(function)(wrapper)  # type: ignore[return-value]
