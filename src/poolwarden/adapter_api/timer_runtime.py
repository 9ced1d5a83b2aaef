"""An asyncio runtime that has no task while it is idle.

Programs wait for `asyncio.all_tasks()` before they exit, and test tools report pending tasks as
leaks. Both work with a framework's own pool, so its replacement runs maintenance from timers.
"""

import asyncio
import contextlib
import contextvars
import math
import weakref
from collections.abc import AsyncGenerator
from typing import Any, ClassVar

from poolwarden.async_pool import AsyncPool
from poolwarden.config import Config
from poolwarden.connections.factory import ConnectionFactory
from poolwarden.runtime.asynchronous import AsyncioRuntime
from poolwarden.runtime.base import PoolRuntime


class TimerRuntime(AsyncioRuntime):
    _timer: asyncio.TimerHandle | None = None
    _has_loop_ended = False

    def start(self) -> None:
        self.loop, self.started = asyncio.get_running_loop(), True
        # The first step registers the generator with the loop, which closes it at shutdown.
        self._shutdown_hook = self._close_at_loop_shutdown()
        with contextlib.suppress(StopIteration):
            self._shutdown_hook.asend(None).send(None)
        self.loop.call_soon(self._handle_timer, context=contextvars.Context())

    async def _close_at_loop_shutdown(self) -> AsyncGenerator[None]:
        try:
            yield
        except GeneratorExit:
            self._has_loop_ended = True
            for entry in self._leave_loop():
                with contextlib.suppress(Exception):
                    await entry.connection.close()

    def _wake_maintenance(self, _: object) -> None:
        if not self._wake_event and self.loop is not None:
            self._wake_event = True
            with contextlib.suppress(RuntimeError):  # the loop is closed
                self.loop.call_soon_threadsafe(self._handle_timer, context=contextvars.Context())

    def _handle_timer(self) -> None:
        """Run one maintenance step, and schedule the next."""
        assert self.loop is not None
        if self._timer is not None:
            self._timer.cancel()
        self._wake_event = False
        if self._has_loop_ended:
            # No task can reset a connection that is released from now on, so free its locks.
            self._wake_event = True
            for entry in self._leave_loop():
                with contextlib.suppress(Exception):
                    entry.connection.end_transaction()
            self._wake_event, self.state_machine.tick_at = False, math.inf
        elif self.finished:
            with contextlib.suppress(StopAsyncIteration):
                self._shutdown_hook.asend(None).send(None)
        else:
            delay = 0.0
            try:
                delay = self.step()
            except BaseException:  # raised by a signal handler, possibly inside a transition
                self._needs_repair = True
                raise
            finally:
                self._timer = self.loop.call_later(
                    0 if self.finished else delay, self._handle_timer
                )


class AsyncTimerPool(AsyncPool[Any]):
    _runtime_class: ClassVar[type[TimerRuntime]] = TimerRuntime

    def _create_runtime(self, config: Config, source: ConnectionFactory, name: str) -> PoolRuntime:
        runtime = self._runtime_class(config, source, name)
        leave_loop = weakref.WeakMethod(self._leave)
        runtime.on_loop_end = lambda: (method := leave_loop()) and method(runtime)
        return runtime
