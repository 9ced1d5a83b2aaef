"""`poolwarden run`."""

import os
import signal
from pathlib import Path

import click

from poolwarden.cli.output import format_one_line
from poolwarden.cli.run.options import read_options
from poolwarden.launcher.settings import OBSERVER_OPTIONS, Settings, encode_settings
from poolwarden.launcher.startup import SETTINGS_VARIABLE, build_python_path

# A shell's exit statuses.
_CANNOT_EXECUTE, _NOT_FOUND = 126, 127


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--observe",
    is_flag=True,
    envvar="POOLWARDEN_OBSERVE",
    help="Keep the program's pools, and only diagnose them.",
)
@click.option(
    "--options",
    "options_path",
    type=click.Path(path_type=Path),
    envvar="POOLWARDEN_OPTIONS",
    metavar="FILE",
    help="A TOML file of pool options. Variables such as POOLWARDEN_MAX_SIZE override it.",
)
@click.option(
    "--metrics",
    type=click.Choice(["auto", "prometheus", "opentelemetry", "statsd", "none"]),
    default="auto",
    envvar="POOLWARDEN_METRICS",
    help="Where to export. auto: Prometheus or OpenTelemetry, if the program imports it.",
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(observe: bool, options_path: Path | None, metrics: str, command: tuple[str, ...]) -> int:
    """Run an unmodified Python program, and its workers, on poolwarden's pools.

    It covers SQLAlchemy, Django, psycopg_pool and asyncpg. COMMAND replaces this process, so it
    receives the signals and sets the exit status.
    """
    options, notices = read_options(options_path, os.environ)
    if observe and (ignored := [name for name in options if name not in OBSERVER_OPTIONS]):
        notices.append(f"--observe changes no pool, so it ignores {', '.join(ignored)}")
        options = {name: value for name, value in options.items() if name not in ignored}
    for notice in notices:
        click.echo(f"poolwarden: {format_one_line(notice)}", err=True)
    environment = {
        # Without this, a uWSGI worker can inherit a GIL that one of the master's threads holds.
        "UWSGI_PY_CALL_UWSGI_FORK_HOOKS": "1",
        **os.environ,
        SETTINGS_VARIABLE: encode_settings(Settings(observe, options, metrics)),
        "PYTHONPATH": build_python_path(os.environ.get("PYTHONPATH", "")),
    }
    # Python ignores these at start-up, and an ignored signal stays ignored across exec.
    for name in ("SIGPIPE", "SIGXFSZ"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        click.echo(
            f"poolwarden: {format_one_line(f'cannot run {command[0]!r}: {reason}')}", err=True
        )
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_EXECUTE
