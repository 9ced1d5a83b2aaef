"""Removes passwords and SQL values from text for a log or report."""

import re
from typing import Final

from poolwarden.sql.lexer import LOST, DialectName, strip_literals
from poolwarden.text import make_printable

_SHOWN: Final = 300
# A literal that this cuts short is unterminated, and so hidden with all that follows.
_READ: Final = 20_000


def redact_sql(sql: str, dialect: DialectName = "postgresql") -> str:
    """Return the statement on one short line, without its literals and comments."""
    code = " ".join(strip_literals(sql[:_READ], dialect).split())
    code = re.sub(r"\?(?: ?, ?\?){3,}", f"?, ?, {LOST}", code)
    if len(code) > _SHOWN:
        code = code[:_SHOWN] + LOST
    return make_printable(code)


def get_error_code(error: BaseException) -> object:
    """Return the SQLSTATE, number or name that the server gave `error`, or None."""
    if len(error.args) == 2 and isinstance(error.args[0], int) and not isinstance(error, OSError):
        return error.args[0]  # MySQL's drivers
    codes = (getattr(error, name, None) for name in ("sqlstate", "pgcode", "sqlite_errorname"))
    return next(filter(None, codes), None)


def redact_error(error: BaseException) -> str:
    """Describe a statement's error by its class and code. Any part of its text may be a value."""
    code = get_error_code(error)
    return make_printable(type(error).__name__ + ("" if code is None else f" ({code})"))
