import os
import subprocess
import sys

import pytest

from poolwarden.watch.messages import describe_ended_processes
from poolwarden.watch.process_tracker import ProcessTracker

LIVE_PID = os.getpid()


@pytest.fixture(scope="module")
def exited_pid():
    with subprocess.Popen([sys.executable, "-I", "-S", "-c", ""]) as process:
        return process.pid


def list_ended_pids(tracker, running_pids, now):
    pools = [{"process": pid, "name": "shop"} for pid in running_pids]
    return [row["process"] for row in tracker.update_processes(pools, running_pids, now)]


def test_exited_process_is_reported_for_one_minute_beside_running_pools(exited_pid):
    tracker = ProcessTracker()
    assert list_ended_pids(tracker, [LIVE_PID, exited_pid], 0) == []
    assert list_ended_pids(tracker, [LIVE_PID], 1) == [exited_pid]
    assert list_ended_pids(tracker, [LIVE_PID], 60) == [exited_pid]
    assert list_ended_pids(tracker, [LIVE_PID], 62) == []


def test_last_process_is_reported_until_another_starts(exited_pid):
    tracker = ProcessTracker()
    list_ended_pids(tracker, [exited_pid], 0)
    list_ended_pids(tracker, [], 1)
    assert list_ended_pids(tracker, [], 3600) == [exited_pid]
    assert list_ended_pids(tracker, [LIVE_PID], 3601) == []


def test_existing_pid_without_socket_is_reported_only_after_timeout():
    tracker = ProcessTracker()
    list_ended_pids(tracker, [LIVE_PID], 0)
    assert list_ended_pids(tracker, [], 3) == []
    assert list_ended_pids(tracker, [], 6) == [LIVE_PID]
    assert list_ended_pids(tracker, [LIVE_PID], 7) == []


def test_listening_process_without_pools_is_not_reported():
    tracker = ProcessTracker()
    list_ended_pids(tracker, [LIVE_PID], 0)
    assert tracker.update_processes([], [LIVE_PID], 100) == []


def test_message_lists_three_processes_and_counts_the_rest():
    rows = [{"process": pid, "pools": ["shop"], "ended_at": "10:00:00"} for pid in range(1, 9)]
    assert describe_ended_processes(rows)[2:] == [
        "Process 3 (shop) ended at 10:00:00.",
        "5 more ended.",
    ]
