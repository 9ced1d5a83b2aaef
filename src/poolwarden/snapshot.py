"""A pool's state and diagnosis as values. Times are in seconds, and SQL literals are redacted."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Final, Literal

type Cause = Literal[
    "leak",
    "slow_query",
    "lock_wait",
    "held_idle",
    "undersized",
    "deadlock",
    "server_full",
    "unreachable",
    "process_stalled",
    "unknown",
]
type Activity = Literal[
    "stream",
    "background_task",
    "websocket",
    "listen",
    "decoding",
    "logging",
    "commit",
    "thread_queue",
    "blocking_checkout",
]

# Upper bounds of every histogram's buckets; one more bucket takes the rest.
BUCKETS: Final = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


@dataclass(frozen=True, kw_only=True)
class Holder:
    """One checkout. The fields from `now_at` on are filled in only for a diagnosis."""

    site: str  # file:line
    function: str = ""
    stack: tuple[str, ...] = ()  # the checkout's recorded frames, innermost first
    lane: str
    held: float
    sql_time: float = 0.0
    running: float | None = None  # age of the call in progress
    quiet: float | None = None  # how long ago its last call ended, if none is in progress
    statement: str | None = None
    in_transaction: bool = False
    backend: int | None = None  # the server's id for the session
    detached: bool = False  # multiplexing has reassigned its connection
    now_at: str | None = None
    now_from: str | None = None  # the caller of `now_at`, if `stack` does not name it
    waiting_at: str | None = None  # where the holder waits for a second connection
    abandoned: bool = False  # the code that took it has finished
    ended: float | None = None  # how long ago it was returned, if it was
    request: str | None = None  # "GET /orders/{id}", or "task shop.send_receipt"
    trace_id: str | None = None
    activity: Activity | None = None
    pinned_by: str | None = None  # why multiplexing cannot detach it
    statement_count: int = 0  # counted only while other checkouts wait
    mean_statement_time: float | None = None  # of the counted statements


@dataclass(frozen=True)
class Histogram:
    """Observations since the pool opened. `counts` has one entry a bucket, not running totals."""

    counts: tuple[int, ...]
    sum: float

    @property
    def count(self) -> int:
        return sum(self.counts)


@dataclass(frozen=True, kw_only=True)
class LaneSnapshot:
    """One lane's current sizes, and its totals since the pool opened."""

    in_use: int
    waiting: int
    reserved: int
    max_size: int
    shedding: bool
    checkouts: int
    timeouts: Mapping[str, int]  # by cause, early refusals included
    wait: Histogram
    hold: Histogram
    reattach_wait: Histogram  # of detached checkouts, for their next statement


@dataclass(frozen=True, kw_only=True)
class Counters:
    """Totals since the pool opened."""

    checkouts: int
    detaches: int = 0
    resets: int
    leaks: int
    opened: int
    connect_failures: int
    closed: Mapping[str, int]  # by reason
    timeouts: Mapping[str, int]  # by cause, early refusals included
    connect: Histogram
    reclaimed: Mapping[str, int] = field(default_factory=dict)  # dropped connections, by call site
    # How late the maintenance timer fired: event loop lag, or the wait for the GIL and a CPU.
    lag: Histogram = Histogram((0,) * (len(BUCKETS) + 1), 0.0)


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """A pool's state at one instant."""

    name: str
    total: int  # idle + in_use
    idle: int
    in_use: int
    opening: int
    closing: int
    waiting: int
    detached: int = 0  # checkouts that have no connection between statements
    min_size: int
    max_size: int
    holders: tuple[Holder, ...]
    lanes: Mapping[str, LaneSnapshot]
    counters: Counters

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One cause, with its share of the pool's time while the waiters waited."""

    cause: Cause
    share: float
    summary: str
    evidence: tuple[str, ...]
    remedy: str
    site: str | None = None  # the responsible call site, if there is one
    request: str | None = None  # that the holders at `site` serve
    variant: str | None = None  # the form of the cause, which selects the remedy


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """What is wrong with a pool, largest cause first. `str()` gives the report."""

    pool: str
    lane: str | None = None
    findings: tuple[Finding, ...] = ()
    holders: tuple[Holder, ...] = ()  # those behind the first finding come first
    caveats: tuple[str, ...] = ()  # limits of the evidence
    recommended_size: int | None = None

    @property
    def cause(self) -> Cause | None:
        return self.findings[0].cause if self.findings else None

    def to_dict(self) -> dict[str, Any]:
        return {"cause": self.cause, **asdict(self)}

    def __str__(self) -> str:
        if not self.findings:
            return f"Nothing is wrong with {self.pool!r}."
        lines = []
        for rank, finding in enumerate(self.findings):
            label = f"Also ({finding.share:.0%} of the pool's time)" if rank else "Cause"
            lines.append(f"{label}: {finding.summary}")
            lines += [f"  {line}" for line in finding.evidence]
            lines.append(f"Fix: {finding.remedy}")
        return "\n".join(lines + [f"Note: {caveat}" for caveat in self.caveats])
