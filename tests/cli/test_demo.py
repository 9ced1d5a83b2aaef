import os
import pty
import re
import signal
import subprocess
import sys

import pytest

from harness.server import HOST

SCHEMAS = "SELECT nspname FROM pg_namespace WHERE nspname LIKE 'poolwarden%'"


def parse_summary(output):
    """Return each load's timeout count and cause."""
    rows = [re.split(r" {2,}", row.strip()) for row in output.split("Summary\n")[1].splitlines()]
    return [(int(row[2]), row[-1]) for row in rows[1:]]


def test_each_fault_is_diagnosed_at_its_call_site_and_fix_reduces_timeouts(run):
    result = run("demo", "--duration", "1s")
    assert result.exit_code == 0
    _, *loads = parse_summary(result.stdout)
    broken, fixed = loads[::2], loads[1::2]
    assert [cause for _, cause in broken] == ["leak", "slow_query", "undersized", "held_idle"]
    assert all(after < before for (before, _), (after, _) in zip(broken, fixed, strict=True))
    line = re.search(r"(shop\.py:\d+) +conn = self.pool.acquire\(\)", result.stdout)[1]
    assert f"taken at {line} in" in result.stdout
    assert len(re.findall(r"simulated: (\d+) of \1 served, 0 timed out; [1-9]", result.stdout)) == 2
    assert max(map(len, result.stdout.splitlines())) <= 80
    assert "\x1b" not in result.stdout
    assert result.stderr == ""


def test_postgresql_survives_reading_holders_and_diagnoses_writing_ones(run, pg_url):
    result = run("demo", pg_url, "--only=leak", "--only=held_idle", "--duration=2s")
    loads = parse_summary(result.stdout)
    for (reading, _), (writing, _), (fixed, _) in (loads[:3], loads[3:]):
        assert max(reading, fixed) < writing / 2
    assert [cause for _, cause in loads[1::3]] == ["leak", "held_idle"]
    assert "pinned by an uncommitted UPDATE" in result.stdout
    assert "never released" in result.stdout
    assert "simulated" not in result.stdout


@pytest.mark.parametrize(("holder", "load_count"), [("reads", 1), ("writes", 2)])
def test_holder_option_selects_loads(run, pg_url, holder, load_count):
    result = run("demo", pg_url, "--only=leak", "--duration=1s", "--holder", holder)
    assert len(parse_summary(result.stdout)) == load_count
    assert f"leak, {holder}" in result.stdout


def test_postgresql_run_preserves_user_tables_and_drops_its_schema(run, pg_url, admin):
    admin.execute("CREATE TABLE orders AS SELECT 7 AS id")
    result = run("demo", pg_url, "--only", "slow_query", "--duration", "1s")
    (before, cause), (after, _) = parse_summary(result.stdout)
    assert (cause, after < before) == ("slow_query", True)
    assert admin.execute("SELECT * FROM orders").fetchall() == [(7,)]
    assert admin.execute(SCHEMAS).fetchall() == []


@pytest.mark.parametrize("on_postgresql", [False, True])
def test_terminal_gets_live_view_and_sigint_cleans_up(on_postgresql, pg_url, admin, tmp_path):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "poolwarden", "demo", "--only=slow_query", "--duration=1min"]
    with subprocess.Popen(
        command + [pg_url] * on_postgresql,
        stdout=terminal,
        stderr=subprocess.PIPE,
        env=os.environ | {"TERM": "xterm", "TMPDIR": str(tmp_path)},
    ) as demo:
        try:
            shown = b""
            while not re.search(rb"in use +4 .*waiting +[1-9]", shown, re.DOTALL):
                shown += os.read(screen, 4096)
            demo.send_signal(signal.SIGINT)
            assert (demo.wait(30), demo.stderr.read().strip()) == (130, b"")
        finally:
            demo.kill()
            os.close(screen)
            os.close(terminal)
    assert admin.execute(SCHEMAS).fetchall() == list(tmp_path.iterdir()) == []


def test_invalid_input_prints_one_line_without_password(refusal, postgres, tmp_path):
    assert "postgresql://" in refusal("demo", f"sqlite:///{tmp_path}/mine.db")
    assert list(tmp_path.iterdir()) == []
    assert "--duration" in refusal("demo", "--duration", "1ms")
    line = refusal("demo", f"postgresql://nobody:hunter2@{HOST}:{postgres.port}/missing")
    assert "cannot connect" in line
    assert "hunter2" not in line
