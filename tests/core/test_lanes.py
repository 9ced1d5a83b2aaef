"""Order within a lane, and shares between lanes."""

from collections import Counter
from dataclasses import replace

import pytest

from poolwarden.config import Lane
from tests.core.virtual import VirtualPool


def test_waiters_are_served_in_fifo_order():
    pool = VirtualPool(5)
    pool.add_workers(200, pool.create_exponential(0.01))
    served = pool.run_until(5).list_served()
    answer_times = [round(request.answered_at, 9) for request in served]
    assert answer_times == sorted(answer_times)
    assert len(served) > 2000
    assert not pool.list_rejected()


@pytest.mark.parametrize("batch", [Lane(max_size=5, timeout=60), Lane(timeout=60)])
def test_long_batch_queries_do_not_raise_api_p99(batch):
    def measure_api_p99(batch_workers):
        pool = VirtualPool(20, lanes={"api": Lane(reserved=5, timeout=3), "batch": batch})
        pool.add_traffic(200, 0.01, lane="api")
        pool.add_workers(batch_workers, 15, lane="batch")
        assert not pool.run_until(35).list_rejected()
        assert len(pool.list_served(lane="batch")) >= batch_workers
        return 0.01 + pool.get_p99_wait(lane="api")

    assert measure_api_p99(12) <= 1.1 * measure_api_p99(0)


def test_batch_load_starves_api_without_lanes():
    pool = VirtualPool(20)
    pool.add_workers(20, 15)
    pool.add_traffic(200, 0.01, start=0.1)
    assert len(pool.run_until(14).list_served()) == 20


def test_reserved_connections_stay_open():
    lanes = {"api": Lane(reserved=3), "batch": Lane(timeout=60)}
    pool = VirtualPool(10, min_size=1, lanes=lanes, connect_time=0.15, idle_timeout=1)
    pool.add_workers(20, 15, lane="batch")
    pool.add_burst(10, 3, 0.01, lane="api")
    assert pool.run_until(11).get_p99_wait(lane="api") < 0.001


@pytest.mark.parametrize("hold", [0.05, 1.2])
@pytest.mark.parametrize("size", [1, 2, 6])
def test_short_timeout_lane_is_not_starved_by_long_queue_in_another_lane(size, hold):
    pool = VirtualPool(size, lanes={"api": Lane(timeout=3), "batch": Lane(timeout=None)})
    pool.add_burst(0, 2000, hold, lane="batch")
    pool.add_workers(1, hold, think=0.5, lane="api")
    assert pool.run_until(20).list_served(lane="api")
    assert not pool.list_rejected()


def test_saturated_lanes_share_unreserved_connections_equally():
    pool = VirtualPool(8, lanes={"api": Lane(reserved=2), "batch": Lane(), "mail": Lane()})
    for lane, workers in [("api", 10), ("batch", 100), ("mail", 5)]:
        pool.add_workers(workers, 0.02, lane=lane)
    served = Counter(request.lane for request in pool.run_until(5).list_served(1))
    assert served == pytest.approx({"api": 800, "batch": 400, "mail": 400}, rel=0.02)


def test_overloaded_lane_keeps_its_share_and_causes_no_rejection_in_another():
    pool = VirtualPool(10, timeout=2, lanes={"api": Lane(), "batch": Lane(timeout=60)})
    pool.add_traffic(500, 0.02, lane="api")
    pool.add_workers(30, 0.1, lane="batch")
    pool.run_until(20)
    assert len(pool.list_served(10, lane="api")) >= 0.9 * 250 * 10  # batch takes what it leaves
    assert pool.get_p99_wait(10, lane="api") < 0.1
    assert not pool.list_rejected(lane="batch")


@pytest.mark.parametrize("server_limit", [3, 4, 9])
def test_reserve_holds_when_the_server_stops_growth_below_max_size(server_limit):
    lanes = {"api": Lane(reserved=2, timeout=1), "batch": Lane(timeout=60)}
    pool = VirtualPool(10, min_size=1, lanes=lanes)
    pool.server_limit = server_limit
    pool.add_workers(12, 15, lane="batch")
    pool.add_burst(5, 2, 0.5, lane="api")
    assert pool.run_until(6).get_p99_wait(lane="api") < 0.001
    assert len(pool.list_served(lane="api")) == 2
    assert len(pool.list_served(lane="batch")) == server_limit - 2


def test_one_connection_is_shared_when_growth_stops_at_the_total_reserve():
    pool = VirtualPool(10, min_size=1, lanes={"api": Lane(reserved=2), "batch": Lane(timeout=60)})
    pool.server_limit = 2
    pool.add_workers(12, 15, lane="batch")
    pool.add_burst(5, 1, 0.5, lane="api")
    assert pool.run_until(6).get_p99_wait(lane="api") < 0.001
    assert len(pool.list_served(lane="batch")) == 1


def test_reserve_holds_while_the_pool_shrinks():
    pool = VirtualPool(10, min_size=1, lanes={"api": Lane(reserved=2), "batch": Lane(timeout=60)})
    state_machine = pool.state_machine
    pool.add_workers(12, 15, lane="batch")
    config = replace(state_machine.config, max_size=4)
    pool.call_at(3, lambda now: state_machine.reconfigure(config, now))
    pool.add_burst(5, 2, 0.5, lane="api")
    assert pool.run_until(6).get_p99_wait(lane="api") < 0.001
    assert pool.run_until(17).state_machine.open_count == 4
