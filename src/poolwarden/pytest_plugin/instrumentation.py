"""Wraps sockets and executors for one pytest run, to report network I/O to the checker."""

import asyncio
import functools
import socket
import ssl
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest

from poolwarden.pytest_plugin.checker import Checker


def install_wrappers(checker: Checker, patches: pytest.MonkeyPatch) -> None:
    def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            return wrapper(original, *args, **kwargs)

        patches.setattr(owner, name, wrapped)

    def check_and_call(original: Any, sock: socket.socket, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        # A datagram, such as a metric, waits for no reply; event loops wake on Unix sockets.
        if sock.type == socket.SOCK_STREAM and sock.family in (socket.AF_INET, socket.AF_INET6):
            checker.check_network_io(sys._getframe(2))
        return original(sock, *args, **kwargs)

    def run_in_executor(original: Any, loop: Any, executor: Any, func: Any, *args: Any) -> Any:
        if executor is None or isinstance(executor, ThreadPoolExecutor):
            func = checker.bind_to_current_task(func)
        return original(loop, executor, func, *args)

    for name in ("connect", "connect_ex", "send", "sendall", "sendmsg", "sendfile"):
        wrap(socket.socket, name, check_and_call)
    for name in ("send", "write"):
        wrap(ssl.SSLSocket, name, check_and_call)
    wrap(asyncio.BaseEventLoop, "run_in_executor", run_in_executor)
