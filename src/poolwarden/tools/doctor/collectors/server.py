"""Selects the collector for a URL, and runs it with a timeout."""

import importlib
import re
from types import ModuleType
from typing import Final

from poolwarden.tools.common.errors import InputError
from poolwarden.tools.doctor.collectors.timeout import run_with_timeout
from poolwarden.tools.doctor.pgbouncer import PgBouncer
from poolwarden.tools.doctor.views import Server

_SCHEME: Final = re.compile(r"(?:jdbc:)?([a-z][a-z0-9]*)(?:\+\w+)?://", re.IGNORECASE)
# A driver would parse part of such a password as the host or port, and quote it in its error.
_UNENCODED_PASSWORD: Final = re.compile(r"[^?@]*@[^?@]*@|[^:/?@]*:[^@/?#]*[/?#][^@=]*@")
# Scheme: (collector module, the extra that installs its driver).
_COLLECTORS: Final = {
    "postgresql": ("postgresql", "psycopg"),
    "postgres": ("postgresql", "psycopg"),
    "mysql": ("mysql", "mysql"),
    "mariadb": ("mysql", "mysql"),
}


def read_server(url: str, timeout: float, duration: float = 0.0) -> Server:
    """Sample the server for `duration` seconds, or once if that is 0.

    `url` may be a JDBC or SQLAlchemy URL, a libpq string, or empty for the PG* variables.
    """
    url, scheme = _normalize_url(url)
    collector = _import_collector(scheme, *_COLLECTORS[scheme])
    server: Server = run_with_timeout(
        lambda: collector.sample_server(url, timeout, duration), "the server", timeout, duration
    )
    return server


def read_pgbouncer(url: str, timeout: float, duration: float) -> PgBouncer:
    url, scheme = _normalize_url(url)
    if not url or _COLLECTORS[scheme][0] != "postgresql":
        raise InputError("PgBouncer's URL must begin with postgresql://")
    collector = _import_collector(scheme, "pgbouncer", "psycopg")
    pgbouncer: PgBouncer = run_with_timeout(
        lambda: collector.sample_console(url, timeout, duration), "PgBouncer", timeout, duration
    )
    return pgbouncer


def _normalize_url(url: str) -> tuple[str, str]:
    url, scheme = url.strip(), "postgresql"
    if match := _SCHEME.match(url):
        scheme = match[1].lower()
        remainder = url[match.end() :]
        url = f"{scheme}://{remainder}"
        if _UNENCODED_PASSWORD.match(remainder):
            raise InputError("the server's URL is ambiguous: percent-encode @ / ? # in a password")
    if scheme not in _COLLECTORS or (url and not match and "=" not in url):
        raise InputError("the server's URL must begin with postgresql:// or mysql://")
    return url, scheme


def _import_collector(scheme: str, module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(f"poolwarden.tools.doctor.collectors.{module}")
    except ImportError:
        raise InputError(f"{scheme}:// needs a driver: pip install 'poolwarden[{extra}]'") from None
