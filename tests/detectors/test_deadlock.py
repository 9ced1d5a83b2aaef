"""When every holder waits for a second connection, one is rejected if deadlock is proven."""

import asyncio
import contextlib
import threading
import time

import pytest

from harness.waiting import wait_until
from poolwarden import Lane, PoolExhausted
from tests.detectors.helpers import expect_async_refusal, expect_refusal, find_line


@contextlib.contextmanager
def session(pool):
    with pool.acquire() as conn:
        yield conn


@pytest.mark.parametrize("block", [lambda pool: pool.acquire(), session], ids=["plain", "helper"])
def test_deadlock_rejects_one_thread_and_others_finish(make_pool, start, block):
    pool, barrier, errors = make_pool(size=4, timeout=60), threading.Barrier(4), []

    def transfer():
        try:
            with block(pool):  # line: outer
                barrier.wait()
                pool.query("SELECT 1")  # line: inner
        except PoolExhausted as error:
            errors.append(error)

    for thread in start(transfer, count=4):
        thread.join(20)
    [error] = errors
    assert error.diagnosis.cause == "deadlock"
    assert find_line("outer") in str(error) and find_line("inner") in str(error)


async def test_deadlock_rejects_one_task_and_others_finish(make_async_pool):
    pool, barrier = await make_async_pool(size=3, timeout=60, multiplex=False), asyncio.Barrier(3)

    async def transfer():
        async with pool.transaction():
            await barrier.wait()
            await pool.query("SELECT 1")

    async with asyncio.timeout(20):
        outcomes = await asyncio.gather(*(transfer() for _ in range(3)), return_exceptions=True)
    assert [error.diagnosis.cause for error in outcomes if error] == ["deadlock"]


def test_deadlock_is_detected_within_capped_lane(make_pool):
    batch = make_pool(size=3, timeout=60, lanes={"batch": Lane(max_size=1)}).lane("batch")
    with batch.acquire(), pytest.raises(PoolExhausted, match="because of a deadlock"):
        batch.acquire()


@pytest.mark.parametrize("is_reserve_in_use", [False, True])
@pytest.mark.parametrize("reserve_index", range(2))
def test_deadlock_is_detected_whichever_slot_another_lane_reserves(
    make_pool, start, over, reserve_index, is_reserve_in_use
):
    pool = make_pool(size=2, timeout=20, lanes={"admin": Lane(reserved=1)})
    admin_lane = pool.lane("admin")
    conns = [admin_lane.acquire(), admin_lane.acquire()]
    conns.pop(reserve_index).close()
    conns.pop().close()  # the most recently released connection is acquired first

    def hold_reserve():
        with admin_lane.acquire():
            over.wait()

    with pool.acquire():
        if is_reserve_in_use:
            start(hold_reserve)
            wait_until(lambda: pool.snapshot().in_use == 2)
        with pytest.raises(PoolExhausted, match="because of a deadlock"):
            pool.acquire()


def test_manual_checkouts_are_diagnosed_at_timeout(make_pool):
    pool = make_pool()
    conn = pool.acquire()
    error = expect_refusal(pool)
    conn.close()
    assert error.diagnosis.cause == "deadlock" and "in 300 ms" in str(error)


def test_connection_passed_to_another_thread_is_not_deadlock(make_pool, start):
    pool, finish = make_pool(), threading.Event()

    def worker(conn):
        finish.wait()
        conn.close()

    conn = pool.acquire()
    start(worker, conn)
    assert expect_refusal(pool).diagnosis.cause == "held_idle"
    start(lambda: (wait_until(lambda: pool.snapshot().waiting), finish.set()))
    assert pool.query("SELECT 1") == [(1,)]


def test_connection_in_suspended_generator_is_not_deadlock(make_pool, start):
    pool = make_pool()

    def dependency():
        with pool.acquire() as conn:
            yield conn

    first, second = dependency(), dependency()
    next(first)
    start(lambda: (wait_until(lambda: pool.snapshot().waiting), first.close()))
    assert next(second).execute("SELECT 1").fetchall() == [(1,)]
    second.close()


def test_running_holder_prevents_deadlock_rejection(make_pool, start):
    pool = make_pool(size=2)

    def work():
        with pool.acquire():
            wait_until(lambda: pool.snapshot().waiting)
            time.sleep(0.1)

    start(work)
    wait_until(lambda: pool.snapshot().in_use)
    with pool.acquire():
        assert pool.query("SELECT 1") == [(1,)]


@pytest.mark.parametrize("way", ["gather", "group", "task"])
async def test_holder_awaiting_waiting_tasks_is_deadlock(make_async_pool, way):
    pool = await make_async_pool(timeout=0.3)

    async def child():
        return await expect_async_refusal(pool)

    async with pool.acquire():  # line: parent
        if way == "gather":
            error, _ = await asyncio.gather(child(), child())
        elif way == "task":
            error = await asyncio.ensure_future(child())
        else:
            async with asyncio.TaskGroup() as group:
                task = group.create_task(child())
            error = task.result()
    assert error.diagnosis.cause == "deadlock"
    assert find_line("parent") in str(error) and "in expect_async_refusal()" in str(error)


async def test_holder_awaiting_event_is_not_deadlock(make_async_pool):
    pool, done = await make_async_pool(), asyncio.Event()
    async with pool.acquire(), asyncio.TaskGroup() as group:
        task = group.create_task(expect_async_refusal(pool))
        task.add_done_callback(lambda _: done.set())
        await done.wait()
    assert task.result().diagnosis.cause == "held_idle"
