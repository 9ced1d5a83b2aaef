"""Every driver, with a filled `accounts` table: through the pool, and bare."""

import sqlite3
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

import aiosqlite
import asyncmy
import psycopg
import psycopg2
import pymysql

from benchmarks.speed import workload
from benchmarks.speed.environment import SCHEMA, Environment
from harness.server import HOST
from poolwarden import AsyncPool, Pool


@dataclass(frozen=True)
class Driver:
    """`connect(environment)` returns a URL for the pool, and a bare connection."""

    name: str
    is_async: bool
    placeholder: str
    connect: Callable

    def open_pool_and_connection(self, environment: Environment):
        url, bare = self.connect(environment)
        return environment.enter((AsyncPool if self.is_async else Pool)(url, max_size=1)), bare


def _connect_psycopg(environment):
    return environment.url, workload.connect_psycopg(environment)


def _connect_async_psycopg(environment):
    connecting = psycopg.AsyncConnection.connect(environment.url, autocommit=True)
    return environment.url, environment.enter(environment.resolve(connecting))


def _connect_asyncpg(environment):
    return workload.add_driver(environment.url, "asyncpg"), workload.connect_asyncpg(environment)


def _connect_psycopg2(environment):
    bare = environment.enter(closing(psycopg2.connect(environment.url)))
    bare.autocommit = True
    return workload.add_driver(environment.url, "psycopg2"), bare


def _get_mariadb_address(environment):
    server = environment.servers.mariadb
    port = environment.get_port(server)
    options = {"host": HOST, "port": port, "user": "root", "database": "bank", "autocommit": True}
    return server.url("bank", port=port), options


def _connect_pymysql(environment):
    url, options = _get_mariadb_address(environment)
    return url, environment.enter(pymysql.connect(**options))


def _connect_asyncmy(environment):
    url, options = _get_mariadb_address(environment)
    bare = environment.resolve(asyncmy.connect(**options))
    environment.callback(bare.close)
    return url, bare


def _create_sqlite_file(environment):
    path = f"{environment.enter(tempfile.TemporaryDirectory())}/accounts.db"
    with closing(sqlite3.connect(path)) as conn:
        conn.executescript(SCHEMA)
    return path


def _connect_sqlite3(environment):
    path = _create_sqlite_file(environment)
    return f"sqlite:///{path}", environment.enter(closing(sqlite3.connect(path, autocommit=True)))


def _connect_aiosqlite(environment):
    path = _create_sqlite_file(environment)
    return f"sqlite:///{path}", environment.enter(aiosqlite.connect(path, autocommit=True))


DRIVERS = {
    driver.name: driver
    for driver in [
        Driver("psycopg", False, "%s", _connect_psycopg),
        Driver("async psycopg", True, "%s", _connect_async_psycopg),
        Driver("asyncpg", True, "$1", _connect_asyncpg),
        Driver("psycopg2", False, "%s", _connect_psycopg2),
        Driver("PyMySQL", False, "%s", _connect_pymysql),
        Driver("asyncmy", True, "%s", _connect_asyncmy),
        Driver("sqlite3", False, "?", _connect_sqlite3),
        Driver("aiosqlite", True, "?", _connect_aiosqlite),
    ]
}
