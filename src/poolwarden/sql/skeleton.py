"""Reduces PostgreSQL statements that differ only in their literals to one string, with no lexer.

Each step is a single pass in C (benchmarks: statements that never repeat, statements of 1 MB).
A skeleton is SQL that may appear to do more than its statement, and never appears to do less.
"""

import re
from typing import Final

# No hazardous name has a digit, and no harmless one has only sevens.
_DIGITS: Final = bytes.maketrans(b"0123456789", b"7" * 10)
_COMMENT_OR_DOLLAR_QUOTE: Final = re.compile(rb"--|/\*|\$(?!7)")
_MIN_LENGTH_TO_SHORTEN: Final = 2000


def build_skeleton(sql: str) -> str | None:
    """Return None unless every apostrophe in `sql` certainly delimits a string."""
    parts = sql.split("'")
    if "\\" in sql or not len(parts) % 2:
        return None
    code_parts = parts[::2]
    code = "''".join(code_parts).encode(errors="surrogatepass").translate(_DIGITS)
    if b'"' in code and any(part.count('"') % 2 for part in code_parts):
        return None
    if len(code) > _MIN_LENGTH_TO_SHORTEN:
        if b";" in code.rstrip()[:-1]:
            return None
        # Repeated rows of a VALUES list add nothing. Two-character marks lie within a fragment.
        code = b"),".join(dict.fromkeys(code.split(b"),"))) if b'"' not in code else code
    return None if _COMMENT_OR_DOLLAR_QUOTE.search(code) else code.decode(errors="surrogatepass")
