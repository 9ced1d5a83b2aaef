"""The default name of an asyncpg pool."""

from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote, urlsplit

from poolwarden.text import make_printable


def get_database_name(connect_args: Sequence[Any], connect_kwargs: Mapping[str, Any]) -> str:
    dsn = str(connect_args[0] if connect_args else connect_kwargs.get("dsn"))
    try:
        parts = urlsplit(dsn)
    except ValueError:  # `asyncpg.connect` reports it
        parts = urlsplit("")
    # With an unescaped "/" in the password, the path contains part of that password.
    is_name = parts.path.startswith("/") and dsn.count("@") == parts.netloc.count("@")
    name = connect_kwargs.get("database") or (unquote(parts.path[1:]) if is_name else "")
    return make_printable(str(name or "default"))
