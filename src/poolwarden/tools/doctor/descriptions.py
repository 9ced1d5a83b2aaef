"""Formats sessions and their shares of time as the detail lines of a finding."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Final

from poolwarden.sql.redaction import redact_sql
from poolwarden.text import format_duration
from poolwarden.tools.doctor.session_time import Congestion
from poolwarden.tools.doctor.views import Dialect, Session, State, group_sessions

MAX_GROUPS: Final = 3


def describe_sessions(sessions: Sequence[Session], dialect: Dialect, title: str = "") -> list[str]:
    """Describe the largest groups with the same origin and statement, indented under `title`."""
    redacted = {sql: redact_sql(sql, dialect) for sql in {session.sql for session in sessions}}
    groups = list(group_sessions(sessions, lambda s: (s.origin, redacted[s.sql])).items())
    lines = [
        line for (_, sql), group in groups[:MAX_GROUPS] for line in _describe_group(group, sql)
    ]
    if omitted_count := sum(len(group) for _, group in groups[MAX_GROUPS:]):
        lines.append(f"and {omitted_count:,} more")
    return [title, *(f"  {line}" for line in lines)] if title else lines


def _describe_group(group: Sequence[Session], sql: str) -> Iterator[str]:
    oldest = group[0]
    is_running = oldest.state in (State.ACTIVE, State.BLOCKED)
    duration = f"{oldest.state} for {format_duration(oldest.age)}"
    if len(group) == 1:
        yield f"pid {oldest.pid}, {oldest.origin}, {duration}"
    else:
        yield f"{len(group):,} of {oldest.origin}; the longest, pid {oldest.pid}, {duration}"
    facts = []
    if oldest.transaction_age is not None:
        facts.append(f"transaction age {format_duration(oldest.transaction_age)}")
    if is_running and oldest.wait_event:
        facts.append(f"wait event {oldest.wait_event}")
    if facts:
        yield f"  {', '.join(facts)}"
    if oldest.held_locks:
        yield f"  holds {', '.join(map(str, oldest.held_locks[:MAX_GROUPS]))}"
    # The oldest may have been granted its lock just before the locks were read.
    if requested_lock := next((s.requested_lock for s in group if s.requested_lock), None):
        yield f"  waits for {requested_lock}"
    if sql:
        yield f"  {'SQL' if is_running else 'last SQL'}: {sql}"


def describe_congestions(congestions: Sequence[Congestion]) -> list[str]:
    lines = [str(congestion) for congestion in congestions[:MAX_GROUPS]]
    if omitted_count := len(congestions[MAX_GROUPS:]):
        lines.append(f"{omitted_count:,} more clients show the same.")
    return lines


def format_shares(shares: Mapping[str, float]) -> str:
    return ", ".join(f"{share:.0%} {name}" for name, share in list(shares.items())[:5])
