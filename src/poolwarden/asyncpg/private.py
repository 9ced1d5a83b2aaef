"""Every use of a private name of asyncpg by this package."""

import functools
from collections.abc import Callable
from typing import Any, Final, NamedTuple

import asyncpg

# `isinstance(value, asyncpg.Connection)` is true for any instance of this class.
ConnectionMarker: Final[Any] = asyncpg.connection._ConnectionProxy


class Arguments(NamedTuple):
    """The constructor's arguments, as `asyncpg.Pool.__init__` validated and stored them."""

    init_size: int
    min_size: int
    max_size: int
    max_queries: int
    max_inactive_connection_lifetime: float
    connection_class: Any
    setup: Any
    reset: Any
    has_connect_callbacks: bool  # `connect` or `init`


def read_arguments(pool: Any) -> Arguments:
    return Arguments(
        init_size=pool._initsize,
        min_size=pool._minsize,
        max_size=pool._maxsize,
        max_queries=pool._max_queries,
        max_inactive_connection_lifetime=pool._max_inactive_connection_lifetime,
        connection_class=pool._connection_class,
        setup=pool._setup,
        reset=pool._reset,
        has_connect_callbacks=bool(pool._init) or pool._connect is not asyncpg.connection.connect,
    )


def wrap_connect(pool: Any, wrapper: Callable[..., Any]) -> None:
    """Make the pool call `wrapper(connect, ...)` in place of its `connect` argument."""
    pool._connect = functools.partial(wrapper, pool._connect)


def open_connection(pool: Any) -> Any:
    """Return a coroutine that calls `connect` with the current arguments, and then `init`."""
    return pool._get_new_connection()


def require_open(pool: Any) -> None:
    if pool._closing:
        raise asyncpg.InterfaceError("pool is closing")
    pool._check_init()


def require_initialized(pool: Any) -> None:
    pool._check_init()


def is_closed(pool: Any) -> bool:
    return bool(pool._closed)


def mark_closing(pool: Any) -> None:
    pool._closing = True


def mark_closed(pool: Any) -> None:
    pool._closing, pool._closed = False, True


def count_queries(raw: Any) -> int:
    return 0 if raw._protocol is None else int(raw._protocol.queries_count)


def warn_about_listeners(raw: Any) -> None:
    if raw._listeners or raw._log_listeners:
        raw._on_release()


def is_in_transaction_block(raw: Any) -> bool:
    """Return whether `async with connection.transaction()` began the open transaction."""
    return raw._top_xact is not None and bool(raw._top_xact._managed)
