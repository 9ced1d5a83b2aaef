"""The audit's rules by name, and a finding with its location."""

from dataclasses import dataclass, field
from typing import Final

from poolwarden.tools.audit.settings import Location
from poolwarden.tools.common.findings import Finding

EXHAUSTION_RULES: Final = {
    "oversubscribed": "The pools can open more connections than the server or PgBouncer accepts.",
    "unbounded_pool": "Nothing limits how many connections a process opens.",
    "floors_fill_server": "The pools' minimum sizes alone take every slot.",
    "pgbouncer_oversubscribed": "PgBouncer can open more connections than the server accepts.",
}
RULES: Final = EXHAUSTION_RULES | {
    "budget_too_small": "A budget is below the number of processes during a deploy.",
    "budget_cannot_work": "A pool with a budget connects to PgBouncer, MySQL or SQLite.",
    "ignored_setting": "A key is misspelled or misplaced, so it has no effect.",
    "outlives_idle_drop": "A connection can stay idle until the network or the server closes it.",
    "long_checkout_timeout": "A checkout timeout is disabled, or is set to over 10 s.",
    "leak_detection_off": "No leak threshold is in effect.",
    "no_statement_timeout": "No timeout limits a statement.",
    "no_idle_in_transaction_timeout": "No timeout limits an idle transaction.",
}


@dataclass(frozen=True)
class AuditFinding(Finding):
    location: Location = field(kw_only=True)
    """The setting to change."""
