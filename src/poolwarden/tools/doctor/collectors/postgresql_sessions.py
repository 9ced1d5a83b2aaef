"""Reads one sample of PostgreSQL's sessions, with the locks that they wait for."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Final

import psycopg

from poolwarden.drivers.postgresql.application_name import parse_pool_identity
from poolwarden.tools.doctor.views import Lock, Sample, Session, State

_STATES: Final = {
    "active": State.ACTIVE,
    "fastpath function call": State.ACTIVE,
    "starting": State.IDLE,
    "idle": State.IDLE,
    "idle in transaction": State.IN_TRANSACTION,
    "idle in transaction (aborted)": State.IN_TRANSACTION,
}
_MAX_CANDIDATE_TABLES: Final = 5
_LOCK_TARGETS: Final = {
    "advisory": "an advisory lock",
    "transactionid": "a row or key of an open transaction",
    "virtualxid": "the end of an open transaction",
}

# The query is read as bytes, because it is in the encoding of each session's own database.
_SESSIONS_SQL: Final = """
SELECT pid, usename, datname, application_name, backend_type, state,
       coalesce(client_hostname, host(client_addr), CASE client_port WHEN -1 THEN 'local' END)
         AS host,
       extract(epoch FROM clock_timestamp() - state_change)::float8 AS age,
       extract(epoch FROM clock_timestamp() - xact_start)::float8 AS transaction_age,
       (extract(epoch FROM backend_start) * 1000000)::bigint AS birth,
       xact_start::text AS transaction_id, query_start::text AS statement_id,
       wait_event_type || ':' || wait_event AS wait_event, textsend(query) AS sql,
       CASE wait_event_type WHEN 'Lock' THEN pg_blocking_pids(pid)::text ELSE '{}' END AS blockers
FROM pg_stat_activity WHERE pid <> pg_backend_pid()
"""
# Each kind is a granted or requested lock that helps to explain a wait:
#   contended   on a relation for which some session waits
#   tuple       held or requested by a session that waits for that row
#   write       on a table whose rows the session may have locked
# A relation's OID resolves to a name only in its own database.
_LOCKS_SQL: Final = """
WITH locks AS (SELECT * FROM pg_locks), classified AS (
  SELECT pid, locktype, mode, granted, datname, relation, CASE
    WHEN NOT granted OR locktype = 'tuple' THEN locktype
    WHEN locktype <> 'relation' THEN NULL
    WHEN (database, relation) IN (
      SELECT database, relation FROM locks WHERE NOT granted AND locktype = 'relation')
      THEN 'contended'
    WHEN mode IN ('RowShareLock', 'RowExclusiveLock') AND datname = current_database()
      AND (SELECT relkind FROM pg_class WHERE oid = relation) = 'r' THEN 'write' END AS kind
  FROM locks LEFT JOIN pg_database ON pg_database.oid = database)
SELECT pid, locktype, mode, granted, kind,
       CASE WHEN datname <> current_database()
            THEN 'relation ' || relation || ' of database ' || datname
            ELSE relation::regclass::text END AS relation
FROM classified WHERE kind IS NOT NULL
"""


def read_sessions(conn: psycopg.Connection[Any]) -> Sample:
    rows = conn.execute(_SESSIONS_SQL).fetchall()
    blocked_pids = {str(row.pid) for row in rows if row.blockers != "{}"}
    locks_by_pid = defaultdict[int, list[Any]](list)
    for lock in conn.execute(_LOCKS_SQL) if blocked_pids else ():
        locks_by_pid[lock.pid].append(lock)
    return tuple(_build_session(row, blocked_pids, locks_by_pid) for row in rows)


def _parse_blockers(array: str, blocked_pids: set[str]) -> tuple[int, ...]:
    """Keep the first blocker and all unblocked ones: a queue of n has n x n / 2 edges."""
    pids = array.strip("{}").split(",") if array != "{}" else []
    return tuple(map(int, {*pids[:1], *set(pids) - blocked_pids}))


def _find_requested_lock(locks: Sequence[Any], blocker_locks: Sequence[Any]) -> Lock | None:
    request = next((lock for lock in locks if not lock.granted), None)
    if request is None:
        return None
    if row_lock := next((lock for lock in locks if lock.locktype == "tuple"), None):
        return Lock(row_lock.mode, f"a row of {row_lock.relation}")
    if request.locktype == "relation":
        return Lock(request.mode, request.relation, is_table_level=True)
    if request.locktype == "transactionid":
        # Most waiters for a hot row hold no tuple lock. The row is in a table that both write.
        own_tables, blocker_tables = (
            {lock.relation for lock in each if lock.kind == "write"}
            for each in (locks, blocker_locks)
        )
        # The blocker has no locks if it committed after the sessions were read.
        tables = sorted(own_tables & (blocker_tables or own_tables))
        if 0 < len(tables) <= _MAX_CANDIDATE_TABLES:
            return Lock(request.mode, f"a row of {' or '.join(tables)}")
    target = _LOCK_TARGETS.get(request.locktype, f"a lock of type {request.locktype}")
    return Lock(request.mode, target)


def _build_session(
    row: Any, blocked_pids: set[str], locks_by_pid: Mapping[int, list[Any]]
) -> Session:
    state = _STATES.get(row.state, State.HIDDEN)
    blockers = _parse_blockers(row.blockers, blocked_pids)
    locks = locks_by_pid[row.pid]
    blocker_locks = [lock for pid in blockers for lock in locks_by_pid[pid]]
    opener = parse_pool_identity(row.application_name or "")
    worker = row.backend_type
    if worker is None:
        # backend_type is hidden too. Only clients have both a role and a database.
        worker = "" if row.usename and row.datname else "background worker"
    # The lock may have been granted between the reads of wait_event and pg_blocking_pids().
    is_blocked = bool(blockers) or (row.wait_event or "").startswith("Lock:")
    return Session(
        row.pid,
        State.BLOCKED if is_blocked and state is State.ACTIVE else state,
        max(0.0, row.age or 0.0),
        user=row.usename or "",
        database=row.datname or "",
        application=opener.application,
        host=row.host or "",
        sql="" if state is State.HIDDEN else (row.sql or b"").decode(errors="replace"),
        transaction_age=row.transaction_age and max(0.0, row.transaction_age),
        transaction_id=row.transaction_id or "",
        statement_id=row.statement_id or "",
        wait_event=row.wait_event or "",
        blocked_by=blockers,
        requested_lock=_find_requested_lock(locks, blocker_locks) if blockers else None,
        held_locks=tuple(
            Lock(lock.mode, lock.relation, is_table_level=True)
            for lock in locks
            if lock.kind == "contended"
        ),
        worker="" if worker == "client backend" else worker,
        birth=str(row.birth or ""),
        process=opener.process,
        max_size=opener.max_size,
    )
