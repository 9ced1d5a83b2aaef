"""An audit's report, laid out for the terminal."""

from collections.abc import Iterator

from rich.console import Console
from rich.table import Table

from poolwarden.cli.findings import print_findings, print_paragraph
from poolwarden.cli.output import create_console, create_plain_text
from poolwarden.text import format_count
from poolwarden.tools.audit.loads import ServerLoad, Topology, sum_connections
from poolwarden.tools.audit.report import Report, describe_server
from poolwarden.tools.audit.settings import UNLIMITED, Client, Setting, Unknown

_MAX_LOCATIONS = 3
_VERDICTS = {
    True: ("Yes: the database's connections can be exhausted.", "bold red"),
    None: ("Unknown: no limit is known to be exceeded, but see the unknowns.", "bold yellow"),
    False: ("No: every pool fits its server.", "bold green"),
}


def print_report(report: Report) -> None:
    out = create_console()
    verdict, style = _VERDICTS[report.can_exhaust]
    print_paragraph(out, verdict, style=style)
    findings = format_count(len(report.findings), "finding") if report.findings else "No findings"
    suppressed = f" ({len(report.suppressed)} suppressed)" if report.suppressed else ""
    by_message: dict[str, list[Unknown]] = {}
    for unknown in report.unknowns:
        by_message.setdefault(unknown.message, []).append(unknown)
    unknowns = format_count(len(by_message), "unknown")
    print_paragraph(
        out, f"{findings}{suppressed} and {unknowns} in {format_count(report.file_count, 'file')}."
    )
    for topology in report.topologies:
        _print_deployment(out, report, topology)
    print_findings(out, report.findings)
    if report.unknowns or report.notes:
        out.print()
    for first, *others in by_message.values():
        locations = [str(unknown.location) for unknown in others[:_MAX_LOCATIONS]]
        if others[_MAX_LOCATIONS:]:
            locations.append(f"{len(others) - _MAX_LOCATIONS:,} more")
        suffix = f" (also at {', '.join(locations)})" if others else ""
        print_paragraph(out, f"{first}{suffix}", "Unknown: ")
    for note in report.notes:
        print_paragraph(out, note, "Note: ")


def _print_deployment(out: Console, report: Report, topology: Topology) -> None:
    deployment = topology.deployment
    out.print()
    if deployment.name:
        print_paragraph(out, deployment.name, "Deployment: ", "bold")
    rows = list(_iter_rows(topology))
    if rows:
        table = Table(box=None, pad_edge=False, header_style="bold")
        for heading in ("Service", "Pool", "Size x workers x instances", "Peak", "Server"):
            table.add_column(
                heading, overflow="fold", justify="right" if heading == "Peak" else "left"
            )
        for cells, _ in rows:
            table.add_row(*map(create_plain_text, cells))
        out.print(table)
        out.print()
    sources: dict[str, dict[str, None]] = {}
    for cells, lines in rows:
        sources.setdefault(cells[0], {}).update(dict.fromkeys(lines))
    for name, citations in sources.items():
        print_paragraph(out, name, "  ")
        for citation in citations:
            print_paragraph(out, citation, "    ", "dim")
    for load in topology.loads:
        _print_load(out, load, report.is_peak_certain(topology, load))


def _iter_rows(topology: Topology) -> Iterator[tuple[tuple[str, ...], list[str]]]:
    """Each row's cells, and the citations of its numbers."""
    for service in topology.deployment.services:
        for number, clients in enumerate(service, 1):
            for client in clients:
                label = (
                    f" ({client.pool.profile or f'command {number}'})" if len(service) > 1 else ""
                )
                name = "/".join(filter(None, (client.service, client.process)))
                yield _create_row(client, name + label, topology)
    for pgbouncer in topology.deployment.pgbouncers:
        for database in pgbouncer.databases:
            servers = ", ".join(load.name for load in topology.list_loads(database.target))
            size, instances = map(_format_factor, (database.pool_size, pgbouncer.instances))
            if database.reserve_pool_size:
                size = f"({size} + {database.reserve_pool_size:,} in reserve)"
            product = f"{size} x {format_count(database.user_count, 'user')} x {instances}"
            peak = f"{database.max_server_connections * pgbouncer.instances.value:,.0f}"
            peak += "?" if "?" in product else ""
            yield (
                ("PgBouncer", database.name, product, peak, servers),
                [database.pool_size.cite_count(), pgbouncer.max_client_conn.cite_count()],
            )


def _create_row(client: Client, name: str, topology: Topology) -> tuple[tuple[str, ...], list[str]]:
    size, workers, instances, surge = client.factors
    product = " x ".join(map(_format_factor, (size, workers, instances)))
    settings = [size, *filter(None, [client.pool.budget]), workers, instances]
    if surge.value:
        product += f" (+{_format_factor(surge)} in a deploy)"
        settings.append(surge)
    peak = _format_peak(sum_connections([client], in_deploy=True), client.is_certain)
    if client.pool.target.kind == "embedded":
        product, peak, settings = "-", "0", []
    citations = [setting.cite_count() for setting in settings]
    if client.pool.location != size.location or not settings:
        citations.insert(0, f"{client.pool.location}: configures the connection")
    library = client.pool.library + (f" ({client.pool.alias})" if client.pool.alias else "")
    return (name, library, product, peak, describe_server(client, topology)), citations


def _print_load(out: Console, load: ServerLoad, is_certain: bool) -> None:
    peak = _format_peak(load.count_peak_connections(), is_certain)
    limit = load.limit
    usable = (
        f"{limit.usable:,.0f} usable" if limit and limit.setting.is_resolved else "an unknown limit"
    )
    print_paragraph(out, f"Server {load.name}: a peak of {peak} against {usable}", "  ", "bold")
    if limit:
        print_paragraph(out, str(limit), "    ", "dim")
    if load.server and limit and limit.setting != load.server.max_connections:
        print_paragraph(
            out, f"{load.server.max_connections.cite_count()}, overridden", "    ", "dim"
        )
    if load.server and (idle := load.server.idle_session_timeout) and idle.value != UNLIMITED:
        print_paragraph(out, idle.cite_duration(), "    ", "dim")


def _format_factor(setting: Setting) -> str:
    if not setting.is_resolved:
        return "?"
    return setting.format_count() + ("?" if setting.uncertainty else "")


def _format_peak(count: float, is_certain: bool) -> str:
    if count == UNLIMITED:
        return "unlimited"
    return f"{count:,.0f}{'' if is_certain else '?'}"
