"""Debian's headless Chromium, and the commands that serve a page."""

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, sync_playwright

from harness.install import require_executable


@contextmanager
def launch_chromium() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=require_executable("chromium"))
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def serve_page(*arguments: object) -> Iterator[str]:
    """Run `poolwarden ARGUMENTS`, on a free port unless they give one, and yield its URL."""
    port_option = [] if "--port" in arguments else ["--port", "0"]
    command = [sys.executable, "-m", "poolwarden", *map(str, arguments), *port_option]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http\S+", process.stdout.readline())[0]
        finally:
            process.kill()
