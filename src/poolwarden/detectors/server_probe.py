"""Queries the server over one extra connection, which is short-lived and rate-limited."""

import contextlib
import math
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from time import monotonic
from typing import Any, Final

from poolwarden.config import convert_none_to_inf
from poolwarden.connections.context import PoolContext
from poolwarden.connections.driver_connection import DriverConnection
from poolwarden.connections.entry import PoolEntry
from poolwarden.core.slots import ConnectFailure
from poolwarden.diagnosis.evidence import ProbeResult

_MIN_PROBE_INTERVAL: Final = 0.2
# The interval between checks for a writable server grows while each finds a replica.
_MIN_WRITABLE_CHECK_INTERVAL: Final = 0.5
_MAX_WRITABLE_CHECK_INTERVAL: Final = 5.0


@dataclass(eq=False, repr=False)
class ProbeRequest[T]:
    """One query on a connection outside the pool, and its outcome."""

    ended: Any  # an event
    deadline: float
    is_started: bool = False
    connection: DriverConnection | None = None
    result: T | None = None
    failure: ConnectFailure | None = None  # why no connection could be made


class ServerProbe:
    def __init__(self, context: PoolContext[PoolEntry]) -> None:
        self._context = context
        self._request: ProbeRequest[Any] | None = None
        self._sent_at = -math.inf
        self._writable_check_at = -math.inf
        self._writable_check_interval = _MIN_WRITABLE_CHECK_INTERVAL

    async def request_probe(
        self, backends: Collection[int], timeout: float
    ) -> ProbeRequest[ProbeResult] | None:
        """Return None if no probe started. A request with no `answer` or `failure` timed out."""
        dialect = self._context.dialect
        if dialect is None or not dialect.can_probe:
            return None
        return await self._send_request(
            lambda connection: dialect.probe(connection, backends), timeout
        )

    async def find_writable_server(self) -> bool:
        dialect, now = self._context.dialect, monotonic()
        if dialect is None or now < self._writable_check_at:
            return False
        self._writable_check_at = now + self._writable_check_interval
        timeout = min(
            convert_none_to_inf(self._context.state_machine.config.validation_timeout), 5.0
        )
        request = await self._send_request(dialect.is_read_only, timeout)
        writable = request is not None and request.result is False
        backoff = min(self._writable_check_interval * 1.5, _MAX_WRITABLE_CHECK_INTERVAL)
        self._writable_check_interval = _MIN_WRITABLE_CHECK_INTERVAL if writable else backoff
        return writable

    def measure_unanswered_time(self) -> float:
        """Return the age of the request in progress, or 0 if there is none that has connected."""
        request = self._request
        return monotonic() - self._sent_at if request and request.connection else 0.0

    def abort_overdue_requests(self, now: float) -> None:
        """Abort the request in progress if it is past its deadline."""
        request = self._request
        if request and request.connection and now >= request.deadline:
            request.connection.abort_connection()

    async def _send_request[T](
        self, query: Callable[[DriverConnection], Awaitable[T]], timeout: float
    ) -> ProbeRequest[T] | None:
        context, now = self._context, monotonic()
        with context.lock:
            busy = self._request is not None and now < self._request.deadline
            if busy or now < self._sent_at + _MIN_PROBE_INTERVAL or context.state_machine.is_closed:
                return None
            self.abort_overdue_requests(now)
            request: ProbeRequest[T] = ProbeRequest(context.create_event(), now + max(timeout, 1.0))
            self._request, self._sent_at = request, now
        context.defer_call(lambda: context.spawn(self._run_request(request, query)))
        await context.wait_for(request.ended, timeout)
        return request if request.is_started else None

    async def _run_request[T](
        self, request: ProbeRequest[T], query: Callable[[DriverConnection], Awaitable[T]]
    ) -> None:
        factory, request.is_started = self._context.factory, True
        try:
            request.connection = await factory.connect()
            if monotonic() < request.deadline and self._context.server:
                request.connection.server = self._context.server
                await request.connection.enable_autocommit()
                request.result = await query(request.connection)
        except Exception as error:
            request.failure = factory.classify_connect_error(error)
        finally:
            if self._request is request:
                self._request = None
            request.ended.set()
            if request.connection:
                with contextlib.suppress(Exception):
                    await request.connection.close()
