"""A table's rows, the first of which is its heading."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from harness.fleet import Request


class Row(NamedTuple):
    cells: Sequence[object]
    failure: str | None = None  # how poolwarden missed its target


def list_errors(reports: Sequence[Sequence[Request]]) -> list[str]:
    return [request.error for requests in reports for request in requests if request.error]


def time_until(condition: Callable[[], object], timeout: float = 90) -> float:
    started_at = time.monotonic()
    while not condition():
        if time.monotonic() - started_at > timeout:
            raise TimeoutError(f"condition was still false after {timeout} s")
        time.sleep(0.02)
    return time.monotonic() - started_at


def build_duration_row(title: str, target: float, times: Sequence[float]) -> Row:
    spread = f"{min(times):.2f}-{max(times):.2f} s" if len(times) > 1 else f"{times[0]:.1f} s"
    failure = f"{max(times):.2f} s" if max(times) > target else None
    return Row((title, f"{target:g} s", spread, len(times)), failure)
