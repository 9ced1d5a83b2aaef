"""Dropped connections, lifetime, idle timeout, resizing and closing, on a virtual clock."""

import pytest

from poolwarden.config import Config
from poolwarden.core.lanes import RejectionReason
from tests.core.virtual import VirtualPool


@pytest.mark.parametrize("requests", [1, 30])
@pytest.mark.parametrize(("min_size", "size"), [(1, 1), (5, 5), (5, 20), (100, 100)])
def test_dead_idle_connections_delay_a_request_by_at_most_1_5_seconds(min_size, size, requests):
    pool = VirtualPool(size, min_size=min_size)
    pool.unresponsive = set(pool.connected)
    pool.add_burst(10, requests, 0.001)
    waits = [request.wait for request in pool.run_until(16).list_served()]
    assert len(waits) == requests
    assert min(waits) <= 1.5
    assert not pool.connected & pool.unresponsive


def test_keepalive_replaces_dead_connections_before_checkout():
    pool = VirtualPool(5)
    pool.unresponsive = set(pool.connected)
    pool.add_burst(65, 5, 0.001)
    assert pool.run_until(66).get_p99_wait() < 0.001


@pytest.mark.parametrize("size", [10, 20])
def test_expired_connections_are_replaced_one_at_a_time_without_waits(size):
    pool = VirtualPool(size, min_size=10, connect_time=0.15, max_lifetime=30)
    first_generation = set(pool.connected)
    pool.add_traffic(100, 0.01)
    open_counts = pool.collect_samples(lambda: pool.state_machine.open_count, 0, 32, interval=0.05)
    pool.run_until(32)
    assert not first_generation & pool.connected
    assert min(open_counts) >= (9 if size == 10 else 10)
    assert max(request.wait for request in pool.list_served()) < 0.001


def test_max_lifetime_applies_to_connections_that_are_never_idle():
    pool = VirtualPool(4, max_lifetime=10)
    first_generation = set(pool.connected)
    pool.add_workers(20, 0.02)
    assert not first_generation & pool.run_until(10).connected
    assert not pool.list_rejected()


def test_expired_connections_keep_serving_while_connects_fail():
    pool = VirtualPool(4, max_lifetime=10)
    pool.server_limit = 0
    pool.add_traffic(20, 0.01)
    assert not pool.run_until(60).list_rejected()
    assert len(pool.connected) == 3


def test_idle_timeout_closes_surplus_under_light_traffic():
    pool = VirtualPool(10, min_size=2)
    pool.add_burst(0, 10, 1)
    pool.add_traffic(1, 0.001)
    assert len(pool.run_until(120).connected) == 10
    assert len(pool.run_until(123).connected) == 2


def test_resize_under_load_rejects_no_request():
    pool = VirtualPool(10)
    pool.add_workers(40, pool.create_exponential(0.02))
    for time, size in enumerate([2, 30, 1, 10]):
        config = Config(min_size=1, max_size=size)
        pool.call_at(time, lambda now, config=config: pool.state_machine.reconfigure(config, now))
        assert len(pool.run_until(time + 0.5).connected) == size
    assert not pool.run_until(10).list_rejected()


def test_close_rejects_waiters_and_lets_holders_finish():
    pool = VirtualPool(2)
    pool.add_burst(0, 5, 3)
    pool.call_at(1, pool.state_machine.close)
    assert [(r.rejection, r.wait) for r in pool.run_until(2.9).list_rejected()] == [
        (RejectionReason.CLOSED, 1)
    ] * 3
    assert len(pool.connected) == 2
    assert not pool.run_until(3.1).state_machine.slots


def test_idle_timeout_closes_surplus_with_shorter_max_lifetime():
    pool = VirtualPool(10, min_size=1, max_lifetime=60)
    pool.add_burst(1, 10, 2)
    assert pool.run_until(3).state_machine.open_count == 10
    assert pool.run_until(130).state_machine.open_count == 1
