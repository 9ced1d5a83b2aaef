"""Reads one value of --metrics: a URL, which can be read twice, or a saved file."""

import base64
import http.client
import json
import re
import time
import urllib.error
import urllib.request
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Final
from urllib.parse import unquote, urlencode, urlsplit

from poolwarden.tools.common.errors import InputError
from poolwarden.tools.common.text import MEGABYTE, read_file, read_stream
from poolwarden.tools.doctor.collectors.metrics import formats
from poolwarden.tools.doctor.collectors.metrics.pools import build_pools
from poolwarden.tools.doctor.collectors.timeout import UnavailableError, run_with_timeout
from poolwarden.tools.doctor.views import PoolMetrics

_MAX_SIZE: Final = 100 * MEGABYTE
_MAX_TIMEOUT: Final = 3600
_ACTUATOR_METERS: Final = ("active", "idle", "max", "pending", "timeout", "usage")


class MetricsSource:
    def __init__(self, location: str, timeout: float) -> None:
        self.is_url = location.lower().startswith(("http://", "https://"))
        if "://" in location and not self.is_url:
            raise InputError("the metrics URL must begin with http:// or https://")
        self.label = location
        """The file's path, or the URL's host and port. It contains no password or token."""
        if self.is_url:
            try:
                parts = urlsplit(location)
                # A password with an unencoded slash is parsed as the port, which raises here.
                self.label = f"{parts.hostname}{f':{parts.port}' if parts.port else ''}"
            except ValueError:
                raise InputError("the metrics URL cannot be parsed") from None
        self.name = "the metrics URL" if self.is_url else location
        self._location = location
        self._timeout = timeout
        self._read_at = 0.0

    def read_page(self) -> formats.Page:
        try:
            if self.is_url:
                page = run_with_timeout(self._fetch_page, self.name, self._timeout)
            else:
                page = formats.parse_page(read_file(Path(self._location), _MAX_SIZE))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            problem = f"{type(error).__name__}: {str(error)[:80]}"
            raise InputError(f"{self.name} has malformed metrics ({problem})") from None
        self._read_at = time.monotonic()
        return page

    def read_pools(self) -> list[PoolMetrics]:
        return build_pools(self.read_page(), self.name)

    def read_changes(self, previous: Sequence[PoolMetrics], interval: float) -> list[PoolMetrics]:
        """Read again `interval` seconds after `previous`, counting only the checkouts between."""
        previous_at = self._read_at
        time.sleep(max(0.0, previous_at + interval - time.monotonic()))
        pools = self.read_pools()
        by_name = {(pool.library, pool.name): pool for pool in previous}
        window = self._read_at - previous_at
        return [
            _subtract_reading(pool, by_name.get((pool.library, pool.name)), window)
            for pool in pools
        ]

    def _fetch_page(self) -> formats.Page:
        text = self._fetch_text(self._location)
        if not text.lstrip().startswith("{") or "status" in json.loads(text):
            return formats.parse_page(text)
        # The actuator has one page for each meter, which sums all pools unless a tag selects one.
        root = re.sub(r"(/metrics(/[^/]*)?)?/?$", "", self._location.partition("?")[0], count=1)
        prefix = f"{root}/metrics/hikaricp.connections"
        series: list[formats.Series] = []
        for pool in formats.list_actuator_pools(json.loads(self._fetch_text(f"{prefix}.active"))):
            for meter in _ACTUATOR_METERS:
                text = self._fetch_text(f"{prefix}.{meter}?{urlencode({'tag': f'pool:{pool}'})}")
                series += formats.parse_actuator_page(json.loads(text), pool)
        return formats.Page(series)

    def _fetch_text(self, url: str) -> str:
        try:
            parts = urlsplit(url)
            address = parts._replace(netloc=parts.netloc.rpartition("@")[2])
            request = urllib.request.Request(address.geturl())
            if parts.username:
                login = f"{unquote(parts.username)}:{unquote(parts.password or '')}".encode()
                request.add_unredirected_header(
                    "Authorization", f"Basic {base64.b64encode(login).decode()}"
                )
            socket_timeout = min(self._timeout, _MAX_TIMEOUT) + 1
            with urllib.request.urlopen(request, timeout=socket_timeout) as response:
                return read_stream(response, self.name, _MAX_SIZE)
        except urllib.error.HTTPError as error:
            error.close()
            error_type = UnavailableError if error.code >= 500 else InputError
            raise error_type(f"{self.name} answered {error.code} for {parts.path}") from None
        except ValueError, http.client.InvalidURL:
            raise InputError(f"{self.name} cannot be parsed") from None
        except (OSError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", error)
            raise UnavailableError(f"cannot reach {self.name}: {reason}") from None


def _subtract_reading(
    pool: PoolMetrics, previous: PoolMetrics | None, window: float
) -> PoolMetrics:
    if previous is None:
        return pool
    pool = replace(pool, still_waiting=bool(previous.waiting and pool.waiting))
    if pool.returns is None or pool.held is None:
        return replace(pool, returns=None, held=None, window=window)
    returns, held = pool.returns - (previous.returns or 0), pool.held - (previous.held or 0)
    if returns < 0 or held < 0:
        return pool  # the process restarted, or a different one answered
    detaches = max(0, pool.detaches - previous.detaches)
    return replace(pool, returns=returns, held=held, detaches=detaches, window=window)
