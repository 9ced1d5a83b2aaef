"""Rules about timeouts."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from poolwarden.text import format_duration
from poolwarden.tools.audit.findings import AuditFinding
from poolwarden.tools.audit.loads import Topology
from poolwarden.tools.audit.settings import COMMAND_LINE, DEFAULT_REMARK, UNLIMITED, Client, Setting

MAX_CHECKOUT_TIMEOUT = 10.0


def check_timeouts(topology: Topology, idle_drop: float | None) -> Iterator[AuditFinding]:
    network_timeout = Setting("--idle-drop", idle_drop or UNLIMITED, COMMAND_LINE)
    yield from _check_each_client(topology, partial(_check_idle_drop, topology, network_timeout))
    yield from _check_each_client(topology, _check_checkout_timeout)
    yield from _check_each_client(topology, _check_leak_detection)
    yield from _check_server_timeout(topology, "statement_timeout", "a statement", 30)
    yield from _check_server_timeout(
        topology, "idle_in_transaction_timeout", "an abandoned transaction", 60
    )


def _check_each_client(
    topology: Topology, check_client: Callable[[Client], Iterator[AuditFinding]]
) -> Iterator[AuditFinding]:
    """Each finding once, with the names of its profiles unless every profile has it."""
    for service in topology.deployment.services:
        profiles = defaultdict(list)
        for client in (client for clients in service for client in clients):
            if client.pool.target.kind != "embedded":
                for finding in check_client(client):
                    profiles[finding].append(client.pool.profile)
        for finding, names in profiles.items():
            is_partial = any(names) and len(names) < len(service)
            suffix = [f"In profile: {'; '.join(names)}"] if is_partial else []
            yield replace(finding, details=(*finding.details, *suffix))


def _check_idle_drop(
    topology: Topology, network_timeout: Setting, client: Client
) -> Iterator[AuditFinding]:
    pool = client.pool
    if pool.max_lifetime is None or (pool.library == "poolwarden" and pool.keepalive is None):
        return
    timeouts: list[Setting | None] = [network_timeout]
    # Validation detects a connection that the peer closed. One that the network dropped stalls it.
    if not pool.validates_on_checkout:
        if pgbouncer := topology.find_pgbouncer(client):
            timeouts.append(pgbouncer.client_idle_timeout)
        else:
            timeouts += [
                load.server.idle_session_timeout
                for load in topology.list_loads(pool.target)
                if load.server
            ]
    drop = min(filter(None, timeouts), key=lambda setting: setting.value)
    # The idle timeout does not close the connections that make up min_size.
    has_min_size = pool.min_size is not None and pool.min_size.value > 0
    bounds = list(
        filter(
            None, (pool.keepalive, pool.max_lifetime, None if has_min_size else pool.idle_timeout)
        )
    )
    max_idle = min(bound.value for bound in bounds)
    if drop.value == UNLIMITED or max_idle < drop.value:
        return
    setting = pool.keepalive or pool.max_lifetime
    interval = (
        max(pool.min_keepalive, min(60, drop.value / 3))
        if pool.keepalive
        else min(900, drop.value * 0.8)
    )
    remedy = f"Set {setting.name} = {pool.format_duration(interval)}."
    if interval >= drop.value:
        remedy += (
            f" {pool.library} cannot ping more often, "
            f"so also raise {drop.name} to {format_duration(interval * 2)}."
        )
    duration = "indefinitely" if max_idle == UNLIMITED else f"for {format_duration(max_idle)}"
    yield AuditFinding(
        "outlives_idle_drop",
        f"A connection can stay idle {duration}, "
        f"and is dropped after {format_duration(drop.value)}. "
        "The next request that checks it out stalls or fails.",
        remedy,
        tuple(bound.cite_duration() for bound in (*bounds, drop)),
        location=setting.location,
    )


def is_long_default(timeout: Setting) -> bool:
    """Whether `timeout` is a library's own 30 s, which gets a note rather than a finding."""
    return timeout.remark == DEFAULT_REMARK and MAX_CHECKOUT_TIMEOUT < timeout.value < UNLIMITED


def _check_checkout_timeout(client: Client) -> Iterator[AuditFinding]:
    # A lane for batch work may have a long timeout, so lane_timeouts holds only disabled ones.
    for timeout in (client.pool.timeout, *client.pool.lane_timeouts):
        if (
            timeout
            and timeout.value > MAX_CHECKOUT_TIMEOUT
            and not is_long_default(timeout)
            and client.pool.max_size.value < UNLIMITED
        ):
            duration = (
                "indefinitely" if timeout.value == UNLIMITED else format_duration(timeout.value)
            )
            yield AuditFinding(
                "long_checkout_timeout",
                f"When the pool is full, requests wait {duration}, and the queue grows.",
                f"Set {timeout.name} = {client.pool.format_duration(5)}.",
                (timeout.cite_duration(),),
                location=timeout.location,
            )


def _check_leak_detection(client: Client) -> Iterator[AuditFinding]:
    threshold = client.pool.leak_threshold
    if threshold and threshold.value == UNLIMITED:
        yield AuditFinding(
            "leak_detection_off",
            "A leak would exhaust the pool, and nothing would report its call site.",
            f"Set {threshold.name} = {client.pool.format_duration(30)}.",
            (threshold.cite_duration(),),
            location=threshold.location,
        )


def _check_server_timeout(
    topology: Topology, key: str, subject: str, seconds: int
) -> Iterator[AuditFinding]:
    """`key` names a field of both `PoolSettings` and `ServerSettings`."""

    def create_finding(setting: Setting, remedy: str, *others: Setting) -> AuditFinding:
        summary = f"Nothing ends {subject} that holds a connection and its locks."
        details = tuple(cited.cite_duration() for cited in (setting, *others))
        return AuditFinding(f"no_{key}", summary, remedy, details, location=setting.location)

    def list_server_timeouts(client: Client | None) -> list[Setting]:
        targets = [client.pool.target] if client else []
        if client and (pgbouncer := topology.find_pgbouncer(client)):
            targets = [database.target for database in pgbouncer.databases]
        loads = (
            [load for t in targets for load in topology.list_loads(t)] if client else topology.loads
        )
        return list(
            dict.fromkeys(filter(None, (getattr(load.server, key, None) for load in loads)))
        )

    covering = [p for p in topology.deployment.pgbouncers if getattr(p, f"has_{key}")]
    clients = list(topology.deployment.iter_clients())
    relied_on = [] if clients or covering else list_server_timeouts(None)
    for client in clients:
        server_timeouts = list_server_timeouts(client)
        own: Setting | None = getattr(client.pool, key)
        if topology.find_pgbouncer(client) in covering:
            continue
        if own is None:
            relied_on += server_timeouts
        elif own.value == UNLIMITED and all(t.value == UNLIMITED for t in server_timeouts):
            remedy = f"Set {own.name} = {client.pool.format_duration(seconds)}."
            yield create_finding(own, remedy, *server_timeouts)
    for timeout in dict.fromkeys(relied_on):
        if timeout.value == UNLIMITED:
            remedy = (
                f"Set {timeout.name} = '{seconds}s' for the application's role, "
                "with ALTER ROLE, or here for every role."
            )
            if timeout.name not in ("statement_timeout", "idle_in_transaction_session_timeout"):
                remedy = f"Set {timeout.name} above 0."
            yield create_finding(timeout, remedy)
