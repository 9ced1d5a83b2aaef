"""Aborts calls that can never finish, and never one that may be healthy.

A call is aborted on one of two grounds:

- Its own server reports that its backend is gone, idle, or unable to send the reply.
- It is past the statement timeout in force, and its own server cannot be reached.

In both cases its socket must have no unread data and no traffic since the probe began.
"""

import math
from time import monotonic
from typing import Final, NamedTuple

from poolwarden.config import convert_none_to_inf
from poolwarden.connections.context import PoolContext
from poolwarden.connections.entry import PoolEntry
from poolwarden.core.state_machine import BUSY_TICK
from poolwarden.detectors.calls import Call, CallTracker
from poolwarden.detectors.client_timeouts import TimeoutEnforcer
from poolwarden.detectors.server_probe import ProbeRequest, ServerProbe
from poolwarden.diagnosis.evidence import ProbeResult
from poolwarden.text import format_duration

# All in seconds.
_PROBE_DELAY_WITHOUT_TIMEOUT: Final = 30.0
_MAX_REPLY_LATENCY: Final = 0.5  # a backend idle for less than this may have just replied
_MIN_BLOCKED_SEND: Final = 1.5
_MIN_PROBE_INTERVAL: Final = 0.6
_MAX_PROBE_INTERVAL: Final = 10.0
_MAX_PROBE_TIMEOUT: Final = 30.0


class _ProbeOutcome(NamedTuple):
    request: ProbeRequest[ProbeResult]
    started_at: float
    # The probe's failure says nothing about the network: the process was paused meanwhile, or
    # another connection got a response.
    is_inconclusive: bool


class HungStatementDetector:
    def __init__(self, context: PoolContext[PoolEntry], probe: ServerProbe) -> None:
        self._context = context
        self._server_probe = probe
        self._tracker = CallTracker()
        self._timeout_enforcer = TimeoutEnforcer(context, self._tracker)
        self._is_probing = False

    def run_checks(self, entries: list[PoolEntry], now: float) -> float:
        """Return the time of the next check."""
        calls = self._tracker.update_calls(entries, now)
        return min(
            self._timeout_enforcer.run_checks(entries, calls, now), self._schedule_probe(calls, now)
        )

    def _schedule_probe(self, calls: list[Call], now: float) -> float:
        dialect = self._context.dialect
        if dialect is None or not dialect.can_probe:
            return math.inf
        probe_times = {call: _get_probe_time(call) for call in calls}
        due = [call for call, probe_at in probe_times.items() if probe_at <= now]
        if due and not self._is_probing:
            self._context.spawn(self._probe_calls(due))
        return max(min(probe_times.values(), default=math.inf), now + BUSY_TICK)

    async def _probe_calls(self, calls: list[Call]) -> None:
        started_at = monotonic()
        try:
            self._is_probing = True  # not set before `spawn`, which may fail to start a thread
            backends = [call.connection.backend or 0 for call in calls]
            request = await self._server_probe.request_probe(
                backends, self._get_probe_timeout(calls)
            )
            if request is None:
                return
            slots = self._context.state_machine.slots
            is_inconclusive = self._tracker.was_paused_since(started_at) or any(
                entry.last_response_at > started_at for entry in slots
            )
            outcome = _ProbeOutcome(request, started_at, is_inconclusive)
            for call in calls:
                call.probe_at = monotonic() + _get_probe_interval(call, request.result)
                if reason := self._get_abort_reason(call, outcome):
                    silence = format_duration(monotonic() - call.started_at)
                    call.abort(f"aborted the call after {silence} of silence: {reason}")
        finally:
            self._is_probing = False

    def _get_probe_timeout(self, calls: list[Call]) -> float:
        config = self._context.state_machine.config
        # A call with no timeout has no deadline to meet, so its probe may take longer.
        all_have_timeout = all(call.timeout for call in calls)
        timeout = config.validation_timeout if all_have_timeout else config.connect_timeout
        # A distant server, or a URL whose first host does not respond, is slow yet healthy.
        connect_time = max(call.entry.connect_time for call in calls)
        return max(min(convert_none_to_inf(timeout), _MAX_PROBE_TIMEOUT), 2 * connect_time)

    def _get_abort_reason(self, call: Call, outcome: _ProbeOutcome) -> str | None:
        """Return why `call` can never finish, or None if it may be healthy."""
        silence = self._tracker.measure_silence(call)
        # Traffic after the probe began, or just before, makes its result out of date.
        if silence < monotonic() - outcome.started_at + _MAX_REPLY_LATENCY:
            return None
        connection, result = call.connection, outcome.request.result
        if result is None:
            if self._is_past_timeout(call) and _is_unreachable(call, outcome):
                return "it is past statement_timeout and the server cannot be reached"
            return None
        if connection.backend is None:
            return None
        if result.instance != connection.server_id:
            if self._is_past_timeout(call) and not call.has_several_statements:
                return "it is past statement_timeout and another server answers at its address"
            return None
        backend = result.backends.get(connection.backend)
        if backend is None:
            return "its backend is gone"
        if backend.running is False and backend.state_age >= _MAX_REPLY_LATENCY:
            return "its backend is no longer running it"
        if backend.stuck_sending and silence >= _MIN_BLOCKED_SEND:
            return "its backend cannot send the reply"
        return None

    def _is_past_timeout(self, call: Call) -> bool:
        timeout = call.timeout or math.inf
        return self._tracker.measure_run_time(call) >= timeout + _MAX_REPLY_LATENCY


def _is_unreachable(call: Call, outcome: _ProbeOutcome) -> bool:
    request = outcome.request
    if outcome.is_inconclusive or (request.connection and call.connection.server.behind_pooler):
        return False  # in the second case, the probe is in the pooler's queue
    if request.failure is None or monotonic() >= request.deadline:
        return True
    # The timeout applies to each statement, so a call of several may outlast it. A refusal, as by
    # a draining proxy, is then not enough.
    return not (request.failure.answered or call.has_several_statements)


def _get_probe_time(call: Call) -> float:
    delay = (call.timeout or _PROBE_DELAY_WITHOUT_TIMEOUT) + _MAX_REPLY_LATENCY + 0.1
    return max(call.started_at + delay, call.probe_at)


def _get_probe_interval(call: Call, result: ProbeResult | None) -> float:
    interval = (monotonic() - call.started_at) / 10
    # Behind a load balancer, it may take many probes to reach the call's own server.
    if result and result.instance != call.connection.server_id:
        interval /= 4
    return min(max(interval, _MIN_PROBE_INTERVAL), _MAX_PROBE_INTERVAL)
