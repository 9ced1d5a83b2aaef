"""The pool's proxy of the driver connection, for one checkout."""

from typing import Any

from poolwarden.adapter_api.checkouts import get_checkout, require_checkout
from poolwarden.adapter_api.extension import strip_wrappers
from poolwarden.adapter_api.session_state import may_have_state
from poolwarden.sqlalchemy import ownership


class CheckoutProxy(ownership.CheckoutProxy):
    """Listeners can use any proxy of one connection as a dictionary key, since they are equal.

    The exception is a detached checkout: it differs from the next checkout of that connection.
    """

    __slots__ = ("_pw_record",)
    _pw_record: Any
    # Set before reading `Checkout.binding`, by adapter code that must keep the connection.
    _pw_pin_reason: str | None = None
    # Set while a `Session` keeps the checkout between its transactions.
    _pw_session_ref: Any = None
    _pw_examined_changes: object = None  # the `session_changes` for which it was kept

    def _pw_list_holders(self) -> list[object]:
        session = self._pw_session_ref and self._pw_session_ref()
        return super()._pw_list_holders() or ([] if session is None else [session])

    def _pw_get_record(self) -> Any:
        """on_connect and `warden.acquire()` get a proxy with no record, which never detaches."""
        checkout: Any = require_checkout(self)
        return getattr(self, "_pw_record", None) or checkout.connection.record

    def _pw_get_pin_reason(self) -> str | None:
        record, checkout = getattr(self, "_pw_record", None), get_checkout(self)
        if record is None or checkout is None or record.fairy_ref is None:
            is_kept = self._pw_session_ref is not None
            return "the session state of a Session" if is_kept else "a checkout or release"
        if record.dbapi_connection is None:
            return "an invalidation"
        if may_have_state(checkout):
            return "session state"
        return self._pw_pin_reason or (record.attached_record or record).pin_reason

    def _pw_on_detach(self, successor: Any) -> None:
        self._pw_record.leave_connection(self, successor)

    def _pw_on_attach(self, connection: Any) -> None:
        self._pw_record.join_connection(connection.record, get_checkout(self))

    def __getattr__(self, name: str) -> Any:
        """Serve what a `do_connect` listener's wrapper delegates, which `dir` does not list."""
        if name.startswith("_") or not hasattr(type(strip_wrappers(self._pw_raw)), "__getattr__"):
            return object.__getattribute__(self, name)  # raises the usual AttributeError
        value = getattr(self._pw_raw, name)
        self.unwrap()  # its effect on the session is unknown
        return value

    def __eq__(self, other: Any) -> bool:
        key = self._pw_get_key()
        if not issubclass(type(other), CheckoutProxy):
            return strip_wrappers(other) is key  # some drivers' `connect` listeners get that
        if self is other or key is not other._pw_get_key():
            return self is other
        record, other_record = self._pw_record, other._pw_record
        return record is other_record or self is record.proxy or other is other_record.proxy

    def __hash__(self) -> int:
        return object.__hash__(self._pw_get_key())

    def _pw_get_key(self) -> object:
        record = getattr(self, "_pw_record", None)  # unset until the checkout has a connection
        return self if record is None else record.connection_key
