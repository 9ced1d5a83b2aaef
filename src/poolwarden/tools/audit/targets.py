"""Parses database URLs and libpq connection strings, and compares hostnames."""

import re
from dataclasses import replace
from typing import Final

from poolwarden.tools.audit.settings import ServerKind, Target

UNRESOLVED: Final = "\N{REPLACEMENT CHARACTER}"
"""Stands for the part of a string that no file determines."""
LOCALHOST: Final = "localhost"
DEFAULT_PORTS: Final[dict[str | None, int]] = {"postgresql": 5432, "mysql": 3306}

_URL = re.compile(r"(?:jdbc:)?(?:[\w-]+:)??([\w+.-]+)://(.*)", re.DOTALL)
_EMBEDDED_URL = re.compile(
    r"(?:jdbc:)?(?:sqlite|spatialite|duckdb|(?:h2|hsqldb|derby):(?!tcp:|ssl:|hsql|//))", re.I
)
_HOST_AND_PORT = re.compile(r"(\[[\da-f:]+\]|[\w.%-]*)(?::(?:(\d{1,5})|\ufffd?))?", re.I)
_KEYWORD = re.compile(r"(?:^|[\s?&])(host|port|dbname|user)\s*=\s*'?([^\s'&]*)")
_CLUSTER_SUFFIX = re.compile(r"\.svc(?:\..*)?$")


def get_server_kind(name: str) -> ServerKind | None:
    """The kind of server that a URL scheme or a Django ENGINE names."""
    if re.search(r"postg|psql|pgsql|psycopg|asyncpg|timescale", name):
        return "postgresql"
    return "mysql" if re.search(r"mysql|mariadb", name) else None


def parse_target(text: str) -> Target:
    text = text.strip()[:2000]
    if _EMBEDDED_URL.match(text):
        return Target("embedded")
    url = _URL.match(text)
    if url is None:
        keywords = dict(_KEYWORD.findall(text))
        if not keywords:
            return Target("other" if re.match(r"jdbc:\w+:", text) else None)
        return create_target("postgresql", **keywords)
    # urlsplit rejects host lists, and splits inside a password that contains "/", "?" or "#".
    base, *query = re.split(r"(?=\?\w+=)", url[2], maxsplit=1)
    credentials, _, remainder = base.rpartition("@")
    hosts, _, database = remainder.partition("/")
    kind = get_server_kind(url[1].lower())
    if kind is None:
        return Target("other")
    keywords = {"host": hosts, "dbname": database, "user": credentials.partition(":")[0]}
    return create_target(kind, **keywords | dict(_KEYWORD.findall("".join(query))))


def create_target(
    kind: ServerKind | None, host: str = "", port: str = "", dbname: str = "", user: str = ""
) -> Target:
    """`host` and `port` may be comma-separated lists, and a host may end in `:port`."""
    ports = port.split(",")
    addresses = []
    for index, item in enumerate(host.split(",")):
        match = _HOST_AND_PORT.fullmatch(LOCALHOST if item.startswith("/") else item.strip())
        if match and match[1]:
            port_text = match[2] or ports[min(index, len(ports) - 1)].strip()
            port_number = int(port_text) if re.fullmatch(r"\d{1,5}", port_text) else None
            if not port_text and UNRESOLVED not in item:
                port_number = DEFAULT_PORTS.get(kind)
            addresses.append((normalize_hostname(match[1]), port_number))
    dbname, user = ("" if UNRESOLVED in text else text for text in (dbname, user))
    return Target(kind, tuple(dict.fromkeys(addresses)), dbname, user)


def normalize_hostname(hostname: str) -> str:
    hostname = hostname.lower().rstrip(".")
    if hostname in ("127.0.0.1", "[::1]", "0.0.0.0") or hostname.startswith("%2f"):
        return LOCALHOST
    return _CLUSTER_SUFFIX.sub("", hostname)


def is_same_host(first: str, second: str) -> bool:
    """A DNS search path resolves `db` to `db.production`, so those are one host."""
    shorter, longer = sorted((first, second), key=len)
    return shorter == longer or ("." not in shorter and longer.startswith(f"{shorter}."))


def is_local(target: Target) -> bool:
    return target.kind == "embedded" or {host for host, _ in target.addresses} == {LOCALHOST}


def add_host_uncertainty(target: Target, reason: str) -> Target:
    """A local host is a default for development if the real one may come from outside the files."""
    if reason and is_local(target):
        return replace(target, addresses=())
    return replace(target, uncertainty=reason)
