"""The results as Markdown. `results` maps a row's name to its `Result` in each column."""

from benchmarks.manual import format_table
from benchmarks.speed.measure import OURS, Check, Result

LOOPBACK, LATENCY = COLUMNS = "Loopback", "1 ms"

type Results = dict[str, dict[str, Result]]


def format_duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"


def format_timings(results: Results) -> str:
    """Every contender's time for one operation, and poolwarden's speed over it."""
    cells: dict[tuple[str, str], dict[str, str]] = {}
    for row_name, columns in results.items():
        for column, result in columns.items():
            for timing in result.timings:
                label = timing.name if timing.kind == OURS else f"{timing.name} [{timing.kind}]"
                ratios = [f"{ratio:.2f}x" for ratio in timing.ratios]
                text = ", ".join([format_duration(timing.seconds), *ratios])
                cells.setdefault((row_name, label), {})[column] = text
    return _format_cells("Contender", cells)


def format_checks(results: Results) -> str:
    """poolwarden's time for one operation, and the outcome of each target."""
    lines: dict[tuple[str, str], dict[str, list[str]]] = {}
    for row_name, columns in results.items():
        for column, result in columns.items():
            times = {timing.name: [format_duration(timing.seconds)] for timing in result.timings}
            for check in result.checks:
                cell = lines.setdefault((row_name, check.subject), {})
                cell.setdefault(column, times.get(check.subject, [])).append(format_check(check))
    cells = {
        key: {column: "<br>".join(parts) for column, parts in columns.items()}
        for key, columns in lines.items()
    }
    return _format_cells("Measured", cells)


def format_check(check: Check) -> str:
    text = f"{check.target}: {check.measured}"
    return f"✓ {text}" if check.is_met else f"**✗ {text}**"


def _format_cells(label_heading: str, cells: dict[tuple[str, str], dict[str, str]]) -> str:
    lines, previous_name = [], None
    for (row_name, label), columns in cells.items():
        name = "" if row_name == previous_name else row_name
        lines.append([name, label, *(columns.get(column, "") for column in COLUMNS)])
        previous_name = row_name
    return format_table(["Work", label_heading, *COLUMNS], lines)
