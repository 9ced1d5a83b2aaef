"""Every use of PyMySQL's private names. `pyproject.toml` has an upper bound for this reason."""

import copy
import io
import ssl
from typing import Any, Final

from pymysql.constants import CLIENT
from pymysql.err import OperationalError as OperationalError

from poolwarden.drivers.mysql.shared_internals import expect_response, set_command_hook

TIMEOUT_ATTRIBUTES: Final = ("_read_timeout", "_write_timeout")


def get_socket(raw: Any) -> Any:
    return raw._sock


def get_last_result(raw: Any) -> Any:
    return raw._result


def set_last_result(raw: Any, result: Any, affected_rows: int) -> None:
    raw._result, raw._affected_rows = result, affected_rows


def get_last_outcome(raw: Any) -> Any:
    return raw._result


def forget_outcome(raw: Any) -> None:
    pass


def write_packets(raw: Any, packets: bytes) -> None:
    raw._write_bytes(packets)


def read_response(raw: Any) -> None:
    """Read the response to the next command of `write_packets` into the last result."""
    expect_response(raw)
    raw._read_query_result()


def close_socket(raw: Any) -> None:
    raw._force_close()


def set_socket_timeout(raw: Any, timeout: float | None) -> None:
    raw._read_timeout = raw._write_timeout = timeout


def make_tls_optional(raw: Any) -> None:
    raw._ssl_required = False
    raw.client_flag &= ~CLIENT.SSL


def copy_unconnected(raw: Any) -> Any:
    """Return a connection with the same address and credentials, and no socket."""
    other = copy.copy(raw)
    other._sock = other._rfile = other._result = None
    set_command_hook(other, None)
    return other


def create_stand_in(raw: Any) -> Any:
    """Return a copy of `raw` that reports being open, and cannot reach the server."""
    stand_in = copy_unconnected(raw)
    stand_in._sock, stand_in._result = io.BytesIO(), raw._result
    return stand_in


def read_ok_reply(raw: Any) -> bool:
    expect_response(raw)
    return bool(raw._read_packet().is_ok_packet())


def take_arrived_packet(raw: Any) -> bytes | None:
    """Consume a packet if all of it has arrived, and return its first byte. Never blocks."""
    if (socket := raw._sock) is None:
        return b""
    timeout = socket.gettimeout()
    socket.settimeout(0)
    try:
        data = raw._rfile.peek()
    except ssl.SSLWantReadError:
        return None
    except OSError:
        return b""
    finally:
        socket.settimeout(timeout)
    size = 4 + int.from_bytes(data[:3], "little")
    return bytes(raw._rfile.read(size)[4:5]) if len(data) >= size else None
