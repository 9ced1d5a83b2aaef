"""The state and the primitives that every part of one running pool shares."""

import abc
import logging
from _thread import RLock
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace
from random import Random
from time import monotonic
from typing import Any

from poolwarden.config import Config
from poolwarden.connections.coroutines import Procedure
from poolwarden.connections.dialect import Dialect
from poolwarden.connections.factory import ConnectionFactory
from poolwarden.connections.log_queue import LogQueue
from poolwarden.connections.server_state import ServerState
from poolwarden.core.lanes import Waiter
from poolwarden.core.slots import Slot
from poolwarden.core.state_machine import PoolStateMachine


class PoolContext[E: Slot](abc.ABC):
    """One pool in one process. `lock` guards `state_machine`, and is never held across I/O."""

    clock = staticmethod(monotonic)  # the simulator runs the budget's procedures on its own clock
    get_current_owner: Callable[[], object]
    # Safe from any thread and from the garbage collector. It ignores its argument, so that it can
    # be a weak reference's callback.
    wake_maintenance: Callable[[Any], object]
    multiplexer: Any  # a `runtime.multiplexer.Multiplexer`, for the guards
    proxy_class: type[Any]  # of the connection that opened last

    def __init__(self, config: Config, factory: ConnectionFactory, name: str) -> None:
        self.factory = factory
        self.name = name
        self.state_machine = PoolStateMachine(config, Random(), self._create_entry)
        self.lock: Any = RLock()  # for `_is_owned`: a finalizer may run while it is held
        # Both are set by the first connection.
        self.dialect: Dialect | None = None
        self.server: ServerState | None = None
        self.started = False
        self.resets = 0
        self.leaks = 0
        self.reclaimed: Counter[str] = Counter()  # dropped connections, by call site
        self.dropped: deque[float] = deque(maxlen=2048)  # `acquired_at` of each of those
        self.waiter_of: dict[object, Waiter[E]] = {}  # by owner
        self.log_queue = LogQueue(name)
        self.log = self.log_queue.log
        self._deferred_calls: deque[Callable[[], object]] = deque()
        self._needs_repair = False
        self._warned: set[str] = set()

    # Primitives of threads or asyncio

    @abc.abstractmethod
    def spawn(self, steps: Procedure[None]) -> None:
        """Run `steps` in the background."""

    @abc.abstractmethod
    def wake(self, wakeup: Any) -> None:
        """Signal a waiter's `wakeup`. It never blocks, and a second call does nothing."""

    @abc.abstractmethod
    def create_event(self) -> Any: ...

    @abc.abstractmethod
    async def wait_for(self, event: Any, timeout: float) -> bool: ...

    @abc.abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    def list_other_tasks(self) -> list[object]:
        """Return the owners, other than threads, that may have been passed a connection."""
        return []

    # Operations of the runtime that lower layers call

    @abc.abstractmethod
    def release_checkout(
        self, checkout: Any, error: BaseException | None, is_attached: bool = False
    ) -> Procedure[None] | None:
        """End `checkout`. If its connection needs a reset, return the procedure that does both."""

    @abc.abstractmethod
    def reclaim_entry(self, entry: E) -> None:
        """End the checkout of `entry` from outside its holder. A reset runs in the background."""

    @abc.abstractmethod
    async def find_writable_server(self) -> bool:
        """Return whether a new connection reaches a server that accepts writes."""

    @abc.abstractmethod
    def _create_entry(self) -> E: ...

    # Shared operations

    def apply_transition(self, transition: Callable[..., object], *args: object) -> None:
        """Call `transition(*args, now)` under the lock, and act on its effects."""
        try:
            with self.lock:
                transition(*args, monotonic())
                self._flush()
        except BaseException:
            self.recover()
            raise

    def update_config(self, **changes: Any) -> None:
        """Replace options of the running pool. Raises ValueError for a bad combination."""
        with self.lock:
            config = replace(self.state_machine.config, **changes)
            if self.server is not None:
                self.server.config = config
            if self.started:
                self.apply_transition(self.state_machine.reconfigure, config)
            else:
                self.state_machine.config = config

    def recover(self) -> None:
        """Repair the state after an exception that a signal handler may have raised anywhere."""
        self._needs_repair = True
        while self.lock._is_owned():
            self.lock.release()
        with self.lock:
            self.state_machine.repair(monotonic())
            self._needs_repair = False
            self._flush()

    def _flush(self) -> None:
        # Waiters are signalled under the lock, so that an interruption cannot lose a wakeup.
        # Pending tasks start from the maintenance loop, where no signal handler runs.
        state_machine = self.state_machine
        completed = state_machine.completed_waiters
        while completed:
            if completed[0].outcome is not None and (wakeup := completed[0].wakeup) is not None:
                self.wake(wakeup)
            completed.popleft()
        if state_machine.needs_tick and state_machine.tick_at > 0:
            self.wake_maintenance(None)
            state_machine.tick_at = 0.0

    def defer_call(self, function: Callable[[], object]) -> None:
        """Call `function` from the maintenance loop."""
        self._deferred_calls.append(function)
        self.wake_maintenance(None)

    def warn_once(self, message: str) -> None:
        """Log a warning, unless one with the same first 20 characters was logged."""
        if (prefix := message[:20]) not in self._warned:
            self._warned.add(prefix)
            self.log(logging.WARNING, message)
