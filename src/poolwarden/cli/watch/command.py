"""`poolwarden watch`."""

import sys
import time
from collections import deque
from pathlib import Path

import click

from poolwarden.cli.options import DURATION, json_option
from poolwarden.cli.output import FINDINGS, NO_FINDINGS, Failure, create_console, print_json
from poolwarden.cli.serving import bind_private_server, build_port_option, run_server
from poolwarden.diagnosis.view_model import PoolViewModel
from poolwarden.watch import socket_directory
from poolwarden.watch.client import Watcher
from poolwarden.watch.messages import describe_detached_leaks, describe_missing_pools

_MIN_INTERVAL = 0.1
_MAX_SAMPLE_COUNT = 120


@click.command()
@click.option("--web", is_flag=True, help="Serve a page on loopback, at a private URL.")
@build_port_option(default=0)
@click.option("--pool", "pool_name", metavar="NAME", help="Only the pools with this name.")
@click.option("--interval", type=DURATION, default="1s", help="The polling interval.")
@click.option("--once", is_flag=True, help="Poll once and exit, as in a pipe.")
@click.option(
    "--dir",
    "directory",
    type=click.Path(path_type=Path),
    help="The socket directory.  "
    f"[default: ${socket_directory.ENVIRONMENT_VARIABLE}, or /tmp/poolwarden-UID]",
)
@json_option
def watch(
    web: bool,
    port: int,
    pool_name: str | None,
    interval: float,
    once: bool,
    directory: Path | None,
    as_json: bool,
) -> int:
    """See inside the pools of the applications running on this machine.

    An application opts in by calling poolwarden.watch.enable(). Watching changes nothing.
    """
    if interval < _MIN_INTERVAL:
        raise Failure("--interval must be at least 100ms")
    if web and (once or as_json):
        raise Failure("--web cannot be combined with --once or --json")
    if port and not web:
        raise Failure("--port needs --web")
    directory = directory or socket_directory.location()
    watcher = Watcher(directory, pool_name)
    try:
        frame = watcher.poll_processes()
    except OSError as error:
        raise Failure(f"cannot watch: {error}") from None
    if web:
        from poolwarden.tools.web.watch import WatchBackend

        return run_server(bind_private_server(WatchBackend(watcher, interval), port))
    if sys.stdout.isatty() and not (once or as_json):
        return _run_live_display(watcher, frame, interval)
    if not frame["pools"]:
        named = f" named {pool_name!r}" if pool_name else ""
        hint = describe_missing_pools(frame)[1]
        raise Failure(" ".join(frame["problems"]) or f"no pool{named} in {directory}. {hint}")
    if as_json:
        print_json(frame)
    else:
        from poolwarden.cli.watch.render import render_screen

        output = create_console()
        output.print(render_screen(frame, [], output.width))
    has_leaks = frame["reclaimed"] or describe_detached_leaks(frame)
    return FINDINGS if frame["diagnosis"] or has_leaks or frame["problems"] else NO_FINDINGS


def _run_live_display(watcher: Watcher, frame: PoolViewModel, interval: float) -> int:
    from rich.live import Live

    from poolwarden.cli.watch.render import render_screen

    output = create_console()
    history: deque[PoolViewModel] = deque(maxlen=_MAX_SAMPLE_COUNT)
    with Live(console=output, screen=True, auto_refresh=False) as live:
        while True:
            history.append(frame["sample"])
            live.update(render_screen(frame, history, output.width), refresh=True)
            time.sleep(interval)
            frame = watcher.poll_processes()
