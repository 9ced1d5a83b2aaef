"""Starts each application in its real server, and sends it requests."""

import asyncio
import contextlib
import sys
from pathlib import Path

from celery import Celery
from kombu.transport.sqlalchemy import Transport
from websockets.asyncio.client import connect
from websockets.exceptions import WebSocketException

from harness.server import HOST, Server
from harness.web import Gunicorn, Uvicorn

ROOT = Path(__file__).resolve().parents[3]
PACKAGE = "benchmarks.incidents.applications"
PATH_VALUE = "secret-4711"  # in every path and task's arguments, and never in a report
THREAD_COUNT = "200"


def configure_broker(app, url):
    """Use a table in PostgreSQL as the queue, through connections outside the pool under test."""
    Transport.polling_interval = 0.02  # as a transport option, it would reach create_engine
    app.conf.update(
        broker_url=url.replace("postgresql", "sqla+postgresql", 1),
        worker_prefetch_multiplier=0,
        worker_enable_remote_control=False,
    )


class HttpClient:
    port: int

    async def send_request(self, name, seconds):
        target = f"/shops/{PATH_VALUE}/{name}?seconds={seconds}"
        with contextlib.suppress(OSError, WebSocketException):
            if name == "socket":
                async with connect(f"ws://{HOST}:{self.port}{target}", proxy=None) as socket:
                    await socket.wait_closed()
                return
            reader, writer = await asyncio.open_connection(HOST, self.port)
            with contextlib.closing(writer):
                writer.write(f"GET {target} HTTP/1.0\r\nHost: shop\r\n\r\n".encode())
                await reader.read()


class UvicornServer(HttpClient, Uvicorn):
    pass


class GunicornServer(HttpClient, Gunicorn):
    pass


class CeleryWorker(Server):
    def __init__(self, app, **environment):
        super().__init__()
        self._account = {}  # the current user can read the project
        self.app, self.environment = app, environment
        self._directory = environment["STATE_DIRECTORY"]
        self._client = Celery(set_as_current=False)
        configure_broker(self._client, environment["QUEUE_DATABASE_URL"])

    def build_command(self):
        variables = [f"{name}={value}" for name, value in self.environment.items()]
        return [
            *("env", *variables, sys.executable, "-m", "celery", "--workdir", ROOT),
            *("-A", self.app, "worker", "--pool", "threads", "--concurrency", THREAD_COUNT),
            *("--loglevel", "INFO", "--without-mingle", "--without-gossip", "--without-heartbeat"),
        ]

    def is_ready(self):
        return " ready." in self.log.read_text()

    async def send_request(self, name, seconds):
        result = self._client.send_task(f"shop.{name}", [PATH_VALUE, seconds], ignore_result=True)
        while not (self._directory / result.id).exists():
            await asyncio.sleep(0.02)


def create_server(application, **environment):
    target, threads = f"{PACKAGE}.{application.target}", ("--threads", THREAD_COUNT)
    match application.server:
        case "uvicorn":
            return UvicornServer(target, ROOT, **environment)
        case "gunicorn":
            return GunicornServer(target, ROOT, *threads, **environment)
    return CeleryWorker(target, **environment)
