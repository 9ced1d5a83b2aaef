"""`check_health`: whether the server answers on any of the pool's connections."""

import contextlib
from time import monotonic

from poolwarden.callsites.resolver import CallSite
from poolwarden.config import Duration, convert_none_to_inf, parse_timeout
from poolwarden.core.lanes import LaneState
from poolwarden.core.slots import VALIDATING
from poolwarden.errors import DiagnosedError, PoolClosed
from poolwarden.runtime.base import CheckoutToken, PoolRuntime


async def check_health(
    runtime: PoolRuntime, lane: LaneState, site: CallSite, timeout: Duration
) -> bool:
    """A response to a borrower counts too, so a pool that is only busy is healthy."""
    state_machine, started_at = runtime.state_machine, monotonic()
    deadline = started_at + convert_none_to_inf(parse_timeout("timeout", timeout))
    # An entry that answers may be closed, as after `max_lifetime`, before it is read again.
    entries = set(state_machine.slots.copy())

    def has_response() -> bool:
        entries.update(state_machine.slots.copy())
        return any(entry.last_response_at >= started_at for entry in entries)

    with contextlib.suppress(PoolClosed):
        try:
            while not has_response() and monotonic() < deadline:
                await _validate_one(runtime, lane, site, deadline)
        except DiagnosedError as error:
            if error.early:  # shed or refused by max_waiting, with time left
                await runtime.wait_until(has_response, deadline - monotonic())
    return has_response() and not state_machine.is_closed


async def _validate_one(
    runtime: PoolRuntime, lane: LaneState, site: CallSite, deadline: float
) -> None:
    token, requested_at = CheckoutToken(), monotonic()
    try:
        timeout = max(deadline - requested_at, 0.0)
        entry = await runtime.checkout(lane, site, token, timeout, lane.statement_timeout)
        if entry.last_response_at >= requested_at:
            runtime.reclaim_entry(entry)
            return
        runtime.apply_transition(runtime.state_machine.return_for_validation, entry)
    except BaseException as error:
        runtime.abort_checkout(token, error)
        raise
    await runtime.wait_until(lambda: entry.state is not VALIDATING, deadline - monotonic())
