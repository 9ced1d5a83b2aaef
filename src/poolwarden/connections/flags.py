"""Dirty flags that a checkout gets from driver calls. `sql.effects` has those from its SQL."""

from typing import Final

ATTRIBUTES_CHANGED: Final = 1 << 8
NEEDS_CLEANUP: Final = 1 << 9  # a cursor, stream or other child object may be unfinished
INTERRUPTED: Final = 1 << 10  # a call was cancelled, and the server may still be running it
WRITE_REFUSED: Final = 1 << 11  # a write met a read-only transaction or server
# Behind a transaction-mode pooler:
SHARED_SESSION_CHANGED: Final = 1 << 12  # the session needs a reset before the transaction ends
RELIES_ON_SESSION: Final = 1 << 13  # the holder expects a change to outlast the transaction

OPENED_BLOCK: Final = 1 << 14  # like NEEDS_CLEANUP, for a transaction block, which does not pin

# Not a dirty flag. Among a statement's effects, it sends the call through `proxies.interception`.
INTERCEPTED: Final = 1 << 15
