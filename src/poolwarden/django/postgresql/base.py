"""Django's PostgreSQL backend, with connections from a poolwarden pool."""

import inspect
from typing import Any, Final

from django.conf import settings as django_settings
from django.core.exceptions import ImproperlyConfigured
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.postgresql import base, operations
from psycopg import ClientCursor, IsolationLevel

from poolwarden.adapter_api import checkouts
from poolwarden.adapter_api.extension import FrameworkProxy, MemberKind, guard_method
from poolwarden.django import private
from poolwarden.django.pool_registry import ConnectionSettings, DjangoPool
from poolwarden.django.postgresql import pools
from poolwarden.django.substitution import insert_base, register_selector
from poolwarden.django.wrapper import PooledWrapper

_ENGINE: Final = "poolwarden.django.postgresql"
_STOCK_ENGINE: Final = "django.db.backends.postgresql"
_ORIGINAL_ENGINE_KEY: Final = "POOLWARDEN_ENGINE"

_StockWrapper: Any = base.DatabaseWrapper  # its stubs lack most of what a backend overrides
# Unwrapped to skip its check for a running event loop, which `cursor()` has just made.
_create_stock_cursor: Final = inspect.unwrap(_StockWrapper.create_cursor)


class _RawWrapperView:
    """The attributes that Django's `create_cursor` reads, with the driver's own connection."""

    __slots__ = ("connection", "settings_dict", "timezone")

    def __init__(self, raw: Any, wrapper: Any) -> None:
        self.connection = raw
        self.settings_dict, self.timezone = wrapper.settings_dict, wrapper.timezone


def set_autocommit(raw: Any, autocommit: bool) -> None:
    """Named as psycopg's method, which a detached connection serves."""
    if raw.autocommit is not autocommit:
        raw.set_autocommit(autocommit)


# These read the connection's internals. Through the proxy, each would cost a session reset.
_create_cursor: Final = guard_method(
    lambda raw, wrapper, name: _create_stock_cursor(_RawWrapperView(raw, wrapper), name),
    MemberKind.LOCAL,
)
_compose_sql: Final = guard_method(
    lambda raw, sql, params: ClientCursor(raw).mogrify(sql, params), MemberKind.LOCAL
)
# Each `atomic` turns autocommit off and on again, which need not cost a cleanup on release
# (benchmark: Django atomic). `release_proxy` marks a connection that is left with it off.
_assign_autocommit: Final = guard_method(set_autocommit, MemberKind.LOCAL)


class DatabaseOperations(operations.DatabaseOperations):
    def compose_sql(self, sql: Any, params: Any) -> Any:
        wrapper: Any = self.connection
        wrapper.ensure_connection()
        if isinstance(wrapper.connection, FrameworkProxy):
            return _compose_sql(wrapper.connection, sql, params)
        return super().compose_sql(sql, params)


class DatabaseWrapper(PooledWrapper, _StockWrapper):  # type: ignore[misc]
    _overrides_session_setup = False  # set by `get_session_settings`, for each checkout

    def __init__(self, settings_dict: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        _expose_stock_engine(settings_dict)
        self.ops_class: Any = insert_base(self.ops_class, DatabaseOperations)
        super().__init__(settings_dict, *args, **kwargs)

    def get_session_settings(self) -> pools.SessionSettings:
        level = self._get_isolation_level()
        self.isolation_level = level or IsolationLevel.READ_COMMITTED
        self._overrides_session_setup = private.overrides_session_setup(self, vars(base))
        if self._overrides_session_setup:
            return pools.SessionSettings(None, None, level)
        role = self.settings_dict["OPTIONS"].get("assume_role")
        return pools.SessionSettings(self.timezone_name, role, level)

    def create_pool(self, settings: ConnectionSettings, parameters: dict[str, Any]) -> DjangoPool:
        return pools.create_pool(self.alias, self.settings_dict, settings, parameters)

    def init_connection_state(self) -> None:
        if not self.has_pooled_connection():
            super().init_connection_state()
            return
        BaseDatabaseWrapper.init_connection_state(self)
        # An override may depend on the current request, so it runs for each checkout. Otherwise
        # the pool has set the time zone and the role.
        if (
            self._overrides_session_setup
            and private.configure_session(self)
            and not self.get_autocommit()
        ):
            self.connection.commit()

    def chunked_cursor(self) -> Any:
        """In autocommit it would be WITH HOLD, which a transaction-mode pooler loses."""
        self.ensure_connection()
        proxy = self.connection
        if self.has_pooled_connection() and self.autocommit and checkouts.is_behind_pooler(proxy):
            return self.cursor()
        return super().chunked_cursor()

    def create_cursor(self, name: str | None = None) -> Any:
        if isinstance(connection := self.connection, FrameworkProxy):
            return _create_cursor(connection, self, name)
        return super().create_cursor(name)

    def try_set_autocommit(self, autocommit: bool) -> bool:
        if not self.has_pooled_connection() or checkouts.get_status(self.connection):
            return False
        with self.wrap_database_errors:
            _assign_autocommit(self.connection, autocommit)
        return True

    def release_proxy(self, proxy: Any) -> None:
        if checkouts.is_released(proxy):
            return
        if not self.autocommit:
            checkouts.mark_dirty(proxy, checkouts.ATTRIBUTES_CHANGED)
        proxy._pool.putconn(proxy)

    def _get_isolation_level(self) -> IsolationLevel | None:
        options = self.settings_dict["OPTIONS"]
        if "isolation_level" not in options:
            return None
        try:
            return IsolationLevel(options["isolation_level"])
        except ValueError:
            raise ImproperlyConfigured(
                f"isolation_level must be a psycopg.IsolationLevel, "
                f"not {options['isolation_level']!r}"
            ) from None


def _expose_stock_engine(settings_dict: dict[str, Any]) -> None:
    """Libraries choose their behaviour by ENGINE, as django-dbbackup chooses `pg_dump`."""
    if settings_dict.get("ENGINE") == _ENGINE:
        settings_dict.update({_ORIGINAL_ENGINE_KEY: _ENGINE, "ENGINE": _STOCK_ENGINE})


def _select_pooled_class(
    wrapper_class: type[Any], settings_dict: dict[str, Any]
) -> type[Any] | None:
    is_ours = settings_dict.get(_ORIGINAL_ENGINE_KEY) == _ENGINE
    return DatabaseWrapper if is_ours and wrapper_class is _StockWrapper else None


register_selector(_select_pooled_class)
if django_settings.configured:
    for _settings_dict in django_settings.DATABASES.values():
        _expose_stock_engine(_settings_dict)
