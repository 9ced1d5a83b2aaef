"""What an adapter needs to build its own connection factory and proxy classes."""

from poolwarden.connections.coroutines import Procedure, maybe_await, run_sync
from poolwarden.connections.driver_connection import (
    DriverConnection,
    Isolation,
    MemberKind,
    classify_members,
    strip_wrappers,
)
from poolwarden.connections.factory import ConnectionFactory
from poolwarden.core.slots import ConnectFailure
from poolwarden.drivers.registry import ASYNC_DRIVERS, classify_connect_error
from poolwarden.proxies.connection import FrameworkProxy, create_proxy
from poolwarden.proxies.transactions import parse_isolation_level
from poolwarden.proxies.wrappers import decorate_method, guard_method, wrap_result
from poolwarden.sql.redaction import redact_error, redact_sql

__all__ = [
    "ASYNC_DRIVERS",
    "ConnectFailure",
    "ConnectionFactory",
    "DriverConnection",
    "FrameworkProxy",
    "Isolation",
    "MemberKind",
    "Procedure",
    "classify_connect_error",
    "classify_members",
    "create_proxy",
    "decorate_method",
    "guard_method",
    "maybe_await",
    "parse_isolation_level",
    "redact_error",
    "redact_sql",
    "run_sync",
    "strip_wrappers",
    "wrap_result",
]
