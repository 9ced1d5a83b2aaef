import asyncio
from collections import defaultdict

import pytest

from harness.waiting import await_until
from poolwarden import PoolExhausted
from poolwarden.adapter_api.inspection import PoolListener, add_listener, is_held, remove_listener
from poolwarden.core.state_machine import PoolStateMachine
from tests.contract.backends import only
from tests.contract.fixtures import backend, db, outside, pool

__all__ = ["backend", "db", "outside", "pool"]
pytestmark = only("sqlite")


class RecordingListener:
    def __init__(self):
        self.events = defaultdict(list)  # by trace

    def __getattr__(self, name):
        def record_event(trace):
            is_locked = trace.context.lock._is_owned()
            self.events[trace].append(name.removeprefix("on_") + " under lock" * is_locked)

        return record_event


@pytest.fixture
def register():
    listeners = []

    def register_listener(listener):
        add_listener(listener)
        listeners.append(listener)
        return listener

    yield register_listener
    for listener in listeners:
        remove_listener(listener)


async def test_pool_without_listener_is_not_traced(pool):
    await pool.query("SELECT 1")
    assert type(pool.raw._runtime.state_machine) is PoolStateMachine


async def test_listener_added_to_open_pool_gets_each_event_outside_lock(pool, register):
    await pool.open()
    events = register(RecordingListener()).events
    async with pool.acquire() as conn:
        await conn.run("SELECT 1")
        with pytest.raises(PoolExhausted):
            await asyncio.ensure_future(pool.take(timeout=0))
        held, rejected = events
        assert is_held(held) and not is_held(rejected)
    expected = [["request", "acquire", "statement", "release"], ["request", "reject"]]
    await await_until(lambda: list(events.values()) == expected)
    assert held.release_reason == "released" and not is_held(held)
    assert rejected.rejection_reason in ("timeout", "deadlock")


async def test_events_stay_in_order_under_contention(db, register):
    events, pool = register(RecordingListener()).events, db.pool(max_size=2, timeout=30)

    async def acquire_and_release():
        async with pool.acquire():
            await asyncio.sleep(0)

    await asyncio.gather(*(acquire_and_release() for _ in range(100)))
    await await_until(lambda: list(events.values()) == [["request", "acquire", "release"]] * 100)


async def test_dropped_proxy_is_released_with_reason(pool, register):
    events = register(RecordingListener()).events
    await pool.take()
    [trace] = events
    await await_until(lambda: events[trace][-1] == "release")
    assert trace.release_reason == "dropped"


async def test_failing_listener_is_logged_once_and_fails_no_checkout(pool, register, caplog):
    class FailingListener(PoolListener):
        def on_acquire(self, trace):
            raise ZeroDivisionError

    register(FailingListener())
    assert [await pool.value("SELECT 1") for _ in range(3)] == [1, 1, 1]
    await pool.close()
    await await_until(lambda: caplog.text.count("FailingListener raised") == 1)
