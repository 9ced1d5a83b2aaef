"""How a row is measured.

In each round, every contender runs one short batch, in shuffled order. A ratio is taken within
each round and the median is reported, so a burst of noise affects a few rounds and no contender.
"""

import gc
import math
import random
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from benchmarks.speed.environment import Environment, Servers

OURS, DEFAULT, TUNED, BARE, REFERENCE = "poolwarden", "default", "tuned", "bare", "reference"
STOCK, CHECKED = "stock", "checked"


@dataclass(frozen=True)
class Contender:
    """`work(count)`, sync or async, does `count` operations. It may return their duration."""

    kind: str
    name: str
    work: Callable


@dataclass(frozen=True)
class Target:
    """Each `OURS` contender is at least `min_ratio` times as fast as the best `baseline_kind`."""

    text: str
    baseline_kind: str
    min_ratio: float


def build_target(min_ratio: float, baseline_kind: str) -> Target:
    return Target(f"{min_ratio:g}x {baseline_kind}", baseline_kind, min_ratio)


def build_tolerance(percent: int, baseline_kind: str = BARE) -> Target:
    return Target(f"within {percent}% of {baseline_kind}", baseline_kind, 100 / (100 + percent))


TWICE_DEFAULT = build_target(2, DEFAULT)
AHEAD_OF_TUNED = build_target(1, TUNED)
NO_SLOWER_THAN_STOCK = build_target(1, STOCK)
PIPELINED_WRITE = build_target(1.35, STOCK)


@dataclass(frozen=True)
class Timing:
    name: str
    kind: str
    seconds: float
    ratios: list[float]  # the speed of each `OURS` contender over this one's


@dataclass(frozen=True)
class Check:
    """One target, and its outcome."""

    subject: str
    target: str
    measured: str
    is_met: bool


@dataclass(frozen=True)
class Result:
    checks: list[Check]
    timings: list[Timing] = field(default_factory=list)


@dataclass(frozen=True)
class RunOptions:
    servers: Servers
    has_latency: bool
    contender_filter: str
    round_multiplier: float


@dataclass(frozen=True)
class Row:
    group: str
    measure: Callable[[RunOptions], Result]
    has_latency_column: bool


ROWS: dict[str, Row] = {}


def _add_row(name: str, function: Callable, measure: Callable, has_latency_column: bool) -> None:
    module = getattr(function, "func", function).__module__
    ROWS[name] = Row(module.split(".")[-2], measure, has_latency_column)


def register_measurement(name: str, *, has_latency_column: bool = False):
    """Register a function that takes an `Environment` and yields `Check`s."""

    def register(function):
        def measure(options: RunOptions) -> Result:
            with Environment(options.servers, options.has_latency) as environment:
                return Result(list(function(environment)))

        _add_row(name, function, measure, has_latency_column)
        return function

    return register


def register_comparison(
    name: str,
    *targets: Target,
    latency_targets: Sequence[Target] | None = None,
    has_latency_column: bool = True,
    batch_duration: float = 0.01,
    min_batch_size: int = 1,
    round_count: int = 30,
    setup_count: int = 3,
):
    """Register a function that takes an `Environment` and yields `Contender`s.

    `latency_targets` replace `targets` at 1 ms, where a third of the rounds suffice. The rounds
    are divided among `setup_count` setups, since a connection's speed depends on the core on which
    the kernel schedules its backend.
    """

    def register(function):
        def measure(options: RunOptions) -> Result:
            durations, kinds, generator = defaultdict(list), {}, random.Random(0)
            rounds = round_count * options.round_multiplier / (3 if options.has_latency else 1)
            setups = 1 if options.has_latency else min(setup_count, math.ceil(rounds))
            for _ in range(setups):
                with Environment(options.servers, options.has_latency) as environment:
                    contenders = [
                        contender
                        for contender in function(environment)
                        if options.contender_filter in contender.name
                    ]
                    kinds = {contender.name: contender.kind for contender in contenders}
                    batches = [
                        (each, _warm_up(environment, each.work, batch_duration, min_batch_size))
                        for each in contenders
                    ]
                    gc.collect()
                    for _ in range(math.ceil(rounds / setups)):
                        generator.shuffle(batches)
                        for contender, size in batches:
                            duration = environment.time_operation(contender.work, size)
                            durations[contender.name].append(duration)
            applicable = (options.has_latency and latency_targets) or targets
            return compare_durations(durations, kinds, applicable)

        _add_row(name, function, measure, has_latency_column)
        return function

    return register


def _warm_up(environment: Environment, work: Callable, duration: float, min_size: int) -> int:
    """Return the batch size that lasts about `duration` seconds, and at least `min_size`."""
    seconds = environment.time_operation(work, min_size)
    if seconds * min_size > 0.1:
        return min_size
    if min_size == 1 and seconds < 0.03:
        environment.time_operation(work, 8)  # psycopg prepares a statement at its sixth execution
        seconds = environment.time_operation(work, 4)
    size = max(min_size, int(duration / seconds))
    return max(min_size, math.ceil(duration / environment.time_operation(work, size)))


def compare_durations(
    durations: dict[str, list[float]], kinds: dict[str, str], targets: Sequence[Target]
) -> Result:
    """`durations` has each contender's seconds per operation in each round."""

    def list_ratios(subject: str, baseline: str) -> list[float]:
        pairs = zip(durations[subject], durations[baseline], strict=True)
        return [baseline_seconds / subject_seconds for subject_seconds, baseline_seconds in pairs]

    def list_names(expected_kind: str) -> list[str]:
        return [name for name, kind in kinds.items() if kind == expected_kind]

    subjects = list_names(OURS)
    timings = [
        Timing(
            name,
            kind,
            statistics.median(durations[name]),
            [statistics.median(list_ratios(subject, name)) for subject in subjects if kind != OURS],
        )
        for name, kind in kinds.items()
    ]
    checks = []
    for subject in subjects:
        for target in targets:
            if baselines := list_names(target.baseline_kind):
                ratios = min(
                    (list_ratios(subject, baseline) for baseline in baselines),
                    key=statistics.median,
                )
                low, median, high = statistics.quantiles(ratios, method="inclusive")
                measured = f"{median:.2f}x" + (f" ({low:.2f}-{high:.2f})" if ratios[1:] else "")
                checks.append(Check(subject, target.text, measured, median >= target.min_ratio))
    return Result(checks, timings)
