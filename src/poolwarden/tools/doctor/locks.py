"""Traces the lock waits of one sample to their root blockers."""

from collections import defaultdict
from dataclasses import dataclass

from poolwarden.tools.doctor.views import Sample, Session, State


@dataclass(frozen=True)
class LockChain:
    root_pids: list[int]
    """The blockers that are not blocked themselves. Empty if the server does not name them."""
    levels: list[list[Session]]
    """The waiters by distance from the root: each level is blocked by the previous one."""

    @property
    def waiters(self) -> list[Session]:
        return [session for level in self.levels for session in level]


def trace_lock_chains(sample: Sample) -> list[LockChain]:
    """Roots with the same waiters, such as readers that block one ALTER TABLE, share a chain."""
    blocked = {session.pid: session for session in sample if session.state is State.BLOCKED}
    waiter_pids = defaultdict(list)
    for session in blocked.values():
        for pid in session.blocked_by:
            waiter_pids[pid].append(session.pid)

    def list_levels(direct_pids: frozenset[int]) -> list[list[Session]]:
        levels, visited, level = [], set[int](), set(direct_pids)
        while level:
            levels.append([blocked[pid] for pid in sorted(level)])
            visited |= level
            level = {waiter for pid in level for waiter in waiter_pids.get(pid, ())} - visited
        return levels

    roots_by_waiters = defaultdict(list)
    for pid, direct_pids in waiter_pids.items():
        if pid not in blocked:
            roots_by_waiters[frozenset(direct_pids)].append(pid)
    chains = [LockChain(roots, list_levels(direct)) for direct, roots in roots_by_waiters.items()]
    traced_pids = {session.pid for chain in chains for session in chain.waiters}
    if untraced := [session for pid, session in blocked.items() if pid not in traced_pids]:
        chains.append(LockChain([], [untraced]))
    return chains
