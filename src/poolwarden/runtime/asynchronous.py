"""The runtime for asyncio."""

import asyncio
import contextlib
import contextvars
import math
from collections.abc import Callable
from typing import Any

from poolwarden.config import Config
from poolwarden.connections.coroutines import Procedure
from poolwarden.connections.entry import PoolEntry
from poolwarden.connections.factory import ConnectionFactory
from poolwarden.core.lanes import Waiter
from poolwarden.core.slots import IN_USE
from poolwarden.errors import PoolError
from poolwarden.lifecycle import dispatch
from poolwarden.runtime.base import PoolRuntime


class AsyncioRuntime(PoolRuntime):
    expected_errors = (PoolError, asyncio.CancelledError, GeneratorExit)
    cancellation_errors = (asyncio.CancelledError,)

    def __init__(self, config: Config, source: ConnectionFactory, name: str) -> None:
        super().__init__(config, source, name)
        self.get_current_owner = asyncio.current_task
        self.wake_maintenance = self._wake_maintenance
        self.loop: asyncio.AbstractEventLoop | None = None
        self.on_loop_end: Callable[[], object] = lambda: None
        self._maintenance_wakeup: asyncio.Future[None] | None = None
        self._wake_event = False
        self._maintenance: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self) -> None:
        self.loop, self.started = asyncio.get_running_loop(), True
        self._maintenance = self._create_task(self._run_maintenance_loop())

    async def _run_maintenance_loop(self) -> None:
        assert self.loop is not None
        try:
            while not self.finished:
                self._wake_event = False
                self._maintenance_wakeup = wakeup = self.loop.create_future()
                timer = self.loop.call_later(self.step(), self.wake, wakeup)
                try:
                    if not self.finished:
                        await wakeup
                finally:
                    timer.cancel()
        except asyncio.CancelledError:
            for entry in self._leave_loop():
                with contextlib.suppress(Exception):
                    await entry.connection.close()
            raise

    def _leave_loop(self) -> list[PoolEntry]:
        """The loop is ending, as after `asyncio.run`. Returns what nobody holds, to be closed."""
        self.on_loop_end()
        self.begin_shutdown()
        slots = self.state_machine.slots.copy()
        return [entry for entry in slots if entry.state is not IN_USE and entry.is_open]

    def _wake_maintenance(self, _: object) -> None:
        if not self._wake_event and self.loop is not None:
            self._wake_event = True
            with contextlib.suppress(RuntimeError):  # the loop is closed
                self.loop.call_soon_threadsafe(self._handle_timer)

    def _handle_timer(self) -> None:
        if self._maintenance is not None and self._maintenance.cancelled():
            # No maintenance task will close a connection released from now on, or free its locks.
            self._wake_event = True  # or the shutdown would schedule this call again
            for entry in self._leave_loop():
                with contextlib.suppress(Exception):
                    entry.connection.end_transaction()
            self._wake_event, self.state_machine.tick_at = False, math.inf
        elif self._maintenance_wakeup is not None:
            self.wake(self._maintenance_wakeup)

    def spawn(self, steps: Procedure[None]) -> None:
        self._create_task(steps)

    def _create_task(self, steps: Procedure[None]) -> asyncio.Task[None]:
        assert self.loop is not None
        # A fresh context, so that the pool's work keeps nothing of the request that prompted it.
        task = asyncio.Task(
            steps, loop=self.loop, name=f"poolwarden {self.name}", context=contextvars.Context()
        )
        self._tasks.add(task)
        task.add_done_callback(self._handle_task_done)
        return task

    def _handle_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if self.finished or (task is self._maintenance and task.cancelled()):
            self._handle_timer()
        elif task is self._maintenance:
            # A signal handler's exception can end the maintenance task, unlike a thread.
            self._needs_repair = True
            self.start()
        elif any(
            entry.started and entry.task_procedure is task.get_coro()
            for entry in self.state_machine.maintenance_slots
        ):
            self._may_have_lost_tasks = True
            self._wake_maintenance(None)

    def step(self) -> float:
        if self._may_have_lost_tasks:
            self._close_orphaned_entries()
        return super().step()

    def _close_orphaned_entries(self) -> None:
        """Close each entry whose task ended, or never began, because of an unexpected exception."""
        self.recover()
        running = {task.get_coro() for task in asyncio.all_tasks(self.loop)}
        for entry in self.state_machine.maintenance_slots.copy():
            if entry.started and entry.task_procedure not in running:
                dispatch.close_orphaned_entry(entry)
        self._may_have_lost_tasks = False

    def create_wakeup(self) -> asyncio.Future[None]:
        wakeup: asyncio.Future[None] = asyncio.Future()
        if self.started and wakeup.get_loop() is not self.loop:
            raise PoolError(f"the pool {self.name!r} belongs to another event loop")
        return wakeup

    def wake(self, wakeup: asyncio.Future[None]) -> None:
        if wakeup.done():
            return
        if asyncio._get_running_loop() is (loop := wakeup.get_loop()):
            wakeup.set_result(None)
        else:
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(self.wake, wakeup)

    def wait(self, waiter: Waiter[PoolEntry]) -> Any:
        return waiter.wakeup

    def create_event(self) -> asyncio.Event:
        return asyncio.Event()

    async def wait_for(self, event: asyncio.Event, timeout: float) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await event.wait()
        return event.is_set()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def list_other_tasks(self) -> list[object]:
        return list(asyncio.all_tasks(self.loop)) if self.loop else []

    async def join(self) -> None:
        for _ in range(2):
            if not (tasks := self._tasks - {asyncio.current_task()}):
                return
            _, late = await asyncio.wait(tasks, timeout=0.25)
            for task in late:
                task.cancel()
