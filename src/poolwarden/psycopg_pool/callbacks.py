"""Builds the connection factory that calls psycopg_pool's `configure` and `reset` callbacks."""

import functools
import logging
import weakref
from dataclasses import replace
from typing import Any

from psycopg.pq import TransactionStatus
from psycopg_pool import PoolTimeout

from poolwarden.adapter_api.addresses import connect_through_libpq
from poolwarden.adapter_api.callbacks import run_reset_callback
from poolwarden.adapter_api.checkouts import Checkout, get_checkout, get_status
from poolwarden.adapter_api.extension import (
    ConnectFailure,
    ConnectionFactory,
    classify_connect_error,
    maybe_await,
    redact_error,
    redact_sql,
    run_sync,
)
from poolwarden.adapter_api.operations import create_framework_factory, translate_error
from poolwarden.errors import PoolClosed, PoolError
from poolwarden.psycopg_pool import private
from poolwarden.psycopg_pool.connect_failures import ConnectFailureReporter
from poolwarden.psycopg_pool.proxies import AsyncProxy, BlockingProxy


class CallbackRunner:
    """Refers to the pool weakly, because the maintenance loop keeps this object alive."""

    def __init__(self, pool: Any, setup_callbacks: list[Any], reset: Any) -> None:
        self._pool_ref = weakref.ref(pool)
        self._is_async = pool._is_async
        self._setup_callbacks = [callback for callback in setup_callbacks if callback is not None]
        self._reset = reset
        self._failure_reporter = ConnectFailureReporter(self._pool_ref)

    def create_factory(self) -> ConnectionFactory:
        pool = self._get_pool()
        factory = create_framework_factory(
            self._connect if self._is_async else lambda: run_sync(self._connect()),
            pool.name,
            is_async=self._is_async,
            # Any other `connect` may run SQL that a session reset would undo.
            has_custom_setup=not _is_defined_by_psycopg(pool.connection_class.connect),
        )
        return replace(
            factory,
            classify_connect_error=self._classify_connect_error,
            can_multiplex=True,
            translate_error=functools.partial(translate_error, PoolTimeout),
            sized=pool._has_explicit_max_size(),
            leak_remedy=pool._leak_remedy,
            proxy_base=AsyncProxy if self._is_async else BlockingProxy,
            after_reset=self._after_reset if self._reset else None,
        )

    def create_on_connect(self) -> Any:
        if not self._setup_callbacks:
            return None
        return self._configure if self._is_async else lambda proxy: run_sync(self._configure(proxy))

    def _get_pool(self) -> Any:
        if (pool := self._pool_ref()) is None:
            raise PoolClosed("the pool was garbage collected")
        return pool

    async def _connect(self) -> Any:
        pool = self._get_pool()
        conninfo = await maybe_await(private.resolve_conninfo(pool))
        kwargs = await maybe_await(private.resolve_kwargs(pool))
        if (password := pool._warden.config.password) is not None:
            password = await maybe_await(password()) if callable(password) else password
            kwargs = {**kwargs, "password": password}
        raw = await connect_through_libpq(pool.connection_class.connect, conninfo, **kwargs)
        raw._pool = None  # suppresses psycopg's ResourceWarning for a connection open at exit
        return raw

    async def _configure(self, proxy: Any) -> None:
        try:
            for callback in self._setup_callbacks:
                await maybe_await(callback(proxy))
        except Exception as error:
            vars(error)["_pw_log_message"] = describe_callback_error(proxy, error)
            raise

    def _classify_connect_error(self, error: BaseException) -> ConnectFailure:
        failure = classify_connect_error(error)
        if isinstance(error, Exception):
            self._failure_reporter.record_failure(
                vars(error).get("_pw_log_message", failure.message)
            )
        pool = self._pool_ref()
        if failure.kind == "unreachable" and pool is not None and not pool._waits_for_server():
            return replace(failure, kind="rejected")
        return failure

    async def _after_reset(self, checkout: Checkout) -> None:
        async def call_reset(proxy: Any) -> None:
            try:
                await maybe_await(self._reset(proxy))
                if get_status(proxy):
                    raise PoolError(f"it left the transaction status {get_status_name(proxy)}")
            except Exception as error:
                reason = describe_callback_error(proxy, error)
                checkout.context.log(
                    logging.WARNING, f"discarding a connection, because reset failed: {reason}"
                )
                raise

        await run_reset_callback(checkout, call_reset)


def get_status_name(proxy: Any) -> str:
    """Return libpq's name for the transaction status, which psycopg_pool's log records use."""
    return TransactionStatus(proxy.info.transaction_status).name


def describe_callback_error(proxy: Any, error: Exception) -> str:
    """Describe an error of `configure`, `check` or `reset`, without the values in its SQL."""
    description = str(error) if isinstance(error, PoolError) else redact_error(error)
    if (checkout := get_checkout(proxy)) is not None and checkout.statement:
        description += f" (last statement: {redact_sql(checkout.statement)})"
    return description


def _is_defined_by_psycopg(method: Any) -> bool:
    """The wrappers that instrumentation installs forward `__globals__` to the original function."""
    module_name: str = getattr(method, "__globals__", {}).get("__name__", "")
    return module_name.startswith("psycopg.")
