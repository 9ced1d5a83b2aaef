"""Ends asyncpg's `executemany` and COPY calls when their connection is lost or they are cancelled.

asyncpg 0.32 waits for ever in three cases, and the call would keep its slot:

- The connection is lost while `executemany` or COPY FROM waits for the write buffer to drain.
- The connection is lost while the sink of COPY TO runs.
- `executemany` is cancelled before it has sent its last row.

The methods involved are replaced on one protocol object.
"""

import asyncio
import itertools
import types
from collections.abc import AsyncIterable, AsyncIterator, Generator, Iterable, Iterator
from typing import Any, Final

import asyncpg

from poolwarden.drivers.postgresql.asyncpg_pipelining import build_message

# Execute for a portal that does not exist, and Sync. The error keeps the Sync from committing.
_FAIL_BATCH: Final = build_message(b"E", b"cancelled batch" + bytes(5)) + build_message(b"S", b"")


class BulkCallGuard:
    def __init__(self, raw: Any) -> None:
        self._protocol = protocol = raw._protocol
        self._transport = raw._transport
        self._is_lost = False
        protocol.connection_lost = self._handle_connection_lost
        protocol.bind_execute_many = self._execute_many
        protocol.copy_in, protocol.copy_out = self._copy_in, self._copy_out

    def _handle_connection_lost(self, error: Exception | None) -> None:
        protocol, self._is_lost = self._protocol, True
        protocol.resume_writing()
        type(protocol).connection_lost(protocol, error)

    def _copy_in(self, sql: str, reader: Any, data: Any, records: Any, *args: Any) -> Any:
        protocol = self._protocol
        if reader is not None:
            reader = self._aiter_until_lost(reader)
        if isinstance(records, AsyncIterable):
            records = self._aiter_until_lost(records)
        elif records is not None:
            records = self._iter_until_lost(records)
        return type(protocol).copy_in(protocol, sql, reader, data, records, *args)

    def _iter_until_lost[T](self, items: Iterable[T]) -> Iterator[T]:
        """asyncpg reports a loss only at the end of its input, which may be unbounded."""
        return itertools.takewhile(lambda _: not self._is_lost, items)

    async def _aiter_until_lost[T](self, items: AsyncIterable[T]) -> AsyncIterator[T]:
        async for item in items:
            if self._is_lost:
                return
            yield item

    def _copy_out(self, sql: str, sink: Any, timeout: Any) -> Any:
        protocol = self._protocol

        async def write_chunk(chunk: bytes) -> None:
            await sink(chunk)
            if self._is_lost:  # report it again, once asyncpg awaits the next chunk
                message = "connection was closed in the middle of operation"
                error = asyncpg.ConnectionDoesNotExistError(message)
                asyncio.get_running_loop().call_soon(protocol.connection_lost, error)

        return type(protocol).copy_out(protocol, sql, write_chunk, timeout)

    @types.coroutine
    def _execute_many(self, state: Any, args: Any, **options: Any) -> Generator[Any, None, Any]:
        """If asyncpg suppresses a cancellation, it awaits a reply although it has sent no Sync."""
        protocol, task = self._protocol, asyncio.current_task()
        assert task is not None
        rows = self._iter_until_lost(args)
        call = type(protocol).bind_execute_many(protocol, state, rows, **options).__await__()
        cancel_count = task.cancelling()
        try:
            future = next(call)
            while True:
                try:
                    yield future
                except BaseException as error:
                    future = call.throw(error)
                    # asyncpg's own `timeout` cancels the task too, and has undone that by now.
                    if task.cancelling() > cancel_count:
                        if not self._transport.is_closing():
                            self._transport.write(_FAIL_BATCH)
                        future.cancel()  # so asyncpg cancels the running row and skips the reply
                else:
                    future = next(call)
        except StopIteration as stop:
            return stop.value
