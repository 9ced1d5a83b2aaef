"""Raise from a signal handler at random moments of a busy main thread, then acquire every slot."""

import builtins
import gc
import json
import random
import signal
import sys
import time
from contextlib import ExitStack

from tests.faults.programs import create_pool

raised = getattr(builtins, sys.argv[3])
pool = create_pool(max_size=2, statement_timeout=5)
armed = False
wrong_answers = 0


def interrupt(*_):
    if armed:
        raise raised


def one_shot(n):
    global wrong_answers
    answer = pool.query_one(f"SELECT {n % 5}")[0]
    wrong_answers += answer != n % 5


def bare(_):
    with pool.acquire():
        pass


def transaction(_):
    with pool.transaction() as conn:
        conn.cursor().execute("SELECT 1")


pool.open()
signal.signal(signal.SIGALRM, interrupt)
chance = random.Random(8)
interrupts = stalls = 0
deadline = time.monotonic() + 1
while (time.monotonic() < deadline or interrupts < 100) and not stalls:
    started = time.monotonic()
    work = chance.choice([one_shot, bare, transaction])
    try:
        try:
            armed = True
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 1e-3))
            for n in range(1000):
                work(n)
        finally:
            armed = False
    except BaseException as error:
        # PyMySQL takes any OSError for its socket's, and raises an error of its own.
        if not isinstance(error, raised) and not isinstance(error.__context__, raised):
            raise
        interrupts += 1
    stalls += time.monotonic() - started > 4

gc.collect()
with ExitStack() as held:
    for _ in range(2):
        held.enter_context(pool.transaction(read_only=True)).cursor().execute("SELECT 1")
pool.close()
print(json.dumps({"wrong answers": wrong_answers, "stalls": stalls}))
