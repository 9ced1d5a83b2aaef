"""Describes checkouts as `Holder` values: cheaply for a snapshot, or with every stack read."""

import functools
import re
import sys
from dataclasses import replace
from itertools import islice
from time import monotonic
from typing import Any, Final

from poolwarden.callsites import activities, requests, stacks
from poolwarden.callsites.resolver import CallSite, get_function_name
from poolwarden.callsites.trace_context import get_trace_id
from poolwarden.connections.context import PoolContext
from poolwarden.connections.entry import PoolEntry
from poolwarden.core.slots import IN_USE
from poolwarden.core.statistics import LongHold
from poolwarden.detectors.ownership import CheckoutSnapshot, OwnershipResolver
from poolwarden.detectors.statement_counter import read_statement_count
from poolwarden.diagnosis.evidence import WORKER_THREAD_QUEUE
from poolwarden.snapshot import Activity, Holder
from poolwarden.sql.redaction import redact_sql
from poolwarden.text import make_printable

_MAX_FRAMES: Final = 20
# Redaction delays a timeout, so after this many characters ended holds are listed without SQL.
_MAX_REDACTED_LENGTH: Final = 200_000
_MAX_SAMPLED_WAITERS: Final = 10
_LISTEN: Final = re.compile(r"(?i)\s*listen\b")


class HolderCollector:
    """A pool's holders at one instant. It refers to frames, so it must not be kept."""

    def __init__(self, context: PoolContext[PoolEntry]) -> None:
        self._context = context
        with context.lock:
            self.holds = [
                CheckoutSnapshot.from_entry(slot)
                for slot in context.state_machine.slots
                if slot.state is IN_USE
            ]
            self.now = monotonic()
        self.scoped_sites: set[str] = set()  # among the holds described so far
        self.event_loops: list[object] = []  # one for each examined holder that needs one
        # Not functools.cache: a cycle through `self` would keep frames, and so leaked proxies.
        self._redacted: dict[str, str] = {}
        self._redacted_length = 0
        self._site_fields: dict[object, dict[str, Any]] = {}
        self._applications: dict[int, Any] = {}

    def build_holder(self, hold: CheckoutSnapshot) -> Holder:
        """Describe `hold` without reading any stack."""
        running = max(self.now - hold.sql_since, 0.0) if hold.sql_since else None
        held = max(self.now - hold.acquired_at, 0.0)
        return Holder(
            **self._describe_site(hold.site),
            lane=hold.lane,
            held=held,
            sql_time=min(float(hold.sql_time) + (running or 0.0), held),
            running=running,
            quiet=None if hold.sql_since else max(min(self.now - hold.sql_ended, held), 0.0),
            statement=self._redact(hold.statement),
            in_transaction=hold.in_transaction,
            backend=None if hold.is_detached else hold.entry.connection.backend,
            detached=hold.is_detached,
        )

    def describe_ended(self, hold: LongHold, lane: str, *, is_dropped: bool) -> Holder:
        can_redact = self._redacted_length < _MAX_REDACTED_LENGTH
        statement_count, mean_statement_time = read_statement_count(hold.sql_time)
        return Holder(
            **self._describe_site(hold.site),
            lane=lane,
            held=hold.end - hold.start,
            sql_time=float(hold.sql_time),
            statement=(
                self._redact(hold.statement)
                if can_redact or hold.statement in self._redacted
                else None
            ),
            in_transaction=hold.transactional,
            abandoned=is_dropped,
            ended=max(self.now - hold.end, 0.0),
            request=self._find_request_by_site(hold.site),
            statement_count=statement_count,
            mean_statement_time=mean_statement_time,
        )

    def build_detailed_holder(self, hold: CheckoutSnapshot) -> Holder:
        """Describe `hold`, with what its request is doing now."""
        holder = self.build_holder(hold)
        user = self.ownership.find_user(hold)
        if not hold.is_active:  # so `user` may be doing other work
            return replace(holder, request=self._find_request_by_site(hold.site))
        if user is None and self.ownership.is_abandoned(hold):
            result = replace(holder, abandoned=True, request=self._find_request_by_site(hold.site))
        else:
            result = self._add_execution_state(holder, hold, self._trace_chain(user))
        result = replace(result, pinned_by=self._find_pin_reason(hold))
        # After a release, only the request is still known to be this hold's.
        return result if hold.is_active else replace(holder, request=result.request)

    def format_current_frames(self, hold: CheckoutSnapshot) -> list[str]:
        stack = self.ownership.graph.join_stacks(self._trace_chain(self.ownership.find_user(hold)))
        return stacks.format_application_frames(stack, hold.site)[:_MAX_FRAMES]

    @functools.cached_property
    def ownership(self) -> OwnershipResolver:
        return OwnershipResolver(self._context, self.holds)

    def _trace_chain(self, user: object) -> list[object]:
        ownership = self.ownership
        return [] if user is None else ownership.graph.trace_chain(user, ownership.waiters)

    def _add_execution_state(
        self, holder: Holder, hold: CheckoutSnapshot, chain: list[object]
    ) -> Holder:
        graph, site = self.ownership.graph, hold.site
        stack = graph.join_stacks(chain)
        if loop := graph.find_required_loop(chain):
            self.event_loops.append(loop)
        if (request := requests.find_request(stack)) and request.application:
            self._applications[id(request.application)] = request.application
        label = (request and request.label) or self._find_request_by_site(site)
        activity = self._find_activity(hold, chain, stack)
        if activity is None and (label or "").startswith(requests.WEBSOCKET):
            activity = "websocket"
        waiting_at = None
        if not hold.sql_since:
            activity, waiting_at = self._find_wait(hold, chain, activity)
        contexts = (context for owner in chain if (context := graph.get_context(owner)))
        statement_count, mean_statement_time = read_statement_count(hold.sql_time)
        return replace(
            holder,
            stack=(*holder.stack, *stacks.format_callers(stack, site)[:_MAX_FRAMES]),
            statement="COMMIT" if activity == "commit" else holder.statement,
            now_at=stacks.format_position(stack, site),
            now_from=stacks.format_unrecorded_caller(stack, site),
            waiting_at=waiting_at,
            request=label,
            trace_id=next(filter(None, map(get_trace_id, contexts)), None),
            activity=activity,
            statement_count=statement_count,
            mean_statement_time=mean_statement_time,
        )

    def _find_activity(
        self, hold: CheckoutSnapshot, chain: list[object], stack: stacks.Stack
    ) -> Activity | None:
        leaf = chain[0] if chain else None
        # The graph omits the pool's and the driver's frames on a thread, so read those again.
        call_activity = activities.find_call_activity(
            stacks.walk_stack(sys._current_frames().get(leaf))
            if isinstance(leaf, int)
            else self.ownership.graph.get_stack(leaf)
        )
        if hold.sql_since:
            return call_activity if call_activity in ("commit", "decoding", "listen") else None
        # asyncpg's `add_listener` sends LISTEN by itself.
        raw = None if hold.is_detached else hold.entry.connection.raw
        has_listeners = getattr(raw, "_listeners", None)
        if has_listeners or _LISTEN.match(hold.statement or ""):
            return "listen"
        if call_activity not in (None, "commit"):
            return call_activity
        return activities.find_request_activity(stack)

    def _find_wait(
        self, hold: CheckoutSnapshot, chain: list[object], activity: Activity | None
    ) -> tuple[Activity | None, str | None]:
        """Return the holder's activity, and the checkout that keeps it from continuing."""
        ownership, leaf = self.ownership, chain[0] if chain else None
        if waiter := ownership.waiters.get(leaf):
            return activity, make_printable(str(waiter.site.origin))
        if waiter := ownership.find_loop_blocker(leaf):
            return "blocking_checkout", make_printable(str(waiter.site.origin))
        functions = {frame.f_code.co_name for frame in ownership.graph.get_stack(leaf)}
        needs_thread = "run_sync_in_worker_thread" in functions
        is_queued = needs_thread and "acquire_on_behalf_of" in functions  # at the limiter
        is_between_threads = needs_thread or (leaf is None and hold.site.frames[0].is_generator)
        if is_between_threads and ownership.are_workers_all_waiting:
            return "thread_queue", WORKER_THREAD_QUEUE
        return activity or ("thread_queue" if is_queued else None), None

    def _find_pin_reason(self, hold: CheckoutSnapshot) -> str | None:
        """Return why an idle holder cannot be detached, if this pool detaches any."""
        config, proxy = self._context.state_machine.config, hold.proxy_ref()
        can_detach = (
            config.multiplex and config.max_size > 1 and self._context.factory.can_multiplex
        )
        if not can_detach or hold.is_detached or hold.sql_since:
            return None
        with self._context.lock:  # which keeps the checkout from being released or detached
            if not hold.is_active or not hold.entry.connection.can_detach:
                return None
            checkout = hold.entry.checkout
            # A proxy is bound to its checkout only once its holder has woken up.
            is_bound = getattr(proxy, "_pw_checkout", None) is checkout
            get_proxy_reason = getattr(proxy, "_pw_get_pin_reason", None) if is_bound else None
            return checkout.get_pin_reason() or (get_proxy_reason() if get_proxy_reason else None)

    def _find_request_by_site(self, site: CallSite) -> str | None:
        """Return the route of a hold whose request has no stack, if `site` identifies one."""
        if site.route:
            return requests.format_django_route(*site.route)
        labels = (self._endpoint_labels.get(location.code) for location in site.frames)
        return next(filter(None, labels), None)

    @functools.cached_property
    def waiter_requests(self) -> list[requests.Request]:
        """The requests of a sample of the waiters."""
        owners = islice(self.ownership.waiters, _MAX_SAMPLED_WAITERS)
        joined = (self.ownership.graph.join_stacks(self._trace_chain(owner)) for owner in owners)
        return list(filter(None, map(requests.find_request, joined)))

    @functools.cached_property
    def _endpoint_labels(self) -> dict[Any, str | None]:
        for request in self.waiter_requests:
            if request.application:
                self._applications[id(request.application)] = request.application
        return requests.map_endpoints(self._applications.values())

    def _describe_site(self, site: CallSite) -> dict[str, Any]:
        if site.frames not in self._site_fields:
            location = make_printable(site.origin.location)
            self._site_fields[site.frames] = {
                "site": location,
                "function": make_printable(get_function_name(site.origin.code)),
                "stack": tuple(make_printable(str(frame)) for frame in site.frames),
            }
            if site.origin.is_scoped:
                self.scoped_sites.add(location)
        return self._site_fields[site.frames]

    def _redact(self, sql: str | None) -> str | None:
        if not sql or (server := self._context.server) is None:
            return None
        if sql not in self._redacted:
            self._redacted_length += len(sql)
            self._redacted[sql] = redact_sql(sql, server.grammar.dialect)
        return self._redacted[sql]
