"""SQLAlchemy sets the isolation level on the sqlite3 connection inside aiosqlite's."""

from typing import Any

from poolwarden.adapter_api.checkouts import require_checkout
from poolwarden.sqlalchemy import checkout_proxy, records

Record = records.Record


class CheckoutProxy(checkout_proxy.CheckoutProxy):
    __slots__ = ()

    @property
    def _conn(self) -> Any:
        # aiosqlite's thread retains the arguments of its last call, so a child proxy would prevent
        # the reclaim of a dropped checkout. The release closes an unwrapped SQLite connection.
        require_checkout(self)
        return self._pw_record.proxy.unwrap()._conn
