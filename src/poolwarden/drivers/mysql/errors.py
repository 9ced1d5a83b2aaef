"""MySQL and MariaDB error numbers, grouped by their meaning for the pool."""

import re
from typing import Final

from poolwarden.sql.redaction import redact_error

NO_SUCH_THREAD: Final = 1094
LOCK_TIMEOUT: Final = 1205
READ_ONLY: Final = frozenset({1290, 1792, 1836})
# A snapshot conflict, a failed commit, a full lock table, a deadlock, a replication conflict.
ROLLS_BACK_TRANSACTION: Final = frozenset({1020, 1180, 1206, 1213, 1614, 3100, 3101})

FULL: Final = frozenset({1040, 1135, 1203, 1226})
# A cluster node that is not ready, a shutdown, and MySQL's offline mode.
NOT_NOW: Final = frozenset({1047, 1053, 3032})
# Network errors from the server and from the driver, and a killed connection.
CONNECTION_LOST: Final = frozenset(
    {*range(1152, 1162), 1927, 2002, 2003, 2005, 2006, 2013, 2055, 4031, 5013, 5014}
)
# mysqlclient has one number for every TLS error, so only the text shows a lost connection.
_TLS_ERROR: Final = 2026
_TLS_CONNECTION_LOST: Final = re.compile(
    r"unexpected eof|reset by peer|broken pipe|shutdown while in init|timed out", re.IGNORECASE
)
# The handshake, the account, its password or plugin, the host, the database or TLS was refused.
_LOGIN_REFUSED: Final = frozenset(
    {1042, 1043, 1044, 1045, 1049, 1129, 1130, 1184, 1251, 1275, 1524, 1698, 1820, 1862}
    | {3118, 3159, 3955, 4150, 4151}
)
_CLIENT_ERRORS: Final = range(2000, 3000)
_LOGIN_ERRORS: Final = _LOGIN_REFUSED | FULL | NOT_NOW | CONNECTION_LOST


def get_error_number(error: BaseException | None) -> int | None:
    """Return the number of a MySQL driver's error, or None for any other error."""
    if error is None or not error.args or not isinstance(error.args[0], int):
        return None
    package = type(error).__module__.partition(".")[0].lower()
    return error.args[0] if "mysql" in package or package == "asyncmy" else None


def is_connection_lost(error: BaseException) -> bool:
    if (number := get_error_number(error)) == _TLS_ERROR:
        return bool(_TLS_CONNECTION_LOST.search(str(error)))
    is_closed = number == 0 and type(error).__name__ == "InterfaceError"  # by an earlier error
    return is_closed or number in CONNECTION_LOST


def redact_setup_error(error: BaseException, number: int) -> str | None:
    """Describe a connection attempt's error without its text. Return None for a login error."""
    if number in _LOGIN_ERRORS or number in _CLIENT_ERRORS:
        return None
    return (
        f"{redact_error(error)} in connection setup. The server's message is omitted, "
        "because it may quote values from init_command or sql_mode"
    )
