"""Procedures of several round trips are written once, as coroutines.

asyncio awaits them. Under threads every step has finished by the time it is awaited, so the
coroutine never suspends, and `run_sync` runs it to its end like a plain function.
"""

from collections.abc import Coroutine
from typing import Any

type Procedure[T] = Coroutine[Any, Any, T]


def run_sync[T](steps: Procedure[T]) -> T:
    try:
        steps.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    steps.close()
    raise TypeError("Pool cannot wait for a coroutine; use AsyncPool")


async def maybe_await(result: Any) -> Any:
    """Return the result of a call that may be blocking or asynchronous."""
    return await result if hasattr(result, "__await__") else result
