"""Commands that have been sent, and whose replies are read later. Each reply is one OK packet.

MySQL runs a command even if the one before it failed. So a command is sent ahead of these replies
only if it can have no effect, and the connection is closed before its result is read if one failed.
"""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Final

from poolwarden.connections.coroutines import maybe_await, run_sync
from poolwarden.drivers.mysql import shared_internals

_OK_HEADER: Final = b"\0"
_SERVER_LOST: Final = 2013


def build_packets(commands: Sequence[bytes]) -> bytes:
    # A packet header is a 3-byte length and a sequence number, which is 0 for a command.
    return b"".join(len(command).to_bytes(3, "little") + b"\0" + command for command in commands)


class PendingReplies:
    def __init__(
        self,
        raw: Any,
        internals: ModuleType,
        can_overlap: Callable[[int, Any], bool],
        *,
        is_async: bool,
    ) -> None:
        self._raw, self._internals, self._can_overlap = raw, internals, can_overlap
        self._hook = self._send_after_replies if is_async else self._send_after_replies_blocking
        self._has_failed = False
        self.count = 0

    def send(self, commands: Sequence[bytes]) -> None:
        self.count += len(commands)
        shared_internals.set_command_hook(self._raw, self._hook)
        self._internals.write_packets(self._raw, build_packets(commands))

    def read_arrived(self) -> bool:
        """Read the replies that need no waiting. Return False if the connection is unusable."""
        if self._has_failed:
            return False
        self._has_failed = True  # if this is interrupted, `count` is wrong
        while self.count and (header := self._internals.take_arrived_packet(self._raw)) is not None:
            if header != _OK_HEADER:
                return False
            self.count -= 1
        self._has_failed = False
        if not self.count:
            self.discard()
        return True

    async def read_all(self) -> None:
        """Wait for the replies. If one is not OK, close the connection and raise."""
        if not self.count:
            return
        raw, internals = self._raw, self._internals
        is_valid = False
        try:
            while self.count and not self._has_failed:
                self._has_failed = not await maybe_await(internals.read_ok_reply(raw))
                self.count -= 1
            is_valid = not self._has_failed
        except Exception as error:
            # Its text may quote `init_command`, and its number is not about the caller's statement.
            self._has_failed = True
            if isinstance(error.__context__, TimeoutError):
                raise
        finally:
            self.discard()
            if not is_valid:
                internals.close_socket(raw)
        if not is_valid:
            message = "Lost connection: its previous rollback or session reset was not confirmed"
            raise internals.OperationalError(_SERVER_LOST, message)

    def discard(self) -> None:
        self.count = 0
        shared_internals.set_command_hook(self._raw, None)

    async def _send_after_replies(self, command: int, payload: Any) -> None:
        raw = self._raw
        if not self._has_failed and self._can_overlap(command, payload):
            await maybe_await(shared_internals.send_command(raw, command, payload))
            await self.read_all()
            shared_internals.expect_response(raw)
        else:
            await self.read_all()
            await maybe_await(shared_internals.send_command(raw, command, payload))

    def _send_after_replies_blocking(self, command: int, payload: Any) -> None:
        run_sync(self._send_after_replies(command, payload))
