import re
import subprocess
import sys

from benchmarks.chaos.__main__ import LABEL
from benchmarks.chaos.cell import ROWS
from benchmarks.manual import PAGE, replace_table


def test_chaos_row_distinguishes_pools_that_survive_its_fault(pytestconfig):
    command = [sys.executable, "-m", "benchmarks.chaos", "B5"]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    cells = result.stdout.splitlines()[2].strip("| ").split(" | ")[2:]
    assert cells == ["✓ `TransactionError`"] * 3 + ["✗ no error; write lost"] * 4


def test_replace_table_keeps_the_rest_of_the_page():
    page = PAGE.read_text("utf-8")
    rewritten = replace_table(page, LABEL, "| new |")
    assert "| new |" in rewritten
    assert "| B1 |" not in rewritten
    assert re.findall("^#.*", rewritten, re.MULTILINE) == re.findall("^#.*", page, re.MULTILINE)


def test_documented_table_has_every_row():
    assert set(re.findall(r"^\| ([BSL]\d+P?) \|", PAGE.read_text("utf-8"), re.MULTILINE)) == set(
        ROWS
    )
