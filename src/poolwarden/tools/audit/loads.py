"""Assigns each client to the server or PgBouncer that it connects to, and adds them up."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from poolwarden.tools.audit.settings import (
    COMMAND_LINE,
    UNLIMITED,
    Client,
    Deployment,
    Overrides,
    PgBouncerDatabase,
    PgBouncerSettings,
    ServerSettings,
    Setting,
    Target,
)
from poolwarden.tools.audit.targets import DEFAULT_PORTS, LOCALHOST, is_same_host

UNKNOWN_HOST = "unknown host"
_DEFAULT_RESERVED = 3
_PGBOUNCER_PORT = 6432


@dataclass(frozen=True)
class Limit:
    setting: Setting
    reserved: int = 0

    @property
    def usable(self) -> float:
        return max(0, self.setting.value - self.reserved)

    def __str__(self) -> str:
        reserved = f", less {self.reserved:,} reserved" if self.reserved else ""
        return self.setting.cite_count() + reserved


@dataclass(eq=False)
class ServerLoad:
    name: str
    kind: str | None
    server: ServerSettings | None
    limit: Limit | None = None
    clients: list[Client] = field(default_factory=list)
    """Those that connect directly, from each service's most demanding alternative."""
    databases: list[tuple[PgBouncerDatabase, int]] = field(default_factory=list)
    """PgBouncer's pools on this server, each with its count of PgBouncer instances."""

    def count_pgbouncer_connections(self) -> int:
        return sum(database.max_server_connections * count for database, count in self.databases)

    def count_peak_connections(self) -> float:
        return sum_connections(self.clients, in_deploy=True) + self.count_pgbouncer_connections()


def get_max_size(client: Client) -> float:
    return client.pool.max_size.value


def get_min_size(client: Client) -> float:
    return client.pool.min_size.value if client.pool.min_size else 0


def sum_connections(
    clients: Sequence[Client],
    *,
    in_deploy: bool,
    get_size: Callable[[Client], float] = get_max_size,
) -> float:
    """Pools that share a budget count for no more than that budget."""
    totals: dict[object, float] = defaultdict(float)
    budgets: dict[object, float] = defaultdict(float)
    for client in clients:
        pool = client.pool
        key = pool.budget and (pool.name or pool.budget.location, pool.target.addresses)
        if process_count := client.count_processes(in_deploy):
            totals[key] += get_size(client) * process_count
        budgets[key] = max(budgets[key], pool.budget.value if pool.budget else UNLIMITED)
    return sum(min(total, budgets[key]) for key, total in totals.items())


def _matches_host(hostnames: Sequence[str], target: Target) -> bool:
    return any(
        is_same_host(hostname, host) or fnmatchcase(host.partition(".")[0], hostname)
        for hostname in hostnames
        for host, _ in target.addresses
    )


class Topology:
    def __init__(self, deployment: Deployment, overrides: Overrides) -> None:
        self.deployment = deployment
        self._overrides = overrides
        self._named = [
            (server, ServerLoad(server.hostnames[0], server.kind, server))
            for server in deployment.servers
            if server.hostnames
        ]
        self._external: list[ServerLoad] = []
        self._by_first_label: dict[str, list[tuple[str, int | None, ServerLoad]]] = defaultdict(
            list
        )
        self._routes: dict[Target, list[ServerLoad]] = {}
        databases = [
            (d, int(p.instances.value)) for p in deployment.pgbouncers for d in p.databases
        ]
        targets = [c.pool.target for c in deployment.iter_clients() if self.is_direct(c)]
        targets += [database.target for database, _ in databases]
        # Targets with an address come first: the rest may be any of the servers that those name.
        for target in sorted(
            dict.fromkeys(targets), key=lambda t: (not t.addresses, t.kind is None)
        ):
            self._routes[target] = list(dict.fromkeys(self._route_target(target)))
        self.loads = [*(load for _, load in self._named), *self._external]
        self.loads = self.loads or [ServerLoad(UNKNOWN_HOST, s.kind, s) for s in deployment.servers]
        for load in self.loads:
            load.limit = self._get_limit(load)
            load.clients = self.select_clients(self._create_filter(load))
        for pair in databases:
            for load in self.list_loads(pair[0].target):
                load.databases.append(pair)

    def is_direct(self, client: Client) -> bool:
        return client.pool.target.kind not in ("embedded", "other") and not self.find_pgbouncer(
            client
        )

    def list_loads(self, target: Target) -> list[ServerLoad]:
        return self._routes.get(target, [])

    def list_all_clients(self, load: ServerLoad) -> list[Client]:
        """The direct clients of every alternative, any of which may turn out to be the largest."""
        return list(filter(self._create_filter(load), self.deployment.iter_clients()))

    def list_direct_clients(
        self, load: ServerLoad, get_size: Callable[[Client], float]
    ) -> list[Client]:
        return self.select_clients(self._create_filter(load), get_size)

    def select_clients(
        self,
        is_included: Callable[[Client], bool],
        get_size: Callable[[Client], float] = get_max_size,
    ) -> list[Client]:
        """From each service, the included clients of the alternative that opens the most."""
        return [
            client
            for service in self.deployment.services
            for client in max(
                (list(filter(is_included, clients)) for clients in service),
                key=lambda clients: sum_connections(clients, in_deploy=True, get_size=get_size),
                default=[],
            )
        ]

    def find_pgbouncer(self, client: Client) -> PgBouncerSettings | None:
        target = client.pool.target
        if target.kind not in (None, "postgresql") or (client.pool.budget and not target.addresses):
            return None
        for pgbouncer in self.deployment.pgbouncers:
            if not target.addresses or _matches_host(pgbouncer.hostnames, target):
                return pgbouncer
            servers = [
                address for database in pgbouncer.databases for address in database.target.addresses
            ]
            for host, port in target.addresses:
                names_server = any(is_same_host(host, h) and port in (p, None) for h, p in servers)
                is_candidate = (
                    not pgbouncer.hostnames or host == LOCALHOST or port == _PGBOUNCER_PORT
                )
                if is_candidate and port in (pgbouncer.port, None) and not names_server:
                    return pgbouncer
        return None

    def _create_filter(self, load: ServerLoad) -> Callable[[Client], bool]:
        return lambda client: load in self.list_loads(client.pool.target) and self.is_direct(client)

    def _route_target(self, target: Target) -> list[ServerLoad]:
        """A host list counts in full against each host, since all may fail over to one."""

        def is_compatible(load: ServerLoad) -> bool:
            return None in (target.kind, load.kind) or target.kind == load.kind

        named = [load for _, load in self._named if is_compatible(load)]
        if not target.addresses:
            likely = [load for load in named if load.name in target.candidates]
            candidates = likely or [*named, *filter(is_compatible, self._external)]
            return candidates or [self._get_external_load(UNKNOWN_HOST, None, target)]
        loads = []
        for host, port in target.addresses:
            single = replace(target, addresses=((host, port),))
            matches = [
                load for server, load in self._named if _matches_host(server.hostnames, single)
            ]
            # A container's localhost is the default for running outside the deployment.
            loads += (
                matches
                or (named if host == LOCALHOST else [])
                or [self._get_external_load(host, port, target)]
            )
        return loads

    def _get_external_load(self, host: str, port: int | None, target: Target) -> ServerLoad:
        candidates = self._by_first_label[host.partition(".")[0]]
        for other_host, other_port, load in candidates:
            is_same_port = port == other_port or None in (port, other_port)
            is_same_kind = host != UNKNOWN_HOST or load.kind == target.kind
            if is_same_host(host, other_host) and is_same_port and is_same_kind:
                return load
        files = [
            s for s in self.deployment.servers if not s.hostnames and target.kind in (None, s.kind)
        ]
        name = host if port in (None, DEFAULT_PORTS.get(target.kind)) else f"{host}:{port}"
        load = ServerLoad(name, target.kind, files[0] if files else None)
        self._external.append(load)
        candidates.append((host, port or DEFAULT_PORTS.get(target.kind), load))
        return load

    def _get_limit(self, load: ServerLoad) -> Limit | None:
        overrides, server = self._overrides, load.server
        reserved = overrides.reserved
        if reserved is None:
            reserved = server.reserved if server else _DEFAULT_RESERVED
        if overrides.max_connections is not None:
            return Limit(
                Setting("--max-connections", overrides.max_connections, COMMAND_LINE), reserved
            )
        return Limit(server.max_connections, reserved) if server else None
