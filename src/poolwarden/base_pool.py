"""What `Pool` and `AsyncPool` share: options, lanes, and life across forks."""

import abc
import functools
import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from poolwarden.config import DEFAULT_LANE, Config
from poolwarden.connections import forks
from poolwarden.connections.factory import ConnectionFactory
from poolwarden.core.lanes import LaneState
from poolwarden.drivers.registry import create_factory
from poolwarden.proxies.base import ConnectionProxy
from poolwarden.runtime.base import RUNTIMES, PoolRuntime
from poolwarden.snapshot import Snapshot

_pools: weakref.WeakValueDictionary[int, BasePool[Any]] = weakref.WeakValueDictionary()

type OptionsHook = Callable[[Mapping[str, Any]], Mapping[str, Any]]
_options_hooks: list[OptionsHook] = []


def add_options_hook(hook: OptionsHook) -> None:
    """Pass each new pool's options through `hook`, which returns the options to use."""
    _options_hooks.append(hook)


class Borrower:
    """The base of a pool and of its lane views."""

    _runtime: Any
    _lane: LaneState


class BasePool[L: Borrower](Borrower, abc.ABC):
    _is_async: ClassVar[bool]
    _runtime: PoolRuntime

    def __init__(
        self, source: str | Callable[[], Any] | ConnectionFactory, options: Mapping[str, Any]
    ) -> None:
        if forks.may_fork_without_hooks():
            _check_process_at_each_use()
            forks.detect_fork()  # or a later detection would take this pool for the parent's
        for hook in _options_hooks:
            options = hook(options)
        config = Config.from_options(options)
        if not self._is_async and inspect.iscoroutinefunction(config.on_checkout):
            raise ValueError("on_checkout is a coroutine function, which needs an async pool")
        if not isinstance(source, ConnectionFactory):
            source = create_factory(source, config, is_async=self._is_async)
        self._views: dict[str, L] = {}
        self._attach(self._create_runtime(config, source, config.name or source.name))
        _pools[id(self)] = self

    @abc.abstractmethod
    def _create_runtime(
        self, config: Config, source: ConnectionFactory, name: str
    ) -> PoolRuntime: ...

    @abc.abstractmethod
    def _create_view(self) -> L: ...

    @property
    def name(self) -> str:
        return self._runtime.name

    @property
    def config(self) -> Config:
        return self._runtime.state_machine.config

    @property
    def closed(self) -> bool:
        return self._runtime.state_machine.is_closed

    def lane(self, name: str) -> L:
        """The pool's borrowing methods, for one of its lanes."""
        if name not in self._views:
            if name not in (lanes := self._runtime.state_machine.lanes):
                raise ValueError(f"no lane {name!r}; the lanes are {', '.join(lanes)}")
            view = self._create_view()
            view._runtime, view._lane = self._runtime, lanes[name]
            self._views[name] = view
        return self._views[name]

    def snapshot(self) -> Snapshot:
        """The sizes, the holders and the counters. Safe from any thread, and never waits."""
        return self._runtime.exhaustion_detector.snapshot()

    def resize(self, *, min_size: int | None = None, max_size: int | None = None) -> None:
        """Change `min_size` or `max_size`. Surplus connections close when they are released."""
        given = {"min_size": min_size, "max_size": max_size}
        self._runtime.update_config(
            **{name: size for name, size in given.items() if size is not None}
        )

    def evict_connections(self) -> None:
        """Replace every connection: idle ones now, and the others once they are released."""
        self._runtime.evict_connections()

    def __repr__(self) -> str:
        state_machine = self._runtime.state_machine
        state = (
            "closed"
            if self.closed
            else f"{state_machine.open_count} of {state_machine.config.max_size} open"
        )
        return f"<{type(self).__name__} {self.name!r}, {state}>"

    def __reduce__(self) -> Any:
        raise TypeError("a pool cannot be copied or pickled; make one in each process")

    def _attach(self, runtime: PoolRuntime) -> None:
        lanes = runtime.state_machine.lanes
        self._runtime, self._lane = runtime, lanes[DEFAULT_LANE]
        for name, view in self._views.items():
            view._runtime, view._lane = runtime, lanes[name]
        # The maintenance loop keeps the runtime alive, so a dropped pool must shut it down.
        self._finalizer = weakref.finalize(self, runtime.defer_call, runtime.begin_shutdown)
        self._finalizer.atexit = False

    def _replace_runtime(self) -> None:
        """Leave the connections to the process or event loop that they belong to."""
        old = self._runtime
        self._finalizer.detach()
        fresh = self._create_runtime(old.state_machine.config, old.factory, old.name)
        fresh.state_machine.is_closed = old.state_machine.is_closed
        self._attach(fresh)


def pools() -> list[BasePool[Any]]:
    """This process's pools that have not been closed."""
    alive = (reference() for reference in _pools.valuerefs())
    return [pool for pool in alive if pool is not None and not pool.closed]


def unwrap[C](conn: C) -> C:
    """`conn.unwrap()`, for type checkers that know only the driver's own methods."""
    raw: C = conn.unwrap() if isinstance(conn, ConnectionProxy) else conn
    return raw


def _after_fork() -> None:
    for runtime in list(RUNTIMES):
        if runtime.state_machine.slots:
            runtime.detach_after_fork()
    RUNTIMES.clear()
    for pool in list(_pools.values()):
        pool._replace_runtime()


@functools.cache
def _check_process_at_each_use() -> None:
    """Make each read of `_runtime` detect a fork. Other hosts are spared the system call."""

    def get_runtime(borrower: Borrower) -> Any:
        forks.detect_fork()
        return vars(borrower)["_runtime"]

    def set_runtime(borrower: Borrower, runtime: PoolRuntime) -> None:
        vars(borrower)["_runtime"] = runtime

    Borrower._runtime = property(get_runtime, set_runtime)
    forks.install_uwsgi_hook()


forks.add_fork_callback(_after_fork)
