"""The values that the collectors produce: sessions, connection limits and pool metrics."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

type Dialect = Literal["postgresql", "mysql"]
type Sample = tuple[Session, ...]
type PoolLibrary = Literal["poolwarden", "HikariCP", "OpenTelemetry", "node-postgres"]


class State(StrEnum):
    ACTIVE = "active"
    BLOCKED = "blocked"
    IN_TRANSACTION = "idle in transaction"
    IDLE = "idle"
    HIDDEN = "hidden"


@dataclass(frozen=True, slots=True)
class Lock:
    mode: str
    target: str
    """Such as `public.orders`, `a row of public.orders` or `an advisory lock`."""
    is_table_level: bool = False

    def __str__(self) -> str:
        return f"{self.mode} on {self.target}"


@dataclass(frozen=True, slots=True)
class Session:
    pid: int
    state: State
    age: float = 0.0
    """Seconds in this state. For a blocked session, the age of its statement."""
    user: str = ""
    database: str = ""
    application: str = ""
    host: str = ""
    sql: str = ""
    """Unredacted: pass it through `redact_sql` before output."""
    transaction_age: float | None = None
    transaction_id: str = ""
    """Equal in two samples of this session if both show the same transaction."""
    statement_id: str = ""
    """Equal in two samples of this session if it started no statement between them."""
    wait_event: str = ""
    blocked_by: tuple[int, ...] = ()
    requested_lock: Lock | None = None
    held_locks: tuple[Lock, ...] = ()
    """Only its locks on tables for which another session waits."""
    worker: str = ""
    """The type of replication or maintenance worker. Empty for a client."""
    birth: str = ""
    """Distinguishes sessions with the same pid, in the format that the pool's drivers record."""
    process: str = ""
    """The process id from a poolwarden pool's application_name. `application` excludes it."""
    max_size: int = 0

    @property
    def origin(self) -> str:
        """The application name, user and host, formatted for a report."""
        name = f"{self.application} ({self.user})" if self.application else self.user
        return self.worker or (f"{name} from {self.host}" if self.host else name)

    @property
    def pool_key(self) -> tuple[str, str, str]:
        """Equal for all sessions of one pool. Sibling processes on one host may share it."""
        return self.origin, self.process, self.database


@dataclass(frozen=True)
class Slots:
    scope: Literal["server", "role", "database"]
    name: str
    used: int
    """Excludes the doctor's own connection."""
    limit: int
    reserved: int = 0

    @property
    def usable(self) -> int:
        return self.limit - self.reserved

    @property
    def free(self) -> int:
        return max(0, self.usable - self.used)


@dataclass(frozen=True)
class Budget:
    member_by_pid: Mapping[int, int]
    usage_by_member: Mapping[int, tuple[int, int]]
    """The held count and the demand of each process."""
    is_exhausted: bool = False


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    sslmode: str
    ca_file: str


@dataclass(frozen=True)
class Server:
    dialect: Dialect
    version: str
    user: str
    """The doctor's own login. On MySQL, `name@host`."""
    database: str
    sessions: Sample
    """The last sample."""
    slots: Slots
    scoped_slots: tuple[Slots, ...] = ()
    """The connection limits of roles and databases."""
    earlier_samples: tuple[Sample, ...] = ()
    sample_duration: float = 0.0
    sampled_at: str = ""
    """The server's clock at the last sample: ISO 8601 on PostgreSQL, Unix time on MySQL."""
    hidden_count: int = 0
    """The number of sessions whose state the doctor cannot read."""
    missing_grants: tuple[str, ...] = ()
    """Privileges that the doctor lacks, as they are written after GRANT."""
    missing_timeouts: tuple[tuple[str, str], ...] = ()
    """(setting, role). The role is empty on MySQL."""
    administrator_roles: frozenset[str] = frozenset()
    supports_transaction_timeout: bool = False
    budgets: tuple[Budget, ...] = ()
    address: Address | None = None

    @property
    def samples(self) -> tuple[Sample, ...]:
        return (*self.earlier_samples, self.sessions)

    @property
    def clients(self) -> list[Session]:
        return [session for session in self.sessions if not session.worker]

    @property
    def slots_for_database(self) -> Slots:
        """The lower of the server's and the database's limit. The application's role is unknown."""
        own = (s for s in self.scoped_slots if (s.scope, s.name) == ("database", self.database))
        return min((self.slots, *own), key=lambda slots: slots.usable)


@dataclass(frozen=True)
class PoolMetrics:
    name: str
    """The pool label, then `@value` for each label that distinguishes it from other pools."""
    library: PoolLibrary
    in_use: int
    idle: int | None = None
    max_size: int | None = None
    waiting: int = 0
    timeouts: int = 0
    returns: float | None = None
    """The number of checkouts that ended within `window`, or else since the process started."""
    held: float | None = None
    """The total duration of those checkouts, in seconds."""
    detaches: int = 0
    """How many of those `returns` were idle holders that the pool detached."""
    window: float | None = None
    """The seconds between the two readings that `returns` and `held` span."""
    uptime: float | None = None
    still_waiting: bool = False
    """Whether both readings had waiters."""
    application: str | None = None
    """The value of the `application` or `service_name` label."""
    sums_workers: bool = False
    """Whether each value is the sum over an instance's worker processes."""

    @property
    def is_full(self) -> bool:
        if self.max_size is None:
            return self.waiting > 0 and self.in_use > 0 and not self.idle
        # A connection counts as idle while it is being assigned to a waiter.
        return self.in_use + ((self.idle or 0) if self.waiting else 0) >= self.max_size > 0

    @property
    def mean_hold(self) -> float | None:
        return self.held / self.returns if self.returns and self.held is not None else None

    @property
    def is_stalled(self) -> bool:
        return self.window is not None and self.returns == 0

    @property
    def completed_load(self) -> float:
        """By Little's law, the mean connections used by the checkouts that ended in `window`."""
        return (self.held or 0) / self.window if self.window else 0

    def __str__(self) -> str:
        limit = "" if self.max_size is None else f" of {self.max_size:,}"
        timeouts = f", {self.timeouts:,} timed out so far" if self.timeouts else ""
        return f"{self.in_use:,}{limit} in use, {self.waiting:,} waiting{timeouts}"


def group_sessions[K: Hashable](
    sessions: Iterable[Session], key: Callable[[Session], K]
) -> dict[K, list[Session]]:
    """Return the groups by descending size, each with its sessions by descending age."""
    groups = defaultdict(list)
    for session in sort_by_age(sessions):
        groups[key(session)].append(session)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


def sort_by_age(sessions: Iterable[Session]) -> list[Session]:
    return sorted(sessions, key=lambda session: -session.age)


def list_pids(sessions: Iterable[Session]) -> tuple[int, ...]:
    """Return the distinct pids by descending session age."""
    return tuple(dict.fromkeys(session.pid for session in sort_by_age(sessions)))
