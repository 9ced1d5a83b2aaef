"""Prints the doctor's report to the terminal."""

from typing import Final

from rich.console import Console
from rich.table import Table

from poolwarden.cli.doctor.render_fleet import print_fleets, print_pgbouncer
from poolwarden.cli.findings import print_finding, print_findings, print_paragraph
from poolwarden.cli.output import create_console, create_plain_text
from poolwarden.text import format_count, format_duration
from poolwarden.tools.doctor.descriptions import format_shares
from poolwarden.tools.doctor.fleets import list_fleets
from poolwarden.tools.doctor.report import Report, summarize_samples, summarize_sessions
from poolwarden.tools.doctor.views import Server

_MAX_ROWS: Final = 5
_MAX_POOLS: Final = 10
_MAX_FINDINGS: Final = 10


def print_report(report: Report) -> None:
    server, pools, out = report.server, report.pools, create_console()
    if server:
        slots = server.slots
        reserved = f" ({slots.reserved} more are reserved)" if slots.reserved else ""
        heading = f"{server.version}: {slots.used:,} of {slots.usable:,} slots in use{reserved}"
        print_paragraph(out, heading, style="bold")
    for pool in sorted(pools, key=lambda pool: not pool.is_full)[:_MAX_POOLS]:
        print_paragraph(out, f"{pool.library} pool {pool.name}: {pool}")
    if len(pools) > _MAX_POOLS:
        print_paragraph(out, f"--json has all {len(pools):,} pools.")
    if report.pgbouncer:
        print_pgbouncer(out, report.pgbouncer, pools)
    if server and server.clients:
        out.print()
        out.print(_build_session_table(server))
        _print_shares(out, server)
        print_fleets(out, list_fleets(server))
    print_findings(out, report.findings[:_MAX_FINDINGS])
    for advice in report.advice:
        print_finding(out, advice, "Advice", "yellow")
    out.print()
    _print_conclusion(out, report)


def _print_shares(out: Console, server: Server) -> None:
    summary = summarize_samples(server)
    out.print()
    print_paragraph(out, format_shares(summary["states"]), "Session time  ")
    if summary["wait_events"]:
        print_paragraph(out, format_shares(summary["wait_events"]), "Wait events   ")


def _print_conclusion(out: Console, report: Report) -> None:
    if findings := report.findings:
        omitted = "; --json has them all" if len(findings) > _MAX_FINDINGS else ""
        causes = ", ".join(dict.fromkeys(finding.kind for finding in findings))
        count = format_count(len(findings), "finding")
        print_paragraph(out, f"{count}: {causes}{omitted}.", style="bold red")
        return
    conclusion = "No findings in PgBouncer. Give the server's URL to see its sessions too."
    if server := report.server:
        samples = format_count(len(server.samples), "sample")
        conclusion = f"No findings in {samples} over {format_duration(server.sample_duration)}."
    print_paragraph(out, conclusion, style="bold green")
    if not report.pools:
        print_paragraph(
            out, "The server cannot show a leak or a small pool. Add --metrics to check."
        )


def _build_session_table(server: Server) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    table.add_column("Sessions by", no_wrap=True)
    table.add_column("", max_width=26, overflow="fold")
    table.add_column("Count", justify="right")
    table.add_column("Longest", justify="right", no_wrap=True)
    table.add_column("")
    for title, rows in summarize_sessions(server).items():
        for index, row in enumerate(rows[:_MAX_ROWS]):
            is_visible = row["longest"] is not None
            table.add_row(
                "" if index else title,
                create_plain_text(row["name"]),
                f"{row['sessions']:,}",
                format_duration(row["longest"]) if is_visible else "",
                row["longest_state"] if is_visible and title != "state" else "",
            )
        if omitted := rows[_MAX_ROWS:]:
            session_count = sum(row["sessions"] for row in omitted)
            table.add_row("", format_count(len(omitted), "other"), f"{session_count:,}")
    return table
