"""Samples every input over the same interval, and builds the report."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial

from poolwarden.tools.common.errors import ServerFull
from poolwarden.tools.common.findings import Finding
from poolwarden.tools.doctor.collectors.server import read_pgbouncer, read_server
from poolwarden.tools.doctor.collectors.timeout import UnavailableError, start_in_background
from poolwarden.tools.doctor.examination import examine_server
from poolwarden.tools.doctor.fleets import find_fleet_advice
from poolwarden.tools.doctor.pgbouncer import find_pgbouncer_findings
from poolwarden.tools.doctor.report import Report
from poolwarden.tools.doctor.server_findings import build_refusal, find_timeout_advice
from poolwarden.tools.doctor.session_findings import REMEDIES
from poolwarden.tools.doctor.sources import attach_sources, list_sources
from poolwarden.tools.doctor.views import PoolMetrics


@dataclass(frozen=True, kw_only=True)
class DoctorOptions:
    url: str
    metrics: Sequence[str]
    applications: Sequence[str]
    pgbouncer_url: str | None
    slow: float
    duration: float
    timeout: float


@dataclass(frozen=True)
class _MetricsResult:
    label: str
    pools: Sequence[PoolMetrics]
    error: UnavailableError | None = None


def run_doctor(options: DoctorOptions) -> Report:
    timeout, duration = options.timeout, options.duration
    # A location that is given twice would count its pools twice.
    pending_metrics = [_start_metrics(each, options) for each in dict.fromkeys(options.metrics)]
    pending_pgbouncer = None
    if options.pgbouncer_url is not None:
        read = partial(read_pgbouncer, options.pgbouncer_url, timeout, duration)
        pending_pgbouncer = start_in_background(read)
    server, findings, advice = None, list[Finding](), list[Finding]()
    try:
        if options.url or not pending_pgbouncer:
            server = read_server(options.url, timeout, duration)
    except ServerFull as error:
        findings.append(build_refusal(str(error)))
    pgbouncer = pending_pgbouncer.result() if pending_pgbouncer else None
    timestamp = datetime.now(UTC)
    sources = list_sources(server) if server else []
    metrics_results = [get_result() for get_result in pending_metrics]
    pools = _merge_pools(metrics_results)

    if server:
        # Behind a pooler, the server's sessions do not belong to any one application pool.
        matchable_pools = () if pgbouncer else pools
        findings += examine_server(server, options.slow, matchable_pools, options.applications)
        advice += [*find_fleet_advice(server), *find_timeout_advice(server)]
    if pgbouncer:
        is_congested = any(finding.kind in REMEDIES for finding in findings)
        findings += find_pgbouncer_findings(
            pgbouncer, pools, server, server_is_congested=is_congested
        )
    findings += [_explain_unavailable(result) for result in metrics_results if result.error]
    findings = attach_sources(findings, sources)
    return Report(timestamp, server, pgbouncer, pools, findings, advice, sources)


def _start_metrics(location: str, options: DoctorOptions) -> Callable[[], _MetricsResult]:
    """Read a file now, so that a wrong path fails at once, or a URL in the background."""
    # Imported here because prometheus_client is slow to import.
    from poolwarden.tools.doctor.collectors.metrics.source import MetricsSource

    source = MetricsSource(location, options.timeout)
    if not source.is_url:
        result = _MetricsResult(source.label, source.read_pools())
        return lambda: result

    def read_twice() -> _MetricsResult:
        pools: Sequence[PoolMetrics] = ()
        try:
            pools = source.read_pools()
            return _MetricsResult(source.label, source.read_changes(pools, options.duration))
        except UnavailableError as error:
            return _MetricsResult(source.label, pools, error)

    return start_in_background(read_twice).result


def _merge_pools(results: Sequence[_MetricsResult]) -> list[PoolMetrics]:
    """Append the source's label to each pool name that occurs in several sources."""
    source_counts = Counter(name for r in results for name in {pool.name for pool in r.pools})
    return [
        replace(pool, name=f"{pool.name}@{result.label}") if source_counts[pool.name] > 1 else pool
        for result in results
        for pool in result.pools
    ]


def _explain_unavailable(result: _MetricsResult) -> Finding:
    consequence = "only its first reading is used" if result.pools else "its pools were not checked"
    return Finding(
        "metrics_unavailable",
        f"The metrics at {result.label} are unavailable, so {consequence}.",
        "If the address is correct, the application is down or all its threads are blocked, as "
        "when they wait for connections. Act on any other finding, or give another instance's URL.",
        (str(result.error),),
    )
