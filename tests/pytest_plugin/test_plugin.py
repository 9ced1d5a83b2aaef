import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

SUITE = Path(__file__).with_name("suite.py")


def run_pytest(directory, *args, **environment):
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "no:hypothesispytest", *args],
        cwd=directory,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=100,
    )


def test_each_violation_fails_its_test_and_shows_its_lines(tmp_path, pg_url):
    shutil.copy(SUITE, tmp_path / "test_shop.py")
    process = run_pytest(tmp_path, "--poolwarden", "--junitxml=out.xml", DATABASE_URL=pg_url)
    assert process.returncode == 1, process.stdout + process.stderr
    lines = SUITE.read_text().splitlines()
    tests = {
        node.name: node
        for node in ast.walk(ast.parse(SUITE.read_text()))
        if getattr(node, "name", "").startswith("test_")
    }
    cases = list(ElementTree.parse(tmp_path / "out.xml").iter("testcase"))
    assert {case.get("name").partition("[")[0] for case in cases} == tests.keys()
    mismatches = []
    for case in cases:
        test = tests[case.get("name").partition("[")[0]]
        report = "\n".join(problem.text or "" for problem in case)
        match expected := test.name.split("_")[1]:
            case "ok":
                is_expected = not report
            case "misspelled":
                is_expected = "not 'leaks'" in report
            case _:
                span = range(test.lineno, test.end_lineno + 1)
                origin = [n for n in span if lines[n - 1].endswith("# reported")]
                is_expected = set(re.findall(r"poolwarden \[(\w+)]", report)) == {expected} and all(
                    f"test_shop.py:{n} " in report and lines[n - 1].strip() in report
                    for n in origin
                )
        if not is_expected or "site-packages" in report or "AssertionError" in report:
            mismatches.append(f"{case.get('name')}: {report or 'passed'}")
    assert not mismatches, "\n\n".join(mismatches)


def test_plugin_is_inactive_without_flag(tmp_path):
    (tmp_path / "test_off.py").write_text("""
import socket, sys, pytest, poolwarden

@pytest.mark.poolwarden_allow("nested")
def test_off():
    poolwarden.Pool("sqlite:///:memory:").acquire()
    assert "send" not in vars(socket.socket)
    assert [m for m in sys.modules if "pytest_plugin" in m and "poolwarden" in m] == [
        "poolwarden.pytest_plugin"
    ]
""")
    process = run_pytest(tmp_path, "--strict-markers")
    assert process.returncode == 0, process.stdout


def test_run_without_a_pool_says_that_nothing_was_checked(tmp_path):
    (tmp_path / "test_plain.py").write_text("def test_sum():\n    assert 1 + 1 == 2\n")
    assert "nothing was checked" in run_pytest(tmp_path, "--poolwarden").stdout
