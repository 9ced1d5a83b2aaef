"""The pool for threads."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import CoroutineType
from typing import Any, Self, Unpack

from poolwarden.base_pool import BasePool, Borrower
from poolwarden.callsites.resolver import KNOWN_CALL_SITES, get_call_site, resolve_call_site
from poolwarden.config import UNSET, Config, Duration, Options, Unset, parse_timeout
from poolwarden.connections.coroutines import run_sync
from poolwarden.connections.driver_connection import Isolation
from poolwarden.connections.factory import ConnectionFactory
from poolwarden.runtime.base import PoolRuntime
from poolwarden.runtime.checkout import (
    Transaction,
    begin_acquire,
    release_proxy,
    resolve_timeouts,
    run_one_statement,
)
from poolwarden.runtime.health import check_health
from poolwarden.runtime.retry import run_with_retries
from poolwarden.runtime.threaded import ThreadRuntime
from poolwarden.snapshot import Diagnosis

_getframe = sys._getframe


class PoolLane[C = Any](Borrower):
    """The ways to borrow a connection of type `C`. Placeholders and rows are the driver's."""

    def acquire(
        self, timeout: Duration | Unset = UNSET, statement_timeout: Duration | Unset = UNSET
    ) -> C:
        """A connection in autocommit. Use it in a `with` block, or pass it to `release`."""
        frame = _getframe(1)
        site = KNOWN_CALL_SITES.get(id(frame.f_code) + frame.f_lasti) or resolve_call_site(
            frame, scoped=False
        )
        result = begin_acquire(self._runtime, self._lane, site, timeout, statement_timeout, False)
        return run_sync(result) if type(result) is CoroutineType else result  # type: ignore[no-any-return]

    def release(self, conn: C) -> None:
        """Release a connection from `acquire`. A second call does nothing."""
        if procedure := release_proxy(conn, _getframe(1)):
            run_sync(procedure)

    def transaction(
        self,
        timeout: Duration | Unset = UNSET,
        statement_timeout: Duration | Unset = UNSET,
        *,
        isolation: Isolation | None = None,
        read_only: bool = False,
    ) -> AbstractContextManager[C, None]:
        """A connection in a transaction, which commits, or rolls back and raises."""
        arguments = (
            self._runtime,
            self._lane,
            get_call_site(_getframe(1)),
            timeout,
            statement_timeout,
        )
        transaction = _Transaction(arguments, isolation, read_only)
        transaction._pool = self
        return transaction

    def run_transaction[T](
        self,
        function: Callable[[C], T],
        retries: int = 3,
        *,
        timeout: Duration | Unset = UNSET,
        statement_timeout: Duration | Unset = UNSET,
        isolation: Isolation | None = None,
        read_only: bool = False,
    ) -> T:
        """Call `function(conn)` in a transaction, and again after a conflict rolls it back."""
        site = get_call_site(_getframe(1), scoped=True)
        arguments = self._runtime, self._lane, site, timeout, statement_timeout
        transaction = Transaction(arguments, isolation, read_only)
        result: T = run_sync(run_with_retries(self._runtime, transaction, function, retries))
        return result

    def query(self, sql: Any, params: Any = None) -> list[Any]:
        """Run one statement, and return its rows."""
        site = get_call_site(_getframe(1), scoped=True)
        rows: list[Any] = run_sync(
            run_one_statement(self, self._runtime, self._lane, site, "query", sql, params)
        )
        return rows

    def query_one(self, sql: Any, params: Any = None) -> Any:
        """Run one statement, and return its first row or None."""
        site = get_call_site(_getframe(1), scoped=True)
        return run_sync(
            run_one_statement(self, self._runtime, self._lane, site, "query_one", sql, params)
        )

    def execute(self, sql: Any, params: Any = None) -> int:
        """Run one statement, and return the number of rows that it affected."""
        site = get_call_site(_getframe(1), scoped=True)
        count: int = run_sync(
            run_one_statement(self, self._runtime, self._lane, site, "execute", sql, params)
        )
        return count


class _Transaction(Transaction):
    __slots__ = ("_pool",)
    _pool: object  # a pool that nothing refers to shuts down

    def __enter__(self) -> Any:
        return run_sync(self._begin())

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        run_sync(self._end(error))


class _LaneView[C](PoolLane[C]):
    def __init__(self, pool: Pool[C]) -> None:
        self._pool = pool  # a pool that is dropped closes


class Pool[C = Any](PoolLane[C], BasePool[PoolLane[C]]):
    """A pool of connections for threads. It does no I/O until it is first used.

    `source` is a URL, a libpq `key=value` string, or a callable that returns a connection.
    Write `Pool[psycopg.Connection](url)` to give editors the driver's types.
    """

    _is_async = False

    def __init__(
        self, source: str | Callable[[], C] | ConnectionFactory, **options: Unpack[Options]
    ) -> None:
        super().__init__(source, options)

    def open(self, timeout: Duration | Unset = UNSET) -> None:
        """Open now, and wait for `min_size` connections."""
        run_sync(self._runtime.open(resolve_timeouts(self._lane, timeout, UNSET)[0]))

    def close(self, timeout: Duration = 5) -> None:
        """Refuse new work, give holders `timeout` to finish, and close every connection."""
        run_sync(self._runtime.close(parse_timeout("timeout", timeout, zero=True)))

    def diagnose(self) -> Diagnosis:
        """What is wrong right now. Its `cause` is None when nothing is."""
        return run_sync(self._runtime.exhaustion_detector.diagnose())

    def check_health(self, timeout: Duration = 1) -> bool:
        """Return whether the server answers on one of the connections within `timeout`."""
        site = get_call_site(_getframe(1), scoped=True)
        return run_sync(check_health(self._runtime, self._lane, site, timeout))

    def __enter__(self) -> Self:
        try:
            self.open()
        except BaseException:
            self.close(0)
            raise
        return self

    def __exit__(self, *outcome: object) -> None:
        self.close()

    def _create_runtime(self, config: Config, source: ConnectionFactory, name: str) -> PoolRuntime:
        return ThreadRuntime(config, source, name)

    def _create_view(self) -> PoolLane[C]:
        return _LaneView(self)
