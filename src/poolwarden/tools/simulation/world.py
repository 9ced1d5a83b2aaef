"""Runs a scenario: its traffic, instances and server on one virtual clock."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, Final

from poolwarden.core.lanes import Waiter
from poolwarden.core.slots import IN_USE
from poolwarden.diagnosis.view_model import Sample, Totals, build_diagnosis_model
from poolwarden.snapshot import Cause, Diagnosis
from poolwarden.tools.simulation.clock import Clock
from poolwarden.tools.simulation.evidence import SimulatedEvidenceCollector
from poolwarden.tools.simulation.instance import Instance
from poolwarden.tools.simulation.outcomes import Outcomes
from poolwarden.tools.simulation.requests import Route, has_leaked
from poolwarden.tools.simulation.scenario import ARRIVALS, DISTRIBUTIONS, Scenario
from poolwarden.tools.simulation.server import Connection, Server

SAMPLE_COUNT: Final = 120  # per run, whatever its duration
_LONG_WAIT: Final = 3.0


class _TrafficSource:
    """Generates one kind of open-loop traffic. Its requests depend only on the seed."""

    def __init__(
        self, route: Route, random: Random, clock: Clock, instances: Sequence[Instance]
    ) -> None:
        traffic = route.traffic
        self.stopped = False
        self._route = route
        self._random = random
        self._clock = clock
        self._instances = instances
        self._draw_interval = DISTRIBUTIONS[ARRIVALS[traffic.arrivals]](random, 1 / traffic.rate)
        self._draw_sql_time = DISTRIBUTIONS[traffic.distribution](random, traffic.hold)
        self._draw_outside_time = DISTRIBUTIONS[traffic.distribution](random, traffic.outside)
        self._draw_later_sql_time = DISTRIBUTIONS[traffic.distribution](random, traffic.hold_after)
        active_time = traffic.get_active_time(clock.now) + self._draw_interval()
        clock.schedule(traffic.get_clock_time(active_time), self._send_request, active_time)

    def _send_request(self, active_time: float, now: float) -> None:
        if self.stopped:
            return
        route, instances = self._route, self._instances
        traffic = route.traffic
        active_time += self._draw_interval()
        self._clock.schedule(traffic.get_clock_time(active_time), self._send_request, active_time)
        outside = traffic.outside and self._draw_outside_time()
        leaks = traffic.leak > 0 and self._random.random() < traffic.leak
        later_sql_time = traffic.hold_after and self._draw_later_sql_time()
        request = route, self._draw_sql_time(), outside, later_sql_time, leaks
        instance = instances[int(self._random.random() * len(instances))]
        if instance.started:
            instance.arrive(request, now)


class World:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.outcomes = {traffic.name: Outcomes() for traffic in scenario.traffic}
        self.diagnosis: Diagnosis | None = None  # at the latest sample; None if healthy
        self._randoms = {name: Random(f"{scenario.seed} {name}") for name in self.outcomes}
        self._sampled_at = 0.0
        self._totals = Totals()
        self._start_instances(0.0, scenario.stagger)

    @property
    def now(self) -> float:
        return self.clock.now

    def apply_scenario(self, scenario: Scenario, *, restart: bool = False) -> None:
        """Apply `scenario` during a run. A change of `protected` restarts the instances."""
        restart |= scenario.protected != self.scenario.protected
        self.scenario = scenario
        if restart:
            return self._start_instances(self.now, 0.0)
        for instance in self.instances:
            instance.apply_config(scenario.config, self.now)
        for source in self._sources:
            source.stopped = True
        return self._send_traffic()

    def take_sample(self) -> Sample:
        """Take a sample and update `diagnosis`. Wait and hold times are the first traffic's."""
        self._update_diagnosis()
        state_machines = [instance.state_machine for instance in self.instances]
        total = sum(state_machine.open_count for state_machine in state_machines)
        in_use = sum(
            lane.in_use for state_machine in state_machines for lane in state_machine.lanes.values()
        )
        all_outcomes, main = self.outcomes.values(), self.outcomes[self.scenario.traffic[0].name]
        served = sum(each.served for each in all_outcomes)
        errors = sum(each.refused + each.failed for each in all_outcomes)
        totals = Totals(served, errors, main.checkouts, main.wait_time, main.served, main.hold_time)
        rates = totals.subtract(self._totals).compute_rates(self.now - self._sampled_at)
        self._totals, self._sampled_at = totals, self.now
        return Sample(
            time=self.now,
            total=total,
            idle=total - in_use,
            in_use=in_use,
            waiting=sum(state_machine.waiting for state_machine in state_machines),
            **rates,
            cause=self.diagnosis.cause if self.diagnosis else None,
        )

    def _start_instances(self, now: float, stagger: float) -> None:
        scenario = self.scenario
        self.clock = Clock(now)
        self.server = Server(scenario.database, scenario.config.budget)
        self.evidence_collector = SimulatedEvidenceCollector(
            scenario.pool.name or scenario.name, self.server
        )
        self.instances = [
            Instance(scenario, number, self.clock, self.server, self._get_rejection_cause)
            for number in range(scenario.instances)
        ]
        for instance in self.instances:
            self.clock.schedule(now + instance.number * stagger, instance.start, None)
        self.diagnosis = None
        self._rejection_diagnosis: Diagnosis | None = None  # the first since the latest sample
        self._send_traffic()

    def _send_traffic(self) -> None:
        config = self.scenario.config
        self._sources = [
            _TrafficSource(
                Route(traffic, config, self.outcomes[traffic.name]),
                self._randoms[traffic.name],
                self.clock,
                self.instances,
            )
            for traffic in self.scenario.traffic
        ]

    def _get_rejection_cause(
        self, instance: Instance, waiter: Waiter[Connection], now: float
    ) -> str:
        if self._rejection_diagnosis is None:
            self._rejection_diagnosis = self.evidence_collector.diagnose_pool(
                instance.state_machine, now, waiter
            )
        return self._rejection_diagnosis.cause or "undersized"

    def _update_diagnosis(self) -> None:
        diagnosis, self._rejection_diagnosis = self._rejection_diagnosis, None
        unhealthy = list(filter(self.is_unhealthy, self.instances))
        if diagnosis is None and unhealthy:
            worst = max(unhealthy, key=lambda instance: instance.state_machine.waiting)
            diagnosis = self.evidence_collector.diagnose_pool(worst.state_machine, self.now)
        if diagnosis is not None and diagnosis.cause:
            self.diagnosis = diagnosis
        elif not unhealthy:
            self.diagnosis = None

    def is_unhealthy(self, instance: Instance) -> bool:
        """Whether the pool is exhausted, or has a long wait or a hung or leaked connection."""
        state_machine, now = instance.state_machine, self.now
        wait_times = (
            now - lane.head.enqueued_at for lane in state_machine.lanes.values() if lane.queue
        )
        in_use = (slot for slot in state_machine.slots if slot.state is IN_USE)
        return (
            instance.exhaustion_state.raised
            or max(wait_times, default=0) >= _LONG_WAIT
            or any(slot.hung or has_leaked(slot) for slot in in_use)
        )


@dataclass(frozen=True)
class Result:
    scenario: Scenario
    outcomes: dict[str, Outcomes]  # by traffic
    samples: list[Sample]
    diagnosis: Diagnosis | None  # the latest one with the most frequent cause
    peak_connections: int

    def to_dict(self) -> dict[str, Any]:
        scenario, total = self.scenario, Outcomes.sum_outcomes(self.outcomes.values())
        return {
            "scenario": scenario.name,
            "protections": "on" if scenario.protected else "off",
            "seed": scenario.seed,
            "duration": scenario.duration,
            **total.to_dict(),
            "throughput": total.served / scenario.duration,
            "peak_connections": self.peak_connections,
            "cause": self.diagnosis and self.diagnosis.cause,
            "diagnosis": build_diagnosis_model(self.diagnosis),
            "traffic": {name: each.to_dict() for name, each in self.outcomes.items()},
        }


def run_scenario(
    scenario: Scenario, progress: Callable[[float], object] = lambda fraction: None
) -> Result:
    # With no idle holder, multiplexing only adds a tick every 10 ms (benchmark: simulator).
    has_idle_holders = any(traffic.outside or traffic.leak for traffic in scenario.traffic)
    world = World(scenario if has_idle_holders else scenario.replace_fields(multiplex=False))
    samples: list[Sample] = []
    latest: dict[Cause | None, Diagnosis | None] = {}
    for fraction, is_sampled in _iter_checkpoints(scenario):
        world.clock.run_until(scenario.duration * fraction)
        progress(fraction)
        if is_sampled:
            samples.append(world.take_sample())
            latest[samples[-1].cause] = world.diagnosis
    causes = Counter(sample.cause for sample in samples if sample.cause)
    diagnosis = latest[causes.most_common(1)[0][0]] if causes else None
    return Result(scenario, world.outcomes, samples, diagnosis, world.server.peak)


def _iter_checkpoints(scenario: Scenario) -> Iterator[tuple[float, bool]]:
    """Yield (fraction of the duration, whether to sample), often enough to report progress."""
    rate = sum(traffic.rate for traffic in scenario.traffic) + 20 * scenario.instances
    checkpoints_per_sample = 1 + int(rate * scenario.duration / SAMPLE_COUNT / 50_000)
    for index in range(1, SAMPLE_COUNT * checkpoints_per_sample + 1):
        yield index / (SAMPLE_COUNT * checkpoints_per_sample), index % checkpoints_per_sample == 0
