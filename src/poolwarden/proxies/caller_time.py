"""Stops a call's clock while the caller's own iterable, source or sink runs.

The hung statement detector measures from `sql_since`, and that time is not the server's.
"""

import contextlib
import inspect
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator
from time import monotonic
from typing import Any

from poolwarden.connections.checkout import Checkout


def exclude_caller_time(checkout: Checkout, argument: Any) -> Any:
    """Return `argument`, wrapped if the driver would run the caller's code through it."""
    if hasattr(argument, "read") or hasattr(argument, "write"):
        return _File(checkout, argument)
    if isinstance(argument, Iterator):
        return _iterate(checkout, argument)
    if isinstance(argument, AsyncIterable):
        return _iterate_async(checkout, argument)
    if callable(argument) and not inspect.isclass(argument):
        return _wrap_sink(checkout, argument)
    return argument


@contextlib.contextmanager
def _stop_clock(checkout: Checkout) -> Iterator[None]:
    checkout.sql_since = 0.0
    try:
        yield
    finally:
        if checkout.active_call_count:
            checkout.sql_since = monotonic()


def _iterate(checkout: Checkout, items: Iterator[Any]) -> Iterator[Any]:
    with _stop_clock(checkout):
        for item in items:
            checkout.sql_since = monotonic()
            yield item
            checkout.sql_since = 0.0


async def _iterate_async(checkout: Checkout, items: AsyncIterable[Any]) -> AsyncIterator[Any]:
    with _stop_clock(checkout):
        async for item in items:
            checkout.sql_since = monotonic()
            yield item
            checkout.sql_since = 0.0


def _wrap_sink(checkout: Checkout, sink: Callable[[Any], Any]) -> Callable[[Any], Any]:
    async def write(data: Any) -> Any:
        with _stop_clock(checkout):
            return await sink(data)

    return write


class _File:
    def __init__(self, checkout: Checkout, file: Any) -> None:
        self._checkout, self._file = checkout, file

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # psycopg2 decodes for a text file
        return type(self._file)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._file, name)
        if name not in ("read", "readline", "write"):
            return member

        def call(*args: Any) -> Any:
            with _stop_clock(self._checkout):
                return member(*args)

        return call
