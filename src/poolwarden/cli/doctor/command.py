"""`poolwarden doctor`."""

from typing import Any, Final

import click

from poolwarden.cli.options import DURATION, json_option, timeout_option
from poolwarden.cli.output import FINDINGS, NO_FINDINGS, Failure, print_json

_MAX_DURATION: Final = 60.0  # every sample is kept in memory


@click.command()
@click.argument("url", default="")
@click.option(
    "--metrics",
    metavar="URL_OR_FILE",
    multiple=True,
    help="An application's pool metrics. Repeat for each application or instance.",
)
@click.option(
    "--application",
    "applications",
    metavar="NAME",
    multiple=True,
    help="The application name or user of those pools' sessions. Repeatable.",
)
@click.option(
    "--pgbouncer", "pgbouncer_url", metavar="URL", help="Read this PgBouncer's console too."
)
@click.option("--duration", type=DURATION, default="2s", help="How long to sample.")
@click.option(
    "--slow",
    type=DURATION,
    default="5s",
    help="The age at which a single statement, lock wait or transaction is reported.",
)
@timeout_option
@json_option
def doctor(as_json: bool, **arguments: Any) -> int:
    """Find out why a database's clients are timing out.

    Samples PostgreSQL or MySQL at URL and changes nothing. Without URL, the PG* variables apply;
    with --pgbouncer, only PgBouncer is read.
    """
    from poolwarden.tools.doctor.run import DoctorOptions, run_doctor

    options = DoctorOptions(**arguments)
    if options.applications and not options.metrics:
        raise Failure("--application needs --metrics")
    if options.duration > _MAX_DURATION:
        raise Failure(f"--duration is over the limit of {_MAX_DURATION:g} s")
    report = run_doctor(options)
    if as_json:
        print_json(report.to_dict())
    else:
        from poolwarden.cli.doctor.render import print_report

        print_report(report)
    return FINDINGS if report.findings else NO_FINDINGS
