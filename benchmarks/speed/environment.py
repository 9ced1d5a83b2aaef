"""The servers that a run shares, and the resources of one setup of a row."""

import asyncio
import inspect
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property

from harness.latency_proxy import LatencyProxy
from harness.mariadb import MariaDB
from harness.postgres import Postgres

_TABLE = "CREATE TABLE accounts (id integer PRIMARY KEY, owner text, balance bigint)"
_INSERT = "INSERT INTO accounts VALUES " + ",".join(f"({n}, 'owner {n}', 0)" for n in range(1000))
SCHEMA = f"{_TABLE}; {_INSERT}"


class Servers(ExitStack):
    """Each server and proxy starts at its first use, and stops when the run ends."""

    def __init__(self) -> None:
        super().__init__()
        self._proxies: dict[int, LatencyProxy] = {}

    @cached_property
    def postgres(self) -> Postgres:
        server = self.enter_context(Postgres(max_connections=520))
        server.execute(f"{_TABLE} WITH (fillfactor = 50); {_INSERT}; ANALYZE accounts")
        return server

    @cached_property
    def mariadb(self) -> MariaDB:
        server = self.enter_context(MariaDB())
        server.execute(SCHEMA, database=server.create_database("bank"))
        return server

    def get_proxy(self, port: int) -> LatencyProxy:
        if port not in self._proxies:
            self._proxies[port] = self.enter_context(LatencyProxy(port))
        return self._proxies[port]


class Environment(ExitStack):
    """An event loop, cleanup, and the servers' addresses: through the proxy if `has_latency`."""

    def __init__(self, servers: Servers, has_latency: bool = False) -> None:
        super().__init__()
        self.servers = servers
        self.has_latency = has_latency
        self._runner = self.enter_context(asyncio.Runner())

    @property
    def url(self) -> str:
        return self.servers.postgres.url(port=self.get_port(self.servers.postgres))

    def get_port(self, server: Postgres | MariaDB) -> int:
        return self.servers.get_proxy(server.port).port if self.has_latency else server.port

    def resolve(self, result):
        """Return `result`, after running it to completion if it is awaitable."""
        return self._runner.run(result) if inspect.isawaitable(result) else result

    def enter(self, resource):
        """Enter a context manager, sync or async, until the environment closes."""
        if not hasattr(resource, "__aenter__"):
            return self.enter_context(resource)
        value = self.resolve(resource.__aenter__())
        self.callback(lambda: self.resolve(resource.__aexit__(None, None, None)))
        return value

    def time_operation(self, work: Callable, count: int) -> float:
        """Return the mean seconds of one operation in `work(count)`."""
        started_at = time.perf_counter()
        reported_duration = self.resolve(work(count))
        return (reported_duration or time.perf_counter() - started_at) / count
