"""`poolwarden size`."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Final

import click

from poolwarden.cli.options import (
    COUNT,
    COUNT_OR_ZERO,
    DURATION,
    POSITIVE_NUMBER,
    add_fleet_options,
    json_option,
    timeout_option,
)
from poolwarden.cli.output import FINDINGS, NO_FINDINGS, Failure, print_json
from poolwarden.cli.size.render import print_plan, serialize_plan
from poolwarden.text import format_count
from poolwarden.tools.doctor.views import Server
from poolwarden.tools.sizing.pgbouncer_plan import PgBouncerPlan
from poolwarden.tools.sizing.size_plan import SizePlan

_MAX_LOAD: Final = 10_000_000


@click.command()
@click.option("--rate", type=POSITIVE_NUMBER, help="Checkouts a second, across the whole service.")
@click.option("--hold", type=DURATION, help="The mean time from checkout to return, such as 20ms.")
@click.option("--peak", type=COUNT, help="The most connections observed in use in one pool.")
@click.option("--current-size", "--size", type=COUNT, help="The maximum size of one pool now.")
@add_fleet_options
@click.option("--cores", type=COUNT, help="The database server's cores.")
@click.option(
    "--spindles", type=COUNT_OR_ZERO, default=1, help="Its disks; 0 if all data is cached."
)
@click.option("--server", metavar="URL", help="Read the connection limits from this server.")
@click.option(
    "--metrics",
    metavar="URL_OR_FILE",
    help="One instance's pool metrics, or the result of a Prometheus query for the peak.",
)
@click.option("--pool", metavar="NAME", help="Which pool, if the metrics have several.")
@click.option("--interval", type=DURATION, default="5s", help="How long to measure a metrics URL.")
@click.option(
    "--pgbouncer-ini",
    metavar="[FILE]",
    is_flag=False,
    flag_value="-",
    help="Write a pgbouncer.ini that fits the server, to a new FILE or to standard output.",
)
@timeout_option
@json_option
def size(
    reserved: int | None,
    server: str | None,
    metrics: str | None,
    pool: str | None,
    interval: float,
    pgbouncer_ini: str | None,
    timeout: float,
    as_json: bool,
    **inputs: Any,
) -> int:
    """Compute a pool size, and check that the fleet fits the server.

    Give any of: --rate with --hold, --peak, --metrics, --current-size, --cores, or the server's
    limit.
    """
    plan, notes, observed = SizePlan(**inputs), list[str](), None
    if plan.hold == 0:
        raise Failure("--hold must be above 0")
    if metrics:
        from poolwarden.tools.doctor.collectors.metrics.source import MetricsSource
        from poolwarden.tools.sizing.measurement import apply_metrics

        plan, notes = apply_metrics(plan, MetricsSource(metrics, timeout), pool, interval)
    elif pool:
        raise Failure("--pool needs --metrics")
    if server is not None:
        from poolwarden.tools.doctor.collectors.server import read_server

        observed = read_server(server, timeout)
        plan = _apply_server_limits(plan, observed, notes)
    if reserved is not None:
        plan = replace(plan, reserved=reserved)
    _validate_plan(plan)

    result = serialize_plan(plan) | {"advice": plan.list_advice(), "notes": notes}
    fits = plan.fits
    if pgbouncer_ini is not None:
        pgbouncer, ini = _plan_pgbouncer(plan, observed)
        fits = pgbouncer.carries_the_load
        keys = ("pool_size", "max_client_conn", "carries_the_load")
        result["pgbouncer"] = {key: getattr(pgbouncer, key) for key in keys} | {"ini": ini}
        if pgbouncer_ini != "-":
            _write_new_file(Path(pgbouncer_ini), ini)
            notes.append(f"Wrote {pgbouncer_ini}: {pgbouncer}")
    if as_json:
        print_json(result)
    elif pgbouncer_ini == "-":
        click.echo(ini, nl=False)
        click.echo(str(pgbouncer), err=True)
    else:
        print_plan(plan, notes)
    return FINDINGS if fits is False or plan.overloads_cores else NO_FINDINGS


def _validate_plan(plan: SizePlan) -> None:
    if (plan.rate is None) != (plan.hold is None):
        raise Failure("--rate needs --hold" if plan.hold is None else "--hold needs --rate")
    if not plan.has_input:
        raise Failure(
            "give --rate and --hold, --peak, --metrics, --current-size, --cores, "
            "--max-connections or --server"
        )
    if max(plan.little or 0, plan.peak or 0) > _MAX_LOAD:
        raise Failure(f"the load is over the limit of {_MAX_LOAD:,} connections in use")


def _apply_server_limits(plan: SizePlan, server: Server, notes: list[str]) -> SizePlan:
    slots = server.slots if plan.max_connections else server.slots_for_database
    if slots is not server.slots:
        notes.append(f"The limit is database {slots.name}'s, which is below the server's.")
    notes.append(
        f"The {slots.scope} has {format_count(slots.used, 'client')} now. "
        "Add any that are not this service's to --reserved."
    )
    max_connections = plan.max_connections or slots.limit
    return replace(plan, max_connections=max_connections, reserved=slots.reserved)


def _plan_pgbouncer(plan: SizePlan, server: Server | None) -> tuple[PgBouncerPlan, str]:
    if server and server.dialect != "postgresql":
        raise Failure("--pgbouncer-ini is only for PostgreSQL")
    if plan.usable is None:
        raise Failure("--pgbouncer-ini needs the server's limit: --max-connections or --server")
    pgbouncer = PgBouncerPlan(plan, server)
    if not pgbouncer.max_server_connections:
        raise Failure("the server has no slot for PgBouncer beside the reserved ones")
    try:
        return pgbouncer, pgbouncer.format_ini()
    except ValueError as error:
        raise Failure(str(error)) from None


def _write_new_file(path: Path, text: str) -> None:
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise Failure(f"cannot write {path}: {error.strerror}") from None
