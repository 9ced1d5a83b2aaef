"""One async facade for both pools and every driver, so that each guarantee is tested once.

A call into the threaded pool gets a thread of its own. SQL takes `?` for a parameter, and rows
come back as tuples. `.raw` is the real pool or proxy.
"""

import asyncio
import inspect
import threading
import time
from concurrent.futures import Future
from contextlib import AsyncExitStack, asynccontextmanager

from harness.waiting import await_until


class Stopwatch:
    def __init__(self):
        self._start = time.monotonic()

    @property
    def seconds(self):
        return time.monotonic() - self._start


class Threads:
    @staticmethod
    async def call(function, /, *args, **kwargs):
        future = Future()
        future.set_running_or_notify_cancel()

        def work():
            try:
                future.set_result(function(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        thread = threading.Thread(target=work, name="borrower", daemon=True)
        thread.start()
        return await asyncio.wrap_future(future)

    @asynccontextmanager
    async def enter(self, make, /, *args, **kwargs):
        def enter():
            block = make(*args, **kwargs)
            return block, type(block).__enter__(block)

        block, value = await self.call(enter)
        async with AsyncExitStack() as stack:
            stack.push_async_exit(lambda *raised: self.call(type(block).__exit__, block, *raised))
            yield value

    async def collect(self, rows):
        return await self.call(list, rows)


class Asyncio:
    @staticmethod
    async def call(function, /, *args, **kwargs):
        result = function(*args, **kwargs)
        return await result if inspect.isawaitable(result) else result

    @staticmethod
    def enter(make, /, *args, **kwargs):
        return make(*args, **kwargs)

    @staticmethod
    async def collect(rows):
        return [row async for row in rows]


RUNTIMES = {"threads": Threads(), "asyncio": Asyncio()}


class Facade:
    def __init__(self, raw, backend):
        self.raw = raw
        self.backend = backend
        self._runtime = RUNTIMES[backend.runtime]
        self._call = self._runtime.call

    def _statement(self, sql, params):
        return (self.backend.translate_placeholders(sql), list(params)) if params else (sql,)


class Conn(Facade):
    async def run(self, sql, *params):
        if "cursors" not in self.backend.traits:
            return [
                tuple(row)
                for row in await self.raw.fetch(self.backend.translate_placeholders(sql), *params)
            ]
        cursor = await self._call(self.raw.cursor)
        await self._call(cursor.execute, *self._statement(sql, params))
        rows = await self._call(cursor.fetchall) if cursor.description else []
        return [tuple(row) for row in rows]

    async def execute(self, sql):
        """Run a string as it is, and return the cursor if the driver has cursors."""
        if hasattr(self.raw, "execute"):
            return await self._call(self.raw.execute, sql)
        cursor = await self._call(self.raw.cursor)
        await self._call(cursor.execute, sql)
        return cursor

    async def value(self, sql, *params):
        [(value,)] = await self.run(sql, *params)
        return value

    def transaction(self):
        return self._runtime.enter(self.raw.transaction)

    async def close(self):
        await self._call(self.raw.close)


class Borrower(Facade):
    """The five borrowing methods, which a pool, a lane and a repository share."""

    async def query(self, sql, *params):
        return [
            tuple(row) for row in await self._call(self.raw.query, *self._statement(sql, params))
        ]

    async def query_one(self, sql, *params):
        row = await self._call(self.raw.query_one, *self._statement(sql, params))
        return None if row is None else tuple(row)

    async def value(self, sql, *params):
        (value,) = await self.query_one(sql, *params)
        return value

    async def execute(self, sql, *params):
        return await self._call(self.raw.execute, *self._statement(sql, params))

    @asynccontextmanager
    async def acquire(self, **options):
        async with self._runtime.enter(self.raw.acquire, **options) as conn:
            yield Conn(conn, self.backend)

    @asynccontextmanager
    async def transaction(self, **options):
        async with self._runtime.enter(self.raw.transaction, **options) as conn:
            yield Conn(conn, self.backend)

    async def take(self, **options):
        """The manual form of `acquire`."""
        return Conn(await self._call(self.raw.acquire, **options), self.backend)


class AnyPool(Borrower):
    def lane(self, name):
        return Borrower(self.raw.lane(name), self.backend)

    @property
    def now(self):
        return self.raw.snapshot()

    @property
    def closed(self):
        """How many connections it has closed, for any reason."""
        return sum(self.now.counters.closed.values())

    async def open(self):
        await self._call(self.raw.open)
        return self

    async def close(self, **options):
        await self._call(self.raw.close, **options)

    async def release(self, conn):
        await self._call(self.raw.release, conn.raw)

    async def diagnose(self):
        return await self._call(self.raw.diagnose)

    async def queue(self, borrowing):
        """Start `borrowing` as a task, and return that task once it waits in the queue."""
        before = self.now.waiting
        task = asyncio.ensure_future(borrowing)
        await await_until(lambda: self.now.waiting > before or task.done())
        return task

    async def use_all(self, count=None):
        """Hold that many working connections at once. By default: prove no capacity was lost."""
        async with AsyncExitStack() as held:
            for _ in range(count or self.now.max_size):
                # A transaction that has read now() is pinned, so no two share one connection.
                begin = self.transaction if "server" in self.backend.traits else self.acquire
                conn = await held.enter_async_context(begin(timeout=10))
                if "server" in self.backend.traits:
                    await conn.value("SELECT now()")
                assert await conn.value("SELECT 1") == 1
