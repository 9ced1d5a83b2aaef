"""Recognizes a process that opens and closes a pool for each task, as Celery's prefork worker does.

Such a pool would spend more on reading the catalog than on its queries.
"""

import weakref
from typing import Final, NamedTuple

from poolwarden.connections.driver_connection import DriverConnection, Status

_MIN_CLOSED_POOLS: Final = 2  # one is only a restart, as after `engine.dispose()`
_MAX_KEYS: Final = 256


class _LatestPool(NamedTuple):
    first_connection: weakref.ref[DriverConnection]
    closed_pool_count: int  # before it, consecutively


_latest_pools: Final[dict[object, _LatestPool]] = {}


def record_first_connection(key: object, connection: DriverConnection) -> bool:
    """Return whether the pools that had `key` before this one were each closed before the next."""
    closed_pool_count = 0
    if latest := _latest_pools.get(key):
        previous = latest.first_connection()
        if previous is None or previous.get_status() is Status.LOST:
            closed_pool_count = latest.closed_pool_count + 1
    elif len(_latest_pools) >= _MAX_KEYS:
        _latest_pools.clear()
    _latest_pools[key] = _LatestPool(weakref.ref(connection), closed_pool_count)
    return closed_pool_count >= _MIN_CLOSED_POOLS
