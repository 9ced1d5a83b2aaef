"""The summary of a simulation, or of two side by side."""

from collections.abc import Iterator, Sequence
from typing import Final

from rich.table import Table

from poolwarden.cli.charts import CHARTS, Show, format_quantity, render_diagnosis, render_sparkline
from poolwarden.cli.findings import print_paragraph
from poolwarden.cli.output import create_console, create_plain_text
from poolwarden.text import format_count, format_duration
from poolwarden.tools.simulation.scenario import Scenario
from poolwarden.tools.simulation.world import Result

_METRICS: Final[dict[str, tuple[str, Show]]] = {
    "served": ("Served", format_quantity),
    "refused": ("Refused", format_quantity),
    "failed": ("Failed", format_quantity),
    "unfinished": ("Unfinished", format_quantity),
    "leaked": ("Leaked", format_quantity),
    "wait_probability": ("Had to wait", "{:.1%}".format),
    "wait_mean": ("Mean wait", format_duration),
    "wait_p99": ("p99 wait", format_duration),
    "detaches": ("Detaches", format_quantity),
    "reattach_wait_mean": ("Reattach wait", format_duration),
}
_OMITTED_IF_ZERO: Final = ("failed", "unfinished", "leaked", "detaches", "reattach_wait_mean")
_LABEL_WIDTH: Final = 13  # columns
_PEAK_WIDTH: Final = 9


def print_results(results: Sequence[Result]) -> None:
    out, scenario = create_console(), results[0].scenario
    title = f"{scenario.name}: {scenario.description}" if scenario.description else scenario.name
    print_paragraph(out, title, style="bold")
    for line in _describe_scenario(scenario):
        print_paragraph(out, line, style="dim")
    out.print()
    out.print(_build_table(results, out.width))
    for result in results:
        out.print()
        if len(results) > 1:
            out.print(create_plain_text(_format_mode(result), "bold"))
        total = result.to_dict()
        if total["detaches"] and not total["refused"]:
            print_paragraph(out, _describe_multiplexing(total["detaches"]), style="green")
        if result.diagnosis:
            if result.scenario.is_contained(result.diagnosis):
                out.print(
                    create_plain_text(f"Only lane {result.diagnosis.lane!r} is affected.", "green")
                )
            out.print(render_diagnosis(str(result.diagnosis), out.width))
        elif total["leaked"]:
            print_paragraph(
                out, f"{format_count(total['leaked'], 'checkout')} leaked.", style="yellow"
            )
        else:
            out.print(create_plain_text("The pool was never exhausted.", "green"))


def _describe_multiplexing(detach_count: int) -> str:
    return (
        f"No request was refused: the pool detached {format_count(detach_count, 'idle holder')}. "
        "A holder that has written keeps its connection (--writes-first)."
    )


def _describe_scenario(scenario: Scenario) -> Iterator[str]:
    pool = scenario.pool
    pools = f"{scenario.instances} pools" if scenario.instances > 1 else "A pool"
    timeout = "none" if pool.timeout is None else format_duration(pool.timeout)
    yield (
        f"{pools} of {pool.min_size}-{pool.max_size}, timeout {timeout}, "
        f"for {format_duration(scenario.duration)}, seed {scenario.seed}"
    )
    for traffic in scenario.traffic:
        outside = f" + {format_duration(traffic.outside)} outside SQL" if traffic.outside else ""
        after = f" + {format_duration(traffic.hold_after)}" if traffic.hold_after else ""
        writes = ", writes first" if traffic.writes_first else ""
        leak = f", {traffic.leak * 100:g}% leak" if traffic.leak else ""
        yield (
            f"{traffic.name}: {traffic.rate:,g} a second x "
            f"{format_duration(traffic.hold)}{outside}{after} "
            f"({traffic.distribution}){leak}{writes}"
        )


def _format_mode(result: Result) -> str:
    return f"Protections {'on' if result.scenario.protected else 'off'}"


def _build_table(results: Sequence[Result], width: int) -> Table:
    chart_width = max(min((width - _LABEL_WIDTH - _PEAK_WIDTH) // len(results) - 2, 60), 10)
    table = Table(box=None, pad_edge=False, header_style="bold")
    table.add_column(max_width=_LABEL_WIDTH, no_wrap=True)
    for result in results:
        table.add_column(_format_mode(result), no_wrap=True)
    table.add_column(style="dim", no_wrap=True)
    summaries = [result.to_dict() for result in results]
    for name in summaries[0]["traffic"]:
        if len(summaries[0]["traffic"]) > 1:
            table.add_row(create_plain_text(name, "bold"))
        for key, (label, show) in _METRICS.items():
            metrics = [summary["traffic"][name][key] for summary in summaries]
            if any(metrics) or key not in _OMITTED_IF_ZERO:
                table.add_row(label, *map(show, metrics))
        table.add_row()
    end = format_duration(results[0].scenario.duration)
    table.add_row(
        "",
        *[create_plain_text("0".ljust(chart_width - len(end)) + end, "dim")] * len(results),
        "peak",
    )
    for key, (label, show, style) in CHARTS.items():
        series = [[getattr(sample, key) for sample in result.samples] for result in results]
        peak = max(value or 0 for values in series for value in values)
        table.add_row(
            label, *(render_sparkline(v, chart_width, peak, style) for v in series), show(peak)
        )
    return table
