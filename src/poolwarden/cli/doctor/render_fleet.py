"""Prints each poolwarden pool's processes, and PgBouncer's pools."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Table

from poolwarden.cli.findings import print_paragraph
from poolwarden.cli.output import create_plain_text
from poolwarden.tools.doctor.fleets import PoolFleet
from poolwarden.tools.doctor.pgbouncer import PgBouncer, find_bottleneck
from poolwarden.tools.doctor.views import PoolMetrics

_MAX_ROWS = 6
_COLUMNS = {"sessions": "Sessions", "busy": "Busy", "max_size": "max_size"}
_BUDGET_COLUMNS = {"holds": "Share", "wants": "Demand"}
_CONCLUSIONS = {
    "pgbouncer": "The bottleneck is PgBouncer, not the application's pool.",
    "application": "The bottleneck is the application's pool, not PgBouncer.",
    None: "Neither PgBouncer nor the application's pool has a lasting queue.",
}
_NO_METRICS_CONCLUSION = (
    "PgBouncer has no lasting queue, so any long wait is in the application's pool."
)


def print_fleets(out: Console, fleets: Sequence[PoolFleet]) -> None:
    for fleet in fleets[:_MAX_ROWS]:
        out.print()
        print_paragraph(out, f"Pool {fleet}", style="bold")
        columns = _COLUMNS | (_BUDGET_COLUMNS if fleet.budgeted else {})
        table = Table("Process", box=None, pad_edge=False, header_style="bold")
        table.add_column("Host", overflow="fold")
        for title in columns.values():
            table.add_column(title, justify="right", no_wrap=True)
        for process in fleet.processes[:_MAX_ROWS]:
            values = (getattr(process, field) for field in columns)
            cells = ("" if value is None else f"{value:,}" for value in values)
            table.add_row(process.id, create_plain_text(process.host), *cells)
        if omitted := [process.sessions for process in fleet.processes[_MAX_ROWS:]]:
            count_range = "-".join(f"{count:,}" for count in sorted({min(omitted), max(omitted)}))
            table.add_row(f"{len(omitted):,} more", "", f"{count_range} each")
        out.print(table)
    if len(fleets) > _MAX_ROWS:
        print_paragraph(out, f"--json has all {len(fleets):,} pools.")


def print_pgbouncer(out: Console, pgbouncer: PgBouncer, pools: Sequence[PoolMetrics]) -> None:
    heading = f"{pgbouncer.version}: {pgbouncer.clients:,} of {pgbouncer.max_clients:,} clients"
    print_paragraph(out, heading, style="bold")
    for pool in pgbouncer.pools[:_MAX_ROWS]:
        print_paragraph(out, str(pool), "  ")
    bottleneck = find_bottleneck(pgbouncer, pools)
    print_paragraph(
        out, _CONCLUSIONS[bottleneck] if bottleneck or pools else _NO_METRICS_CONCLUSION
    )
