import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks import simulator
from benchmarks.fleet.__main__ import PARTS
from benchmarks.manual import PAGE, replace_table
from benchmarks.speed.__main__ import GROUPS
from benchmarks.speed.measure import OURS, STOCK, build_target, compare_durations
from harness.latency_proxy import LatencyProxy
from harness.server import HOST


def test_latency_proxy_delays_replies_and_forwards_every_byte_and_the_close():
    payload = bytes(range(256)) * 40_000

    def echo_after_end_of_stream(listener):
        with listener.accept()[0] as peer, peer.makefile("rb") as stream:
            data, sent_at = stream.read(), time.monotonic()
            peer.sendall(data)
        return sent_at

    with (
        socket.create_server((HOST, 0)) as listener,
        ThreadPoolExecutor() as executor,
        LatencyProxy(listener.getsockname()[1], delay=0.3) as proxy,
        socket.create_connection((HOST, proxy.port), timeout=60) as client,
        client.makefile("rb") as stream,
    ):
        echo = executor.submit(echo_after_end_of_stream, listener)
        client.sendall(payload)
        client.shutdown(socket.SHUT_WR)
        first_byte, received_at = stream.read(1), time.monotonic()
        assert first_byte + stream.read() == payload
        assert received_at - echo.result() >= 0.3


@pytest.mark.parametrize(("min_ratio", "is_met"), [(2, True), (2.1, False)])
def test_target_is_judged_by_median_ratio_against_fastest_baseline(min_ratio, is_met):
    durations = {"ours": [1, 1, 100], "fast": [2, 2, 2], "slow": [9, 9, 9]}
    kinds = {"ours": OURS, "fast": STOCK, "slow": STOCK}
    [check] = compare_durations(durations, kinds, [build_target(min_ratio, STOCK)]).checks
    assert (check.measured.split()[0], check.is_met) == ("2.00x", is_met)


def test_selected_row_reports_its_target_in_both_columns(pytestconfig):
    command = [sys.executable, "-m", "benchmarks.speed", "--effort", "0.1"]
    command += ["--row", "Native: write transaction, psycopg"]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    [line] = [line for line in result.stdout.splitlines() if "x stock:" in line]
    loopback, latency = line.split(" | ")[2:]
    assert " 1x stock:" in loopback
    assert " 1.35x stock:" in latency


def test_page_has_a_marker_for_every_generated_table():
    labels = ["make chaos", "make transfers", "make soak"]
    for target, names in {"bench": GROUPS, "fleet": PARTS, "simulator": simulator.PARTS}.items():
        labels += [f"make {target}: {name}" for name in names]
    page = PAGE.read_text("utf-8")
    for label in labels:
        page = replace_table(page, label, "| new |")
    assert page.count("| new |") == page.count("<!-- end of the table -->") == len(labels)
