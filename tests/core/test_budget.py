"""The budget's rules on a virtual clock, with the real state machine in every process."""

from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from poolwarden.config import DEFAULT_LANE, Config
from poolwarden.core import maintenance
from poolwarden.core.budget import BudgetAllocation, MemberUsage, compute_fair_shares
from poolwarden.core.lanes import Waiter
from poolwarden.core.slots import CLOSING, IN_USE, OPENING, VALIDATING, Slot
from poolwarden.core.state_machine import PoolStateMachine

STEP, CONNECT_TIME, HOLD = 0.02, 0.02, 0.1
ADMISSION_QUEUE_SIZE, ADMISSION_QUEUE_TIMEOUT = 2, 1.0


class World:
    def __init__(self, budget, seed=0):
        self.budget, self.random, self.now = budget, Random(seed), 0.0
        self.processes = []
        self.attempt_count = self.sync_count = 0

    def start(self, count, clients, max_size=20):
        new = [Process(self, clients, max_size) for _ in range(count)]
        self.processes += new
        return new

    def run(self, seconds):
        end = self.now + seconds
        while self.now < end:
            self.now += STEP
            for process in self.processes:
                process.step(self.now)
        return self

    @property
    def held(self):
        return sum(len(process.tokens) for process in self.processes)

    def read_members(self):
        self.sync_count += 1
        visible = (p for p in self.processes if p.tokens or p.admission_deadline)
        return {
            p.allocation.member_id: MemberUsage(len(p.tokens), p.published_demand) for p in visible
        }


class Process:
    """Closed-loop clients, and the steps of lifecycle/budget.py in fixed time steps."""

    def __init__(self, world, clients, max_size):
        config = Config(max_size=max_size, budget=world.budget, shed=False)
        self.state_machine = PoolStateMachine(config, Random(world.random.random()), Slot)
        self.world, self.allocation, self.clients = world, self.state_machine.allocation, clients
        self.lane = self.state_machine.lanes[DEFAULT_LANE]
        self.tokens, self.published_demand, self.admission_deadline = set(), 0, 0.0
        self.started_at, self.first_wait, self.rejected_count = world.now, None, 0
        self.state_machine.needs_tick = True

    def step(self, now):
        state_machine = self.state_machine
        for slot in state_machine.slots.copy():
            if slot.state is IN_USE and now - slot.checkout.acquired_at >= HOLD:
                slot.last_response_at = now
                state_machine.release_slot(slot, now)
            elif slot.state is CLOSING:
                self.tokens.discard(slot)
                state_machine.handle_closed(slot, now)
            elif slot.state is VALIDATING:
                if now >= self.allocation.get_next_sync_time(state_machine.get_budget_demand(now)):
                    self.sync_budget(now)
                state_machine.handle_ready(slot, now)
            elif slot.state is OPENING and now - slot.scheduled_at >= CONNECT_TIME:
                self.attempt_admission(slot, now)
        for _ in range(self.clients - state_machine.waiting - self.lane.in_use):
            state_machine.enqueue(Waiter(self.lane, now, now + 5), now)
        if state_machine.needs_tick or now >= state_machine.tick_at:
            maintenance.run_tick(state_machine, now)
        while state_machine.completed_waiters:
            if not isinstance(state_machine.completed_waiters.popleft().outcome, Slot):
                self.rejected_count += 1
            elif self.first_wait is None:
                self.first_wait = now - self.started_at

    def sync_budget(self, now):
        self.published_demand = self.state_machine.get_budget_demand(now)
        self.state_machine.update_allocation(self.world.read_members(), self.published_demand, now)

    def attempt_admission(self, slot, now):
        world, allocation, held_count = self.world, self.allocation, len(self.tokens)
        if not self.admission_deadline:
            world.attempt_count += 1
            self.sync_budget(now)
            queue = sum(bool(process.admission_deadline) for process in world.processes)
            if (
                allocation.open_limit <= held_count < allocation.fair_share
                and queue < ADMISSION_QUEUE_SIZE
            ):
                self.admission_deadline = now + ADMISSION_QUEUE_TIMEOUT
        if world.held < world.budget and (
            held_count < allocation.open_limit or self.admission_deadline
        ):
            self.tokens.add(slot)
            self.admission_deadline = 0.0
            allocation.record_admission()
            self.state_machine.handle_opened(slot, now)
        elif now >= self.admission_deadline:
            self.admission_deadline = 0.0
            allocation.record_rejection(CONNECT_TIME, now)
            self.state_machine.handle_open_failed(slot, allocation.build_failure(20), now)


def list_held_counts(processes):
    return sorted(len(process.tokens) for process in processes)


@given(
    st.integers(0, 200),
    st.dictionaries(
        st.integers(1, 99), st.builds(MemberUsage, st.integers(0, 30), st.integers(0, 30))
    ),
)
def test_fair_shares_are_max_min_fair_and_use_all_capacity(capacity, fleet):
    shares = compute_fair_shares(capacity, fleet)
    assert sum(shares.values()) == min(capacity, sum(member.demand for member in fleet.values()))
    for id_, share in shares.items():
        assert share <= fleet[id_].demand
        assert share == fleet[id_].demand or share >= max(shares.values()) - 1
    assert compute_fair_shares(capacity, dict(reversed(fleet.items()))) == shares


@pytest.mark.parametrize("seed", range(3))
def test_busy_members_converge_to_equal_shares_and_stop_attempting(seed):
    world = World(80, seed)
    fleet = world.start(30, clients=6)
    world.run(6)
    assert list_held_counts(fleet) == [2] * 10 + [3] * 20
    assert max(process.first_wait for process in fleet) < 0.5
    attempt_count = world.attempt_count
    assert world.run(3).attempt_count == attempt_count


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("new_count", [1, 30])
def test_new_members_of_exhausted_budget_are_served_within_two_seconds(new_count, seed):
    world = World(80, seed)
    old = world.start(30, clients=6)
    world.run(5)
    new = world.start(new_count, clients=6)
    world.run(7)
    assert max(process.first_wait for process in new) < 2
    assert not any(process.rejected_count for process in old + new)
    assert world.held == 80
    assert list_held_counts(old + new)[-1] - list_held_counts(old + new)[0] == 1


@pytest.mark.parametrize("budget", [20, 25, 80])
def test_busy_member_reaches_max_size_from_idle_members(budget):
    world = World(budget)
    others = world.start(9, clients=20)
    world.run(5)
    for process in others:
        process.clients = 0
    (busy,) = world.start(1, clients=30)
    world.run(4)
    assert len(busy.tokens) == 20
    attempt_count = world.attempt_count
    assert world.run(20).attempt_count - attempt_count <= len(others)
    others[0].clients, others[0].first_wait, others[0].started_at = 1, None, world.now
    world.run(2)
    assert others[0].first_wait is not None


def test_share_of_exited_member_is_reused_within_two_seconds():
    world = World(40)
    fleet = world.start(4, clients=20)
    world.run(5).processes.pop()
    world.run(2)
    assert list_held_counts(fleet[:3]) == [13, 13, 14]


def test_total_sync_rate_is_about_100_per_second():
    for size in (50, 1000):
        fleet = {id_: MemberUsage(1 + id_ % 4, 20) for id_ in range(1, size + 1)}
        rate = 0.0
        for id_ in range(1, size + 1, size // 25 + 1):
            allocation = BudgetAllocation(size * 3, Random(id_))
            allocation.member_id = id_
            allocation.update_allocation(fleet, 20, 0.0)
            rate += (size // 25 + 1) / allocation.get_next_sync_time(20)
        assert 60 < rate < 120
