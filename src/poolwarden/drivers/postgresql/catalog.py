"""Finds functions that may change a session, and that SQL can reach without naming them."""

import re
from collections.abc import Sequence
from typing import Any, Final

from poolwarden.connections.dialect import SessionChangeRisk
from poolwarden.connections.driver_connection import DriverConnection
from poolwarden.connections.server_state import HiddenFunction
from poolwarden.drivers.postgresql.grammar import (
    FIELD,
    GRAMMAR,
    HARMLESS,
    HAZARDS,
    outlasts_transaction,
)
from poolwarden.sql.lexer import LOST, iter_normalized_forms, normalize_name
from poolwarden.text import make_printable

_USER_OID: Final = "oid >= 16384"  # objects created after initdb
_CATALOGS: Final = (
    "pg_proc pg_trigger pg_rewrite pg_attrdef pg_policy pg_constraint pg_operator pg_cast"
)
_COMPUTED_INDEXES: Final = "pg_index WHERE indexprs IS NOT NULL OR indpred IS NOT NULL"
_USER_ROWS: Final = [
    *(f"{name} WHERE {_USER_OID}" for name in _CATALOGS.split()),
    _COMPUTED_INDEXES,
]

# One row for each catalog. Any change to a row changes its xmin.
VERSION_SQL: Final = " UNION ALL ".join(
    f"SELECT {index}, pg_catalog.count(*), "
    "pg_catalog.sum(xmin::pg_catalog.text::bigint)::pg_catalog.text "
    f"FROM pg_catalog.{rows}"
    for index, rows in enumerate(_USER_ROWS)
)
TRIGGER_VERSION_SQL: Final = """
SELECT pg_catalog.count(*), pg_catalog.sum(t.xmin::pg_catalog.text::bigint
       + p.xmin::pg_catalog.text::bigint)::pg_catalog.text
FROM pg_catalog.pg_trigger t JOIN pg_catalog.pg_proc p ON p.oid = t.tgfoid WHERE NOT t.tgisinternal
"""

# VOLATILE is only the default, which PostGIS's aggregates keep. PARALLEL SAFE is a declaration that
# the function neither changes nor uses the state of a session.
_DESCRIBED: Final = """
SELECT p.proname::pg_catalog.text, p.oid < 16384, l.lanname::pg_catalog.text,
       p.provolatile = 'v' AND p.proparallel <> 's',
       CASE WHEN l.lanname IN ('sql', 'plpgsql') AND p.oid >= 16384 THEN
           CASE WHEN p.prosrc = '' THEN pg_catalog.pg_get_functiondef(p.oid) ELSE p.prosrc END END
FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_language l ON l.oid = p.prolang
"""

# Dependencies on built-in functions are not recorded, so the stored expressions are searched.
_FUNCTIONS_IN_NODES: Final = (
    r"SELECT (pg_catalog.regexp_matches(nodes, ':(?:funcid|aggfnoid) (\d+)', 'g'))[1]"
    "::pg_catalog.oid FROM tree"
)
_REACHED_BY_READS: Final = f"""
WITH tree(nodes) AS (
    SELECT pg_catalog.concat(ev_action, ev_qual) FROM pg_catalog.pg_rewrite r
    JOIN pg_catalog.pg_class c ON c.oid = ev_class
    WHERE r.{_USER_OID} AND c.relkind <> 'm'
    UNION ALL SELECT pg_catalog.concat(polqual, polwithcheck) FROM pg_catalog.pg_policy
    UNION ALL SELECT conbin::pg_catalog.text FROM pg_catalog.pg_constraint
        WHERE {_USER_OID} AND contypid <> 0
    UNION ALL SELECT proargdefaults::pg_catalog.text FROM pg_catalog.pg_proc WHERE {_USER_OID}
)
{_DESCRIBED}
WHERE p.oid IN (
    {_FUNCTIONS_IN_NODES}
    UNION SELECT oprcode::pg_catalog.oid FROM pg_catalog.pg_operator WHERE {_USER_OID}
    UNION SELECT castfunc FROM pg_catalog.pg_cast WHERE {_USER_OID}
    UNION SELECT aggtransfn::pg_catalog.oid FROM pg_catalog.pg_aggregate
        WHERE aggfnoid::pg_catalog.oid >= 16384
    UNION SELECT aggfinalfn::pg_catalog.oid FROM pg_catalog.pg_aggregate
        WHERE aggfnoid::pg_catalog.oid >= 16384
) OR p.{_USER_OID} AND (
    -- It shadows a harmless name, or can be called as if it were a column.
    p.proname = ANY ('{{{",".join(sorted(HARMLESS))}}}')
    OR p.pronargs - p.pronargdefaults <= 1 AND p.proargtypes[0] IN (
        SELECT oid FROM pg_catalog.pg_type
        WHERE typtype = 'c' OR typname IN ('record', 'anyelement', 'anycompatible'))
)
"""
_REACHED_BY_WRITES: Final = f"""
WITH tree(nodes) AS (
    SELECT adbin::pg_catalog.text FROM pg_catalog.pg_attrdef WHERE {_USER_OID}
    UNION ALL SELECT conbin::pg_catalog.text FROM pg_catalog.pg_constraint WHERE {_USER_OID}
    UNION ALL SELECT tgqual::pg_catalog.text FROM pg_catalog.pg_trigger WHERE NOT tgisinternal
    UNION ALL SELECT pg_catalog.concat(indexprs, indpred) FROM pg_catalog.pg_index
        WHERE indexrelid >= 16384
    UNION ALL SELECT partexprs::pg_catalog.text FROM pg_catalog.pg_partitioned_table
    UNION ALL SELECT typdefaultbin::pg_catalog.text FROM pg_catalog.pg_type WHERE {_USER_OID}
)
{_DESCRIBED}
WHERE p.oid IN (
    {_FUNCTIONS_IN_NODES}
    UNION SELECT tgfoid FROM pg_catalog.pg_trigger WHERE NOT tgisinternal AND tgenabled <> 'D'
)
"""

# Volatile functions of common extensions, written in C, that leave the session alone.
_HARMLESS_IN_C: Final = re.compile(
    r"uuid_generate_\w+|gen_random_\w+|gen_salt|pgp_\w+|moddatetime|insert_username|autoinc"
)
_STATEMENT_START: Final = r"(?:^|;|\b(?:begin|atomic|then|else|loop)\b)\s*+"
_MAY_CHANGE_SESSION: Final = re.compile(
    r'\b(?:execute|listen|unlisten|deallocate|pg_settings|pg_temp|with\s+hold)\b|u&"'
    r"|\b(?:create|replace|global|local|into)\s++(?:temp|temporary)\s++(?!from\b)\S"
    rf"|{_STATEMENT_START}(?:set\s++(?!local\s|transaction\s|constraints\s)|set\""
    r"|(?:reset|prepare|load|do|discard)\b(?!\s*+[:=.\[]))"
)
_CHANGES_SESSION: Final = re.compile(
    rf"{_STATEMENT_START}(?:set\s++(?!local\s|transaction\s|constraints\s)|listen\s)"
    r"|(?s:\A(?!.*advisory_unlock).*\bpg_(?:try_)?advisory_lock)"
)
_DO_BLOCK: Final = re.compile(
    r"(?is)\s*do\s*(?:language\s+plpgsql\s*)?(\$\w*\$)((?:(?!\1).)*)\1"
    r"\s*(?:language\s+plpgsql)?\s*;?\s*"
)
# In a statement, these may change the session in a way that no function body shows.
_OPAQUE_STATEMENT: Final = re.compile(
    r'(?:^|;)\s*+(?:do|execute)\b|\b(?:set_config|setseed|pg_settings)\b|u&"'
)

type _Function = Sequence[Any]  # a row of _DESCRIBED


async def find_hidden_function(connection: DriverConnection) -> HiddenFunction | None:
    for sql, on_read in ((_REACHED_BY_READS, True), (_REACHED_BY_WRITES, False)):
        classification, name = await _classify_functions(
            connection, await connection.fetch_rows(sql)
        )
        if classification != "no":
            return HiddenFunction(f"the function {make_printable(name)}()", on_read)
    return None


async def classify_statement(
    connection: DriverConnection, sql: str, *, calls_code: bool
) -> SessionChangeRisk:
    """Return whether `sql` changes the session through the functions that it calls."""
    if block := _DO_BLOCK.fullmatch(sql):
        return (await _classify_functions(connection, [("", False, "plpgsql", True, block[2])]))[0]
    codes = [
        GRAMMAR.remove_harmless_calls(code) for code in iter_normalized_forms(sql, "postgresql")
    ]
    classification: SessionChangeRisk = "no"
    if calls_code:
        names = {name for code in codes for name in _list_called_names(code)}
        classification, _ = await _classify_functions(
            connection, await _describe(connection, names)
        )
    is_opaque = any(code.endswith(LOST) or _OPAQUE_STATEMENT.search(code) for code in codes)
    return "maybe" if classification == "no" and is_opaque else classification


async def _classify_functions(
    connection: DriverConnection, functions: Sequence[_Function]
) -> tuple[SessionChangeRisk, str]:
    """Classify `functions` and all that they call. Also return the name of the worst."""
    seen: set[str] = set()
    worst: tuple[SessionChangeRisk, str] = "no", ""
    while functions:
        called: set[str] = set()
        for name, is_built_in, language, is_volatile, body in functions:
            if body is None:
                may_change = _is_opaque_hazard(
                    name, language, built_in=is_built_in, volatile=is_volatile
                )
            else:
                forms = iter_normalized_forms(_strip_header(body), "postgresql")
                codes = [
                    GRAMMAR.remove_harmless_calls(code) for code in forms if not code.endswith(LOST)
                ]
                if any(
                    _CHANGES_SESSION.search(code) or outlasts_transaction(code) for code in codes
                ):
                    return "yes", name
                may_change = not codes or any(map(_MAY_CHANGE_SESSION.search, codes))
                called.update(name for code in codes for name in _list_called_names(code))
            if may_change and worst[0] == "no":
                worst = "maybe", name
        called -= seen
        seen |= called
        functions = await _describe(connection, called)
    return worst


def _list_called_names(code: str) -> list[str]:
    calls = [*GRAMMAR.iter_unknown_calls(code), *FIELD.findall(code)]
    return [normalize_name(call.rpartition(".")[2].strip().strip('"')) for call in calls]


async def _describe(connection: DriverConnection, names: set[str]) -> Sequence[_Function]:
    if not names:
        return []
    return await connection.fetch_rows(
        f"{_DESCRIBED} WHERE "
        "pg_catalog.lower(pg_catalog.regexp_replace(p.proname, '[^A-Za-z0-9]', '_', 'g')) "
        f"= ANY ('{{{','.join(names)}}}')"
    )


def _is_opaque_hazard(name: str, language: str, *, built_in: bool, volatile: bool) -> bool:
    if built_in:
        return bool(HAZARDS.fullmatch(name))
    if language in ("c", "internal"):
        return volatile and not _HARMLESS_IN_C.fullmatch(name)
    return True  # a language that cannot be read here


def _strip_header(body: str) -> str:
    """A standard SQL body comes as its whole definition, whose SET clauses end with the call."""
    if body.startswith("CREATE OR REPLACE"):
        return re.sub(r"(?m)^ SET .*$", "", body)
    return body
