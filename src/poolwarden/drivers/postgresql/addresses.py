"""Divides the time for a connection attempt among the addresses of a PostgreSQL URL.

libpq gives each address the whole `connect_timeout`, and asyncpg gives it to all of them together.
Either way a silent first address would use up the request's `timeout`.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Final

from poolwarden.config import Config, convert_none_to_inf
from poolwarden.connections.coroutines import maybe_await

MIN_ADDRESS_TIMEOUT: Final = 2  # seconds; libpq takes whole seconds, and no fewer
_AUTHORITY: Final = re.compile(r"^(\w+://(?:[^/?@]*@)?)([^/?]*)")
_HOST_PARAMETER: Final = re.compile(r"(?:^|[\s?&])host(?:addr)?\s*=\s*'?([^\s&']*)")


def plan_attempts(url: str, config: Config, *, is_libpq: bool) -> list[tuple[str, Config]]:
    """Return the URL and options of each attempt. The next one follows only a timeout."""
    address_count = count_addresses(url, is_libpq=is_libpq)
    total_timeout = min(map(convert_none_to_inf, (config.connect_timeout, config.timeout)))
    if address_count < 2 or total_timeout == math.inf:
        return [(url, config)]
    address_timeout = max(total_timeout // address_count, MIN_ADDRESS_TIMEOUT)
    if address_timeout >= convert_none_to_inf(config.connect_timeout) and is_libpq:
        return [(url, config)]
    urls = [url] if is_libpq else list_suffix_urls(url)
    short_config = replace(config, connect_timeout=address_timeout)
    # The last attempt has the whole connect_timeout, in case every server is only slow.
    return [*((each, short_config) for each in urls), (url, config)]


def count_addresses(url: str, *, is_libpq: bool) -> int:
    host_lists = _HOST_PARAMETER.findall(url) if is_libpq else []
    return max([len(list_suffix_urls(url)), *(hosts.count(",") + 1 for hosts in host_lists)])


def list_suffix_urls(url: str) -> list[str]:
    """Return `url`, then `url` without its first address, and so on."""
    if not (authority := _AUTHORITY.match(url)):
        return [url]
    addresses, rest = authority[2].split(","), url[authority.end() :]
    return [authority[1] + ",".join(addresses[index:]) + rest for index in range(len(addresses))]


async def connect_in_order(attempts: Sequence[Callable[[], Any]]) -> Any:
    """Return the result of the first attempt that does not time out."""
    for connect in attempts[:-1]:
        try:
            return await maybe_await(connect())
        except Exception as error:
            if not (isinstance(error, TimeoutError) or "timeout expired" in str(error)):
                raise
    return await maybe_await(attempts[-1]())
