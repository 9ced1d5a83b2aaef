"""`ConnectionPool` and `NullConnectionPool`."""

import sys
from contextlib import AbstractContextManager
from types import CoroutineType
from typing import Any

import psycopg
import psycopg_pool
from psycopg_pool.abc import CT

from poolwarden.adapter_api import pools
from poolwarden.adapter_api.callsites import get_call_site
from poolwarden.adapter_api.extension import run_sync
from poolwarden.adapter_api.pools import get_runtime
from poolwarden.pool import Pool
from poolwarden.psycopg_pool.base import PoolAdapter
from poolwarden.psycopg_pool.proxies import needs_commit
from poolwarden.snapshot import Diagnosis

_getframe = sys._getframe


class _ConnectionContext:
    """Calls `getconn` and `putconn`, because subclasses override them."""

    __slots__ = ("_conn", "_pool", "_timeout")

    def __init__(self, pool: ConnectionPool[Any], timeout: float | None) -> None:
        self._pool, self._timeout = pool, timeout

    def __enter__(self) -> Any:
        self._conn = conn = self._pool.getconn(timeout=self._timeout)
        conn._pw_entered = True
        return conn

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        conn = self._conn
        try:
            if error is None and needs_commit(conn):
                conn.commit()
        finally:
            self._pool.putconn(conn)


class ConnectionPool(PoolAdapter[CT], psycopg_pool.ConnectionPool[CT]):
    """`psycopg_pool.ConnectionPool`, which also takes the options of `poolwarden.Pool`."""

    _is_async = False
    _warden_class = Pool
    _default_connection_class = psycopg.Connection

    def connection(self, timeout: float | None = None) -> AbstractContextManager[CT, None]:  # type: ignore[override]
        """Check out a connection for one block. Commit at its end, or roll back on an error."""
        return _ConnectionContext(self, timeout)

    def getconn(self, timeout: float | None = None) -> CT:
        """Check out a connection, which the caller must pass to `putconn`."""
        result = self._acquire(get_runtime(self._warden), get_call_site(_getframe(1)), timeout)
        return run_sync(result) if type(result) is CoroutineType else result  # type: ignore[no-any-return]

    def putconn(self, conn: CT) -> None:
        """Return a connection from `getconn`. A second call does nothing."""
        if procedure := self._release(conn, _getframe(1)):
            run_sync(procedure)

    def open(self, wait: bool = False, timeout: float = 30.0) -> None:
        self._start()
        if wait:
            self.wait(timeout)

    def wait(self, timeout: float = 30.0) -> None:
        """Wait for `min_size` connections, or close the pool and raise `PoolTimeout`."""
        run_sync(self._wait_until_ready(get_call_site(_getframe(1)), timeout))

    def close(self, timeout: float = 5.0) -> None:
        """Reject new requests. Checked-out connections close when they are returned."""
        run_sync(self._shut_down(timeout))

    def resize(self, min_size: int, max_size: int | None = None) -> None:
        self._resize(min_size, max_size)

    def check(self) -> None:
        """Replace each idle connection that fails `check_connection`."""
        run_sync(self._check_idle(self.check_connection, get_call_site(_getframe(1))))

    def drain(self) -> None:
        """Replace every connection, the checked-out ones when they are returned."""
        self._get_runtime().evict_connections()

    def check_health(self, timeout: float = 1) -> bool:
        """Return whether the server answers on one of the connections within `timeout`."""
        return run_sync(self._check_health(get_call_site(_getframe(1), scoped=True), timeout))

    def diagnose(self) -> Diagnosis:
        """Diagnose the pool now. The result's `cause` is None if it is healthy."""
        return run_sync(pools.diagnose(self._get_runtime()))


class NullConnectionPool(ConnectionPool[CT], psycopg_pool.NullConnectionPool[CT]):
    """Closes each connection on its return, unless a request is waiting for it."""

    _keeps_connections = False
