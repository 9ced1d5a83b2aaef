"""What one pool has learned about its server. `Dialect` has the SQL that finds it out."""

import abc
import math
from typing import Any, NamedTuple

from poolwarden.config import Config
from poolwarden.core.budget import MemberTable
from poolwarden.diagnosis.evidence import Capacity
from poolwarden.sql.effects import HIDDEN_EFFECT, SHARES_SESSION, Classifier, Grammar


class HiddenFunction(NamedTuple):
    """A function that may change the session, and that SQL can reach without naming it."""

    description: str
    on_read: bool = True  # False if only a write reaches it, as through a trigger
    is_assumed: bool = False  # the catalog has not been read, so any function may exist


class BudgetLocks(abc.ABC):
    """The server-side locks that enforce a budget: one token for each connection."""

    @abc.abstractmethod
    async def acquire_token(self, connection: Any) -> bool: ...

    @abc.abstractmethod
    async def join_admission_queue(self, connection: Any) -> bool:
        """Take one of the few slots in which a connection may wait for a token."""

    @abc.abstractmethod
    async def leave_admission_queue(self, connection: Any) -> None: ...

    async def restore_token(self, connection: Any) -> None:  # noqa: B027
        """Lock the connection's token again if it was released, or raise."""

    @abc.abstractmethod
    async def exchange_usage(
        self, connection: Any, member: int, wants: int, *, always: bool
    ) -> MemberTable | None:
        """Publish this member's demand, and return every member's usage.

        Unless `always`, returns None while a token is free.
        """


class ServerState:
    def __init__(self, config: Config, name: str, grammar: Grammar) -> None:
        self.config = config
        self.name = name
        self.grammar = grammar
        self.classifier = Classifier(grammar)
        self.enforces_timeouts = False  # if not, the pool stops overdue work itself
        self.idle_limit = config.idle_in_transaction_timeout  # used unless `enforces_timeouts`
        self.can_reset = False  # if not, a dirty connection is replaced
        self.budget_locks: BudgetLocks | None = None
        self.behind_pooler = False  # in transaction mode, so clients share sessions
        self.wants_primary = False  # a write has met a read-only server
        self.advice: str | None = None  # logged once
        self.capacity: Capacity | None = None
        self.has_temp_tables = False  # made by on_connect, so any write can fill them
        self.pooler_is_known = self.is_detecting_pooler = False
        self.is_short_lived = False  # it has one connection, and its predecessors closed quickly
        self.has_invented_pids = False  # a proxy announces backend ids of its own
        self.reads_last_id = False  # some checkout has run a statement with READS_LAST_ID
        self.last_id_call_sites: set[object] = set()  # whose checkouts have read a generated id

        # From the catalog scan.
        self.hidden_function: HiddenFunction | None = None
        self.catalog_version: object = None
        self.trigger_version: object = None
        self.needs_background_scan = False
        self.next_scan_at = -math.inf
        self.resets_before_scan = 0  # if not zero, the first scan has been deferred
        self.update_implied_effects()

    def describe_hidden_effect(self) -> str:
        """Return why statements have HIDDEN_EFFECT, as a noun phrase."""
        if self.config.reset == "always":
            return 'reset="always"'
        if self.hidden_function is None and self.has_temp_tables:
            return "a write that may have filled a temporary table"
        if self.hidden_function is None or self.hidden_function.is_assumed:
            return "a statement that ran before the pool had scanned the catalog"
        return "a trigger, view or policy that may change the session"

    def update_implied_effects(self) -> None:
        """Call after a change to `behind_pooler`, `has_temp_tables` or `hidden_function`."""
        function = self.hidden_function
        on_read = self.config.reset == "always" or (function is not None and function.on_read)
        on_write = function is not None or self.has_temp_tables
        self.classifier.set_implied_effects(
            always=(HIDDEN_EFFECT if on_read else 0)
            | (SHARES_SESSION if self.behind_pooler else 0),
            on_write=HIDDEN_EFFECT if on_write else 0,
        )
