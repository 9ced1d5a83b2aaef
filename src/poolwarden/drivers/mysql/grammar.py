"""Classifies MySQL and MariaDB statements and functions by their effect on the session."""

import re
from typing import Final

from poolwarden.sql.effects import (
    ALTERS_SCHEMA,
    CALLS_UNKNOWN,
    COMMITS_FIRST,
    NEEDS_RECONNECT,
    NEEDS_RESET,
    PINS_SESSION,
    PINS_TRANSACTION,
    PLAIN,
    READS_LAST_ID,
    SESSION_SCOPED,
    UNKNOWN_EFFECT,
    WRITES,
    Grammar,
)

# Effects for `diagnostics.DiagnosticsTracker`, above the bits of `sql.effects`.
READS_WARNINGS: Final = 1 << 40
READS_FOUND_ROWS: Final = 1 << 41
READS_ROW_COUNT: Final = 1 << 42
READS_DIAGNOSTICS: Final = READS_WARNINGS | READS_FOUND_ROWS | READS_ROW_COUNT
COUNTS_ROWS: Final = 1 << 43  # SQL_CALC_FOUND_ROWS

_SYNTAX: Final = """
against all and any as between both by case columns cross distinct div else elseif end escape except
exists explain for from group having if in index inner intersect interval is join key lateral
leading like limit match not of offset on or order over partition regexp return returning rlike row
select set some straight_join then trailing union until update using value values when where while
window xor cast convert extract position substring trim bigint binary bit char character datetime
dec decimal double enum float int integer nchar numeric smallint tinyint varbinary varchar
"""
_FUNCTIONS: Final = """
count sum avg min max group_concat bit_and bit_or bit_xor any_value std stddev stddev_pop
stddev_samp variance var_pop var_samp row_number rank dense_rank percent_rank cume_dist ntile lag
lead first_value last_value nth_value coalesce ifnull isnull nullif greatest least default abs ceil
ceiling floor round truncate sign mod power pow sqrt exp ln log log2 log10 pi degrees radians sin
cos tan cot asin acos atan atan2 rand crc32 conv lower upper lcase ucase length char_length
character_length octet_length bit_length concat concat_ws format left right lpad rpad ltrim rtrim
replace reverse repeat space substr substring_index mid instr locate field elt find_in_set insert
strcmp ascii ord chr hex unhex md5 sha1 sha2 to_base64 from_base64 quote soundex regexp_like
regexp_replace regexp_substr regexp_instr aes_encrypt aes_decrypt now sysdate curdate curtime
current_date current_time current_timestamp utc_date utc_time utc_timestamp unix_timestamp
from_unixtime convert_tz date time timestamp year quarter month week day hour minute second
microsecond monthname dayname dayofweek dayofmonth dayofyear weekday weekofyear yearweek last_day
date_add date_sub adddate subdate addtime subtime datediff timediff timestampadd timestampdiff
date_format time_format str_to_date makedate maketime time_to_sec sec_to_time to_days uuid
uuid_short uuid_to_bin bin_to_uuid inet_aton inet_ntoa inet6_aton inet6_ntoa point version database
schema user current_user connection_id last_insert_id row_count found_rows sleep nextval lastval
is_free_lock is_used_lock
"""
_JSON: Final = """
array array_append arrayagg compact contains contains_path depth equals exists extract insert keys
length merge_patch merge_preserve object objectagg overlaps query quote remove replace search set
table type unquote valid value
"""
HARMLESS: Final = frozenset(
    [*_SYNTAX.split(), *_FUNCTIONS.split(), *(f"json_{name}" for name in _JSON.split())]
)

# @name, not a system variable's @@name. Views in the `sys` schema also set user variables.
USER_VARIABLE: Final = re.compile(r"(?<!@)@(?!@)|\bsys`?\s*+\.")
_TEMPORARY: Final = re.compile(r"\s*\w+\s+(?:or\s+replace\s+)?temporary\s+table\b")
_COMPOUND: Final = re.compile(r"\s*begin\s+not\s+atomic\b")
_SET_STATEMENT: Final = re.compile(r"\s*set\s+statement\s(?:[\w\s=,?.]|%s)+?\sfor\s(?!\s*set\b)")
_SETS_SERVER: Final = re.compile(r"\s*set\s+(?:(?:global|persist\w*)\s|@@(?:global|persist\w*)\.)")
_SETS_ACCOUNT: Final = re.compile(r"\s*set\s+(?:password|default\s+role)\b")
_MAINTENANCE: Final = re.compile(r"\s*\w+\s+(?:no_write_to_binlog\s+|local\s+)?(?:tables?|view)\b")
_READS_WARNINGS: Final = re.compile(
    r"\bshow\s++(?:count\s*+\(\s*+\*\s*+\)\s*+)?(?:warnings|errors)\b|\b(?:warning|error)_count\b"
    r"|\bget\s++(?:current\s++)?diagnostics\b"
)
_READS_FOUND_ROWS: Final = re.compile(r"\bfound_rows\s*+\(")
_READS_ROW_COUNT: Final = re.compile(r"\brow_count\s*+\(|\bdiagnostics\b[^;]*=\s*+row_count\b")
_SETS_LAST_ID: Final = re.compile(
    r"\blast_insert_id\s*+\(\s*+[^\s)]|\bnextval\b|\bnext\s++value\s++for\b"
)
_READS_LAST_ID: Final = re.compile(
    r"\blast_insert_id\s*+\(\s*+\)|@@(?:\w++\.)?`?(?:last_insert_id|identity|last_gtid)\b"
    r"|\blastval\s*+\(|\.currval\b|\bprevious\s++value\s++for\b"
)
_READS_IDENTITY: Final = re.compile(
    r"\bconnection_id\s*+\(|\bpseudo_thread_id\b|\bsession_status\b"
    r"|\bshow\s++(?:(?:session|local)\s++)?status\b"
)
_TAKES_LOCK: Final = re.compile(
    r"\bfor\s++(?:update|share)\b|\bin\s++share\s++mode\b|\binto\s++(?:out|dump)file\b"
)


def _find_markers(code: str) -> int:
    # Each substring test saves a regex search on most statements.
    effects = COUNTS_ROWS | PINS_SESSION if "sql_calc_found_rows" in code else PLAIN
    if ("warning" in code or "error" in code or "diag" in code) and _READS_WARNINGS.search(code):
        effects |= READS_WARNINGS
    if "found_rows" in code and _READS_FOUND_ROWS.search(code):
        effects |= READS_FOUND_ROWS
    if "row_count" in code and _READS_ROW_COUNT.search(code):
        effects |= READS_ROW_COUNT
    if ("last_insert_id" in code or "next" in code) and _SETS_LAST_ID.search(code):
        effects |= CALLS_UNKNOWN | PINS_SESSION  # counts as a write, so the ids are cleared
    if any(word in code for word in ("last", "@@", "currval", "previous")):
        effects |= READS_LAST_ID if _READS_LAST_ID.search(code) else PLAIN
    if ("update" in code or "share" in code or "file" in code) and _TAKES_LOCK.search(code):
        effects |= PINS_TRANSACTION
    if any(word in code for word in ("connection_id", "thread_id", "status")):
        effects |= PINS_SESSION if _READS_IDENTITY.search(code) else PLAIN
    return effects


def _classify_call(name: str) -> int:
    if name == "get_lock":
        return UNKNOWN_EFFECT | SESSION_SCOPED
    return UNKNOWN_EFFECT | (PLAIN if name == "release_lock" else CALLS_UNKNOWN)


def _classify_special_statement(verb: str, statement: str) -> int | None:
    match verb:
        case "set" if inner := _SET_STATEMENT.match(statement):
            return GRAMMAR.classify(statement[inner.end() :])
        case "set" if _SETS_ACCOUNT.match(statement):
            return UNKNOWN_EFFECT | COMMITS_FIRST
        case "set" if _SETS_SERVER.match(statement):
            return UNKNOWN_EFFECT
        case "set" if "profiling" in statement:  # MariaDB keeps SHOW PROFILES across a reset
            return UNKNOWN_EFFECT | NEEDS_RECONNECT | SESSION_SCOPED
        case "set":  # including SET TRANSACTION, which applies to the next transaction
            return (UNKNOWN_EFFECT if "(" in statement else NEEDS_RESET) | SESSION_SCOPED
        case "use":
            return NEEDS_RESET | SESSION_SCOPED
        case "lock":
            return UNKNOWN_EFFECT | SESSION_SCOPED | COMMITS_FIRST
        case "prepare" | "handler":
            return UNKNOWN_EFFECT | SESSION_SCOPED
        case "unlock" | "deallocate" | "xa" | "do" | "get":
            return UNKNOWN_EFFECT
        case "kill":
            return UNKNOWN_EFFECT if "(" in statement else PLAIN
        case "call" | "execute" | "load":
            return UNKNOWN_EFFECT | WRITES
        case "create" | "drop" if _TEMPORARY.match(statement):
            return UNKNOWN_EFFECT | WRITES
        case "create" | "alter" | "drop" | "rename" | "grant" | "revoke" | "install" | "uninstall":
            return UNKNOWN_EFFECT | ALTERS_SCHEMA | WRITES | COMMITS_FIRST
        case "truncate":
            return WRITES | COMMITS_FIRST
        case "analyze" | "check" | "optimize" | "repair" if _MAINTENANCE.match(statement):
            return COMMITS_FIRST
        case "flush" | "reset" | "cache" | "change" | "stop" | "backup":
            return UNKNOWN_EFFECT | COMMITS_FIRST
        case "start" if "transaction" not in statement:
            return UNKNOWN_EFFECT | COMMITS_FIRST
        case "begin" if _COMPOUND.match(statement):
            return UNKNOWN_EFFECT | ALTERS_SCHEMA | WRITES
    if ("@" in statement or "sys" in statement) and USER_VARIABLE.search(statement):
        return UNKNOWN_EFFECT | (
            WRITES if verb in ("insert", "update", "delete", "replace") else PLAIN
        )
    return None


GRAMMAR: Final[Grammar] = Grammar(
    dialect="mysql",
    harmless=HARMLESS,
    special=_classify_special_statement,
    call=_classify_call,
    find_markers=_find_markers,
    beginning=COMMITS_FIRST,
    several=UNKNOWN_EFFECT,  # results may be left unread, with their errors
)
