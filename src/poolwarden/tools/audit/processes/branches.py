"""Tracks which commands of an entry script can run in the same execution."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product, takewhile
from typing import NamedTuple

_MAX_COMBINATIONS = 256


@dataclass(frozen=True, eq=False)
class Assumption:
    """A condition that the files decide, with a value that the deployment may replace."""

    arm: int
    reason: str


class Branch(NamedTuple):
    """A condition that could not be decided, and the indexes of the arms that reach a command."""

    condition: object
    arms: frozenset[int]


def merge_branches(paths: Sequence[Sequence[Branch]]) -> tuple[Branch, ...]:
    """The constraints that hold on any of `paths`."""
    columns = zip(*paths, strict=False)
    return tuple(
        Branch(column[0].condition, frozenset().union(*(branch.arms for branch in column)))
        for column in takewhile(lambda c: len({b.condition for b in c}) == 1, columns)
    )


def group_concurrent(commands: Sequence[Sequence[Branch]]) -> list[list[int]]:
    """The maximal sets of indexes into `commands` whose branches can all be taken together."""
    constraints: dict[object, set[frozenset[int]]] = defaultdict(set)
    for branches in commands:
        for branch in branches:
            constraints[branch.condition].add(branch.arms)
    # An arm that satisfies every constraint on its condition makes the other arms redundant.
    arms = {
        condition: sorted(frozenset.intersection(*sets))[:1] or sorted(frozenset().union(*sets))
        for condition, sets in constraints.items()
    }
    if math.prod(map(len, arms.values())) > _MAX_COMBINATIONS:
        return [list(range(len(commands)))]  # an upper bound
    groups = {
        frozenset(
            index
            for index, branches in enumerate(commands)
            if all(taken[branch.condition] in branch.arms for branch in branches)
        )
        for combination in product(*arms.values())
        for taken in [dict(zip(arms, combination, strict=True))]
    }
    return sorted(sorted(group) for group in groups if not any(group < other for other in groups))
