"""Combines the findings on a server with those on its clients' pools, and ranks them."""

from collections.abc import Sequence
from dataclasses import replace

from poolwarden.tools.common.findings import Finding
from poolwarden.tools.doctor.fleets import find_exhausted_budgets
from poolwarden.tools.doctor.lock_findings import find_lock_findings
from poolwarden.tools.doctor.pool_findings import find_pool_finding
from poolwarden.tools.doctor.pool_sessions import PoolSessions, match_sessions
from poolwarden.tools.doctor.server_findings import find_server_findings
from poolwarden.tools.doctor.session_findings import STUCK_AGE, find_session_findings
from poolwarden.tools.doctor.session_time import detect_congestion, find_congestions
from poolwarden.tools.doctor.views import PoolMetrics, Server

type _PoolResult = tuple[PoolMetrics, Finding, tuple[str, ...]]


def examine_server(
    server: Server, slow: float, pools: Sequence[PoolMetrics] = (), applications: Sequence[str] = ()
) -> list[Finding]:
    """Return the findings, the most important first. `slow` is the value of --slow."""
    congestions = find_congestions(server)
    server_is_congested = bool(congestions)
    pool_results: list[_PoolResult] = []
    claimed_pids = set[int]()
    for pool in pools:
        matched = PoolSessions()
        if pool.is_full:
            matched = match_sessions(server, pool, applications, claimed_pids)
            claimed_pids.update(session.pid for session in matched.sessions)
        congestion = detect_congestion(matched.observations, len(server.samples))
        if congestion and not any(
            other.cause == congestion.cause and other.pids >= congestion.pids
            for other in congestions
        ):
            congestions.append(congestion)
        if finding := find_pool_finding(
            server, pool, matched, congestion, server_is_congested=server_is_congested
        ):
            pool_results.append((pool, finding, matched.caveats))

    # A session that is stuck in a full pool is reported even if it is younger than `slow`.
    pool_pids = {pid for _, finding, _ in pool_results for pid in finding.pids}
    overdue_pids = {
        session.pid
        for session in server.clients
        if session.age > slow or (session.pid in pool_pids and session.age >= STUCK_AGE)
    }
    findings = [
        *find_lock_findings(server, overdue_pids, congestions),
        *find_session_findings(server, slow, overdue_pids, congestions),
        *find_server_findings(server, slow),
        *find_exhausted_budgets(server),
    ]
    return _rank_findings(findings, pool_results, len(server.sessions))


def _rank_findings(
    server_findings: Sequence[Finding], pool_results: Sequence[_PoolResult], session_count: int
) -> list[Finding]:
    """Merge each pool's finding into the server's finding on the same sessions, then sort."""
    findings = list(server_findings)
    lacks_slots = any(finding.kind == "server_full" for finding in findings)
    # A full server is usually the effect of another finding, so it ranks below any finding that
    # involves at least half as many sessions.
    weights = [len(f.pids) * (0.5 if f.kind == "server_full" else 1.0) for f in findings]
    for pool, finding, caveats in pool_results:
        # Requests are failing in a full pool now, so its cause outranks any other.
        weight = session_count + 1 + pool.waiting
        if finding.kind == "pool_full" or (finding.kind == "unreachable" and lacks_slots):
            weight = -1  # any other finding may be its cause
        for index, other in enumerate(server_findings):
            if other.kind == finding.kind and set(other.pids) & set(finding.pids):
                details = (finding.summary, *findings[index].details, *caveats)
                findings[index] = replace(other, details=details)
                weights[index] = max(weights[index], weight)
                break
        else:
            findings.append(replace(finding, details=(*finding.details, *caveats)))
            weights.append(weight)
    ranked = sorted(zip(findings, weights, strict=True), key=lambda pair: -pair[1])
    return [finding for finding, _ in ranked]
