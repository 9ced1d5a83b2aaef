"""Findings and advice on the server's connection limits, privileges and timeouts."""

import re
from collections.abc import Iterator
from typing import Final

from poolwarden.text import format_count
from poolwarden.tools.common.findings import Finding
from poolwarden.tools.doctor import statements
from poolwarden.tools.doctor.session_findings import STUCK_AGE
from poolwarden.tools.doctor.views import Server, Slots, State, group_sessions, list_pids

NEARLY_FULL: Final = 0.9
POOLER_REFUSAL: Final = re.compile(
    "no more connections allowed|client connections exceeded"  # PgBouncer
    "|max client connections reached|max clients reached"  # Supavisor
)
_FEWER_CONNECTIONS: Final = (
    "Shrink the pools until instances x workers x size fits (`poolwarden size` computes it), "
    "or put a pooler such as PgBouncer in front."
)
_LISTEN_SQL: Final = re.compile(r"\s*listen\b", re.IGNORECASE)
_MAX_ORIGINS: Final = 5


def find_server_findings(server: Server, slow: float) -> Iterator[Finding]:
    for slots in (server.slots, *server.scoped_slots):
        if slots.used and slots.used >= NEARLY_FULL * slots.usable:
            yield _build_server_full(server, slots, min(slow, STUCK_AGE))
    if server.missing_grants or server.hidden_count:
        yield _build_cannot_see(server)


def build_refusal(message: str) -> Finding:
    remedy = (
        "Run doctor again as a superuser, for whom slots are reserved, to see which sessions hold "
        f"them and get the SQL that disconnects the idle ones. {_FEWER_CONNECTIONS}"
    )
    if POOLER_REFUSAL.search(message):
        remedy = (
            "This URL is a pooler's. Raise its limit on clients, or shrink the applications' "
            "pools. Give doctor the server's own URL to see the sessions."
        )
    summary = "No slot is left for this login, so the doctor was refused too."
    return Finding("server_full", summary, remedy, (message,))


def find_timeout_advice(server: Server) -> list[Finding]:
    if not server.missing_timeouts:
        return []
    settings = " or ".join(dict.fromkeys(setting for setting, _ in server.missing_timeouts))
    summary = f"No {settings} is set, so one stuck session can hold a connection indefinitely."
    sql = statements.set_timeouts(server, server.missing_timeouts)
    remedies = []
    if roles := sorted({role for _, role in server.missing_timeouts} & server.administrator_roles):
        remedies.append(
            f"Do not set timeouts on an administrator's role ({', '.join(roles)}): they would "
            "abort backups and migrations. Give each application its own role."
        )
    if sql:
        scope = (
            "Run these as the pool's connection setup SQL, since a global value would also abort "
            "backups and migrations:"
            if server.dialect == "mysql"
            else "They apply to new sessions:"
        )
        remedies.append(
            "Unless the applications set their own, choose values above their longest expected "
            f"work. {scope}"
        )
    return [Finding("no_timeout", summary, " ".join(remedies), statements=sql)]


def _build_server_full(server: Server, slots: Slots, min_idle_age: float) -> Finding:
    holders = [
        session
        for session in server.clients
        if slots.scope == "server"
        or slots.name == (session.user if slots.scope == "role" else session.database)
    ]
    details = [
        f"{len(group):,} of {origin}, {sum(s.state is State.IDLE for s in group):,} of them idle"
        for origin, group in group_sessions(holders, lambda s: s.origin).items()
    ]
    remedy, sql = _FEWER_CONNECTIONS, list[str]()
    unused = [
        session
        for session in holders
        if session.state is State.IDLE
        and session.age >= min_idle_age
        and not _LISTEN_SQL.match(session.sql)
    ]
    if len(unused) >= len(holders) / 4 and unused:
        remedy += (
            f" To free slots now, the SQL below disconnects {format_count(len(unused), 'session')} "
            "if still idle. A pool reconnects up to its minimum size, and one that does not "
            "validate connections fails one request for each."
        )
        sql += statements.terminate_idle_sessions(server, unused)
    increase = slots.limit // 2 + 1
    if slots.scope != "server" and server.dialect == "postgresql" and server.slots.free > increase:
        remedy += f" The server has free slots, so ALTER {slots.scope.upper()} can raise the limit."
        sql.append(statements.raise_limit(slots.scope, slots.name, slots.limit + increase))
    owner = "the server's" if slots.scope == "server" else f"{slots.scope} {slots.name}'s"
    return Finding(
        "server_full",
        f"{slots.used:,} of {owner} {slots.usable:,} usable slots are taken.",
        remedy,
        tuple(details[:_MAX_ORIGINS]),
        tuple(sql),
        list_pids(holders),
    )


def _build_cannot_see(server: Server) -> Finding:
    summary = f"The doctor cannot see the state of {format_count(server.hidden_count, 'session')}."
    if not server.missing_grants:
        return Finding("cannot_see", summary, "Turn track_activities on for them.")
    return Finding(
        "cannot_see",
        summary if server.hidden_count else "Transactions or locks are hidden from this user.",
        "The doctor lacks a privilege. Have an administrator run this, then run doctor again:",
        statements=statements.grant_privileges(server),
    )
