"""Decides which round trips may be merged. Each driver supplies only the means to merge them.

- `BEGIN` is sent with the first statement, with no Sync between them, so the server skips that
  statement if `BEGIN` fails.
- The reply to a read-only `ROLLBACK` or a precautionary reset is read later. A statement may be
  sent before that reply only inside a new transaction, where it cannot take effect unchecked.
"""

import functools
import re
from typing import Final

from poolwarden.connections.driver_connection import DriverConnection
from poolwarden.drivers.pipelining import get_sole_checkout

# A standby refuses SERIALIZABLE and READ WRITE, and that error must come from the block's entry.
_INFALLIBLE_BEGIN: Final = re.compile(
    r"BEGIN(?: ISOLATION LEVEL (?:READ (?:UN)?COMMITTED|REPEATABLE READ))?(?: READ ONLY)?;?"
)
# Not COPY, which libpq's pipeline mode refuses. APM agents may put a comment first.
_PIPELINED_VERB: Final = re.compile(
    r"(?:[\s(]|/\*(?:[^*/]|/(?!\*))*+\*/)*+"
    r"(?:select|insert|update|delete|with|merge|values|set|savepoint)\b",
    re.IGNORECASE,
)


@functools.lru_cache(maxsize=64)
def _is_infallible_begin(sql: str) -> bool:
    return bool(_INFALLIBLE_BEGIN.fullmatch(sql))


def can_defer_begin(connection: DriverConnection, sql: str) -> bool:
    """Return whether the block that `sql` opens may be entered before the server has seen `sql`."""
    return len(sql) < 64 and _is_infallible_begin(sql) and get_sole_checkout(connection) is not None


def can_overlap(connection: DriverConnection) -> bool:
    """Return whether a new transaction may be sent while earlier replies are pending.

    PgBouncer before 1.21 could pass the backend on when such a reply arrives, although it has
    already forwarded part of the new transaction.
    """
    return not connection.server.behind_pooler


def is_single_statement(sql: object) -> bool:
    """Return whether `sql` certainly runs the same in the extended and simple protocols."""
    if type(sql) is not str or not _PIPELINED_VERB.match(sql):
        return False
    index = sql.find(";")
    return index < 0 or not sql[index + 1 :].strip()


def should_overlap_reset(connection: DriverConnection) -> bool:
    """Return whether the next checkout may have no other connection to use meanwhile."""
    return can_overlap(connection) and not connection.checkout.context.state_machine.idle


def build_single_statement(sql: str) -> str:
    """Wrap several statements in one, as libpq's pipeline mode requires."""
    return f"DO $pw_do$BEGIN EXECUTE $pw_sql${sql}\n$pw_sql$; END$pw_do$"
