"""`poolwarden playground`."""

import sys

import click

from poolwarden.cli.serving import bind_server, build_port_option, run_server


@click.command()
@build_port_option(default=8642)
@click.option(
    "--open/--no-open",
    "open_browser",
    default=None,
    help="Start a browser.  [default: from a terminal]",
)
def playground(port: int, open_browser: bool | None) -> int:
    """Exhaust a simulated pool in the browser, and fix it.

    Serves a page on loopback. It needs no database and no network.
    """
    from poolwarden.tools.web.playground import PlaygroundBackend

    open_browser = sys.stdout.isatty() if open_browser is None else open_browser
    return run_server(bind_server(PlaygroundBackend(), port), open_browser=open_browser)
