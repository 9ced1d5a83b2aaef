"""Exit statuses, JSON, and text that is safe to show in a terminal."""

from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

# A command returns NO_FINDINGS (or None) or FINDINGS, and raises Failure for BAD_INPUT.
NO_FINDINGS = 0
FINDINGS = 1
BAD_INPUT = 2
INTERRUPTED = 130


class Failure(click.ClickException):
    """Bad input or no connection. Shown as one line, with exit status 2."""


def escape_controls(text: str) -> str:
    """Escape the characters that a terminal interprets: controls, bidi marks and newlines."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_one_line(text: str) -> str:
    return escape_controls(" ".join(text.split()))


def create_plain_text(text: object, style: str = "") -> Text:
    """Return untrusted text as a renderable in which markup and escapes have no effect."""
    from rich.text import Text

    return Text(escape_controls(str(text)), style)


def create_console() -> Console:
    """Return a console without markup. It uses colour only on a terminal without NO_COLOR."""
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False)


def print_json(value: dict[str, Any]) -> None:
    import json

    click.echo(json.dumps(value, indent=2, allow_nan=False))
