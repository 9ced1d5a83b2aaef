"""Every pairing of runtime and driver that the contract holds for. A new one is a row in BACKENDS.

A test that takes `db` runs on all of them. `@only("postgres", "asyncio")` narrows that to the rows
with each of those traits: a runtime, a driver, a server, or one of the row's `extras`. A trait
written as "-dbapi" leaves its rows out.
"""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import urlsplit

import pytest

from poolwarden import AsyncPool, Pool


def scheme(name):
    return lambda url: name + url[url.index("://") :]


def pg8000_callable(url):
    """A real driver that the pool knows nothing of."""
    at = urlsplit(url)
    connect = pkgutil.resolve_name("pg8000.dbapi.connect")
    return lambda: connect(at.username, at.hostname, at.path[1:], at.port, ssl_context=False)


@dataclass(frozen=True)
class Backend:
    runtime: str
    driver: str
    server: str  # a key of databases.DATABASES
    placeholder: str
    connection_class: str
    extras: str = ""  # "cursors": DB-API cursors; "load": also runs the slow tests of policy
    source: Callable = str  # from the server's URL to the pool's first argument

    @property
    def name(self):
        return f"{self.runtime}-{self.driver}"

    @property
    def traits(self):
        networked = ["server"] if self.server in ("postgres", "mysql") else []
        return {self.runtime, self.driver, self.server, *networked, *self.extras.split()}

    @property
    def pool_class(self):
        return AsyncPool if self.runtime == "asyncio" else Pool

    @property
    def connection_type(self):
        return pkgutil.resolve_name(self.connection_class)

    def translate_placeholders(self, sql):
        """Turn each `?` into the driver's placeholder."""
        first, *rest = sql.split("?")
        return first + "".join(self.placeholder.format(n) + part for n, part in enumerate(rest, 1))


# fmt: off
BACKENDS = [
    Backend("threads", "psycopg", "postgres", "%s", "psycopg.Connection", "cursors load"),
    Backend("threads", "sqlite3", "sqlite", "?", "sqlite3.Connection", "cursors"),
    Backend("asyncio", "psycopg", "postgres", "%s", "psycopg.AsyncConnection", "cursors"),
    Backend("asyncio", "asyncpg", "postgres", "${}", "asyncpg.Connection", "load", scheme("postgresql+asyncpg")),  # noqa: E501
    Backend("threads", "psycopg2", "postgres", "%s", "psycopg2.extensions.connection", "cursors", scheme("postgresql+psycopg2")),  # noqa: E501
    Backend("threads", "pymysql", "mysql", "%s", "pymysql.connections.Connection", "cursors"),
    Backend("asyncio", "asyncmy", "mysql", "%s", "asyncmy.Connection", "cursors"),
    Backend("asyncio", "aiosqlite", "sqlite", "?", "aiosqlite.Connection", "cursors"),
    Backend("threads", "dbapi", "unknown", "%s", "pg8000.dbapi.Connection", "cursors", pg8000_callable),  # noqa: E501
]
# fmt: on


def only(*traits):
    excluded = {trait[1:] for trait in traits if trait.startswith("-")}
    required = {trait for trait in traits if not trait.startswith("-")}
    chosen = [row for row in BACKENDS if row.traits >= required and not row.traits & excluded]
    assert chosen, f"no backend is {traits}"
    return pytest.mark.parametrize("backend", chosen, ids=lambda backend: backend.name)
