"""The private directory that holds one Unix socket for each watched process."""

import contextlib
import os
import re
import stat
from pathlib import Path
from typing import Final

ENVIRONMENT_VARIABLE: Final = "POOLWARDEN_WATCH_DIR"
# The version of the report format. The client rejects any other, since its keys may differ.
VERSION: Final = 3
_SOCKET_NAME: Final = re.compile(r"([1-9][0-9]{0,8})-[0-9a-f]{8}\.sock")


def location() -> Path:
    # TMPDIR and XDG_RUNTIME_DIR often differ between a service and its operator's shell.
    default = f"/tmp/poolwarden-{os.geteuid()}"
    return Path(os.environ.get(ENVIRONMENT_VARIABLE) or default).absolute()


def check_permissions(directory: Path, *, allow_any_owner: bool = False) -> None:
    status = directory.lstat()
    if not stat.S_ISDIR(status.st_mode):
        raise PermissionError(f"{directory} is not a directory")
    if status.st_uid != os.geteuid() and not allow_any_owner:
        raise PermissionError(f"{directory} belongs to another user")
    if status.st_mode & 0o077:
        raise PermissionError(f"{directory} is accessible to other users; its mode must be 700")


def generate_socket_name() -> str:
    """The random suffix separates containers that share the directory and have equal PIDs."""
    return f"{os.getpid()}-{os.urandom(4).hex()}.sock"


def list_sockets(directory: Path) -> dict[Path, int]:
    """Return each socket's path, with the PID of its process."""
    matches = ((path, _SOCKET_NAME.fullmatch(path.name)) for path in directory.iterdir())
    return {path: int(match[1]) for path, match in matches if match}


def process_exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


def remove_stale_sockets(directory: Path) -> None:
    """Remove the sockets of killed processes. A live agent recreates a removed socket."""
    for path, pid in list_sockets(directory).items():
        if not process_exists(pid):
            with contextlib.suppress(PermissionError):
                path.unlink(missing_ok=True)
