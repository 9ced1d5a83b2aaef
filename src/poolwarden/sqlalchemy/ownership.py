"""Finds the SQLAlchemy objects that hold a checkout. Only a diagnosis runs this code."""

import gc
import sys
import weakref
from typing import Any, Final

from sqlalchemy.engine import Connection

from poolwarden.adapter_api.extension import FrameworkProxy

_is_scoped: Final[weakref.WeakKeyDictionary[type, bool]] = weakref.WeakKeyDictionary()


class CheckoutProxy(FrameworkProxy):
    """Lives as long as one checkout's proxied connection, so that a dropped one is noticed."""

    __slots__ = ()

    def _pw_list_holders(self) -> list[object]:
        """Return the connections and sessions by which the application refers to it."""
        record: Any = getattr(self, "_pw_record", None)  # unset until a served waiter wakes
        proxy_ref = record and record.fairy_ref
        return [] if not proxy_ref or (pooled := proxy_ref()) is None else list_holders(pooled)

    def _pw_is_ambient(self) -> bool:
        """Return whether a `scoped_session` holds it, which any code of the request can reach."""
        return has_scoped_session(self._pw_list_holders())


def has_scoped_session(holders: list[object]) -> bool:
    return any(_is_scoped_session_class(type(holder)) for holder in holders)


def list_holders(pooled: Any) -> list[object]:
    """Return `pooled`, and the connection, sessions and async facades that refer to it."""
    holders = [pooled]
    connection = pooled._connection_ref and pooled._connection_ref()
    if isinstance(connection, Connection):
        holders += [connection, *_list_sessions(connection)]
    if facades := sys.modules.get("sqlalchemy.ext.asyncio.base"):
        facade_refs = [
            facades.ReversibleProxy._proxy_objects.get(weakref.ref(each)) for each in holders
        ]
        holders += [
            facade for proxy_ref in facade_refs if proxy_ref and (facade := proxy_ref()) is not None
        ]
    return holders


def _list_sessions(connection: Connection) -> list[object]:
    orm = sys.modules.get("sqlalchemy.orm.session")
    sessions = [proxy_ref() for proxy_ref in orm._sessions.valuerefs()] if orm else []
    return [
        session
        for session in sessions
        if session is not None
        and (transaction := session.get_transaction()) is not None
        and connection in transaction._connections
    ]


def _is_scoped_session_class(session_class: type) -> bool:
    """Each `sessionmaker` has a class of its own, so the heap is searched once for each."""
    orm = sys.modules.get("sqlalchemy.orm")
    if orm is None or not issubclass(session_class, orm.Session):
        return False
    if session_class not in _is_scoped:
        registries = gc.get_referrers(orm.scoped_session, *orm.scoped_session.__subclasses__())
        _is_scoped[session_class] = any(
            getattr(registry.session_factory, "class_", None) is session_class
            for registry in registries
            if issubclass(type(registry), orm.scoped_session)
        )
    return _is_scoped[session_class]
