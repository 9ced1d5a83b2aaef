"""`Copy.rows()` with no guard between rows that have already arrived (benchmark: COPY).

Nothing reads ahead, so a loop that ends early leaves the COPY where psycopg would.
"""

import inspect
from collections.abc import AsyncIterator, Generator, Iterator
from typing import Any, Final

from psycopg import errors, generators
from psycopg.pq import ExecStatus

from poolwarden.connections.driver_connection import MemberKind
from poolwarden.proxies.wrappers import guard_method


def _iter_arrived_rows(guarded_copy: Any, last_size: list[int]) -> Iterator[Any]:
    """Set `last_size[0]` to -1 if libpq reports the end of the data."""
    proxy, copy = guarded_copy._pw_proxy, guarded_copy._pw_raw
    get_data, parse_row = copy._pgconn.get_copy_data, copy.formatter.parse_row
    while proxy._pw_checkout is not None and not copy._finished:
        size, data = get_data(1)
        if size <= 0 or (row := parse_row(data)) is None:  # None for the binary trailer
            last_size[0] = size
            return
        yield row


def _read_result(copy: Any) -> Generator[Any, Any]:
    result, *others = yield from generators.fetch_many(copy._pgconn)
    if others:
        raise errors.ProgrammingError("a string with COPY cannot have other statements")
    if result.status != ExecStatus.COMMAND_OK:
        raise errors.error_from_result(result, encoding=copy._pgconn._encoding)
    copy._finished, copy.cursor._rowcount = True, result.command_tuples


def _wait_for_result(copy: Any) -> Any:
    return copy.connection.wait(_read_result(copy))


_finish: Final = guard_method(_wait_for_result, MemberKind.PERFORMS_IO)
_finish_async: Final = guard_method(
    inspect.markcoroutinefunction(lambda copy: _wait_for_result(copy)), MemberKind.PERFORMS_IO
)


def iter_rows(copy: Any) -> Iterator[Any]:
    last_size = [0]
    while (row := copy.read_row()) is not None:
        yield row
        yield from _iter_arrived_rows(copy, last_size)
        if last_size[0] < 0:
            _finish(copy)


async def iter_rows_async(copy: Any) -> AsyncIterator[Any]:
    last_size = [0]
    while (row := await copy.read_row()) is not None:
        yield row
        for row in _iter_arrived_rows(copy, last_size):
            yield row
        if last_size[0] < 0:
            await _finish_async(copy)
