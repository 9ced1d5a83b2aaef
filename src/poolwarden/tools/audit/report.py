"""Runs an audit, and collects its tables, findings and unknowns."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from poolwarden.tools.audit.capacity import check_capacity
from poolwarden.tools.audit.configuration import read_deployments
from poolwarden.tools.audit.file_access import confine_reads
from poolwarden.tools.audit.findings import EXHAUSTION_RULES, RULES, AuditFinding
from poolwarden.tools.audit.loads import UNKNOWN_HOST, ServerLoad, Topology
from poolwarden.tools.audit.settings import (
    ASSUMED_IMAGE,
    UNCERTAIN_POOL,
    UNLIMITED,
    Client,
    Diagnostics,
    Location,
    Overrides,
    Unknown,
)
from poolwarden.tools.audit.source_tree import SourceTree
from poolwarden.tools.audit.targets import LOCALHOST, UNRESOLVED, is_local
from poolwarden.tools.audit.timeouts import check_timeouts, is_long_default


@dataclass(frozen=True)
class Report:
    topologies: list[Topology]
    findings: list[AuditFinding]
    suppressed: list[AuditFinding]
    unknowns: list[Unknown]
    notes: list[str]
    file_count: int
    is_complete: bool
    """False if something outside the deployments may connect, so that every peak is uncertain."""

    @property
    def can_exhaust(self) -> bool | None:
        """None when nothing is known to exceed a limit, but something is unknown."""
        if any(finding.kind in EXHAUSTION_RULES for finding in (*self.findings, *self.suppressed)):
            return True
        return None if self.unknowns else False

    def is_peak_certain(self, topology: Topology, load: ServerLoad) -> bool:
        return (
            self.is_complete
            and not any(unknown.affects_peak for unknown in topology.deployment.unknowns)
            and all(client.is_certain for client in topology.list_all_clients(load))
            and not any(database.pool_size.uncertainty for database, _ in load.databases)
        )


def run_audit(
    paths: Sequence[Path], overrides: Overrides, ignored_rules: Collection[str] = ()
) -> Report:
    with confine_reads(paths):
        return _create_report(paths, overrides, ignored_rules)


def _create_report(
    paths: Sequence[Path], overrides: Overrides, ignored_rules: Collection[str]
) -> Report:
    diagnostics = Diagnostics()
    tree = SourceTree(paths, diagnostics, overrides.excluded_patterns)
    topologies = [
        Topology(deployment, overrides) for deployment in read_deployments(tree, overrides)
    ]
    topologies = _remove_unused_pgbouncers(topologies, overrides)
    deployment_names: dict[AuditFinding, dict[str, None]] = {}
    for topology in topologies:
        capacity_findings = _check_required_capacity(topology, overrides, diagnostics)
        for finding in (*capacity_findings, *check_timeouts(topology, overrides.idle_drop)):
            deployment_names.setdefault(finding, {})[topology.deployment.name] = None
    findings = [
        replace(finding, details=(*finding.details, f"In deployment: {'; '.join(names)}"))
        if len(names) < len(topologies)
        else finding
        for finding, names in deployment_names.items()
    ]
    findings += [
        AuditFinding("ignored_setting", summary, remedy, (str(location),), location=location)
        for location, summary, remedy in dict.fromkeys(diagnostics.ignored_settings)
    ]
    findings.sort(key=lambda finding: list(RULES).index(finding.kind))
    unknowns = [unknown for topology in topologies for unknown in _iter_unknowns(topology)]
    notes = [*diagnostics.notes, *(note for t in topologies for note in _iter_notes(t, overrides))]
    reader_unknowns = [*diagnostics.module_errors, *diagnostics.unknowns]
    shared_unknowns = set(reader_unknowns).difference(*(t.deployment.unknowns for t in topologies))
    return Report(
        topologies,
        [finding for finding in findings if finding.kind not in ignored_rules],
        [finding for finding in findings if finding.kind in ignored_rules],
        [
            unknown._replace(message=unknown.message.replace(UNRESOLVED, "?"))
            for unknown in dict.fromkeys([*unknowns, *reader_unknowns])
        ],
        list(dict.fromkeys(notes)),
        tree.file_count,
        not any(unknown.affects_peak for unknown in shared_unknowns),
    )


def _check_required_capacity(
    topology: Topology, overrides: Overrides, diagnostics: Diagnostics
) -> list[AuditFinding]:
    """A limit that is exceeded only with optional Compose profiles is an unknown instead."""
    findings, deployment = list(check_capacity(topology)), topology.deployment
    profiles = sorted({name for client in deployment.iter_clients() for name in client.profiles})
    if not profiles:
        return findings
    services = [s for s in deployment.services if not any(c.profiles for cs in s for c in cs)]
    required = Topology(replace(deployment, services=services), overrides)
    kinds = {finding.kind for finding in check_capacity(required)}
    for finding in (finding for finding in findings if finding.kind not in kinds):
        message = f"if the profiles are enabled ({', '.join(profiles)}), {finding.summary}"
        diagnostics.unknowns.append(Unknown(message, finding.location, affects_peak=False))
    return [finding for finding in findings if finding.kind in kinds]


def _remove_unused_pgbouncers(topologies: list[Topology], overrides: Overrides) -> list[Topology]:
    """A pgbouncer.ini that no container mounts belongs to the deployments that connect to it."""
    used = [set(map(t.find_pgbouncer, t.deployment.iter_clients())) for t in topologies]
    claimed = {p for own in used for p in own if p and not p.hostnames}
    result = []
    for topology, own in zip(topologies, used, strict=True):
        deployment = topology.deployment
        pgbouncers = [p for p in deployment.pgbouncers if p in own or p not in claimed]
        if pgbouncers != deployment.pgbouncers:
            topology = Topology(replace(deployment, pgbouncers=pgbouncers), overrides)
        result.append(topology)
    return result


def describe_server(client: Client, topology: Topology) -> str:
    target = client.pool.target
    if target.kind in ("embedded", "other"):
        return "in-process" if target.kind == "embedded" else "another DBMS"
    if topology.find_pgbouncer(client):
        return "PgBouncer"
    return ", ".join(dict.fromkeys(load.name for load in topology.list_loads(target)))


def _iter_unknowns(topology: Topology) -> Iterator[Unknown]:
    deployment = topology.deployment
    clients = list(deployment.iter_clients())
    if not clients and not deployment.pgbouncers:
        yield Unknown("No pool or database client was found, so no limit was checked.")
    settings = [load.limit.setting for load in topology.loads if load.limit]
    settings += [database.pool_size for p in deployment.pgbouncers for database in p.databases]
    settings += [s for p in deployment.pgbouncers for s in (p.max_client_conn, p.instances)]
    unknown_hosts: dict[tuple[Location, str], dict[str, None]] = {}
    for client in clients:
        pool, location = client.pool, client.pool.max_size.location
        if pool.target.kind == "other":
            yield Unknown(
                f"{client.service}'s database is neither PostgreSQL nor MySQL, "
                "so no limit was checked",
                location,
            )
        if pool.target.kind in ("embedded", "other"):
            continue
        settings += [*client.factors, *filter(None, [pool.budget])]
        if pool.unknown:
            yield pool.unknown
        server = describe_server(client, topology)
        if not pool.target.addresses and server != UNKNOWN_HOST:
            unknown_hosts.setdefault((pool.location, server), {})[client.service] = None
        is_external = not all(load.limit for load in topology.list_loads(pool.target))
        if pool.target.addresses and pool.target.uncertainty and is_external:
            message = f"the settings that name {server} are uncertain: {pool.target.uncertainty}"
            yield Unknown(message, pool.location)
        if pool.max_size.value == UNLIMITED and not topology.is_direct(client):
            yield Unknown(
                f"{client.service} has no connection limit, so it may reach max_client_conn",
                location,
            )
    for (location, server), services in unknown_hosts.items():
        names = ", ".join(services)
        yield Unknown(
            f"the database host of {names} is unknown; it was counted against {server}", location
        )
    for setting in settings:
        if setting.uncertainty not in ("", ASSUMED_IMAGE, UNCERTAIN_POOL):
            state = (
                f"was counted as {setting.format_count()}, but"
                if setting.is_resolved
                else "is unknown:"
            )
            yield Unknown(f"{setting.name} {state} {setting.uncertainty}", setting.location)
    for load in topology.loads:
        if load.limit is None:
            server = "the server" if load.name == UNKNOWN_HOST else load.name
            yield Unknown(
                f"The connection limit of {server} was not checked. "
                "Give --max-connections, postgresql.conf or my.cnf."
            )


def _iter_notes(topology: Topology, overrides: Overrides) -> Iterator[str]:
    pools = [c.pool for c in topology.deployment.iter_clients() if c.pool.target.kind != "embedded"]
    if overrides.idle_drop is None and any(pool.max_lifetime for pool in pools):
        yield "The network's idle timeout was not checked. Give --idle-drop, such as 350s."
    for client in topology.deployment.iter_clients():
        loads = topology.list_loads(client.pool.target)
        if is_local(client.pool.target) and loads and LOCALHOST not in loads[0].name:
            server = describe_server(client, topology)
            yield f"{client.service}'s host, localhost, was taken to be {server}."
    for timeout in (pool.timeout for pool in pools):
        if timeout and is_long_default(timeout):
            yield (
                f"{timeout.name} defaults to {timeout.format_duration()}. "
                "About 5 s keeps the queue short when a pool is full."
            )
    has_server_file = any(
        load.server and load.server.idle_session_timeout for load in topology.loads
    )
    if not has_server_file and any(pool.statement_timeout is None for pool in pools):
        yield "The server's timeouts were not checked. Give postgresql.conf or my.cnf."
