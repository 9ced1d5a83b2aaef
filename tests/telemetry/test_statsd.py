import contextlib
import os
import socket
import subprocess
import sys
import threading

import pytest
from datadog import DogStatsd

from harness.waiting import wait_until
from poolwarden.telemetry import statsd


class Agent:
    def __init__(self, sock):
        self.socket, self.port = sock, sock.getsockname()[1]
        self.client = DogStatsd("127.0.0.1", self.port, disable_telemetry=True)

    def lines(self, name):
        """Each line of one metric, as value, weight and tags. The others are dropped."""
        found = []
        with contextlib.suppress(BlockingIOError):
            while True:
                for line in self.socket.recv(65536).decode().splitlines():
                    head, _, *rest = line.split("|")
                    fields = {field[0]: field[1:] for field in rest}
                    if head.startswith(f"poolwarden.{name}:"):
                        weight = int(1 / float(fields.get("@", 1)))
                        found.append(
                            (float(head.partition(":")[2]), weight, fields["#"].split(","))
                        )
        return found


@pytest.fixture
def agent():
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.bind(("127.0.0.1", 0))
        sock.setblocking(False)
        agent = Agent(sock)
        yield agent
        agent.client.close_socket()


def test_weighted_lines_count_each_checkout_once(agent, new_pool):
    pool = new_pool(name="a|b,c:1")
    with statsd.export(pool, client=agent.client, interval=60) as exporter:
        for _ in range(93):  # 1 / (1 / 93) is a little under 93
            pool.query("SELECT 1")
        exporter.flush()
        exporter.flush()
        lines = agent.lines("hold_seconds")
    assert sum(weight for _, weight, _ in lines) == 93
    assert len(lines) <= 16
    assert lines[0][2] == ["pool:a_b_c:1", "lane:default"]


@pytest.mark.parametrize("interval", [60, None])
def test_closed_pool_gauges_fall_to_zero(agent, new_pool, interval):
    pool = new_pool()
    with statsd.export(pool, client=agent.client, interval=interval) as exporter, pool:
        exporter.flush()
    assert [value for value, _, _ in agent.lines("connections_max")] == [10, 0]


def test_workers_tag_gauges_separately_and_flush_at_exit(agent, tmp_path):
    program = f"""
import os, datadog, poolwarden
from poolwarden.telemetry import statsd
exporter = statsd.export(client=datadog.DogStatsd("127.0.0.1", {agent.port}), interval=60)
pool = poolwarden.Pool("sqlite:///shop.db")
pool.query("SELECT 1")
exporter.flush()
for _ in range(2):
    if os.fork() == 0:
        pool.query("SELECT 1")
        break
    os.wait()
"""
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True)
    assert [tags[-1] for _, _, tags in agent.lines("waiting")] == [f"worker:{n}" for n in "0110"]


def test_hung_or_failing_client_does_not_affect_checkouts(agent, new_pool, caplog):
    stuck, freed, calls = threading.Event(), threading.Event(), []

    def gauge(*args):
        calls.append(args)
        stuck.set()
        freed.wait(30)
        raise OSError("the agent is gone")

    agent.client.gauge = gauge
    pool = new_pool()
    with statsd.export(client=agent.client, interval=0.01):
        pool.open()
        assert stuck.wait(30)
        assert pool.query("SELECT 1") == new_pool().query("SELECT 2 - 1") == [(1,)]
        freed.set()
        wait_until(lambda: len(calls) > 3)
    assert caplog.text.count("exporting metrics failed") == 1
