"""A throwaway MariaDB. `root` has no password."""

import itertools
import socket
import subprocess

from harness.install import require_executable
from harness.server import HOST, Server, build_url

DEFAULTS = {
    "bind_address": HOST,
    "skip_name_resolve": "ON",
    "character_set_server": "utf8mb4",
    "innodb_buffer_pool_size": "32M",
    "innodb_log_file_size": "8M",
    "innodb_flush_log_at_trx_commit": 2,
    "debug_no_sync": "ON",
}


def quote_literal(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "''") + "'"


class MariaDB(Server):
    """Keyword arguments are server settings. Changes to `.settings` apply at the next start."""

    # `harness.latest` changes both when it starts MySQL instead.
    is_mysql = False
    isolation_variable = "tx_isolation"

    def __init__(self, **settings) -> None:
        super().__init__()
        self.settings = {"datadir": self.work_directory / "data", "tmpdir": self.work_directory}
        self.settings |= DEFAULTS | settings
        self._numbers = itertools.count(1)

    def url(
        self,
        database: str = "mysql",
        *,
        user: str = "root",
        password: str | None = None,
        scheme: str = "mysql",
        port: int | None = None,
        **query,
    ) -> str:
        return build_url(scheme, user, password, port or self.port, database, query)

    def execute(self, statements: str, *, database: str = "mysql") -> list[tuple[str, ...]]:
        """Run SQL as root through the server's own client. Every value comes back as text."""
        client = [require_executable("mariadb"), "--no-defaults", "--batch", "--skip-column-names"]
        client += ["--user=root", f"--host={HOST}", f"--port={self.port}", database]
        result = subprocess.run(
            client, input=statements, capture_output=True, text=True, timeout=60
        )
        if result.returncode:
            raise RuntimeError(result.stderr)
        return [tuple(line.split("\t")) for line in result.stdout.splitlines()]

    def create_database(self, name: str | None = None) -> str:
        name = name or f"test_{next(self._numbers)}"
        self.execute(f"CREATE DATABASE `{name}`")
        return name

    def drop_database(self, name: str) -> None:
        # A session's open transaction would block the drop.
        sessions = f"SELECT id FROM information_schema.processlist WHERE db = {quote_literal(name)}"
        kills = "".join(
            f"BEGIN NOT ATOMIC DECLARE CONTINUE HANDLER FOR 1094 BEGIN END; KILL {id}; END//\n"
            for (id,) in self.execute(sessions)
        )
        self.execute(f"DELIMITER //\n{kills}DROP DATABASE IF EXISTS `{name}`//")

    def create_role(
        self, name: str | None = None, *, password: str = "", connection_limit: int = 0
    ) -> str:
        """A user with every right on the databases that `create_database()` names."""
        name = name or f"user_{next(self._numbers)}"
        self.execute(
            f"CREATE USER {quote_literal(name)} IDENTIFIED BY {quote_literal(password)}"
            f" WITH MAX_USER_CONNECTIONS {connection_limit};"
            f"GRANT ALL ON `test%`.* TO {quote_literal(name)}"
        )
        return name

    def set_password(self, role: str, password: str) -> None:
        self.execute(f"ALTER USER {quote_literal(role)} IDENTIFIED BY {quote_literal(password)}")

    def _build_options(self) -> list[str]:
        settings = [f"--{name.replace('_', '-')}={value}" for name, value in self.settings.items()]
        return ["--no-defaults", *settings]

    def prepare(self) -> None:
        self.run(
            require_executable("mariadb-install-db"),
            *self._build_options(),
            *("--auth-root-authentication-method=normal", "--skip-test-db"),
        )

    def build_command(self) -> list:
        address = [f"--port={self.port}", f"--socket={self.work_directory / 'socket'}"]
        return [require_executable("mariadbd"), *self._build_options(), *address]

    def is_ready(self) -> bool:
        try:
            with socket.create_connection((HOST, self.port), timeout=10) as probe:
                return bool(probe.recv(1))
        except OSError:
            return False
