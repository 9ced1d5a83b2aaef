"""One tab's simulation, and its status.

`World.diagnosis` lags the figures: it appears about 3 s into an overload and clears about 2 s
after one. The status is therefore derived from the figures of the same frame, and includes the
diagnosis only while those figures show a symptom.
"""

import math
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, Final

from poolwarden.diagnosis.view_model import PoolViewModel, Sample, build_diagnosis_model, merge_rows
from poolwarden.snapshot import Diagnosis
from poolwarden.text import format_count
from poolwarden.tools.simulation.scenario import Scenario
from poolwarden.tools.simulation.world import World
from poolwarden.tools.web.fixes import IDLE_HOLD_FIX, LEAK_FIX, Fix, suggest_fix
from poolwarden.tools.web.status import (
    Status,
    build_diagnosis_status,
    build_status,
    describe_errors,
    describe_queue,
)

_STEP_TIME_LIMIT: Final = 0.15  # real seconds; a slow machine simulates less and stays responsive
_BACKLOG_WAIT: Final = 0.25  # a longer wait is not random variation in a busy pool
_MAX_STABLE_UTILIZATION: Final = 0.8  # up to this load per connection, a backlog drains quickly
_STATUS_HOLD_TIME: Final = 2.0  # simulated seconds; keeps the headline from flickering
_USAGE_HINT: Final = "Choose a scenario or move a slider. A diagnosis appears here."
_MULTIPLEXING: Final = (
    "They have only read, so the pool detaches them when another request needs a connection, and "
    "no request fails. Turn on “Writes first” to see what it cannot absorb."
)
_LEAK_REMEDY: Final = "acquire the connection in a `with` block. Each leak still costs memory."
_IDLE_HOLD_REMEDY: Final = (
    "release the connection before the call. One write before it would pin the connection."
)


class SimulationRun:
    def __init__(self, scenario: Scenario, run_id: object) -> None:
        self.run_id = run_id
        self.world = World(scenario)
        self._error_rate = 0.0  # of the latest sample
        self._primary_error_count = 0  # of the first traffic, since the start
        self._primary_has_errors = False  # in the latest sample
        self._was_reconfigured = False  # during the current symptoms
        self._queued_at = self._symptom_at = self._detached_at = -math.inf
        self._backlogs: set[tuple[int, str]] = set()  # instance number and call site

    def apply_scenario(self, scenario: Scenario, *, restart: bool) -> None:
        if restart or self.world.scenario != scenario:
            self.world.apply_scenario(scenario, restart=restart)
            self._was_reconfigured = True

    def advance_clock(self, seconds: float) -> list[Sample]:
        """Sample at each whole second, so that the run is identical at any speed."""
        world, samples = self.world, []
        end, deadline = world.now + seconds, time.monotonic() + _STEP_TIME_LIMIT
        while (second := math.floor(world.now) + 1) <= end:
            world.clock.run_until(second)
            samples.append(self._record_sample())
            if time.monotonic() > deadline:
                return samples
        world.clock.run_until(end)
        return samples

    def build_frame(self) -> dict[str, Any]:
        world = self.world
        pools = [
            world.evidence_collector.describe_pool(instance, world.now)
            | {"process": instance.number + 1}
            for instance in world.instances
        ]
        holders, waiters = merge_rows(pools, "holders"), merge_rows(pools, "waiters")
        status, diagnosis = self._evaluate_status(pools, holders, waiters)
        needs_fix = diagnosis is not None and status["severity"] == "error"
        fix = suggest_fix(diagnosis, world.scenario) if diagnosis and needs_fix else None
        if multiplexing := self._evaluate_multiplexing(holders):
            (status, fix), diagnosis = multiplexing, None
        for pool, instance in zip(pools, world.instances, strict=True):
            pool["unhealthy"] = diagnosis is not None and world.is_unhealthy(instance)
        return {
            "time": world.now,
            "pools": pools,
            "holders": holders,
            "waiters": waiters,
            "status": status,
            "diagnosis": build_diagnosis_model(diagnosis),
            "fix": fix,
        }

    def _record_sample(self) -> Sample:
        sample = self.world.take_sample()
        outcomes = self.world.outcomes[self.world.scenario.traffic[0].name]
        error_count = outcomes.refused + outcomes.failed
        self._primary_has_errors = error_count > self._primary_error_count
        self._primary_error_count, self._error_rate = error_count, sample.errors
        return sample

    def _evaluate_status(
        self,
        pools: Sequence[PoolViewModel],
        holders: Sequence[PoolViewModel],
        waiters: Sequence[PoolViewModel],
    ) -> tuple[Status, Diagnosis | None]:
        """Return the status, and the diagnosis if the status is based on it."""
        world, diagnosis = self.world, self.world.diagnosis
        if waiters:
            self._queued_at = world.now
        lossy_instances = [
            instance
            for instance, pool in zip(world.instances, pools, strict=True)
            if any(row["state"] in ("leaked", "dead") for row in pool["holders"])
        ]
        if lossy_instances and diagnosis is None:  # a connection was lost after the latest sample
            diagnosis = world.evidence_collector.diagnose_pool(
                lossy_instances[0].state_machine, world.now
            )
        self._update_backlogs(pools)
        is_contended = bool(waiters) or any(pool["shedding"] for pool in pools)
        has_symptom = bool(
            lossy_instances or self._backlogs or self._error_rate or (diagnosis and is_contended)
        )
        if has_symptom:
            self._symptom_at = world.now
        elif world.now - self._symptom_at >= _STATUS_HOLD_TIME:
            self._was_reconfigured = False
        symptoms = describe_queue(waiters), describe_errors(self._error_rate)
        may_recover = not lossy_instances and (has_symptom or self._was_reconfigured)
        if may_recover and self._is_recovering(diagnosis, pools, holders):
            summary = "The pool has enough connections for the current load."
            return build_status("warning", "Recovering", summary, *symptoms), None
        if not has_symptom:
            return self._build_healthy_status(waiters), None
        if diagnosis and (view_model := build_diagnosis_model(diagnosis)):
            return self._build_lane_status(diagnosis, view_model, waiters), diagnosis
        if self._error_rate:
            return build_status("error", "Requests are failing", *symptoms), None
        summary = "A diagnosis follows if the waits stay long for about 3 s."
        return build_status("warning", "Requests are queueing", *symptoms, summary), None

    def _evaluate_multiplexing(self, holders: Sequence[PoolViewModel]) -> tuple[Status, Fix] | None:
        """Return a status for leaks or idle holds that, with multiplexing, affect no request."""
        scenario, now = self.world.scenario, self.world.now
        primary = scenario.traffic[0]
        counts: Counter[str] = Counter()
        for row in holders:
            counts[row["state"]] += row["count"]
        if counts["detached"]:
            self._detached_at = now
        if not scenario.can_detach(primary) or self._backlogs or self._error_rate or counts["dead"]:
            return None
        if leak_count := counts["leaked"] + counts["detached_leak"]:
            subject = f"{format_count(leak_count, 'checkout')} leaked at {primary.site}."
            status = build_status("warning", "Connection leak, survived", subject, _MULTIPLEXING)
            status["remedy"] = _LEAK_REMEDY
            return status, LEAK_FIX
        if primary.outside and now - self._detached_at < _STATUS_HOLD_TIME:
            subject = f"Requests hold their connections outside SQL, at {primary.site}."
            status = build_status("warning", "Held while idle, survived", subject, _MULTIPLEXING)
            status["remedy"] = _IDLE_HOLD_REMEDY
            return status, IDLE_HOLD_FIX
        return None

    def _update_backlogs(self, pools: Sequence[PoolViewModel]) -> None:
        """A queue becomes a backlog when it is long or slow, and remains one until it is empty."""
        self._backlogs = {
            (pool["process"], row["site"])
            for pool in pools
            for row in pool["waiters"]
            if row["longest"] >= _BACKLOG_WAIT
            or row["count"] > pool["max_size"]
            or (pool["process"], row["site"]) in self._backlogs
        }

    def _build_healthy_status(self, waiters: Sequence[PoolViewModel]) -> Status:
        world = self.world
        if world.now - self._queued_at < _STATUS_HOLD_TIME:
            summary = "Some requests wait briefly, and none fails."
            return build_status("info", "Busy", summary, describe_queue(waiters))
        for traffic in world.scenario.traffic:
            delay = traffic.get_clock_time(traffic.get_active_time(world.now)) - world.now
            if traffic.quiet and round(delay) > 0:
                summary = f"The {traffic.name} traffic starts in {round(delay)} s."
                return build_status("ok", "Nothing is wrong", summary)
        return build_status("ok", "Nothing is wrong", _USAGE_HINT)

    def _build_lane_status(
        self, diagnosis: Diagnosis, view_model: PoolViewModel, waiters: Sequence[PoolViewModel]
    ) -> Status:
        """A diagnosis of another lane is contained only if the first traffic is unaffected."""
        scenario = self.world.scenario
        if not scenario.is_contained(diagnosis):
            return build_diagnosis_status(view_model)
        primary = scenario.traffic[0]
        rows = [row for row in waiters if row["site"] == primary.site]
        queue = describe_queue(rows, f"{primary.name} request")
        if self._primary_has_errors or any(site == primary.site for _, site in self._backlogs):
            detail = f"Lane “{diagnosis.lane}” leaves too few for the {primary.name} traffic."
            return build_diagnosis_status(view_model, f"{detail} {queue}".strip())
        status = build_diagnosis_status(view_model, queue or f"Only lane “{diagnosis.lane}” waits.")
        return build_status("warning", f"{status['headline']}, contained", status["summary"])

    def _is_recovering(
        self,
        diagnosis: Diagnosis | None,
        pools: Sequence[PoolViewModel],
        holders: Sequence[PoolViewModel],
    ) -> bool:
        """Return whether the symptoms are the remainder of an overload that has ended.

        A draining backlog consists of many short holds, which the pool diagnoses as `undersized`.
        """
        scenario = self.world.scenario
        primary = scenario.traffic[0]
        other_in_use = sum(row["count"] for row in holders if row["site"] != primary.site)
        capacity = _get_capacity(scenario, pools) - other_in_use
        if scenario.get_load(primary) > capacity * _MAX_STABLE_UTILIZATION:
            return False
        if diagnosis is None:
            return self._was_reconfigured
        if diagnosis.cause == "undersized":
            return True
        is_hold_time = diagnosis.cause in ("slow_query", "held_idle")
        return (
            self._was_reconfigured and is_hold_time and diagnosis.findings[0].site == primary.site
        )


def _get_capacity(scenario: Scenario, pools: Sequence[PoolViewModel]) -> int:
    """Return the number of connections that all instances can use under an evenly spread load."""
    config = scenario.config
    capacity = config.max_size * scenario.instances
    if config.budget:
        return min(capacity, config.budget)
    if capacity > (scenario.database.max_connections or capacity):
        return int(min(pool["total"] for pool in pools)) * scenario.instances
    return capacity
