import os
import select
import socket
import stat
import subprocess
import sys

import pytest

from harness.waiting import wait_until
from poolwarden.connections import sockets
from poolwarden.connections.sockets import SocketHandle


@pytest.fixture
def connect():
    """Return a function that opens a loopback connection and returns both of its ends."""
    opened = []
    with socket.create_server(("127.0.0.1", 0)) as server:

        def open_pair():
            opened.extend([socket.create_connection(server.getsockname()), server.accept()[0]])
            return opened[-2:]

        yield open_pair
    for end in opened:
        end.close()


@pytest.fixture(params=["linux", "macos", "windows"])
def platform(request, monkeypatch):
    """Remove what macOS or Windows lacks."""

    real_fstat = os.fstat

    def fstat(fileno):
        if not stat.S_ISSOCK((status := real_fstat(fileno)).st_mode):
            return status
        if request.param == "windows":
            raise OSError("not a file descriptor")
        return os.stat_result([status.st_mode] + [0] * 9)

    if request.param != "linux":
        monkeypatch.setattr(sockets, "_SOCK_NONBLOCK", 0)
        monkeypatch.setattr(os, "fstat", fstat)
    if request.param == "windows":
        monkeypatch.delattr(select, "poll")


@pytest.mark.parametrize("among_threads", [False, True])
def test_poll_reports_unread_data(connect, platform, among_threads):
    client, peer = connect()
    handle = SocketHandle(client.fileno(), among_threads=among_threads)
    assert not handle.poll(0) and not handle.has_unread_data()
    peer.send(b"x")
    wait_until(lambda: handle.poll(0))
    assert handle.has_unread_data()


def test_abort_shuts_down_own_socket(connect, platform):
    client, peer = connect()
    SocketHandle(client.fileno(), among_threads=True).abort_connection()
    peer.settimeout(10)
    assert peer.recv(1) == b""


def test_abort_ignores_reused_descriptor(connect, platform):
    (client, _), (other, other_peer) = connect(), connect()
    handle = SocketHandle(client.fileno(), among_threads=True)
    os.dup2(other.fileno(), client.fileno())
    handle.abort_connection()
    other.send(b"x")
    assert other_peer.recv(1) == b"x"


def test_inspection_keeps_blocking_mode_under_default_timeout(connect, platform):
    client, _ = connect()
    socket.setdefaulttimeout(5)
    try:
        SocketHandle(client.fileno(), among_threads=True).measure_silence()
    finally:
        socket.setdefaulttimeout(None)
    assert os.get_blocking(client.fileno())


def test_module_works_without_poll_or_libc():
    program = """
import ctypes, select, socket
del select.poll
def fail(name): raise TypeError("expected str, not NoneType")
ctypes.PyDLL = fail
from poolwarden.connections.sockets import SocketHandle
client, peer = socket.socketpair()
handle = SocketHandle(client.fileno(), among_threads=True)
assert not handle.poll(0)
peer.send(b"x")
assert handle.poll(0)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
