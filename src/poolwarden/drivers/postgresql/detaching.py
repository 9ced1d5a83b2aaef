"""Asks the server whether a transaction can end and begin again without its holder noticing."""

from typing import Final

from poolwarden.connections.driver_connection import DriverConnection, Status

# In a view's or a policy's stored expression: CURRENT_TIMESTAMP and its relatives; now(),
# transaction_timestamp(), age(), txid_current(), pg_current_xact_id(), pg_backend_pid(),
# pg_notify() and nextval(), by their fixed ids; and any function that is not built in.
_USES_TRANSACTION: Final = (
    "'SQLVALUEFUNCTION :op [0-8] "
    "|:funcid (1299|2647|1386|2059|2943|5059|2026|3036|1574|[0-9]{5,}) '"
)
# A transaction ID is a lock too. Each view that the transaction read is among its locks, and the
# budget holds two advisory locks. The result has one row for READ WRITE, and two for READ ONLY.
# Without OFFSET 0 the planner runs the pattern over every system view, which takes 30 ms.
_CONFIRMATION: Final = f"""
SAVEPOINT poolwarden_detach;
WITH held AS MATERIALIZED (
    SELECT locktype, mode, relation FROM pg_catalog.pg_lock_status()
    WHERE pid = pg_catalog.pg_backend_pid() AND locktype <> 'virtualxid'
)
SELECT FROM pg_catalog.generate_series(
    0, pg_catalog.current_setting('transaction_read_only')::bool::int)
WHERE (SELECT pg_catalog.count(*) FROM held WHERE locktype = 'advisory') <= ADVISORY_LOCK_COUNT
AND NOT EXISTS (
    SELECT FROM held WHERE locktype <> 'advisory' AND (
        locktype <> 'relation' OR mode <> 'AccessShareLock' OR relation >= 16384 AND (
            EXISTS (SELECT FROM pg_catalog.pg_rewrite
                    WHERE ev_class = relation AND ev_action::text ~ {_USES_TRANSACTION} OFFSET 0)
            OR EXISTS (SELECT FROM pg_catalog.pg_policy
                       WHERE polrelid = relation AND polqual::text ~ {_USES_TRANSACTION}
                       OFFSET 0))))
"""


async def confirm_detachable(connection: DriverConnection, *, has_budget: bool) -> str | None:
    # At a higher level a query would take the transaction's snapshot early. SHOW takes none.
    [(isolation,)] = await connection.fetch_rows("SHOW transaction_isolation")
    if isolation != "read committed":
        return None
    row_count = 0
    try:
        sql = _CONFIRMATION.replace("ADVISORY_LOCK_COUNT", "2" if has_budget else "0")
        row_count = await connection.count_rows(sql)
    finally:
        # The savepoint keeps a failure of this query from aborting the holder's transaction.
        if not row_count and connection.get_status() in (Status.IN_TRANSACTION, Status.ABORTED):
            await connection.run("ROLLBACK TO poolwarden_detach; RELEASE poolwarden_detach")
    if not row_count:
        return None
    return f"BEGIN ISOLATION LEVEL READ COMMITTED READ {'ONLY' if row_count == 2 else 'WRITE'}"
