"""Shedding rejects waiters under sustained overload, and under no other load."""

import pytest

from poolwarden.config import Lane
from poolwarden.core.lanes import RejectionReason
from tests.core.virtual import VirtualPool, get_percentile


def run_overload(size, hold, factor, timeout, *, varied=False, checkouts=4000):
    """Return an overloaded pool and the interval to measure, which starts after detection."""
    pool, capacity = VirtualPool(size, timeout=timeout, multiplex=False), size / hold
    start = timeout * (2 + 1.5 / (factor - 1))  # the queue takes timeout / (factor - 1) to fill
    end = start + checkouts / capacity
    pool.add_traffic(capacity * factor, pool.create_exponential(hold) if varied else hold)
    return pool.run_until(end), start, end


def is_shedding(pool):
    return any(lane.shedder.active for lane in pool.state_machine.lanes.values())


@pytest.mark.parametrize(
    ("size", "hold", "factor", "timeout", "varied", "p99"),
    [
        (5, 0.02, 2, 2, False, 0.021),
        (5, 0.02, 2, 2, True, 0.03),
        (10, 0.02, 2, 5, True, 0.021),  # the defaults
        (5, 0.02, 5, 2, True, 0.021),
        (5, 0.02, 1.2, 2, False, 0.1),
        (10, 0.02, 1.2, 5, True, 0.1),
        (4, 0.002, 2, 1, True, 0.021),
        (100, 0.2, 2, 5, True, 0.021),
        (1, 0.02, 2, 5, False, 0.1),
        (10, 0.2, 2, 5, False, 0.1),
        # A returned connection must find a waiter, so waits scale with the gap between arrivals.
        (10, 0.2, 1.2, 5, False, 0.6),
        (5, 1, 2, 5, False, 1.0),
    ],
)
def test_sustained_overload_serves_95_percent_of_capacity_with_short_waits(
    size, hold, factor, timeout, varied, p99
):
    pool, start, end = run_overload(size, hold, factor, timeout, varied=varied)
    assert sum(request.hold for request in pool.list_served(start)) >= 0.95 * size * (end - start)
    assert pool.get_p99_wait(start) <= p99
    assert get_percentile([request.wait for request in pool.list_rejected(start)], 0.5) <= max(
        p99, 0.05
    )


def test_shedding_stays_active_through_ten_minutes_of_mild_overload():
    pool = VirtualPool(2, timeout=5)
    pool.add_traffic(1.3 * 2 / 0.04, pool.create_exponential(0.04))
    shedding = pool.collect_samples(lambda: is_shedding(pool), 60, 660, interval=1)
    pool.run_until(660)
    assert all(shedding)


@pytest.mark.parametrize("pause", [0.25, 0.5, 1])
def test_process_pause_does_not_stop_shedding(pause):
    pool = VirtualPool(5, timeout=2)
    pool.add_traffic(500, 0.02)
    for n in range(16):  # during and between probes
        pool.set_at(start := 6 + n * 2.37, paused_until=start + pause)
    shedding = pool.collect_samples(lambda: is_shedding(pool), 6, 45, interval=0.1)
    pool.run_until(47)
    assert all(shedding)


def test_shedding_stops_despite_repeated_process_pauses():
    pool = VirtualPool(5, timeout=2)
    pool.add_traffic(500, 0.02, end=8)
    for n in range(40):
        pool.set_at(start := 8 + n * 0.31, paused_until=start + 0.3)
    assert is_shedding(pool.run_until(8))
    assert not is_shedding(pool.run_until(8 + 5))


@pytest.mark.parametrize("seed", range(1, 7))
def test_shedding_continues_when_overload_decreases(seed):
    pool = VirtualPool(5, timeout=2, seed=seed)
    pool.add_traffic(375, 0.02)
    pool.add_traffic(625, 0.02, end=8)
    assert pool.run_until(20).get_p99_wait(6) < 0.1


@pytest.mark.parametrize("options", [{"shed": False}, {"lanes": {"default": Lane(shed=False)}}])
def test_waiters_time_out_when_shedding_is_disabled(options):
    pool = VirtualPool(2, timeout=1, **options)
    pool.add_traffic(200, 0.02)
    assert {request.rejection for request in pool.run_until(10).list_rejected()} == {
        RejectionReason.TIMEOUT
    }


@pytest.mark.parametrize(("size", "hold"), [(1, 0.01), (5, 0.02), (10, 0.5), (100, 0.2)])
def test_bursts_that_drain_within_timeout_are_served(size, hold):
    pool = VirtualPool(size)
    count = int(size / hold * 4.9)
    for time in (0, 5, 10):
        pool.add_burst(time, count, hold)
    assert len(pool.run_until(20).list_served()) == 3 * count


def test_surge_that_drains_within_timeout_is_served():
    pool = VirtualPool(5)
    pool.add_traffic(125, 0.02)
    pool.add_traffic(225, 0.02, start=2, end=12)  # 1.4 times the capacity, for two timeouts
    assert not pool.run_until(25).list_rejected()
    assert pool.get_p99_wait() > 3


def test_oversized_burst_loses_no_more_than_without_shedding():
    outcomes = []
    for shed in (True, False):
        pool = VirtualPool(5, timeout=2, shed=shed)
        pool.add_burst(0, 2000, 0.02)
        outcomes.append(len(pool.run_until(5).list_served()))
    assert outcomes[0] == outcomes[1] < 2000


@pytest.mark.parametrize(
    ("workers", "think"), [(6, 0), (64, 0), (420, 0), (100, 0.1), (600, 1), (1500, 5)]
)
def test_closed_loop_load_within_timeout_is_served(workers, think):
    pool = VirtualPool(5, timeout=2)
    pool.add_workers(workers, pool.create_exponential(0.02), think=think)
    assert not pool.run_until(30).list_rejected()
    assert len(pool.list_served()) > 0.95 * 250 * 30


@pytest.mark.parametrize(("workers", "think"), [(16, 0), (400, 0), (600, 1)])
@pytest.mark.parametrize("retry", [0.001, None])
def test_rejections_stop_within_five_seconds_of_a_stall(workers, think, retry):
    pool = VirtualPool(5, timeout=2)
    pool.add_workers(workers, 0.02, think=think, retry=retry if think else 0.001)
    pool.set_at(3, stalled_until=10)
    pool.run_until(25)
    assert pool.list_rejected(3, 10)
    assert not pool.list_rejected(10 + 5)


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize(
    ("workers", "think", "retry", "hold_multiplier"),
    [
        (12, 0, 0.005, 100),
        (64, 0, 0.02, 20),
        (200, 0, 0.1, 5),
        (200, 0, 1, 20),
        (200, 0.1, None, 10),
        (400, 0.5, 0.1, 5),
        (500, 1, None, 5),
    ],
)
def test_rejections_stop_within_five_seconds_of_a_slowdown(
    workers, think, retry, hold_multiplier, seed
):
    pool = VirtualPool(5, timeout=2, seed=seed)
    pool.add_workers(workers, pool.create_exponential(0.02), think=think, retry=retry)
    recovery = 10 + seed * 0.8
    pool.set_at(1, hold_multiplier=hold_multiplier)
    pool.set_at(recovery, hold_multiplier=1)
    pool.run_until(recovery + 12)
    assert pool.list_rejected(1, recovery)
    assert not pool.list_rejected(recovery + 5)
    assert not is_shedding(pool)


def test_rejections_stop_when_worker_count_falls():
    pool = VirtualPool(2, timeout=1)
    pool.add_workers(40, 0.02, retry=0.05)
    pool.add_workers(260, 0.02, retry=0.05, end=6)
    pool.run_until(16)
    assert RejectionReason.SHED in {request.rejection for request in pool.list_rejected(0, 6)}
    assert not pool.list_rejected(6 + 5)


@pytest.mark.parametrize("load", [0, 0.5, 0.9])
def test_rejections_stop_within_five_seconds_when_load_falls(load):
    pool = VirtualPool(5, timeout=2)
    pool.add_traffic(500, 0.02, end=8)
    if load:
        pool.add_traffic(250 * load, 0.02, start=8)
    pool.add_burst(8 + 5, 300, 0.02)
    assert is_shedding(pool.run_until(8))
    assert not pool.run_until(20).list_rejected(8 + 5)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_waiter_with_longer_timeout_is_served_during_shedding(seed):
    pool = VirtualPool(5, timeout=1, seed=seed)
    pool.add_traffic(100, 0.1)
    for index in range(350):  # lasts longer than their own timeout
        pool.add_burst(1 + index * 0.2, 1, 0.1, timeout=60)
    pool.run_until(75)
    exempt = [request for request in pool.requests if request.timeout]
    assert not any(request.rejection for request in exempt)
    assert max(request.wait for request in exempt) < 1.5
    rejections = [request.rejection for request in pool.list_rejected(10)]
    assert rejections.count(RejectionReason.SHED) > 0.95 * len(rejections) > 0


def test_overload_is_shed_when_every_caller_passes_the_same_longer_timeout():
    pool = VirtualPool(5, timeout=1)
    for index in range(2000):
        pool.add_burst(index * 0.01, 1, 0.1, timeout=3)
    assert pool.run_until(20).get_p99_wait(10) < 0.2


def test_short_timeouts_do_not_cause_shedding_of_waiters_with_the_lane_timeout():
    pool = VirtualPool(5, timeout=30)
    for index in range(800):
        pool.add_burst(index * 0.01, 1, 0.1, timeout=1)
    pool.add_burst(6, 20, 0.1)
    assert is_shedding(pool.run_until(6))
    assert all(request.timeout for request in pool.run_until(20).list_rejected())


@pytest.mark.parametrize("overload_end", [3, 3.4, 3.8, 4.2, 4.6, 8])
@pytest.mark.parametrize(
    ("size", "hold", "timeout", "period"),
    [(5, 0.1, 1, 1), (5, 0.1, 1, 0.25), (5, 0.02, 1, 1), (10, 0.02, 1, 0.5), (2, 0.1, 2, 2)],
)
def test_bursts_at_80_percent_of_capacity_are_served_after_overload(
    size, hold, timeout, period, overload_end
):
    pool, capacity, end = VirtualPool(size, timeout=timeout), size / hold, overload_end * timeout
    pool.add_traffic(2 * capacity, hold, end=end)
    for index in range(1, 20):
        pool.add_burst(end + index * period, round(0.8 * capacity * period), hold)
    assert is_shedding(pool.run_until(end))
    assert not pool.run_until(end + 20 * period).list_rejected(end + timeout)
