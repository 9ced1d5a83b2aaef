"""Follows chains of lock waits, as the server reports them or as the pool infers them."""

import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from typing import Final

from poolwarden.core.statistics import HEALTHY_HOLD
from poolwarden.diagnosis.evidence import Backend, ProbeResult
from poolwarden.snapshot import Holder

_UNKNOWN_BLOCKER: Final = -1
_ONLY_LOCKS: Final = re.compile(
    r"(?i)(?:lock|begin (?:immediate|exclusive))\b|select (?:pg_advisory(?:_xact)?_lock|get_lock)"
)
_TAKES_LOCKS: Final = re.compile(
    r"(?i)\b(?:update|delete|insert|replace|merge|create|alter|drop|commit|share|lock)\b"
)
_DDL: Final = re.compile(
    r"(?i)(?:^|;)\s*(?:alter|create|drop|rename|truncate|lock|reindex|cluster|vacuum|refresh)\b"
)


def is_blocked(holder: Holder, probe: ProbeResult) -> bool:
    backend = None if holder.backend is None else probe.backends.get(holder.backend)
    if backend is None or not backend.blocked_by:
        return False
    # The probe runs slightly later, when short holds on one row have exchanged roles.
    return holder.running is not None or (holder.held < HEALTHY_HOLD and takes_locks(holder))


def takes_locks(holder: Holder) -> bool:
    sql = holder.statement or ""
    return bool(_TAKES_LOCKS.search(sql) or _ONLY_LOCKS.match(sql))


def list_blockers(
    holders: Iterable[Holder], probe: ProbeResult, stop_at: Container[int] = ()
) -> list[Backend]:
    """Return the sessions that block `holders`, nearest first, without going past `stop_at`."""
    blocked = [probe.backends[h.backend or 0] for h in holders if is_blocked(h, probe)]
    pending = [blocker_id for backend in blocked for blocker_id in backend.blocked_by]
    found: dict[int, Backend] = {}
    for backend_id in pending:
        if backend_id not in found and (backend := probe.backends.get(backend_id)):
            found[backend_id] = backend
            pending += () if backend_id in stop_at else backend.blocked_by
    return list(found.values())


def find_root_blockers(holders: Iterable[Holder], probe: ProbeResult) -> list[Backend]:
    """Return the sessions at the ends of the chains in which `holders` wait."""
    return [backend for backend in list_blockers(holders, probe) if not backend.blocked_by]


def find_queued_ddl(holders: Sequence[Holder], probe: ProbeResult) -> list[Backend]:
    """Return the waiting schema changes, if cancelling them would unblock all of `holders`."""
    own_ids = {holder.backend for holder in holders}
    ddl_ids = {
        backend.id
        for backend in probe.backends.values()
        if backend.blocked_by and backend.id not in own_ids and _DDL.search(backend.statement or "")
    }
    blockers = list_blockers(holders, probe, stop_at=ddl_ids)
    if not all(backend.blocked_by for backend in blockers):  # a root blocks a holder directly
        return []
    return [backend for backend in blockers if backend.id in ddl_ids]


def infer_lock_waits(holders: Sequence[Holder], implied: ProbeResult | None) -> ProbeResult:
    """Infer the lock waits without a probe. `implied` has those that the dialect implies."""
    current = [h for h in holders if h.ended is None and h.backend is not None]
    idle_writers = [h for h in current if h.in_transaction and h.running is None]
    backends = {h.backend or 0: Backend(id=h.backend or 0, running=None) for h in current}
    for holder in current:
        backend_id, sql = holder.backend or 0, holder.statement or ""
        if (holder.running or 0.0) < HEALTHY_HOLD:
            continue
        blocker_ids: tuple[int, ...] = ()
        if takes_locks(holder):
            implied_backend = implied.backends.get(backend_id) if implied else None
            # These have run the same statement quickly, and have yet to commit.
            owners = (h for h in idle_writers if h.statement == sql and h.sql_time < h.held / 2)
            blocker_ids = implied_backend.blocked_by if implied_backend else ()
            blocker_ids = blocker_ids or tuple(owner.backend or 0 for owner in owners)
        if not blocker_ids and _ONLY_LOCKS.match(sql):
            blocker_ids = (_UNKNOWN_BLOCKER,)
        backends[backend_id] = replace(backends[backend_id], blocked_by=blocker_ids)
    return ProbeResult(backends=backends, presumed=True)
