"""The thread that sends reports to watchers. It reads no input, so watchers cannot change state.

It is an OS thread with an unpatched socket, so a blocked event loop or gevent hub does not block
it. It starts with the process's first pool, so a prefork server's master forks without it.
"""

import _socket
import atexit
import contextlib
import json
import sys
from _thread import allocate_lock
from pathlib import Path
from typing import Final

from poolwarden.adapter_api.inspection import (
    add_fork_callback,
    add_start_callback,
    get_runtime_view,
    logger,
)
from poolwarden.base_pool import pools
from poolwarden.watch import socket_directory
from poolwarden.watch.payload import build_report

_SOCKET_TIMEOUT: Final = 2.0  # of a send, and of an accept before the socket file is rechecked
_RETRY_DELAY: Final = 2.0


class _Agent:
    def __init__(self) -> None:
        self._start_lock = allocate_lock()
        self._sleep_lock = allocate_lock()  # gevent may have patched `time.sleep`
        self._sleep_lock.acquire()
        self._listener: _socket.socket | None = None
        self._path: Path | None = None
        self._is_failing = False

    def start(self) -> None:
        if self._start_lock.acquire(blocking=False):
            start = sys.modules["_thread"].start_new_thread
            if monkey := sys.modules.get("gevent.monkey"):
                start = monkey.get_original("_thread", "start_new_thread")
            try:
                start(self._run, ())
            except RuntimeError:
                self._start_lock.release()
                self._log_failure()

    def close_listener(self) -> None:
        if self._listener is not None:
            self._listener.close()

    def remove_socket_file(self) -> None:
        if self._path is not None:
            with contextlib.suppress(OSError):
                self._path.unlink()

    def _run(self) -> None:
        while True:
            try:
                with contextlib.suppress(TimeoutError, ConnectionError):
                    self._serve_watcher(self._ensure_listener())
                self._is_failing = False
            except Exception:
                self._log_failure()
                self._sleep_lock.acquire(timeout=_RETRY_DELAY)

    def _log_failure(self) -> None:
        if not self._is_failing:
            self._is_failing = True
            with contextlib.suppress(Exception):
                logger.warning("`poolwarden watch` cannot see this process: %r", sys.exception())

    def _ensure_listener(self) -> _socket.socket:
        """Rebind if the socket file is missing, since a /tmp cleaner may delete it."""
        if self._listener is not None and self._path is not None and self._path.exists():
            return self._listener
        self.close_listener()
        self._path = None
        directory = socket_directory.location()
        directory.mkdir(mode=0o700, exist_ok=True)
        socket_directory.check_permissions(directory)
        socket_directory.remove_stale_sockets(directory)
        path = directory / socket_directory.generate_socket_name()
        self._listener = listener = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        listener.settimeout(_SOCKET_TIMEOUT)
        listener.bind(str(path))
        listener.listen(16)
        self._path = path
        return listener

    def _serve_watcher(self, listener: _socket.socket) -> None:
        descriptor, _ = listener._accept()  # type: ignore[attr-defined]
        with contextlib.closing(_socket.socket(fileno=descriptor)) as watcher:
            watcher.settimeout(_SOCKET_TIMEOUT)
            # An application may have restored SIGPIPE's default action, which ends the process.
            flags = getattr(_socket, "MSG_NOSIGNAL", 0)
            watcher.sendall(json.dumps(build_report()).encode() + b"\n", flags)


_agent = _Agent()


def enable() -> None:
    """Expose the pools of this process, and of the workers that it forks, to the same user."""
    add_start_callback(_start_agent)
    if any(get_runtime_view(pool).is_started for pool in pools()):
        _start_agent()


def _start_agent() -> None:
    _agent.start()


def _replace_agent_after_fork() -> None:
    global _agent
    _agent.close_listener()  # the parent owns the socket file
    _agent = _Agent()


add_fork_callback(_replace_agent_after_fork)
atexit.register(lambda: _agent.remove_socket_file())
