"""The runtime for threads, and for gevent's greenlets.

`threading`, `queue` and `time` are looked up when they are used, so that patching them after this
module is imported still takes effect.
"""

import contextlib
import functools
import math
import queue
import sys
import threading
import time
from _thread import get_ident
from typing import Final

from poolwarden.config import Config
from poolwarden.connections.coroutines import Procedure, run_sync
from poolwarden.connections.entry import PoolEntry
from poolwarden.connections.factory import ConnectionFactory
from poolwarden.core.lanes import Waiter
from poolwarden.runtime.base import PoolRuntime
from poolwarden.runtime.executor import Executor

_MAX_ABANDONED_TASKS: Final = 32  # of each kind


class ThreadRuntime(PoolRuntime):
    def __init__(self, config: Config, factory: ConnectionFactory, name: str) -> None:
        super().__init__(config, factory, name)
        self.get_current_owner = get_ident
        self.wake_maintenance = id
        self._maintenance: threading.Thread | None = None
        self._executor = Executor(f"poolwarden {name}")

    def start(self) -> None:
        monkey = sys.modules.get("gevent.monkey")
        if monkey and monkey.is_module_patched("threading"):
            self.get_current_owner = sys.modules["gevent"].getcurrent
        inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        thread = threading.Thread(
            target=self._run_maintenance_loop,
            args=(inbox,),
            name=f"poolwarden {self.name}",
            daemon=True,
        )
        try:
            with self.lock:
                if self.started:
                    return
                self.wake_maintenance, self._maintenance, self.started = inbox.put, thread, True
            thread.start()
        except BaseException:
            # If `thread` did start, it ends once `_maintenance` refers to another.
            self.started = self._maintenance is not thread and self.started
            raise

    def _run_maintenance_loop(self, inbox: queue.SimpleQueue[object]) -> None:
        while not self.finished and self._maintenance is threading.current_thread():
            delay = self.step()
            if not self.finished:
                with contextlib.suppress(queue.Empty):
                    inbox.get(timeout=delay)
                    while not inbox.empty():
                        inbox.get_nowait()
        if self.finished:
            self._executor.shut_down()

    def spawn(self, steps: Procedure[None]) -> None:
        # Each slot has one task at a time. The rest of the limit is for tasks that hang after their
        # slot has been removed, such as a connection attempt that ignores connect_timeout.
        limit = self.state_machine.config.max_size + _MAX_ABANDONED_TASKS
        try:
            self._executor.submit(
                functools.partial(self._run_task, steps), getattr(steps, "__name__", ""), limit
            )
        except RuntimeError:
            steps.close()
            raise

    def _run_task(self, steps: Procedure[None]) -> None:
        run_sync(steps)
        if self.finished:
            self.wake_maintenance(None)

    def create_wakeup(self) -> threading.Lock:
        wakeup = threading.Lock()
        wakeup.acquire()
        return wakeup

    def wake(self, wakeup: threading.Lock) -> None:
        if wakeup.locked():
            wakeup.release()

    async def wait(self, waiter: Waiter[PoolEntry]) -> None:
        # The maintenance loop expires waiters. This timeout bounds the wait if that loop is late.
        while True:
            remaining = waiter.deadline + 0.02 - time.monotonic()
            if waiter.wakeup.acquire(timeout=-1 if remaining == math.inf else max(remaining, 0)):
                return
            self.apply_transition(self.state_machine.expire_waiters)

    def create_event(self) -> threading.Event:
        return threading.Event()

    async def wait_for(self, event: threading.Event, timeout: float) -> bool:
        return event.wait(max(timeout, 0))

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def join(self) -> None:
        deadline = time.monotonic() + 0.5
        self._executor.shut_down()
        thread = self._maintenance
        if thread and thread.is_alive() and thread is not threading.current_thread():
            thread.join(max(deadline - time.monotonic(), 0))
        self._executor.join(deadline)
