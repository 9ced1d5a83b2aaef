"""SQLAlchemy's record of a connection.

A detached checkout takes its record with it, and the connection gets a copy. So `info`, and the
objects that `checkout` and `checkin` listeners get, stay the same for the whole checkout.
"""

import copy
import logging
import time
import weakref
from collections import deque
from typing import Any

from sqlalchemy.util import greenlet_spawn

from poolwarden.adapter_api.framework_checkouts import bind_to_checkout
from poolwarden.sqlalchemy import async_adapters, internals


class Record(internals.ConnectionRecord):
    """One connection. It refers to no object of a checkout, so a dropped one can be collected."""

    # Lasts as long as the connection. Only `connect` and `close` listeners get it.
    proxy: Any
    record_info: Any
    adapter: Any = None  # the template for the checkouts of an async connection
    adapter_mixin = async_adapters.AdapterMixin
    wrapper: Any = None  # the application's wrapper of `adapter`, if any
    accepts_proxies = True
    needs_fetch_after_release = False
    is_made_by_dialect = False  # no `do_connect` listener returned the connection
    is_closed_by_pool = False  # SQLAlchemy's invalidation must not close it
    is_wrapped = False  # by instrumentation
    pin_reason: str | None = None  # why no checkout of this connection can be detached
    connection_key: object  # the driver's connection, as which the proxies hash
    follows_checkout = False  # it has been detached, and ends with its checkout
    attached_record: Record | None = None  # then, the record of the checkout's current connection
    info_before_connect_event: dict[Any, Any]
    info_after_connect_event: dict[Any, Any]

    def get_shared_connection(self) -> Any:
        if self.follows_checkout and self.fairy_ref is None:
            return self._first_connection  # the checkout's own proxy may be gone
        return self.wrapper or self.adapter or self.proxy

    def revert_info(self, saved_info: dict[Any, Any]) -> None:
        """Programs record in `info` what they have set on the session, which a reset undoes."""
        self.info.clear()
        self.info.update(saved_info)

    def complete_checkin(self) -> None:
        """Run SQLAlchemy's part of a release, for a connection that the pool reclaimed."""
        if self.adapter is not None:
            self.adapter._pw_forget_transaction()
        if self.fairy_ref is not None:
            self.checkin()

    def is_stale(self, pool: Any) -> bool:
        """Return whether SQLAlchemy has invalidated this connection, or would recycle it."""
        opened_at = self.starttime
        if pool._invalidate_time > opened_at or self._soft_invalidate_time > opened_at:
            return True
        if pool._recycle > -1 and not self.fresh and time.time() - opened_at > pool._recycle:
            return True
        return self.dbapi_connection is None

    # Multiplexing. `leave_connection` and `join_connection` are called under the pool's lock.

    @property
    def is_detached(self) -> bool:
        return self.follows_checkout and self.attached_record is None

    def leave_connection(self, proxy: Any, successor: Any) -> None:
        """Go with the checkout of `proxy`. `successor` is the connection's next checkout."""
        connection = successor.connection
        if not self.follows_checkout:
            connection.record = self._copy_for_connection()
            self._follow_checkout(proxy, successor.context)
            if connection.record.adapter is not None:
                connection.record.adapter._pw_replace_mutex()
        self.attached_record = None
        bind_to_checkout(connection.record.proxy, successor)

    def join_connection(self, record: Record, checkout: Any) -> None:
        self.attached_record, self.starttime = record, record.starttime
        bind_to_checkout(record.proxy, checkout)

    def _copy_for_connection(self) -> Record:
        record = copy.copy(self)
        record.fairy_ref, record.finalize_callback = None, deque()
        # As after a reset, since a `checkin` listener may be due to remove the checkout's entries.
        vars(record)["info"] = _copy_info(self.info_after_connect_event)
        record.info_after_connect_event = dict(record.info)
        record.record_info = _copy_info(self.record_info)
        record.proxy._pw_record = record
        return record

    def _follow_checkout(self, proxy: Any, runtime: Any) -> None:
        self._first_connection = self.get_shared_connection()
        self.follows_checkout, self.proxy = True, weakref.proxy(proxy)
        if self.adapter is not None:
            self.adapter = self.adapter._pw_copy(self.proxy)
        self.dbapi_connection = self.get_shared_connection()
        weakref.finalize(proxy, self._schedule_checkin, runtime).atexit = False

    def _schedule_checkin(self, runtime: Any) -> None:
        """Fire `checkin` for a dropped checkout, outside the garbage collector."""

        async def check_in() -> None:
            self.dbapi_connection = None
            try:
                if self.adapter is None:
                    self.checkin()
                else:
                    await greenlet_spawn(self.checkin)
            except Exception:
                runtime.log(logging.ERROR, "a checkin listener raised", exc_info=True)

        if self.fairy_ref is not None:
            runtime.defer_call(lambda: runtime.spawn(check_in()))

    def invalidate(self, e: BaseException | None = None, soft: bool = False) -> None:
        if not self.follows_checkout:
            return super().invalidate(e, soft)
        if self.dbapi_connection is None:
            return None
        try:
            if (record := self.attached_record) is not None:
                record.is_closed_by_pool = self.is_closed_by_pool
                record.invalidate(e, soft)
            else:  # there is no connection to close
                dispatch = self._ConnectionRecord__pool.dispatch  # type: ignore[attr-defined]
                fire = dispatch.soft_invalidate if soft else dispatch.invalidate
                fire(self.dbapi_connection, self, e)
        finally:
            if not soft:
                self.dbapi_connection = None

    def close(self) -> None:
        if not self.follows_checkout:
            return super().close()
        self.dbapi_connection = None
        return None if self.attached_record is None else self.attached_record.close()


def _copy_info(info: dict[Any, Any]) -> dict[Any, Any]:
    """Two checkouts must not share a container, such as a stack of statement start times."""
    containers = list, dict, set, deque
    return {key: copy.copy(v) if type(v) in containers else v for key, v in info.items()}
