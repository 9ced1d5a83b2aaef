"""Generates a pgbouncer.ini for a sized fleet."""

import math
import re
from dataclasses import dataclass
from functools import cached_property

from poolwarden.diagnosis.erlang import recommend_size
from poolwarden.tools.doctor.server_findings import NEARLY_FULL
from poolwarden.tools.doctor.views import Server
from poolwarden.tools.sizing.size_plan import TARGET_WAIT_PROBABILITY, SizePlan

_CONSOLE_CLIENTS = 10


@dataclass(frozen=True)
class PgBouncerPlan:
    plan: SizePlan
    server: Server | None = None

    @property
    def max_server_connections(self) -> int:
        """The usable slots, kept below the share at which `doctor` reports server_full."""
        usable = self.plan.usable or 0
        if self.server and (slots := self.server.slots_for_database).scope == "database":
            usable = min(usable, slots.usable)
        return min(usable, max(1, math.ceil(usable * NEARLY_FULL) - 1))

    @cached_property
    def pool_size(self) -> int:
        """One shared queue needs fewer connections for a known load than the sum of the pools."""
        needed = min(self.plan.fleet_total, self.plan.core_limit or self.plan.fleet_total)
        if self.plan.little is not None:
            needed = recommend_size(self.plan.little, TARGET_WAIT_PROBABILITY)
        return min(max(needed, self.plan.recommended), self.max_server_connections)

    @property
    def max_client_conn(self) -> int:
        # Each pool briefly opens one extra connection to diagnose a timeout.
        per_pool = max(self.plan.recommended, self.plan.current_size or 0) + 1
        return per_pool * self.plan.fleet.pools_in_deploy + _CONSOLE_CLIENTS

    @property
    def carries_the_load(self) -> bool | None:
        return None if self.plan.little is None else self.plan.little < self.pool_size

    def __str__(self) -> str:
        text = f"{self.max_client_conn:,} clients share {self.pool_size:,} server connections."
        if self.carries_the_load is False:
            text += (
                f" The load is {self.plan.little:,.6g}, so that is enough only if much of each "
                "hold is outside any transaction."
            )
        return text

    def format_ini(self) -> str:
        plan, size = self.plan, self.pool_size
        lines = [
            f"; For {plan.fleet} with pools of {plan.recommended:,}, and a server with "
            f"{plan.usable:,} usable slots.",
            "; The sizes are for one PgBouncer. If several share the server, divide them.",
            "",
            "[databases]",
            *self._format_databases(),
            "",
            "[pgbouncer]",
            "; To serve other machines, give this one's address and set client_tls_sslmode.",
            "listen_addr = 127.0.0.1",
            "listen_port = 6432",
            '; userlist.txt has a line for each role: "name" "password or SCRAM secret"',
            "auth_type = scram-sha-256",
            "auth_file = userlist.txt",
            *self._format_login(),
            "",
            "pool_mode = transaction",
            f"default_pool_size = {size}",
            "; Each database and user has a pool of that size. These cap the sum.",
            f"max_db_connections = {size}",
            f"max_user_connections = {size}",
            f"; It needs `ulimit -n` above {self.max_client_conn + size}.",
            f"max_client_conn = {self.max_client_conn}",
            "query_wait_timeout = 30",
            "; JDBC drivers send this.",
            "ignore_startup_parameters = extra_float_digits",
        ]
        if not all(line.isprintable() for line in lines):
            raise ValueError("pgbouncer.ini cannot hold a name with a control character")
        return "\n".join(lines) + "\n"

    def _format_databases(self) -> list[str]:
        if not (self.server and (address := self.server.address)):
            return ["; Put the database's name and address here.", "* = host=127.0.0.1 port=5432"]
        # PgBouncer 1.18 cannot read a name in double quotes, and * passes any name on.
        name = self.server.database if re.fullmatch(r"(?a)\w+", self.server.database) else "*"
        host = address.host.replace("'", "''")
        return [f"{name} = host='{host}' port={address.port}"]

    def _format_login(self) -> list[str]:
        lines = ["; Who may run `poolwarden doctor --pgbouncer`."]
        if not (self.server and (address := self.server.address)):
            return [*lines, ";stats_users = oncall", "server_tls_sslmode = prefer"]
        lines += [f"stats_users = {self.server.user}", f"server_tls_sslmode = {address.sslmode}"]
        return lines + [f"server_tls_ca_file = {address.ca_file}"] * bool(address.ca_file)
