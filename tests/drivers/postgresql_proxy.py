"""A relay that changes PostgreSQL's messages, as managed services are documented to."""

import struct
from urllib.parse import urlsplit

from harness.relay import Relay

CANCEL_REQUEST = struct.pack("!ii", 16, 80877102)
BACKEND_KEY = b"K" + struct.pack("!i", 12)


class PostgresqlProxy(Relay):
    """Records the clients' bytes in `sent`, then applies `replacements` of equal length."""

    def __init__(self, target):
        self.replacements, self.sent = {}, bytearray()
        self.announced_pid = None  # replaces the server's
        self.refusal = None  # (SQLSTATE, message), sent to each new client
        self.cancel_count = 0
        super().__init__(target)

    def route(self, url):
        return super().route(url) + ("&" if urlsplit(url).query else "?") + "sslmode=disable"

    async def _serve(self, from_client, to_client):
        if self.refusal is None:
            return await super()._serve(from_client, to_client)
        self.accepted += 1
        await from_client.read(65536)
        fields = "SFATAL\0VFATAL\0C{}\0M{}\0\0".format(*self.refusal).encode()
        to_client.write(b"E" + struct.pack("!i", len(fields) + 4) + fields)
        return to_client.close()

    async def _read(self, link, source, queue, *, is_client):
        rewrite = self._rewrite_request if is_client else self._rewrite_reply
        put = queue.put_nowait
        queue.put_nowait = lambda data: put(rewrite(data))
        await super()._read(link, source, queue, is_client=is_client)

    def _rewrite_request(self, data):
        if data.startswith(CANCEL_REQUEST):
            self.cancel_count += 1
            return b""  # closes the link without forwarding the request
        self.sent += data
        for old, new in self.replacements.items():
            data = data.replace(old, new)
        return data

    def _rewrite_reply(self, data):
        before, key, after = data.partition(BACKEND_KEY)
        if not key or self.announced_pid is None:
            return data
        return before + key + struct.pack("!i", self.announced_pid) + after[4:]
