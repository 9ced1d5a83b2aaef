"""SQLAlchemy's pool interface, over a `Pool`."""

import functools
import math
import sys
import time
from collections.abc import Mapping
from contextvars import ContextVar
from types import CoroutineType, FrameType
from typing import Any, Final, NoReturn, Self
from weakref import ref

import sqlalchemy.pool
from sqlalchemy import exc
from sqlalchemy.engine import Connection, make_url
from sqlalchemy.pool import AsyncAdaptedQueuePool, QueuePool

from poolwarden.adapter_api import (
    checkouts,
    framework_checkouts,
    multiplexing,
    operations,
    statistics,
)
from poolwarden.adapter_api.callsites import get_call_site
from poolwarden.adapter_api.checkouts import get_checkout, release
from poolwarden.adapter_api.extension import Procedure, run_sync
from poolwarden.adapter_api.on_demand_pools import OnDemandPool
from poolwarden.adapter_api.pools import (
    PoolRuntime,
    begin_acquire,
    get_lane,
    get_runtime,
    trim_idle,
    wait_for_shutdown,
)
from poolwarden.config import UNSET
from poolwarden.errors import ConnectFailed, DiagnosedError, PoolClosed
from poolwarden.sqlalchemy import internals, sessions
from poolwarden.sqlalchemy.async_adapters import CheckedWrapper
from poolwarden.sqlalchemy.connection_proxy import PooledConnectionProxy
from poolwarden.sqlalchemy.internals import (
    CONNECTION_INIT_CODE,
    ENGINE_CONNECT_CODE,
    RAW_CONNECTION_CODE,
    REVALIDATE_CODE,
    get_execution_options,
)
from poolwarden.sqlalchemy.record_factory import RecordFactory
from poolwarden.sqlalchemy.records import Record
from poolwarden.sqlalchemy.sessions import BOUND_SESSIONS, DatabaseState
from poolwarden.sqlalchemy.settings import UNLIMITED, ConnectTarget, build_pool_options, is_mock

_getframe, _new_object = sys._getframe, object.__new__
_MAX_CHECKOUT_ATTEMPTS: Final = 2  # as in QueuePool
_DISPOSE_TIMEOUT: Final = 5.0
_lane: Final[ContextVar[str | None]] = ContextVar("poolwarden_lane", default=None)


class lane(operations.LaneBlock[str | None]):
    """Checkouts made in the block or the function use this lane, on every engine that has lanes."""

    _selection_variable, _outer = _lane, ContextVar("outer_lane")

    def _build_selection(self) -> str:
        return self._name


class WardenPool(QueuePool):
    """Takes `QueuePool`'s arguments, and poolwarden's own options as `poolwarden={...}`."""

    _sqla_logger_namespace = "sqlalchemy.pool.impl.QueuePool"
    _get_runtime = staticmethod(get_runtime)

    def __new__(cls, creator: Any, *args: Any, **kwargs: Any) -> Any:
        dialect: Any = kwargs.get("dialect")
        if ConnectTarget.from_creator(creator).is_in_memory(dialect):
            # Each pooled connection would get a database of its own, so use SQLAlchemy's default.
            default_class = dialect.get_pool_class(make_url("sqlite://"))
        elif is_mock(creator) or is_mock(getattr(dialect, "dbapi", None)):
            default_class = AsyncAdaptedQueuePool if cls._is_asyncio else QueuePool
        else:
            return super().__new__(cls)
        names = kwargs.keys() & sqlalchemy.util.get_cls_kwargs(default_class)
        return default_class(creator, **{name: kwargs[name] for name in names})

    def __init__(
        self,
        creator: Any,
        pool_size: int = 5,
        max_overflow: int = 10,
        timeout: float = 30.0,
        use_lifo: bool = False,
        poolwarden: Mapping[str, Any] | None = None,
        **kw: Any,
    ) -> None:
        sqlalchemy.pool.Pool.__init__(self, creator, **kw)
        self._size, self._max_overflow, self._timeout = pool_size, max_overflow, timeout
        self._options = dict(poolwarden or {})
        # An overflow connection closes when it is released, unless idle_timeout is set.
        is_unbounded = pool_size <= 0 or "idle_timeout" in self._options
        self._max_idle_count = math.inf if is_unbounded else pool_size
        self.warden  # noqa: B018 - `create_engine` raises for an invalid option

    @functools.cached_property
    def warden(self) -> Any:
        """The underlying `Pool` or `AsyncPool`, for `snapshot()` and `diagnose()`."""
        target = ConnectTarget.from_creator(self._creator)
        options = build_pool_options(
            target, self._size, self._max_overflow, self._timeout, self._recycle, self._options
        )
        self._record_factory = records = RecordFactory(
            self, has_custom_creator=target.has_custom_creator, on_connect=options.get("on_connect")
        )
        name = self.logging_name or target.get_pool_name(self._dialect)
        factory = records.create_connection_factory(name, sized=options["max_size"] != UNLIMITED)
        return self._create_warden(factory, options | {"on_connect": records.on_connect})

    # `AsyncWardenPool` overrides these, and `_get_runtime`.

    def _create_warden(self, factory: Any, options: dict[str, Any]) -> Any:
        return OnDemandPool(factory, **options)

    def _run_procedure[T](self, procedure: Procedure[T]) -> T:
        return run_sync(procedure)

    def _can_wait(self) -> bool:
        return True

    def _find_caller(self, frame: Any) -> Any:
        """Skip `engine.connect()`, so the call site needs no stack walk (benchmark: checkout)."""
        frame = frame.f_back or frame
        return frame.f_back or frame if frame.f_code is ENGINE_CONNECT_CODE else frame

    # Checkout

    def connect(self) -> PooledConnectionProxy:
        frame = _getframe(1)
        connection_ref = lane_name = None
        if frame.f_code is RAW_CONNECTION_CODE:
            lane_name = get_execution_options(frame.f_locals["self"]).get("poolwarden_lane")
            frame = frame.f_back or frame
            if (code := frame.f_code) is CONNECTION_INIT_CODE or code is REVALIDATE_CODE:
                connection_ref = ref(frame.f_locals["self"])
                frame = self._find_caller(frame)
        try:
            state = sessions.find_state(self._creator) if BOUND_SESSIONS else None
            if state or self._pre_ping or self.dispatch.checkout:
                return self._acquire_and_prepare(frame, lane_name, connection_ref, state)
            return self._create_fairy(self._acquire(frame, lane_name), connection_ref)
        except DiagnosedError as error:
            self._raise_checkout_error(error, connection_ref() if connection_ref else None)

    def _acquire(self, frame: FrameType, lane_name: str | None) -> Any:
        """Return the proxy of a connection that SQLAlchemy has not invalidated or recycled."""
        site = get_call_site(frame)
        while True:
            lane = warden = self.warden
            runtime = self._get_runtime(warden)
            if lane_name is not None or (
                (lane_name := _lane.get()) is not None and warden.config.lanes
            ):
                lane = warden.lane(lane_name)
            proxy = begin_acquire(runtime, get_lane(lane), site, UNSET, UNSET, False)
            if type(proxy) is CoroutineType:
                try:
                    proxy = self._run_procedure(proxy)
                except PoolClosed:
                    if self.warden is warden:
                        raise
                    continue  # `dispose()` ran during the wait
            record = get_checkout(proxy).connection.record  # type: ignore[union-attr]
            if record.fairy_ref is not None:
                record.complete_checkin()
            proxy._pw_record = record  # the checkout stays pinned until `fairy_ref` is set
            if not record.is_stale(self):
                record.fresh = False
                return proxy
            checkouts.discard_connection(proxy, "lifetime")

    def _create_fairy(self, proxy: Any, connection_ref: object) -> PooledConnectionProxy:
        fairy = _new_object(PooledConnectionProxy)  # `__init__` would register a finalizer
        fairy._transaction_ended_at, fairy._is_committed = -1.0, False
        fairy._pool = self
        fairy._checkout_proxy = proxy
        fairy._connection_ref = connection_ref
        fairy._counter = 1
        fairy._connection_record = record = proxy._pw_record
        if record.adapter is None:
            fairy.dbapi_connection = proxy
        elif record.wrapper is None:
            fairy.dbapi_connection = record.adapter._pw_copy(proxy)
        else:
            fairy.dbapi_connection = CheckedWrapper(proxy, record.wrapper)
        fairy._echo = echo = self._should_log_debug()
        record.fairy_ref = ref(fairy)
        if echo:
            self.logger.debug("Connection %r checked out from pool", fairy.dbapi_connection)
        return fairy

    def _acquire_and_prepare(
        self,
        frame: FrameType,
        lane_name: str | None,
        connection_ref: Any,
        state: DatabaseState | None,
    ) -> PooledConnectionProxy:
        """Acquire, ping, replay and fire `checkout`. `DisconnectionError` causes a retry."""
        for _ in range(_MAX_CHECKOUT_ATTEMPTS):
            requested_at = time.time()
            kept = state and state.take_kept_checkout(connection_ref().engine)
            proxy = kept.proxy if kept else self._acquire(frame, lane_name)
            proxy._pw_pin_reason = "a ping or a checkout listener"
            fairy, record = self._create_fairy(proxy, connection_ref), proxy._pw_record
            dbapi_connection = fairy.dbapi_connection
            try:
                # A kept connection is not pinged: replacing it would lose its state in silence.
                if self._pre_ping and not kept and record.starttime < requested_at:
                    self._ping(fairy)
                with framework_checkouts.exclude_from_session_changes(proxy):
                    if state and not kept:
                        sessions.replay_settings(self, fairy, state.settings)
                    fairy._share_with_record(record)
                    self.dispatch.checkout(dbapi_connection, record, fairy)
                if record.dbapi_connection is not None:
                    record.dbapi_connection = record.get_shared_connection()
                proxy._pw_pin_reason = None
                return fairy
            except BaseException as error:
                fairy.dbapi_connection = dbapi_connection  # a listener may have cleared it
                if getattr(error, "invalidate_pool", False):
                    self._invalidate(fairy, error, _checkin=False)
                fairy.invalidate(error)
                if kept or not isinstance(error, exc.DisconnectionError):
                    raise
        raise exc.InvalidRequestError("This connection is closed")

    def _ping(self, fairy: PooledConnectionProxy) -> None:
        ping = functools.partial(internals.ping_connection, self._dialect, fairy.dbapi_connection)
        if not framework_checkouts.run_ping(fairy._checkout_proxy, ping):
            raise exc.InvalidatePoolError

    def _raise_checkout_error(
        self, error: DiagnosedError, connection: Connection | None
    ) -> NoReturn:
        """Raise the exception that QueuePool would, with the diagnosis as an attribute."""
        cause: Any = error.__cause__
        if not isinstance(error, ConnectFailed) or not isinstance(cause, Exception):
            raise operations.translate_error(exc.TimeoutError, error) from cause
        try:
            try:
                raise cause.with_traceback(None)  # every waiter raises this one object
            except Exception:
                if connection and isinstance(cause, connection.dialect.loaded_dbapi.Error):
                    internals.raise_connect_error(connection, cause)
                raise
        except Exception as raised:
            vars(raised)["diagnosis"] = error.diagnosis
            raise

    # Release

    def _do_return_conn(self, record: object) -> None:
        """`PooledConnectionProxy` calls `_release` instead, since it has the checkout."""

    def _close_connection(self, connection: Any, *, terminate: bool = False) -> None:
        proxy = connection.driver_connection if self._is_asyncio else connection
        if not getattr(getattr(proxy, "_pw_record", None), "is_closed_by_pool", False):
            super()._close_connection(connection, terminate=terminate)

    def _release(self, fairy: PooledConnectionProxy, record: Record) -> None:
        proxy = fairy._checkout_proxy
        if (checkout := get_checkout(proxy)) is None:
            return
        error = None
        if record.is_detached:
            pass  # there is no connection to close or to keep
        elif record.dbapi_connection is None:
            self._record_factory.save_record_info(record.attached_record or record)
            if not record.is_closed_by_pool:
                checkouts.discard_connection(proxy, "unclean")
                return
            checkouts.invalidate_connection(proxy)
            error = sys.exception()  # a cancellation, which may be repeated during the rollback
        elif checkout.dirty_flags and sessions.capture_state(self, fairy):
            return
        self._release_checkout(proxy, checkout, error)

    def _release_checkout(self, proxy: Any, checkout: Any, error: BaseException | None) -> None:
        runtime = checkout.context
        if procedure := release(proxy, error):
            if self._can_wait():
                self._run_procedure(procedure)
            else:
                framework_checkouts.reset_in_background(checkout, procedure)
        trim_idle(runtime, self._max_idle_count)

    # Disposal

    def dispose(self) -> None:
        """Close the idle connections now, and the others when they are released."""
        if (warden := vars(self).pop("warden", None)) is not None:
            runtime: PoolRuntime = self._get_runtime(warden)
            self._record_factory.retain_pool(self)
            runtime.begin_shutdown()
            if self._can_wait():
                self._run_procedure(wait_for_shutdown(runtime, _DISPOSE_TIMEOUT))
        self.logger.info("Pool disposed")

    def recreate(self) -> Self:
        self.logger.info("Pool recreating")
        return type(self)(
            self._creator,
            pool_size=self._size,
            max_overflow=self._max_overflow,
            timeout=self._timeout,
            poolwarden=self._options,
            pre_ping=self._pre_ping,
            recycle=self._recycle,
            echo=self.echo,
            logging_name=self._orig_logging_name,
            reset_on_return=self._reset_on_return,
            _dispatch=self.dispatch,
            dialect=self._dialect,
        )

    # Monitoring

    def size(self) -> int:
        return self._size

    def checkedout(self) -> int:
        """Count the checkouts, including the detached ones."""
        return multiplexing.count_holders(get_runtime(self.warden))

    def checkedin(self) -> int:
        runtime = get_runtime(self.warden)
        return max(statistics.count_open(runtime) - statistics.count_checked_out(runtime), 0)

    def overflow(self) -> int:
        return statistics.count_open(get_runtime(self.warden)) - self._size if self._size else 0
