"""Joins the server's sessions with the call sites reported by watched local processes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Final

from poolwarden.diagnosis.view_model import SlotDisplayState
from poolwarden.text import format_count, format_duration
from poolwarden.tools.common.findings import Finding
from poolwarden.tools.doctor.views import Server
from poolwarden.watch import socket_directory
from poolwarden.watch.client import fetch_reports

_MAX_CALL_SITES: Final = 5  # in one finding
_MAX_PIDS: Final = 5  # in one line


@dataclass(frozen=True, kw_only=True)
class Source:
    """The call site that holds one of the server's sessions. The field names are JSON keys."""

    pid: int  # the session's
    process: int
    pool: str
    site: str
    function: str
    held: float
    state: SlotDisplayState
    now_at: str | None


def list_sources(server: Server) -> list[Source]:
    try:
        pools, _ = fetch_reports(socket_directory.location())
    except OSError:  # the report is valid without call sites, and `watch` reports this error
        return []
    # Another server may have a session with the same id, and this one may have reused it.
    birth_by_pid = {session.pid: session.birth for session in server.sessions if session.birth}
    return [
        Source(process=pool["process"], pool=pool["name"], **backend["holder"])
        for pool in pools
        for backend in pool["backends"]
        if backend["birth"] and birth_by_pid.get(backend["holder"]["pid"]) == backend["birth"]
    ]


def attach_sources(findings: Sequence[Finding], sources: Sequence[Source]) -> list[Finding]:
    """Add call sites to `findings`, and prepend any leak that only the application can detect."""
    leaked_pids = tuple(source.pid for source in sources if source.state == "leaked")
    reported_pids = {pid for finding in findings if finding.kind == "leak" for pid in finding.pids}
    if not reported_pids.issuperset(leaked_pids):
        summary = (
            f"{format_count(len(leaked_pids), 'connection')} acquired by code that has finished."
        )
        remedy = "Acquire the connection in a `with` block, which releases it on every path."
        findings = [Finding("leak", summary, remedy, pids=leaked_pids), *findings]
    return [
        replace(finding, details=(*finding.details, *_describe_call_sites(finding.pids, sources)))
        for finding in findings
    ]


def _describe_call_sites(pids: Sequence[int], sources: Sequence[Source]) -> Iterator[str]:
    by_pid = {source.pid: source for source in sources}
    groups: dict[object, list[Source]] = {}
    for source in (by_pid[pid] for pid in pids if pid in by_pid):
        groups.setdefault((source.site, source.now_at), []).append(source)
    for group in list(groups.values())[:_MAX_CALL_SITES]:
        first, longest = group[0], max(source.held for source in group)
        process_ids = _format_ids([source.process for source in group])
        yield (
            f"pid {_format_ids([source.pid for source in group])} taken at {first.site} in "
            f"{first.function}() by process {process_ids}, "
            f"held {'up to ' * (len(group) > 1)}{format_duration(longest)}"
        )
        if first.now_at:
            yield f"  now at {first.now_at}"


def _format_ids(numbers: Sequence[int]) -> str:
    distinct = sorted(set(numbers))
    omitted_count = len(distinct) - _MAX_PIDS
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(map(str, distinct[:_MAX_PIDS])) + suffix
