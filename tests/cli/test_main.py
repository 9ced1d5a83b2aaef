import subprocess
import sys
from importlib.metadata import version

import pytest

from poolwarden.cli.main import COMMANDS


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)


def test_version_option_prints_package_version(run):
    assert run("--version").stdout == f"poolwarden {version('poolwarden')}\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_is_listed_and_has_help(run, command):
    assert command in run("--help").stdout
    assert run(command, "--help").stdout.startswith(f"Usage: poolwarden {command}")


def test_help_imports_no_command():
    process = run_python(
        "import atexit, sys; from poolwarden.cli.main import main\n"
        "atexit.register(lambda: print(*sys.modules)); main(['--help'])"
    )
    loaded = set(process.stdout.splitlines()[-1].split())
    assert "click" in loaded
    assert not loaded & {"rich", "psycopg", "yaml", *(f"poolwarden.cli.{c}" for c in COMMANDS)}


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["docter"], "No such command"),
        (["size", "--rat", "5"], "No such option"),
        (["audit"], "Missing argument"),
        (["doctor", "sqlite:///x.db"], "must begin with"),
        (["doctor", "sqlite://", "--duration", "2min"], "over the limit of 60 s"),
        (["size", "postgresql://app:hunter2@db/shop"], "app:***@db"),
        (["audit", "a\nb\x1b[2J.yml"], "a b\\x1b[2J.yml"),
    ],
)
def test_bad_input_prints_one_escaped_line(refusal, args, expected):
    assert expected in refusal(*args)


@pytest.mark.parametrize("url", ["postgresql://app:hunter2@db/shop", "app:hunter2@db/shop"])
@pytest.mark.parametrize(
    "args",
    ["audit {}", "audit {}.ini", "simulate {}.toml", "size --metrics {}", "size {}", "{}"],
)
def test_url_given_as_wrong_argument_has_password_redacted(refusal, args, url):
    assert "hunter2" not in refusal(*args.format(url).split())


@pytest.mark.parametrize(
    ("args", "required"),
    [
        ("doctor sqlite:// --application shop", "--metrics"),
        ("size --pool a", "--metrics"),
        ("watch --port 80", "--web"),
    ],
)
def test_option_without_its_prerequisite_is_rejected(refusal, args, required):
    assert f"needs {required}" in refusal(*args.split())


def test_unexpected_exception_exits_with_status_2(refusal, monkeypatch):
    monkeypatch.setattr("poolwarden.cli.size.command.SizePlan", None)
    line = refusal("size", "--rate", 1, "--hold", "1s", POOLWARDEN_TRACEBACK="")
    assert line.startswith("poolwarden: unexpected")


@pytest.mark.parametrize(("scheme", "extra"), [("postgresql", "psycopg"), ("mysql", "mysql")])
def test_missing_driver_error_names_extra(scheme, extra):
    process = run_python(
        "import sys; sys.modules['psycopg'] = sys.modules['pymysql'] = None\n"
        f"from poolwarden.cli.main import main; main(['doctor', '{scheme}://db/shop'])"
    )
    assert process.returncode == 2
    assert f"poolwarden[{extra}]" in process.stderr
