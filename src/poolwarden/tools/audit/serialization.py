"""A report as JSON and as SARIF 2.1.0."""

import os
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

from poolwarden.tools.audit.findings import EXHAUSTION_RULES, RULES, AuditFinding
from poolwarden.tools.audit.loads import Topology, sum_connections
from poolwarden.tools.audit.report import Report, describe_server
from poolwarden.tools.audit.settings import UNLIMITED, Location, Setting

type Json = dict[str, Any]

_UNKNOWN_RULE = "unknown"


def convert_to_json(report: Report) -> Json:
    def convert_finding(finding: AuditFinding) -> Json:
        return finding.to_dict("rule") | _convert_location(finding.location)

    return {
        "can_exhaust": report.can_exhaust,
        "deployments": [_convert_deployment(report, t) for t in report.topologies],
        "findings": list(map(convert_finding, report.findings)),
        "suppressed": list(map(convert_finding, report.suppressed)),
        "unknowns": [
            {"message": u.message, **_convert_location(u.location)} for u in report.unknowns
        ],
        "notes": report.notes,
    }


def convert_to_sarif(report: Report, *, is_strict: bool) -> Json:
    rules = RULES | {_UNKNOWN_RULE: "The files do not determine a value that the audit needs."}
    # Code scanning drops a result with no location, so one about no file is put on the first pool.
    clients = (client for t in report.topologies for client in t.deployment.iter_clients())
    fallback = [client.pool.max_size.location for client in clients][:1]

    def create_result(rule: str, level: str, text: str, location: Location | None) -> Json:
        files = [item for item in (location, *fallback) if item and os.path.isfile(item.path)]
        return {
            "ruleId": rule,
            "ruleIndex": list(rules).index(rule),
            "level": level,
            "message": {"text": text},
            "locations": list(map(_convert_sarif_location, files[:1])),
        }

    results = []
    for finding in (*report.findings, *report.suppressed):
        text = "\n".join((finding.summary, *finding.details, finding.remedy))
        level = "error" if finding.kind in EXHAUSTION_RULES else "warning"
        results.append(create_result(finding.kind, level, text, finding.location))
        if finding in report.suppressed:
            results[-1]["suppressions"] = [{"kind": "external", "justification": "--ignore"}]
    level = "error" if is_strict else "note"
    results += [create_result(_UNKNOWN_RULE, level, u.message, u.location) for u in report.unknowns]
    driver = {
        "name": "poolwarden",
        "version": version("poolwarden"),
        "rules": [{"id": rule, "shortDescription": {"text": text}} for rule, text in rules.items()],
    }
    return {
        "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
        "version": "2.1.0",
        "runs": [{"tool": {"driver": driver}, "results": results}],
    }


def _convert_sarif_location(location: Location) -> Json:
    path = Path(location.path).absolute()
    uri = path.as_uri()
    if path.is_relative_to(Path.cwd()):
        uri = quote(os.fsencode(path.relative_to(Path.cwd()).as_posix()))
    region = {"startLine": location.line or 1}
    return {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": region}}


def _convert_location(location: Location | None) -> Json:
    return {"file": location and location.path, "line": (location and location.line) or None}


def _convert_count(count: float) -> int | str:
    return "unlimited" if count == UNLIMITED else int(count)


def _convert_setting(setting: Setting) -> Json:
    return {
        "name": setting.name,
        "value": _convert_count(setting.value) if setting.is_resolved else None,
        **_convert_location(setting.location),
        "certain": not setting.uncertainty,
    }


def _convert_deployment(report: Report, topology: Topology) -> Json:
    deployment = topology.deployment
    pools = [
        {
            "service": client.service,
            "process": client.process or None,
            "library": client.pool.library,
            "profile": client.pool.profile or None,
            "alias": client.pool.alias or None,
            **_convert_location(client.pool.location),
            **dict(
                zip(
                    ("pool_size", "workers", "instances", "surge"),
                    map(_convert_setting, client.factors),
                    strict=True,
                )
            ),
            "peak": _convert_count(sum_connections([client], in_deploy=True)),
            "server": describe_server(client, topology),
        }
        for client in deployment.iter_clients()
    ]
    servers = [
        {
            "name": load.name,
            "peak": _convert_count(load.count_peak_connections()),
            "certain": report.is_peak_certain(topology, load),
            "usable": load.limit and _convert_count(load.limit.usable),
            "limit": load.limit and _convert_setting(load.limit.setting),
            "idle_timeout": idle.value if idle and idle.value != UNLIMITED else None,
        }
        for load in topology.loads
        for idle in [load.server and load.server.idle_session_timeout]
    ]
    databases = [
        {
            "database": database.name,
            "pool_size": _convert_setting(database.pool_size),
            "peak": database.max_server_connections,
        }
        for pgbouncer in deployment.pgbouncers
        for database in pgbouncer.databases
    ]
    return {
        "name": deployment.name,
        "pools": pools,
        "pgbouncer_pools": databases,
        "servers": servers,
    }
