"""Combines a pool with its workload's counts, and with the command line's overrides."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from poolwarden.tools.audit.deployments.workload import Workload
from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.environment import REPLACEABLE_REASON
from poolwarden.tools.audit.settings import (
    COMMAND_LINE,
    Client,
    Location,
    Overrides,
    PoolSettings,
    Service,
    Setting,
    Target,
    Unknown,
)
from poolwarden.tools.common.fleet import Fleet


@dataclass(frozen=True)
class ServiceResult:
    alternatives: Service
    is_identified: bool = False
    """What it runs is known, whether or not that has a pool."""
    is_python: bool = False
    is_development: bool = False
    commands: Sequence[tuple[Location, str]] = ()
    unknowns: Sequence[Unknown] = ()
    workers: Setting | None = None
    """The count of its Python processes, if no pool was found in them."""
    has_no_process: bool = False
    """Its image has database code, and its command ends without starting Python."""
    has_only_own_code: bool = False
    """No pool was found, and each process is one of the source tree's scripts or workers."""


def create_client(
    overrides: Overrides, workload: Workload, pool: PoolSettings, workers: Setting | None = None
) -> Client:
    instances = workload.instances
    workers = workers or Setting.create_default("processes", 1, workload.location)
    if overrides.workers is not None:
        workers = Setting("--workers", overrides.workers, COMMAND_LINE)
    if overrides.instances is not None:
        instances = Setting("--instances", overrides.instances, COMMAND_LINE)
    surge, origin = workload.surge, ""
    if overrides.overlap_percent is not None:
        surge = Entry("--overlap", f"{overrides.overlap_percent:.0f}%", COMMAND_LINE)
    elif surge is None:
        surge = Entry("deploy overlap", f"{Fleet.overlap:.0%}", workload.location)
        origin = " assumed"
    extra = replace(surge, text=surge.text.removesuffix("%")).parse_count_or_unknown()
    if surge.text.endswith("%") and extra.is_resolved:
        count = math.ceil(instances.value * extra.value / 100)
        extra = replace(extra, value=count, remark=f"{extra.value:.0f}%{origin}, rounded up")
    # A service with no known host presumably uses a server that it waits for.
    if not pool.target.addresses or _has_placeholder_host(pool.target, workload):
        target = replace(pool.target, addresses=(), candidates=workload.dependencies)
        pool = replace(pool, target=target)
    return Client(workload.name, pool, workers, instances, extra, workload.profiles)


def _has_placeholder_host(target: Target, workload: Workload) -> bool:
    """Whether a replaceable host names no service, although the workload depends on a server."""
    names = set(workload.server_names)
    return (
        bool(REPLACEABLE_REASON.search(target.uncertainty))
        and not names.isdisjoint(workload.dependencies)
        and not any("." in host or host in names for host, _ in target.addresses)
    )
