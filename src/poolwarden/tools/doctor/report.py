"""The result of one run of the doctor, and its JSON form."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Any, Final

from poolwarden.tools.common.findings import Finding
from poolwarden.tools.doctor.fleets import list_fleets
from poolwarden.tools.doctor.pgbouncer import PgBouncer, find_bottleneck
from poolwarden.tools.doctor.session_time import (
    compute_state_shares,
    compute_wait_event_shares,
    list_observations,
)
from poolwarden.tools.doctor.sources import Source
from poolwarden.tools.doctor.views import PoolMetrics, Server, Session, State, group_sessions

_GROUP_KEYS: Final[dict[str, Callable[[Session], str]]] = {
    "state": lambda session: session.state,
    "application": lambda session: session.application or f"(user {session.user})",
    "host": lambda session: session.host or "(hidden)",
}


@dataclass(frozen=True)
class Report:
    timestamp: datetime
    server: Server | None
    pgbouncer: PgBouncer | None
    pools: Sequence[PoolMetrics]
    findings: Sequence[Finding]
    advice: Sequence[Finding]
    sources: Sequence[Source]

    def to_dict(self) -> dict[str, Any]:
        server, pgbouncer, pools = self.server, self.pgbouncer, self.pools
        slots = server and server.slots
        return {
            "timestamp": self.timestamp.isoformat(timespec="seconds"),
            "findings": [finding.to_dict("cause") for finding in self.findings],
            "advice": [finding.to_dict("topic") for finding in self.advice],
            "server": server and server.version,
            "slots": slots and {"used": slots.used, "usable": slots.usable, "max": slots.limit},
            "sessions": server and summarize_sessions(server),
            "sampling": server and summarize_samples(server),
            "pools": [asdict(pool) for pool in pools],
            "fleet": [asdict(fleet) for fleet in list_fleets(server)] if server else [],
            "pgbouncer": pgbouncer
            and asdict(pgbouncer) | {"bottleneck": find_bottleneck(pgbouncer, pools)},
            "sources": [asdict(source) for source in self.sources],
        }


def summarize_samples(server: Server) -> dict[str, Any]:
    return {
        "duration": round(server.sample_duration, 3),
        "samples": len(server.samples),
        "states": compute_state_shares(server),
        "wait_events": compute_wait_event_shares(list_observations(server)),
    }


def summarize_sessions(server: Server) -> dict[str, list[dict[str, Any]]]:
    """Count the last sample's clients by state, by application and by host."""
    return {
        title: [
            _summarize_group(name, group)
            for name, group in group_sessions(server.clients, key).items()
        ]
        for title, key in _GROUP_KEYS.items()
    }


def _summarize_group(name: str, group: Sequence[Session]) -> dict[str, Any]:
    # Spare connections are idle for a long time, so a session in any other state takes precedence.
    oldest = next((s for s in group if s.state not in (State.IDLE, State.HIDDEN)), group[0])
    transaction_ages = [s.transaction_age for s in group if s.transaction_age is not None]
    return {
        "name": name,
        "sessions": len(group),
        "longest": None if oldest.state is State.HIDDEN else round(oldest.age, 3),
        "longest_state": oldest.state,
        "longest_pid": oldest.pid,
        "oldest_transaction": round(max(transaction_ages), 3) if transaction_ages else None,
    }
