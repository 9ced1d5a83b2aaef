"""Builds a connection factory from a URL or a callable."""

import contextlib
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, Final, NamedTuple, Protocol

from poolwarden.config import Config
from poolwarden.connections.coroutines import maybe_await
from poolwarden.connections.driver_connection import DriverConnection, strip_wrappers
from poolwarden.connections.factory import ConnectionFactory
from poolwarden.core.slots import ConnectFailure
from poolwarden.drivers.mysql import errors as mysql_errors
from poolwarden.drivers.postgresql import addresses
from poolwarden.text import make_printable, redact_passwords


class _Driver(NamedTuple):
    package: str  # under poolwarden.drivers
    module: str  # the name of the library and of our module for it
    extra: str


_PSYCOPG: Final = _Driver("postgresql", "psycopg", "psycopg")
_PYMYSQL: Final = _Driver("mysql", "pymysql", "mysql")
_ASYNCMY: Final = _Driver("mysql", "asyncmy", "asyncmy")
_AIOSQLITE: Final = _Driver("sqlite", "aiosqlite", "aiosqlite")
# For each scheme, the driver under Pool and the one under AsyncPool.
_SCHEMES: Final[dict[str, tuple[_Driver | None, _Driver | None]]] = {
    "postgresql": (_PSYCOPG, _PSYCOPG),
    "postgres": (_PSYCOPG, _PSYCOPG),
    "postgresql+psycopg": (_PSYCOPG, _PSYCOPG),
    "postgresql+psycopg2": (_Driver("postgresql", "psycopg2", "psycopg2"), None),
    "postgresql+asyncpg": (None, _Driver("postgresql", "asyncpg", "asyncpg")),
    "mysql": (_PYMYSQL, _ASYNCMY),
    "mysql+pymysql": (_PYMYSQL, None),
    "mysql+asyncmy": (None, _ASYNCMY),
    "mariadb": (_PYMYSQL, _ASYNCMY),
    "mariadb+pymysql": (_PYMYSQL, None),
    "mariadb+asyncmy": (None, _ASYNCMY),
    "sqlite": (_Driver("sqlite", "sqlite3", ""), _AIOSQLITE),
    "sqlite+aiosqlite": (None, _AIOSQLITE),
}
ASYNC_DRIVERS: Final = tuple(dict.fromkeys(each.module for _, each in _SCHEMES.values() if each))

_FULL: Final = re.compile(
    r"too many (?:clients|connections)|remaining connection slots|no more connections allowed"
    r"|max_user_connections"
    r"|client connections exceeded"  # PgBouncer 1.24
    r"|max client(?:s| connections) reached",  # Supavisor
    re.IGNORECASE,
)
_TRANSIENT: Final = re.compile(
    r"starting up|shutting down|in recovery|not (?:yet |currently )?accepting"
    r"|terminating connection|canceling statement"
    # asyncpg's words for a connection that the server ends between two statements of its set-up.
    r"|^connection is closed|^cannot switch to state"
)
_REJECTED: Final = re.compile(
    r"FATAL: |no password supplied|certificate|does not support SSL|invalid .* value"
)


class Connector(Protocol):
    """A URL as a driver has read it. The constructor raises ValueError, with no password in it."""

    name: str | None

    def connect(self, password: str | None) -> Any: ...


def create_factory(
    source: str | Callable[[], Any], config: Config, *, is_async: bool
) -> ConnectionFactory:
    for option, value in (("on_connect", config.on_connect), ("password", config.password)):
        if not is_async and inspect.iscoroutinefunction(value):
            raise ValueError(f"{option} is a coroutine function, which needs AsyncPool")
    if isinstance(source, str):
        return _create_url_factory(source.strip(), config, is_async=is_async)
    if not callable(source):
        raise ValueError(f"source must be a URL or a callable, not {type(source).__name__}")
    if config.password is not None:
        raise ValueError("password has no effect when the source is a callable")
    if not is_async and inspect.iscoroutinefunction(source):
        raise ValueError("source is a coroutine function, which needs AsyncPool")

    async def connect() -> DriverConnection:
        raw = await maybe_await(source())
        try:
            connection = _adapt_connection(strip_wrappers(raw), config, is_async=is_async)
            connection.outer = raw
            return connection
        except Exception:
            with contextlib.suppress(Exception):
                await maybe_await(raw.close())
            raise

    return ConnectionFactory(
        name="default",
        connect=connect,
        classify_connect_error=classify_connect_error,
        has_custom_setup=True,
    )


def _create_url_factory(url: str, config: Config, *, is_async: bool) -> ConnectionFactory:
    if match := re.match(r"([\w+.-]+)://", url):
        scheme = match[1].lower()
        # Some drivers would take the rest of a password for a fragment.
        url = f"{scheme.partition('+')[0]}://{url[match.end() :].replace('#', '%23')}"
    elif re.match(r"\w+\s*=", url):
        scheme = "postgresql"
    else:
        raise ValueError(
            "source must be a URL such as postgresql://user@host/database or sqlite:///file.db, "
            "a libpq key=value string, or a callable"
        )
    if scheme not in _SCHEMES:
        raise ValueError(f"unknown scheme {scheme!r} in the URL; known are {', '.join(_SCHEMES)}")
    if (driver := _SCHEMES[scheme][is_async]) is None:
        raise ValueError(f"a {scheme}:// URL needs {'Pool' if is_async else 'AsyncPool'}")
    module = _import_driver(driver)
    try:
        # Otherwise the rest of the password would be taken, and shown, as a host or a database.
        if match and not scheme.startswith("sqlite") and _has_unescaped_password(url):
            raise ValueError("percent-encode any @, / or ? in its password")
        attempts = [(url, config)]
        if driver.package == "postgresql":
            attempts = addresses.plan_attempts(url, config, is_libpq=driver.module != "asyncpg")
        connectors: list[Connector] = [
            module.Connector(*attempt, is_async=is_async) for attempt in attempts
        ]
    except ValueError as error:
        raise ValueError(f"bad {scheme} URL: {redact_passwords(str(error))}") from None

    async def connect() -> DriverConnection:
        given = config.password
        password = await maybe_await(given()) if callable(given) else given
        if not isinstance(password, str | None):
            raise TypeError(f"password must return a string, not {type(password).__name__}")
        outer = await addresses.connect_in_order(
            [functools.partial(connector.connect, password) for connector in connectors]
        )
        connection: DriverConnection = module.adapt_connection(strip_wrappers(outer))
        connection.outer = outer
        return connection

    return ConnectionFactory(
        name=make_printable(connectors[0].name or "default"),
        connect=connect,
        classify_connect_error=classify_connect_error,
        close=getattr(connectors[0], "close", lambda: None),
    )


def _has_unescaped_password(url: str) -> bool:
    authority, path, query = re.findall(r"://([^/?]*)([^?]*)(.*)", url, re.DOTALL)[0]
    bad_port = re.search(r":(?!\d*(?:,|$))", re.sub(r"\[.*?\]", "", authority))
    return (
        authority.count("@") > 1
        or "@" in path
        or "@" in re.sub(r"[?&][\w.-]+=[^&]*", "", query)
        or bool("@" not in authority and bad_port and "@" in url)
    )


def _import_driver(driver: _Driver) -> ModuleType:
    try:
        importlib.import_module(driver.module)
    except ImportError as error:
        raise ImportError(
            f"this URL needs {driver.module}: pip install 'poolwarden[{driver.extra}]'",
            name=driver.module,
        ) from error
    return importlib.import_module(f"poolwarden.drivers.{driver.package}.{driver.module}")


def _adapt_connection(raw: object, config: Config, *, is_async: bool) -> DriverConnection:
    drivers = {driver for pair in _SCHEMES.values() for driver in pair if driver}
    for module in (_import_driver(driver) for driver in drivers if driver.module in sys.modules):
        if connection := module.adapt_connection(raw):
            if connection.is_async != is_async:
                raise TypeError(f"this connection needs {'Pool' if is_async else 'AsyncPool'}")
            if hasattr(module, "validate_connection"):
                module.validate_connection(raw, config)
            return connection  # type: ignore[no-any-return]
    from poolwarden.drivers import dbapi

    kind = type(raw).__name__
    if (unknown := dbapi.adapt_connection(raw)) is None:
        raise TypeError(f"the source returned a {kind}, which is not a DB-API connection")
    if is_async or inspect.iscoroutinefunction(unknown.raw.commit):
        raise TypeError(
            f"the source returned a {kind}. Pool takes any blocking DB-API connection, and "
            "AsyncPool those of psycopg, asyncpg, asyncmy and aiosqlite"
        )
    return unknown


def classify_connect_error(error: BaseException) -> ConnectFailure:
    """libpq gives no SQLSTATE for a failed attempt, so the message is matched too."""
    text = redact_passwords(str(error).strip())
    message = "\n".join(make_printable(" ".join(line.split())) for line in text.splitlines())
    sqlstate = getattr(error, "sqlstate", None) or ""
    operational = any(kind.__name__ == "OperationalError" for kind in type(error).__mro__)
    network = isinstance(error, OSError) or (operational and "sqlite" not in type(error).__module__)
    message = f"{type(error).__name__}: {message}" if message else type(error).__name__
    if (number := mysql_errors.get_error_number(error)) is not None:
        message = mysql_errors.redact_setup_error(error, number) or message
        if mysql_errors.is_connection_lost(error) and "certificate" not in text:
            return ConnectFailure("unreachable", message, error)
        if number in mysql_errors.NOT_NOW:
            return ConnectFailure("unreachable", message, error, answered=True)
        is_full = number in mysql_errors.FULL
        return ConnectFailure("full" if is_full else "rejected", message, error, answered=True)
    if sqlstate == "53300" or _FULL.search(text):
        return ConnectFailure("full", message, error, answered=True)
    if sqlstate.startswith("57P") or _TRANSIENT.search(text):
        return ConnectFailure("unreachable", message, error, answered=True)
    lost = sqlstate.startswith("08") or not isinstance(error, Exception)
    if lost or (network and not sqlstate and not _REJECTED.search(text)):
        return ConnectFailure("unreachable", message, error)
    return ConnectFailure("rejected", message, error, answered=True)
