"""Fair division of one connection budget among processes.

Each connection holds one of the budget's tokens on the server, which alone enforces the limit. This
module only makes the shares fair. Each process (a member) publishes its demand, periodically reads
every member's usage (a sync), and computes the same max-min fair division as the others.

A member is visible to the others only while it is connected. One without a free connection must
therefore open another to sync or to publish its demand (an admission attempt).
"""

import math
from collections.abc import Collection, Mapping
from random import Random
from typing import Final, NamedTuple

from poolwarden.core.slots import IN_USE, OPENING, ConnectFailure, Slot

# Times are in seconds.
_RECENT_USE_WINDOW: Final = 1.0  # a released connection counts as demand for this long
_MIN_SIZE_DEMAND_PERIOD: Final = 2.0  # min_size counts as demand for this long after startup

_FIRST_ATTEMPT_JITTER: Final = 0.2  # spreads the attempts of processes that start together
_MIN_RETRY_DELAY: Final = 0.3  # after a rejected admission attempt
_MAX_RETRY_DELAY: Final = 0.8
_ATTEMPT_DUTY_CYCLE: Final = 0.1  # the fraction of time that a rejected member spends in attempts
_IDLE_RETRY_DELAY: Final = 60.0  # when only min_size is unmet

_MIN_SYNC_INTERVAL: Final = 0.1  # while this member has unpublished demand
_DEFAULT_SYNC_INTERVAL: Final = 0.4
_MAX_SYNCS_PER_SECOND: Final = 100  # summed over all members
_STALE_SYNC_INTERVALS: Final = 2.5  # usage this many intervals old justifies an admission attempt
_MAX_PUBLISH_DELAY: Final = 0.25  # so does demand that has been unpublished for this long

_HEADROOM_PER_NEW_MEMBER: Final = 4  # tokens
_MAX_LISTED_MEMBERS: Final = 12


class MemberUsage(NamedTuple):
    held_count: int
    demand: int


type MemberTable = Mapping[int, MemberUsage]

_NO_USAGE: Final = MemberUsage(0, 0)


def compute_fair_shares(capacity: int, members: MemberTable) -> dict[int, int]:
    """Divide `capacity` by max-min fairness: equally, but to no member beyond its demand."""
    shares: dict[int, int] = {}
    ordered = sorted(members, key=lambda id_: members[id_].demand)
    for index, id_ in enumerate(ordered):
        equal_share = capacity // (len(ordered) - index)
        if members[id_].demand > equal_share:
            # The remainder goes to the members that hold the most, so that no token has to move.
            rest = sorted(ordered[index:], key=lambda id_: (-members[id_].held_count, id_))
            remainder = capacity - equal_share * len(rest)
            return shares | {id_: equal_share + (rank < remainder) for rank, id_ in enumerate(rest)}
        shares[id_] = members[id_].demand
        capacity -= shares[id_]
    return shares


class BudgetAllocation:
    """One member's share. The pool grows up to `open_limit` and shrinks down to `retain_limit`."""

    def __init__(self, budget: int, random: Random) -> None:
        self.budget = budget
        self.member_id = random.randrange(1, 1 << 24)
        self.retain_limit: float = math.inf
        self.open_limit: float = math.inf
        self.fair_share = 0
        self.members: MemberTable = {}
        self._random = random
        self._started_at = math.inf
        self._next_attempt_at = math.inf
        self._synced_at = -math.inf
        self._mean_sync_interval = self._sync_interval = _DEFAULT_SYNC_INTERVAL
        self._was_admitted = False
        self._published_demand = 0
        self._unpublished_since = math.inf
        self._first_seen_at: dict[int, float] = {}

    def compute_demand(
        self,
        slots: Collection[Slot],
        now: float,
        *,
        waiter_count: int,
        reserve_count: int,
        min_size: int,
        max_size: int,
    ) -> int:
        """Count connections in use, waiters, and idle connections recently used or reserved.

        `min_size` counts only at startup. Later it is met from tokens that no member demands.
        """
        in_use_count = sum(slot.state is IN_USE for slot in slots)
        recent_count = sum(
            slot.state not in (IN_USE, OPENING) and now - slot.idle_since < _RECENT_USE_WINDOW
            for slot in slots
        )
        demand = in_use_count + waiter_count + max(recent_count, reserve_count)
        is_new = not self._was_admitted or now - self._started_at < _MIN_SIZE_DEMAND_PERIOD
        demand = min(max(demand, min_size if is_new else 0), max_size)
        self._unpublished_since = (
            min(self._unpublished_since, now) if self._is_unpublished(demand) else math.inf
        )
        return demand

    def may_open(self, size: int, now: float, *, has_waiters: bool = True) -> bool:
        """Whether a pool with `size` slots may make an admission attempt."""
        if self._started_at == math.inf:
            self._started_at = now
            self._next_attempt_at = now + self._random.uniform(0, _FIRST_ATTEMPT_JITTER)
        if now < self._next_attempt_at:
            return False
        if size < self.open_limit or now - self._unpublished_since >= _MAX_PUBLISH_DELAY:
            return True
        if not has_waiters and not self._published_demand:
            return now - self._synced_at >= _IDLE_RETRY_DELAY
        # With no idle connection to query usage on, only an admission attempt refreshes it.
        return not size or now - self._synced_at >= self._sync_interval * _STALE_SYNC_INTERVALS

    def record_admission(self) -> None:
        """Count a token acquired since the last sync."""
        held_count, demand = self.members[self.member_id]
        self.members = {**self.members, self.member_id: MemberUsage(held_count + 1, demand)}
        self.open_limit, self._was_admitted = max(self.open_limit, held_count + 1), True

    def record_rejection(self, duration: float, now: float) -> None:
        """Delay the next attempt in proportion to `duration`: each one forks a server process."""
        delay = min(max(duration / _ATTEMPT_DUTY_CYCLE, _MIN_RETRY_DELAY), _MAX_RETRY_DELAY)
        self._next_attempt_at = now + delay * self._random.uniform(0.5, 1.0)

    def get_next_sync_time(self, demand: int) -> float:
        """Return the time of the next sync, or of the first admission attempt."""
        if not self.members:
            return self._next_attempt_at
        interval = _MIN_SYNC_INTERVAL if self._is_unpublished(demand) else self._sync_interval
        return self._synced_at + interval

    def update_allocation(self, members: MemberTable | None, demand: int, now: float) -> None:
        """Record a sync. `members` is None if a token was free, so that no limit has to change."""
        self._synced_at, self._published_demand, self._unpublished_since = now, demand, math.inf
        if members is not None:
            self._update_limits(members, demand, now)
        self._sync_interval = self._mean_sync_interval * self._random.uniform(0.8, 1.2)

    def build_failure(self, max_size: int) -> ConnectFailure:
        """Describe the exhausted budget and each member's usage, for a diagnosis."""
        other_counts = sorted(
            (usage.held_count for id_, usage in self.members.items() if id_ != self.member_id),
            reverse=True,
        )
        own_count = self.members.get(self.member_id, _NO_USAGE).held_count
        total_demand = sum(usage.demand for usage in self.members.values())
        message = (
            f"{own_count + sum(other_counts)} of the budget of {self.budget} are held, and "
            f"{total_demand} are requested\nthis process holds {own_count} (max_size {max_size})"
        )
        if other_counts:
            count = len(other_counts)
            message += f"; {count} others hold " if count > 1 else "; 1 other holds "
            message += ", ".join(map(str, other_counts[:_MAX_LISTED_MEMBERS]))
            message += ", ..." if count > _MAX_LISTED_MEMBERS else ""
        remedy = (
            "raise the budget if the server has room, shorten the holds, or run fewer processes."
        )
        if len(self.members) > self.budget:
            remedy = "there are more processes than connections: put PgBouncer in front instead."
        return ConnectFailure(
            "full",
            message,
            answered=True,
            summary="the budget that the processes share is spent.",
            remedy=remedy,
        )

    def _is_unpublished(self, demand: int) -> bool:
        """Whether `demand` exceeds `open_limit` while the published demand does not."""
        return self._published_demand <= self.open_limit < demand

    def _update_limits(self, members: MemberTable, demand: int, now: float) -> None:
        own_count = members.get(self.member_id, _NO_USAGE).held_count
        self.members = members = {**members, self.member_id: MemberUsage(own_count, demand)}
        # A member's sync rate is proportional to its tokens, so large holders react first.
        total_count = sum(usage.held_count for usage in members.values())
        self._mean_sync_interval = max(
            _DEFAULT_SYNC_INTERVAL, total_count / max(own_count, 1) / _MAX_SYNCS_PER_SECOND
        )

        capacity = self.budget - self._compute_headroom(now)
        shares = compute_fair_shares(capacity, members)
        self.fair_share = shares[self.member_id]
        surplus = {id_: max(members[id_].held_count - share, 0) for id_, share in shares.items()}
        excess = sum(shares.values()) + sum(surplus.values()) - capacity
        self.retain_limit = math.inf
        if excess > 0 and surplus[self.member_id]:
            self.retain_limit = own_count - math.ceil(
                excess * surplus[self.member_id] / sum(surplus.values())
            )
        claimable_count = self._count_owed_tokens(shares, self.budget - total_count)
        self.open_limit = min(own_count + claimable_count + max(-excess, 0), self.retain_limit)

    def _compute_headroom(self, now: float) -> int:
        """Return the tokens to keep free while members join, since the admission queue is short."""
        previous = self._first_seen_at
        self._first_seen_at = {
            id_: previous.get(id_, now if previous else -math.inf) for id_ in self.members
        }
        new_count = sum(now - time < _MAX_RETRY_DELAY for time in self._first_seen_at.values())
        active_count = sum(usage.demand > 0 for usage in self.members.values())
        headroom = _HEADROOM_PER_NEW_MEMBER * new_count if active_count > 2 else 0
        return max(min(headroom, self.budget // 4, self.budget - active_count), 0)

    def _count_owed_tokens(self, shares: Mapping[int, int], free_count: int) -> int:
        """Count this member's free tokens. Members holding the fewest go first, to avoid races."""
        claims = sorted(
            (index, id_)
            for id_, share in shares.items()
            for index in range(self.members[id_].held_count, share)
        )
        return sum(id_ == self.member_id for _, id_ in claims[: max(free_count, 0)])
