"""Reads one sample of MySQL's or MariaDB's sessions, with the locks that they wait for."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Final

import pymysql
from pymysql.constants import ER

from poolwarden.tools.doctor.views import Lock, Session, State

type Row = dict[str, Any]
type Query = Callable[[str], list[Row]]

_WORKER_USERS: Final = frozenset({"system user", "event_scheduler"})
_WORKER_COMMANDS: Final = ("Binlog Dump", "Daemon", "Slave", "Register")
_DENIED: Final = (ER.SPECIFIC_ACCESS_DENIED_ERROR, ER.TABLEACCESS_DENIED_ERROR, ER.NO_SUCH_TABLE)
# While one of these metadata locks is pending, later requests for the table queue behind it.
_EXCLUSIVE_MODES: Final = frozenset({"EXCLUSIVE", "SHARED_NO_READ_WRITE", "SHARED_NO_WRITE"})
_TIMER_RANGE: Final = 2**64  # performance_schema's picosecond timers wrap around
_PICOSECONDS: Final = 1e12

_TRANSACTIONS_SQL: Final = """
SELECT trx_id AS id, trx_mysql_thread_id AS pid, trx_state = 'LOCK WAIT' AS is_waiting,
       trx_lock_structs AS lock_count, trx_started AS started_at,
       timestampdiff(SECOND, trx_started, now()) AS age
FROM information_schema.innodb_trx
"""
# MySQL's process list has whole seconds and no statement id. For a running statement, timer_end
# is the current time.
STATEMENTS_SQL: Final = """
SELECT processlist_id AS pid, processlist_id = connection_id() AS is_own,
       event_id, end_event_id, timer_start, timer_end, sql_text
FROM performance_schema.events_statements_current JOIN performance_schema.threads USING (thread_id)
WHERE timer_end IS NOT NULL AND nesting_event_level = 0
"""
# Each waiter is blocked by every earlier one, so there are n x n / 2 edges. Those to transactions
# that are not waiting, and one other for each waiter, are enough to reach every root.
_ROW_LOCK_EDGES_SQL: Final = """
SELECT requesting_{id} AS waiter, min(blocking_{id}) AS blocker FROM {table}
GROUP BY requesting_{id}, IF(blocking_{id} IN ({waiting_ids}), -1, blocking_{id})
"""
_MARIADB_WAITS: Final = {"id": "trx_id", "table": "information_schema.innodb_lock_waits"}
_MYSQL_WAITS: Final = {"id": "engine_transaction_id", "table": "performance_schema.data_lock_waits"}
_MARIADB_ROW_LOCKS_SQL: Final = """
SELECT trx_mysql_thread_id AS pid, lock_mode AS mode, replace(lock_table, '`', '') AS name
FROM information_schema.innodb_trx
JOIN information_schema.innodb_locks ON lock_id = trx_requested_lock_id
"""
_MYSQL_ROW_LOCKS_SQL: Final = """
SELECT trx_mysql_thread_id AS pid, lock_mode AS mode,
       concat(object_schema, '.', object_name) AS name
FROM information_schema.innodb_trx STRAIGHT_JOIN performance_schema.data_locks
  ON engine_lock_id = trx_requested_lock_id AND engine = 'INNODB'
"""
_METADATA_LOCKS_SQL: Final = """
SELECT object_type, concat_ws('.', object_schema, object_name) AS name, lock_type AS mode,
       lock_status = 'PENDING' AS is_waiting, processlist_id AS pid
FROM performance_schema.metadata_locks
JOIN performance_schema.threads ON thread_id = owner_thread_id
WHERE processlist_id IS NOT NULL
"""
_PROGRAMS_SQL: Final = """
SELECT processlist_id AS pid, attr_value AS program FROM performance_schema.session_connect_attrs
WHERE attr_name = 'program_name'
"""


def query_if_allowed(query: Query, sql: str) -> list[Row] | None:
    try:
        return query(sql)
    except pymysql.Error as error:
        if error.args[0] in _DENIED:
            return None
        raise


def read_sessions(query: Query, *, is_mariadb: bool) -> list[Session]:
    transactions = query_if_allowed(query, _TRANSACTIONS_SQL) or []
    # MariaDB has time_ms and query_id only in this table, which MySQL deprecates.
    processes = query(
        "SELECT * FROM information_schema.processlist" if is_mariadb else "SHOW FULL PROCESSLIST"
    )
    statements = [] if is_mariadb else query_if_allowed(query, STATEMENTS_SQL) or []
    programs = {row["pid"]: row["program"] for row in query_if_allowed(query, _PROGRAMS_SQL) or ()}
    transaction_by_pid = {row["pid"]: row for row in transactions}
    sessions = {
        row["id"]: _build_session(row, transaction_by_pid.get(row["id"]), programs.get(row["id"]))
        for row in processes
    }
    _add_statement_timings(sessions, statements)
    if any(session.state is State.BLOCKED for session in sessions.values()):
        _add_row_locks(sessions, query, transactions, is_mariadb)
        _add_metadata_locks(sessions, query_if_allowed(query, _METADATA_LOCKS_SQL) or [])
    return list(sessions.values())


def _build_session(row: Row, transaction: Row | None, program: str | None) -> Session:
    thread_state = row["state"] or ""
    if row["command"] in ("Sleep", "Connect"):
        state = State.IN_TRANSACTION if transaction else State.IDLE
    elif transaction and transaction["is_waiting"]:
        state, thread_state = State.BLOCKED, "Waiting for row lock"
    elif thread_state == "User lock" or (
        thread_state.startswith("Waiting for") and thread_state.endswith((" lock", "table flush"))
    ):
        state = State.BLOCKED
    else:
        state = State.ACTIVE
    is_worker = row["user"] in _WORKER_USERS or row["command"].startswith(_WORKER_COMMANDS)
    return Session(
        row["id"],
        state,
        float(row["time_ms"]) / 1000 if "time_ms" in row else float(row["time"] or 0),
        user=row["user"],
        database=row["db"] or "",
        application=program or "",
        host=(row["host"] or "").rsplit(":", 1)[0],
        sql=row["info"] or "",
        transaction_age=float(transaction["age"]) if transaction else None,
        transaction_id=str(transaction["started_at"]) if transaction else "",
        statement_id=str(row.get("query_id", "")),
        wait_event=thread_state,
        worker=f"{row['command']} thread" if is_worker else "",
        birth=row["host"] or "",
    )


def _add_statement_timings(sessions: dict[int, Session], statements: Sequence[Row]) -> None:
    now = next((row["timer_end"] for row in statements if row["is_own"]), None)
    for row in statements:
        if now is None or not (session := sessions.get(row["pid"])):
            continue
        changed_at = row["timer_start"] if row["end_event_id"] is None else row["timer_end"]
        age = (now - changed_at) % _TIMER_RANGE / _PICOSECONDS
        is_running = session.state in (State.ACTIVE, State.BLOCKED)
        # Otherwise the session changed state between the two reads.
        is_consistent = is_running == (row["end_event_id"] is None) and age < session.age + 2
        sessions[session.pid] = replace(
            session,
            age=age if is_consistent else 0.0,
            statement_id=str(row["event_id"]),
            sql=session.sql or row["sql_text"] or "",
        )


def _add_row_locks(
    sessions: dict[int, Session], query: Query, transactions: Sequence[Row], is_mariadb: bool
) -> None:
    waiting = [row for row in transactions if row["is_waiting"]]
    if not waiting:
        return
    # MariaDB gives the id 0 to every transaction that has not written.
    pids_by_id = defaultdict(set)
    for row in transactions:
        if row["lock_count"]:
            pids_by_id[int(row["id"])].add(row["pid"])
    waiting_pids = {row["pid"] for row in waiting}
    edges_sql = _ROW_LOCK_EDGES_SQL.format(
        waiting_ids=", ".join(str(int(row["id"]) or -1) for row in waiting),
        **_MARIADB_WAITS if is_mariadb else _MYSQL_WAITS,
    )
    blockers = defaultdict[int, set[int]](set)
    for edge in query_if_allowed(query, edges_sql) or ():
        for pid in pids_by_id[int(edge["waiter"])] & waiting_pids:
            blockers[pid] |= pids_by_id[int(edge["blocker"])] - {pid}
    rows = query_if_allowed(query, _MARIADB_ROW_LOCKS_SQL if is_mariadb else _MYSQL_ROW_LOCKS_SQL)
    locks = {row["pid"]: Lock(row["mode"], f"a row of {row['name']}") for row in rows or ()}
    for pid in waiting_pids & sessions.keys():
        sessions[pid] = replace(
            sessions[pid], blocked_by=tuple(blockers[pid]), requested_lock=locks.get(pid)
        )


def _add_metadata_locks(sessions: dict[int, Session], locks: Sequence[Row]) -> None:
    locks_by_object = defaultdict(list)
    for row in locks:
        if row["pid"] in sessions:
            locks_by_object[row["object_type"], row["name"]].append(row)
    for (object_type, name), rows in locks_by_object.items():
        if not any(row["is_waiting"] for row in rows):
            continue
        holders = {row["pid"] for row in rows if not row["is_waiting"]}
        exclusive = {row["pid"] for row in rows if row["mode"] in _EXCLUSIVE_MODES}
        is_table = object_type == "TABLE"
        # The name of a user-level lock is an SQL value, so it is not shown.
        target = name if is_table else f"a lock of type {object_type}"
        for row in rows:
            session, lock = sessions[row["pid"]], Lock(row["mode"], target, is_table)
            if row["is_waiting"]:
                blockers = holders if session.pid in exclusive else exclusive or holders
                session = replace(
                    session, blocked_by=tuple(blockers - {session.pid}), requested_lock=lock
                )
            else:
                session = replace(session, held_locks=(*session.held_locks, lock))
            sessions[session.pid] = session
