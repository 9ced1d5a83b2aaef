"""The headline and summary of the page's diagnosis card."""

from collections.abc import Sequence
from typing import Final, Literal, NotRequired, TypedDict

from poolwarden.diagnosis.view_model import PoolViewModel
from poolwarden.text import format_count, format_duration

type Severity = Literal["ok", "info", "warning", "error"]

_HEADLINES: Final = {
    "leak": "Connection leak",
    "slow_query": "Slow queries",
    "lock_wait": "Blocked on a lock",
    "held_idle": "Held while idle",
    "undersized": "Pool too small",
    "deadlock": "Pool deadlock",
    "server_full": "Server full",
    "unreachable": "No answer from the database",
    "process_stalled": "Process stalled",
    "unknown": "Cause unknown",
}


class Status(TypedDict):
    severity: Severity
    headline: str
    summary: str
    remedy: NotRequired[str]  # for a problem that has no diagnosis


def build_status(severity: Severity, headline: str, *sentences: str) -> Status:
    return Status(severity=severity, headline=headline, summary=" ".join(filter(None, sentences)))


def build_diagnosis_status(diagnosis: PoolViewModel, detail: str = "") -> Status:
    finding = diagnosis["findings"][0]
    summary = finding["summary"][0].upper() + finding["summary"][1:]
    return build_status("error", _HEADLINES[finding["cause"]], summary, detail)


def describe_queue(waiters: Sequence[PoolViewModel], noun: str = "request") -> str:
    """Return a sentence about the waiter rows, or "" if there are none."""
    if not waiters:
        return ""
    count = format_count(sum(row["count"] for row in waiters), noun)
    longest_wait = format_duration(max(row["longest"] for row in waiters))
    return f"{count} waiting, for up to {longest_wait}."


def describe_errors(error_rate: float) -> str:
    return f"Errors: {max(error_rate, 1):,.0f} a second." if error_rate else ""
