"""The seeded set. An incident's label is the cause that is induced in it, and nothing else."""

from dataclasses import dataclass
from itertools import cycle, islice
from random import Random

TARGET_ACCURACY = 0.98
PIN = "SELECT pg_advisory_lock_shared(0)"  # keeps multiplexing from detaching an idle holder
VARIANTS = {
    "leak": ["remember", "fail", "beside_busy"],
    "slow_query": ["report", "export", "recurring"],
    "held_idle": ["pay", "ship", "recurring"],
    "lock_wait": ["foreign_row", "foreign_table", "foreign_advisory", "ours", "hot_row"],
    "undersized": ["steady", "burst", "workers"],
    "deadlock": ["transfer", "refund", "gather", "task_group"],
    "server_full": ["some_slots", "no_slots"],
    "unreachable": ["refused", "silent", "goes_down", "no_database"],
    None: ["steady", "workers"],  # the controls: busy, and healthy
}
RUNTIMES = ["threads", "asyncio", "threads", "asyncpg"]
HELPERS = ["none", "function", "contextmanager", "class", "nested", "repository"]
_MIXABLE = ["leak", "slow_query", "held_idle"]


@dataclass(frozen=True, kw_only=True)
class Incident:
    seed: int
    cause: str | None
    variant: str
    runtime: str
    helper: str
    size: int
    timeout: float
    long_hold: float  # of a fault that recurs
    short_hold: float  # of healthy work
    in_sql: bool  # whether healthy work spends that in the server
    background: float  # healthy traffic, as a share of the pool
    overload: float  # demand over capacity, where a fault recurs
    secondary_cause: str | None  # a second cause, which takes up to a third of the pool

    def __str__(self):
        mixed = f" with {self.secondary_cause}" if self.secondary_cause else ""
        return f"{self.cause or 'healthy'}-{self.variant}{mixed}-{self.runtime}-{self.helper}"


def plan(seed, each):
    """`each` incidents of every cause, and as many controls."""
    random = Random(seed)
    incidents = [
        _draw_incident(random, cause, variant)
        for cause, variants in VARIANTS.items()
        for variant in islice(cycle(random.sample(variants, len(variants))), each)
    ]
    random.shuffle(incidents)
    return incidents


def _draw_incident(random, cause, variant):
    size = random.choice([2, 3, 4, 5, 6, 8, 10, 12, 16, 20])
    if cause in ("undersized", "server_full", None) or variant == "beside_busy":
        size = random.choice([3, 4, 5, 6, 8])  # overloading more would measure the CPU
    needs_tasks = variant in ("gather", "task_group")
    mixable = (
        cause not in ("deadlock", "server_full", "unreachable", None) and variant != "beside_busy"
    )
    mixed = mixable and size >= 4 and random.random() < 0.5
    return Incident(
        seed=random.randrange(2**32),
        cause=cause,
        variant=variant,
        runtime=random.choice(RUNTIMES[1::2] if needs_tasks else RUNTIMES),
        helper=random.choice(HELPERS),
        size=size,
        timeout=round(random.uniform(0.3, 1.5) if cause else random.uniform(2, 5), 2),
        long_hold=round(random.uniform(0.15, 0.6), 3),
        short_hold=round(random.uniform(min(0.006 * size, 0.05), 0.06 if cause else 0.05), 3),
        in_sql=random.random() < 0.5,
        background=random.choice([0, 0.03, 0.1]),
        overload=round(random.uniform(2, 3), 1),
        secondary_cause=random.choice([c for c in _MIXABLE if c != cause]) if mixed else None,
    )
