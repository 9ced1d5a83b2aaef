import queue
import threading
import time

import pytest

from harness.waiting import wait_until
from poolwarden import Pool
from poolwarden.runtime import executor as executor_module
from poolwarden.runtime.executor import Executor


@pytest.fixture
def executor():
    executor = Executor("executor under test")
    yield executor
    executor.shut_down()
    executor.join(time.monotonic() + 10)
    assert not list_workers()


def list_workers():
    return [thread for thread in threading.enumerate() if thread.name == "executor under test"]


def test_sequential_tasks_share_one_daemon_thread(executor):
    threads = []
    for _ in range(5):
        executor.submit(lambda: threads.append(threading.current_thread()), "ping", 4)
        wait_until(lambda: executor._idle_inboxes)
    assert threads == [threads[0]] * 5 and threads[0].daemon


def test_hung_tasks_are_bounded_and_do_not_starve_another_kind(executor):
    unblocked, results = threading.Event(), queue.SimpleQueue()
    try:
        for _ in range(2):
            executor.submit(unblocked.wait, "connect", 2)
        with pytest.raises(RuntimeError, match="2 earlier connect tasks have not finished"):
            executor.submit(unblocked.wait, "connect", 2)
        executor.submit(lambda: results.put("pinged"), "ping", 2)
        assert results.get(timeout=10) == "pinged"
    finally:
        unblocked.set()


def test_idle_thread_ends(executor, monkeypatch):
    monkeypatch.setattr(executor_module, "_IDLE_TIMEOUT", 0.01)
    finished = threading.Event()
    executor.submit(finished.set, "ping", 1)
    assert finished.wait(10)
    wait_until(lambda: not list_workers())


def test_keepalive_pings_reuse_threads(pg_url, monkeypatch):
    threads = []
    with Pool(pg_url, max_size=1, keepalive=0.01) as pool:
        dialect_class = type(pool._runtime.dialect)
        ping = dialect_class.ping

        def record_ping(dialect, connection):
            threads.append(threading.current_thread())
            return ping(dialect, connection)

        monkeypatch.setattr(dialect_class, "ping", record_ping)
        wait_until(lambda: len(threads) >= 10)
    assert len(set(threads)) < 5
