"""Pools for a framework whose own pool connects in the borrower's call, as `QueuePool` does.

Its checkout timeout bounds the wait for a free slot, and not the connect that follows.
"""

from typing import Any, Final

from poolwarden.adapter_api.pools import can_serve_without_queueing
from poolwarden.adapter_api.timer_runtime import AsyncTimerPool, TimerRuntime
from poolwarden.config import Config
from poolwarden.connections.entry import PoolEntry
from poolwarden.connections.factory import ConnectionFactory
from poolwarden.core.lanes import Waiter
from poolwarden.pool import Pool
from poolwarden.runtime.base import PoolRuntime
from poolwarden.runtime.threaded import ThreadRuntime

_MAX_CONNECT_WAIT: Final = 86400.0  # seconds, for connect_timeout=None


class _OnDemandRuntime(PoolRuntime):
    def _enqueue(self, waiter: Waiter[PoolEntry], *, first: bool) -> bool:
        # The test and the enqueue share one hold of the lock, so each free slot extends the
        # deadline of only one waiter.
        with self.lock:
            if can_serve_without_queueing(self, waiter.lane):
                connect_wait = self.state_machine.config.connect_timeout or _MAX_CONNECT_WAIT
                waiter.deadline = max(waiter.deadline, waiter.enqueued_at + connect_wait)
                return super()._enqueue(waiter, first=first)
        return super()._enqueue(waiter, first=first)


class _ThreadRuntime(_OnDemandRuntime, ThreadRuntime):
    pass


class _AsyncioRuntime(_OnDemandRuntime, TimerRuntime):
    pass


class OnDemandPool(Pool[Any]):
    def _create_runtime(self, config: Config, source: ConnectionFactory, name: str) -> PoolRuntime:
        return _ThreadRuntime(config, source, name)


class AsyncOnDemandPool(AsyncTimerPool):
    _runtime_class = _AsyncioRuntime
