"""One primary-key select: alone, and with many workers on few connections."""

import asyncio
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from queue import SimpleQueue

from benchmarks.speed import workload
from benchmarks.speed.measure import (
    AHEAD_OF_TUNED,
    BARE,
    DEFAULT,
    OURS,
    REFERENCE,
    TUNED,
    TWICE_DEFAULT,
    Contender,
    build_tolerance,
    register_comparison,
)
from benchmarks.speed.workload import ASYNCPG_SELECT, SELECT


def build_selects(block):
    def work(count):
        for _ in range(count):
            with block() as conn:
                conn.execute(SELECT, [7]).fetchone()

    return work


def build_sqlalchemy_selects(pool):
    def work(count):
        for _ in range(count):
            conn = pool.connect()
            conn.cursor().execute(SELECT, [7]).fetchone()
            conn.close()

    return work


def build_unpooled_selects(executor):
    def work(count):
        for _ in range(count):
            executor.execute(SELECT, [7]).fetchone()

    return work


def build_threaded_contenders(environment, size):
    ours = workload.open_pool(environment, size)

    def query_one(count):
        for _ in range(count):
            ours.query_one(SELECT, [7])

    yield Contender(OURS, "poolwarden, query_one", query_one)
    yield Contender(OURS, "poolwarden, with acquire()", build_selects(ours.acquire))
    for kind, suffix in [(DEFAULT, ""), (TUNED, ", autocommit")]:
        pool = workload.open_psycopg_pool(environment, size, tuned=kind == TUNED)
        yield Contender(kind, f"psycopg_pool{suffix}", build_selects(pool.connection))
        pool = workload.open_sqlalchemy_pool(environment, size, tuned=kind == TUNED)
        yield Contender(kind, f"SQLAlchemy{suffix}", build_sqlalchemy_selects(pool))


def build_async_selects(block):
    async def work(count):
        for _ in range(count):
            async with block() as conn:
                await conn.fetchrow(ASYNCPG_SELECT, 7)

    return work


def build_async_contenders(environment, size):
    ours = workload.open_async_pool(environment, size)

    async def query_one(count):
        for _ in range(count):
            await ours.query_one(ASYNCPG_SELECT, [7])

    yield Contender(OURS, "poolwarden, query_one", query_one)
    yield Contender(OURS, "poolwarden, with acquire()", build_async_selects(ours.acquire))
    for kind, suffix in [(DEFAULT, ""), (TUNED, ", no reset")]:
        pool = workload.open_asyncpg_pool(environment, size, tuned=kind == TUNED)
        yield Contender(kind, f"asyncpg's pool{suffix}", build_async_selects(pool.acquire))


@register_comparison("One select, threads", TWICE_DEFAULT, AHEAD_OF_TUNED, build_tolerance(10))
def compare_one_thread(environment):
    yield from build_threaded_contenders(environment, 1)
    yield Contender(
        BARE, "Bare connection", build_unpooled_selects(workload.connect_psycopg(environment))
    )
    cursor = workload.connect_psycopg(environment).cursor()
    yield Contender(REFERENCE, "Bare connection, one cursor reused", build_unpooled_selects(cursor))


@register_comparison("One select, asyncpg", TWICE_DEFAULT, AHEAD_OF_TUNED, build_tolerance(15))
def compare_one_task(environment):
    yield from build_async_contenders(environment, 1)
    conn = workload.connect_asyncpg(environment)

    async def bare(count):
        for _ in range(count):
            await conn.fetchrow(ASYNCPG_SELECT, 7)

    yield Contender(BARE, "Bare connection", bare)


def split_count(count, workers):
    return [count // workers + (worker < count % workers) for worker in range(workers)]


def build_fifo_selects(cursors):
    """A minimal FIFO pool, with no validation, guard, timeout or statistics."""
    waiters, lock = deque(), threading.Lock()

    def work(count):
        receive_queue = SimpleQueue()
        for _ in range(count):
            with lock:
                if cursors:
                    receive_queue.put(cursors.pop())
                else:
                    waiters.append(receive_queue)
            cursor = receive_queue.get()
            cursor.execute(SELECT, [7]).fetchone()
            with lock:
                if waiters:
                    waiters.popleft().put(cursor)
                else:
                    cursors.append(cursor)

    return work


@register_comparison(
    "64 threads on 8 connections",
    TWICE_DEFAULT,
    AHEAD_OF_TUNED,
    round_count=6,
    min_batch_size=1280,
    setup_count=2,
)
def compare_many_threads(environment):
    threads = environment.enter(ThreadPoolExecutor(64))

    def distribute_work(work):
        def run(count):
            start = threading.Barrier(64, action=lambda: started_at.append(time.perf_counter()))
            started_at = []

            def worker(share):
                start.wait()
                work(share)

            list(threads.map(worker, split_count(count, 64)))
            return time.perf_counter() - started_at[0]

        return run

    for contender in build_threaded_contenders(environment, 8):
        yield replace(contender, work=distribute_work(contender.work))
    fifo_selects = build_fifo_selects(
        [workload.connect_psycopg(environment).cursor() for _ in range(8)]
    )
    yield Contender(REFERENCE, "A minimal FIFO pool", distribute_work(fifo_selects))


@register_comparison(
    "1,000 tasks on 8 connections",
    TWICE_DEFAULT,
    AHEAD_OF_TUNED,
    round_count=9,
    min_batch_size=2000,
)
def compare_many_tasks(environment):
    def distribute_work(work):
        async def run(count):
            await asyncio.gather(*map(work, split_count(count, 1000)))

        return run

    return [
        replace(contender, work=distribute_work(contender.work))
        for contender in build_async_contenders(environment, 8)
    ]
