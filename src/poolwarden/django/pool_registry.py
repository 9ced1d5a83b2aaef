"""This process's pools, found by alias and connection settings.

The alias alone is not enough: the test runner and multi-tenant backends change its database.
"""

from collections.abc import Callable
from typing import Any, Final, NamedTuple, Protocol

from django.core.exceptions import ImproperlyConfigured

from poolwarden.adapter_api.callsites import CallSite
from poolwarden.adapter_api.pools import PoolRuntime, limit_idle_time
from poolwarden.snapshot import Snapshot

LEAK_REMEDY: Final = (
    "call `django.db.connection.close()` when the thread, job or start-up code is done with "
    "the database: Django returns a connection only at the end of a request."
)
# Without a pool Django has no limit but the server's. 100 is PostgreSQL's default.
_UNPOOLED_SIZES: Final = {"min_size": 0, "max_size": 100}
_UNPOOLED_IDLE_TIMEOUT: Final = 10.0
_SHORT_IDLE_TIMEOUT: Final = 2.0
_ADDRESS_PARAMETERS: Final = ("dbname", "database", "host", "port", "service", "unix_socket")


class ConnectionSettings(NamedTuple):
    """Everything that makes two connections of one alias not interchangeable."""

    # Without the password: a backend may compute a new token for each connection.
    parameters: dict[str, Any]
    configured_password: object
    has_health_checks: bool
    session: tuple[Any, ...]  # the backend's initial session settings


class DjangoPool(Protocol):
    alias: str
    connection_settings: ConnectionSettings

    @property
    def is_shut_down(self) -> bool: ...

    def acquire_connection(self, lane: str, site: CallSite, parameters: dict[str, Any]) -> Any:
        """Return a proxy, or None if the pool has closed. New connections use `parameters`."""

    def get_runtime(self) -> PoolRuntime: ...

    def snapshot(self) -> Snapshot: ...

    def close(self, timeout: float) -> None: ...


_pools: Final[dict[int, DjangoPool]] = {}


def get_pool(
    alias: str, settings: ConnectionSettings, create_pool: Callable[[], DjangoPool]
) -> DjangoPool:
    if pool := _find_pool(alias, settings):
        return pool
    try:
        new_pool = create_pool()
    except (TypeError, ValueError) as error:
        raise ImproperlyConfigured(f"DATABASES[{alias!r}]['OPTIONS']['pool']: {error}") from error
    new_pool.alias, new_pool.connection_settings = alias, settings
    _pools[id(new_pool)] = new_pool
    # If several threads create a pool at once, all of them find the first.
    pool = _find_pool(alias, settings) or new_pool
    for other in list(_pools.values()):
        is_outdated = other.alias == alias and other.connection_settings != settings
        is_duplicate = other is new_pool and other is not pool
        if (is_outdated and _is_unused(other)) or is_duplicate or other.is_shut_down:
            _close_pool(other, timeout=0)
    return pool


def close_pools(parameters: dict[str, Any]) -> None:
    """Close every pool on one database, a test mirror's included, so that it can be dropped."""
    for pool in list(_pools.values()):
        pool_parameters = pool.connection_settings.parameters
        if all(pool_parameters.get(key) == parameters.get(key) for key in _ADDRESS_PARAMETERS):
            _close_pool(pool, timeout=5)


def shrink_when_idle(pool: DjangoPool) -> None:
    """Make `pool` close every connection that is not used again soon."""
    limit_idle_time(pool.get_runtime(), _SHORT_IDLE_TIMEOUT)


def read_pool_options(settings_dict: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of `OPTIONS["pool"]` as a dict, with the defaults from other settings."""
    value = settings_dict["OPTIONS"].get("pool")
    if not isinstance(value, bool | dict | None):
        raise ValueError(f"it must be a dict, True or False, not {type(value).__name__}")
    options = dict(value) if isinstance(value, dict) else {}
    if max_age := settings_dict["CONN_MAX_AGE"]:
        options.setdefault("max_lifetime", max_age)
    return options


def build_unpooled_defaults(settings_dict: dict[str, Any]) -> dict[str, Any]:
    """Return the options for a project that has configured no pool size.

    With CONN_MAX_AGE=0 its idle workers held no connection, so it may have more than the server
    allows. They must give theirs up well within a checkout's timeout.
    """
    is_persistent = settings_dict["CONN_MAX_AGE"] != 0
    return _UNPOOLED_SIZES | ({} if is_persistent else {"idle_timeout": _UNPOOLED_IDLE_TIMEOUT})


def _find_pool(alias: str, settings: ConnectionSettings) -> DjangoPool | None:
    for pool in list(_pools.values()):
        if pool.alias == alias and pool.connection_settings == settings and not pool.is_shut_down:
            return pool
    return None


def _is_unused(pool: DjangoPool) -> bool:
    snapshot = pool.snapshot()
    return not (snapshot.holders or snapshot.waiting)


def _close_pool(pool: DjangoPool, timeout: float) -> None:
    _pools.pop(id(pool), None)
    pool.close(timeout)
