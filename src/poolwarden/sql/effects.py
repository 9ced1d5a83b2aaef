"""What a SQL string may do to its session. Any doubt adds effects."""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Final

from poolwarden.sql.lexer import LETTER, LOST, DialectName, iter_normalized_forms
from poolwarden.sql.skeleton import build_skeleton

# Effects are bits of a plain int: `enum.Flag` is too slow for every statement (benchmark: select).
PLAIN: Final = 0
NEEDS_RESET: Final = 1  # it may change the session
NEEDS_RECONNECT: Final = 2  # no reset undoes it, so the connection is replaced
ALTERS_SCHEMA: Final = 4  # it may have added a trigger, view, default or policy
WRITES: Final = 8
COMMITS: Final = 16
SESSION_SCOPED: Final = 32  # its purpose is to change the session, as with SET or LISTEN
NOT_REPLAYABLE: Final = 64  # running it again may not restore the same session state
UNKNOWN_EFFECT: Final = NEEDS_RESET | NOT_REPLAYABLE
COMMITS_FIRST: Final = 128  # the server commits any open transaction before it runs this
# Bits 8 to 15 belong to `connections.flags`.
HIDDEN_EFFECT: Final = 1 << 16  # a trigger, view or policy that it reaches may change the session
CALLS_UNKNOWN: Final = 1 << 17  # it calls a function or procedure that may write
READS_LAST_ID: Final = 1 << 18  # it reads a value that an earlier insert left in the session
CHANGES_NAMES: Final = 1 << 19  # it may change which object or type a name refers to
BEGINS: Final = 1 << 20  # it leaves a transaction open
ROLLS_BACK: Final = 1 << 21
SETS_LOCAL: Final = 1 << 22  # it changes a setting until the transaction ends
SHARES_SESSION: Final = 1 << 23  # it runs behind a transaction-mode pooler
GENERATES_ID: Final = 1 << 24  # without a write, it leaves a value for READS_LAST_ID
PINS_TRANSACTION: Final = 1 << 25  # it uses a lock, savepoint or property of its transaction
PINS_SESSION: Final = 1 << 26  # it reads the session's identity, or draws from a sequence
HAS_HOOK_STATE: Final = 1 << 27  # of a transaction in which on_checkout has been repeated

_NAME: Final = rf"""(?:{LETTER}++|"\w*+"|`\w*+`|\?)"""  # some servers' "name" reads as `?`
_CALL: Final = re.compile(
    rf"(?:(::\s*+)|(?<!{LETTER})(into\s++(?:table\s++)?|with\s++(?:recursive\s++)?|(?:as|copy)\s++)?)"
    rf"((?:{_NAME}\s*+\.\s*+){{0,3}}+{_NAME})\s*+\(",
    re.ASCII,
)
_VERB: Final = re.compile(rf"[\s(]*+({LETTER}*+)", re.ASCII)
_WRITING: Final = re.compile(
    r"\b(?:insert|delete|merge|replace\s+into|update\b[^;]{1,200}?\bset)\b"
)
_CONTINUES: Final = re.compile(r"\s*+\w++\s++(?:(?:work|transaction)\s++)?(?:(to)|and\s++chain)\b")

_READS: Final = {"select", "with", "values", "table", "show", "explain", "describe", "desc"}
_CHANGES: Final = {"insert", "update", "delete", "merge", "replace", "truncate", "copy"}
_DEFINITIONS: Final = {"create", "alter", "drop", "grant", "revoke", "comment", "rename"}
_BEGINNINGS: Final = {"begin", "start"}
_ENDINGS: Final = {"commit": COMMITS, "end": COMMITS, "rollback": ROLLS_BACK, "abort": ROLLS_BACK}


@dataclass(frozen=True, kw_only=True, eq=False)
class Grammar:
    """What one server's SQL adds to the rules that all share."""

    dialect: DialectName
    # Words that may stand before a parenthesis: syntax, types and harmless built-in functions.
    # None where no function can change a session.
    harmless: frozenset[str] | None
    # Given a statement's first word and its code: its effects, or None to apply the shared rules.
    special: Callable[[str, str], int | None]
    # The effects of calling a function that is not harmless.
    call: Callable[[str], int] = lambda name: UNKNOWN_EFFECT | CALLS_UNKNOWN
    # Rewrites lower-case code so that harmless uses of suspect functions disappear.
    remove_harmless_calls: Callable[[str], str] = lambda code: code
    # Effects that show in a statement's words, whatever its verb.
    find_markers: Callable[[str], int] = lambda code: PLAIN
    # The same for the SQL as written, literals included.
    find_literal_markers: Callable[[str], int] = lambda sql: PLAIN
    # The effects of starting a transaction, and of a string's having several statements.
    beginning: int = PLAIN
    several: int = PLAIN

    def classify(self, sql: str) -> int:
        if self.dialect == "postgresql" and (skeleton := build_skeleton(sql)) is not None:
            classify = (
                _classify_skeleton if len(skeleton) < _LONGEST_SHAPE else Grammar.classify_exactly
            )
            if (effects := classify(self, skeleton)) in (PLAIN, WRITES):
                return effects | self.find_literal_markers(sql)
        return self.classify_exactly(sql)

    def classify_exactly(self, sql: str) -> int:
        default_effects, possible = None, PLAIN
        for code in iter_normalized_forms(sql, self.dialect):
            effects = (_classify_shape if len(code) < _LONGEST_SHAPE else Grammar.classify_code)(
                self, code
            )
            if default_effects is None and not code.endswith(LOST):
                default_effects = effects
            elif not code.endswith(LOST) or ";" in code:  # or else the server runs none of it
                possible |= effects & (UNKNOWN_EFFECT | NEEDS_RECONNECT | ALTERS_SCHEMA)
        if default_effects is None:
            return UNKNOWN_EFFECT | NEEDS_RECONNECT | WRITES
        return default_effects | possible | self.find_literal_markers(sql)

    def iter_unknown_calls(self, code: str) -> Iterator[str]:
        """Yield each function that normalized `code` calls and that is not known to be harmless."""
        if self.harmless is not None and "(" in code:
            for cast, not_a_call, name in _CALL.findall(code):
                known = name.removeprefix("pg_catalog.") in self.harmless
                if not (known or cast or not_a_call):
                    yield name

    def classify_code(self, code: str) -> int:
        """The effects of one of `iter_normalized_forms`."""
        markers = self.find_markers(code)
        code = self.remove_harmless_calls(code.removesuffix(LOST))
        statements = [statement for statement in code.split(";") if statement.strip()]
        effects, left_open = self.several if len(statements) > 1 else PLAIN, False
        for statement in statements:
            verb = _VERB.match(statement)[1]  # type: ignore[index]
            if (special := self.special(verb, statement)) is not None:
                effects |= special
            elif verb in _BEGINNINGS:
                effects |= self.beginning
                left_open = True
            elif verb in _ENDINGS:
                continuation = _CONTINUES.match(statement)
                effects |= PLAIN if continuation and continuation[1] else _ENDINGS[verb]
                left_open &= bool(continuation)
            elif verb in ("savepoint", "release"):
                effects |= PINS_TRANSACTION
            else:
                effects |= self._classify_statement(verb, statement)
        effects |= markers
        if effects & NEEDS_RESET and (effects & WRITES or left_open):
            effects |= NOT_REPLAYABLE
        return effects | (
            BEGINS | SESSION_SCOPED if left_open and not effects & ALTERS_SCHEMA else PLAIN
        )

    def _classify_statement(self, verb: str, statement: str) -> int:
        if verb in _DEFINITIONS:
            return UNKNOWN_EFFECT | ALTERS_SCHEMA | WRITES
        if verb in _CHANGES:
            effects = WRITES
        elif verb in _READS:
            effects = WRITES if verb == "with" and _WRITING.search(statement) else PLAIN
        else:
            return UNKNOWN_EFFECT | ALTERS_SCHEMA | WRITES
        for name in self.iter_unknown_calls(statement):
            effects |= self.call(name)
        return effects


# Statements that differ only in literals are classified once (benchmark: distinct statements).
_classify_shape: Final = functools.lru_cache(1000)(Grammar.classify_code)
_classify_skeleton: Final = functools.lru_cache(1000)(Grammar.classify_exactly)
_LONGEST_SHAPE: Final = 2000


class Classifier(dict[str, int]):
    """`classifier[sql]` is the effects of `sql` on one server, from a cache of bounded size."""

    _MAX_CHARACTERS: Final = 4_000_000

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._character_count = 0
        self._implied = PLAIN, PLAIN

    def set_implied_effects(self, *, always: int, on_write: int) -> None:
        """Add effects that the server's catalog or a pooler implies, and the SQL does not show."""
        if self._implied != (always, on_write):
            self._implied = always, on_write
            self.clear()

    def __missing__(self, sql: str) -> int:
        always, on_write = implied = self._implied
        effects = self._grammar.classify(sql)
        effects |= always | (on_write if effects & WRITES else PLAIN)
        self._character_count += len(sql) + 200
        if self._character_count > self._MAX_CHARACTERS:
            self.clear()
            self._character_count = len(sql)
        if len(sql) < self._MAX_CHARACTERS:
            self[sql] = effects
            if implied is not self._implied:  # another thread changed it meanwhile
                self.pop(sql, None)
        return effects
