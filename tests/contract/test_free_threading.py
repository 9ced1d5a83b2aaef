"""Without the GIL a thread can be preempted between any two lines. A tracer forces that."""

import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from poolwarden import Pool
from poolwarden.config import Config
from poolwarden.core.lanes import Waiter
from poolwarden.core.slots import Slot
from poolwarden.core.state_machine import PoolStateMachine
from poolwarden.proxies import base, connection

SHUFFLED = {"checkout", "_assign_to_waiter", "_flush", "release_proxy", "_pw_release", "__exit__"}


@pytest.fixture
def pool(monkeypatch):
    for module in (base, connection):
        monkeypatch.setattr(module, "FREE_THREADED", True)
    with Pool("sqlite:///:memory:", max_size=1, timeout=30, shed=False) as pool:
        yield pool


def run_concurrently(*functions):
    def run(seed, work):
        pauses = random.Random(seed)

        def delay_line(frame, event, argument):
            if pauses.random() < 0.3:
                time.sleep(pauses.random() / 2000)
            return delay_line

        sys.settrace(lambda frame, *_: delay_line if frame.f_code.co_name in SHUFFLED else None)
        for _ in range(150):
            work()

    with ThreadPoolExecutor(len(functions)) as threads:
        list(threads.map(run, range(len(functions)), functions))


def test_waiter_does_not_resume_before_slot_assignment_completes(pool):
    def borrow():
        with pool.acquire() as conn:
            assert [holder.site is not None for holder in pool.snapshot().holders] == [True]
            assert conn._pw_checkout.proxy_ref() is conn

    run_concurrently(borrow, borrow)


def test_two_threads_that_release_immediately_do_not_end_the_next_checkout(pool):
    lent = []

    def borrow():
        with pool.acquire() as conn:
            lent.append(conn)
        with pool.acquire():
            time.sleep(0.001)
            assert pool.snapshot().in_use == 1

    def release_too():
        time.sleep(0.001)
        while lent:
            pool.release(lent.pop())

    run_concurrently(borrow, release_too)


def test_waiter_that_resumes_immediately_keeps_its_proxy_ref():
    class Hasty(Waiter):
        def __setattr__(self, name, value):
            super().__setattr__(name, value)
            if name == "outcome" and value is not None:
                self.proxy_ref = None

    state_machine = PoolStateMachine(Config(max_size=1), random.Random(0), Slot)
    state_machine.enqueue(Hasty(state_machine.lanes["default"], 0, 5, proxy_ref="tie"), 0)
    [slot] = state_machine.slots
    state_machine.handle_opened(slot, 0)
    assert slot.checkout.proxy_ref == "tie"
