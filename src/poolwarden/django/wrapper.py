"""What the pooled database wrappers of all backends share."""

import copy
import sys
import threading
from typing import Any

from django.db import Error
from django.db.backends.base.base import NO_DB_ALIAS, BaseDatabaseWrapper

from poolwarden.adapter_api import checkouts
from poolwarden.adapter_api.callsites import get_call_site
from poolwarden.adapter_api.extension import FrameworkProxy
from poolwarden.config import DEFAULT_LANE
from poolwarden.django import lanes, pool_registry, requests, thread_cleanup
from poolwarden.django.pool_registry import ConnectionSettings, DjangoPool
from poolwarden.django.private import PrivateOverrides
from poolwarden.django.request_signals import thread_state
from poolwarden.django.transactions import LostWriteCheck

requests.follow()
_Base: Any = BaseDatabaseWrapper  # its stubs lack most of what a backend overrides


class PooledWrapper(LostWriteCheck, PrivateOverrides, _Base):  # type: ignore[misc]
    """Precedes one of Django's wrappers in a backend's bases."""

    # Class-level defaults, because `enable_pooling` changes the class of existing instances.
    connection: Any
    _is_used_by_request = False  # whether a request may have changed the current session
    _request_count_at_checkout = 0
    _current_lane = DEFAULT_LANE
    _current_pool: DjangoPool | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        thread_cleanup.register_wrapper(self)

    # Implemented by each backend

    def get_session_settings(self) -> tuple[Any, ...]:
        """Return the values that a new connection's session is configured from."""
        raise NotImplementedError

    def create_pool(self, settings: ConnectionSettings, parameters: dict[str, Any]) -> DjangoPool:
        raise NotImplementedError

    def release_proxy(self, proxy: Any) -> None:
        raise NotImplementedError

    # The pool

    @property
    def pool(self) -> Any:
        if not self.is_pooling_enabled():
            return None
        if self.has_pooled_connection() and self._current_pool is not None:
            return self._current_pool
        return self._get_pool(self.get_connection_params())

    def close_pool(self) -> None:
        if not self.is_pooling_enabled():
            return
        # Celery calls this around each task, because Django's own pool cannot survive a fork.
        if sys._getframe(1).f_globals.get("__name__") == "celery.fixups.django":
            if self._current_pool is not None:
                pool_registry.shrink_when_idle(self._current_pool)
            return
        self._current_pool = None
        pool_registry.close_pools(self.get_connection_params())

    def is_pooling_enabled(self) -> bool:
        return self.alias != NO_DB_ALIAS and self.settings_dict["OPTIONS"].get("pool") is not False

    def has_pooled_connection(self) -> bool:
        return isinstance(self.connection, FrameworkProxy)

    def _get_pool(self, parameters: dict[str, Any]) -> DjangoPool:
        settings = ConnectionSettings(
            {**parameters, "password": None},
            self.settings_dict["PASSWORD"],
            self.settings_dict["CONN_HEALTH_CHECKS"],
            self.get_session_settings(),
        )
        return pool_registry.get_pool(
            self.alias, settings, lambda: self.create_pool(settings, parameters)
        )

    # Checkout

    def get_new_connection(self, conn_params: dict[str, Any]) -> Any:
        if not self.is_pooling_enabled():
            return super().get_new_connection(conn_params)
        request, caller = requests.current.get(), sys._getframe(1)
        while caller.f_code.co_name == "get_new_connection" and caller.f_back:
            caller = caller.f_back  # a derived backend's override is not the call site
        site = get_call_site(caller) if request is None else request.get_call_site(caller)
        self._current_lane = lane = lanes.selected_lanes.get().get(self.alias, DEFAULT_LANE)
        proxy = None
        while proxy is None:  # another thread may close the pool meanwhile
            self._current_pool = pool = self._get_pool(conn_params)
            try:
                proxy = pool.acquire_connection(lane, site, conn_params)
            except self.Database.OperationalError as error:
                self._raise_setup_error(error)
                raise
        self._is_used_by_request = request is not None or thread_state.is_in_request
        self._request_count_at_checkout = thread_state.request_count
        if request is not None:
            request.record_checkout(checkouts.require_checkout(proxy))
        elif threading.current_thread() is threading.main_thread():
            # A command, a shell or a task worker keeps its connection until it exits.
            checkouts.exempt_from_leak_detection(proxy)
        return proxy

    def _raise_setup_error(self, error: Any) -> None:
        """If a setup statement failed, as for an unknown role, raise its error as Django does."""
        cause = error.__cause__
        is_driver_error = isinstance(cause, self.Database.Error)
        if is_driver_error and not isinstance(cause, self.Database.OperationalError):
            setup_error = copy.copy(cause)  # every waiter receives the same `cause` object
            setup_error.diagnosis = getattr(error, "diagnosis", None)
            raise setup_error from None

    def ensure_connection(self) -> None:
        if self.connection is None:
            try:
                super().ensure_connection()
            except Error as error:
                if diagnosis := getattr(error.__cause__, "diagnosis", None):
                    error.diagnosis = diagnosis  # type: ignore[attr-defined]
                raise

    def close_if_health_check_failed(self) -> None:
        """Django calls this before each cursor and transaction, so it also changes the lane."""
        if (connection := self.connection) is None:
            return
        if not isinstance(connection, FrameworkProxy):
            super().close_if_health_check_failed()
        elif (
            self._current_lane != lanes.selected_lanes.get().get(self.alias, DEFAULT_LANE)
            and self.autocommit
            and checkouts.is_stateless(connection)
        ):
            self.close()
        elif not self.health_check_done:  # a worker kept it across `close_old_connections()`
            _Base.close_if_health_check_failed(self)

    # Return

    def close_if_unusable_or_obsolete(self) -> None:
        """Return the connection regardless of CONN_MAX_AGE, unless its holder needs its session."""
        if self.has_pooled_connection():
            has_request = requests.current.get() is not None
            has_request_started = thread_state.request_count != self._request_count_at_checkout
            self._is_used_by_request |= has_request or has_request_started
            # False at a request's start and end, and on an executor thread that requests share.
            is_inside_own_request = has_request and thread_state.is_in_request
            may_keep_session = is_inside_own_request or not self._is_used_by_request
            if not (may_keep_session and checkouts.has_session_state(self.connection)):
                self.close_at = 0.0
            elif not is_inside_own_request:
                checkouts.exempt_from_leak_detection(self.connection)
        super().close_if_unusable_or_obsolete()

    def try_release_connection(self) -> bool:
        if not self.has_pooled_connection():
            return False
        proxy, self.connection = self.connection, None
        self.release_proxy(proxy)
        return True

    def drop_connection(self) -> None:
        """Drop the proxy without any I/O. The pool reclaims the connection."""
        if self.has_pooled_connection():
            checkouts.mark_dirty(self.connection, checkouts.ATTRIBUTES_CHANGED)
            self.connection = None
            if self.in_atomic_block:
                self.closed_in_transaction = self.needs_rollback = True
