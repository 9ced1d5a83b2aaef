"""Raise from a signal handler in the pool's code, on one event loop, then acquire every slot.

asyncio's own code and the drivers' are spared: an exception there can lose a task for good.
"""

import asyncio
import builtins
import gc
import json
import logging
import random
import signal
import sys
from contextlib import AsyncExitStack, suppress

from poolwarden import PoolError
from tests.faults.programs import create_pool

raised = getattr(builtins, sys.argv[3])
pool = create_pool(max_size=2, timeout=20, connect_timeout=1)
interrupts = wrong_answers = 0
logging.disable()


def interrupt(_, frame):
    global interrupts
    if frame.f_globals["__name__"].startswith("poolwarden") and is_in_task():
        interrupts += 1
        raise raised


def is_in_task():
    with suppress(RuntimeError):
        return asyncio.current_task()


async def work(n):
    global wrong_answers
    if n % 4 == 0:
        pool.resize(max_size=1 + n // 4 % 2)  # so that the pool opens and closes connections
    elif n % 4 == 1:
        wrong_answers += (await pool.query_one(f"SELECT {n}"))[0] != n
    else:
        async with pool.transaction() if n % 4 == 2 else pool.acquire():
            await asyncio.sleep(0)


async def run_with_interrupts():
    chance = random.Random(8)
    signal.signal(signal.SIGALRM, interrupt)
    while interrupts < 200:
        signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 1e-3), 0.002)
        crowd = [asyncio.create_task(work(n)) for n in chance.sample(range(8), 4)]
        await asyncio.wait(crowd, timeout=0.05)
    signal.setitimer(signal.ITIMER_REAL, 0)


async def acquire_every_slot():
    pool.resize(max_size=2)
    async with asyncio.timeout(25), AsyncExitStack() as held:
        for _ in range(2):
            conn = await held.enter_async_context(pool.transaction(read_only=True))
            await conn.execute("SELECT 1")
        with suppress(PoolError):  # only the maintenance loop ends a wait
            await asyncio.create_task(pool.acquire(timeout=0.01).__aenter__())


async def main():
    async with pool:
        await run_with_interrupts()
        gc.collect()
        await acquire_every_slot()


loop = asyncio.new_event_loop()
program = loop.create_task(main())
while not program.done():
    with suppress(KeyboardInterrupt):
        loop.run_until_complete(program)
program.result()
print(json.dumps({"wrong answers": wrong_answers}))
