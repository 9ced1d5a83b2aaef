"""Collects evidence from a simulated pool for the production diagnosis code."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from poolwarden.core.lanes import Waiter
from poolwarden.core.slots import CLOSING, IN_USE, OPENING
from poolwarden.core.snapshots import build_snapshot
from poolwarden.core.state_machine import PoolStateMachine
from poolwarden.core.statistics import LongHold
from poolwarden.diagnosis.causes import diagnose
from poolwarden.diagnosis.evidence import ProbeResult, collect_evidence
from poolwarden.diagnosis.view_model import (
    PoolViewModel,
    SlotDisplayState,
    build_view_model,
    get_display_state,
)
from poolwarden.snapshot import Diagnosis, Finding, Holder
from poolwarden.sql.redaction import redact_sql
from poolwarden.text import format_duration, make_printable
from poolwarden.tools.simulation.instance import Instance
from poolwarden.tools.simulation.requests import Borrower, has_leaked
from poolwarden.tools.simulation.scenario import Traffic
from poolwarden.tools.simulation.server import Connection, Server
from poolwarden.watch.detached import DetachedGroup, add_detached_rows


class SimulatedEvidenceCollector:
    def __init__(self, name: str, server: Server) -> None:
        self._name = name
        self._server = server
        self._holder_templates: dict[tuple[str, str], Holder] = {}

    def _build_holder(self, connection: Connection, now: float) -> Holder:
        checkout = connection.checkout
        traffic, held = checkout.site, now - checkout.acquired_at
        borrower: Borrower | None = checkout.proxy_ref
        started_at = borrower.statement_started_at if borrower else checkout.acquired_at
        in_sql, is_leaked = now < checkout.sql_ended, has_leaked(connection)
        return replace(
            self._get_holder_template(traffic, checkout.lane.name),
            held=held,
            sql_time=checkout.sql_time - max(checkout.sql_ended - now, 0.0),
            running=now - started_at if in_sql else None,
            quiet=None if in_sql else now - checkout.sql_ended,
            in_transaction=checkout.transactional,
            now_at=None if in_sql or is_leaked else make_printable(traffic.outside_at) or None,
            abandoned=is_leaked,
            pinned_by="an uncommitted write" if traffic.writes_first and not in_sql else None,
        )

    def diagnose_pool(
        self,
        state_machine: PoolStateMachine[Connection],
        now: float,
        refused: Waiter[Connection] | None = None,
    ) -> Diagnosis:
        """Return what `pool.diagnose()` would, or the diagnosis of the `refused` waiter."""
        lane, since = (refused.lane, refused.enqueued_at) if refused else (None, None)
        evidence, lanes, past = collect_evidence(state_machine, self._name, now, lane, since)
        in_use = [
            slot
            for slot in state_machine.slots
            if slot.state is IN_USE and slot.checkout.lane in lanes
        ]
        holders = [self._build_holder(connection, now) for connection in in_use]
        if hung := [holder for holder, slot in zip(holders, in_use, strict=True) if slot.hung]:
            return self._diagnose_dropped_connections(hung, evidence.size)
        holders += [self._build_past_holder(hold, name, now) for name, hold in past]
        probe = ProbeResult(free_slots=self._server.free_slots)
        return diagnose(replace(evidence, holders=tuple(holders), probe_result=probe))

    def describe_pool(self, instance: Instance, now: float) -> PoolViewModel:
        state_machine = instance.state_machine
        in_use = {
            slot: self._build_holder(slot, now)
            for slot in state_machine.slots
            if slot.state is IN_USE
        }

        def get_slot_display_state(slot: Connection) -> SlotDisplayState:
            if slot.state is OPENING:
                return "opening"
            if slot in in_use:
                return "dead" if slot.hung else get_display_state(in_use[slot])
            return "dead" if slot.state is CLOSING or self._server.is_dropped(slot, now) else "idle"

        queues = (lane.queue for lane in state_machine.lanes.values())
        waits = (
            (waiter.site.site, now - waiter.enqueued_at) for queue in queues for waiter in queue
        )
        display_states = list(map(get_slot_display_state, state_machine.slots))
        holders = ((holder, get_slot_display_state(slot)) for slot, holder in in_use.items())
        snapshot = build_snapshot(state_machine, self._name)
        view_model = build_view_model(snapshot, display_states, holders, waits)
        return add_detached_rows(view_model, self._iter_detached_groups(instance, now))

    def _iter_detached_groups(self, instance: Instance, now: float) -> Iterator[DetachedGroup]:
        by_name: dict[str, list[Connection]] = defaultdict(list)
        for placeholder in instance.state_machine.detached:
            by_name[placeholder.checkout.site.name].append(placeholder)
        for group in by_name.values():
            oldest = min(group, key=lambda slot: slot.checkout.acquired_at)
            yield DetachedGroup(self._build_holder(oldest, now), len(group))
        for leaks in instance.multiplexer.leaks.values():
            template = self._get_holder_template(leaks.traffic, leaks.traffic.lane)
            held = now - leaks.oldest_acquired_at
            yield DetachedGroup(replace(template, held=held, abandoned=True), leaks.count)

    def _build_past_holder(self, hold: LongHold, lane: str, now: float) -> Holder:
        return replace(
            self._get_holder_template(hold.site, lane),
            held=hold.end - hold.start,
            sql_time=hold.sql_time,
            in_transaction=hold.transactional,
            ended=now - hold.end,
        )

    def _get_holder_template(self, traffic: Traffic, lane: str) -> Holder:
        if (key := (traffic.name, lane)) not in self._holder_templates:
            self._holder_templates[key] = Holder(
                site=make_printable(traffic.site),
                function=make_printable(traffic.function),
                statement=redact_sql(traffic.statement),
                lane=lane,
                held=0.0,
            )
        return self._holder_templates[key]

    def _diagnose_dropped_connections(self, hung: list[Holder], size: int) -> Diagnosis:
        """Diagnose checkouts of dropped connections, which occur only with protections off."""
        finding = Finding(
            cause="unreachable",
            share=len(hung) / size,
            summary="connections were dropped while idle, and queries on them hang.",
            evidence=(
                f"{len(hung)} of {size} were checked out without validation, "
                f"after over {format_duration(self._server.idle_drop)} of idle time",
                f"the oldest query has had no response for "
                f"{format_duration(max(h.held for h in hung))}",
            ),
            remedy="ping idle connections (keepalive), and validate each at checkout.",
        )
        caveat = "only the simulator can see this. To the application it looks like slow SQL."
        return Diagnosis(
            pool=self._name, findings=(finding,), holders=tuple(hung), caveats=(caveat,)
        )
