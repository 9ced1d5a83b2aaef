"""The rate of connection attempts in a spike, in an outage, and at the server's limit."""

import pytest

from tests.core.virtual import UNREACHABLE, VirtualPool


def test_short_spike_opens_at_most_three_connections():
    pool = VirtualPool(50, min_size=5, connect_time=0.15)
    pool.add_burst(0, 50, 0.002)
    assert len(pool.run_until(2).list_served()) == 50
    assert len(pool.connected) <= 8


def test_sustained_demand_reaches_max_size_within_one_second():
    pool = VirtualPool(50, min_size=5, connect_time=0.15)
    pool.add_burst(0, 50, 10)
    assert len(pool.run_until(1).list_served()) == 50


def schedule_outage(pool, time):
    def stop_server(now):
        pool.failure = UNREACHABLE
        for slot in pool.state_machine.idle.copy():
            pool.state_machine.discard(slot, "lost", now)

    pool.call_at(time, stop_server)


@pytest.mark.parametrize("outage", [0.3, 2, 7.7, 31, 200])
def test_pool_serves_within_half_a_second_of_server_recovery(outage):
    pool = VirtualPool(20, min_size=5)
    schedule_outage(pool, 0)
    pool.add_workers(20, 0.01, think=0.001, end=outage + 1)
    pool.set_at(outage, failure=None)
    pool.run_until(outage + 1)
    assert pool.list_served()[0].answered_at - outage <= 0.5
    assert len([at for at in pool.attempt_times if 0 <= at < outage]) <= 10 + 5 * outage


@pytest.mark.parametrize("outage", [0.3, 2, 7.7, 31])
def test_hung_attempts_delay_recovery_by_at_most_connect_timeout(outage):
    pool = VirtualPool(5, timeout=None)
    schedule_outage(pool, 0)
    pool.attempts_hang = True
    pool.add_burst(0, 20, 0.01)
    pool.set_at(outage, failure=None, attempts_hang=False)
    assert pool.run_until(outage + 6).list_served()[0].answered_at - outage <= 5


def test_idle_pool_keeps_reconnecting_at_a_low_rate():
    pool = VirtualPool(10, min_size=3)
    schedule_outage(pool, 0)
    pool.set_at(3600, failure=None)
    assert len(pool.run_until(3600).attempt_times) < 3600 / 3
    assert len(pool.run_until(3606).connected) == 3


def test_first_request_after_idle_outage_is_served_within_half_a_second():
    pool = VirtualPool(10, min_size=3)
    schedule_outage(pool, 0)
    pool.set_at(100, failure=None)
    pool.add_burst(100, 1, 0.01)
    assert pool.run_until(101).get_p99_wait() <= 0.5


def test_pool_at_server_limit_serves_on_open_connections_and_backs_off():
    pool = VirtualPool(20, min_size=1)
    pool.server_limit = 3
    pool.add_workers(20, 0.02)
    assert len(pool.run_until(30).list_served()) >= 0.99 * 3 / 0.02 * 30
    assert not pool.list_rejected()
    assert len([at for at in pool.attempt_times if at > 10]) <= 20
    assert pool.state_machine.backoff.failure.kind == "full"
    pool.server_limit = 100
    assert len(pool.run_until(33).connected) == 20
