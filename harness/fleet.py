"""Application processes with a pool each, and the server's own count of their connections.

with Fleet() as fleet, SessionMonitor(server, database) as monitor:
    workers = fleet.start_workers(30, partial(Pool, url, budget=80))
    start_load(workers, threads=20, sql="SELECT pg_sleep(0.1)")
    requests = stop_load(workers)
"""

import ctypes
import multiprocessing
import os
import signal
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import NamedTuple, Self

import psycopg

from harness.postgres import Postgres

_CONTEXT = multiprocessing.get_context("forkserver")
_PRELOADED = [
    "harness.fleet",
    "poolwarden.drivers.postgresql.psycopg",
    "poolwarden.connections.sockets",
]
_RETRY_DELAY = 0.05
_RESPONSE_TIMEOUT = 90
_SO_ATTACH_FILTER, _BPF_RETURN = 26, 6


class Request(NamedTuple):
    """Times are `monotonic()`, which all processes share."""

    started_at: float
    ended_at: float
    error: str | None


def _drop_packets_and_stop(*_) -> None:
    # A socket filter drops packets before TCP sees them, so that none is even acknowledged.
    accept_nothing = ctypes.create_string_buffer(struct.pack("HBBI", _BPF_RETURN, 0, 0, 0))
    program = struct.pack("HP", 1, ctypes.addressof(accept_nothing))
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError), socket.fromfd(fd, socket.AF_INET, socket.SOCK_STREAM) as sock:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 0)  # fails unless TCP
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 0)
            sock.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)
    os.kill(os.getpid(), signal.SIGSTOP)


def _run_worker(pipe, create_pool: Callable) -> None:
    """Send requests in a closed loop from each start message to its stop. Exits at EOF."""
    os.setsid()  # Linux shares the CPU out by session, and each of the server's backends has one
    signal.signal(signal.SIGUSR1, _drop_packets_and_stop)
    pool = None
    pipe.send("ready")
    with suppress(EOFError):
        while True:
            threads, sql, start_at = pipe.recv()
            time.sleep(max(start_at - monotonic(), 0))
            pool = pool or create_pool()
            requests, stop_requested = [], threading.Event()
            request_threads = [
                threading.Thread(
                    target=_send_requests, args=(pool, sql, requests, stop_requested), daemon=True
                )
                for _ in range(threads)
            ]
            for thread in request_threads:
                thread.start()
            pipe.recv()
            stop_requested.set()
            for thread in request_threads:
                thread.join()
            pipe.send(requests)


def _send_requests(
    pool, sql: str, requests: list[Request], stop_requested: threading.Event
) -> None:
    while True:
        started_at = monotonic()
        try:
            pool.execute(sql)
        except Exception as error:
            requests.append(Request(started_at, monotonic(), f"{type(error).__name__}: {error}"))
            stop_requested.wait(_RETRY_DELAY)
        else:
            requests.append(Request(started_at, monotonic(), None))
        if stop_requested.is_set():
            return


class Worker:
    def __init__(self, create_pool: Callable) -> None:
        self.pipe, child_pipe = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(
            target=_run_worker, args=(child_pipe, create_pool), daemon=True
        )
        self._process.start()
        self.pid = self._process.pid
        child_pipe.close()

    def receive_message(self):
        if not self.pipe.poll(_RESPONSE_TIMEOUT):
            raise TimeoutError(f"process {self.pid} sent nothing for {_RESPONSE_TIMEOUT} s")
        return self.pipe.recv()

    def simulate_power_loss(self) -> None:
        """Stop the process and drop its packets, without closing any socket. Linux only."""
        os.kill(self.pid, signal.SIGUSR1)

    def kill(self) -> None:
        self._process.kill()
        self._process.join()
        self.pipe.close()


def start_load(workers: Sequence[Worker], *, threads: int, sql: str) -> float:
    """Start all `workers` at one time, and return it. A worker's first load creates its pool."""
    start_at = monotonic() + 0.05
    for worker in workers:
        worker.pipe.send((threads, sql, start_at))
    return start_at


def stop_load(workers: Sequence[Worker]) -> list[list[Request]]:
    """Return each worker's requests since `start_load`, at least one a thread. Pools stay open."""
    for worker in workers:
        worker.pipe.send("stop")
    return [worker.receive_message() for worker in workers]


class Fleet:
    def __init__(self) -> None:
        _CONTEXT.set_forkserver_preload(_PRELOADED)
        self._workers: list[Worker] = []

    def start_workers(self, count: int, create_pool: Callable) -> list[Worker]:
        """`create_pool` is picklable, and returns an object with `execute(sql)`."""
        workers = [Worker(create_pool) for _ in range(count)]
        self._workers += workers
        for worker in workers:
            worker.receive_message()
        return workers

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info) -> None:
        for worker in self._workers:
            worker.kill()


class SessionMonitor:
    """Counts a database's sessions every 10 ms, and logs in as an administrator every 100 ms."""

    def __init__(self, server: Postgres, database: str, administrator: str = "postgres") -> None:
        self.session_counts: list[int] = []
        self.login_count = self.refused_login_count = 0
        self._login, self._database = server.url(user=administrator), database
        self._conn = server.connect()
        self._done = threading.Event()
        self._threads = [
            threading.Thread(target=job) for job in (self._sample_sessions, self._attempt_logins)
        ]

    def count_sessions(self, condition: str = "true") -> dict[str, int]:
        """Return the current session counts, by application name."""
        query = (
            "SELECT application_name, count(*) FROM pg_stat_activity WHERE datname = %s "
            f"AND backend_type = 'client backend' AND {condition} GROUP BY 1"
        )
        return dict(self._conn.execute(query, [self._database]).fetchall())

    def format_refusals(self) -> str:
        return f"{self.refused_login_count} of {self.refused_login_count + self.login_count}"

    def _sample_sessions(self) -> None:
        while not self._done.wait(0.01):
            self.session_counts.append(sum(self.count_sessions().values()))

    def _attempt_logins(self) -> None:
        while not self._done.wait(0.1):
            try:
                psycopg.connect(self._login, connect_timeout=10).close()
                self.login_count += 1
            except psycopg.OperationalError:
                self.refused_login_count += 1

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *exc_info) -> None:
        self._done.set()
        for thread in self._threads:
            thread.join()
        self._conn.close()
