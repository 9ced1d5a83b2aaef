"""A relay that holds the server's replies, so that a test decides how many round trips happen."""

import asyncio

from harness.relay import Relay
from harness.waiting import await_until

READY_FOR_QUERY = b"Z\0\0\0\5"


async def _process_arrived_events():
    for _ in range(10):  # a disconnection passes through several callbacks and tasks
        await asyncio.sleep(0)


class GatedRelay(Relay):
    def __init__(self, target):
        self.is_holding = False
        self.substitution = None  # (old, new), for the next request that contains `old`
        self.reply_byte_limit = None  # the link is cut after this many more bytes of replies
        self.is_fragmenting = False  # replies are delivered in pieces of 7 bytes
        self.requests = b""
        self.disconnect_count = 0
        self._held = []
        self._is_answered = True
        super().__init__(target)

    @property
    def held_reply_count(self):
        return b"".join(data for _, data in self._held).count(READY_FOR_QUERY)

    def release_replies(self, *, keep_holding=True):
        async def release():
            held, self._held, self.is_holding = self._held, [], keep_holding
            for sink, data in held:
                sink.write(data)

        self._run(release())

    async def drain_replies(self):
        """Wait until the reply to an unawaited ROLLBACK has been delivered."""

        def is_delivered():
            since_last_read = self.requests[-60:].rpartition(b"SELECT")[2]
            return b"ROLLBACK" in since_last_read and self._is_answered

        await await_until(is_delivered)

    async def run_in_flights(self, operation, *reply_counts):
        """Await `operation`, which gets one delivery for each of `reply_counts` and no other."""
        self.is_holding = True
        task, disconnect_count = asyncio.ensure_future(operation), self.disconnect_count
        try:
            for count in reply_counts:
                await await_until(lambda count=count: self.held_reply_count >= count or task.done())
                assert not task.done(), task.result()
                self.release_replies()
            await await_until(task.done)
            # A pool that waited for a further reply would time out and close the connection.
            self._run(_process_arrived_events())
            assert self.disconnect_count == disconnect_count
        except BaseException:
            self.release_replies(keep_holding=False)
            raise
        return task.result()

    async def _write(self, link, queue, sink, *, is_reply):
        while data := await queue.get():
            if not is_reply:
                self._is_answered = False
                self.requests += data
                if self.substitution and self.substitution[0] in data:
                    data, self.substitution = data.replace(*self.substitution, 1), None
            elif self.is_holding:
                self._held.append((sink, data))
                continue
            elif (limit := self.reply_byte_limit) is not None:
                self.reply_byte_limit = limit - len(data) if limit > len(data) else None
                if self.reply_byte_limit is None:
                    sink.write(data[:limit])
                    break
            elif self.is_fragmenting:
                while len(data) > 7:
                    sink.write(data[:7])
                    data = data[7:]
                    await asyncio.sleep(0.0001)
            sink.write(data)
            self._is_answered |= is_reply and data[-6:-1] == READY_FOR_QUERY
            await sink.drain()
        self.disconnect_count += not is_reply
        raise ConnectionResetError
