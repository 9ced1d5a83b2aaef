"""Polls for a state that no event announces, such as a row in pg_stat_activity."""

import asyncio
import time
from collections.abc import Callable
from typing import Final

_POLL_INTERVAL: Final = 0.005


def wait_until[T](
    condition: Callable[[], T], timeout: float = 30.0, sleep: Callable[[float], object] = time.sleep
) -> T:
    """Return the first true result of `condition`, or fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition was still false after {timeout:g} s"
        sleep(_POLL_INTERVAL)
    return result


async def await_until[T](condition: Callable[[], T], timeout: float = 30.0) -> T:
    """`wait_until` for a coroutine."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition was still false after {timeout:g} s"
        await asyncio.sleep(_POLL_INTERVAL)
    return result
