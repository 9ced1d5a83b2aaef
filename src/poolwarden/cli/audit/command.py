"""`poolwarden audit`."""

from pathlib import Path
from typing import Any

import click

from poolwarden.cli.options import COUNT, COUNT_OR_ZERO, DURATION, json_option
from poolwarden.cli.output import FINDINGS, NO_FINDINGS, print_json
from poolwarden.tools.audit.findings import RULES
from poolwarden.tools.audit.settings import Overrides


@click.command()
@click.argument(
    "paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(path_type=Path)
)
@click.option(
    "--instances", type=COUNT, help="Machines or pods of each service.  [default: from the files]"
)
@click.option(
    "--workers", type=COUNT, help="Processes in each instance.  [default: from the files]"
)
@click.option(
    "--overlap",
    "overlap_percent",
    type=COUNT_OR_ZERO,
    metavar="PERCENT",
    help="Extra instances during a deploy.  [default: from the files, or 25]",
)
@click.option(
    "--cpus",
    "cpu_count",
    type=click.IntRange(1, 4096),
    metavar="N",
    help="The CPU count that a process sees.",
)
@click.option(
    "--env",
    "variables",
    metavar="NAME=VALUE",
    multiple=True,
    help="Set a variable for every service.",
)
@click.option(
    "--max-connections", type=COUNT, help="Each server's limit.  [default: from the files]"
)
@click.option(
    "--reserved", type=COUNT_OR_ZERO, help="Slots kept for others.  [default: the server's, or 3]"
)
@click.option("--idle-drop", type=DURATION, help="When the network drops an idle connection.")
@click.option(
    "--profile", metavar="NAMES", help="Spring's active profiles.  [default: each in turn]"
)
@click.option(
    "--strict",
    "is_strict",
    is_flag=True,
    help="Fail if anything is unknown, or no limit was checked.",
)
@click.option(
    "--ignore",
    "ignored_rules",
    metavar="RULE",
    multiple=True,
    type=click.Choice(list(RULES)),
    help="Suppress a rule.",
)
@click.option(
    "--exclude",
    "excluded_patterns",
    metavar="GLOB",
    multiple=True,
    help="Skip matching files and directories.",
)
@click.option("--sarif", "as_sarif", is_flag=True, help="Print SARIF 2.1.0.")
@json_option
def audit(
    paths: tuple[Path, ...],
    variables: tuple[str, ...],
    profile: str | None,
    is_strict: bool,
    ignored_rules: tuple[str, ...],
    as_sarif: bool,
    as_json: bool,
    **options: Any,
) -> int:
    """Check whether a deployment can exhaust its database.

    PATH is a repository, such as `.`, or a file. Reads pools from Python, Spring and TOML; workers
    from gunicorn, uvicorn and Celery; instances from Compose, Kubernetes, Helm and Procfiles; and
    limits from postgresql.conf, my.cnf and pgbouncer.ini. No code is executed.
    """
    if as_json and as_sarif:
        raise click.UsageError("give --json or --sarif, not both")
    if not all("=" in variable[1:] for variable in variables):
        raise click.UsageError("--env must be NAME=VALUE")
    # The parsers are imported here, so that --help stays fast.
    from poolwarden.tools.audit.report import run_audit
    from poolwarden.tools.audit.serialization import convert_to_json, convert_to_sarif

    overrides = Overrides(
        profiles=tuple((profile or "").replace(",", " ").split()),
        variables=tuple(variable.partition("=")[::2] for variable in variables),
        **options,
    )
    report = run_audit(paths, overrides, ignored_rules)
    if as_sarif:
        print_json(convert_to_sarif(report, is_strict=is_strict))
    elif as_json:
        print_json(convert_to_json(report))
    else:
        from poolwarden.cli.audit.render import print_report

        print_report(report)
    return FINDINGS if report.findings or (is_strict and report.unknowns) else NO_FINDINGS
