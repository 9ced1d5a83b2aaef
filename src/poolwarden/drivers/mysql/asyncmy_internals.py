"""Every use of asyncmy's private names. `pyproject.toml` has an upper bound for this reason."""

from types import SimpleNamespace
from typing import Any, Final

from asyncmy import errors
from asyncmy.constants import CLIENT, COMMAND, CR

from poolwarden.drivers.mysql.shared_internals import expect_response, set_command_hook

OperationalError: Final = errors.OperationalError
_CACHED_RESULT: Final = SimpleNamespace(field_count=1, warning_count=0)
# Fields of the extension type, which `vars` omits.
_STAND_IN_FIELDS: Final = (
    *("_loop", "_last_usage", "_cursor_cls", "_query_callback", "_echo", "_encoding"),
    *("_default_encoders", "_connected", "_result", "_affected_rows", "server_status"),
)


def get_fileno(raw: Any) -> int:
    return int(raw._transport.get_extra_info("socket").fileno())


def get_protocol(raw: Any) -> Any:
    """Return the asyncio protocol, or None if `raw` is closed. A reconnect replaces it."""
    return raw._proto if raw._connected else None


def has_buffered_input(protocol: Any) -> bool:
    return bool(protocol.eof or protocol.length > protocol.pos)


def get_encoding(raw: Any) -> str:
    return str(raw._encoding)


def get_last_result(raw: Any) -> Any:
    return raw._result


def set_last_result(raw: Any, result: Any, affected_rows: int) -> None:
    raw._result, raw._affected_rows, raw._last_text_meta = result, affected_rows, None


def get_last_outcome(raw: Any) -> Any:
    """Return the last result, or a summary if it had cached columns, for which none is kept."""
    return _CACHED_RESULT if raw._result is None and raw._last_text_meta else raw._result


def forget_outcome(raw: Any) -> None:
    """Keep `get_last_outcome` from attributing those cached columns to a later command."""
    raw._last_text_meta = None


def create_stand_in(raw: Any) -> Any:
    """Return a copy of `raw` that reports being open, and cannot reach the server."""
    driver_class: Any = type(raw)
    stand_in = driver_class.__new__(driver_class)
    vars(stand_in).update(vars(raw))
    for name in _STAND_IN_FIELDS:
        setattr(stand_in, name, getattr(raw, name))
    stand_in._write_fd = -1
    set_command_hook(stand_in, None)
    return stand_in


def write_packets(raw: Any, packets: bytes) -> None:
    raw._write_bytes(packets)


async def read_response(raw: Any) -> None:
    """Read the response to the next command of `write_packets` into the last result."""
    expect_response(raw)
    await raw._read_query_result()


async def send_quit(raw: Any) -> None:
    await raw._execute_command(COMMAND.COM_QUIT, b"")


def close_socket(raw: Any) -> None:
    if transport := raw._transport:
        transport.abort()
    raw.close()


def clear_statement_cache(raw: Any) -> None:
    raw._stmt_cache.clear()


def get_cursor_class(raw: Any) -> Any:
    return raw._cursor_cls


def set_cursor_class(raw: Any, cursor_class: Any) -> None:
    raw._cursor_cls = cursor_class


def get_init_options(raw: Any) -> tuple[str | None, str | None]:
    return raw._sql_mode, raw._init_command


def set_init_options(raw: Any, sql_mode: str | None, init_command: str | None) -> None:
    raw._sql_mode, raw._init_command = sql_mode, init_command


def get_login_options(raw: Any) -> dict[str, Any]:
    """Return the constructor arguments for another connection to the same account."""
    return {
        "host": raw._host,
        "port": raw._port,
        "unix_socket": raw._unix_socket,
        "user": raw._user,
        "password": raw._password,
        "password_creator": raw._password_creator,
        "ssl": raw._ssl_context,
        "server_public_key": raw._server_public_key,
        "allow_public_key_retrieval": raw._allow_public_key_retrieval,
        "enable_cleartext_plugin": raw._enable_cleartext_plugin,
    }


def disable_multi_statements(raw: Any) -> None:
    raw._client_flag &= ~CLIENT.MULTI_STATEMENTS


def negotiate_tls_on_connect(raw: Any, *, is_required: bool) -> None:
    """Check the server's capabilities first: asyncmy starts TLS even if they exclude it."""

    async def authenticate() -> None:
        del raw._request_authentication
        if raw._ssl_context and not raw.server_capabilities & CLIENT.SSL:
            if is_required:
                message = "SSL is required but the server doesn't support it"
                raise errors.OperationalError(CR.CR_SSL_CONNECTION_ERROR, message)
            raw._ssl_context = None
            raw._client_flag &= ~CLIENT.SSL
        await raw._request_authentication()

    raw._request_authentication = authenticate


async def read_ok_reply(raw: Any) -> bool:
    expect_response(raw)
    return bool((await raw.read_packet()).is_ok_packet())


def take_arrived_packet(raw: Any) -> bytes | None:
    """Consume a packet if all of it has arrived, and return its first byte. Never blocks."""
    protocol = raw._proto
    data = protocol.buffer[protocol.pos : protocol.length]
    size = 4 + int.from_bytes(data[:3], "little")
    if len(data) < size:
        return None
    protocol.pos += size
    return bytes(data[4:5])
