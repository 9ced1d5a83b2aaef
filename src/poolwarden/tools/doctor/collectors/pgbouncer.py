"""Samples PgBouncer's administration console. It sends only SHOW commands."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import median_low
from typing import Any, Final

import psycopg
from psycopg.rows import dict_row

from poolwarden.tools.common.errors import InputError
from poolwarden.tools.doctor.collectors.postgresql import connect
from poolwarden.tools.doctor.collectors.sampling import take_samples
from poolwarden.tools.doctor.pgbouncer import ClientLimit, PgBouncer, PgBouncerPool

type Row = dict[str, Any]

_CONSOLE_DATABASE: Final = "pgbouncer"
_MIN_SAMPLE_INTERVAL: Final = 0.05


def sample_console(url: str, timeout: float, duration: float) -> PgBouncer:
    try:
        conn = connect(url, timeout, duration, dbname=_CONSOLE_DATABASE, autocommit=True)
    except InputError as error:
        raise InputError(
            f"PgBouncer's console: {error} (give PgBouncer's own port, and a user who is among "
            "its stats_users or admin_users)"
        ) from None

    def run_show(subject: str) -> list[Row]:
        return conn.cursor(row_factory=dict_row).execute(f"SHOW {subject}").fetchall()

    with conn:
        try:
            return build_pgbouncer(run_show, duration)
        except psycopg.Error as error:
            raise InputError(f"cannot read PgBouncer's console: {error}") from None


def build_pgbouncer(run_show: Callable[[str], list[Row]], duration: float) -> PgBouncer:
    """The columns of each SHOW command vary by version, so newer ones are optional."""
    config = {row["key"]: row["value"] for row in run_show("CONFIG")}
    samples, _ = take_samples(lambda: run_show("POOLS"), duration, _MIN_SAMPLE_INTERVAL)
    rows_by_pool = defaultdict(list)
    for row in (row for sample in samples for row in sample):
        rows_by_pool[row["database"], row["user"]].append(row)
    databases = {r["name"]: r for r in run_show("DATABASES") if r["name"] != _CONSOLE_DATABASE}
    # Before 1.23, SHOW USERS has no limits, and only the global one is known.
    default_user = {"max_user_connections": config.get("max_user_connections")}
    users = {row["name"]: default_user | row for row in run_show("USERS")}
    pools = [
        _build_pool(rows, databases[database], users.get(user, default_user))
        for (database, user), rows in rows_by_pool.items()
        if database in databases
    ]
    pools.sort(key=lambda pool: (-pool.waiting, -pool.clients))
    return PgBouncer(
        run_show("VERSION")[0]["version"],
        int(config["max_client_conn"]),
        tuple(pools),
        tuple(_list_client_limits(databases, users)),
    )


def _get_count(row: Row, column: str) -> int:
    """Return 0 for an absent or empty column. SHOW USERS reports some numbers as padded text."""
    return int(str(row.get(column) or "").strip() or 0)


def _list_client_limits(
    databases: Mapping[str, Row], users: Mapping[str, Row]
) -> Iterator[ClientLimit]:
    for scope, rows, column, setting in (
        ("Database", databases, "max_client_connections", "max_db_client_connections"),
        ("User", users, "max_user_client_connections", "max_user_client_connections"),
    ):
        for name, row in rows.items():
            if limit := _get_count(row, column):
                client_count = _get_count(row, "current_client_connections")
                yield ClientLimit(setting, f"{scope} {name}", client_count, limit)


def _build_pool(samples: Sequence[Row], database: Row, user: Row) -> PgBouncerPool:
    def compute_median(*columns: str) -> int:
        return median_low(sum(_get_count(row, column) for column in columns) for row in samples)

    in_use = compute_median("sv_active")
    # A user's pool_size overrides the database's. A limit of 0 means unlimited.
    has_user_size = bool(str(user.get("pool_size") or "").strip())
    size_setting = "the user's pool_size" if has_user_size else "pool_size"
    limits = {size_setting: _get_count(user if has_user_size else database, "pool_size")}
    reached_settings = []
    for setting, row, column in (
        ("max_db_connections", database, "max_connections"),
        ("max_user_connections", user, "max_user_connections"),
    ):
        limits[setting] = _get_count(row, column)
        if 0 < limits[setting] <= _get_count(row, "current_connections"):
            reached_settings.append(setting)
    size = min(filter(None, limits.values()), default=0)
    binding_settings = [setting for setting, limit in limits.items() if 0 < limit == size]
    # Several pools share these two limits, so other pools can keep this one below its size.
    if is_limited_by_other_pools := bool(reached_settings) and in_use < size:
        binding_settings = reached_settings
    return PgBouncerPool(
        samples[0]["database"],
        samples[0]["user"],
        samples[0]["pool_mode"],
        size,
        " and ".join(binding_settings),
        paused=bool(database.get("paused")),
        clients=compute_median("cl_active", "cl_waiting"),
        waiting=compute_median("cl_waiting"),
        longest_wait=median_low(r["maxwait"] + r.get("maxwait_us", 0) / 1e6 for r in samples),
        in_use=in_use,
        idle=compute_median("sv_idle", "sv_used", "sv_tested"),
        is_limited_by_other_pools=is_limited_by_other_pools,
    )
