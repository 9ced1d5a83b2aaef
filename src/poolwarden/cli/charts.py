"""Renders sparklines and diagnoses for the terminal."""

import textwrap
from collections.abc import Callable, Sequence
from typing import Final

from rich.text import Text

from poolwarden.cli.output import escape_controls
from poolwarden.text import format_duration

type Show = Callable[[float], str]

format_quantity: Final[Show] = "{:,.0f}".format
# The label, formatter and style of each field of a sample.
CHARTS: Final[dict[str, tuple[str, Show, str]]] = {
    "total": ("Open", format_quantity, "cyan"),
    "in_use": ("In use", format_quantity, "blue"),
    "waiting": ("Waiting", format_quantity, "yellow"),
    "latency": ("Latency", format_duration, "magenta"),
    "served": ("Served/s", format_quantity, "green"),
    "errors": ("Errors/s", format_quantity, "red"),
}
_BARS: Final = "▁▂▃▄▅▆▇█"


def render_sparkline(
    values: Sequence[float | None], width: int, maximum: float, style: str
) -> Text:
    """Each cell shows the maximum of its values. Zero is a dim baseline, and None is a gap."""
    line, cell_count = Text(no_wrap=True), min(width, len(values))
    for cell in range(cell_count):
        bucket = values[cell * len(values) // cell_count : (cell + 1) * len(values) // cell_count]
        value = max((value for value in bucket if value is not None), default=None)
        if value is None:
            line.append(" ")
        elif value <= 0 or maximum <= 0:
            line.append("_", "dim")
        else:
            line.append(_BARS[min(int(value / maximum * len(_BARS)), len(_BARS) - 1)], style)
    return line


def render_diagnosis(report: str, width: int) -> Text:
    """Wrap a diagnosis's `report` to `width`, and highlight its cause and fix."""
    styles = {"Cause": "bold red", "Also": "red", "Fix": "green", "Note": "dim"}
    lines = []
    for line in map(escape_controls, report.split("\n")):
        style = next((style for word, style in styles.items() if line.startswith(word)), "")
        indent = " " * (len(line) - len(line.lstrip()) + 5)
        parts = textwrap.wrap(
            line, max(width, 20), subsequent_indent=indent, break_on_hyphens=False
        )
        lines += [Text(bucket, style) for bucket in parts]
    return Text("\n").join(lines)
