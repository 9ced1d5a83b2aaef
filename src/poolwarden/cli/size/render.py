"""Formats a sizing plan as JSON, or prints it with its calculation and chart."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Final

from poolwarden.cli.output import create_console, create_plain_text
from poolwarden.diagnosis.erlang import wait_probability
from poolwarden.text import format_count, format_duration
from poolwarden.tools.sizing.size_plan import TARGET_WAIT_PROBABILITY, SizePlan, format_probability

_CHART_ROW_COUNT: Final = 12
_BASIS_DESCRIPTIONS: Final = {
    "peak": "from the observed peak",
    "current_size": "the current size",
    "cores": "the most that the cores can use",
    "max_connections": "the most that the server allows",
}


def serialize_plan(plan: SizePlan) -> dict[str, Any]:
    keys = (
        *("little", "recommended", "wait_probability", "fleet_total", "fits", "binds", "basis"),
        *("rate", "hold", "load", "erlang_size", "peak", "peak_range", "current_size"),
        *("core_limit", "deploy_total", "max_connections", "usable", "largest_that_fits"),
    )
    return {key: getattr(plan, key) for key in keys} | {"curve": _compute_curve(plan)}


def print_plan(plan: SizePlan, notes: Sequence[str]) -> None:
    from poolwarden.cli.findings import print_paragraph

    out, probability = create_console(), plan.wait_probability
    description = (
        _BASIS_DESCRIPTIONS[plan.basis]
        if probability is None
        else f"{format_probability(probability)} of checkouts wait"
    )
    warning = ", but the fleet does not fit the server" if plan.fits is False else ""
    heading = f"Pool size: {plan.recommended:,} ({description}){warning}"
    print_paragraph(out, heading, style="bold red" if warning else "bold")
    out.print()
    for rule, text in _list_calculations(plan):
        print_paragraph(out, text, f"{rule:<15}")
    if curve := _compute_curve(plan):
        out.print()
        out.print(create_plain_text("   Size  Chance of waiting", "bold"))
    block = "#" if out.options.ascii_only else "█"
    width = max(10, min(40, out.width - 36))
    labels = {plan.largest_that_fits: "<- most that fits", plan.recommended: "<- recommended"}
    for size, probability in curve:
        bar = f"{block * round(probability * width)} {labels.get(size, '')}".strip()
        line = f"{size:>7,}  {format_probability(probability):>6} {bar}".rstrip()
        out.print(create_plain_text(line, "bold" if size in labels else ""), soft_wrap=True)
    if paragraphs := [*plan.list_advice(), *notes]:
        out.print()
        for text in paragraphs:
            print_paragraph(out, text)


def _compute_curve(plan: SizePlan) -> list[tuple[int, float]]:
    if plan.load is None or plan.erlang_size is None:
        return []
    first, last = max(1, int(plan.load)), plan.erlang_size + 2
    step = math.ceil((last + 1 - first) / _CHART_ROW_COUNT)
    sizes = {*range(first, last + 1, step), plan.recommended}
    if plan.fits is False and plan.largest_that_fits:
        sizes.add(plan.largest_that_fits)
    return [(size, wait_probability(plan.load, size)) for size in sorted(sizes)]


def _list_calculations(plan: SizePlan) -> Iterator[tuple[str, str]]:
    fleet = plan.fleet
    if plan.hold is not None:
        per_pool = f", {plan.load:,.4g} in each of {fleet.pools:,} pools" if fleet.pools > 1 else ""
        yield (
            "Little's law",
            f"{plan.rate:,.7g}/s x {format_duration(plan.hold)} = {plan.little:,.6g} in use on "
            f"average{per_pool}. A pool of exactly that size is always busy.",
        )
        yield (
            "Erlang C",
            f"{plan.erlang_size:,} per pool for under {TARGET_WAIT_PROBABILITY:.0%} of checkouts "
            "to wait.",
        )
    if plan.peak_range:
        low, high = plan.peak_range
        caveat = "" if plan.current_size else ", unless the pool's own size capped that peak"
        yield "Observed peak", f"120-150% of {plan.peak:,} = {low:,}-{high:,} per pool{caveat}."
    if plan.core_limit:
        yield (
            "Cores",
            f"{plan.cores:,} x 2 + {format_count(plan.spindles, 'spindle')} = {plan.core_limit:,} "
            "concurrent statements for the whole database.",
        )
    deploy = f"; {plan.deploy_total:,} with {fleet.extra_instances:,} more in a rolling deploy"
    yield (
        "Fleet",
        f"{fleet} x {plan.recommended:,} = {plan.fleet_total:,}"
        f"{deploy if fleet.extra_instances else ''}.",
    )
    if plan.max_connections is None:
        yield "Server", "Not checked. Give --max-connections or --server."
    else:
        yield (
            "Server",
            f"{plan.max_connections:,} - {plan.reserved:,} reserved = {plan.usable:,} slots. "
            f"The fleet {'fits' if plan.fits else 'does not fit'}.",
        )
