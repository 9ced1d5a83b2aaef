"""Server startup for `playground` and `watch --web`."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click

from poolwarden.cli.output import NO_FINDINGS, Failure

if TYPE_CHECKING:
    from poolwarden.tools.web.server import PageBackend, PageServer


def build_port_option[F: Callable[..., Any]](default: int) -> Callable[[F], F]:
    return click.option(
        "--port", type=click.IntRange(0, 65535), default=default, help="0 selects a free port."
    )


def bind_server(backend: PageBackend, port: int, preferred_ports: Sequence[int] = ()) -> PageServer:
    """Bind the first free one of `preferred_ports`, or else `port`."""
    from poolwarden.tools.web.server import PageServer, find_chart_library

    if (chart_library := find_chart_library()) is None:
        raise Failure("the page needs its chart library: pip install 'poolwarden[playground]'")
    for preferred_port in preferred_ports:
        with contextlib.suppress(OSError):
            return PageServer(backend, preferred_port, chart_library)
    try:
        return PageServer(backend, port, chart_library)
    except OSError as error:
        raise Failure(f"cannot listen on port {port}: {error.strerror}; try --port 0") from None


def bind_private_server(backend: PageBackend, port: int) -> PageServer:
    """Bind a server that requires a token, at the previous run's URL if its port is free."""
    import secrets

    from poolwarden.tools.web.saved_tokens import TokenStore

    server = None
    try:
        store = TokenStore()
        server = bind_server(backend, port, () if port else store.list_assigned_ports())
        server.token = store.get_or_create_token(server.port)
        if not port:
            store.record_assigned_port(server.port)
    except OSError as error:  # such as a container's read-only file system
        click.echo(f"The URL will change on restart, as it cannot be saved: {error}", err=True)
        server = server or bind_server(backend, port)
        server.token = secrets.token_urlsafe(24)
    return server


def run_server(server: PageServer, *, open_browser: bool = False) -> int:
    with server:
        click.echo(f"Open {server.url} (Ctrl-C stops)")
        if open_browser:
            import threading
            import webbrowser

            # webbrowser.open blocks until some browsers exit.
            threading.Thread(target=webbrowser.open, args=[server.url], daemon=True).start()
        server.serve_forever()
    return NO_FINDINGS
