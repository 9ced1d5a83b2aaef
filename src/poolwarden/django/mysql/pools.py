"""Builds a MySQL pool from Django's settings."""

import weakref
from dataclasses import replace
from functools import partial
from types import CoroutineType
from typing import Any, Final

from django.db.backends.mysql import base

from poolwarden.adapter_api import checkouts, pools
from poolwarden.adapter_api.callsites import CallSite
from poolwarden.adapter_api.extension import (
    ConnectFailure,
    DriverConnection,
    MemberKind,
    classify_connect_error,
    guard_method,
    run_sync,
)
from poolwarden.adapter_api.operations import DEFAULTS, create_framework_factory, translate_error
from poolwarden.config import DEFAULT_LANE, UNSET
from poolwarden.django.pool_registry import (
    LEAK_REMEDY,
    ConnectionSettings,
    build_unpooled_defaults,
    read_pool_options,
)
from poolwarden.drivers.mysqlclient import MysqlclientConnection, can_repeat_login
from poolwarden.errors import DiagnosedError, PoolClosed
from poolwarden.pool import Pool

_driver: Final = vars(base)["Database"]  # mysqlclient, or PyMySQL installed as MySQLdb
_ping_raw: Final = guard_method(lambda raw: raw.ping(), MemberKind.PERFORMS_IO)


def is_alive(proxy: Any) -> bool:
    try:
        _ping_raw(proxy)
    except _driver.Error:
        return False
    return True


class MysqlPool(Pool[Any]):
    alias: str
    connection_settings: ConnectionSettings

    def __init__(
        self,
        alias: str,
        settings_dict: dict[str, Any],
        settings: ConnectionSettings,
        parameters: dict[str, Any],
    ) -> None:
        user_options = read_pool_options(settings_dict)
        defaults = {**DEFAULTS, **build_unpooled_defaults(settings_dict), "timeout": 30.0}
        options: Any = defaults | user_options
        (isolation_level,), user_on_connect = settings.session, options.get("on_connect")
        self._parameters = connect_parameters = {**parameters, "autocommit": True}
        # The maintenance loop keeps the closures below alive, and they must not keep the pool.
        pool_ref = weakref.ref(self)

        def resolve_parameters() -> dict[str, Any]:
            if (password := options.get("password")) is None:
                return connect_parameters
            return connect_parameters | {"password": password() if callable(password) else password}

        def connect() -> Any:
            return _driver.connect(**resolve_parameters())

        async def connect_mysqlclient() -> DriverConnection:
            resolved = resolve_parameters()
            return MysqlclientConnection(_driver.connect(**resolved), resolved)

        def configure(proxy: Any) -> None:
            _configure_session(proxy, isolation_level)
            if user_on_connect:
                user_on_connect(proxy)

        def classify_error(error: BaseException) -> ConnectFailure:
            """A command that cannot reach the database fails at once, as without a pool."""
            failure, pool = classify_connect_error(error), pool_ref()
            has_connected = pool is not None and pools.has_connected(pools.get_runtime(pool))
            is_fatal = failure.kind == "unreachable" and not has_connected
            return replace(failure, kind="rejected") if is_fatal else failure

        factory = replace(
            create_framework_factory(connect, alias, is_async=False),
            classify_connect_error=classify_error,
            can_multiplex=True,
            translate_error=partial(translate_error, _driver.OperationalError),
            sized="max_size" in user_options,
            leak_remedy=LEAK_REMEDY,
        )
        if _driver.__name__ == "MySQLdb" and can_repeat_login(parameters):
            factory = replace(factory, connect=connect_mysqlclient)
        super().__init__(factory, **options | {"on_connect": configure})

    @property
    def is_shut_down(self) -> bool:
        return self.closed

    def get_runtime(self) -> pools.PoolRuntime:
        return pools.get_runtime(self)

    def acquire_connection(self, lane: str, site: CallSite, parameters: dict[str, Any]) -> Any:
        if "password" in parameters:
            self._parameters["password"] = parameters["password"]
        lane_state = pools.get_lane(self if lane == DEFAULT_LANE else self.lane(lane))
        # At most `max_size` connections can be dead, so the last attempt gets a new one.
        for _ in range(self.config.max_size + 1):
            try:
                runtime = pools.get_runtime(self)
                result = pools.begin_acquire(runtime, lane_state, site, UNSET, UNSET, False)
                proxy = run_sync(result) if type(result) is CoroutineType else result
            except PoolClosed:
                return None
            except DiagnosedError as error:
                raise translate_error(_driver.OperationalError, error) from error.__cause__
            if not self.connection_settings.has_health_checks or is_alive(proxy):
                return proxy
            checkouts.discard_connection(proxy, "lost")
        raise _driver.OperationalError(f"no connection of pool {self.name!r} answered a ping")

    def close(self, timeout: Any = 5) -> None:
        """Checked-out connections stay open until they are returned, as on PostgreSQL."""
        runtime = pools.get_runtime(self)
        runtime.begin_shutdown()
        run_sync(pools.wait_for_shutdown(runtime, timeout))


def _configure_session(proxy: Any, isolation_level: str | None) -> None:
    """Apply the settings of Django's `init_connection_state`, which a session reset replays."""
    with proxy.cursor() as cursor:
        cursor.execute("SELECT @@sql_auto_is_null")
        if cursor.fetchone()[0]:
            cursor.execute("SET SQL_AUTO_IS_NULL = 0")
        if isolation_level:  # `get_connection_params` has validated it
            cursor.execute(f"SET SESSION TRANSACTION ISOLATION LEVEL {isolation_level.upper()}")
