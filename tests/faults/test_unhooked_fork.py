"""A fork from C, as uWSGI makes, calls none of Python's fork hooks."""

import subprocess
import sys

import pytest

PROGRAM = """
import ctypes, os, signal, sys, time, types
sys.modules["uwsgi"] = uwsgi = types.ModuleType("uwsgi")
from poolwarden import Lane, Pool
from poolwarden.core import maintenance

# A thread that awaits the GIL during the fork blocks the child, so none may wake up then.
maintenance._IDLE_TICK = 100
url, first_use = sys.argv[1:]
pool = Pool(url, min_size=1, max_size=1, lanes={"batch": Lane()})
lane, sql = pool.lane("batch"), "SELECT pg_backend_pid()"
parent_backend = pool.query_one(sql)
time.sleep(0.3)  # until the ticks that follow a connection attempt have passed
sys.setswitchinterval(100)  # no other thread requests the GIL during the fork
if (process_id := ctypes.PyDLL(None).fork()) == 0:
    signal.alarm(60)
    if first_use == "hook":
        uwsgi.post_fork_hook()
        assert len(sys._current_frames()) == 1
    elif first_use == "close":
        pool.close()
        os._exit(0)
    os._exit((lane if first_use == "lane" else pool).query_one(sql) == parent_backend)
assert os.waitpid(process_id, 0)[1] == 0
assert pool.query_one(sql) == parent_backend
"""


@pytest.mark.parametrize("first_use", ["pool", "lane", "close", "hook"])
def test_child_leaves_the_parents_connection_alone(pg_url, first_use):
    command = [sys.executable, "-c", PROGRAM, pg_url, first_use]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (result.returncode, result.stderr) == (0, "")
