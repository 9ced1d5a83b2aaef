"""Drops the connections that Django never closes: an exited thread's, and a parent process's."""

import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from poolwarden.adapter_api.inspection import add_fork_callback

_local = threading.local()


class _ThreadScope:
    """Is finalized when its thread or greenlet exits."""

    def __init__(self) -> None:
        self.wrappers: weakref.WeakSet[Any] = weakref.WeakSet()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing():  # a default argument, because `sys` may be None by then
            return
        # A wrapper is in a reference cycle, and would keep its proxy until a full collection. Once
        # the proxy is dropped, the pool reclaims the connection and logs its call site.
        for wrapper in self.wrappers:
            if not wrapper.allow_thread_sharing:
                wrapper.drop_connection()


def register_wrapper(wrapper: Any) -> None:
    if not hasattr(_local, "scope"):
        _local.scope = _ThreadScope()
    _local.scope.wrappers.add(wrapper)


def _drop_parent_connections() -> None:
    for wrapper in _local.scope.wrappers if hasattr(_local, "scope") else ():
        wrapper.drop_connection()


add_fork_callback(_drop_parent_connections)
