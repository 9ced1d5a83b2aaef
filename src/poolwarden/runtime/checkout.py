"""The ways to borrow, written once for both runtimes."""

from sys import exception
from time import monotonic
from types import CoroutineType, FrameType
from typing import Any, Literal
from weakref import ref

from poolwarden.callsites.resolver import CallSite
from poolwarden.config import UNSET, Duration, Unset, parse_timeout
from poolwarden.connections.checkout import Checkout
from poolwarden.connections.coroutines import Procedure, maybe_await
from poolwarden.connections.driver_connection import Isolation
from poolwarden.connections.entry import PoolEntry
from poolwarden.connections.flags import INTERCEPTED
from poolwarden.core.lanes import LaneState
from poolwarden.core.slots import IN_USE
from poolwarden.errors import SessionStatementError, TransactionError
from poolwarden.proxies import transactions
from poolwarden.proxies.base import ConnectionProxy
from poolwarden.proxies.interception import run_intercepted
from poolwarden.proxies.rerouting import run_in_section
from poolwarden.runtime.base import CheckoutToken, PoolRuntime
from poolwarden.runtime.checkout_hook import run_on_checkout
from poolwarden.sql.effects import SESSION_SCOPED

type Operation = Literal["query", "query_one", "execute"]


def resolve_timeouts(
    lane: LaneState, timeout: Duration | Unset, statement_timeout: Duration | Unset
) -> tuple[float | None, float | Unset | None]:
    return (
        lane.timeout if timeout is UNSET else parse_timeout("timeout", timeout, zero=True),
        lane.statement_timeout
        if statement_timeout is UNSET
        else parse_timeout("statement_timeout", statement_timeout),
    )


def begin_acquire(
    runtime: PoolRuntime,
    lane: LaneState,
    site: CallSite,
    timeout: Duration | Unset,
    statement_timeout: Duration | Unset,
    entered: bool,
) -> Any:
    """Return a proxy if that needs no waiting, or else a procedure that returns one."""
    wait, requested = lane.timeout, lane.statement_timeout
    if timeout is not UNSET or statement_timeout is not UNSET:
        wait, requested = resolve_timeouts(lane, timeout, statement_timeout)
    proxy = runtime.proxy_class()
    try:
        proxy_ref = ref(proxy, runtime.wake_maintenance)
        with runtime.lock:
            entry = runtime.state_machine.try_acquire_slot(
                lane, monotonic(), site, runtime.get_current_owner(), proxy_ref
            )
        if entry is not None and type(proxy) is entry.proxy_class:
            connection = entry.connection
            if connection.timeout_override is requested and not connection.poll(0):
                proxy._pw_raw = connection.outer
                proxy._pw_entered = entered
                proxy._pw_checkout = entry.checkout
                return proxy
        return _wait_for_proxy(runtime, lane, site, proxy, wait, requested, entry, entered)
    except BaseException as error:
        runtime.abort_checkout(proxy, error)
        raise


async def _wait_for_proxy(
    runtime: PoolRuntime,
    lane: LaneState,
    site: CallSite,
    proxy: ConnectionProxy,
    wait: float | None,
    requested: float | Unset | None,
    entry: PoolEntry | None,
    entered: bool,
    *,
    defers_hook: bool = False,
) -> ConnectionProxy:
    """With `defers_hook`, behind a pooler the caller runs on_checkout, after its BEGIN."""
    try:
        entry = await runtime.checkout(lane, site, proxy, wait, requested, entry)
        proxy = bind_proxy(proxy, entry.checkout, entered=entered)
        hook = runtime.on_checkout
        if hook is not None and not (defers_hook and entry.server.behind_pooler):
            await run_on_checkout(hook, proxy)
        return proxy
    except BaseException as error:
        runtime.abort_checkout(proxy, error)
        raise


def _acquire_deferring_hook(
    runtime: PoolRuntime,
    lane: LaneState,
    site: CallSite,
    timeout: Duration | Unset,
    statement_timeout: Duration | Unset,
) -> Procedure[ConnectionProxy]:
    token: Any = CheckoutToken()
    wait, requested = resolve_timeouts(lane, timeout, statement_timeout)
    return _wait_for_proxy(
        runtime, lane, site, token, wait, requested, None, True, defers_hook=True
    )


async def acquire_proxy(
    runtime: PoolRuntime,
    lane: LaneState,
    site: CallSite,
    timeout: Duration | Unset,
    statement_timeout: Duration | Unset,
    *,
    entered: bool,
) -> ConnectionProxy:
    result = begin_acquire(runtime, lane, site, timeout, statement_timeout, entered)
    proxy: ConnectionProxy = await result if type(result) is CoroutineType else result
    return proxy


def bind_proxy(proxy: Any, checkout: Checkout, *, entered: bool) -> ConnectionProxy:
    """The checkout refers to `proxy` from the start, so it is made before its class is known."""
    bound: ConnectionProxy = proxy
    if type(proxy) is not checkout.entry.proxy_class:
        bound = checkout.entry.proxy_class()
        checkout.proxy_ref = ref(bound, checkout.context.wake_maintenance)
    bound._pw_raw = checkout.connection.outer
    bound._pw_entered = entered
    bound._pw_checkout = checkout
    return bound


def release_proxy(conn: Any, caller: FrameType) -> Procedure[None] | None:
    """End a manual checkout. Return the reset procedure, if the connection needs one."""
    try:
        checkout = conn._pw_checkout
    except AttributeError:
        raise TypeError(
            f"release() takes what acquire() gave, not a {type(conn).__name__}"
        ) from None
    if checkout is None or (site := checkout.site) is None:
        return None
    point = site.origin
    if point.needs_walk and point is site.frames[0] and point.code is caller.f_code:
        point.cache_as_call_site()  # the function that acquired it releases it
    procedure: Procedure[None] | None = conn._pw_release(exception())
    return procedure


async def run_one_statement(
    pool: object,
    runtime: PoolRuntime,
    lane: LaneState,
    site: CallSite,
    operation: Operation,
    sql: Any,
    params: Any,
) -> Any:
    """`pool` is only kept alive, since a pool that nothing refers to shuts down."""
    if runtime.on_checkout is not None:
        return await _run_one_statement_with_hook(runtime, lane, site, operation, sql, params)
    token, is_released = CheckoutToken(), False
    try:
        with runtime.lock:
            entry = runtime.state_machine.try_acquire_slot(
                lane,
                monotonic(),
                site,
                runtime.get_current_owner(),
                ref(token, runtime.wake_maintenance),
            )
        requested = lane.statement_timeout
        if (
            entry is None
            or entry.connection.poll(0)
            or entry.connection.timeout_override is not requested
        ):
            entry = await runtime.checkout(lane, site, token, lane.timeout, requested, entry)
        checkout, connection, failure = entry.checkout, entry.connection, None
        checkout.sql_since = started = monotonic()
        checkout.active_call_count += 1
        if entry.state is not IN_USE and not checkout.aborted:  # close() has reclaimed it
            checkout.active_call_count -= 1
            raise runtime.build_closed_error()
        try:
            if checkout.record_statement(sql) & (SESSION_SCOPED | INTERCEPTED):
                result = await _run_intercepted_statement(checkout, operation, sql, params)
            else:
                result = getattr(connection, operation)(sql, params)
                if connection.is_async:
                    result = await result
        except BaseException as error:
            failure = error
            checkout.record_call_error(started, error)
            raise
        else:
            checkout.record_call_end(started)
        finally:
            checkout.active_call_count -= 1
            procedure, failure = runtime.release_checkout(checkout, failure), None
            if procedure:
                await procedure
            is_released = True
    except BaseException as error:
        if not is_released:
            runtime.abort_checkout(token, error)
        raise
    return result


async def _run_one_statement_with_hook(
    runtime: PoolRuntime,
    lane: LaneState,
    site: CallSite,
    operation: Operation,
    sql: Any,
    params: Any,
) -> Any:
    transaction = Transaction((runtime, lane, site, UNSET, UNSET), None, False)
    proxy = await _acquire_deferring_hook(runtime, lane, site, UNSET, UNSET)
    checkout = proxy._pw_require_checkout()
    if is_enclosed := checkout.server.behind_pooler:
        await transaction._begin_on(proxy)

    results = []

    async def run_statement() -> None:
        checkout.record_statement(sql)
        results.append(await _run_intercepted_statement(checkout, operation, sql, params))

    def end_checkout(error: BaseException | None) -> Procedure[None] | None:
        return transaction._end(error) if is_enclosed else proxy._pw_release(error)

    try:
        await run_in_section(
            checkout, lambda: transactions.run_timed(checkout, run_statement()), attach=True
        )
    except BaseException as error:
        await maybe_await(end_checkout(error))
        raise
    await maybe_await(end_checkout(None))
    return results[0]


async def _run_intercepted_statement(
    checkout: Checkout, operation: Operation, sql: Any, params: Any
) -> Any:
    connection = checkout.connection
    effects = checkout.server.classifier[checkout.statement or ""]
    if effects & SESSION_SCOPED:
        if checkout.context.state_machine.config.on_checkout is None:  # the session is unchanged
            checkout.clear_state()
        raise SessionStatementError(
            f"{operation}() returns the connection at once, which would undo this statement. "
            "Run it inside `with pool.acquire() as conn:`, or in on_connect"
        )

    async def call() -> Any:
        result = getattr(connection, operation)(sql, params)
        return await result if connection.is_async else result

    return await run_intercepted(checkout, effects, call, (params,))


class Transaction:
    """A checkout with one transaction around it."""

    __slots__ = ("_arguments", "_isolation", "_proxy", "_read_only")

    def __init__(
        self,
        arguments: tuple[PoolRuntime, LaneState, CallSite, Duration | Unset, Duration | Unset],
        isolation: Isolation | None,
        read_only: bool,
    ) -> None:
        self._arguments = arguments
        self._isolation = (
            None if isolation is None else transactions.parse_isolation_level(isolation)
        )
        self._read_only = read_only
        self._proxy: ConnectionProxy | None = None

    async def _begin(self) -> Any:
        if self._proxy is not None:
            raise TransactionError("this transaction is open already; call transaction() again")
        if self._arguments[0].on_checkout is None:
            return await self._begin_on(await acquire_proxy(*self._arguments, entered=True))
        return await self._begin_on(await _acquire_deferring_hook(*self._arguments))

    async def _begin_on(self, proxy: ConnectionProxy) -> Any:
        try:
            checkout = proxy._pw_require_checkout()
            sql = checkout.dialect.build_begin(self._isolation, read_only=self._read_only)
            await transactions.begin(sql, checkout)
            hook = self._arguments[0].on_checkout
            if hook is not None and checkout.server.behind_pooler:
                await run_on_checkout(hook, proxy)
            self._proxy = proxy
        except BaseException as error:
            if procedure := proxy._pw_release(error):
                await procedure
            raise
        return proxy

    async def _end(self, error: BaseException | None) -> None:
        proxy, self._proxy = self._proxy, None
        assert proxy is not None
        try:
            if error is None:
                if (checkout := proxy._pw_checkout) is None:
                    raise TransactionError(
                        "the transaction was not committed: its connection was released, or the "
                        "pool closed, before the block ended"
                    )
                await transactions.commit(checkout)
        except BaseException as failure:
            error = failure
            raise
        finally:
            procedure, error = proxy._pw_release(error), None
            if procedure:
                await procedure
