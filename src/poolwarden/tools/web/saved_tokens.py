"""Keeps the port and token of `watch --web` across restarts, so that an open page reconnects.

Each port has its own token. A page sends its signature to whatever listens on its port, so a
shared token would let another user's listener relay a challenge from a different port.
"""

import os
import secrets
import tempfile
from pathlib import Path

from poolwarden.watch import socket_directory


class TokenStore:
    def __init__(self) -> None:
        """Raise OSError if the directory cannot be created, or other users can access it."""
        self._directory = Path(tempfile.gettempdir(), f"poolwarden-web-{os.geteuid()}")
        self._directory.mkdir(mode=0o700, exist_ok=True)
        socket_directory.check_permissions(self._directory)

    def list_assigned_ports(self) -> list[int]:
        """Return the ports that earlier runs got from the system, most recently used first."""
        paths = [path for path in self._directory.glob("*.assigned") if path.stem.isdecimal()]
        return [int(path.stem) for path in sorted(paths, key=lambda path: -path.stat().st_mtime_ns)]

    def record_assigned_port(self, port: int) -> None:
        (self._directory / f"{port}.assigned").touch()

    def get_or_create_token(self, port: int) -> str:
        """The caller must have bound `port`, which excludes concurrent writers."""
        path = self._directory / f"{port}.token"
        path.touch(mode=0o600)
        if not (token := path.read_text().strip()):
            path.write_text(token := secrets.token_urlsafe(24))
        return token
