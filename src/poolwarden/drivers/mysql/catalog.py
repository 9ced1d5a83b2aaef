"""Finds triggers, views and defaults that may change a session, directly or through routines."""

import re
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any, Final

from poolwarden.connections.driver_connection import DriverConnection
from poolwarden.connections.server_state import HiddenFunction
from poolwarden.drivers.mysql.connection import MysqlConnection
from poolwarden.drivers.mysql.grammar import GRAMMAR, HARMLESS, READS_DIAGNOSTICS, USER_VARIABLE
from poolwarden.drivers.mysql.server_state import MysqlServer, get_server
from poolwarden.sql.effects import PINS_SESSION, READS_LAST_ID
from poolwarden.sql.lexer import LOST, iter_normalized_forms, normalize_name
from poolwarden.text import make_printable

_NOT_SYSTEM_SCHEMA: Final = "NOT IN ('mysql', 'sys', 'information_schema', 'performance_schema')"
# SQL can name a table in any database, so every database visible to this user is scanned.
_DEFINITIONS: Final = f"""
'trigger', trigger_name, action_statement FROM information_schema.triggers
WHERE trigger_schema {_NOT_SYSTEM_SCHEMA}
UNION ALL SELECT 'view', table_name, view_definition FROM information_schema.views
WHERE table_schema {_NOT_SYSTEM_SCHEMA}
UNION ALL SELECT 'routine', routine_name, routine_definition FROM information_schema.routines
WHERE routine_schema {_NOT_SYSTEM_SCHEMA}
"""
# Only MariaDB lets a default set a variable. Reading one opens its table, hence the filter.
_DEFAULTS: Final = """
UNION ALL SELECT 'default of', column_name, column_default FROM information_schema.columns
WHERE table_schema = database() AND column_default LIKE '%@%:=%'
"""
_TRIGGER_VERSION_SQL: Final = """
SELECT count(*), bit_xor(crc32(concat_ws(',', trigger_name, created, action_statement)))
FROM information_schema.triggers WHERE event_object_schema = database()
"""
_HIDDEN_TRIGGER: Final = HiddenFunction(
    "a trigger, which MySQL hides from a user without the TRIGGER privilege,", on_read=False
)

_READS_SESSION: Final = READS_DIAGNOSTICS | READS_LAST_ID | PINS_SESSION
_CHANGES_SESSION: Final = re.compile(r"\b(?:temporary|prepare|execute|handler\s+\S+\s+open)\b|@@")
_SET: Final = re.compile(
    r"(?:^|[;?]|\b(?:begin|atomic|then|else|do|loop|repeat|found|sql\w+)\b)\s*+set\b([^;]*+)"
)
# With sql_mode=ANSI_QUOTES, SHOW GRANTS uses double quotes.
_TRIGGER_GRANT: Final = re.compile(
    r"""GRANT .*\b(?:ALL PRIVILEGES|TRIGGER)\b.* ON [`"]?(.+?)[`"]?\.\* TO """
)
_ASSIGNED: Final = re.compile(r"(?:^|,)\s*+`?(\w++)`?\s*+(:?=|\.)?")
_PROCEDURE: Final = re.compile(r"\bcall\b\s*+([^\s(;]++)")


async def read_trigger_version(connection: MysqlConnection) -> object:
    """Return a checksum of the current database's triggers, and clear LAST_INSERT_ID().

    This runs after each write on a connection that is not reset, so the clearing shares its round
    trip. Reading the triggers of every database would be too slow for that.
    """
    rows, _ = await connection.run_pipeline([_TRIGGER_VERSION_SQL, "DO last_insert_id(0)"])
    return tuple(rows[0])


async def find_hidden_function(connection: DriverConnection) -> HiddenFunction | None:
    """Return one object that may change the session. One that this user cannot read counts."""
    is_mariadb = get_server(connection).is_mariadb
    definitions = await connection.fetch_rows(
        f"SET STATEMENT max_statement_time = 2 FOR SELECT {_DEFINITIONS} {_DEFAULTS}"
        if is_mariadb
        else f"SELECT /*+ MAX_EXECUTION_TIME(2000) */ {_DEFINITIONS}"
    )
    _record_session_readers(get_server(connection), definitions)
    routines: defaultdict[str, list[Any]] = defaultdict(list)
    run_by_reads: list[Any] = []
    run_by_writes: list[Any] = []
    for definition in definitions:
        kind, name, _ = definition
        if kind == "trigger":
            run_by_writes.append(definition)
        # A call of a built-in function may resolve to a routine with the same name.
        elif kind == "routine" and name.lower() not in HARMLESS:
            routines[normalize_name(name)].append(definition)
        else:  # a read can evaluate a default too, with DEFAULT(column)
            run_by_reads.append(definition)
    if run_by_reads or run_by_writes:
        variables = {
            name.lower() for name, _ in await connection.fetch_rows("SHOW SESSION VARIABLES")
        }
        for roots in (run_by_reads, run_by_writes):
            if description := _find_session_change(roots, routines, variables):
                return HiddenFunction(description, on_read=roots is run_by_reads)
    if not is_mariadb and not await _has_trigger_privilege(connection):
        return _HIDDEN_TRIGGER
    return None


def _record_session_readers(server: MysqlServer, definitions: Sequence[Sequence[Any]]) -> None:
    """Record which kinds of object may read a value that a detach would leave behind."""
    reader_kinds, has_calling_view = set(), False
    for kind, _, body in definitions:
        codes = list(iter_normalized_forms(body, "mysql")) if body else []
        if not codes or any(GRAMMAR.find_markers(code) & _READS_SESSION for code in codes):
            reader_kinds.add(kind)
        if kind == "view":
            has_calling_view |= any(any(GRAMMAR.iter_unknown_calls(code)) for code in codes)
    server.has_session_routine = bool(reader_kinds)
    server.has_session_view = "view" in reader_kinds or (
        has_calling_view and "routine" in reader_kinds
    )


def _find_session_change(
    roots: list[Any], routines: Mapping[str, list[Any]], variables: set[str]
) -> str | None:
    """Describe the first of `roots`, or of the routines they call, that may change the session."""
    pending, visited = deque(roots), set[str]()
    while pending:
        kind, name, body = pending.popleft()
        description = f"the {kind} {make_printable(name)}"
        if not body:
            return f"{description}, which this user may not read,"
        codes = [code for code in iter_normalized_forms(body, "mysql") if not code.endswith(LOST)]
        if not codes or any(_changes_session(code, variables) for code in codes):
            return description
        for code in codes:
            for call in (*GRAMMAR.iter_unknown_calls(code), *_PROCEDURE.findall(code)):
                if (callee := normalize_name(call.rpartition(".")[2].strip('`" '))) not in routines:
                    return description
                if callee not in visited:
                    visited.add(callee)
                    pending += routines[callee]
    return None


def _changes_session(code: str, variables: set[str]) -> bool:
    if USER_VARIABLE.search(code) or _CHANGES_SESSION.search(code):
        return True
    for assignments in _SET.findall(code):
        targets = _ASSIGNED.findall(assignments)
        # A first word with no assignment is a keyword such as SESSION, NAMES or ROLE.
        if not targets or not targets[0][1] or re.search(r",\s*(?:session|local)\s", assignments):
            return True
        if any(name in variables and sign not in ("", ".") for name, sign in targets):
            return True
    return False


async def _has_trigger_privilege(connection: DriverConnection) -> bool:
    [(database,)] = await connection.fetch_rows("SELECT database()")
    for (grant,) in await connection.fetch_rows("SHOW GRANTS"):
        if match := _TRIGGER_GRANT.match(grant):
            wildcards = {"*": ".*", "%": ".*", "_": "."}
            parts = re.findall(r"\\?.", match[1])
            pattern = "".join(wildcards.get(part) or re.escape(part[-1]) for part in parts)
            if re.fullmatch(pattern, database or ""):
                return True
    return False
