"""Load that is written once, as coroutines, and run on threads or on asyncio.

On threads a coroutine blocks where it would suspend, and has a thread to itself.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future

from poolwarden.connections.coroutines import run_sync


class Runtime:
    async def wait_until(self, condition: Callable[[], object], timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while not condition():
            if time.monotonic() > deadline:
                return False
            await self.sleep(0.005)
        return True

    async def gather(self, coroutines: Iterable) -> list:
        """Run `coroutines` concurrently, and return each one's result or exception."""
        return await self.join([self.start(coroutine) for coroutine in coroutines])


class Threads(Runtime):
    run = staticmethod(run_sync)

    async def sleep(self, seconds: float) -> None:
        time.sleep(max(seconds, 0))

    async def run_blocking(self, function: Callable):
        return function()

    def start(self, coroutine) -> Future:
        future = Future()
        future.set_running_or_notify_cancel()

        def work() -> None:
            try:
                future.set_result(run_sync(coroutine))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        return future

    async def join(self, tasks: list[Future]) -> list:
        return [future.exception() or future.result() for future in tasks]


class Asyncio(Runtime):
    run = staticmethod(asyncio.run)
    sleep = staticmethod(asyncio.sleep)
    run_blocking = staticmethod(asyncio.to_thread)
    start = staticmethod(asyncio.create_task)

    async def join(self, tasks: list[asyncio.Task]) -> list:
        return await asyncio.gather(*tasks, return_exceptions=True)


THREADS, ASYNCIO = Threads(), Asyncio()
