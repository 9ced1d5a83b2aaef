"""An application under a real web server, on a loopback port.

with Gunicorn("app:app", EXAMPLES / "flask", "--preload", DATABASE_URL=url) as server:
    assert server.get("/orders/1").json()["id"] == 1
    server.wait_for_log("leak")
"""

import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2 as httpx

from harness.server import HOST, Server

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"


class WebServer(Server):
    """Serves `app` from `directory`. Keyword arguments are environment variables."""

    def __init__(self, app: str, directory: Path, *options: str, **environment: object) -> None:
        super().__init__()
        self._account = {}  # it runs as the current user, who can read the project
        self.app, self.app_directory, self.options = app, directory, options
        self.environment = {"PYTHONUNBUFFERED": 1, "PYTHONDONTWRITEBYTECODE": 1} | environment
        self.url = f"http://{HOST}:{self.port}"
        self.client = httpx.Client(
            base_url=self.url,
            timeout=60,
            trust_env=False,
            # A connection for each request, so that requests spread over the workers.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )

    def build_arguments(self) -> list:
        """Return the arguments that follow `python -m`."""
        raise NotImplementedError

    def build_command(self) -> list:
        variables = [f"{name}={value}" for name, value in self.environment.items()]
        return [
            "env",
            *variables,
            sys.executable,
            "-m",
            *self.build_arguments(),
            *self.options,
            self.app,
        ]

    def is_ready(self) -> bool:
        try:
            self.client.get("/is-the-application-loaded")
        except httpx.TransportError:
            return False
        return True

    def get(self, path: str, **options) -> httpx.Response:
        return self.client.get(path, **options)

    def post(self, path: str, **options) -> httpx.Response:
        return self.client.post(path, **options)

    def send_concurrently(
        self, count: int, method: str, path: str, **options
    ) -> list[httpx.Response]:
        """Send `count` identical requests concurrently, and return their responses."""
        with ThreadPoolExecutor(count) as threads:
            sent = [
                threads.submit(self.client.request, method, path, **options) for _ in range(count)
            ]
        return [request.result() for request in sent]

    def wait_for_log(self, text: str, timeout: float = 20) -> str:
        """Return the server's output, once it includes `text`."""
        deadline = time.monotonic() + timeout
        while text not in (log := self.log.read_text()):
            if time.monotonic() > deadline:
                raise AssertionError(f"the server never printed {text!r}:\n{log}")
            time.sleep(0.02)
        return log

    def close(self) -> None:
        self.client.close()
        super().close()


class Uvicorn(WebServer):
    """One process. It has no workers that SIGKILL would leave behind."""

    def build_arguments(self) -> list:
        address = ["--host", HOST, "--port", str(self.port)]
        return ["uvicorn", *address, "--app-dir", self.app_directory, "--no-access-log"]


class Gunicorn(WebServer):
    kill_signal = signal.SIGQUIT  # unlike SIGKILL, this also ends the workers

    def build_arguments(self) -> list:
        return [
            *("gunicorn", "--bind", f"{HOST}:{self.port}", "--chdir", self.app_directory),
            *("--graceful-timeout", "2", "--no-control-socket"),
        ]
