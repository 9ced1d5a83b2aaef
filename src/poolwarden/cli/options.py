"""Options and value types that the commands share."""

import functools
import math
from collections.abc import Callable
from typing import Any

import click

from poolwarden.text import parse_duration
from poolwarden.tools.common.fleet import Fleet


class _Duration(click.ParamType[float]):
    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: Any) -> float:
        if not isinstance(value, str):
            return float(value)
        try:
            return parse_duration(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


class _PositiveNumber(click.ParamType[float]):
    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: Any) -> float:
        number: float = click.FLOAT.convert(value, param, ctx)
        if not 0 < number < math.inf:
            self.fail(f"{value} is not a number above 0", param, ctx)
        return number


class _Count(click.ParamType[int]):
    name = "n"

    def __init__(self, minimum: int) -> None:
        self._minimum = minimum

    def convert(self, value: Any, param: click.Parameter | None, ctx: Any) -> int:
        number: int = click.INT.convert(value, param, ctx)
        if not self._minimum <= number <= 10_000_000:
            self.fail(f"{value} is not between {self._minimum} and 10,000,000", param, ctx)
        return number


DURATION = _Duration()
"""`20ms`, `3s` or `5min`, as seconds."""
POSITIVE_NUMBER = _PositiveNumber()
COUNT = _Count(minimum=1)
COUNT_OR_ZERO = _Count(minimum=0)

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
timeout_option = click.option(
    "--timeout", type=DURATION, default="5s", help="How long to wait for a server or a URL."
)


def add_fleet_options(command: Callable[..., int]) -> Callable[..., int]:
    """Add the options that supply the arguments `fleet`, `max_connections` and `reserved`."""

    @click.option(
        "--instances", type=COUNT, default=1, help="The maximum number of machines or pods."
    )
    @click.option(
        "--workers", type=COUNT, default=1, help="Processes per instance, each with its own pool."
    )
    @click.option(
        "--overlap",
        type=COUNT_OR_ZERO,
        default=round(Fleet.overlap * 100),
        metavar="PERCENT",
        help="Extra instances during a deploy.",
    )
    @click.option("--max-connections", type=COUNT, help="The server's limit.")
    @click.option(
        "--reserved",
        type=COUNT_OR_ZERO,
        help="Slots reserved for other clients.  [default: the server's, or 3]",
    )
    @functools.wraps(command)
    def run_with_fleet(instances: int, workers: int, overlap: int, **arguments: Any) -> int:
        return command(fleet=Fleet(instances, workers, overlap / 100), **arguments)

    return run_with_fleet
