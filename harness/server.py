"""What every throwaway server shares: a directory, a port, and a process that ends with ours."""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Self
from urllib.parse import quote, urlencode, urlsplit

HOST = "127.0.0.1"

# Reads the server's current pid from a pipe. The pipe closes however we die, SIGKILL included.
WATCHDOG = """
while read -r line; do pid=$line; done
if [ -n "$pid" ]; then kill -"$1" "$pid"; sleep 1; fi
rm -rf "$2"
"""


def reserve_port(host: str = HOST, port: int = 0) -> tuple[int, socket.socket]:
    """A free port, and the socket that reserves it while its server is down."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, port))
    port = holder.getsockname()[1]
    if sys.platform != "linux":  # only Linux lets a listener share a bound port
        holder.close()
    return port, holder


def build_url(scheme: str, user: str, password: str | None, port: int, database: str, query) -> str:
    login = quote(user, safe="") + (f":{quote(password, safe='')}" if password else "")
    options = f"?{urlencode(query, quote_via=quote)}" if query else ""
    return f"{scheme}://{login}@{HOST}:{port}/{database}{options}"


def replace_address(url: str, host: str, port: int) -> str:
    parts = urlsplit(url)
    login, separator, _ = parts.netloc.rpartition("@")
    return parts._replace(netloc=f"{login}{separator}{host}:{port}").geturl()


class Server:
    """`with Server() as server:` starts it, and afterwards removes its files."""

    host = HOST
    stop_signal = signal.SIGTERM
    kill_signal = signal.SIGKILL

    def __init__(self) -> None:
        self.work_directory = Path(
            tempfile.mkdtemp(prefix=f"poolwarden-{type(self).__name__.lower()}-")
        )
        self.log = self.work_directory / "server.log"
        self.port, self._port_holder = reserve_port()
        self._process: subprocess.Popen | None = None
        self._prepared = False
        self._account = {}
        if os.geteuid() == 0:  # the servers refuse to run as root
            nobody = pwd.getpwnam("nobody")
            self._account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(self.work_directory, nobody.pw_uid, nobody.pw_gid)
        self._watchdog = subprocess.Popen(
            ["sh", "-c", WATCHDOG, "watchdog", str(int(self.kill_signal)), self.work_directory],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def prepare(self) -> None:
        """Populate `work_directory`, before the first start."""

    def build_command(self) -> list:
        raise NotImplementedError

    def is_ready(self) -> bool:
        raise NotImplementedError

    def run(self, *command) -> None:
        """Run a tool in `work_directory`, under the server's account."""
        result = subprocess.run(
            command,
            cwd=self.work_directory,
            capture_output=True,
            text=True,
            timeout=120,
            **self._account,
        )
        if result.returncode:
            raise RuntimeError(f"{command[0]} failed:\n{result.stdout}{result.stderr}")

    def start(self) -> Self:
        """Return once it accepts connections. A restarted server keeps its port and data."""
        if self._process is not None:
            return self
        if not self._prepared:
            self.prepare()
            self._prepared = True
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                self.build_command(),
                cwd=self.work_directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **self._account,
            )
        self._watchdog.stdin.write(b"%d\n" % self._process.pid)
        deadline = time.monotonic() + 60
        while not self.is_ready():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"{type(self).__name__} did not start:\n{self.log.read_text()}")
            time.sleep(0.01)
        return self

    def stop(self) -> None:
        """Shut down cleanly, without waiting for clients."""
        self._terminate(self.stop_signal)

    def kill(self) -> None:
        """Terminate immediately, as in a crash."""
        self._terminate(self.kill_signal)

    def restart(self) -> None:
        self.stop()
        self.start()

    def close(self) -> None:
        self.kill()
        self._watchdog.kill()
        self._watchdog.communicate()
        self._port_holder.close()
        shutil.rmtree(self.work_directory, ignore_errors=True)

    def _terminate(self, signal_number: signal.Signals) -> None:
        if self._process is None:
            return
        self._process.send_signal(signal_number)
        self._process.wait(60)
        self._process = None
        self._watchdog.stdin.write(b"\n")

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *exc_info) -> None:
        self.close()
