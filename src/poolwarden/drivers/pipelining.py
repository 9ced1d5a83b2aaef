"""The conditions for merging round trips that hold on every server."""

from typing import Any, Final

from poolwarden.connections.driver_connection import DriverConnection
from poolwarden.connections.flags import ATTRIBUTES_CHANGED, OPENED_BLOCK
from poolwarden.core.slots import IN_USE
from poolwarden.sql.effects import BEGINS, NOT_REPLAYABLE, SHARES_SESSION

_HARMLESS_FLAGS: Final = ATTRIBUTES_CHANGED | OPENED_BLOCK
_HARMLESS_EFFECTS: Final = BEGINS | SHARES_SESSION


def get_sole_checkout(connection: DriverConnection) -> Any:
    """Return the checkout, if pipelining is on and the pool sees every use of `connection`."""
    checkout = connection.checkout
    if (
        checkout is None
        or checkout.connection is not connection
        or checkout.entry.state is not IN_USE
        or checkout.active_call_count > 1
        or checkout.dirty_flags & NOT_REPLAYABLE  # which unwrap() and unknown members set
        or not checkout.context.state_machine.config.pipeline
    ):
        return None
    return checkout


def can_skip_rollback_reply(connection: DriverConnection) -> bool:
    """Return whether the open transaction has run only plain reads."""
    checkout = get_sole_checkout(connection)
    return checkout is not None and not (
        checkout.dirty_flags & ~_HARMLESS_FLAGS or checkout.transaction_effects & ~_HARMLESS_EFFECTS
    )
