"""Prints findings and wrapped paragraphs to the terminal."""

import textwrap
from collections.abc import Sequence

from rich.console import Console

from poolwarden.cli.output import create_plain_text, escape_controls
from poolwarden.text import format_count
from poolwarden.tools.common.findings import Finding

_MAX_WIDTH = 100
_MAX_SQL_LINES = 40


def print_paragraph(out: Console, text: str, first: str = "", style: str = "") -> None:
    """Print `text` wrapped, after the prefix `first`, and indent later lines to its width."""
    lines = textwrap.wrap(
        escape_controls(text),
        max(20, min(out.width, _MAX_WIDTH)),
        initial_indent=first,
        subsequent_indent=" " * len(first),
        break_on_hyphens=False,
    )
    for line in lines:
        out.print(create_plain_text(line, style), soft_wrap=True)


def print_finding(out: Console, finding: Finding, title: str, style: str = "bold red") -> None:
    out.print()
    out.print(create_plain_text(title, style))
    print_paragraph(out, finding.summary, "   ", "bold")
    for detail in finding.details:
        text = detail.lstrip(" ")
        print_paragraph(out, text, " " * (3 + len(detail) - len(text)))
    print_paragraph(out, finding.remedy, "   Fix: ")
    lines = list[str]()
    for index, statement in enumerate(finding.statements):
        # A truncated statement would lose its conditions, so each is printed whole or not at all.
        if len(lines) + len(statement.splitlines()) > _MAX_SQL_LINES:
            omitted = format_count(len(finding.statements) - index, "statement")
            lines.append(f"-- {omitted} omitted: see `statements` in the output of --json")
            break
        lines += statement.splitlines()
    for line in lines:
        # Never wrapped: a line break inside a quoted name would change what is pasted.
        out.print(create_plain_text(f"     {line}", "cyan"), soft_wrap=True)


def print_findings(out: Console, findings: Sequence[Finding]) -> None:
    for number, finding in enumerate(findings, 1):
        print_finding(out, finding, f"{number}. {finding.kind}")
