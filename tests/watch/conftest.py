import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest


@pytest.fixture
def directory(monkeypatch):
    """A short path, because Unix socket paths are limited to about 100 bytes."""
    with tempfile.TemporaryDirectory(prefix="pw-", dir="/tmp") as parent:
        monkeypatch.setenv("POOLWARDEN_WATCH_DIR", f"{parent}/sockets")
        yield Path(parent, "sockets")


@pytest.fixture
def run_command(directory):
    def run_command(*args):
        arguments = [sys.executable, "-m", "poolwarden", *map(str, args)]
        env = os.environ | {"COLUMNS": "200"}
        result = subprocess.run(arguments, capture_output=True, text=True, timeout=60, env=env)
        result.json = json.loads(result.stdout) if "--json" in args and result.stdout else None
        return result

    return run_command


@pytest.fixture
def start_application(directory):
    """Run a function of applications.py in a subprocess, which exits when its stdin closes."""
    with ExitStack() as stack:

        def start_application(name, url):
            program = Path(__file__).with_name("applications.py")
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            process = subprocess.Popen(
                [sys.executable, program, name, url], cwd=program.parent, text=True, **pipes
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            assert process.stdout.readline() == "ready\n", process.stderr.read()
            return process

        yield start_application
