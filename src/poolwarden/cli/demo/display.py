"""Prints the demo's output. The live view appears only on a terminal."""

import contextlib
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Final

from rich.console import Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from poolwarden import PoolExhausted, Snapshot
from poolwarden.cli.demo.load import LoadResult
from poolwarden.cli.output import create_console, create_plain_text
from poolwarden.text import format_duration

_MAX_WIDTH: Final = 100
_STYLES: Final = {"PoolExhausted:": "red", "Cause:": "bold yellow", "Fix:": "green"}


class Display:
    def __init__(self) -> None:
        self._console = create_console()
        self._width = max(min(self._console.width, _MAX_WIDTH), 40)

    def print_text(
        self, text: str = "", style: str = "", *, indent: int = 0, hanging_indent: int = 0
    ) -> None:
        lines = textwrap.wrap(
            text,
            self._width,
            initial_indent=" " * indent,
            subsequent_indent=" " * (indent + hanging_indent),
            break_on_hyphens=False,
        )
        for line in lines or [""]:
            self._console.print(create_plain_text(line, style), soft_wrap=True)

    def print_heading(self, title: str) -> None:
        self.print_text()
        self.print_text(title, "bold cyan")

    def print_code(self, lines: Sequence[str]) -> None:
        for line in lines:
            self.print_text(line, "dim", indent=2, hanging_indent=8)

    def print_error(self, error: PoolExhausted) -> None:
        self.print_text()
        for line in f"PoolExhausted: {error}".splitlines():
            text = line.lstrip()
            depth = len(line) - len(text)
            style = _STYLES.get(text.partition(" ")[0], "")
            self.print_text(text, style, indent=2 + depth, hanging_indent=9 if depth > 2 else 4)
        self.print_text()

    def print_result(self, result: LoadResult) -> None:
        refused = len(result.timeouts)
        text = f"{result.served_count:,} of {result.sent_count:,} served, {refused:,} timed out"
        if unfinished_count := result.sent_count - result.served_count - refused:
            text += f", {unfinished_count} unfinished"
        text += f"; up to {result.peak_open} open and {result.peak_waiting} waiting"
        if result.detach_count:
            text += f"; {result.detach_count:,} detached"
        self.print_text(text, "red" if refused else "green", indent=2)

    @contextlib.contextmanager
    def open_live_view(self) -> Iterator[Callable[[Snapshot, LoadResult], None]]:
        if not self._console.is_interactive:
            yield lambda snapshot, result: None
            return
        with Live(console=self._console, transient=True, auto_refresh=False) as live:
            yield lambda snapshot, result: live.update(
                self._render_gauges(snapshot, result), refresh=True
            )

    def _render_gauges(self, snapshot: Snapshot, result: LoadResult) -> Group:
        bar_width = self._width - 18
        block = "#" if self._console.options.ascii_only else "█"
        gauges = [
            ("total", snapshot.total, "blue"),
            ("idle", snapshot.idle, "green"),
            ("in use", snapshot.in_use, "yellow"),
            ("detached", snapshot.detached, "cyan"),
            ("waiting", snapshot.waiting, "red"),
        ]
        bars = [
            Text.assemble(f"  {name:<8}{count:>4}  ", (block * min(2 * count, bar_width), style))
            for name, count, style in gauges
        ]
        totals = f"  {result.served_count:,} served, {len(result.timeouts):,} timed out"
        return Group(*bars, Text(totals, "dim"))

    def print_summary(self, rows: Sequence[tuple[str, LoadResult]]) -> None:
        self.print_heading("Summary")
        table = Table(box=None, padding=(0, 0, 0, 2))
        table.add_column("Load")
        for title in ("Served", "Timed out", "Median", "p99", "Diagnosis"):
            table.add_column(title, justify="right")
        for label, result in rows:
            timeouts = result.timeouts
            latencies = (result.get_latency(0.5), result.get_latency(0.99))
            table.add_row(
                label,
                f"{result.served_count:,}",
                f"{len(timeouts):,}",
                *("-" if seconds is None else format_duration(seconds) for seconds in latencies),
                str(timeouts[0].diagnosis.cause) if timeouts else "-",
                style="red" if timeouts else "",
            )
        self._console.print(table)
