"""Iteration with no guard between rows that have already arrived (benchmark: a million rows).

Nothing reads ahead, so a loop that ends early leaves the cursor where the driver would.
"""

import inspect
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from poolwarden.connections.driver_connection import BufferedRowReader


class _Rows:
    __slots__ = ("__anext__", "__next__", "cursor")
    cursor: Any

    def __iter__(self) -> Any:
        return self

    __aiter__ = __iter__


def guard_buffered_iteration(start: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For a cursor that has all of its rows. `start` is its guarded `__iter__` or `__aiter__`."""

    def iterate(proxy: Any) -> Any:
        if (iterator := start(proxy)) is not proxy:
            return iterator
        rows = _Rows()
        rows.cursor = proxy
        for step in ("__next__", "__anext__"):
            setattr(rows, step, getattr(proxy._pw_raw, step, None))
        return rows

    return iterate


def guard_fetchone(guard: Callable[[Any], Any], method: Callable[[Any], Any]) -> Any:
    """For a cursor that has all of its rows: use `guard` only after the release."""

    def fetchone(proxy: Any) -> Any:
        return guard(proxy) if proxy._pw_proxy._pw_checkout is None else method(proxy._pw_raw)

    return guard if inspect.iscoroutinefunction(guard) else fetchone


def guard_paged_iteration(
    start: Callable[[Any], Any], read_buffered_rows: BufferedRowReader, *, is_async: bool
) -> Callable[[Any], Any]:
    """For a cursor that fetches a page at a time: only the step that may fetch is guarded."""

    def iter_pages(step: Callable[[], Any], raw: Any) -> Iterator[Iterable[Any]]:
        while True:
            try:
                yield (step(),)
            except StopIteration:
                return
            yield read_buffered_rows(raw)

    async def iter_rows(step: Callable[[], Any], raw: Any) -> AsyncIterator[Any]:
        while True:
            try:
                yield await step()
            except StopAsyncIteration:
                return
            for row in read_buffered_rows(raw):
                yield row

    def iterate(proxy: Any) -> Any:
        guarded = start(proxy)
        if is_async:
            return iter_rows(guarded.__anext__, guarded._pw_raw)
        return chain.from_iterable(iter_pages(guarded.__next__, proxy._pw_raw))

    return iterate
