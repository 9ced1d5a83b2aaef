"""Rules that add connections up and compare them with a limit."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from poolwarden.text import format_count
from poolwarden.tools.audit.findings import AuditFinding
from poolwarden.tools.audit.loads import (
    UNKNOWN_HOST,
    Limit,
    ServerLoad,
    Topology,
    get_min_size,
    sum_connections,
)
from poolwarden.tools.audit.settings import (
    UNLIMITED,
    Client,
    PgBouncerDatabase,
    PgBouncerSettings,
    Setting,
)

_MAX_CITED = 8


def check_capacity(topology: Topology) -> Iterator[AuditFinding]:
    for load in topology.loads:
        if load.limit and load.limit.setting.is_resolved:
            yield from _check_server(load, load.limit)
            yield from _check_min_sizes(
                topology.list_direct_clients(load, get_min_size), load.limit
            )
            yield from _check_pgbouncer_pools(load, load.limit)
    for client in topology.deployment.iter_clients():
        if topology.is_direct(client) and not _is_bounded(client):
            yield _report_unbounded(client, topology)
        yield from _check_budget(client, topology)
    for pgbouncer in topology.deployment.pgbouncers:
        yield from _check_pgbouncer_clients(pgbouncer, topology)


def _is_bounded(client: Client) -> bool:
    return sum_connections([client], in_deploy=True) < UNLIMITED


def _describe_clients(clients: Sequence[Client]) -> str:
    services = dict.fromkeys(client.service for client in clients)
    if len(services) > 1:
        return format_count(len(services), "service")
    workers = sum(int(setting.value) for setting in {client.workers for client in clients})
    instances = format_count(int(clients[0].instances.value), "instance")
    return instances + (f" x {workers:,} workers" if workers > 1 else "")


def _cite_clients(clients: Sequence[Client]) -> list[str]:
    largest = sorted(clients, key=lambda client: -client.count_connections(in_deploy=True))
    settings = (
        setting
        for client in largest[:_MAX_CITED]
        for setting in (client.pool.max_size, client.pool.budget, client.workers, client.instances)
        if setting and (setting.value > 1 or setting is client.pool.max_size)
    )
    return list(dict.fromkeys(setting.cite_count() for setting in settings))


def _report_excess(
    clients: Sequence[Client], capacity: str, remedy: str, *citations: str
) -> AuditFinding:
    steady, peak = (int(sum_connections(clients, in_deploy=flag)) for flag in (False, True))
    in_deploy = f" ({peak:,} in a rolling deploy)" if peak > steady else ""
    largest = max(clients, key=lambda client: client.count_connections(in_deploy=True))
    return AuditFinding(
        "oversubscribed",
        f"{_describe_clients(clients)} can open {format_count(steady, 'connection')}"
        f"{in_deploy}, and {capacity}.",
        remedy,
        (*_cite_clients(clients), *citations),
        location=largest.pool.max_size.location,
    )


def _report_unbounded(client: Client, topology: Topology) -> AuditFinding:
    size = client.pool.max_size
    kinds = {load.kind for load in topology.list_loads(client.pool.target)}
    remedy = f"Give {size.name} a limit."
    if "no pool" in client.pool.library and kinds == {"mysql"}:
        remedy = "Use a pool with a maximum size, or limit the server's concurrent requests."
    elif "no pool" in client.pool.library:
        remedy = "Use a pool with a maximum size, or put PgBouncer in front."
        if client.pool.library.startswith("Django"):
            remedy = "Set OPTIONS['pool'] in DATABASES, or put PgBouncer in front."
    return AuditFinding(
        "unbounded_pool",
        f"{client.service} opens a connection for each concurrent request, with no limit.",
        remedy,
        (size.cite_count(),),
        location=size.location,
    )


def _scale_settings(
    demands: Sequence[tuple[Setting, int]], capacity: float, minimum: int
) -> str | None:
    """Reduce each setting in proportion, so that its copies fit in `capacity`.

    Return None if they cannot fit with every setting at `minimum` or more.
    """
    copies: dict[Setting, int] = {}
    for setting, count in demands:
        copies[setting] = copies.get(setting, 0) + count
    total = sum(setting.value * count for setting, count in copies.items())
    values = {s: max(minimum, int(s.value * capacity / total)) for s in copies} if total else {}
    if not values or sum(values[setting] * count for setting, count in copies.items()) > capacity:
        return None
    changed = [setting for setting in values if values[setting] != setting.value] or list(values)
    has_several = len({setting.location for setting in values}) > 1
    changes = dict.fromkeys(
        f"{setting.name} = {values[setting]}" + (f" at {setting.location}" if has_several else "")
        for setting in changed
    )
    return ", ".join(list(changes)[:_MAX_CITED])


def _suggest_budgets(clients: Sequence[Client], capacity: float) -> str | None:
    """Budgets that leave a fifth of `capacity` for admission attempts and administrators."""
    if any("poolwarden" not in c.pool.library or c.pool.target.kind == "mysql" for c in clients):
        return None
    demands = [
        (
            replace(
                c.pool.budget or c.pool.max_size,
                name="budget",
                value=sum_connections([c], in_deploy=True),
            ),
            1,
        )
        for c in clients
    ]
    process_count = max(client.count_processes(in_deploy=True) for client in clients)
    return _scale_settings(demands, capacity * 4 // 5, minimum=process_count)


def _check_server(load: ServerLoad, limit: Limit) -> Iterator[AuditFinding]:
    clients = list(filter(_is_bounded, load.clients))
    pgbouncer_count = load.count_pgbouncer_connections()
    capacity = int(max(0, limit.usable - pgbouncer_count))
    if sum_connections(clients, in_deploy=True) <= capacity:
        return
    demands = [(c.pool.max_size, c.count_processes(in_deploy=True)) for c in clients]
    is_scalable = all(setting.value < UNLIMITED for setting, _ in demands)
    sizes = _scale_settings(demands, capacity, minimum=1) if is_scalable else None
    alternative = "put PgBouncer in front"
    if load.kind == "mysql":
        alternative = "raise max_connections"
    elif pgbouncer_count:
        alternative = "connect through PgBouncer's port"
    if (budgets := _suggest_budgets(clients, capacity)) and any(c.pool.budget for c in clients):
        remedy = f"Set {budgets}."
    elif sizes:
        remedy = f"Set {sizes}, {f'or set {budgets}, ' if budgets else ''}or {alternative}."
    else:
        mode = "" if load.kind == "mysql" else ", in transaction mode"
        remedy = f"Run fewer workers or instances, or {alternative}{mode}."
    server = "the server" if load.name == UNKNOWN_HOST else f"the server {load.name}"
    beside = f" beside PgBouncer's {pgbouncer_count:,}" if pgbouncer_count else ""
    yield _report_excess(
        clients, f"{server} has capacity for {capacity:,}{beside}", remedy, str(limit)
    )


def _check_min_sizes(clients: Sequence[Client], limit: Limit) -> Iterator[AuditFinding]:
    total = int(sum_connections(clients, in_deploy=False, get_size=get_min_size))
    if total and total >= limit.usable:
        demands = [
            (size, c.count_processes(in_deploy=True))
            for c in clients
            if (size := c.pool.min_size) and size.value
        ]
        yield AuditFinding(
            "floors_fill_server",
            f"With no traffic at all, {_describe_clients(clients)} will hold "
            f"{format_count(total, 'connection')}, and "
            f"the server has capacity for {limit.usable:,.0f}.",
            f"Set {_scale_settings(demands, limit.usable // 2, minimum=0)}.",
            (*dict.fromkeys(size.cite_count() for size, _ in demands[:_MAX_CITED]), str(limit)),
            location=demands[0][0].location,
        )


def _check_budget(client: Client, topology: Topology) -> Iterator[AuditFinding]:
    budget = client.pool.budget
    if budget is None:
        return
    is_behind_pgbouncer = topology.find_pgbouncer(client) is not None
    process_count = client.count_processes(in_deploy=True)
    if is_behind_pgbouncer or client.pool.target.kind not in (None, "postgresql"):
        cause = "behind PgBouncer" if is_behind_pgbouncer else "on a database other than PostgreSQL"
        summary = f"A budget cannot work {cause}, so the pool will not open."
        yield AuditFinding(
            "budget_cannot_work",
            summary,
            "Remove budget.",
            (budget.cite_count(),),
            location=budget.location,
        )
    elif budget.value < process_count:
        yield AuditFinding(
            "budget_too_small",
            f"{_describe_clients([client])} make {process_count:,} processes in a deploy, and the "
            "budget has less than one connection for each.",
            f"Set budget = {process_count} or more if the server has capacity, or remove it and "
            "put "
            "PgBouncer in front.",
            (budget.cite_count(),),
            location=budget.location,
        )


def _describe_database(database: PgBouncerDatabase, instance_count: int = 1) -> str:
    text = database.pool_size.cite_count()
    if database.reserve_pool_size:
        text += f", plus {database.reserve_pool_size:,} in reserve"
    if database.user_count > 1:
        text += f", for each of {database.user_count:,} users"
    if (
        database.pool_size.value + database.reserve_pool_size
    ) * database.user_count != database.max_server_connections:
        text += ", changed by [users] or a max_* limit"
    text += f": {database.max_server_connections:,} for {database.name}"
    return text + (f", in each of {instance_count:,} instances" if instance_count > 1 else "")


def _check_pgbouncer_pools(load: ServerLoad, limit: Limit) -> Iterator[AuditFinding]:
    databases, usable = load.databases, int(limit.usable)
    if (total := load.count_pgbouncer_connections()) > usable:
        share = usable // sum(count for _, count in databases)
        yield AuditFinding(
            "pgbouncer_oversubscribed",
            f"PgBouncer's pools can open {total:,} connections, "
            f"and the server has capacity for {usable:,}.",
            f"Set max_db_connections = {share} for each database; it caps all of its pools "
            "together."
            if share
            else "There are more databases than slots. Raise max_connections, or add a server.",
            (*(_describe_database(*pair) for pair in databases[:_MAX_CITED]), str(limit)),
            location=databases[0][0].pool_size.location,
        )
    minimum = sum(database.min_server_connections * count for database, count in databases)
    if minimum and minimum >= usable:
        pool_count = sum(database.user_count * count for database, count in databases)
        yield AuditFinding(
            "floors_fill_server",
            f"PgBouncer keeps {minimum:,} connections open, "
            f"and the server has capacity for {usable:,}.",
            f"Set min_pool_size = {usable // 2 // pool_count}.",
            (
                *dict.fromkeys(d.min_pool_size.cite_count() for d, _ in databases[:_MAX_CITED]),
                str(limit),
            ),
            location=databases[0][0].min_pool_size.location,
        )


def _check_pgbouncer_clients(
    pgbouncer: PgBouncerSettings, topology: Topology
) -> Iterator[AuditFinding]:
    instance_count = int(pgbouncer.instances.value) or 1

    def select_clients(is_included: Callable[[Client], bool]) -> list[Client]:
        return topology.select_clients(
            lambda c: topology.find_pgbouncer(c) is pgbouncer and _is_bounded(c) and is_included(c)
        )

    def check_limit(clients: list[Client], limit: Setting) -> Iterator[AuditFinding]:
        peak, capacity = int(sum_connections(clients, in_deploy=True)), limit.value * instance_count
        if peak > capacity:
            remedy = f"Set {limit.name} = {-(-peak // instance_count)} or more."
            yield _report_excess(
                clients, f"PgBouncer has capacity for {capacity:,.0f}", remedy, limit.cite_count()
            )

    all_clients = select_clients(lambda client: True)
    yield from check_limit(all_clients, pgbouncer.max_client_conn)
    user_limits = dict(pgbouncer.user_client_limits)
    for user in dict.fromkeys(client.pool.target.user for client in all_clients):
        limit = user_limits.get(user, pgbouncer.max_user_client_connections)
        yield from check_limit([c for c in all_clients if c.pool.target.user == user], limit)

    by_name = {database.name: database for database in pgbouncer.databases}
    for name in dict.fromkeys(client.pool.target.database for client in all_clients):
        clients = [client for client in all_clients if client.pool.target.database == name]
        # Clients that name no listed database may be spread over all of them.
        match = by_name.get(name) or (by_name.get("*") if name else None)
        databases = [match] if match else pgbouncer.databases
        if len(databases) == 1:
            yield from check_limit(clients, databases[0].max_client_connections)
        capacity = sum(database.max_server_connections for database in databases) * instance_count
        if (
            all(d.is_session_mode for d in databases)
            and sum_connections(clients, in_deploy=False) > capacity
        ):
            yield _report_excess(
                clients,
                f"in session mode each keeps one of PgBouncer's {capacity:,} to itself, "
                "so the rest wait",
                "Set pool_mode = transaction.",
                *map(_describe_database, databases[:_MAX_CITED]),
            )
