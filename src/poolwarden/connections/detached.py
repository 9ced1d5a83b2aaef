"""What a detached checkout has in place of a connection."""

from collections.abc import Sequence
from typing import Any, ClassVar, NoReturn

from poolwarden.connections.driver_connection import DriverConnection, Status


class DetachedConnection(DriverConnection):
    """Holds a borrower's driver-side state, and ends its transaction without I/O.

    Such a transaction has only read, and the server has already rolled it back. A driver subclasses
    this to supply `raw`, a stand-in for its own connection object.
    """

    members: ClassVar = {}
    child_types: ClassVar = {}
    local_names: ClassVar[frozenset[str]]  # the members that the stand-in serves

    def __init__(self, original: DriverConnection, stand_in: Any) -> None:
        super().__init__(stand_in)
        self.server, self.server_id = original.server, original.server_id
        self.statement_timeout = original.statement_timeout
        self.timeout_override = original.timeout_override
        self.in_transaction = bool(original.get_status())
        self.proxy_ref: Any = None  # a weak reference to the checkout's proxy
        self.begin_sql = "BEGIN"  # for the next statement, while `in_transaction`
        self.unbound_children: list[Any] = []  # to rebind in place when the checkout reattaches
        vars(self).update(is_async=original.is_async, dialect=original.dialect)
        self._autocommits = original.autocommits

    def get_status(self) -> Status:
        return Status.IN_TRANSACTION if self.in_transaction else Status.READY

    @property
    def autocommits(self) -> bool:
        return self._autocommits

    def end_transaction(self) -> None:
        self.in_transaction = False

    async def commit(self) -> None:
        self.end_transaction()

    async def rollback(self) -> None:
        self.end_transaction()

    def query(self, sql: Any, params: Any) -> NoReturn:
        raise RuntimeError("a detached checkout must reattach before it runs a statement")

    query_one = execute = query

    async def run(self, sql: str) -> None:
        self.query(sql, None)

    async def fetch_rows(self, sql: str) -> Sequence[Sequence[Any]]:
        self.query(sql, None)


class StandIn:
    """A base for stand-ins. It passes `isinstance` for the driver's connection class."""

    def __init__(self, raw: Any, names: Sequence[str] = ()) -> None:
        self._driver_class = type(raw)
        vars(self).update({name: getattr(raw, name) for name in names})

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._driver_class
