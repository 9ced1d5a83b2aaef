"""Writes measured tables into docs/benchmarks.md.

`make figures` runs each benchmark with `--write`, which replaces the text between that benchmark's
marker comments and leaves the rest of the page alone.
"""

import argparse
import os
import platform
import subprocess
import sys
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "benchmarks.md"
PEERS = ("psycopg", "psycopg-pool", "SQLAlchemy", "asyncpg")
_END_MARKER = "\n<!-- end of the table -->"

# The arguments of `python -m`, by make target.
_COMMANDS = {
    "bench": ["benchmarks.speed"],
    "chaos": ["benchmarks.chaos"],
    "transfers": ["benchmarks.transfers"],
    "fleet": ["benchmarks.fleet"],
    "simulator": ["benchmarks.simulator"],
    "soak": ["benchmarks.transfers", "--soak"],
}
_DEFAULT_TARGETS = [target for target in _COMMANDS if target != "soak"]


def format_line(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def format_table(heading: Sequence[str], lines: Iterable[Iterable[object]]) -> str:
    rule = ["---"] * len(heading)
    return "".join(f"{format_line(cells)}\n" for cells in [heading, rule, *lines])


class TablePrinter:
    """Prints each line of a table as it is measured, and keeps the text."""

    def __init__(self, *heading: object) -> None:
        self.text = ""
        self.add_line(*heading)
        self.add_line(*["---"] * len(heading))

    def add_line(self, *cells: object) -> None:
        print(line := format_line(cells), flush=True)
        self.text += f"{line}\n"


def describe_conditions(load: float, *packages: str, server: str | None = None) -> str:
    facts = [
        f"{os.cpu_count()} {platform.machine()} cores at load {load:.1f}",
        f"Python {platform.python_version()}",
        *([f"PostgreSQL {server.split()[0]} on loopback with fsync off"] if server else []),
        *(f"{package} {version(package)}" for package in packages),
    ]
    return ", ".join(facts) + "."


def replace_table(page: str, label: str, table: str) -> str:
    """Return `page` with `table` between the comment `label` and the next end marker."""
    before, marker, after = page.partition(f"<!-- {label} -->\n")
    if not marker:
        raise ValueError(f"the page has no comment <!-- {label} -->")
    return f"{before}{marker}\n{table}\n{after[after.index(_END_MARKER) :]}"


def write_table(label: str, table: str) -> None:
    PAGE.write_text(replace_table(PAGE.read_text("utf-8"), label, table), "utf-8")


def add_write_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--write", action="store_true", help=f"update docs/{PAGE.name}")


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.manual", description=__doc__)
    parser.add_argument("targets", nargs="*", choices=_COMMANDS, help="default: all but soak")
    failed = [
        target
        for target in parser.parse_args().targets or _DEFAULT_TARGETS
        if subprocess.call([sys.executable, "-m", *_COMMANDS[target], "--write"], cwd=ROOT)
    ]
    if failed:
        print(f"Failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
