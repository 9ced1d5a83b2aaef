import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from harness.browser import serve_page

APPLICATIONS = Path(__file__).parents[2] / "watch" / "applications.py"


@pytest.fixture(scope="module")
def playground_url():
    with serve_page("playground") as url:
        yield url


@pytest.fixture
def watch_directory(monkeypatch):
    """Isolates the sockets and saved tokens. Unix socket paths are limited to about 100 bytes."""
    with tempfile.TemporaryDirectory(prefix="pw-", dir="/tmp") as directory:
        monkeypatch.setenv("POOLWARDEN_WATCH_DIR", directory)
        monkeypatch.setenv("TMPDIR", directory)
        yield Path(directory)


@pytest.fixture
def start_application(watch_directory, pg_url):
    with ExitStack() as stack:

        def start_application(name):
            command = [sys.executable, APPLICATIONS, name, pg_url]
            process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE))
            stack.callback(process.kill)
            return process

        yield start_application
