"""`conn.info` on psycopg and psycopg2, which follows the checkout from connection to connection."""

import functools
from collections.abc import Callable, Collection
from typing import Any, Final

from poolwarden.connections.driver_connection import MemberKind
from poolwarden.proxies.base import ConnectionProxy
from poolwarden.proxies.wrappers import guard_method

_KINDS: Final = {
    "backend_pid": MemberKind.IDENTIFIES,
    "socket": MemberKind.IDENTIFIES,
    "pgconn": MemberKind.UNKNOWN,
}
_LIBPQ_STATE: Final = ("transaction_status", "pipeline_status", "pgconn", "socket")


def guard_info(info_class: type, detached_names: Collection[str] = ()) -> property:
    """`detached_names` are the members that the stand-in's `info` answers."""

    @functools.cache
    def get_reader(name: str) -> Callable[..., Any]:
        def read(raw: Any, *args: Any) -> Any:
            value = getattr(raw.info, name)
            return value(*args) if callable(value) else value

        return guard_method(read, _KINDS.get(name, MemberKind.LOCAL), on_connection=True)

    class ConnectionInfo:
        def __init__(self, proxy: ConnectionProxy) -> None:
            proxy._pw_require_checkout()
            self._proxy = proxy

        @property  # type: ignore[misc]
        def __class__(self) -> type:
            return info_class

        def __getattr__(self, name: str) -> Any:
            proxy = self._proxy
            if name in _LIBPQ_STATE:
                proxy._pw_require_checkout().flush_pipeline()
            # On an event loop, `_pw_raw` cannot change during this call.
            if name in detached_names and proxy._pw_require_checkout().connection.is_async:
                return getattr(proxy._pw_raw.info, name)
            is_method = callable(getattr(info_class, name, None))
            return (
                functools.partial(get_reader(name), proxy) if is_method else get_reader(name)(proxy)
            )

    return property(ConnectionInfo)
