"""psycopg 3, blocking and asynchronous."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence, Sized
from string.templatelib import Interpolation, Template
from typing import Any, ClassVar, Final

import psycopg
import psycopg.sql
from psycopg import generators, waiting
from psycopg._cursor_base import BaseCursor
from psycopg.adapt import AdaptersMap
from psycopg.conninfo import conninfo_to_dict

# ddtrace replaces `psycopg.Cursor` with a function.
from psycopg.cursor import Cursor
from psycopg.cursor_async import AsyncCursor
from psycopg.pq import ConnStatus, PipelineStatus
from psycopg.rows import tuple_row

from poolwarden.config import Config
from poolwarden.connections.checkout import MAY_WRITE
from poolwarden.connections.coroutines import maybe_await
from poolwarden.connections.driver_connection import (
    DriverConnection,
    MemberKind,
    Status,
    classify_members,
    strip_wrappers,
)
from poolwarden.connections.flags import NEEDS_CLEANUP
from poolwarden.drivers.pipelining import get_sole_checkout
from poolwarden.drivers.postgresql import libpq, pipelining, psycopg_copy, psycopg_flushing
from poolwarden.drivers.postgresql.connection_info import guard_info
from poolwarden.drivers.postgresql.dialect import PostgresqlDialect, is_stale_plan_error
from poolwarden.drivers.postgresql.psycopg_cursors import Cursors, execute, execute_async
from poolwarden.drivers.postgresql.psycopg_detached import (
    DETACHED_INFO,
    DetachedPsycopgConnection,
    move_block,
)
from poolwarden.drivers.postgresql.psycopg_pipelining import PsycopgPipeliner
from poolwarden.errors import TransactionError
from poolwarden.proxies.base import ConnectionProxy
from poolwarden.proxies.connection import AsyncProxy, BlockingProxy
from poolwarden.proxies.wrappers import METHOD_DECORATORS, METHOD_REPLACEMENTS, guard_method
from poolwarden.sql.effects import UNKNOWN_EFFECT

_STREAM_CLOSE_TIMEOUT: Final = 2.0
_MAX_RENDERED_LENGTH: Final = 1000

_CURSOR: Final = classify_members(
    executes_sql="execute",
    executes_lazily="copy stream",
    executes_many="executemany",
    attribute="adapters",
    local="arraysize close closed connection description format nextset pgresult "
    "row_factory rowcount rownumber set_result setinputsizes setoutputsize statusmessage "
    "__enter__ __exit__ __aenter__ __aexit__ name itersize scrollable withhold "
    "_query _close",
    needs_connection="mogrify",
    composed="results",  # which must keep the proxy alive, or its cursor would be used again
)
_FETCHING: Final = "fetchone fetchmany fetchall scroll __next__ __anext__"
# A client-side cursor has its rows already; a server-side one fetches them later.
_BUFFERED: Final = _CURSOR | classify_members(
    buffered=f"{_FETCHING} __iter__ __aiter__ nextset set_result"
)
_NAMED: Final = _CURSOR | classify_members(performs_io=f"{_FETCHING} close __exit__ __aexit__")
_COPY: Final = classify_members(
    performs_io="read read_row write write_row finish __iter__ __aiter__",
    composed="rows",
    local="set_types cursor connection",
)
_PIPELINE: Final = classify_members(performs_io="sync", local="status level is_supported")
_TRANSACTION: Final = classify_members(local="connection savepoint_name force_rollback status")

METHOD_REPLACEMENTS[psycopg.Copy.rows] = psycopg_copy.iter_rows
METHOD_REPLACEMENTS[psycopg.AsyncCopy.rows] = psycopg_copy.iter_rows_async
METHOD_DECORATORS.update(psycopg_flushing.DECORATORS)

# Set on the connection behind its properties, where restoring them needs no I/O or lock.
_ATTRIBUTES: Final = (
    *("row_factory", "cursor_factory", "server_cursor_factory", "prepare_threshold"),
    *("prepared_max", "_autocommit", "_isolation_level", "_read_only", "_deferrable"),
    "_begin_statement",
)


def _read_attributes(raw: Any) -> Any:
    values = {name: getattr(raw, name) for name in _ATTRIBUTES}
    return values, AdaptersMap(raw.adapters), [*raw._notice_handlers], [*raw._notify_handlers]


def _omit_large_parameters(sql: Any) -> Any:
    """A parameter cannot change what its statement is (benchmark: a 30 MB parameter)."""
    if not isinstance(sql, Template):
        return sql
    parts: list[Any] = []
    for part in sql:
        if isinstance(part, Interpolation):
            value, spec = part.value, part.format_spec
            is_large = isinstance(value, Sized) and len(value) > _MAX_RENDERED_LENGTH
            value = None if is_large and spec in ("", "s", "b", "t") else value
            part = Interpolation(
                _omit_large_parameters(value), part.expression, part.conversion, spec
            )
        parts.append(part)
    return Template(*parts)


def _iter_buffered_page(cursor: Any) -> Iterator[Any]:
    while (page := cursor._iter_rows) and (position := cursor._page_pos) < len(page):
        cursor._page_pos += 1
        cursor._pos += 1
        yield page[position]


def _check_pipeline(proxy: ConnectionProxy) -> None:
    """Outside a transaction, an error rolls back every statement since the pipeline's last sync."""
    checkout = proxy._pw_require_checkout()
    is_aborted = checkout.connection.raw.pgconn.pipeline_status == PipelineStatus.ABORTED
    in_transaction = checkout.transaction_depth or checkout.begun
    if is_aborted and not in_transaction and checkout.transaction_effects & MAY_WRITE:
        raise TransactionError(
            "the pipeline's writes were rolled back, because an error that aborted it was caught. "
            "Let the error propagate, or call sync() after each write"
        )


_enter_pipeline: Final = guard_method(lambda raw: raw.pipeline(), MemberKind.LOCAL)


class _BlockingProxy(BlockingProxy):
    __slots__ = ()

    @contextlib.contextmanager
    def pipeline(self) -> Iterator[Any]:
        with _enter_pipeline(self) as pipeline:
            yield pipeline
            _check_pipeline(self)


class _AsyncProxy(AsyncProxy):
    __slots__ = ()

    @contextlib.asynccontextmanager
    async def pipeline(self) -> AsyncIterator[Any]:
        await self._pw_pin()
        async with _enter_pipeline(self) as pipeline:
            yield pipeline
            _check_pipeline(self)


class PsycopgConnection(DriverConnection):
    dialect = PostgresqlDialect()
    can_detach = True
    extra_members: ClassVar = {"info": guard_info(psycopg.ConnectionInfo, DETACHED_INFO)}
    executemany_is_atomic = True  # it runs in one pipeline
    proxy_base: ClassVar[type[Any]] = _BlockingProxy
    fast_paths: ClassVar[Mapping[str, Callable[..., Any]]] = {"execute": execute}
    tracked_child_types = (psycopg.ServerCursor, psycopg.AsyncServerCursor)
    buffered_row_readers: ClassVar = dict.fromkeys(tracked_child_types, _iter_buffered_page)
    members: ClassVar = classify_members(
        executes_sql="execute",
        local="cursor closed broken cancel cancel_safe xid autocommit isolation_level "
        "read_only deferrable row_factory cursor_factory server_cursor_factory prepare_threshold "
        "prepared_max connection pipeline",
        attribute="adapters add_notice_handler remove_notice_handler "
        "remove_notify_handler set_autocommit set_isolation_level set_read_only set_deferrable",
        listens="notifies",
        identifies="fileno",
        subscribes="add_notify_handler",
    )
    child_types: ClassVar = {
        psycopg.ServerCursor: _NAMED,
        psycopg.AsyncServerCursor: _NAMED,
        Cursor: _BUFFERED,
        AsyncCursor: _BUFFERED,
        psycopg.Copy: _COPY,
        psycopg.AsyncCopy: _COPY,
        psycopg.Pipeline: _PIPELINE,
        psycopg.AsyncPipeline: _PIPELINE,
        psycopg.Transaction: _TRANSACTION,
        psycopg.AsyncTransaction: _TRANSACTION,
    }

    def __init__(self, raw: Any) -> None:
        super().__init__(raw, raw.fileno())
        _cooperate_with_gevent()
        self._pgconn = raw.pgconn
        self._is_behind_pooler = False
        self.cursors = Cursors(self)
        self._pipeliner = PsycopgPipeliner(self)
        self._can_run_blocks = False

    def get_status(self) -> Status:
        pipeliner = self._pipeliner
        if (pipeliner.is_pending or pipeliner.deferred_begin) and not self._pgconn.status:
            return Status.IN_TRANSACTION if pipeliner.deferred_begin else Status.READY
        status: Status = libpq.STATUSES[self._pgconn.transaction_status]
        return status

    def close_pending_operations(self) -> Status:
        raw = self.raw
        if self._pgconn.status != ConnStatus.OK:
            return Status.LOST
        self.cursors = Cursors(self)  # a stream or a COPY may still refer to one
        # The finalizer of an unfinished block or stream would act on the next borrower's work.
        unfinished = raw._num_transactions or raw._pipeline or raw._tpc or raw.lock.locked()
        return Status.BUSY if unfinished else self.get_status()

    async def is_aborted(self) -> bool:
        # A half-read stream holds the lock, and closing it cancels its query. COMMIT would wait
        # for that, perhaps for ever, and then report a rollback as success.
        if (lock := self.raw.lock).locked():
            if self.is_async:  # a stream that was dropped is closed by a task of its own
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_STREAM_CLOSE_TIMEOUT), lock:
                        pass
            if self.get_status() in (Status.BUSY, Status.ABORTED):
                raise TransactionError(
                    "the transaction was not committed: a stream, a COPY or another call on its "
                    "connection was left unfinished"
                )
        if pipeline := self.raw._pipeline:  # the status is known only after a sync
            await maybe_await(pipeline.sync())
        return await super().is_aborted()

    @property
    def is_stock(self) -> bool:
        return type(self.outer) in (psycopg.Connection, psycopg.AsyncConnection)

    def forget_prepared_statements(self) -> None:
        super().forget_prepared_statements()
        # `clear()` would send DEALLOCATE ALL after the next statement, which it may have prepared.
        prepared = self.raw._prepared
        prepared._to_flush.extend(prepared._names.values())
        prepared._names.clear()
        prepared._counts.clear()

    def export_state(self, block: Any) -> DetachedPsycopgConnection:
        return DetachedPsycopgConnection(self, block)

    def import_state(self, detached: Any) -> None:
        move_block(detached.block, detached.raw, self.raw)
        self.restore_attributes(_read_attributes(detached.raw))

    def rebind_child(self, child: Any) -> Any:
        cursor = strip_wrappers(child)
        if not isinstance(cursor, BaseCursor) or cursor._pgconn is self._pgconn:
            return child
        cursor._conn, cursor._pgconn, cursor._last_query = self.raw, self._pgconn, None
        if cursor is child and self.outer is not self.raw:  # it was made while detached
            child = self.outer.cursor()
            child.__wrapped__ = cursor
        return child

    @staticmethod
    def needs_connection(child: Any, name: str) -> bool:
        return name not in ("__exit__", "__aexit__")  # any other open block pins its checkout

    async def count_rows(self, sql: str) -> int:
        cursor = self._create_own_cursor()
        await maybe_await(cursor.execute(sql, prepare=False))
        return int(cursor._results[-1].ntuples)

    def note_failure(self) -> None:
        # A signal handler may raise after psycopg has cached a statement that it has not sent.
        if is_stale_plan_error(error := sys.exception()) or not isinstance(error, psycopg.Error):
            self.forget_prepared_statements()

    @property
    def autocommits(self) -> bool:
        return bool(self.raw.autocommit)

    @property
    def is_pipelining(self) -> bool:
        return bool(self.raw._pipeline)

    @property
    def announced_backend(self) -> int | None:
        return int(self._pgconn.backend_pid)

    def stop_preparing(self) -> None:
        self._is_behind_pooler, self.raw.prepare_threshold = True, None

    def register_child(self, child: Any) -> int:
        if child.withhold and self.server.behind_pooler:
            child._closed = True  # or its finalizer warns
        libpq.check_held_cursor(self, child)
        return UNKNOWN_EFFECT if child.withhold else NEEDS_CLEANUP

    def get_sql_text(self, sql: Any) -> str:
        if isinstance(sql, bytes):
            return super().get_sql_text(sql)
        return psycopg.sql.as_string(_omit_large_parameters(sql), self.raw)

    def query(self, sql: Any, params: Any) -> Any:
        (cursor := self.cursors.get_cursor(sql)).execute(sql, params)
        rows = cursor.fetchall() if cursor.rownumber is not None else []
        return self.cursors.cache_cursor(sql, cursor, rows)

    def query_one(self, sql: Any, params: Any) -> Any:
        (cursor := self.cursors.get_cursor(sql)).execute(sql, params)
        row = cursor.fetchone() if cursor.rownumber is not None else None
        return self.cursors.cache_cursor(sql, cursor, row)

    def execute(self, sql: Any, params: Any) -> Any:
        (cursor := self.cursors.get_cursor(sql)).execute(sql, params)
        return self.cursors.cache_cursor(sql, cursor, max(cursor.rowcount, 0))

    async def enable_autocommit(self) -> None:
        if self.get_status():
            await maybe_await(self.raw.commit())
        await maybe_await(self.raw.set_autocommit(True))

    async def run(self, sql: str) -> None:
        if not (pipeline := self.raw._pipeline) or ";" not in sql:
            await maybe_await(self._create_own_cursor().execute(sql, prepare=False))
            return
        await maybe_await(pipeline.sync())  # pipeline mode accepts only single statements
        self._pgconn.exit_pipeline_mode()
        self.raw._pipeline = None
        try:
            await self.run(sql)
        finally:
            self.raw._pipeline = pipeline
            self._pgconn.enter_pipeline_mode()

    async def run_reset(self, sql: str) -> None:
        # An unknown function may have made temporary tables, and statements were prepared for them.
        cursor, check = (
            self._create_own_cursor(),
            "SELECT WHERE pg_catalog.pg_my_temp_schema() <> 0",
        )
        await maybe_await(cursor.execute(f"{sql}\n; {check}", prepare=False))
        if cursor._results[-1].ntuples:
            self.forget_prepared_statements()

    async def fetch_rows(self, sql: str) -> Sequence[Sequence[Any]]:
        # The stock adapters: what on_connect registers must not change the pool's own rows.
        cursor = self._create_own_cursor()
        cursor._adapters = AdaptersMap(psycopg.adapters)
        await maybe_await(cursor.execute(sql, prepare=False))
        rows: Sequence[Sequence[Any]] = await maybe_await(cursor.fetchall())
        return rows

    def send_unawaited(self, sql: str) -> bool:
        is_single = self._can_run_blocks and pipelining.should_overlap_reset(self)
        sql = pipelining.build_single_statement(sql) if is_single else sql
        return self._pipeliner.send_unawaited(sql, is_single=is_single)

    def send_statement_unawaited(self, sql: str) -> bool:
        return self._pipeliner.send_unawaited(sql, is_single=True)

    async def run_as_trial(self, sql: str) -> None:
        try:
            await self.run(pipelining.build_single_statement(sql))
            self._can_run_blocks = True
        except psycopg.ProgrammingError, psycopg.NotSupportedError:  # PL/pgSQL is not available
            await self.run(sql)

    async def run_before_commit(self, sql: str) -> None:
        raw = self.raw  # whose commit() does nothing outside a transaction
        is_merged = get_sole_checkout(self) and not (
            raw._pipeline or raw._tpc or raw._num_transactions
        )
        await self.run(f"{sql}\n; COMMIT" if is_merged else sql)

    def flush_pipeline(self) -> None:
        self._pipeliner.flush_pipeline()

    async def close(self) -> None:
        self._pipeliner.read_before_close()
        await super().close()

    async def begin(self, sql: str) -> None:
        if not self.raw._pipeline and pipelining.can_defer_begin(self, sql):
            self._pipeliner.deferred_begin = sql.encode()
            return
        # What psycopg's own transactions use; a cursor costs more (benchmark: transaction).
        outcome = self.raw.wait(self.raw._exec_command(sql))
        if self.is_async:
            await outcome

    async def commit(self) -> None:
        outcome = self.raw.commit()
        if self.is_async:
            await outcome

    async def rollback(self) -> None:
        await maybe_await(self.raw.rollback())

    async def cancel(self) -> None:
        await maybe_await(self.raw.cancel_safe(timeout=1))

    def _create_own_cursor(self) -> Any:
        cursor_class: Any = AsyncCursor if self.is_async else Cursor
        return cursor_class(self.raw, row_factory=tuple_row)

    def save_attributes(self) -> Any:
        raw = self.raw
        self.cursors = Cursors(self)
        return _read_attributes(raw)

    def restore_attributes(self, saved: Any) -> None:
        raw = self.raw
        values, adapters, raw._notice_handlers[:], raw._notify_handlers[:] = saved
        for name, value in values.items():
            setattr(raw, name, value)
        if self._is_behind_pooler:
            raw.prepare_threshold = None
        raw._adapters = AdaptersMap(adapters)
        self.cursors = Cursors(self)
        if raw._notifies_backlog:
            raw._notifies_backlog.clear()


class AsyncPsycopgConnection(PsycopgConnection):
    is_async = True
    proxy_base = _AsyncProxy
    fast_paths: ClassVar = {"execute": execute_async}

    def __init__(self, raw: Any) -> None:
        super().__init__(raw)
        # Cancelled twice, as under anyio, psycopg disconnects without stopping its query.
        has_request = psycopg.capabilities.has_cancel_safe()
        self._cancel_request = raw.pgconn.cancel_conn() if has_request else None

    async def cancel(self) -> None:
        if not (self.raw.closed and (request := self._cancel_request)):
            await super().cancel()
            return
        self._cancel_request = None
        request.start()
        await waiting.wait_conn_async(generators.cancel(request), interval=0.1, timeout=1)

    async def query(self, sql: Any, params: Any) -> Any:
        await (cursor := self.cursors.get_cursor(sql)).execute(sql, params)
        return self.cursors.cache_cursor(
            sql, cursor, await cursor.fetchall() if cursor.rownumber is not None else []
        )

    async def query_one(self, sql: Any, params: Any) -> Any:
        await (cursor := self.cursors.get_cursor(sql)).execute(sql, params)
        return self.cursors.cache_cursor(
            sql, cursor, await cursor.fetchone() if cursor.rownumber is not None else None
        )

    async def execute(self, sql: Any, params: Any) -> Any:
        await (cursor := self.cursors.get_cursor(sql)).execute(sql, params)
        return self.cursors.cache_cursor(sql, cursor, max(cursor.rowcount, 0))


class Connector:
    def __init__(self, url: str, config: Config, *, is_async: bool) -> None:
        self._options = libpq.parse_options(url, config, conninfo_to_dict, psycopg.Error)
        self.name = self._options.get("dbname")
        self._connection_class: Any = psycopg.AsyncConnection if is_async else psycopg.Connection

    def connect(self, password: str | None) -> Any:
        _cooperate_with_gevent()
        overrides = {} if password is None else {"password": password}
        return self._connection_class.connect(**self._options | overrides, autocommit=True)


def adapt_connection(raw: object) -> DriverConnection | None:
    if isinstance(raw, psycopg.AsyncConnection):
        return AsyncPsycopgConnection(raw)
    return PsycopgConnection(raw) if isinstance(raw, psycopg.Connection) else None


def _cooperate_with_gevent() -> None:
    """psycopg chooses how to wait when it is imported. If gevent came later, choose again."""
    monkey = sys.modules.get("gevent.monkey")
    module: Any = waiting
    if (
        monkey
        and monkey.is_module_patched("select")
        and module.wait is getattr(module, "wait_c", 0)
    ):
        module.wait, module._ready = module.wait_poll, module._ready_poll
        module.wait_connect = module.wait_connect_gen
