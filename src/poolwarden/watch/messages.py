"""Messages that the terminal and the web page of `watch` share."""

from collections.abc import Sequence
from typing import Final

from poolwarden.diagnosis.view_model import PoolViewModel
from poolwarden.text import format_count, format_duration

OPT_IN_HINT: Final = (
    "Call poolwarden.watch.enable() in the application, and run watch as the same user. "
    "A process appears when it first uses a pool."
)
_MAX_LISTED_PROCESSES: Final = 3
_MAX_LISTED_SITES: Final = 3


def describe_missing_pools(frame: PoolViewModel) -> tuple[str, str]:
    """Return a headline and an explanation for a frame that has no pools."""
    if ended := frame["ended"]:
        subject = "The process has" if len(ended) == 1 else "The processes have"
        return f"{subject} ended", "Watching resumes when the application starts again."
    name = frame["pool_filter"]
    if other_pools := frame["other_pools"]:
        names = ", ".join(map(repr, other_pools))
        return f"No pool is named {name!r}", f"--pool matches none of the running pools: {names}."
    return "Waiting for a pool" + (f" named {name!r}" if name else ""), OPT_IN_HINT


def describe_ended_processes(ended: Sequence[PoolViewModel]) -> list[str]:
    lines = [
        f"Process {row['process']} ({', '.join(row['pools'])}) ended at {row['ended_at']}."
        for row in ended[:_MAX_LISTED_PROCESSES]
    ]
    if omitted_count := len(ended) - len(lines):
        lines.append(f"{omitted_count:,} more ended.")
    return lines


def describe_detached(frame: PoolViewModel) -> str:
    """Return a sentence about multiplexing, or "" if it is inactive."""
    wait = frame["reattach_wait"]
    if not frame["detached"] and wait is None:
        return ""
    detail = "" if wait is None else f"; mean wait to reattach {format_duration(wait)}"
    return f"{format_count(frame['detached'], 'checkout')} detached{detail}."


def describe_detached_leaks(frame: PoolViewModel) -> str:
    """Return a sentence about leaks that occupy no connection, or "" if there are none."""
    sites = [row["site"] for row in frame["holders"] if row["state"] == "detached_leak"]
    if not sites:
        return ""
    return (
        f"Checkouts from {', '.join(sites[:_MAX_LISTED_SITES])} were never released. "
        "The pool has detached them, so they occupy no connection."
    )


def get_leak_remedy(frame: PoolViewModel) -> str:
    """Return the remedy for the call site with the most reclaimed leaks. It varies by framework."""
    call_site = frame["reclaimed"][0]["site"]
    return next(
        str(pool["leak_remedy"])
        for pool in frame["pools"]
        if any(row["site"] == call_site for row in pool["reclaimed"])
    )


def describe_reclaimed_leaks(rows: Sequence[PoolViewModel]) -> str:
    """`rows` has one entry for each call site, in descending order of count."""
    count = format_count(sum(row["count"] for row in rows), "connection")
    others = f" and {format_count(len(rows) - 1, 'other call site')}" if len(rows) > 1 else ""
    return (
        f"The pool reclaimed {count} that the application dropped without returning, "
        f"taken at {rows[0]['site']}{others}."
    )
