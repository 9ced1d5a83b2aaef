"""Runs callbacks once in each forked child, even if the fork bypassed Python's own hooks.

uWSGI forks in C and, by default, never calls the functions given to `os.register_at_fork`.
"""

import _imp
import contextlib
import importlib
import os
import sys
import threading
from _thread import RLock
from collections.abc import Callable
from typing import Any, Final

_callbacks: Final[list[Callable[[], object]]] = []
# By process ID, since a lock that the parent created may have been held during the fork.
_locks: Final[dict[int, RLock]] = {}
_current_process_id = _started_process_id = os.getpid()  # whose callbacks have finished, and begun


def add_fork_callback(callback: Callable[[], object]) -> None:
    _callbacks.append(callback)


def detect_fork() -> None:
    """Run the callbacks if this process has not. Other threads wait until they have finished."""
    global _current_process_id, _started_process_id
    if (process_id := os.getpid()) == _current_process_id:
        return
    with _locks.setdefault(process_id, RLock()):
        if _started_process_id != process_id:
            _started_process_id = process_id
            try:
                for callback in _callbacks:
                    callback()
            finally:
                _current_process_id = process_id


def may_fork_without_hooks() -> bool:
    """Return whether a C program hosts this interpreter. An embedded one has no `orig_argv`."""
    return "uwsgi" in sys.modules or not sys.orig_argv


def install_uwsgi_hook() -> None:
    """Detect a fork before the worker's first request, unless the application replaces the hook."""
    uwsgi: Any = sys.modules.get("uwsgi")
    if uwsgi is None:
        return
    with contextlib.suppress(Exception):  # it raises if uWSGI has no master process
        importlib.import_module("uwsgidecorators")  # whose first import replaces the hook
    previous_hook = getattr(uwsgi, "post_fork_hook", None)

    def run_hooks() -> None:
        if os.getpid() != _current_process_id and threading.active_count() > 1:
            _discard_parent_threads()
        detect_fork()
        if previous_hook is not None:
            previous_hook()

    uwsgi.post_fork_hook = run_hooks


def _discard_parent_threads() -> None:
    """Finish the fork as `os.fork` does, while the child has only one thread.

    The interpreter still lists the parent's threads. New threads reuse their C stacks, and reading
    their frames, as a diagnosis or the garbage collector does, would then crash the process.
    """
    import ctypes

    _imp.acquire_lock()  # PyOS_AfterFork_Child releases it
    ctypes.pythonapi.PyOS_AfterFork_Child()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=detect_fork)
