"""A throwaway PgBouncer in front of every database of a `Postgres`, in transaction mode."""

import psycopg

from harness.install import require_executable
from harness.postgres import Postgres
from harness.server import HOST, Server, build_url

DEFAULTS = {
    "listen_addr": HOST,
    "unix_socket_dir": "",
    "auth_type": "trust",
    "admin_users": "postgres",
    "pool_mode": "transaction",
    "max_client_conn": 500,
}


class PgBouncer(Server):
    """Keyword arguments are its settings. `users` maps further roles to their passwords."""

    def __init__(self, postgres: Postgres, *, users: dict[str, str] | None = None, **settings):
        super().__init__()
        self.postgres = postgres
        self.users = {"postgres": ""} | (users or {})
        self.settings = DEFAULTS | {"listen_port": self.port, "auth_file": "users.txt"} | settings

    def url(
        self,
        database: str = "postgres",
        *,
        user: str = "postgres",
        password: str | None = None,
        scheme: str = "postgresql",
        **query,
    ) -> str:
        return build_url(scheme, user, password, self.port, database, query)

    def run_admin_command(self, command: str) -> list[dict]:
        """Run a command such as `SHOW POOLS` on the administration console."""
        with psycopg.connect(
            self.url("pgbouncer"), autocommit=True, row_factory=psycopg.rows.dict_row
        ) as conn:
            cursor = conn.execute(command)
            return cursor.fetchall() if cursor.description else []

    def build_command(self) -> list:
        lines = ["[databases]", f"* = host={HOST} port={self.postgres.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in self.settings.items()]
        users = [f'"{name}" "{password}"' for name, password in self.users.items()]
        for name, content in {"pgbouncer.ini": lines, "users.txt": users}.items():
            (self.work_directory / name).write_text("\n".join(content) + "\n")
            (self.work_directory / name).chmod(0o644)
        return [require_executable("pgbouncer"), "pgbouncer.ini"]

    def is_ready(self) -> bool:
        console = self.url("pgbouncer", connect_timeout=2)
        return psycopg.pq.PGconn.ping(console.encode()) == psycopg.pq.Ping.OK
