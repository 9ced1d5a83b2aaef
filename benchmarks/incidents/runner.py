"""A pool, an application on it, and variants to send that application requests."""

import asyncio
import inspect
import re
from concurrent.futures import ThreadPoolExecutor
from random import Random

from benchmarks.incidents import asynchronous, threaded
from poolwarden import AsyncPool, ConnectFailed, Pool, PoolExhausted


class IncidentRunner:
    def __init__(self, incident, url):
        self.incident = incident
        self.is_threaded = incident.runtime == "threads"
        self.errors = []  # kept, as an error tracker keeps them
        self.refusal = asyncio.get_running_loop().create_future()  # the first
        self._module = threaded if self.is_threaded else asynchronous
        self._random = Random(incident.seed)
        self._tasks = []
        self._threads = ThreadPoolExecutor(max_workers=5000)  # as many as there are requests
        if incident.runtime == "asyncpg":
            url = url.replace("postgresql", "postgresql+asyncpg", 1)
        can_fill = incident.cause not in ("server_full", "unreachable")
        self.pool = (Pool if self.is_threaded else AsyncPool)(
            url,
            name=f"incident {incident.seed}",
            min_size=incident.size if can_fill else 1,
            max_size=incident.size,
            timeout=incident.timeout,
            # Healthy holders that pause are not pinned, and would otherwise be detached.
            multiplex=incident.cause != "undersized",
        )
        self.shop = self._module.Shop(self.pool, incident.helper)

    def find_line(self, name):
        """`file:line` of the application's line with this label."""
        lines = inspect.getsource(self._module).splitlines()
        [number] = [n for n, line in enumerate(lines, 1) if re.search(rf"# line: {name}$", line)]
        return f"{self._module.__name__.rpartition('.')[2]}.py:{number}"

    async def call(self, function, *args):
        if not self.is_threaded:
            return await function(*args)
        return await asyncio.wrap_future(self._threads.submit(function, *args))

    def send(self, count, request, *args):
        for _ in range(count):
            self._start(self._request(request, args))

    def start_stream(self, rate, request, *args):
        """Requests that arrive at random, whether or not the earlier ones were served."""

        async def arrive():
            loop = asyncio.get_running_loop()
            due = loop.time()
            while rate:
                due += self._random.expovariate(rate)
                await asyncio.sleep(due - loop.time())
                self.send(1, request, *args)

        self._start(arrive())

    def start_bursts(self, count, request, *args):
        """A busy machine may start the first one's threads too slowly to make it a burst."""

        async def arrive():
            while True:
                self.send(count, request, *args)
                await asyncio.sleep(3 * self.incident.timeout)

        self._start(arrive())

    def start_workers(self, count, request, *args):
        async def work():
            while not self.refusal.done():
                await self._request(request, args)

        for _ in range(count):
            self._start(work())

    async def occupy(self, count, request, *args):
        """Send requests that keep their connections, and wait until they have them."""
        before = self.pool.snapshot().in_use
        self.send(count, request, *args)
        async with asyncio.timeout(10):
            while self.pool.snapshot().in_use < before + count:
                await asyncio.sleep(0.005)

    async def close(self):
        for task in self._tasks:
            task.cancel()
        closing = asyncio.ensure_future(self.call(self.pool.close, 0))
        if self.is_threaded:
            self.shop.over.set()
        await asyncio.gather(closing, *self._tasks, return_exceptions=True)
        self._threads.shutdown()

    def _start(self, steps):
        self._tasks.append(asyncio.ensure_future(steps))

    async def _request(self, request, args):
        try:
            try:
                await self.call(getattr(self.shop, request), *args)
            except* (PoolExhausted, ConnectFailed) as refusals:
                if not self.refusal.done():
                    self.refusal.set_result(refusals.exceptions[0])
        except Exception as error:
            self.errors.append(error)
