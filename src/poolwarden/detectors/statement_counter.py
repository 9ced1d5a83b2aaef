"""Counts a long checkout's statements while other checkouts wait, at no cost to any other.

The guards run `checkout.sql_time += duration` after each call, and a release resets it to 0.0.
Replacing that float with a subclass that counts its additions needs no code on the hot path.
"""

from typing import Self

from poolwarden.core.slots import CheckoutRecord


class CountedSeconds(float):
    __slots__ = ("count", "initial")
    count: int  # additions
    initial: float  # the value before them

    def __add__(self, duration: float) -> Self:
        total = type(self)(float(self) + duration)
        total.count, total.initial = self.count + 1, self.initial
        return total


def start_counting(checkout: CheckoutRecord) -> None:
    """Call with the pool's lock held, which excludes a release."""
    sql_time = checkout.sql_time
    # A release resets `sql_time` only if `statement` is set.
    if checkout.statement is not None and not isinstance(sql_time, CountedSeconds):
        counted = CountedSeconds(sql_time)
        counted.count, counted.initial = 0, sql_time
        if checkout.sql_time is sql_time:  # otherwise a call has just ended, so retry later
            checkout.sql_time = counted


def read_statement_count(sql_time: float) -> tuple[int, float | None]:
    """Return the number of counted statements, and their mean duration."""
    if not isinstance(sql_time, CountedSeconds) or not sql_time.count:
        return 0, None
    return sql_time.count, (sql_time - sql_time.initial) / sql_time.count
