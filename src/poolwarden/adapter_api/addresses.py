"""Keeps a silent PostgreSQL address from using up the whole of a framework's connect call."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

from poolwarden.connections.coroutines import maybe_await
from poolwarden.drivers.postgresql import addresses

type _Call = tuple[tuple[Any, ...], Mapping[str, Any]]


async def connect_through_libpq(connect: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call psycopg's or psycopg2's `connect`, first with a short timeout for each address."""
    conninfo = str(args[0]) if args else ""
    host_lists = [str(kwargs.get(name) or "") for name in ("host", "hostaddr")]
    has_timeout = "connect_timeout" in conninfo or kwargs.get("connect_timeout") is not None
    has_several = addresses.count_addresses(conninfo, is_libpq=True) > 1 or any(
        "," in hosts for hosts in host_lists
    )
    calls: list[_Call] = []
    if has_several and not (has_timeout or os.environ.get("PGCONNECT_TIMEOUT")):
        calls.append((args, {**kwargs, "connect_timeout": addresses.MIN_ADDRESS_TIMEOUT}))
    return await _connect_in_order(connect, [*calls, (args, kwargs)])


async def connect_through_asyncpg(connect: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call asyncpg's `connect` from each address in turn, since its timeout covers all of them."""
    hosts, ports = kwargs.get("host"), kwargs.get("port")
    calls: list[_Call] = []
    if isinstance(hosts, list | tuple):
        has_port_list = isinstance(ports, list | tuple) and len(ports) == len(hosts)
        for index in range(len(hosts)):
            remaining_ports = ports[index:] if has_port_list else ports  # type: ignore[index]
            calls.append((args, {**kwargs, "host": hosts[index:], "port": remaining_ports}))
    elif not hosts and not ports and args and isinstance(args[0], str):
        calls = [((url, *args[1:]), kwargs) for url in addresses.list_suffix_urls(args[0])]
    if len(calls) < 2:
        return await maybe_await(connect(*args, **kwargs))
    timeout = max((kwargs.get("timeout") or 0) / len(calls), addresses.MIN_ADDRESS_TIMEOUT)
    calls = [(each, {**keywords, "timeout": timeout}) for each, keywords in calls]
    return await _connect_in_order(connect, [*calls, (args, kwargs)])


async def _connect_in_order(connect: Callable[..., Any], calls: list[_Call]) -> Any:
    """The last call has the program's own arguments, in case every server is only slow."""
    return await addresses.connect_in_order(
        [functools.partial(connect, *args, **kwargs) for args, kwargs in calls]
    )
