"""The metric and label names of each pool library."""

from typing import Final

from poolwarden.tools.doctor.views import PoolLibrary

UPTIME: Final = "process_uptime_seconds"
BY_STATE: Final = "by_state"
"""The field of a gauge that is `in_use` or `idle` according to its state label."""

# For each library, the metric names of each field. OpenTelemetry's conventions used the plural
# `connections` at first, and its Java agent still does.
_NAMES: Final[dict[PoolLibrary, dict[str, tuple[str, ...]]]] = {
    "poolwarden": {
        BY_STATE: ("poolwarden_connections",),
        "max_size": ("poolwarden_connections_max",),
        "waiting": ("poolwarden_waiting",),
        "timeouts": ("poolwarden_timeouts_total",),
        "returns": ("poolwarden_hold_seconds_count",),
        "held": ("poolwarden_hold_seconds_sum",),
        "detaches": ("poolwarden_detaches_total",),
    },
    "HikariCP": {
        "in_use": ("hikaricp_connections_active", "hikaricp_active_connections"),
        "idle": ("hikaricp_connections_idle", "hikaricp_idle_connections"),
        "max_size": ("hikaricp_connections_max", "hikaricp_max_connections"),
        "waiting": ("hikaricp_connections_pending", "hikaricp_pending_threads"),
        "timeouts": ("hikaricp_connections_timeout_total", "hikaricp_connection_timeout_total"),
        "returns": (
            "hikaricp_connections_usage_seconds_count",
            "hikaricp_connection_usage_millis_count",
        ),
        "held": ("hikaricp_connections_usage_seconds_sum", "hikaricp_connection_usage_millis_sum"),
    },
    "OpenTelemetry": {
        BY_STATE: ("db_client_connection_count", "db_client_connections_usage"),
        "max_size": (
            "db_client_connection_max",
            "db_client_connection_limit",
            "db_client_connections_max",
        ),
        "waiting": (
            "db_client_connection_pending_requests",
            "db_client_connections_pending_requests",
        ),
        "timeouts": ("db_client_connection_timeouts_total", "db_client_connections_timeouts_total"),
        "returns": (
            "db_client_connection_use_time_seconds_count",
            "db_client_connections_use_time_milliseconds_count",
        ),
        "held": (
            "db_client_connection_use_time_seconds_sum",
            "db_client_connections_use_time_milliseconds_sum",
        ),
    },
    "node-postgres": {
        "in_use": ("db_pool_connections_in_use", "db_pool_connections_active"),
        "idle": ("db_pool_connections_idle",),
        "open_count": ("db_pool_connections_total",),
        "max_size": ("db_pool_connections_max",),
        "waiting": ("db_pool_connections_waiting",),
    },
}
LIBRARY_AND_FIELD: Final = {
    name: (library, field)
    for library, fields in _NAMES.items()
    for field, names in fields.items()
    for name in names
}

POOL_LABELS: Final = ("pool", "db_client_connection_pool_name", "pool_name")
STATE_LABELS: Final = ("state", "db_client_connection_state")
APPLICATION_LABELS: Final = ("application", "service_name")
PROCESS_LABELS: Final = ("instance", "pod", "pid")
# These have the same values in all processes that share one pool configuration.
SERVICE_LABELS: Final = frozenset(
    {*POOL_LABELS, *APPLICATION_LABELS, "job", "service", "namespace", "app"}
)
# These divide one pool's value. Every other label distinguishes one pool from another.
DIMENSION_LABELS: Final = frozenset(
    {*STATE_LABELS, "lane", "cause", "poolwarden_lane", "poolwarden_cause", "error_type"}
)
