"""Builds the connection factory that calls asyncpg's `connect`, `init` and `reset` callbacks."""

import asyncio
import functools
import logging
import math
import weakref
from dataclasses import replace
from time import monotonic
from typing import Any, Final

import asyncpg

from poolwarden.adapter_api import pools
from poolwarden.adapter_api.addresses import connect_through_asyncpg
from poolwarden.adapter_api.callbacks import run_reset_callback
from poolwarden.adapter_api.extension import (
    ConnectFailure,
    ConnectionFactory,
    classify_connect_error,
)
from poolwarden.adapter_api.operations import create_framework_factory, translate_error
from poolwarden.asyncpg import private
from poolwarden.asyncpg.proxies import PooledProxy
from poolwarden.errors import PoolClosed

_LOG_INTERVAL: Final = 10.0  # minimum seconds between two records with the same message
# Whether the session has state that the pool's reset would undo.
_HAS_SESSION_STATE_SQL: Final = """
    SELECT WHERE pg_catalog.current_setting('role') <> 'none'
        OR pg_catalog.pg_my_temp_schema() <> 0
        OR EXISTS (SELECT FROM pg_catalog.pg_prepared_statements WHERE from_sql)
        OR EXISTS (SELECT FROM pg_catalog.pg_settings WHERE source = 'session' AND name <> 'jit')
        OR NOT EXISTS (
            SELECT FROM pg_catalog.pg_stat_activity
            WHERE pid = pg_catalog.pg_backend_pid() AND usename = session_user
        )
"""


def find_reset_callback(arguments: private.Arguments) -> Any:
    """Return the `reset` argument, a call of an overridden `Connection.reset`, or None."""
    overrides_reset = any(
        getattr(arguments.connection_class, name) is not getattr(asyncpg.Connection, name)
        for name in ("reset", "get_reset_query")
    )
    return arguments.reset or ((lambda proxy: proxy.reset()) if overrides_reset else None)


def create_factory(
    pool: Any, name: str, arguments: private.Arguments, connect_tasks: set[Any]
) -> ConnectionFactory:
    """`connect_tasks` is kept equal to the tasks that are in `connect` or `init`."""
    pool_ref = weakref.ref(pool)  # the maintenance loop keeps the factory alive
    reset = find_reset_callback(arguments)
    private.wrap_connect(pool, connect_through_asyncpg)

    logged_message, logged_at = "", -math.inf

    def log_failure(pool: Any, message: str) -> None:
        nonlocal logged_message, logged_at
        if message != logged_message or monotonic() >= logged_at + _LOG_INTERVAL:
            logged_message, logged_at = message, monotonic()
            pools.get_runtime(pool._warden).log(logging.WARNING, f"error connecting: {message}")

    def handle_termination(raw: Any) -> None:
        """As asyncpg's pool does, restore `min_size` without waiting for a checkout."""
        if (pool := pool_ref()) is not None:
            pools.replace_lost_idle(pools.get_runtime(pool._warden))

    async def connect() -> Any:
        if (pool := pool_ref()) is None:
            raise PoolClosed("the pool was garbage collected")
        connect_tasks.add(task := asyncio.current_task())
        try:
            raw = await private.open_connection(pool)
        except Exception as error:
            log_failure(pool, classify_connect_error(error).message)
            raise
        finally:
            connect_tasks.discard(task)
        try:
            if arguments.has_connect_callbacks and await _has_session_state(raw):
                pools.require_custom_setup(pools.get_runtime(pool._warden))
        except BaseException:
            raw.terminate()
            raise
        raw.add_termination_listener(handle_termination)
        return raw

    # Under a custom reset even a user-defined setting from `init` lasts, and no view lists those.
    has_custom_setup = arguments.has_connect_callbacks and reset is not None
    return replace(
        create_framework_factory(connect, name, is_async=True, has_custom_setup=has_custom_setup),
        classify_connect_error=_classify_connect_error,
        can_multiplex=True,
        translate_error=functools.partial(translate_error, TimeoutError),
        proxy_base=PooledProxy,
        after_reset=functools.partial(run_reset_callback, callback=reset) if reset else None,
    )


async def _has_session_state(raw: Any) -> bool:
    try:
        return bool(await asyncpg.Connection.execute(raw, _HAS_SESSION_STATE_SQL) != "SELECT 0")
    except asyncpg.PostgresError:  # a server without these views
        return True


def _classify_connect_error(error: BaseException) -> ConnectFailure:
    """asyncpg has no default timeout, so a pool without connections must fail its waiters."""
    return replace(classify_connect_error(error), kind="rejected")
