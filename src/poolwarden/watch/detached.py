"""Adds detached checkouts, which occupy no connection, to the view model of a pool."""

from collections.abc import Iterable
from typing import NamedTuple

from poolwarden.diagnosis.view_model import PoolViewModel
from poolwarden.snapshot import Holder


class DetachedGroup(NamedTuple):
    """Detached checkouts from one call site. The oldest determines whether they count as leaked."""

    oldest: Holder
    size: int


def add_detached_rows(view_model: PoolViewModel, groups: Iterable[DetachedGroup]) -> PoolViewModel:
    rows: list[PoolViewModel] = [
        {
            "site": oldest.site,
            "function": oldest.function,
            "state": "detached_leak" if oldest.abandoned else "detached",
            "count": size,
            "longest": oldest.held,
            "statement": oldest.statement,
            "now_at": oldest.now_at,
        }
        for oldest, size in groups
    ]
    detached_count = sum(row["count"] for row in rows)
    return view_model | {"holders": [*view_model["holders"], *rows], "detached": detached_count}
