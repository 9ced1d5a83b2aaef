"""Reads the state that a checkout has left in a PostgreSQL session.

Only the server knows which statements took effect: a rollback undoes SET, an unlock undoes a lock,
and a commit may drop a temporary table. The statements tell which settings to read, since the
server lists no custom setting.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Final

from poolwarden.connections.checkout import Checkout, SessionChange
from poolwarden.sql.effects import NEEDS_RESET
from poolwarden.sql.lexer import strip_literals

_NAME: Final = re.compile(r"[a-z_][\w$]*+(?:\.[a-z_][\w$]*+)*+", re.ASCII)
_SET: Final = re.compile(
    rf"(?:set\s++(?:session\s++)?({_NAME.pattern})\s*+(?:=|to\b)|reset\s++({_NAME.pattern})$)"
)
_SPECIAL_SET: Final = re.compile(
    r"(?:re)?set (?:session )?(role|time zone|schema|names|authorization|session authorization"
    r"|characteristics)\b"
)
_SPECIAL_NAMES: Final = {
    "role": ["role"],
    "time zone": ["timezone"],
    "schema": ["search_path"],
    "names": ["client_encoding"],
    "authorization": ["session_authorization"],
    "session authorization": ["session_authorization"],
    "characteristics": [
        f"default_transaction_{name}" for name in ("isolation", "read_only", "deferrable")
    ],
}
_IDENTITY_NAMES: Final = ("session_authorization", "role")  # setting the first resets the second
_UNREADABLE_NAMES: Final = frozenset(["all", "seed"])
_TRANSACTION_NAMES: Final = frozenset(
    ["transaction_isolation", "transaction_read_only", "transaction_deferrable"]
)
_SET_CONFIG: Final = re.compile(
    r"(?i)\bset_config\s*+\(\s*+(?:(?:'([^'\\]*+)'|%\((\w++)\)s|\$(\d++)|(%s))(?:::\w++)?\s*+,)?"
)
# The query below sees every effect of these statements, functions and keywords.
_OBSERVABLE_VERB: Final = re.compile(r"(?:listen|unlisten|fetch|move|close)\b")
_OBSERVABLE_CALL: Final = re.compile(
    r"(?i)(?<![\w.$])(?:pg_catalog\.)?"
    r"(?:set_config|pg_(?:try_)?advisory_(?:un)?lock(?:_shared|_all)?)(?=\s*+\()"
)
_TEMPORARY: Final = re.compile(r"(?i)(?<=create)\s++(?:global\s++|local\s++)?temp(?:orary)?\b")

# A budget holds `{pool_lock_count}` advisory locks on each connection.
_READ_STATE: Final = """
SELECT NULL::text, NULL::text,
       (SELECT count(*) FROM pg_catalog.pg_locks
        WHERE locktype = 'advisory' AND pid = pg_catalog.pg_backend_pid()) <> {pool_lock_count}
       OR EXISTS (SELECT FROM pg_catalog.pg_listening_channels())
       OR EXISTS (SELECT FROM pg_catalog.pg_cursors WHERE is_holdable)
       OR EXISTS (SELECT FROM pg_catalog.pg_depend
                  WHERE refclassid = 'pg_catalog.pg_namespace'::regclass
                    AND refobjid = pg_catalog.pg_my_temp_schema())
UNION ALL
SELECT names.name, pg_catalog.current_setting(names.name, true), coalesce(context <> 'user', false)
FROM pg_catalog.unnest('{{{names}}}'::text[]) AS names(name)
LEFT JOIN pg_catalog.pg_settings ON lower(pg_settings.name) = names.name
"""


async def read_state(checkout: Checkout, known_names: Iterable[str]) -> tuple[dict[str, str], bool]:
    """Return the settings that the holder has changed, and whether there may be other state.

    The connection must be in autocommit. `known_names` are read too.
    """
    names, has_other_state = set(known_names), False
    for change in checkout.session_changes:
        for name in _iter_setting_names(change):
            if name is None or name in _UNREADABLE_NAMES or not _NAME.fullmatch(name):
                has_other_state = True
            elif name not in _TRANSACTION_NAMES:
                names.add(name)
    for sql in {change.sql for change in checkout.session_changes}:
        has_other_state = has_other_state or await _may_have_unobservable_effect(checkout, sql)
    rows = await checkout.connection.fetch_rows(
        _READ_STATE.format(
            pool_lock_count=2 if checkout.server.budget_locks else 0,
            names=",".join(f'"{name}"' for name in names),
        )
    )
    # A setting that needs a privilege may have been made under another role, so it is not replayed.
    settings = {name: value for name, value, pins in rows if value is not None and not pins}
    return settings, has_other_state or any(pins for _, _, pins in rows)


def build_replay_sql(settings: Mapping[str, str]) -> str:
    names = [name for name in settings if name not in _IDENTITY_NAMES]
    names += [name for name in _IDENTITY_NAMES if name in settings]
    calls = (f"pg_catalog.set_config('{name}', {_quote(settings[name])}, false)" for name in names)
    return f"SELECT {', '.join(calls)}"


def _quote(text: str) -> str:
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"


def _split_statements(sql: str) -> list[str]:
    code = strip_literals(sql, "postgresql").lower()
    return [" ".join(words) for statement in code.split(";") if (words := statement.split())]


def _iter_setting_names(change: SessionChange) -> Iterator[str | None]:
    """Yield the name of each setting that `change` assigns, or None if it cannot be read."""
    for statement in _split_statements(change.sql):
        if match := _SET.match(statement.replace('"', "")):
            yield match[1] or match[2]
        elif match := _SPECIAL_SET.match(statement):
            yield from _SPECIAL_NAMES[match[1]]
        elif re.match(r"(?:re)?set\b(?! (?:local|transaction|constraints) )", statement):
            yield None
    for match in _SET_CONFIG.finditer(change.sql):
        name = match[1] or _find_parameter(change, match)
        yield name.lower() if isinstance(name, str) else None


def _find_parameter(change: SessionChange, match: re.Match[str]) -> Any:
    _, key, number, positional = match.groups()
    try:
        if number:
            return change.arguments[int(number) - 1]
        if positional:
            return change.arguments[0][change.sql[: match.start()].replace("%%", "").count("%s")]
        return change.arguments[0][key] if key else None
    except LookupError, TypeError:
        return None


async def _may_have_unobservable_effect(checkout: Checkout, sql: str) -> bool:
    if not (statements := _split_statements(sql)):
        return True  # the record of a checkout's changes has overflowed
    for statement in statements:
        if statement.startswith(("set ", "reset ")) or _OBSERVABLE_VERB.match(statement):
            continue
        remainder = sql if len(statements) == 1 else statement.replace("?", "''")
        if statement.startswith("do "):  # its body may build the name of a setting
            remainder = sql
        else:
            remainder = _TEMPORARY.sub("", _OBSERVABLE_CALL.sub("coalesce", remainder))
        if (
            checkout.server.classifier[remainder] & NEEDS_RESET
            and await checkout.dialect.may_change_session(checkout.connection, remainder) != "no"
        ):
            return True
    return False
