"""Queueing arithmetic. `load` is rate x hold time: the average number of connections in use."""

import math
from collections.abc import Iterator


def wait_probability(load: float, size: int) -> float:
    """Return the share of checkouts that find all `size` connections busy (Erlang C)."""
    _validate_load(load)
    if size <= load:
        return 1.0
    return next(probability for n, probability in wait_curve(load) if n == size or probability == 0)


def recommend_size(load: float, target: float = 0.01) -> int:
    """Return the smallest pool size at which the share of checkouts that wait is under `target`."""
    _validate_load(load)
    if not 0 < target <= 1:
        raise ValueError(f"target must be above 0 and at most 1, not {target}")
    return next(n for n, probability in wait_curve(load) if probability < target)


def wait_curve(load: float) -> Iterator[tuple[int, float]]:
    """Yield (size, probability of waiting) for every size above `load`, without end."""
    # Erlang B's recurrence needs no factorial, so it cannot overflow. It also converges quickly:
    # from 12 standard deviations below the load, the initial error shrinks to e^-72.
    size = max(0, int(load - 12 * math.sqrt(load)))
    blocking = 1.0
    while True:
        size += 1
        blocking = load * blocking / (size + load * blocking)
        if size > load:
            yield size, size * blocking / (size - load * (1 - blocking))


def _validate_load(load: float) -> None:
    if not 0 <= load < math.inf:
        raise ValueError(f"load must be a finite number, 0 or more, not {load}")
