"""Findings behind PgBouncer, where a request can wait in its pool's queue and in PgBouncer's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Final, Literal

from poolwarden.text import format_count, format_duration
from poolwarden.tools.common.findings import Finding
from poolwarden.tools.doctor.pool_findings import find_pool_finding_behind_pooler
from poolwarden.tools.doctor.server_findings import NEARLY_FULL
from poolwarden.tools.doctor.views import PoolMetrics, Server

_MIN_QUEUE_DELAY: Final = 0.1  # shorter waits are normal in transaction mode


@dataclass(frozen=True)
class PgBouncerPool:
    """One database and user. Counts are medians of the samples. The field names are JSON keys."""

    database: str
    user: str
    mode: str
    size: int
    """The maximum number of server connections, or 0 if unlimited."""
    limited_by: str
    paused: bool
    clients: int
    waiting: int
    longest_wait: float
    in_use: int
    idle: int
    is_limited_by_other_pools: bool = False

    def __str__(self) -> str:
        longest = f", the longest {format_duration(self.longest_wait)}" if self.waiting else ""
        limit = f" of {self.size:,}" if self.size else ""
        return (
            f"{self.database} ({self.user}): {format_count(self.clients, 'client')}, "
            f"{self.waiting:,} waiting{longest}; {self.in_use:,}{limit} server connections in use"
        )


@dataclass(frozen=True)
class ClientLimit:
    setting: str
    scope: str
    """`PgBouncer`, `Database NAME` or `User NAME`."""
    clients: int
    limit: int


@dataclass(frozen=True)
class PgBouncer:
    version: str
    max_clients: int
    pools: tuple[PgBouncerPool, ...]
    client_limits: tuple[ClientLimit, ...] = ()
    """Those of databases and users, which PgBouncer has from 1.24."""

    @property
    def clients(self) -> int:
        return sum(pool.clients for pool in self.pools)


def find_bottleneck(
    pgbouncer: PgBouncer, pools: Sequence[PoolMetrics]
) -> Literal["pgbouncer", "application"] | None:
    if _list_queued_pools(pgbouncer, pools):
        return "pgbouncer"
    is_near_limit = bool(_list_reached_limits(pgbouncer))
    # A pool that waits below its maximum size cannot connect, which a client limit explains.
    if any(pool.is_full or (pool.still_waiting and not is_near_limit) for pool in pools):
        return "application"
    return "pgbouncer" if is_near_limit else None


def find_pgbouncer_findings(
    pgbouncer: PgBouncer,
    pools: Sequence[PoolMetrics],
    server: Server | None,
    *,
    server_is_congested: bool = False,
) -> Iterator[Finding]:
    queued = _list_queued_pools(pgbouncer, pools)
    yield from (_explain_queue(pool, server, server_is_congested) for pool in queued)
    for limit in _list_reached_limits(pgbouncer):
        yield Finding(
            "server_full",
            f"{limit.scope} has {format_count(limit.clients, 'client')}, and {limit.setting} is "
            f"{limit.limit:,}.",
            f"Raise {limit.setting}, and PgBouncer's limit on open files. A client connection "
            "takes no slot on the server.",
        )
    if not queued:
        linked_count = sum(pool.in_use for pool in pgbouncer.pools)
        for pool in pools:
            if finding := find_pool_finding_behind_pooler(
                pool, linked_count, server_is_congested=server_is_congested
            ):
                yield finding


def _list_queued_pools(pgbouncer: PgBouncer, pools: Sequence[PoolMetrics]) -> list[PgBouncerPool]:
    """A short wait also counts if most connections of a full application pool are in it."""
    is_full = any(pool.is_full for pool in pools)
    return [
        pool
        for pool in pgbouncer.pools
        if pool.waiting
        and (pool.longest_wait >= _MIN_QUEUE_DELAY or (is_full and pool.waiting >= pool.in_use))
    ]


def _list_reached_limits(pgbouncer: PgBouncer) -> list[ClientLimit]:
    overall = ClientLimit("max_client_conn", "PgBouncer", pgbouncer.clients, pgbouncer.max_clients)
    limits = (overall, *pgbouncer.client_limits)
    return [limit for limit in limits if limit.clients >= NEARLY_FULL * limit.limit]


def _explain_queue(
    pool: PgBouncerPool, server: Server | None, server_is_congested: bool
) -> Finding:
    cause = "server_full"
    if pool.paused:
        remedy = "The database is paused. Run RESUME on PgBouncer's console."
    elif not pool.size or not (pool.in_use or pool.idle or pool.is_limited_by_other_pools):
        cause = "unreachable"
        remedy = "PgBouncer cannot open a connection to the server. Its log gives the reason."
    elif pool.mode == "session":
        remedy = "Set pool_mode = transaction: in session mode an idle client keeps its connection."
    elif server_is_congested:
        remedy = f"Fix the findings on the server before you raise {pool.limited_by}."
    else:
        remedy = f"Shorten the transactions, or raise {pool.limited_by} if the server has room."
        if server:
            remedy += f" It has {format_count(server.slots.free, 'slot')} free."
    return Finding(
        cause,
        "Requests are waiting inside PgBouncer for a server connection.",
        f"{remedy} A larger pool in the application only lengthens this queue.",
        (str(pool),),
    )
