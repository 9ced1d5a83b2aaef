import gc
import tracemalloc

import pytest

from poolwarden.config import Config, Lane
from poolwarden.diagnosis.erlang import wait_probability
from poolwarden.tools.simulation.presets import PRESETS
from poolwarden.tools.simulation.scenario import DISTRIBUTIONS, Database, Scenario, Traffic
from poolwarden.tools.simulation.world import World, run_scenario


def build_scenario(size=10, duration=60, options=(), database=(), **traffic):
    return Scenario(
        traffic=(Traffic(**traffic),),
        pool=Config(min_size=size, max_size=size, **dict(options)),
        database=Database(**dict(database)),
        duration=duration,
    )


def run_both_modes(name):
    return [
        run_scenario(PRESETS[name].replace_fields(protected=mode)).to_dict()
        for mode in (False, True)
    ]


@pytest.mark.parametrize(("rate", "hold", "size"), [(500, 0.02, 15), (100, 0.02, 4)])
def test_waits_match_erlang_c(rate, hold, size):
    summary = run_scenario(build_scenario(size, 300_000 / rate, rate=rate, hold=hold)).to_dict()
    probability = wait_probability(rate * hold, size)
    assert summary["wait_probability"] == pytest.approx(probability, rel=0.05)
    assert summary["wait_mean"] == pytest.approx(probability / (size / hold - rate), rel=0.1)
    assert summary["refused"] == 0


def test_constant_holds_match_m_d_1_wait():
    summary = run_scenario(
        build_scenario(1, 3000, rate=25, hold=0.02, distribution="constant")
    ).to_dict()
    assert summary["wait_mean"] == pytest.approx(0.01, rel=0.05)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_distribution_has_requested_mean(distribution):
    result = run_scenario(build_scenario(50, 20, rate=1000, hold=0.01, distribution=distribution))
    outcomes = result.outcomes["requests"]
    assert outcomes.hold_time / outcomes.served == pytest.approx(0.01, rel=0.03)


def test_run_is_determined_by_seed():
    scenario = PRESETS["external-call"]
    assert run_scenario(scenario) == run_scenario(scenario)
    assert run_scenario(scenario).samples != run_scenario(scenario.replace_fields(seed=1)).samples


@pytest.mark.parametrize(
    ("name", "off", "on"),
    [
        ("normal", None, None),
        ("slow-query-storm", "slow_query", "slow_query"),
        ("leak", "leak", "leak"),
        ("undersized", "undersized", "undersized"),
        ("external-call", "held_idle", None),
        ("idle-drop", "unreachable", None),
    ],
)
def test_preset_has_expected_cause_and_same_requests_in_both_modes(name, off, on):
    unprotected, protected = run_both_modes(name)
    assert (unprotected["cause"], protected["cause"]) == (off, on)
    assert unprotected["requests"] == protected["requests"]


def test_lane_prevents_batch_from_starving_api():
    unprotected, protected = (mode["traffic"]["api"] for mode in run_both_modes("slow-query-storm"))
    assert unprotected["refused"] > 100
    assert protected["refused"] == 0
    assert protected["wait_p99"] < 0.05


def test_budget_serves_all_instances_below_server_limit():
    unprotected, protected = run_both_modes("fleet")
    assert (unprotected["cause"], unprotected["peak_connections"]) == ("server_full", 100)
    assert unprotected["refused"] > 10_000
    assert (protected["cause"], protected["refused"]) == (None, 0)
    assert protected["peak_connections"] < 100


def test_insufficient_budget_is_enforced_and_diagnosed():
    result = run_scenario(
        PRESETS["fleet"].replace_fields(budget=20, rate=600, stagger=0, duration=15)
    )
    assert max(sample.total for sample in result.samples) == 20
    assert result.diagnosis.cause == "server_full"
    assert "budget of 20" in str(result.diagnosis)


def test_keepalive_prevents_idle_drop():
    unprotected, protected = run_both_modes("idle-drop")
    assert unprotected["refused"] > 1000
    assert protected["refused"] == protected["failed"] == 0


def test_validation_survives_idle_drop_without_keepalive():
    summary = run_scenario(PRESETS["idle-drop"].replace_fields(keepalive=None)).to_dict()
    assert summary["refused"] == summary["failed"] == 0
    assert summary["wait_p99"] > 0.1


def test_shedding_keeps_waits_short_at_twice_capacity():
    scenario = build_scenario(duration=60, rate=400, hold=0.05)
    unprotected, protected = (
        run_scenario(scenario.replace_fields(protected=mode)) for mode in (False, True)
    )
    assert unprotected.samples[-1].wait > 4
    assert sorted(sample.wait for sample in protected.samples)[60] < 0.1
    assert protected.to_dict()["throughput"] > 190


def test_read_only_leaks_are_detached_and_still_diagnosed():
    summary = run_scenario(PRESETS["leak"]).to_dict()
    assert (summary["refused"], summary["cause"]) == (0, "leak")
    assert summary["leaked"] > summary["detaches"] >= summary["leaked"] - 10 > 20


def test_detached_leaks_are_counted_without_keeping_placeholders():
    world = World(build_scenario(rate=100, hold=0.001, leak=1))
    world.clock.run_until(20)
    [instance] = world.instances
    view_model = world.evidence_collector.describe_pool(instance, world.now)
    assert view_model["detached"] == world.outcomes["requests"].detaches > 1800
    assert not instance.state_machine.detached


def test_multiplexing_serves_ten_times_the_traffic_of_pinned_holders():
    scenario = build_scenario(4, 30, rate=150, hold=0.001, outside=0.3, hold_after=0.001)
    multiplexed = run_scenario(scenario).to_dict()
    assert multiplexed["refused"] == multiplexed["failed"] == 0
    assert 0 < multiplexed["reattach_wait_mean"] < 0.05
    for change in ({"writes_first": True}, {"multiplex": False}):
        pinned = run_scenario(scenario.replace_fields(**change)).to_dict()
        assert (pinned["detaches"], pinned["cause"]) == (0, "held_idle")
        assert multiplexed["served"] > 10 * pinned["served"]


@pytest.mark.parametrize(
    ("size", "rate", "multiplex", "is_detached"),
    [(50, 10, True, False), (1, 10, True, False), (50, 10, "always", True)],
)
def test_detach_needs_contention_and_two_connections(size, rate, multiplex, is_detached):
    scenario = build_scenario(size, 10, {"multiplex": multiplex}, rate=rate, hold=0.01, outside=0.3)
    assert bool(run_scenario(scenario).to_dict()["detaches"]) == is_detached


def test_reattachment_times_out_behind_pinned_holders():
    reader = Traffic(name="reader", rate=5, hold=0.01, outside=3, hold_after=0.01, busy=2)
    writer = Traffic(name="writer", rate=5, hold=0.01, leak=1, writes_first=True, start=2)
    world = World(Scenario(traffic=(reader, writer), pool=Config(max_size=2, timeout=1)))
    world.clock.run_until(60)
    outcomes = world.outcomes["reader"]
    assert outcomes.checkouts == outcomes.requests == outcomes.served + outcomes.refused
    assert outcomes.refused > 0
    assert not world.instances[0].state_machine.detached


@pytest.mark.parametrize(("writes_first", "is_ended"), [(True, True), (False, False)])
def test_max_hold_ends_only_pinned_holds(writes_first, is_ended):
    traffic = {"rate": 1, "hold": 0.01, "outside": 2, "distribution": "constant"}
    scenario = build_scenario(options={"max_hold": 1}, writes_first=writes_first, **traffic)
    summary = run_scenario(scenario).to_dict()
    assert (summary["failed"] > 40, summary["served"] > 40) == (is_ended, not is_ended)


def test_leak_after_a_write_exhausts_pool():
    result = run_scenario(PRESETS["leak"].replace_fields(writes_first=True))
    assert "pinned by an uncommitted write" in str(result.diagnosis)
    last = result.samples[-1]
    assert (last.in_use, last.idle, last.served) == (10, 0, 0)
    assert result.diagnosis.findings[0].site == "shop/cart.py:57"


@pytest.mark.parametrize(
    ("options", "traffic"),
    [
        ({"statement_timeout": 1}, {"hold": 2}),
        ({"lanes": {"a": Lane(statement_timeout=1)}}, {"hold": 2, "lane": "a"}),
        ({"idle_in_transaction_timeout": 1}, {"hold": 0.01, "outside": 2}),
    ],
)
def test_server_timeout_fails_request_and_frees_slot(options, traffic):
    scenario = build_scenario(options=options, rate=1, distribution="constant", **traffic)
    summary = run_scenario(scenario).to_dict()
    assert (summary["served"], summary["refused"]) == (0, 0)
    assert summary["failed"] > 40
    assert run_scenario(scenario.replace_fields(protected=False)).to_dict()["failed"] == 0


def test_connect_time_above_connect_timeout_is_diagnosed_as_unreachable():
    summary = run_scenario(
        build_scenario(database={"connect_time": 9}, rate=5, hold=0.01)
    ).to_dict()
    assert (summary["served"], summary["peak_connections"], summary["cause"]) == (
        0,
        0,
        "unreachable",
    )


def test_traffic_follows_busy_and_quiet_periods():
    summary = run_scenario(
        build_scenario(rate=10, hold=0.01, arrivals="even", start=5, busy=10, quiet=20)
    )
    active = {int(sample.time - 0.25) for sample in summary.samples if sample.served}
    assert active - {15, 45} == {*range(5, 15), *range(35, 45)}


def test_apply_scenario_changes_running_simulation():
    world = World(PRESETS["undersized"])
    world.clock.run_until(10)
    assert world.take_sample().cause == "undersized"
    world.apply_scenario(world.scenario.replace_fields(max_size=40))
    for second in range(11, 20):
        world.clock.run_until(second)
        sample = world.take_sample()
    assert (sample.waiting, sample.cause) == (0, None)
    assert sample.total > 10
    assert sample.served == pytest.approx(300, rel=0.2)


def test_memory_does_not_grow_with_duration():
    world = World(
        build_scenario(2, options={"timeout": 0.5}, rate=40, hold=0.12, distribution="uniform")
    )

    def measure_memory_at(time):
        world.clock.run_until(time)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early, late = measure_memory_at(200), measure_memory_at(600)
    finally:
        tracemalloc.stop()
    # Eight bytes for each of the 16,000 requests between would show.
    assert late - early < 120_000
