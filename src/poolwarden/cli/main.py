"""The `poolwarden` command: its subcommands, error output and exit status."""

import importlib
import io
import os
import re
import sys
from typing import Any, NoReturn

import click

from poolwarden.cli.output import BAD_INPUT, INTERRUPTED, format_one_line
from poolwarden.tools.common.errors import InputError

# Command NAME is the function NAME of poolwarden.cli.NAME.command, imported only when it runs.
COMMANDS = {
    "demo": "Exhaust a pool in four ways, and see each diagnosed and fixed.",
    "run": "Run an unmodified program on poolwarden's pools, or observe its own.",
    "doctor": "Find out why a database's clients are timing out.",
    "size": "Compute a pool size, and check that the fleet fits the server.",
    "audit": "Check whether a deployment can exhaust its database.",
    "simulate": "Run the pool's own rules on a virtual clock.",
    "playground": "Exhaust a simulated pool in the browser, and fix it.",
    "watch": "See inside the pools of a running application.",
}

# redact_passwords() misses a URL without a scheme, and one whose `//` a Path reduced to `/`.
_MALFORMED_URL_PASSWORD = re.compile(r"(:/[^:/\s]+:|:(?!/))\S*@")


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(
            importlib.import_module(f"poolwarden.cli.{cmd_name}.command"), cmd_name
        )
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def main(self, *args: Any, **kwargs: Any) -> NoReturn:
        kwargs["standalone_mode"] = False
        if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may not cover every name
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            status = super().main(*args, **kwargs)
        except click.Abort:
            sys.exit(INTERRUPTED)
        except click.ClickException as error:
            _exit_with_error(error.format_message())
        except InputError as error:
            _exit_with_error(str(error))
        except Exception as error:
            # Python's own exit status for a crash is 1, which a script would read as "findings".
            if os.environ.get("POOLWARDEN_TRACEBACK"):
                raise
            description = f"unexpected {type(error).__name__}: {error}"
            _exit_with_error(f"{description} (POOLWARDEN_TRACEBACK=1 shows the traceback)")
        sys.exit(status or 0)


def _exit_with_error(message: str) -> NoReturn:
    from poolwarden.text import redact_passwords

    message = _MALFORMED_URL_PASSWORD.sub(r"\1***@", redact_passwords(message))
    click.echo(f"poolwarden: {format_one_line(message)}", err=True)
    sys.exit(BAD_INPUT)


@click.group(
    "poolwarden",
    cls=_LazyGroup,
    invoke_without_command=True,
    subcommand_metavar="COMMAND [ARGS]...",
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="poolwarden", message="poolwarden %(version)s")
@click.pass_context
def main(ctx: click.Context) -> None:
    """Prevent, diagnose and study connection pool exhaustion.

    Exit status is 0 for no findings, 1 for findings, and 2 for bad input or no connection.
    """
    if ctx.invoked_subcommand is None:
        click.echo(ctx.get_help())
