"""Which of PostgreSQL's statements and functions can change a session."""

import re
from typing import Final

from poolwarden.sql.effects import (
    ALTERS_SCHEMA,
    CALLS_UNKNOWN,
    CHANGES_NAMES,
    GENERATES_ID,
    NEEDS_RECONNECT,
    NEEDS_RESET,
    PINS_SESSION,
    PINS_TRANSACTION,
    PLAIN,
    READS_LAST_ID,
    SESSION_SCOPED,
    SETS_LOCAL,
    UNKNOWN_EFFECT,
    WRITES,
    Grammar,
)
from poolwarden.sql.lexer import LETTER

_SYNTAX: Final = """
all and any array as asc between by case conflict constraint cross cube desc distinct do else end
escape except exists explain fetch filter first for from group grouping having ilike in inner
intersect into is join key lateral like limit materialized next not nothing offset on only or order
outer over overlaps partition range recursive repeatable returning rollup row rows select set sets
similar some stdin stdout symmetric table tablesample then to union unique update using value values
variadic when where window with within zone analyze system bernoulli cast coalesce extract greatest
least nullif overlay position substring trim normalize treat current_time current_timestamp
localtime localtimestamp
bit char character dec decimal float int interval numeric time timestamp timestamptz
timetz varbit varchar varying bool date text int2 int4 int8 float4 float8
"""
_FUNCTIONS: Final = """
count sum avg min max array_agg string_agg bool_and bool_or every bit_and bit_or any_value stddev
stddev_pop stddev_samp variance var_pop var_samp corr covar_pop covar_samp regr_slope mode
percentile_cont percentile_disc row_number rank dense_rank percent_rank cume_dist ntile lag lead
first_value last_value nth_value
abs ceil ceiling floor round trunc sign mod div power pow sqrt cbrt exp ln log log10 pi degrees
radians sin cos tan asin acos atan atan2 width_bucket random gcd lcm num_nulls num_nonnulls
lower upper initcap length char_length character_length octet_length bit_length concat concat_ws
format left right lpad rpad ltrim rtrim btrim replace reverse repeat split_part strpos substr
starts_with translate ascii chr md5 sha224 sha256 sha384 sha512 encode decode convert_from
convert_to to_hex quote_ident quote_literal quote_nullable regexp_match regexp_matches
regexp_replace regexp_like regexp_count regexp_substr regexp_split_to_array regexp_split_to_table
string_to_array string_to_table hashtext hashtextextended
now age clock_timestamp statement_timestamp transaction_timestamp date_bin date_part date_trunc
make_date make_interval make_time make_timestamp make_timestamptz timezone to_char to_date to_number
to_timestamp justify_days justify_hours justify_interval isfinite
array_append array_cat array_dims array_fill array_length array_lower array_upper array_position
array_positions array_prepend array_remove array_replace array_to_string cardinality unnest
generate_series generate_subscripts int4range int8range numrange daterange tsrange tstzrange isempty
range_agg to_json to_jsonb row_to_json array_to_json json_array json_object json_arrayagg
json_objectagg json_exists json_query json_value jsonb_set jsonb_insert jsonb_pretty jsonb_exists
jsonb_path_exists jsonb_path_match jsonb_path_query jsonb_path_query_array jsonb_path_query_first
to_tsvector to_tsquery plainto_tsquery phraseto_tsquery websearch_to_tsquery ts_rank ts_rank_cd
ts_headline setweight gen_random_uuid uuidv4 uuidv7 host inet network point
nextval currval lastval setval pg_get_serial_sequence
version current_database current_schema current_schemas current_setting pg_backend_pid pg_typeof
pg_is_in_recovery pg_sleep pg_sleep_for pg_notify txid_current pg_current_xact_id to_regclass
to_regtype format_type pg_table_is_visible pg_type_is_visible pg_get_expr pg_get_indexdef
pg_get_constraintdef obj_description col_description pg_relation_size pg_total_relation_size
pg_size_pretty pg_column_size inet_server_addr inet_server_port pg_advisory_xact_lock
pg_advisory_xact_lock_shared pg_try_advisory_xact_lock pg_try_advisory_xact_lock_shared
"""
_JSON: Final = """
agg object_agg build_array build_object array_elements array_elements_text array_length each
each_text extract_path extract_path_text object_keys populate_record populate_recordset strip_nulls
to_record to_recordset typeof
"""
HARMLESS: Final = frozenset(
    [
        *_SYNTAX.split(),
        *_FUNCTIONS.split(),
        *(f"{kind}_{name}" for kind in ("json", "jsonb") for name in _JSON.split()),
    ]
)

_SESSION_LOCK: Final = re.compile(r"(?:pg_catalog\.)?pg_(?:try_)?advisory_lock(?:_shared)?")
_LOCAL_SETTING: Final = re.compile(
    r"\s*set\s+(?:local|transaction|constraints)\s++(?![=.]|(?:to|from)\b)", re.ASCII
)
_LOCAL_SET_CONFIG: Final = re.compile(
    rf"(?<!{LETTER}|\.)(?:pg_catalog\.)?set_config(?=\s*\((?:[^(),]|\(\w+\))++,"
    r"(?:[^(),]|\(\w+\))++,\s*true\s*\))"
)
_TEMPORARY: Final = re.compile(r"\s*create\s+(?:or\s+replace\s+|global\s+|local\s+)?temp")
# `SELECT ... INTO` makes a table, even after a column labelled "insert".
_MAKES_TABLE: Final = re.compile(
    r'(?<!insert )(?<!merge )\binto\b|\binto ?"?(?:temp|temporary|local|global|pg_temp\w*)\b'
)
# The built-in functions that change a session, or run SQL that may.
HAZARDS: Final = re.compile(
    r"set_config|setseed|pg_(?:try_)?advisory_(?:un)?lock(?:_shared|_all)?|\w+_to_xml\w*"
    r"|ts_stat|ts_rewrite"
)
# `(x).f` is a call of f(x), and so is `t.f` where t is a function's result.
FIELD: Final = re.compile(rf'(?:[)\]?]|\$\d++|%s|\)s)\s*+\.\s*+"?({LETTER}++)')
_HAZARD_AS_COLUMN: Final = re.compile(rf'\.\s*+"?(?:{HAZARDS.pattern})\b(?!"?\s*\()')


_SESSION_FUNCTION: Final = re.compile(r"set_config|setseed|pg_advisory_unlock\w*")
_USES_TRANSACTION: Final = re.compile(
    r"\b(?:(?:now|age|transaction_timestamp|txid_current|pg_current_xact_id|pg_notify)\s*+\("
    r"|current_(?:date|time|timestamp)\b|localtime(?:stamp)?\b|pg_(?:try_)?advisory_xact_lock"
    r"|pg_stat_|for\s++(?:no\s++key\s++|key\s++)?(?:update|share)\b)|(?:^|;)\s*+(?:lock|notify)\b"
)
# A substring search is far cheaper than the pattern (benchmark: new 1 MB statements).
_TRANSACTION_HINTS: Final = (
    *("now", "age", "transaction_", "current_", "txid_", "localtime", "pg_", "for"),
    *("lock", "notify"),
)
_RELATIVE_TIME: Final = re.compile(r"'(?i:now|today|tomorrow|yesterday)'")
_SET_LOCAL: Final = re.compile(r"(?:^|;)\s*+set\s++(?:local|transaction|constraints)\b")
_SET_NAME_RESOLUTION: Final = re.compile(
    r'(?:^|;)\s*+(?:re)?set\s++(?:local\s++|session\s++)?"?(?:search_path|schema)\b'
)


_OUTLASTS: Final = re.compile(
    r"\bwith\s+hold\b|(?<!insert )(?<!merge )\binto (?:global |local )?temp(?:orary)? (?!from\b)"
    r'|(?<!insert )(?<!merge )\binto (?:table )?"?pg_temp\b'
    r"|\bcreate (?:or replace )?"
    r'(?:(?:global |local )?temp(?:orary)? |\w+ (?:if not exists )?"?pg_temp\b)'
    r"(?![^;]*\bon commit drop)"
)
_CALL_PARTS: Final = re.compile(r"\bset_config ?\(|, ?true ?\)|[()]")


def outlasts_transaction(code: str) -> bool:
    """Return whether normalized `code` creates state that outlasts its transaction."""
    code = " ".join(code.split())
    return bool(_OUTLASTS.search(code)) or _sets_config_for_session(code)


def _sets_config_for_session(code: str) -> bool:
    """Whether any call of set_config ends in other than `true`."""
    is_set_config: list[bool] = []  # for each open parenthesis
    for part in _CALL_PARTS.findall(code):
        if part.endswith("("):
            is_set_config.append(part != "(")
        elif is_set_config and is_set_config.pop() and part == ")":
            return True
    return False


def _classify_special(verb: str, statement: str) -> int | None:
    match verb:
        case "set" if _LOCAL_SETTING.match(statement):
            return PLAIN
        case "set" | "reset" | "listen" | "unlisten":
            return NEEDS_RESET | SESSION_SCOPED
        case "notify" | "lock":
            return PLAIN
        case "prepare" if re.match(r"\s*prepare\s+transaction\s*\?", statement):
            return PLAIN
        # Resetting these would take the driver's own prepared statements too.
        case "prepare" | "load":
            return UNKNOWN_EFFECT | NEEDS_RECONNECT | SESSION_SCOPED
        case "deallocate" | "discard":
            return UNKNOWN_EFFECT | NEEDS_RECONNECT
        case "call" | "execute":
            return UNKNOWN_EFFECT | WRITES | CALLS_UNKNOWN
        case "do":
            return UNKNOWN_EFFECT | WRITES | CALLS_UNKNOWN | ALTERS_SCHEMA
        case "declare" | "fetch" | "move" | "close" | "vacuum" | "analyze" | "refresh":
            return UNKNOWN_EFFECT
        case "create" if _TEMPORARY.match(statement):
            return UNKNOWN_EFFECT | WRITES | CHANGES_NAMES
        case "explain" if re.search(r"\b(?:create|execute|declare)\b", statement):
            return UNKNOWN_EFFECT | WRITES
    if verb in ("create", "alter"):
        return None
    # U&"" can spell any name.
    if 'u&"' in statement or ("into" in statement and _makes_table(verb, statement)):
        return UNKNOWN_EFFECT | WRITES | ALTERS_SCHEMA
    if "pg_settings" in statement and "update" in statement:  # which is `SET`
        return UNKNOWN_EFFECT
    if "." in statement and (FIELD.search(statement) or _HAZARD_AS_COLUMN.search(statement)):
        return (
            UNKNOWN_EFFECT
            | CALLS_UNKNOWN
            | (WRITES if verb in ("insert", "update", "delete", "merge") else PLAIN)
        )
    return None


def _makes_table(verb: str, statement: str) -> bool:
    return verb not in ("insert", "merge") and bool(
        _MAKES_TABLE.search(" ".join(statement.split()))
    )


def _classify_call(name: str) -> int:
    if _SESSION_LOCK.fullmatch(name):
        return UNKNOWN_EFFECT | SESSION_SCOPED
    is_session_function = _SESSION_FUNCTION.fullmatch(name.removeprefix("pg_catalog."))
    return UNKNOWN_EFFECT | (PLAIN if is_session_function else CALLS_UNKNOWN)


def _find_markers(code: str) -> int:
    effects = READS_LAST_ID if "currval" in code or "lastval" in code else PLAIN
    if "nextval" in code or "setval" in code:
        effects |= GENERATES_ID | PINS_SESSION
    if "pg_backend_pid" in code:
        effects |= PINS_SESSION
    if any(map(code.__contains__, _TRANSACTION_HINTS)) and _USES_TRANSACTION.search(code):
        effects |= PINS_TRANSACTION
    if "set" in code:
        if "set_config" in code or _SET_LOCAL.search(code):
            effects |= SETS_LOCAL
        if _SET_NAME_RESOLUTION.search(code):
            effects |= CHANGES_NAMES
    return effects


GRAMMAR: Final = Grammar(
    dialect="postgresql",
    harmless=HARMLESS,
    special=_classify_special,
    call=_classify_call,
    find_markers=_find_markers,
    find_literal_markers=lambda sql: PINS_TRANSACTION if _RELATIVE_TIME.search(sql) else PLAIN,
    remove_harmless_calls=lambda code: (
        _LOCAL_SET_CONFIG.sub("row", code) if "set_config" in code else code
    ),
)
