"""Debian's headless Firefox, driven over WebDriver BiDi.

Playwright needs its own patched Firefox, or BiDi commands that the ESR release lacks.
"""

import base64
import itertools
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from websockets.sync.client import ClientConnection, connect

from harness.install import require_executable
from harness.waiting import wait_until

_COMMAND_TIMEOUT = 60.0


class FirefoxPage:
    def __init__(self, connection: ClientConnection) -> None:
        self.errors: list[str] = []  # uncaught exceptions and console errors
        self._connection = connection
        self._command_ids = itertools.count()
        self._send_command("session.new", capabilities={})
        self._send_command("session.subscribe", events=["log.entryAdded"])
        self._context = self._send_command("browsingContext.create", type="tab")["context"]

    def open_url(self, url: str) -> None:
        self._send_page_command("browsingContext.navigate", url=url, wait="complete")

    def reload(self) -> None:
        self._send_page_command("browsingContext.reload", wait="complete")

    def set_viewport(self, width: int, height: int) -> None:
        viewport = {"width": width, "height": height}
        self._send_page_command("browsingContext.setViewport", viewport=viewport)

    def evaluate(self, expression: str) -> Any:
        response = self._send_command(
            "script.evaluate",
            expression=f"JSON.stringify(({expression}) ?? null)",
            target={"context": self._context},
            awaitPromise=False,
        )
        assert response["type"] == "success", response["exceptionDetails"]["text"]
        return json.loads(response["result"]["value"])

    def get_text(self, selector: str) -> str:
        return self.evaluate(f"document.querySelector({json.dumps(selector)})?.innerText ?? ''")

    def wait_for_text(self, selector: str, expected: str) -> None:
        wait_until(lambda: expected in self.get_text(selector))

    def click(self, selector: str) -> None:
        """Click the centre of the element with real pointer events."""
        node = f"document.querySelector({json.dumps(selector)})"
        wait_until(lambda: self.evaluate(f"{node}?.checkVisibility()"))
        box = self.evaluate(f"{node}.scrollIntoView(false), {node}.getBoundingClientRect()")
        x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        actions = [
            {"type": "pointerMove", "x": round(x), "y": round(y)},
            {"type": "pointerDown", "button": 0},
            {"type": "pointerUp", "button": 0},
        ]
        mouse = {"type": "pointer", "id": "mouse", "actions": actions}
        self._send_page_command("input.performActions", actions=[mouse])

    def save_screenshot(self, path: Path) -> None:
        response = self._send_page_command("browsingContext.captureScreenshot", origin="document")
        path.write_bytes(base64.b64decode(response["data"]))

    def _send_page_command(self, method: str, **parameters: object) -> Any:
        return self._send_command(method, context=self._context, **parameters)

    def _send_command(self, method: str, **parameters: object) -> Any:
        command_id = next(self._command_ids)
        command = {"id": command_id, "method": method, "params": parameters}
        self._connection.send(json.dumps(command))
        while True:
            message = json.loads(self._connection.recv(_COMMAND_TIMEOUT))
            if message["type"] == "event" and message["params"]["level"] == "error":
                self.errors.append(message["params"]["text"])
            elif message.get("id") == command_id:
                assert message["type"] == "success", f"{method}: {message['message']}"
                return message["result"]


@contextmanager
def launch_firefox() -> Iterator[FirefoxPage]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [
            require_executable("firefox-esr"),
            "--headless",
            "--no-remote",
            "--profile",
            profile,
        ]
        # Firefox writes its log and caches under HOME.
        environment = os.environ | {"HOME": profile}
        with subprocess.Popen(
            [*command, "--remote-debugging-port=0"],
            env=environment,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        ) as process:
            try:
                path = Path(profile, "WebDriverBiDiServer.json")
                address = json.loads(
                    wait_until(lambda: path.exists() and path.read_text(), _COMMAND_TIMEOUT)
                )
                url = f"ws://{address['ws_host']}:{address['ws_port']}/session"
                with connect(url, proxy=None, max_size=None) as connection:
                    yield FirefoxPage(connection)
            finally:
                process.terminate()
