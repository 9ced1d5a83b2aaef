"""Builds a PostgreSQL pool from Django's settings."""

import inspect
from types import CoroutineType
from typing import Any, Final, NamedTuple

import psycopg
import psycopg_pool
from psycopg import sql

from poolwarden.adapter_api.callsites import CallSite
from poolwarden.adapter_api.extension import run_sync
from poolwarden.adapter_api.pools import PoolRuntime, get_runtime, has_connected
from poolwarden.config import DEFAULT_LANE
from poolwarden.django.pool_registry import (
    LEAK_REMEDY,
    ConnectionSettings,
    build_unpooled_defaults,
    read_pool_options,
)
from poolwarden.psycopg_pool import ConnectionPool

_STOCK_OPTIONS: Final = inspect.signature(psycopg_pool.ConnectionPool).parameters.keys()
_RESERVED_OPTIONS: Final = ("conninfo", "kwargs", "open")


class SessionSettings(NamedTuple):
    time_zone: str | None
    role: str | None
    isolation_level: int | None

    def apply_to(self, connection: Any) -> None:
        # With literals instead of parameters, a session reset replays these in its own round trip.
        if self.time_zone and connection.info.parameter_status("TimeZone") != self.time_zone:
            connection.execute(sql.SQL("SET TIME ZONE {}").format(self.time_zone))
        if self.role:
            connection.execute(sql.SQL("SET ROLE {}").format(self.role))
        if self.isolation_level is not None:
            connection.isolation_level = self.isolation_level


class PostgresqlPool(ConnectionPool[psycopg.Connection[Any]]):
    alias: str
    connection_settings: ConnectionSettings
    _leak_remedy = LEAK_REMEDY

    @property
    def is_shut_down(self) -> bool:
        """Unlike `closed`, this is false before the pool is opened."""
        return bool(self._warden.closed)

    def get_runtime(self) -> PoolRuntime:
        return get_runtime(self._warden)

    def acquire_connection(self, lane: str, site: CallSite, parameters: dict[str, Any]) -> Any:
        if "password" in parameters:
            self.kwargs["password"] = parameters["password"]
        try:
            if self.closed:
                self.open()
            pool = self if lane == DEFAULT_LANE else self.lane(lane)
            result = pool._acquire(get_runtime(self._warden), site, None)
            return run_sync(result) if type(result) is CoroutineType else result
        except psycopg_pool.PoolClosed:
            return None

    def _waits_for_server(self) -> bool:
        """A command that cannot reach the database fails at once, as it does without a pool."""
        return has_connected(self._get_runtime())


class _UnsizedPool(PostgresqlPool):
    def _has_explicit_max_size(self) -> bool:
        return False


def create_pool(
    alias: str,
    settings_dict: dict[str, Any],
    settings: ConnectionSettings,
    parameters: dict[str, Any],
) -> PostgresqlPool:
    options = {"name": alias, **read_pool_options(settings_dict)}
    for name in _RESERVED_OPTIONS:
        if name in options:
            raise ValueError(f"{name} comes from the other settings, and cannot be passed")
    # Any value that Django's own pool accepts implies psycopg_pool's default sizes.
    value = settings_dict["OPTIONS"].get("pool")
    has_stock_sizes = value is True or not _STOCK_OPTIONS.isdisjoint(value or ())
    if not has_stock_sizes:
        options = build_unpooled_defaults(settings_dict) | options
    elif isinstance(max_size := options.get("max_size"), int):
        options.setdefault("min_size", min(max_size, 4))
    if settings.has_health_checks:
        options.setdefault("check", ConnectionPool.check_connection)
    session_settings, user_configure = SessionSettings(*settings.session), options.get("configure")

    def configure(connection: Any) -> None:
        session_settings.apply_to(connection)
        if user_configure:
            user_configure(connection)

    options["configure"] = configure
    pool_class = PostgresqlPool if has_stock_sizes else _UnsizedPool
    return pool_class(kwargs={**parameters, "autocommit": True}, open=False, **options)
