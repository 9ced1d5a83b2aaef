"""Every use of aiosqlite's private names. `pyproject.toml` has an upper bound for this reason."""

import functools
from collections.abc import Callable
from typing import Any, Final

# Members of a cursor that only call its public methods.
COMPOSED_CURSOR_MEMBERS: Final = "__aiter__ _fetch_chunked"


def get_sqlite_connection(raw: Any) -> Any:
    return raw._conn


def get_sqlite_cursor(cursor: Any) -> Any:
    return cursor._cursor


def get_undecorated_method(method: Any) -> Any:
    """Return the coroutine function of a method that returns a `Result`."""
    return method.__wrapped__


def run_on_worker(raw: Any, function: Callable[..., Any], *args: Any) -> Any:
    return raw._execute(function, *args)


def wrap_worker_calls(raw: Any, wrapper: Callable[..., Any]) -> None:
    """Make the worker thread call `wrapper(function, ...)` in place of each `function(...)`."""
    raw._execute = functools.partial(raw._execute, wrapper)


def make_worker_daemon(raw: Any) -> None:
    raw._thread.daemon = True
