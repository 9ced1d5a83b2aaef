"""Groups poolwarden's sessions by pool and process, with each process's share of a budget."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Final

from poolwarden.drivers.postgresql.application_name import PREFIX
from poolwarden.text import format_count
from poolwarden.tools.common.findings import Finding
from poolwarden.tools.doctor.views import Server, Session, State, group_sessions

_MAX_LISTED_POOLS: Final = 5


@dataclass(frozen=True)
class Process:
    """The field names are JSON keys."""

    id: str
    host: str
    sessions: int
    busy: int | None
    """None if the sessions' states are hidden."""
    max_size: int | None
    holds: int | None
    """The number of the budget's tokens that it holds. None without a budget."""
    wants: int | None


@dataclass(frozen=True)
class PoolFleet:
    """The field names are JSON keys."""

    pool: str
    database: str
    processes: tuple[Process, ...]
    budgeted: bool
    budget_is_spent: bool

    def sum_field(self, field: str) -> int:
        return sum(getattr(process, field) or 0 for process in self.processes)

    def __str__(self) -> str:
        count, total = len(self.processes), self.sum_field
        size = f"{total('sessions'):,} connections of at most {total('max_size'):,}"
        if self.budgeted:
            size = f"{total('holds'):,} of a budget held, {total('wants'):,} requested"
        return f"{self.pool} on {self.database}: {count:,} process{'es' * (count > 1)}, {size}"


def list_fleets(server: Server) -> list[PoolFleet]:
    """Return the pools by descending session count."""
    member_by_pid = {
        pid: member for budget in server.budgets for pid, member in budget.member_by_pid.items()
    }
    # A process without a token is connected only during its admission attempts, so it can be
    # absent from the last sample.
    latest = {s.pid: s for sample in server.samples for s in sample if s.pid in member_by_pid}
    current_pids = {session.pid for session in server.sessions}
    fleets = []
    for budget in server.budgets:
        sessions = [session for pid, session in latest.items() if pid in budget.member_by_pid]
        processes = tuple(
            _build_process(
                [session for session in group if session.pid in current_pids] or group[:1],
                group[0].process or f"{member:06x}",
                *budget.usage_by_member[member],
            )
            for member, group in group_sessions(sessions, lambda s: member_by_pid[s.pid]).items()
        )
        if sessions:
            name, database = _get_pool_name(sessions[0]), sessions[0].database
            fleets.append(PoolFleet(name, database, processes, True, budget.is_exhausted))
    # A budgeted pool's new sessions have no advisory lock until their admission attempt begins.
    budgeted_keys = {(fleet.pool, fleet.database) for fleet in fleets}
    budgeted_processes = {session.process for session in latest.values()}
    others = (s for s in server.clients if s.process and s.process not in budgeted_processes)
    for key, sessions in group_sessions(others, lambda s: (_get_pool_name(s), s.database)).items():
        by_process = group_sessions(sessions, lambda s: s.process)
        if key not in budgeted_keys or any(session.age > 1 for session in sessions):
            processes = tuple(_build_process(group, id_) for id_, group in by_process.items())
            fleets.append(PoolFleet(*key, processes, budgeted=False, budget_is_spent=False))
    return sorted(fleets, key=lambda fleet: -fleet.sum_field("sessions"))


def _get_pool_name(session: Session) -> str:
    return session.application.removeprefix(PREFIX) or f"(user {session.user})"


def _build_process(
    sessions: Sequence[Session],
    process_id: str,
    held_count: int | None = None,
    demand: int | None = None,
) -> Process:
    first, states = sessions[0], [session.state for session in sessions]
    busy_count = None if State.HIDDEN in states else len(states) - states.count(State.IDLE)
    return Process(
        process_id,
        first.host,
        len(sessions),
        busy_count,
        first.max_size or None,
        held_count,
        demand,
    )


def find_exhausted_budgets(server: Server) -> Iterator[Finding]:
    for fleet in list_fleets(server):
        if not fleet.budget_is_spent:
            continue
        remedy = (
            "Shorten the holds, run fewer processes, or raise the budget: the server has "
            f"{format_count(server.slots.free, 'slot')} free."
        )
        if len(fleet.processes) >= fleet.sum_field("holds"):
            remedy += " With more processes than connections, put PgBouncer in front instead."
        summary = f"The budget of pool {fleet.pool} is exhausted, and its processes request more."
        yield Finding("server_full", summary, remedy, (str(fleet),))


def find_fleet_advice(server: Server) -> list[Finding]:
    fleets = list_fleets(server)
    maximum = sum(fleet.sum_field("holds" if fleet.budgeted else "max_size") for fleet in fleets)
    unbudgeted = [fleet for fleet in fleets if not fleet.budgeted]
    if not unbudgeted or maximum <= server.slots.usable:
        return []
    return [
        Finding(
            "oversubscribed",
            f"These pools may open {maximum:,} connections in total, and the server has "
            f"{server.slots.usable:,} usable slots.",
            "Lower max_size, set a budget, or put PgBouncer in front.",
            tuple(map(str, unbudgeted[:_MAX_LISTED_POOLS])),
        )
    ]
