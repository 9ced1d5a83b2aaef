"""Fork with one connection idle and one in a transaction. The child uses the pool and exits."""

import gc
import json
import os
import sys
from contextlib import suppress

from poolwarden import PoolError
from tests.faults.programs import create_pool, create_runner, execute

session_id = sys.argv[3]
pool = create_pool(min_size=2, max_size=2)
finish = create_runner()
finish(pool.open)
held = finish(pool.acquire)
finish(execute, held, "BEGIN")
finish(execute, held, "INSERT INTO items (id) VALUES (1)")
report = {"before": finish(pool.query_one, session_id)[0]}

reading, writing = os.pipe()
if os.fork() == 0:
    finish = create_runner()
    child = {"session": finish(pool.query_one, session_id)[0]}
    try:
        finish(execute, held, "ROLLBACK")
    except PoolError as error:
        child["inherited handle"] = type(error).__name__
    with suppress(PoolError):
        finish(pool.release, held)
    for conn in [finish(pool.acquire), finish(pool.acquire)]:
        finish(pool.release, conn)
    finish(pool.close)
    del pool, held
    gc.collect()
    os.write(writing, json.dumps(child).encode())
    sys.exit()  # unlike os._exit, this runs every finalizer

os.close(writing)
assert os.wait()[1] == 0
report["child"] = json.loads(os.read(reading, 4096))
report["after"] = finish(pool.query_one, session_id)[0]
finish(execute, held, "COMMIT")
finish(pool.release, held)
report["opened"] = pool.snapshot().counters.opened
finish(pool.close)
print(json.dumps(report))
