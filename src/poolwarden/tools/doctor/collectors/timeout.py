"""Bounds a whole read, including name lookup and handshakes, which socket timeouts do not cover."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

from poolwarden.text import format_duration
from poolwarden.tools.common.errors import InputError


class UnavailableError(InputError):
    """A well-formed address did not respond, or responded with a server error."""


def start_in_background[T](read: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def run_read() -> None:
        try:
            future.set_result(read())
        except Exception as error:
            future.set_exception(error)

    # A daemon thread, because a blocked executor thread would prevent the process from exiting.
    threading.Thread(target=run_read, daemon=True).start()
    return future


def run_with_timeout[T](
    read: Callable[[], T], name: str, timeout: float, duration: float = 0.0
) -> T:
    """Return the result of `read`, which may take `timeout` beyond its expected `duration`."""
    future = start_in_background(read)
    if not wait([future], min(timeout + duration, threading.TIMEOUT_MAX)).done:
        raise UnavailableError(
            f"{name} did not answer in {format_duration(timeout)} (see --timeout)"
        )
    return future.result()
