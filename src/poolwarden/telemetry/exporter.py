"""The base class of exporters: their thread, fork handling, error handling and final flush."""

import abc
import atexit
import contextlib
import logging
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Final, Self, cast

from poolwarden.adapter_api.inspection import add_fork_callback, add_start_callback, logger
from poolwarden.base_pool import BasePool
from poolwarden.config import Duration, parse_timeout
from poolwarden.telemetry.tracker import Reading, Tracker

_FINAL_FLUSH_TIMEOUT: Final = 2.0  # seconds for which a hung destination may delay `stop`
_running: Final[dict[object, Exporter]] = {}
_registry_lock = threading.RLock()


class Exporter(abc.ABC):
    """Its thread starts with the first pool, so that a server can fork after `export()`."""

    def __init__(
        self, destination: object, pools: Sequence[BasePool[Any]], interval: Duration
    ) -> None:
        for pool in pools:
            if not isinstance(pool, BasePool):
                raise TypeError(f"export() takes pools, not a {type(pool).__name__}")
        self._key = type(self), id(destination), frozenset(map(id, pools))
        self._pools = pools
        self._interval = parse_timeout("interval", interval)
        self._reset_state()

    def start(self) -> Self:
        """Start, or return the running exporter that has the same pools and destination."""
        with _registry_lock:
            if running := _running.get(self._key):
                return cast(Self, running)
            self._attach()
            _running[self._key] = self
        self._discover_pools()
        return self

    def flush(self) -> None:
        """Export now."""
        with self._flush_lock, self._log_errors():
            self._publish(self._tracker.read())
            self._failing = False

    def stop(self) -> None:
        """Flush once more, then stop exporting."""
        with _registry_lock:
            if _running.get(self._key) is not self:
                return
            del _running[self._key]
        self._stopped = True
        if self._thread is not None:
            self._stop_event.set()
            self._thread.join(_FINAL_FLUSH_TIMEOUT)
        elif self._interval is None:
            self.flush()
        with self._log_errors():
            self._detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.stop()

    @abc.abstractmethod
    def _publish(self, reading: Reading) -> None: ...

    def _attach(self) -> None:  # noqa: B027
        """Register with the destination."""

    def _detach(self) -> None:  # noqa: B027
        """Undo `_attach`."""

    def _reset_state(self) -> None:
        """Also called in a forked child, which must not export the parent's counts."""
        self._tracker = Tracker(self._pools)
        self._flush_lock = threading.RLock()
        self._start_lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._stopped = self._failing = False

    def _discover_pools(self) -> None:
        with self._log_errors(), self._start_lock:
            if self._tracker.discover_pools() and self._interval and self._thread is None:
                self._stop_event = threading.Event()
                thread = threading.Thread(
                    target=self._run_flush_loop, name="poolwarden metrics", daemon=True
                )
                thread.start()
                self._thread = thread

    def _run_flush_loop(self) -> None:
        while not self._stop_event.wait(self._interval):
            self.flush()
        self.flush()

    @contextlib.contextmanager
    def _log_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            if not self._failing:
                self._failing = True
                with contextlib.suppress(Exception):
                    message = "exporting metrics failed, and will be tried again"
                    logger.log(logging.WARNING, message, exc_info=True)


def _handle_pool_start() -> None:
    for exporter in list(_running.values()):
        exporter._discover_pools()


def _after_fork() -> None:
    global _registry_lock
    _registry_lock = threading.RLock()  # a thread of the parent's may have held it
    for exporter in _running.values():
        exporter._reset_state()


def _at_exit() -> None:
    for exporter in list(_running.values()):
        exporter.stop()


add_start_callback(_handle_pool_start)
add_fork_callback(_after_fork)
atexit.register(_at_exit)
