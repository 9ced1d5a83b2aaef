"""A TCP relay on loopback that fails as networks do.

    with Relay(postgres.port) as relay:
        pool = Pool(relay.route(url))
        relay.stall_existing()

A stalled connection still acknowledges every packet, as a load balancer does, so TCP keepalive
cannot see the fault. It forwards nothing, not even a close by either side.
"""

import asyncio
import socket
import threading
from contextlib import suppress
from typing import Self

from harness.server import HOST, replace_address, reserve_port


class Link:
    """One client connection and its connection to the server."""

    def __init__(self, client: asyncio.StreamWriter) -> None:
        self.writers = [client]
        self.forwarding = asyncio.Event()
        self.client_sent_last = False
        self.is_client_closed = False
        self.task = asyncio.current_task()


class Relay:
    """Forwards `.port` to `target` from a thread of its own. Every method is safe to call anywhere.

    `connect_delay` delays each new connection, and `latency` each chunk of a reply, by that
    many seconds. The counters only grow: `accepted` (connections), `round_trips` (changes of
    direction to the client sending), `bytes_sent` (by clients) and `bytes_received`.
    """

    def __init__(self, target: int, *, host: str = HOST, port: int = 0) -> None:
        self.target = target
        self.host = host
        self.connect_delay = 0.0
        self.latency = 0.0
        self.accepted = 0
        self.round_trips = 0
        self.bytes_sent = 0
        self.bytes_received = 0
        self.port, self._port_holder = reserve_port(host, port)
        self._links: set[Link] = set()
        self._stall_new = False
        self._listener: asyncio.Server | None = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="relay", daemon=True)
        self._thread.start()
        self.resume()

    @property
    def open_count(self) -> int:
        """Connections that their clients have not closed."""
        return sum(not link.is_client_closed for link in list(self._links))

    def route(self, url: str) -> str:
        """The same URL, through this relay."""
        return replace_address(url, self.host, self.port)

    def stall(self) -> None:
        """Stop forwarding on every connection, including new ones."""
        self._run(self._stall(include_new=True))

    def stall_existing(self) -> None:
        """Stop forwarding on existing connections; new ones work."""
        self._run(self._stall(include_new=False))

    def drop(self) -> None:
        """Close both sides of every connection."""
        self._run(self._drop())

    def refuse(self) -> None:
        """Refuse new connections, as a port with no server does."""
        self._run(self._refuse())

    def resume(self) -> None:
        """Undo stalling and refusing, and deliver what was held back."""
        self._run(self._resume())

    def redirect(self, target: int) -> None:
        """Send new connections to another port; existing ones stay where they are."""
        self.target = target

    def close(self) -> None:
        if self._loop.is_closed():
            return
        self.refuse()
        self.drop()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._port_holder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info) -> None:
        self.close()

    def _run(self, coroutine) -> None:
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(30)

    async def _stall(self, *, include_new: bool) -> None:
        self._stall_new = include_new
        for link in self._links:
            link.forwarding.clear()

    async def _drop(self) -> None:
        tasks = [link.task for link in self._links]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.sleep(0)  # transports close their sockets in the next loop iteration

    async def _refuse(self) -> None:
        if (listener := self._listener) is not None:
            self._listener = None
            self._loop.remove_reader(listener.sockets[0].fileno())
            await asyncio.sleep(0)  # asyncio fails on a connection accepted just before a close
            listener.close()

    async def _resume(self) -> None:
        self._stall_new = False
        for link in self._links:
            link.forwarding.set()
        if self._listener is None:
            self._listener = await asyncio.start_server(
                self._serve, self.host, self.port, family=socket.AF_INET, backlog=1024
            )

    async def _serve(self, from_client, to_client) -> None:
        self.accepted += 1
        link = Link(to_client)
        self._links.add(link)
        if not self._stall_new:
            link.forwarding.set()
        upstream: asyncio.Queue[bytes] = asyncio.Queue()
        downstream: asyncio.Queue[bytes] = asyncio.Queue()
        try:
            async with asyncio.TaskGroup() as pumps:
                pumps.create_task(self._read(link, from_client, upstream, is_client=True))
                await asyncio.sleep(self.connect_delay)
                await link.forwarding.wait()
                from_server, to_server = await asyncio.open_connection(HOST, self.target)
                link.writers.append(to_server)
                pumps.create_task(self._read(link, from_server, downstream, is_client=False))
                pumps.create_task(self._write(link, upstream, to_server, is_reply=False))
                pumps.create_task(self._write(link, downstream, to_client, is_reply=True))
        except* OSError, asyncio.CancelledError:
            pass
        finally:
            self._links.discard(link)
            for writer in link.writers:
                writer.close()

    async def _read(self, link: Link, source, queue, *, is_client: bool) -> None:
        with suppress(OSError):
            while data := await source.read(65536):
                if is_client:
                    self.round_trips += not link.client_sent_last
                    self.bytes_sent += len(data)
                else:
                    self.bytes_received += len(data)
                link.client_sent_last = is_client
                queue.put_nowait(data)
        link.is_client_closed |= is_client
        queue.put_nowait(b"")

    async def _write(self, link: Link, queue, sink, *, is_reply: bool) -> None:
        while True:
            data = await queue.get()
            if is_reply and self.latency:
                await asyncio.sleep(self.latency)
            await link.forwarding.wait()
            if not data:
                raise ConnectionResetError  # ends the whole link
            sink.write(data)
            await sink.drain()
