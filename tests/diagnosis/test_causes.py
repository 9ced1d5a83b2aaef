"""How the pool's time is shared out among the causes."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from poolwarden.core.slots import ConnectFailure
from poolwarden.core.statistics import Usage
from poolwarden.diagnosis.causes import diagnose
from poolwarden.diagnosis.erlang import recommend_size
from poolwarden.diagnosis.evidence import Backend, Evidence, ProbeResult
from poolwarden.snapshot import Holder


def create_holder(site="shop.py:1", held=5.0, **facts):
    return Holder(site=site, lane="default", held=held, **facts)


def diagnose_holders(*holders, **facts):
    facts = {"size": 10, "open": 10, "window": 5.0, "is_contended": True} | facts
    return diagnose(Evidence(pool="shop", holders=holders, **facts))


def list_causes(diagnosis):
    return [finding.cause for finding in diagnosis.findings]


OVERLOAD = Usage(span=5.0, arrivals=5000, holds=2500, hold_time=50.0, sql_time=45.0)


def test_leak_outranks_healthy_load_by_share_of_pool_time():
    busy = Usage(span=5.0, arrivals=4000, holds=2000, hold_time=20.0)
    diagnosis = diagnose_holders(*[create_holder(abandoned=True) for _ in range(6)], healthy=busy)
    assert list_causes(diagnosis) == ["leak", "undersized"]
    assert diagnosis.findings[0].share == 0.6
    assert diagnosis.recommended_size is None and "raise max_size" not in str(diagnosis)


def test_ended_holds_count_as_held_idle():
    calls = [create_holder("pay.py:8", 0.3, ended=n * 0.03) for n in range(150)]
    diagnosis = diagnose_holders(*[create_holder(held=0.002) for _ in range(10)], *calls)
    assert list_causes(diagnosis) == ["held_idle"]
    assert diagnosis.holders[0].site == diagnosis.findings[0].site == "pay.py:8"
    assert "all since returned" in str(diagnosis)


def test_mixed_causes_are_ranked_by_share_with_caveat():
    slow = [create_holder("report.py:3", sql_time=5.0, running=5.0) for _ in range(3)]
    diagnosis = diagnose_holders(
        create_holder(abandoned=True), *slow, *[create_holder("pay.py:8") for _ in range(4)]
    )
    assert list_causes(diagnosis) == ["held_idle", "slow_query", "leak"]
    assert "no single cause dominates" in str(diagnosis)


def test_long_hold_is_classified_by_its_activity_during_wait():
    assert diagnose_holders(create_holder(held=60, sql_time=55, quiet=5)).cause == "held_idle"
    assert diagnose_holders(create_holder(held=60, sql_time=5, running=5)).cause == "slow_query"


def test_uncounted_short_statements_are_reported_as_loop():
    diagnosis = diagnose_holders(create_holder(sql_time=4.5, running=0.001))
    assert diagnosis.cause == "slow_query" and "in a loop" in str(diagnosis)


def test_finished_statement_without_result_implicates_network():
    probe_result = ProbeResult(backends={1: Backend(id=1, running=False, state_age=4.0)})
    assert "network" in str(
        diagnose_holders(create_holder(sql_time=5, running=5, backend=1), probe_result=probe_result)
    )


def test_undersized_recommends_size_for_measured_load():
    diagnosis = diagnose_holders(healthy=OVERLOAD, baseline_sql_time=0.017)
    assert diagnosis.recommended_size == recommend_size(1000 * 0.02)
    assert "1,000 requests a second x 20 ms" in str(diagnosis)


def test_no_size_is_recommended_when_database_is_bottleneck():
    queueing = {n: Backend(id=n, running=True, contends_for="LWLock:WALWrite") for n in range(8)}
    for facts, reason in [
        ({"baseline_sql_time": 0.004}, "when few run at once"),
        ({"probe_result": ProbeResult(cpu_wait=0.75)}, "waiting for a CPU"),
        ({"probe_result": ProbeResult(backends=queueing)}, "LWLock:WALWrite"),
        ({"probe_result": ProbeResult(free_slots=3)}, "room for only 3 more"),
    ]:
        diagnosis = diagnose_holders(healthy=OVERLOAD, **facts)
        assert (diagnosis.cause, diagnosis.recommended_size) == ("undersized", None)
        assert "growing the pool will hurt" in str(diagnosis) and reason in str(diagnosis)


def test_idle_server_is_not_reported_as_bottleneck():
    idle = ProbeResult(backends={n: Backend(id=n, running=False) for n in range(10)})
    assert diagnose_holders(
        healthy=OVERLOAD, baseline_sql_time=0.004, probe_result=idle
    ).recommended_size


def test_short_holds_that_queue_for_one_row_are_a_lock_wait():
    holders = [create_holder(held=0.02, running=0.02, backend=n) for n in range(1, 11)]
    backends = {n: Backend(id=n, running=True, blocked_by=(1,) * (n > 1)) for n in range(1, 11)}
    assert (
        diagnose_holders(
            *holders, healthy=OVERLOAD, probe_result=ProbeResult(backends=backends)
        ).cause
        == "lock_wait"
    )


def test_single_statement_hold_is_never_held_idle():
    starved = [create_holder(held=0.5, sql_time=0.002) for _ in range(10)]
    diagnosis = diagnose_holders(*starved, window=0.5, scoped_sites={"shop.py:1"})
    assert diagnosis.cause == "process_stalled" and "this process's CPU" in str(diagnosis)


def test_small_sample_adds_caveat():
    usage = Usage(span=0.25, arrivals=9, holds=3, hold_time=0.2)
    assert "the sample is small" in str(
        diagnose_holders(create_holder(held=0.01), window=0.25, healthy=usage)
    )


def test_long_hold_without_waiters_has_no_cause_below_leak_threshold():
    assert diagnose_holders(create_holder(), is_contended=False, leak_threshold=30).cause is None
    assert (
        diagnose_holders(create_holder(held=31), is_contended=False, leak_threshold=30).cause
        == "held_idle"
    )


def test_connect_failure_ranks_first_and_leak_is_still_listed():
    full = ConnectFailure("full", "too many clients")
    diagnosis = diagnose_holders(
        create_holder(abandoned=True), open=2, failure=full, healthy=OVERLOAD
    )
    assert list_causes(diagnosis) == ["server_full", "leak"]


seconds = st.floats(0, 100)
ids = st.integers(0, 4)
holders = st.builds(
    Holder,
    site=st.sampled_from(["a.py:1", "b.py:2"]),
    lane=st.just("default"),
    held=seconds,
    sql_time=seconds,
    running=st.none() | seconds,
    backend=st.none() | ids,
    abandoned=st.booleans(),
    waiting_at=st.sampled_from([None, "c.py:3"]),
    ended=st.none() | seconds,
)
chains = st.dictionaries(ids, st.lists(ids, max_size=3).map(tuple))


@given(st.lists(holders, max_size=8), chains)
def test_any_evidence_gives_a_cause_and_every_current_holder(holders, chains):
    backend = Backend(id=0, running=None)
    backends = {id: replace(backend, id=id, blocked_by=by) for id, by in chains.items()}
    diagnosis = diagnose_holders(*holders, probe_result=ProbeResult(backends=backends))
    assert diagnosis.cause and "Fix: " in str(diagnosis)
    assert sum(finding.share for finding in diagnosis.findings) <= 1.0001
    assert all(each in diagnosis.holders for each in holders if each.ended is None)


def test_outlier_holds_are_not_attributed_to_short_holds_from_same_call_site():
    stragglers = [create_holder(held=0.2, ended=1.0) for _ in range(40)]
    diagnosis = diagnose_holders(
        *[create_holder(held=0.01) for _ in range(10)], *stragglers, healthy=OVERLOAD
    )
    assert list_causes(diagnosis) == ["undersized", "held_idle"]
    assert "taken just now at shop.py:1" in str(diagnosis)
    assert "40 taken at shop.py:1, all since returned" in str(diagnosis)
