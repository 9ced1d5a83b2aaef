"""The SQL for a URL's `sql_mode` and `init_command`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from poolwarden.drivers.mysql import errors


def build_init_statements(raw: Any, sql_mode: str | None, init_command: str | None) -> list[str]:
    statements = [] if sql_mode is None else [f"SET sql_mode = {raw.escape(sql_mode)}"]
    return statements + ([init_command, "SET autocommit = 1"] if init_command else [])


@contextmanager
def redact_init_error() -> Iterator[None]:
    """Remove the server's message from an error, since it may quote values from `init_command`."""
    try:
        yield
    except Exception as error:
        number = errors.get_error_number(error)
        if number is not None and number not in errors.CONNECTION_LOST:
            error.args = (number, "the server rejected init_command or sql_mode")
        raise
