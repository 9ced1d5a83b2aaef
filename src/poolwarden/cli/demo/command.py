"""`poolwarden demo`: healthy traffic, then four ways to exhaust a pool, each with its fix."""

import click

from poolwarden.cli.options import DURATION
from poolwarden.cli.output import Failure

_PARTS = ("healthy", "leak", "slow_query", "undersized", "held_idle")


@click.command()
@click.argument("url", required=False)
@click.option("--only", type=click.Choice(_PARTS), multiple=True, help="Run only this part.")
@click.option("--duration", type=DURATION, default="2s", help="How long each load lasts.")
@click.option(
    "--holder",
    type=click.Choice(["reads", "writes", "both"]),
    default="both",
    help="What a request does before it leaks or calls out. The pool detaches one that only reads.",
)
def demo(url: str | None, only: tuple[str, ...], duration: float, holder: str) -> None:
    """Run traffic through the pool, exhaust it in four ways, and fix each.

    It uses a temporary SQLite file. Given a PostgreSQL URL, it works in a schema of its own, which
    it drops at the end.
    """
    if not 1 <= duration <= 60:
        raise Failure("--duration must be between 1s and 1min")
    from poolwarden.cli.demo.script import run_demo

    run_demo(url, [part for part in _PARTS if part in only or not only], duration, holder)
