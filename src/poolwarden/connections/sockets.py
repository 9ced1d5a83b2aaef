"""The socket under a driver's connection."""

import _socket  # the C module, which gevent does not patch
import contextlib
import ctypes
import functools
import math
import os
import select
import struct
import sys
from collections.abc import Callable, Iterator
from typing import Any, Final, NamedTuple

# `select.poll` releases the GIL, and among busy threads reacquiring it takes far longer than the
# query does (benchmark: 64 threads). Through PyDLL the same system call keeps it.
try:
    _libc_poll: Any = ctypes.PyDLL(None).poll
except AttributeError, OSError, TypeError:  # Windows
    _libc_poll = None
# tcpi_retransmits, tcpi_last_data_sent and tcpi_last_data_recv in Linux's `struct tcp_info`.
_TCP_INFO: Final = struct.Struct("=2xB41xI4xI")
# With this flag, wrapping a descriptor does not apply `socket.setdefaulttimeout` to it.
_SOCK_NONBLOCK: Final[int] = getattr(_socket, "SOCK_NONBLOCK", 0)


class Silence(NamedTuple):
    """Seconds since a socket last transferred data in each direction."""

    since_sent: float
    since_received: float


class SocketHandle:
    """The driver may close its socket at any time, and another file may then get the descriptor.

    Each operation that changes the socket therefore runs on a duplicate, after checking that the
    duplicate has the original's identity.
    """

    def __init__(self, fileno: int, *, among_threads: bool) -> None:
        self._fileno = fileno
        self._identity = _read_identity(fileno)
        # Called with a timeout of 0. The result is true if the socket is readable or has failed.
        self.poll = _create_poll(fileno, keep_gil=among_threads)

    def abort_connection(self) -> None:
        """Wake every call that is blocked on the socket, with an error."""
        with contextlib.suppress(OSError), self._open_verified() as duplicate:
            duplicate.shutdown(_socket.SHUT_RDWR)

    def redirect_to_devnull(self) -> None:
        """Point this process's descriptor at the null device. The parent's stays connected."""
        with contextlib.suppress(OSError), self._open_verified(), open(os.devnull, "r+b") as null:
            os.dup2(null.fileno(), self._fileno, inheritable=False)

    def has_unread_data(self) -> bool:
        with contextlib.suppress(OSError), self._open_verified() as duplicate:
            # Not `self.poll`: a `select.poll` object raises if two threads use it at once.
            return bool(_create_poll(duplicate.fileno(), keep_gil=True)(0))
        return False

    def measure_silence(self) -> Silence | None:
        """Return None unless this is a TCP socket on Linux."""
        if sys.platform == "linux":
            with contextlib.suppress(OSError), self._open_verified() as duplicate:
                info = duplicate.getsockopt(_socket.IPPROTO_TCP, _socket.TCP_INFO, _TCP_INFO.size)
                retransmit_count, sent_ms, received_ms = _TCP_INFO.unpack(info)
                # A retransmission resets `sent_ms`, although the peer has acknowledged nothing.
                return Silence(math.inf if retransmit_count else sent_ms / 1000, received_ms / 1000)
        return None

    @contextlib.contextmanager
    def _open_verified(self) -> Iterator[_socket.socket]:
        with _open_duplicate(self._fileno) as duplicate:
            if self._identity is None or _read_identity(duplicate.fileno()) != self._identity:
                raise OSError(f"descriptor {self._fileno} is no longer the driver's socket")
            yield duplicate


def _create_poll(fileno: int, *, keep_gil: bool) -> Callable[[int], object]:
    if not hasattr(select, "poll"):
        return functools.partial(_select_readable, fileno)
    if keep_gil and _libc_poll is not None:
        pollfd = ctypes.create_string_buffer(struct.pack("ihh", fileno, select.POLLIN, 0))
        return functools.partial(_libc_poll, ctypes.byref(pollfd), 1)
    poller = select.poll()  # cheaper than a ctypes call (benchmark: select)
    poller.register(fileno, select.POLLIN)
    return poller.poll


def _select_readable(fileno: int, timeout: int) -> bool:
    try:
        return bool(select.select([fileno], [], [], timeout)[0])
    except OSError, ValueError:  # the socket is closed; `poll` reports that as an event
        return True


def _read_identity(fileno: int) -> object:
    """Return a value that differs for any other open socket, or None if there is no such value."""
    with contextlib.suppress(OSError):  # on Windows a socket is not a file descriptor
        if (status := os.fstat(fileno)).st_ino:
            return status.st_dev, status.st_ino
    # macOS gives a TCP socket no inode. No two live connections have the same pair of addresses.
    with contextlib.suppress(OSError), _open_duplicate(fileno) as duplicate:
        if local_address := duplicate.getsockname():
            return local_address, duplicate.getpeername()
    return None


@contextlib.contextmanager
def _open_duplicate(fileno: int) -> Iterator[_socket.socket]:
    """The duplicate shares the original's blocking mode, which must not change."""
    duplicate_fileno = _socket.dup(fileno)
    try:
        restore_blocking = not _SOCK_NONBLOCK and os.name == "posix" and os.get_blocking(fileno)
        socket_type = _socket.SOCK_STREAM | _SOCK_NONBLOCK
        duplicate = _socket.socket(type=socket_type, fileno=duplicate_fileno)
    except OSError:
        _socket.close(duplicate_fileno)
        raise
    with contextlib.closing(duplicate):
        if restore_blocking:
            os.set_blocking(duplicate_fileno, True)
        yield duplicate
