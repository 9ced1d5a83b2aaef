import io
import os
import pty
import signal
import socket
import stat
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from rich.console import Console

from harness.waiting import wait_until
from harness.web import EXAMPLES, Gunicorn
from poolwarden.cli.watch.render import render_screen
from poolwarden.tools.doctor.collectors.server import read_server
from poolwarden.tools.doctor.sources import list_sources
from poolwarden.watch.client import Watcher


@pytest.fixture
def wait_for_frame(directory):
    """Return the first frame that has a pool and satisfies `condition`."""
    watcher = Watcher(directory)

    def wait_for_frame(condition=lambda frame: True):
        return wait_until(
            lambda: (frame := watcher.poll_processes())["pools"] and condition(frame) and frame
        )

    return wait_for_frame


def has_diagnosis(frame):
    return frame["diagnosis"]


@pytest.mark.parametrize("options", [(), ("--preload",)], ids=["plain", "preload"])
def test_watch_finds_leak_in_one_gunicorn_worker(
    options, pg_url, directory, run_command, wait_for_frame
):
    example = EXAMPLES / "watch"
    lines = (example / "app.py").read_text().splitlines()
    site = f"app.py:{next(n for n, line in enumerate(lines, 1) if line.endswith('# the leak'))}"
    with Gunicorn("app:app", example, "--workers", "3", *options, DATABASE_URL=pg_url) as server:
        workers = set()
        wait_until(
            lambda: (
                workers.update(int(r.text) for r in server.send_concurrently(9, "GET", "/"))
                or len(workers) == 3
            )
        )
        origin = int(server.get("/export").text)
        wait_for_frame(lambda frame: len(frame["pools"]) == 3 and frame["diagnosis"])
        result = run_command("watch", "--json")
        causes = {
            p["process"]: p["diagnosis"] and p["diagnosis"]["cause"] for p in result.json["pools"]
        }
        assert causes == dict.fromkeys(workers) | {origin: "leak"}
        assert (result.returncode, result.json["diagnosis"]["findings"][0]["site"]) == (1, site)
        assert "private" not in result.stdout
        assert len(list(directory.iterdir())) == 3  # none for the master
    assert list(directory.iterdir()) == []


def test_watch_lists_holders_and_waiters_of_exhausted_pool(
    start_application, pg_url, wait_for_frame, run_command
):
    start_application("exhausted", pg_url)
    frame = wait_for_frame(has_diagnosis)
    assert frame["diagnosis"]["cause"] == "held_idle"
    [holder], [waiters] = frame["holders"], frame["waiters"]
    assert (holder["function"], holder["state"], waiters["count"]) == ("exhausted", "held", 3)
    text = run_command("watch").stdout
    assert "1 pool in 1 process: 1 open, 1 in use, 3 waiting" in text
    assert all(
        fragments in text for fragments in (holder["site"], waiters["site"], "SELECT ?", "Fix: ")
    )


def test_watch_reports_reclaimed_leaks_by_call_site(
    start_application, pg_url, wait_for_frame, run_command
):
    pids = [start_application("dropping", pg_url).pid for _ in range(2)]
    frame = wait_for_frame(lambda frame: len(frame["pools"]) == 2)
    lines = Path(__file__).with_name("applications.py").read_text().splitlines()
    line_number = next(n for n, line in enumerate(lines, 1) if line.endswith("# dropped"))
    call_site = f"applications.py:{line_number}"
    assert frame["reclaimed"] == [{"site": call_site, "count": 6, "processes": sorted(pids)}]
    result = run_command("watch")
    assert result.returncode == 1
    assert "reclaimed 6 connections" in result.stdout
    assert call_site in result.stdout
    assert "Fix: take the connection in a `with` block" in result.stdout
    assert "Nothing is wrong" not in result.stdout


def test_watch_reports_detached_checkouts_and_leaks(start_application, pg_url, run_command):
    start_application("detaching", pg_url)
    result = run_command("watch", "--json")
    counts = {row["state"]: row["count"] for row in result.json["holders"]}
    assert (result.returncode, result.json["detached"]) == (1, 4)
    assert (counts["detached_leak"], counts["detached"]) == (3, 1)
    assert result.json["pools"][0]["reattaches"] == 1
    assert result.json["reattach_wait"] >= 0
    text = run_command("watch").stdout
    assert "4 checkouts detached; mean wait to reattach" in text
    assert "were never released" in text
    assert "Nothing is wrong" not in text


def test_unmatched_pool_filter_lists_running_pools(
    start_application, pg_url, wait_for_frame, directory, run_command
):
    start_application("healthy", pg_url)
    wait_for_frame()
    result = run_command("watch", "--pool", "shp")
    assert result.returncode == 2
    assert "none of the running pools: 'shop'" in result.stderr
    output = Console(file=io.StringIO(), width=200)
    output.print(render_screen(Watcher(directory, "shp").poll_processes(), [], 200))
    assert "No pool is named 'shp'" in output.file.getvalue()


@pytest.mark.parametrize("name", ["blocked_loop", "blocked_hub"])
def test_agent_responds_while_event_loop_is_blocked(
    start_application, pg_url, wait_for_frame, name
):
    start_application(name, pg_url)
    frame = wait_for_frame(has_diagnosis)
    assert frame["diagnosis"]["cause"] == ("held_idle" if "hub" in name else "process_stalled")
    assert "in wait_for_stdin()" in frame["holders"][0]["now_at"]


def test_busy_pool_reports_rates_and_no_leak(start_application, pg_url, wait_for_frame):
    start_application("busy", pg_url)
    frames = [wait_for_frame() for _ in range(100)]
    assert any(frame["sample"]["served"] and frame["sample"]["latency"] for frame in frames)
    assert not any("leaked" in frame["pools"][0]["connections"] for frame in frames)
    assert not any(frame["problems"] for frame in frames)


def test_forked_child_reports_separately_from_parent(start_application, pg_url, wait_for_frame):
    parent = start_application("forking", pg_url)
    frame = wait_for_frame(lambda frame: len(frame["pools"]) == 2 and frame["diagnosis"])
    assert frame["diagnosis"]["process"] != parent.pid
    assert [pool["in_use"] for pool in frame["pools"] if pool["process"] == parent.pid] == [0]


def test_stopped_process_is_reported_beside_running_one(
    start_application, pg_url, wait_for_frame, monkeypatch
):
    monkeypatch.setattr("poolwarden.watch.client._READ_TIMEOUT", 0.3)
    stopped, running = start_application("healthy", pg_url), start_application("healthy", pg_url)
    wait_for_frame(lambda frame: len(frame["pools"]) == 2)
    stopped.send_signal(signal.SIGSTOP)
    frame = wait_for_frame(lambda frame: frame["problems"])
    assert frame["problems"][0].startswith(f"Process {stopped.pid} does not respond")
    assert [pool["process"] for pool in frame["pools"]] == [running.pid]
    output = Console(file=io.StringIO())
    output.print(render_screen(frame, [], 80))
    assert "does not respond" in output.file.getvalue()
    assert "Nothing is wrong" not in output.file.getvalue()


def test_killed_process_socket_is_ignored_and_removed(
    start_application, pg_url, wait_for_frame, directory
):
    killed = start_application("healthy", pg_url)
    wait_for_frame()
    killed.kill()
    killed.wait()
    frame = Watcher(directory).poll_processes()
    assert (frame["pools"], frame["problems"]) == ([], [])
    start_application("healthy", pg_url)
    wait_for_frame()
    assert len(list(directory.iterdir())) == 1


def test_agent_survives_early_disconnect_and_deleted_directory(
    start_application, pg_url, wait_for_frame, directory
):
    start_application("healthy", pg_url)
    wait_for_frame()
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    [path] = directory.iterdir()
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(path))
    path.unlink()
    directory.rmdir()
    assert wait_for_frame()["diagnosis"] is None


def test_agent_and_client_reject_world_accessible_directory(
    start_application, pg_url, directory, run_command
):
    directory.mkdir()
    directory.chmod(0o755)
    process = start_application("healthy", pg_url)
    assert "accessible to other users" in process.stderr.readline()
    assert list(directory.iterdir()) == []
    result = run_command("watch")
    assert (result.returncode, "accessible to other users" in result.stderr) == (2, True)


def test_client_rejects_directory_of_another_user(directory, monkeypatch):
    directory.mkdir(mode=0o700)
    other_uid = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other_uid)
    with pytest.raises(PermissionError, match="belongs to another user"):
        Watcher(directory).poll_processes()


def test_watch_without_pools_explains_opt_in(run_command):
    result = run_command("watch")
    assert (result.returncode, "poolwarden.watch.enable()" in result.stderr) == (2, True)


def test_terminal_output_escapes_names_paths_and_sql(
    start_application, pg_url, wait_for_frame, run_command
):
    start_application("markup", pg_url)
    wait_for_frame(has_diagnosis)
    text = run_command("watch").stdout
    assert "<img src=x onerror=alert(1)> [bold]" in text
    assert all(character.isprintable() for character in text.replace("\n", ""))


def test_live_display_updates_until_interrupted(start_application, pg_url):
    primary_fd, secondary_fd = pty.openpty()
    arguments = [sys.executable, "-m", "poolwarden", "watch", "--interval", "100ms"]
    env = os.environ | {"TERM": "xterm", "LINES": "50", "COLUMNS": "100"}
    with (
        subprocess.Popen(arguments, stdout=secondary_fd, env=env) as watch,
        open(primary_fd, "rb", 0) as terminal,
    ):
        os.close(secondary_fd)

        def read_until(*fragments):
            text = b""
            while not all(fragment in text for fragment in fragments):
                text += terminal.read(65536)

        try:
            read_until(b"Waiting for a pool")
            process = start_application("leaking", pg_url)
            read_until(b"never returned", b"Errors/s")
            process.communicate()
            read_until(b"The process has ended", b"Process %d (shop) ended at" % process.pid)
            watch.send_signal(signal.SIGINT)
            read_until(b"\x1b[?1049l")  # leaves the alternate screen
            assert watch.wait(30) == 130
        finally:
            watch.kill()


@pytest.mark.parametrize("database", ["pg_url", "mysql_url"])
def test_doctor_reports_leak_invisible_to_server(
    database, request, start_application, wait_for_frame, run_command
):
    url = request.getfixturevalue(database)
    process = start_application("leaking", url)
    site = wait_for_frame(has_diagnosis)["holders"][0]["site"]
    report = run_command("doctor", url, "--json").json
    [source] = report["sources"]
    assert (source["process"], source["site"]) == (process.pid, site)
    assert (report["findings"][0]["cause"], report["findings"][0]["pids"]) == (
        "leak",
        [source["pid"]],
    )


def test_doctor_reports_call_site_of_idle_transaction(
    start_application, pg_url, wait_for_frame, run_command
):
    start_application("exhausted", pg_url)
    site = wait_for_frame(has_diagnosis)["holders"][0]["site"]
    [finding] = run_command("doctor", pg_url, "--slow", "10ms", "--json").json["findings"]
    assert finding["cause"] == "held_idle"
    assert f"taken at {site} in exhausted()" in finding["evidence"]
    assert "in wait_for_stdin()" in finding["evidence"]


def test_doctor_does_not_join_other_session_with_same_pid(
    start_application, pg_url, wait_for_frame
):
    start_application("leaking", pg_url)
    wait_for_frame(has_diagnosis)
    server = read_server(pg_url, 10)
    assert len(list_sources(server)) == 1
    other_sessions = tuple(replace(session, birth="1") for session in server.sessions)
    assert list_sources(replace(server, sessions=other_sessions)) == []
