"""Opens and closes connections as SQLAlchemy does: through its creator, and with its events."""

import contextlib
import functools
import importlib
import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Final, Literal

from sqlalchemy import event, exc
from sqlalchemy.pool import Pool
from sqlalchemy.util import greenlet_spawn
from sqlalchemy.util.concurrency import await_, in_greenlet

from poolwarden.adapter_api import addresses, framework_checkouts
from poolwarden.adapter_api.checkouts import Checkout, ConnectionProxy, require_checkout
from poolwarden.adapter_api.extension import (
    ConnectionFactory,
    DriverConnection,
    create_proxy,
    maybe_await,
    run_sync,
)
from poolwarden.adapter_api.operations import create_framework_factory, translate_error
from poolwarden.errors import ConnectFailed, DiagnosedError
from poolwarden.sqlalchemy import async_adapters, internals
from poolwarden.sqlalchemy.checkout_proxy import CheckoutProxy
from poolwarden.sqlalchemy.records import Record

# These drivers are written in Python. The C functions of others may reject a connection proxy.
_ACCEPTS_PROXIES: Final = {"psycopg", "pymysql", "pg8000"}
# The pool proxies every fetch of other drivers as I/O, which ends with the checkout.
_BUFFERS_ROWS: Final = {"psycopg", "psycopg2", "pymysql"}
_DRIVER_MODULES: Final = ("psycopg", "psycopg2", "asyncpg", "aiosqlite")
_CONNECT_WRAPPERS: Final = {
    "psycopg": addresses.connect_through_libpq,
    "psycopg2": addresses.connect_through_libpq,
    "asyncpg": addresses.connect_through_asyncpg,
}


class ReattachTimeoutError(exc.TimeoutError, exc.DontWrapMixin):
    """Raised during a statement, where SQLAlchemy would wrap its base in `StatementError`."""


class RecordFactory:
    """The pool's maintenance refers to this object, so it refers to the engine's pool weakly."""

    def __init__(self, pool: Pool, *, has_custom_creator: bool, on_connect: Any) -> None:
        self._pool: Any = weakref.proxy(pool)
        self._is_async = pool._is_asyncio
        self._has_custom_creator = has_custom_creator
        self._on_connect = on_connect
        self._record_infos: deque[dict[str, Any]] = deque(maxlen=100)  # of closed connections
        self._record_class, self._proxy_class = Record, CheckoutProxy
        dialect: Any = pool._dialect
        if hasattr(dialect, "initialize") and "initialize" not in vars(dialect):
            dialect.initialize = functools.partial(_initialize_dialect, dialect.initialize)
        driver: Any = getattr(dialect, "driver", None)
        if driver in _CONNECT_WRAPPERS and "connect" not in vars(dialect):
            connect = functools.partial(_CONNECT_WRAPPERS[driver], dialect.connect)
            dialect.connect = lambda *args, **kwargs: run_sync(connect(*args, **kwargs))
        if driver in _DRIVER_MODULES:
            module = importlib.import_module(f"{__package__}.drivers.{driver}")
            self._record_class, self._proxy_class = module.Record, module.CheckoutProxy

    def create_connection_factory(self, name: str, *, sized: bool) -> ConnectionFactory:
        factory = create_framework_factory(
            list, name, is_async=self._is_async, has_custom_setup=self._has_custom_creator
        )
        return replace(
            factory,
            connect=self._open_connection,
            sized=sized,
            proxy_base=self._proxy_class,
            after_reset=self._handle_reset,
            can_multiplex=True,
            translate_error=self._translate_reattach_error,
            validate_reattach=self._validate_reattach,
            get_await_function=lambda: await_ if in_greenlet() else None,
        )

    def _translate_reattach_error(self, error: DiagnosedError) -> Exception:
        dbapi = getattr(self._pool._dialect, "loaded_dbapi", None)
        if dbapi is not None and isinstance(error, ConnectFailed):
            return translate_error(dbapi.OperationalError, error)  # type: ignore[no-any-return]
        return translate_error(ReattachTimeoutError, error)

    async def _validate_reattach(
        self, checkout: Any, in_transaction: bool
    ) -> Literal["lifetime", "lost"] | None:
        """Apply the checks of a new checkout, without its events."""
        record: Record = checkout.connection.record
        await self._complete_checkin(record)
        if record.is_stale(self._pool):
            return "lifetime"
        was_fresh, record.fresh = record.fresh, False
        if not self._pool._pre_ping or in_transaction or was_fresh:
            return None
        return None if await maybe_await(self._run_blocking(self._ping, record)) else "lost"

    def _ping(self, record: Record) -> bool:
        ping = functools.partial(
            internals.ping_connection, self._pool._dialect, record.dbapi_connection
        )
        return framework_checkouts.run_ping(record.proxy, ping)

    def retain_pool(self, pool: Pool) -> None:
        """Keep a disposed `pool` alive for the `close` events of its remaining connections."""
        self._pool = pool

    def _run_blocking(self, function: Callable[..., object], *args: object) -> Any:
        return greenlet_spawn(function, *args) if self._is_async else function(*args)

    async def _open_connection(self) -> DriverConnection:
        record = self._record_class(self._pool, connect=False)
        record.starttime = time.time()

        async def connect_async() -> Any:
            dbapi_connection = await greenlet_spawn(self._call_creator, record)
            record.adapter = async_adapters.find_adapter(dbapi_connection)
            if record.adapter is not dbapi_connection:
                record.wrapper = dbapi_connection
            return record.adapter.driver_connection

        connect = connect_async if self._is_async else lambda: self._call_creator(record)
        factory = create_framework_factory(connect, "", is_async=self._is_async)
        connection: Any = await factory.connect()
        connection.record, record.connection_key = record, connection.raw
        return connection  # type: ignore[no-any-return]

    def _call_creator(self, record: Record) -> Any:
        dialect = self._pool._dialect
        listeners = () if self._has_custom_creator else dialect.dispatch.do_connect
        if listeners and not event.contains(dialect, "do_connect", _mark_made_by_dialect):
            event.listen(dialect, "do_connect", _mark_made_by_dialect)
        dbapi_connection = self._pool._invoke_creator(record)
        record.is_made_by_dialect = not listeners or (
            record.is_made_by_dialect and list(listeners)[-1] is _mark_made_by_dialect
        )
        return dbapi_connection

    async def on_connect(self, setup_proxy: ConnectionProxy) -> None:
        """Fire `connect`. A reset repeats its SQL or, if that is not enough, calls this again."""
        checkout = require_checkout(setup_proxy)
        connection: Any = checkout.connection
        record: Record = connection.record
        is_new = record.dbapi_connection is None
        if is_new:
            self._initialize_record(record, checkout)
            record.info_before_connect_event = dict(record.info)
        else:
            await self._complete_checkin(record)
            record.revert_info(record.info_before_connect_event)
        await maybe_await(self._run_blocking(self._fire_connect, record))
        if self._on_connect is not None:
            await maybe_await(self._on_connect(setup_proxy))
        if record.adapter is not None:  # the pool commits what the listeners have left open
            record.adapter._pw_forget_transaction()
        framework_checkouts.keep_attributes(record.proxy)
        record.info_after_connect_event = dict(record.info)
        record.pin_reason = _find_pin_reason(record, connection)
        if is_new:
            connection.close = functools.partial(self._close, connection, connection.close)

    def _initialize_record(self, record: Record, checkout: Checkout) -> None:
        driver = getattr(self._pool._dialect, "driver", None)
        if not record.is_made_by_dialect:
            framework_checkouts.require_custom_setup(checkout)
        record.fresh, record.proxy = True, create_proxy(checkout, entered=True)
        record.proxy._pw_record = record
        record.is_wrapped = checkout.connection.outer is not checkout.connection.raw
        if record.adapter is None:
            record.accepts_proxies = driver in _ACCEPTS_PROXIES
            record.needs_fetch_after_release = driver not in _BUFFERS_ROWS
        else:
            async_adapters.convert_to_template(record.adapter, record.adapter_mixin, record.proxy)
        record.dbapi_connection = record.get_shared_connection()
        if getattr(self._pool._dialect, "name", None) == "sqlite":
            # Programs read a result after they have closed its `Connection`.
            framework_checkouts.keep_cursors_open(checkout.connection)
        with contextlib.suppress(IndexError):
            record.record_info.update(self._record_infos.pop())

    def _fire_connect(self, record: Record) -> None:
        with contextlib.ExitStack() as stack:
            if not record.accepts_proxies:
                if self._leaves_session_unchanged():
                    checkout = require_checkout(record.proxy)
                    stack.enter_context(framework_checkouts.exclude_from_setup(checkout))
                record.dbapi_connection = record.proxy.unwrap()
            try:
                internals.fire_connect_events(self._pool.dispatch, record.dbapi_connection, record)
            finally:
                record.dbapi_connection = record.get_shared_connection()

    def _leaves_session_unchanged(self) -> bool:
        """Return whether the `connect` listeners are known to send nothing that a reset undoes.

        The pool cannot see their SQL on an unwrapped connection. Those of SQLAlchemy's own psycopg2
        dialect only register types, unless `client_encoding` is set.
        """
        dialect = self._pool._dialect
        return (
            type(dialect).__module__ == "sqlalchemy.dialects.postgresql.psycopg2"
            and dialect.client_encoding is None
            and "on_connect" not in vars(dialect)
            and internals.has_only_builtin_connect_listeners(self._pool.dispatch)
        )

    async def _handle_reset(self, checkout: Any) -> None:
        record: Record = checkout.connection.record
        was_reset = framework_checkouts.is_reset_due(checkout)
        await self._complete_checkin(record)
        if checkout.connection.get_status():  # a `checkin` listener has run a statement
            await checkout.connection.rollback()
            record.complete_checkin()
        if was_reset:
            record.revert_info(record.info_after_connect_event)

    async def _complete_checkin(self, record: Record) -> None:
        if record.fairy_ref is None:  # no listener runs, so no greenlet is needed
            record.complete_checkin()
        else:
            await maybe_await(self._run_blocking(record.complete_checkin))

    async def _close(self, connection: Any, close: Callable[[], Any]) -> None:
        record: Record = connection.record
        try:
            if record.dbapi_connection is not None:
                is_lost = framework_checkouts.is_lost(connection)
                await maybe_await(self._run_blocking(self._fire_close, record, is_lost))
        finally:
            record.dbapi_connection = None
            await close()

    def _fire_close(self, record: Record, is_lost: bool) -> None:
        framework_checkouts.allow_calls_during_close(record.proxy)
        record.finalize_callback.clear()
        record.complete_checkin()
        self.save_record_info(record)
        if is_lost:
            self._fire_invalidate(record)
        self._pool.dispatch.close(record.dbapi_connection, record)

    def _fire_invalidate(self, record: Record) -> None:
        """Report a dead connection that the pool found before SQLAlchemy could."""
        pool = self._pool
        error: Exception = exc.DisconnectionError("the connection was lost")
        if pool._pre_ping:
            try:  # it fails without I/O, and gives `handle_error` the driver's exception
                internals.ping_connection(pool._dialect, record.dbapi_connection)
            except Exception as ping_error:
                error = ping_error
        pool.dispatch.invalidate(record.dbapi_connection, record, error)

    def save_record_info(self, record: Record) -> None:
        if record.record_info:
            self._record_infos.append(record.record_info)


def _find_pin_reason(record: Record, connection: DriverConnection) -> str | None:
    if record.wrapper is not None:
        return "a do_connect listener's wrapper of the connection"
    backend_ids = {connection.backend, connection.announced_backend} - {None}
    values = *record.info.values(), *record.record_info.values()
    if {str(v) for v in values if type(v) in (int, str)} & {*map(str, backend_ids)}:
        return "the backend's process ID, which a connect listener stored in info"
    return None


def _mark_made_by_dialect(dialect: object, record: Any, args: object, kwargs: object) -> None:
    """The last `do_connect` listener runs only if no other has returned a connection."""
    if isinstance(record, Record):
        record.is_made_by_dialect = True


def _initialize_dialect(initialize: Callable[[Any], None], connection: Any) -> None:
    """A dialect queries the server on its first connection only, so no reset has to repeat that."""
    if not isinstance(record := internals.get_record(connection), Record):
        return initialize(connection)
    with framework_checkouts.exclude_from_setup(require_checkout(record.proxy)):
        return initialize(connection)
