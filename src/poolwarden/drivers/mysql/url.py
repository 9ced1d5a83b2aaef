"""Parses a mysql:// URL into the options that both drivers accept."""

import functools
import ssl
from typing import Any, Final
from urllib.parse import parse_qsl, unquote, urlsplit

from poolwarden.config import Config

_DRIVER_PARAMETERS: Final = ("user", "password", "unix_socket", "charset")
_INIT_PARAMETERS: Final = ("sql_mode", "init_command")
_TLS_PARAMETERS: Final = ("ssl_mode", "ssl_ca", "ssl_cert", "ssl_key")
_TLS_MODES: Final = ("disabled", "preferred", "required", "verify_ca", "verify_identity")


class MysqlConnector:
    def __init__(self, url: str, config: Config, *, is_async: bool) -> None:
        try:
            parts = urlsplit(url, allow_fragments=False)
            port = parts.port
        except ValueError:
            raise ValueError("its host is malformed, or its port is not a number") from None
        parameters = {key.replace("-", "_"): value for key, value in parse_qsl(parts.query, True)}
        if unknown := parameters.keys() - {
            *_DRIVER_PARAMETERS,
            *_INIT_PARAMETERS,
            *_TLS_PARAMETERS,
        }:
            known = ", ".join(_DRIVER_PARAMETERS + _INIT_PARAMETERS + _TLS_PARAMETERS)
            raise ValueError(f"it has no parameter {min(unknown)!r}; known are {known}")
        self._tls_files = {name: parameters.get(name) or None for name in _TLS_PARAMETERS[1:]}
        self.tls_mode = _resolve_tls_mode(parameters)
        self.name = unquote(parts.path.removeprefix("/")) or None
        self.timeout = config.connect_timeout
        # Not passed to the driver, where their errors could not be told from a failed login.
        self.sql_mode, self.init_command = (
            parameters.get("sql_mode"),
            parameters.get("init_command"),
        )
        self._options: dict[str, Any] = {
            "host": parts.hostname,
            "port": port or 3306,
            "user": unquote(parts.username or "") or None,
            "password": unquote(parts.password or ""),
            "database": self.name,
            "autocommit": True,
            "program_name": f"poolwarden:{config.name or self.name or 'default'}"[:60],
            "connect_timeout": self.timeout or 365 * 86400,
        } | {name: parameters[name] for name in _DRIVER_PARAMETERS if name in parameters}

    def build_options(self, password: str | None) -> dict[str, Any]:
        # As bytes, because the drivers would encode text as Latin-1.
        secret = (self._options["password"] if password is None else password).encode()
        context = None if self.tls_mode == "disabled" else self._ssl_context
        return self._options | {"password": secret, "ssl": context}

    @functools.cached_property
    def _ssl_context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = self.tls_mode == "verify_identity"
        ca_file, certificate, key = self._tls_files.values()
        try:
            if not self.tls_mode.startswith("verify"):
                context.verify_mode = ssl.CERT_NONE
            elif ca_file:
                context.load_verify_locations(ca_file)
            else:
                context.load_default_certs()
            if certificate:
                context.load_cert_chain(certificate, key)
        except OSError as error:
            files = ", ".join(f"{name}={path}" for name, path in self._tls_files.items() if path)
            raise ValueError(f"cannot load {files}: {error}") from None
        return context


def _resolve_tls_mode(parameters: dict[str, str]) -> str:
    """Return `ssl_mode`, rejecting any value that would ignore a given certificate file."""
    has_ca_file, has_certificate = bool(parameters.get("ssl_ca")), bool(parameters.get("ssl_cert"))
    implied = "verify_identity" if has_ca_file else "required" if has_certificate else None
    implied = implied or ("disabled" if parameters.get("unix_socket") else "preferred")
    mode = parameters.get("ssl_mode", implied).lower().replace("-", "_")
    if mode not in _TLS_MODES:
        raise ValueError(f"ssl_mode must be one of {', '.join(_TLS_MODES)}")
    if has_ca_file and not mode.startswith("verify"):
        raise ValueError("ssl_ca needs ssl_mode=verify_ca or verify_identity")
    if has_certificate and mode in ("disabled", "preferred"):
        raise ValueError("ssl_cert needs ssl_mode=required or stricter")
    if parameters.get("ssl_key") and not has_certificate:
        raise ValueError("ssl_key needs ssl_cert")
    return mode
