"""Separates SQL code from literals and comments, by each server's quoting rules."""

import functools
import re
from collections.abc import Iterator
from typing import Final, Literal

type DialectName = Literal["postgresql", "mysql", "sqlite", "unknown"]

# Ends the result where the rest could not be read with certainty.
LOST: Final = "\N{HORIZONTAL ELLIPSIS}"

# Every server takes any character outside ASCII for a letter, so patterns use `re.ASCII`.
# This is `[\w$]` and all of those, written as a complement, which compiles far faster.
LETTER: Final = r"[^\x00-#%-/:-@\[-^`{-\x7f]"
_TAG: Final = rf"\$(?!\d)(?:(?!\$){LETTER})*+\$"
_NUMBER: Final = (
    rf"(?<!{LETTER})(?:0[xXoObB]\w++|(?:\d[\d_]*+\.?[\d_]*+|\.\d[\d_]*+)(?:[eE][-+]?\d++)?)"
)

# Whether a backslash escapes a quote is a server setting. A string that reads differently under
# the two does not match _EITHER, and its opening quote ends up as `lost`.
_STANDARD: Final = r"'(?:[^']++|'')*+'"
_ESCAPED: Final = r"'(?:[^'\\]++|\\.|'')*+'"
_EITHER: Final = r"'(?:[^'\\]++|\\[^']|'')*+'"
# The ways in which a server may read '...' and "...", its default first.
_SETTINGS: Final[dict[DialectName, list[tuple[str, str]]]] = {
    "postgresql": [(_STANDARD, _STANDARD), (_ESCAPED, _STANDARD)],
    "mysql": [(_ESCAPED, _ESCAPED), (_ESCAPED, _STANDARD), (_STANDARD, _STANDARD)],
}
# What joins two parts of one PostgreSQL string.
_LINE_BREAK: Final = r"(?:[ \t\f\v]|--[^\r\n]*+)*+[\r\n](?:\s|--[^\r\n]*+)*+"
_PARAMETER: Final = rf"(?:(?<!{LETTER})\$|[@:#])(?:{LETTER}|::)++"  # SQLite's
_COMMENT_MARK: Final = re.compile(r"/\*|\*/")
_PLACEHOLDERS: Final = {"comment": " ", "nesting": " ", "value": "?", "lost": LOST}


def _build_rules(dialect: DialectName, single: str, double: str) -> dict[str, str]:
    match dialect:
        case "postgresql":
            return {
                "name": r'"[^"]*+"',
                "comment": r"--[^\r\n]*+",
                "nesting": r"/\*",
                "value": rf"(?<!{LETTER})[eE]{_ESCAPED}(?:{_LINE_BREAK}{_ESCAPED})*+|{single}"
                rf"|{_NUMBER}|(?<!{LETTER})(?P<tag>{_TAG}).*?(?P=tag)",
                "lost": rf"""(?:['"]|(?<!{LETTER}){_TAG}).*""",
            }
        case "mysql":
            return {
                "name": r"`[^`]*+`",
                # /*! ... */ is code or a comment, according to the server's version.
                "comment": r"(?:--(?![^\x00-\x20\x7f])|\#)[^\n]*+|/\*(?!M?!).*?\*/",
                "value": f"{single}|{double}|{_NUMBER}",
                "lost": r"""(?:['"`\[]|/\*).*""",
            }
        case "sqlite":
            return {
                "name": rf"`[^`]*+`|\[[^\]]*+\]|{_PARAMETER}(?!\()",
                "comment": r"--[^\n]*+|/\*.*?(?:\*/|\Z)",
                # "text" is a string when no column has that name, and $a(...) is one parameter.
                "value": rf"""{_STANDARD}|"(?:[^"]++|"")*+"|{_NUMBER}"""
                rf"|{_PARAMETER}\([^\s)]*+\)?",
                "lost": r"""['"`\[].*""",
            }
        case "unknown":  # only what all servers read alike
            return {
                "name": r"`[\w ]*+`",
                "comment": r"--[ \t][^\r\n]*+(?=\r?\n|\Z)"
                r"|/\*(?!M?!)(?:[^*/]++|\*(?!/)|/(?!\*))*+\*/",
                "value": rf"(?<![qQ])(?!''')(?:{single})|{double}|{_NUMBER}",
                "lost": rf"""(?:['"`#]|--|/[*/]|\[(?![\w ]*+\])|(?<!{LETTER}){_TAG}"""
                rf"|(?:(?<!{LETTER})\$|[@:]){LETTER}++\((?![\w, ]*+\))).*",
            }


@functools.cache
def _compile_regex(dialect: DialectName, single: str, double: str) -> re.Pattern[str]:
    rules = _build_rules(dialect, single, double.replace("'", '"'))
    choices = "|".join(f"(?P<{kind}>{rule})" for kind, rule in rules.items())
    # The look-ahead lets the engine pass over ordinary text without trying each choice.
    starts = r"""[-'"`\[/#$.\d@:]|[eE]'"""
    return re.compile(f"(?={starts})(?:{choices})", re.DOTALL | re.ASCII)


@functools.cache
def _compile_list_regex(dialect: DialectName, single: str, double: str) -> re.Pattern[str]:
    """More values after a value, as in IN or VALUES (benchmark: statements of 1 MB)."""
    value = _build_rules(dialect, single, double.replace("'", '"'))["value"]
    between = r"\s*+(?:,|\)\s*+,\s*+\()\s*+"
    return re.compile(f"(?:{between}(?:{value})){{3,1000}}", re.DOTALL | re.ASCII)


def strip_literals(sql: str, dialect: DialectName) -> str:
    """Return the statement with `?` for each literal and a space for each comment."""
    return _normalize(sql, _compile_regex(dialect, _EITHER, _EITHER), None)


def iter_normalized_forms(sql: str, dialect: DialectName) -> Iterator[str]:
    """Yield the code under each server setting that changes it, the default first.

    It is in lower case, and a quoted name has `_` for whatever is no ASCII letter or digit, so
    that nothing inside one can pass for code. Long lists of values are shortened.
    """
    settings = _SETTINGS.get(dialect) if "\\" in sql else None
    for quoting in settings or [(_EITHER, _EITHER)]:
        code = _normalize(
            sql, _compile_regex(dialect, *quoting), _compile_list_regex(dialect, *quoting)
        )
        yield code.encode(errors="replace").lower().decode()  # `str.lower` makes ASCII of U+212A


def normalize_name(name: str) -> str:
    return re.sub(r"(?a)\W", "_", name).lower()


def _normalize(sql: str, pattern: re.Pattern[str], lists: re.Pattern[str] | None) -> str:
    """With `lists` it makes one of `iter_normalized_forms`, and without them text to show."""
    parts, position = [], 0
    while match := pattern.search(sql, position):
        start, kind = match.start(), match.lastgroup
        parts.append(sql[position:start])
        position = match.end()
        if kind == "name":
            name = match[0]
            is_ready = not lists or (name.isascii() and name[1:-1].isidentifier())
            parts.append(name if is_ready else f'"{normalize_name(name[1:-1])}"')
        elif kind == "value" and lists and (more := lists.match(sql, position)):
            parts.append("?,?,?,?")
            position = more.end()
        elif kind == "nesting" and not (position := _find_comment_end(sql, start)):
            return "".join(parts) + LOST
        else:
            parts.append(_PLACEHOLDERS[kind or ""])
    return "".join(parts) + sql[position:]


def _find_comment_end(sql: str, start: int) -> int:
    depth = 0
    for mark in _COMMENT_MARK.finditer(sql, start):
        depth += 1 if mark[0] == "/*" else -1
        if not depth:
            return mark.end()
    return 0
