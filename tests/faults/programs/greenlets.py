"""Use the pool under gevent, patched only after the pool and its driver have been imported."""

import json
import sys
import time

import gevent
from gevent import monkey

from tests.faults.programs import create_pool

pool = create_pool(max_size=1)
__import__(sys.argv[3])
monkey.patch_all()
sleep = sys.argv[4]
beats = 0


def heartbeat():
    global beats
    while True:
        gevent.sleep(0.01)
        beats += 1


def hold():
    with pool.acquire():
        gevent.sleep(0.02)
    return "served"


report = {"waiters": [job.get() for job in [gevent.spawn(hold) for _ in range(3)]]}
gevent.spawn(heartbeat)
pool.query(sleep.format(0.3))
report["beats during a query"] = beats

start = time.monotonic()
with gevent.Timeout(0.1, False):
    pool.query(sleep.format(10))
report["next answer"] = pool.query_one("SELECT 'mine'")[0]
report["seconds"] = time.monotonic() - start
report["opened"] = pool.snapshot().counters.opened
pool.close()
print(json.dumps(report))
