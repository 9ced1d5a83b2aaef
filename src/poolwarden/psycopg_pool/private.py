"""Every use of a private name of psycopg_pool. `test_private_names.py` fails if one is removed.

The exception is `connection._pool`, which psycopg, Django and applications all read. The proxies
define it themselves.
"""

from typing import Any

from psycopg_pool.base import BasePool

__all__ = [
    "BasePool",
    "initialize_pool",
    "mark_closed",
    "mark_open",
    "require_open",
    "resolve_conninfo",
    "resolve_kwargs",
    "set_sizes",
]


def initialize_pool(pool: Any, *, reconnect_failed: object, **settings: Any) -> None:
    """Validate and store `settings`, without creating the stock pool's queues or workers."""
    BasePool.__init__(pool, **settings)
    pool._reconnect_failed = reconnect_failed


def mark_open(pool: BasePool) -> None:
    """Raise `PoolClosed` if `pool` was opened and closed before."""
    pool._check_open()
    pool._closed, pool._opened = False, True


def mark_closed(pool: BasePool) -> None:
    pool._closed = True


def require_open(pool: BasePool) -> None:
    BasePool._check_open_getconn(pool)


def set_sizes(pool: BasePool, min_size: int, max_size: int | None) -> None:
    pool._min_size, pool._max_size = pool._check_size(min_size, max_size)


def resolve_conninfo(pool: Any) -> Any:
    return pool._resolve_conninfo()


def resolve_kwargs(pool: Any) -> Any:
    return pool._resolve_kwargs()
