"""A throwaway PostgreSQL.

with Postgres(max_connections=20, tls=True) as server:
    server.create_role("app", password="secret")
    url = server.url(server.create_database(), user="app", password="secret")
"""

import itertools
import signal
from typing import Self

import psycopg
from psycopg import sql

from harness.install import require_executable
from harness.server import HOST, Server, build_url

DEFAULTS = {
    "listen_addresses": HOST,
    "unix_socket_directories": "",
    "max_connections": 200,
    "shared_buffers": "32MB",
    "dynamic_shared_memory_type": "mmap",
    "fsync": "off",
    "full_page_writes": "off",
}

# Members of `password_users` need their password; everyone else is trusted.
HBA_RULES = f"""
host replication all {HOST}/32 trust
host all +password_users {HOST}/32 scram-sha-256
host all all {HOST}/32 trust
"""


class Postgres(Server):
    """Keyword arguments are server settings. Changes to `.settings` apply at the next start."""

    stop_signal = signal.SIGINT
    kill_signal = signal.SIGQUIT  # unlike SIGKILL, this also ends the backends

    def __init__(self, *, tls: bool = False, primary: Postgres | None = None, **settings) -> None:
        super().__init__()
        self.data = self.work_directory / "data"
        self.certificate = self.work_directory / "server.crt"
        self.settings = DEFAULTS | settings
        self._tls = tls
        self._primary = primary
        self._numbers = itertools.count(1)

    def url(
        self,
        database: str = "postgres",
        *,
        user: str = "postgres",
        password: str | None = None,
        scheme: str = "postgresql",
        port: int | None = None,
        **query,
    ) -> str:
        return build_url(scheme, user, password, port or self.port, database, query)

    def connect(self, database: str = "postgres") -> psycopg.Connection:
        """A superuser's autocommit connection."""
        return psycopg.connect(self.url(database), autocommit=True, connect_timeout=10)

    def execute(self, statement, params=None, *, database: str = "postgres") -> list[tuple]:
        with self.connect(database) as conn:
            cursor = conn.execute(statement, params)
            return cursor.fetchall() if cursor.description else []

    def create_database(self, name: str | None = None) -> str:
        name = name or f"test_{next(self._numbers)}"
        self.execute(sql.SQL("CREATE DATABASE {}").format(sql.Identifier(name)))
        return name

    def drop_database(self, name: str) -> None:
        self.execute(sql.SQL("DROP DATABASE IF EXISTS {} (FORCE)").format(sql.Identifier(name)))

    def create_role(
        self, name: str | None = None, *, password: str | None = None, connection_limit: int = -1
    ) -> str:
        """An ordinary login role. With a password, it must authenticate by SCRAM."""
        name = name or f"role_{next(self._numbers)}"
        create = sql.SQL("CREATE ROLE {} LOGIN CONNECTION LIMIT {}").format(
            sql.Identifier(name), connection_limit
        )
        if password is not None:
            if not self.execute("SELECT 1 FROM pg_roles WHERE rolname = 'password_users'"):
                self.execute("CREATE ROLE password_users")
            create += sql.SQL(" PASSWORD {} IN ROLE password_users").format(password)
        self.execute(create)
        return name

    def set_password(self, role: str, password: str) -> None:
        self.execute(sql.SQL("ALTER ROLE {} PASSWORD {}").format(sql.Identifier(role), password))

    def create_standby(self, **settings) -> Self:
        """A streaming replica of this server, to use in a `with` block."""
        inherited = {"max_connections": self.settings["max_connections"]}
        return type(self)(tls=self._tls, primary=self, **inherited | settings)

    def promote(self) -> None:
        if self.execute("SELECT pg_promote()") != [(True,)]:
            raise RuntimeError(f"the standby was not promoted:\n{self.log.read_text()}")

    def prepare(self) -> None:
        if self._primary is None:
            self.run(
                require_executable("initdb"),
                *("--no-sync", "--username=postgres", "--encoding=UTF8", "--locale=C"),
                *("--auth=trust", "--wal-segsize=1", self.data),
            )
            (self.data / "pg_hba.conf").write_text(HBA_RULES)
        else:
            self.run(
                require_executable("pg_basebackup"),
                *("--no-sync", "--checkpoint=fast", "--write-recovery-conf"),
                *("--dbname", self._primary.url(), "--pgdata", self.data),
            )
        if self._tls:
            key = self.work_directory / "server.key"
            self.run(
                require_executable("openssl"),
                *("req", "-x509", "-nodes", "-days", "2", "-subj", "/CN=localhost"),
                *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"),
                *("-addext", f"subjectAltName=DNS:localhost,IP:{HOST}"),
                *("-keyout", key, "-out", self.certificate),
            )
            key.chmod(0o600)
            self.settings |= {"ssl": "on", "ssl_cert_file": self.certificate, "ssl_key_file": key}

    def build_command(self) -> list:
        settings = [f"--{name}={value}" for name, value in self.settings.items()]
        return [require_executable("postgres"), "-D", self.data, "-p", str(self.port), *settings]

    def is_ready(self) -> bool:
        return psycopg.pq.PGconn.ping(self.url(connect_timeout=2).encode()) == psycopg.pq.Ping.OK
