"""The prepared statements and the transaction that SQLAlchemy keeps for an asyncpg connection.

They get guards for their round trips in place of full proxies (benchmark: Core select). Each call
looks its method up on the driver's object, so instrumentation that patches it later sees the call.
"""

import functools
import inspect
import time
from typing import Any

from asyncpg import InterfaceError
from asyncpg.connection import _ConnectionProxy

from poolwarden.adapter_api.checkouts import (
    NEEDS_CLEANUP,
    get_checkout,
    has_uncommitted_write,
    mark_dirty,
    require_checkout,
)
from poolwarden.adapter_api.extension import MemberKind, guard_method
from poolwarden.adapter_api.multiplexing import run_in_section
from poolwarden.errors import TransactionError
from poolwarden.sqlalchemy import async_adapters, checkout_proxy, records


def _guard_transaction_method(name: str, kind: MemberKind) -> Any:
    @inspect.markcoroutinefunction
    def call(self: Any) -> Any:
        return getattr(self._pw_raw, name)()

    return guard_method(call, kind, direct=True)


class _Transaction:
    __slots__ = ("_pw_proxy", "_pw_raw")
    start = _guard_transaction_method("start", MemberKind.PERFORMS_IO)
    commit = _guard_transaction_method("commit", MemberKind.COMMITS)
    rollback = _guard_transaction_method("rollback", MemberKind.ROLLS_BACK)

    def __init__(self, proxy: Any, raw: Any) -> None:
        self._pw_proxy, self._pw_raw = proxy, raw


@inspect.markcoroutinefunction
def _fetch_rows(statement: Any, sql: str, *parameters: Any) -> Any:
    return statement._pw_raw.fetch(*parameters)


async def _open_cursor(raw_statement: Any, sql: str, *parameters: Any) -> Any:
    return await raw_statement.cursor(*parameters)


async def _prepare_statement(proxy: Any, sql: str, name: str | None) -> Any:
    checkout = require_checkout(proxy)
    checkout.statement = sql  # for the diagnosis, if it waits for a lock
    return await checkout.connection.outer.prepare(sql, name=name)


async def _fetch_rows_and_status(statement: Any, sql: str, *parameters: Any) -> Any:
    rows = await statement._pw_raw.fetch(*parameters)
    status = statement._pw_raw.get_statusmsg()
    statement.get_statusmsg = lambda: status
    return rows


_guarded_fetch_rows = guard_method(_fetch_rows, MemberKind.EXECUTES_SQL, direct=True)
_guarded_fetch_rows_and_status = guard_method(
    _fetch_rows_and_status, MemberKind.EXECUTES_SQL, direct=True
)
_guarded_open_cursor = guard_method(_open_cursor, MemberKind.EXECUTES_SQL)
_guarded_prepare = guard_method(_prepare_statement, MemberKind.PERFORMS_IO, direct=True)


class _Statement:
    """One execution of a prepared statement. The cache holds only the driver's object."""

    __slots__ = ("_pw_proxy", "_pw_raw", "_sql", "get_statusmsg")

    def __init__(self, proxy: Any, raw: Any, sql: str) -> None:
        self._pw_proxy, self._pw_raw, self._sql = proxy, raw, sql
        self.get_statusmsg = raw.get_statusmsg

    def fetch(self, *parameters: Any) -> Any:
        return _guarded_fetch_rows(self, self._sql, *parameters)

    def cursor(self, *parameters: Any) -> Any:
        mark_dirty(self._pw_proxy, NEEDS_CLEANUP)  # its portal pins the checkout
        return _guarded_open_cursor(self, self._sql, *parameters)


class _DetachableStatement(_Statement):
    """Its guard may detach the checkout, after which another borrower runs the same statement."""

    __slots__ = ()

    def fetch(self, *parameters: Any) -> Any:
        return _guarded_fetch_rows_and_status(self, self._sql, *parameters)


class _AdapterMixin(async_adapters.AdapterMixin):
    """SQLAlchemy calls its coroutines and then the statement with no suspension between them.

    So each coroutine reattaches if necessary, and the statement finds the same connection.
    """

    __slots__ = ()

    def _pw_forget_transaction(self: Any) -> None:
        self._transaction = None

    def _handle_exception(self: Any, error: Exception) -> None:
        if isinstance(error, TransactionError) and not isinstance(error, InterfaceError):
            raise self.dbapi.InternalError(str(error)) from error
        super()._handle_exception(error)  # type: ignore[misc]

    def commit(self: Any) -> None:
        checkout = require_checkout(proxy := self._connection)
        # With no transaction the adapter calls no guard, and it drops that of a lost connection.
        if self._transaction is None and has_uncommitted_write(proxy) and proxy.is_closed():
            self._handle_exception(checkout.build_abort_error())
        super().commit()  # type: ignore[misc]

    def rollback(self) -> None:
        require_checkout(self._connection)
        super().rollback()  # type: ignore[misc]

    async def _start_transaction(self: Any, is_attached: bool = False) -> None:
        if self.isolation_level == "autocommit":
            return
        checkout = require_checkout(proxy := self._connection)
        if checkout.binding and not is_attached:
            start = functools.partial(self._start_transaction, True)
            await run_in_section(checkout, start, attach=True)
            return
        try:
            raw = checkout.connection.outer.transaction(
                isolation=self.isolation_level, readonly=self.readonly, deferrable=self.deferrable
            )
            await (transaction := _Transaction(proxy, raw)).start()
        except Exception as error:
            self._handle_exception(error)
        self._transaction = transaction

    async def _check_type_cache_invalidation(self: Any, invalidate_timestamp: float) -> None:
        checkout: Any = require_checkout(self._connection)

        async def reload_if_stale() -> None:
            template = checkout.connection.record.adapter
            if invalidate_timestamp > template._invalidate_schema_cache_asof:
                await self._connection.reload_schema_state()
                template._invalidate_schema_cache_asof = invalidate_timestamp

        await run_in_section(checkout, reload_if_stale, attach=True)

    async def _prepare(
        self: Any, operation: str, invalidate_timestamp: float, statement_class: Any = _Statement
    ) -> Any:
        checkout = require_checkout(proxy := self._connection)
        if checkout.binding and statement_class is _Statement:
            arguments = operation, invalidate_timestamp, _DetachableStatement
            prepare = functools.partial(self._prepare, *arguments)
            return await run_in_section(checkout, prepare, attach=True)
        connection: Any = checkout.connection
        record = connection.record
        if invalidate_timestamp > record.adapter._invalidate_schema_cache_asof:
            await self._check_type_cache_invalidation(invalidate_timestamp)
        cache, cached = record.adapter._prepared_statement_cache, None
        if cache is not None:
            if record.statement_generation != connection.statement_generation:
                record.statement_generation = connection.statement_generation
                cache.clear()
            cached = cache.get(operation)
        if cached is None or cached[2] <= invalidate_timestamp:
            raw = await _guarded_prepare(proxy, operation, self._prepared_statement_name_func())
            cached = raw, raw.get_attributes(), time.time()
            if cache is not None:
                cache[operation] = cached
        return statement_class(proxy, cached[0], operation), cached[1]


class CheckoutProxy(checkout_proxy.CheckoutProxy, _ConnectionProxy):
    """asyncpg's `isinstance` check accepts a proxy only if it has this base class."""

    __slots__ = ()

    def is_closed(self) -> bool:
        checkout = get_checkout(self)
        return checkout is None or bool(checkout.connection.raw.is_closed())


class Record(records.Record):
    adapter_mixin = _AdapterMixin
    statement_generation = 0  # of the driver connection, when the cache was last cleared
