"""A loopback TCP proxy that delays each reply, as a network between availability zones does.

    with LatencyProxy(postgres.port) as proxy:
        pool = Pool(proxy.route(url))

It runs in its own process, so it never competes for the measured program's GIL. The delay applies
to each chunk from the time at which it was read, so replies in flight overlap and bandwidth is not
limited. `harness.relay` injects faults instead, and counts round trips.
"""

import select
import socket
import subprocess
import sys
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Final, Self

from harness.server import HOST, replace_address

DEFAULT_DELAY: Final = 0.001
_CHUNK_SIZE: Final = 256 * 1024
_END_OF_STREAM: Final = b""


class LatencyProxy:
    """Forwards `.port` to `target_port`, and delays the server's bytes by `delay` seconds."""

    def __init__(self, target_port: int, delay: float = DEFAULT_DELAY) -> None:
        with socket.create_server((HOST, 0), backlog=1024) as listener:
            self.port: int = listener.getsockname()[1]
            arguments = map(str, (listener.fileno(), target_port, delay))
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, *arguments],
                cwd=Path(__file__).parent.parent,
                stdin=subprocess.PIPE,  # closes however this process ends, which stops the proxy
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )

    def route(self, url: str) -> str:
        """Return `url` with this proxy's address."""
        return replace_address(url, HOST, self.port)

    def close(self) -> None:
        self._process.communicate(timeout=30)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class _Forwarder:
    """The proxy's event loop. It uses select(), since epoll rounds a timeout up to 1 ms."""

    def __init__(self, listener: socket.socket, target_port: int, delay: float) -> None:
        self._listener = listener
        self._target_port = target_port
        self._delay = delay
        self._peers: dict[socket.socket, socket.socket] = {}  # by source, until it sends EOF
        self._clients: set[socket.socket] = set()
        self._delayed: deque[tuple[float, socket.socket, bytes]] = deque()
        self._unsent: dict[socket.socket, deque[bytes]] = {}

    def run(self) -> None:
        """Forward until standard input closes."""
        while True:
            timeout = max(0, self._delayed[0][0] - time.monotonic()) if self._delayed else None
            readable, writable, _ = select.select(
                [sys.stdin, self._listener, *self._peers], list(self._unsent), [], timeout
            )
            for source in readable:
                if source is sys.stdin:
                    return
                if source is self._listener:
                    self._accept_client()
                elif source in self._peers:
                    self._read_chunk(source)
            for destination in writable:
                self._flush_chunks(destination)
            while self._delayed and self._delayed[0][0] <= time.monotonic():
                self._send_chunk(*self._delayed.popleft()[1:])

    def _accept_client(self) -> None:
        client, _ = self._listener.accept()
        try:
            server = socket.create_connection((HOST, self._target_port))
        except OSError:
            client.close()
            return
        for endpoint in (client, server):
            endpoint.setblocking(False)
            endpoint.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._peers |= {client: server, server: client}
        self._clients.add(client)

    def _read_chunk(self, source: socket.socket) -> None:
        read_at, destination, chunk = time.monotonic(), self._peers[source], _END_OF_STREAM
        with suppress(ConnectionError):
            chunk = source.recv(_CHUNK_SIZE)
        is_request = source in self._clients
        if not chunk:
            # A socket closes with its last reference, once both directions have ended.
            del self._peers[source]
            self._clients.discard(source)
        if is_request:
            self._send_chunk(destination, chunk)
        else:
            self._delayed.append((read_at + self._delay, destination, chunk))

    def _send_chunk(self, destination: socket.socket, chunk: bytes) -> None:
        self._unsent.setdefault(destination, deque()).append(chunk)
        self._flush_chunks(destination)

    def _flush_chunks(self, destination: socket.socket) -> None:
        chunks = self._unsent.pop(destination, deque())
        try:
            while chunks:
                if not chunks[0]:
                    destination.shutdown(socket.SHUT_WR)
                elif remainder := chunks[0][destination.send(chunks[0]) :]:
                    chunks[0] = remainder
                    continue
                chunks.popleft()
        except BlockingIOError:
            self._unsent[destination] = chunks
        except OSError:
            pass  # the destination has closed; reading from it ends the other direction


def main() -> None:
    descriptor, target_port, delay = sys.argv[1:]
    with suppress(OSError):  # Linux otherwise lets each timeout run 50 µs late
        Path("/proc/self/timerslack_ns").write_text("1")
    _Forwarder(socket.socket(fileno=int(descriptor)), int(target_port), float(delay)).run()


if __name__ == "__main__":
    main()
