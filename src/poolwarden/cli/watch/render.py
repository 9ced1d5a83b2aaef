"""Renders one frame of `watch` for the terminal, with the most important section first."""

from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from poolwarden.cli.charts import CHARTS, render_diagnosis, render_sparkline
from poolwarden.cli.output import create_plain_text
from poolwarden.diagnosis.view_model import PoolViewModel
from poolwarden.text import format_count, format_duration
from poolwarden.watch.messages import (
    describe_detached,
    describe_detached_leaks,
    describe_ended_processes,
    describe_missing_pools,
    describe_reclaimed_leaks,
    get_leak_remedy,
)


class _StateFormat(NamedTuple):
    symbol: str
    label: str
    style: str


# In descending order of severity. The symbols differ, so no state depends on colour alone.
_STATE_FORMATS: Final = {
    "leaked": _StateFormat("!", "leaked", "bold red"),
    "held": _StateFormat("◐", "held idle", "yellow"),
    "sql": _StateFormat("●", "in SQL", "blue"),
    "idle": _StateFormat("○", "idle", "green"),
    "opening": _StateFormat("+", "opening", "dim"),
    "dead": _StateFormat("x", "dead", "dim"),
}
# These rows have no connection, so the legend omits them.
_HOLDER_FORMATS: Final = _STATE_FORMATS | {
    "detached": _StateFormat("", "detached", "cyan"),
    "detached_leak": _StateFormat("", "leaked, detached", "bold red"),
}
_NUMERIC_COLUMNS: Final = ("In use", "Detached", "Waiting", "Count", "Longest", "Reclaimed")
_MAX_SYMBOL_COUNT: Final = 20  # per pool
_MAX_LIVE_ROW_COUNT: Final = 8  # per table


def render_screen(frame: PoolViewModel, history: Sequence[PoolViewModel], width: int) -> Group:
    """An empty `history` means `--once`, which prints every row and no charts."""
    sections = _render_sections(frame, history, width, _MAX_LIVE_ROW_COUNT if history else None)
    return Group(*[item for section in sections for item in (Text(), section)][1:])


def _render_sections(
    frame: PoolViewModel, history: Sequence[PoolViewModel], width: int, row_limit: int | None
) -> Iterator[RenderableType]:
    pools, sample, diagnosis = frame["pools"], frame["sample"], frame["diagnosis"]
    if pools:
        process_count = len({pool["process"] for pool in pools})
        yield create_plain_text(
            f"{format_count(len(pools), 'pool')} in "
            f"{process_count} process{'es' * (process_count != 1)}: "
            f"{sample['total']:,} open, {sample['in_use']:,} in use, {sample['waiting']:,} waiting",
            "bold",
        )
    elif not frame["problems"]:
        yield create_plain_text(". ".join(describe_missing_pools(frame)))
    if notices := [*frame["problems"], *describe_ended_processes(frame["ended"])]:
        yield Group(*(create_plain_text(notice, "yellow") for notice in notices))
    if not pools:
        return
    if detached := describe_detached(frame):
        yield create_plain_text(detached, "cyan")
    detached_leaks = describe_detached_leaks(frame)
    if diagnosis:
        title = create_plain_text(
            f"Pool {diagnosis['pool']} in process {diagnosis['process']}", "bold"
        )
        yield Group(title, render_diagnosis(diagnosis["report"], width))
    elif sample["errors"]:
        yield create_plain_text("Checkouts are failing.", "red")
    elif not (frame["problems"] or frame["reclaimed"] or detached_leaks):
        yield create_plain_text("Nothing is wrong.", "green")
    if detached_leaks:
        yield create_plain_text(detached_leaks, "bold red")
    if frame["reclaimed"]:
        summary = create_plain_text(describe_reclaimed_leaks(frame["reclaimed"]), "bold red")
        table = _render_reclaimed(frame["reclaimed"][:row_limit])
        yield Group(summary, create_plain_text(f"Fix: {get_leak_remedy(frame)}", "green"), table)
    yield _render_pools(pools, row_limit)
    if frame["holders"]:
        yield _render_holders(frame["holders"][:row_limit])
    if frame["waiters"]:
        yield _render_waiters(frame["waiters"][:row_limit])
    if history:
        yield _render_charts(history, width)


def _create_table(*headers: str) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        is_numeric = header in _NUMERIC_COLUMNS
        table.add_column(header, justify="right" if is_numeric else "left", overflow="fold")
    return table


def _render_pools(pools: list[PoolViewModel], row_limit: int | None) -> Group:
    table = _create_table(
        "Process", "Pool", "In use", "Detached", "Waiting", "Connections", "Cause"
    )
    shown = sorted(pools, key=lambda pool: (not pool["diagnosis"], not pool["reclaimed"]))
    for pool in shown[:row_limit]:
        states = sorted(pool["connections"], key=list(_STATE_FORMATS).index)
        formats = [_STATE_FORMATS[state] for state in states[:_MAX_SYMBOL_COUNT]]
        symbols = Text.assemble(*((symbol, style) for symbol, _, style in formats))
        cause = "leak, reclaimed" if pool["reclaimed"] else ""
        table.add_row(
            create_plain_text(pool["process"]),
            create_plain_text(pool["name"]),
            create_plain_text(f"{pool['in_use']}/{pool['max_size']}"),
            create_plain_text(pool["detached"]),
            create_plain_text(pool["waiting"]),
            symbols + "…" * (len(states) > _MAX_SYMBOL_COUNT),
            create_plain_text(pool["diagnosis"]["cause"] if pool["diagnosis"] else cause, "red"),
        )
    legend = Text("  ").join(
        Text(f"{symbol} {label}", style) for symbol, label, style in _STATE_FORMATS.values()
    )
    if omitted_count := len(pools) - table.row_count:
        return Group(
            table, create_plain_text(f"and {omitted_count} more: --once shows all"), legend
        )
    return Group(table, legend)


def _render_reclaimed(rows: list[PoolViewModel]) -> Table:
    table = _create_table("Reclaimed", "Taken at", "Process")
    for row in rows:
        pids = ", ".join(map(str, row["processes"]))
        table.add_row(f"{row['count']:,}", create_plain_text(row["site"]), create_plain_text(pids))
    return table


def _render_holders(rows: list[PoolViewModel]) -> Table:
    table = _create_table("Count", "Holders", "Longest", "Taken at")
    for row in rows:
        _, label, style = _HOLDER_FORMATS[row["state"]]
        lines = [create_plain_text(f"{row['site']} in {row['function']}()")]
        if row["state"] in ("held", "detached") and row["now_at"]:
            lines.append(create_plain_text(f"now at {row['now_at']}", "dim"))
        if row["statement"]:
            lines.append(create_plain_text(row["statement"], "dim"))
        longest = format_duration(row["longest"])
        table.add_row(
            create_plain_text(row["count"]), Text(label, style), longest, Text("\n").join(lines)
        )
    return table


def _render_waiters(rows: list[PoolViewModel]) -> Table:
    table = _create_table("Waiting", "Longest", "At")
    for row in rows:
        table.add_row(
            create_plain_text(row["count"]),
            format_duration(row["longest"]),
            create_plain_text(row["site"]),
        )
    return table


def _render_charts(history: Sequence[PoolViewModel], width: int) -> Table:
    table = Table(box=None, pad_edge=False, show_header=False)
    cell_count = max(width - 22, 10)
    for key, (label, format_value, style) in CHARTS.items():
        values = [sample[key] for sample in history][-cell_count:]
        maximum = max(value or 0 for value in values)
        latest = format_value(values[-1] or 0).rjust(8)
        table.add_row(label, latest, render_sparkline(values, cell_count, maximum, style))
    return table
