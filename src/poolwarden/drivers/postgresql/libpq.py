"""What the drivers built on libpq share."""

import math
import re
import weakref
from collections.abc import Callable
from typing import Any, Final

from poolwarden.config import Config
from poolwarden.connections.driver_connection import DriverConnection, Status
from poolwarden.errors import SessionStatementError

# Indexed by the result of PQtransactionStatus.
STATUSES: Final = (Status.READY, Status.BUSY, Status.IN_TRANSACTION, Status.ABORTED, Status.LOST)


def parse_options(
    url: str, config: Config, parse: Callable[[str], Any], error_class: type[Exception]
) -> dict[str, Any]:
    """Return a URL or a `key=value` string as keywords, with the pool's `connect_timeout`."""
    try:
        options: dict[str, Any] = parse(url)
    except error_class as error:
        # libpq quotes the invalid part, which may be the password.
        raise ValueError(re.sub(r'(?s):? ".*"', "", str(error)).strip()) from None
    if not re.fullmatch(r"[\d,]*", str(options.get("port", ""))):
        raise ValueError("its port is not a number")
    if config.connect_timeout is not None:
        options.setdefault("connect_timeout", math.ceil(config.connect_timeout))
    return options


def check_held_cursor(connection: DriverConnection, cursor: Any) -> None:
    """Refuse a WITH HOLD cursor that would stay on a backend which other clients share."""
    if cursor.withhold and connection.server.behind_pooler:
        raise SessionStatementError(
            "behind a transaction-mode pooler such as PgBouncer, a cursor with withhold=True would "
            "stay in the session of other clients. Use a named cursor inside a transaction"
        )


def build_cancel_request(extension: str, pgconn: int) -> Callable[[], object] | None:
    """Return a function that calls PQcancel, without the GIL, in the libpq of `extension`."""
    import ctypes

    library = ctypes.CDLL(extension)
    if not hasattr(library, "PQgetCancel"):  # Windows does not look among a library's dependencies
        return None
    library.PQgetCancel.restype = ctypes.c_void_p
    key = ctypes.c_void_p(library.PQgetCancel(ctypes.c_void_p(pgconn)))

    def cancel() -> object:
        return library.PQcancel(key, ctypes.create_string_buffer(256), 256)

    weakref.finalize(cancel, library.PQfreeCancel, key).atexit = False
    return cancel
