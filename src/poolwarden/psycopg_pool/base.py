"""psycopg_pool's methods, written once as coroutines that the blocking and async pools both run."""

import contextlib
import logging
from asyncio import CancelledError
from collections.abc import Callable
from time import monotonic
from types import CoroutineType, FrameType
from typing import Any, ClassVar, Final, Generic, Self, TypeVar

import psycopg_pool
from psycopg_pool import PoolClosed, PoolTimeout, TooManyRequests

from poolwarden import errors
from poolwarden.adapter_api import checkouts, pools
from poolwarden.adapter_api.callsites import CallSite
from poolwarden.adapter_api.checkouts import Status, get_status, release_proxy
from poolwarden.adapter_api.extension import MemberKind, Procedure, guard_method, maybe_await
from poolwarden.adapter_api.operations import DEFAULTS, translate_error
from poolwarden.adapter_api.pools import PoolRuntime, begin_acquire, get_lane, get_runtime
from poolwarden.adapter_api.statistics import count_waiters
from poolwarden.config import UNSET, convert_none_to_inf, parse_timeout
from poolwarden.psycopg_pool import private
from poolwarden.psycopg_pool.callbacks import (
    CallbackRunner,
    describe_callback_error,
    get_status_name,
)
from poolwarden.psycopg_pool.options import (
    OPTION_NAMES,
    UNLIMITED_SIZE,
    translate_timeout,
    translate_value,
    validate_callbacks,
    validate_size_types,
)
from poolwarden.psycopg_pool.proxies import PooledProxy
from poolwarden.psycopg_pool.stats import StatsCollector
from poolwarden.snapshot import Snapshot

C = TypeVar("C")

_DEFAULT_MAX_IDLE: Final = 600.0
# Seconds before the next attempt after a failed `check`. The first retry has no delay.
_INITIAL_CHECK_DELAY: Final = 0.05
_MAX_CHECK_DELAY: Final = 1.0
_STOCK_CHECKS: Final = (
    psycopg_pool.ConnectionPool.check_connection,
    psycopg_pool.AsyncConnectionPool.check_connection,
)


class PoolAdapter(Generic[C], private.BasePool):  # noqa: UP046 (psycopg_pool's order of bases)
    """Inherits only psycopg_pool's types, attributes and argument validation."""

    # A lane is another instance that shares `__dict__` with the pool, and differs only in these.
    __slots__ = ("_borrower", "_root")
    _borrower: Any
    _root: object

    _is_async: ClassVar[bool]
    _warden_class: ClassVar[Any]
    _default_connection_class: ClassVar[Any]
    _keeps_connections: ClassVar[bool] = True
    _leak_remedy: ClassVar[str | None] = None

    def __init__(
        self,
        conninfo: str | Callable[[], Any] = "",
        *,
        connection_class: type[C] | None = None,
        kwargs: dict[str, Any] | Callable[[], Any] | None = None,
        min_size: int | None = None,
        max_size: int | None = None,
        open: bool | None = None,
        configure: Callable[[C], object] | None = None,
        check: Callable[[C], object] | None = None,
        reset: Callable[[C], object] | None = None,
        name: str | None = None,
        close_returns: bool = False,
        timeout: float = 30.0,
        max_waiting: int = 0,
        max_lifetime: float = 3600.0,
        max_idle: float = _DEFAULT_MAX_IDLE,
        reconnect_timeout: float = 300.0,
        reconnect_failed: Callable[[Any], object] | None = None,
        num_workers: int = 3,
        **options: Any,
    ) -> None:
        """Take psycopg_pool's arguments, and any option of `poolwarden.Pool`."""
        if "idle_timeout" in options and max_idle != _DEFAULT_MAX_IDLE:
            raise ValueError("max_idle and idle_timeout are the same setting; pass only one")
        on_connect = options.pop("on_connect", None)
        validate_callbacks(
            is_async=self._is_async,
            configure=configure,
            check=check,
            reset=reset,
            on_connect=on_connect,
        )
        validate_size_types(min_size, max_size)
        private.initialize_pool(
            self,
            min_size=(4 if self._keeps_connections else 0) if min_size is None else min_size,
            max_size=max_size,
            name=name,
            close_returns=close_returns and self._keeps_connections,
            timeout=timeout,
            max_waiting=max_waiting,
            max_lifetime=max_lifetime,
            max_idle=options.pop("idle_timeout", max_idle),
            reconnect_timeout=reconnect_timeout,
            reconnect_failed=reconnect_failed,
            num_workers=num_workers,
        )
        self.conninfo: Any = conninfo
        self.kwargs: Any = kwargs
        self.connection_class: Any = connection_class or self._default_connection_class
        # The stock check restores `autocommit` itself, so on the driver's connection it avoids
        # the cleanup that an assignment through the proxy would cost.
        self._check: Any = (
            guard_method(check, MemberKind.PERFORMS_IO)
            if check and check in _STOCK_CHECKS
            else check
        )
        self._reset: Any = reset
        self._stats_collector = StatsCollector()
        callback_runner = CallbackRunner(self, [configure, on_connect], reset)
        self._warden = self._borrower = self._warden_class(
            callback_runner.create_factory(),
            **{**DEFAULTS, **self._build_options(), **options},
            on_connect=callback_runner.create_on_connect(),
        )
        self._adopt_overridden_options()
        if open or open is None:
            self._start()

    def lane(self, name: str) -> Self:
        """Return a view of this pool whose checkouts use the lane `name`."""
        view = object.__new__(type(self))
        view.__dict__, view._root, view._borrower = self.__dict__, self, self._warden.lane(name)
        return view

    def evict_connections(self) -> None:
        """`drain`, from any thread."""
        self._warden.evict_connections()

    async def _check_health(self, site: CallSite, timeout: float) -> bool:
        return not self.closed and await pools.check_health(
            self._get_runtime(), get_lane(self._borrower), site, timeout
        )

    def snapshot(self) -> Snapshot:
        """Return the sizes, the holders and the counters."""
        snapshot: Snapshot = self._warden.snapshot()
        return snapshot

    def get_stats(self) -> dict[str, int]:
        return self._read_stats(pop=False)

    def pop_stats(self) -> dict[str, int]:
        return self._read_stats(pop=True)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in OPTION_NAMES and "_warden" in self.__dict__:
            option = {OPTION_NAMES[name]: translate_value(name, value)}
            pools.update_config(get_runtime(self._warden), **option)
        super().__setattr__(name, value)

    def __del__(self) -> None:
        """There are no workers to stop, and the underlying pool shuts down when it is dropped."""

    # Settings

    def _build_options(self) -> dict[str, Any]:
        options = {
            option: translate_value(attribute, getattr(self, attribute))
            for attribute, option in OPTION_NAMES.items()
        }
        if not self._keeps_connections:
            options["idle_timeout"] = 1.0  # closes a connection opened for a cancelled waiter
        return options | {"min_size": self.min_size, "max_size": self.max_size or UNLIMITED_SIZE}

    def _adopt_overridden_options(self) -> None:
        """`poolwarden run` may have overridden the arguments, and the attributes must show that."""
        config, requested = self._warden.config, self._build_options()
        if (config.min_size, config.max_size) != (requested["min_size"], requested["max_size"]):
            private.set_sizes(self, config.min_size, config.max_size)
        for attribute, option in OPTION_NAMES.items():
            if (value := getattr(config, option)) != requested[option] and value is not None:
                vars(self)[attribute] = value

    def _resize(self, min_size: int, max_size: int | None) -> None:
        validate_size_types(min_size, max_size)
        previous_sizes = self.min_size, self.max_size
        private.set_sizes(self, min_size, max_size)
        try:
            self._warden.resize(min_size=self.min_size, max_size=self.max_size or UNLIMITED_SIZE)
        except ValueError:  # as when the lanes reserve more than `max_size`
            private.set_sizes(self, *previous_sizes)
            raise

    def _read_stats(self, *, pop: bool) -> dict[str, int]:
        runtime, snapshot = get_runtime(self._warden), self.snapshot()
        return self._stats_collector.read_counters(runtime, pop=pop) | {
            "pool_min": self.min_size,
            "pool_max": self.max_size,
            "pool_size": snapshot.total + snapshot.opening,
            "pool_available": snapshot.idle,
            "requests_waiting": count_waiters(runtime),
        }

    def _has_explicit_max_size(self) -> bool:
        return self.max_size != 0

    def _waits_for_server(self) -> bool:
        """Return whether a request keeps waiting after a failed connection attempt."""
        return self._keeps_connections

    # Checkout and return

    def _get_runtime(self) -> PoolRuntime:
        return get_runtime(self._warden)

    def _acquire(self, runtime: PoolRuntime, site: CallSite, timeout: float | None) -> Any:
        """Return a connection proxy or, if it needs any waiting, a coroutine that returns one."""
        if self.closed:
            private.require_open(self)
        wait_timeout = UNSET if timeout is None else translate_timeout(timeout)
        result = begin_acquire(runtime, get_lane(self._borrower), site, wait_timeout, UNSET, False)
        if type(result) is CoroutineType or self._check or self._reset:
            return self._finish_acquire(runtime, site, wait_timeout, result)
        result._pool = self
        return result

    async def _finish_acquire(
        self, runtime: PoolRuntime, site: CallSite, timeout: Any, result: Any
    ) -> Any:
        lane, delay = get_lane(self._borrower), 0.0
        deadline = monotonic() + convert_none_to_inf(
            lane.timeout if timeout is UNSET else parse_timeout("timeout", timeout, zero=True)
        )
        while True:
            proxy = await self._wait_for_proxy(runtime, result)
            proxy._pool = self
            if self._reset:  # only a dirty checkout reaches `after_reset`
                checkouts.mark_dirty(proxy, checkouts.NEEDS_CLEANUP)
            if not self._check or (failure := await self._run_check(runtime, proxy)) is None:
                return proxy
            remaining_time = deadline - monotonic()
            await runtime.sleep(max(min(delay, remaining_time), 0))
            if remaining_time <= delay:
                error = PoolTimeout(f"no connection of pool {self.name!r} passed check in time")
                error.diagnosis = await pools.diagnose(runtime)  # type: ignore[attr-defined]
                raise error from failure
            self._stats_collector.increment(runtime, "internal_checkouts")
            timeout = translate_timeout(remaining_time - delay)
            delay = min(delay * 2 or _INITIAL_CHECK_DELAY, _MAX_CHECK_DELAY)
            result = pools.acquire_proxy(runtime, lane, site, timeout, UNSET, entered=False)

    async def _wait_for_proxy(self, runtime: PoolRuntime, result: Any) -> Any:
        """Await `result`, and translate its errors and its wait into psycopg_pool's terms."""
        if type(result) is not CoroutineType:
            return result
        # A null pool's request that waits only for its own new connection is not queued.
        is_queued = self._keeps_connections or not pools.can_serve_without_queueing(
            runtime, get_lane(self._borrower)
        )
        started_at = monotonic()
        try:
            proxy = await result
        except errors.PoolClosed as error:
            raise PoolClosed(str(error)) from None
        except errors.DiagnosedError as error:
            if error.early:
                self._stats_collector.increment(runtime, "not_queued")
                raise translate_error(TooManyRequests, error) from error.__cause__
            self._add_wait_time(runtime, monotonic() - started_at)
            raise translate_error(PoolTimeout, error) from error.__cause__
        except CancelledError:
            # A null pool may have kept or opened a connection for this request alone.
            if not self._keeps_connections and not count_waiters(runtime):
                runtime.evict_connections()
            raise
        if not is_queued:
            self._exclude_wait(runtime, started_at)
        return proxy

    def _exclude_wait(self, runtime: PoolRuntime, started_at: float) -> None:
        """Remove a served request from `requests_queued` and `requests_wait_ms`."""
        self._stats_collector.increment(runtime, "not_queued")
        self._add_wait_time(runtime, started_at - monotonic())

    def _add_wait_time(self, runtime: PoolRuntime, seconds: float) -> None:
        self._stats_collector.increment(runtime, "wait_ms", round(seconds * 1000))

    async def _run_check(self, runtime: PoolRuntime, proxy: Any) -> Exception | None:
        """Call `check`. If it raises, discard the connection and return the exception."""
        try:
            await maybe_await(self._check(proxy))
        except Exception as error:
            reason = describe_callback_error(proxy, error)
            runtime.log(logging.INFO, f"discarding a connection that failed check: {reason}")
            checkouts.discard_connection(proxy, "lost")
            return error
        except BaseException:
            checkouts.discard_connection(proxy, "unclean")
            raise
        return None

    def _release(self, proxy: Any, caller: FrameType) -> Procedure[None] | None:
        """Return the procedure that resets the connection, if it needs one."""
        owner = getattr(proxy, "_pool", None)
        if owner is not self and getattr(owner, "_warden", None) is not self._warden:
            if isinstance(proxy, PooledProxy) and checkouts.is_released(proxy):
                return None
            origin = f"the pool {owner.name!r}" if owner else "no pool"
            raise ValueError(f"can't return connection to pool {self.name!r}: it is from {origin}")
        if status := get_status(proxy):
            self._report_unclean_return(proxy, status)
        if not self._keeps_connections and not count_waiters(get_runtime(self._warden)):
            checkouts.evict_on_release(proxy, "idle")
        proxy._pool = None  # a returned proxy must not keep the pool alive
        return release_proxy(proxy, caller)

    def _report_unclean_return(self, proxy: Any, status: Status) -> None:
        runtime, site = get_runtime(self._warden), checkouts.require_checkout(proxy).site
        if status >= Status.BUSY:
            self._stats_collector.increment(runtime, "returns_bad")
            self._stats_collector.increment(runtime, "returns_lost", status is Status.LOST)
            action = "discarding"
        elif proxy._pw_entered:  # `connection()` rolls back on an exception, which is normal
            return
        else:
            action = "rolling back"
        status_name = "BAD" if status is Status.LOST else get_status_name(proxy)
        origin = f", checked out by {site.origin}" if site else ""
        runtime.log(
            logging.WARNING, f"{action} a connection returned in status {status_name}{origin}"
        )

    # Opening and closing

    def _start(self) -> None:
        private.mark_open(self)
        with contextlib.suppress(RuntimeError):  # without an event loop, the first use starts it
            pools.start_pool(self._get_runtime())

    async def _wait_until_ready(self, site: CallSite, timeout: float) -> None:
        private.require_open(self)
        runtime = self._get_runtime()
        deadline = monotonic() + convert_none_to_inf(translate_timeout(timeout))
        pools.retry_connect(runtime)
        while True:
            try:
                remaining_time = translate_timeout(deadline - monotonic())
                await runtime.open(remaining_time)
                if not self._keeps_connections:
                    await self._open_test_connection(runtime, site, remaining_time)
                return
            except errors.PoolClosed as error:
                raise PoolClosed(str(error)) from None
            except errors.DiagnosedError as error:
                # A rejection is retried: programs wait here until their database or role exists.
                if monotonic() >= deadline:
                    await self._shut_down(0)
                    raise translate_error(PoolTimeout, error) from error.__cause__

    async def _open_test_connection(
        self, runtime: PoolRuntime, site: CallSite, timeout: float | None
    ) -> None:
        started_at, lane = monotonic(), get_lane(self._borrower)
        try:
            proxy = await pools.acquire_proxy(runtime, lane, site, timeout, UNSET, entered=False)
        finally:
            self._stats_collector.increment(runtime, "internal_checkouts")
        self._exclude_wait(runtime, started_at)
        checkouts.discard_connection(proxy, "idle")

    async def _shut_down(self, timeout: float) -> None:
        """Checked-out connections stay open until they are returned."""
        if self.closed:
            return
        private.mark_closed(self)
        runtime = self._get_runtime()
        runtime.begin_shutdown()
        await pools.wait_for_shutdown(runtime, convert_none_to_inf(translate_timeout(timeout)))

    # Maintenance on request

    async def _check_idle(self, check_connection: Callable[[Any], Any], site: CallSite) -> None:
        runtime = self._get_runtime()
        pools.retry_connect(runtime)
        await pools.validate_idle(runtime)
        if check_connection in _STOCK_CHECKS:  # the validation was the same round trip
            return
        proxies = pools.acquire_idle(runtime, site)
        self._stats_collector.increment(runtime, "internal_checkouts", len(proxies))
        try:
            for proxy in proxies:
                try:
                    await maybe_await(check_connection(proxy))
                except Exception as error:
                    reason = describe_callback_error(proxy, error)
                    runtime.log(logging.WARNING, f"discarding a broken connection: {reason}")
                    checkouts.discard_connection(proxy, "lost")
                await maybe_await(checkouts.release(proxy, None))
        except BaseException as error:
            for proxy in proxies:
                await maybe_await(checkouts.release(proxy, error))
            raise
