"""Logs failed connection attempts, and calls `reconnect_failed` when they persist."""

import logging
import math
from collections.abc import Callable
from time import monotonic
from typing import Any, Final

from poolwarden.adapter_api.extension import maybe_await
from poolwarden.adapter_api.pools import PoolRuntime, get_runtime, retry_connect
from poolwarden.adapter_api.statistics import get_statistics

_LOG_INTERVAL: Final = 10.0  # minimum seconds between two records with the same message


class ConnectFailureReporter:
    def __init__(self, pool_ref: Callable[[], Any]) -> None:
        self._pool_ref = pool_ref
        # Identifies the current outage: the runtime's ID and its count of successful attempts.
        self._outage_key: tuple[int, int] | None = None
        self._report_at = math.inf
        self._logged_message, self._logged_at = "", -math.inf

    def record_failure(self, message: str) -> None:
        """Record one failed attempt. `message` must contain no password or SQL value."""
        if (pool := self._pool_ref()) is None or pool.closed:
            return
        runtime, now = get_runtime(pool._warden), monotonic()
        with runtime.lock:
            is_new_outage = (key := _get_outage_key(runtime)) != self._outage_key
            is_overdue = not is_new_outage and now >= self._report_at
            if is_new_outage or is_overdue:
                self._outage_key, self._report_at = key, now + pool.reconnect_timeout
            is_repeat = message == self._logged_message and now < self._logged_at + _LOG_INTERVAL
            if should_log := is_new_outage or not is_repeat:
                self._logged_message, self._logged_at = message, now
        if should_log:
            runtime.log(logging.WARNING, f"error connecting: {message}")
        if is_overdue:
            runtime.defer_call(lambda: runtime.spawn(_call_reconnect_failed(runtime, pool)))
        if (is_new_outage or is_overdue) and pool.reconnect_timeout > 0:
            runtime.defer_call(lambda: runtime.spawn(self._retry_at_deadline(runtime, key)))

    async def _retry_at_deadline(self, runtime: PoolRuntime, key: tuple[int, int]) -> None:
        """Only a failed attempt triggers the report, and the backoff would delay that attempt."""

        def is_outage_over() -> bool:
            pool = self._pool_ref()
            return pool is None or pool.closed or _get_outage_key(runtime) != key

        await runtime.wait_until(is_outage_over, self._report_at - monotonic())
        if not is_outage_over():
            retry_connect(runtime)


def _get_outage_key(runtime: PoolRuntime) -> tuple[int, int]:
    return id(runtime), get_statistics(runtime).connect_count


async def _call_reconnect_failed(runtime: PoolRuntime, pool: Any) -> None:
    runtime.log(
        logging.WARNING,
        f"every reconnection attempt failed for reconnect_timeout={pool.reconnect_timeout:g} s",
    )
    try:
        await maybe_await(pool.reconnect_failed())
    except Exception:
        runtime.log(logging.ERROR, "reconnect_failed raised an exception", exc_info=True)
