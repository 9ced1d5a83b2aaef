"""Each variant of a cause gets the remedy that applies to it."""

from random import Random

import pytest

from poolwarden.config import Config
from poolwarden.core.lanes import Waiter
from poolwarden.core.slots import ConnectFailure, Slot
from poolwarden.core.state_machine import PoolStateMachine
from poolwarden.core.statistics import Usage
from poolwarden.diagnosis.causes import diagnose
from poolwarden.diagnosis.evidence import Backend, ProbeResult, collect_evidence
from poolwarden.diagnosis.stalls import Blocker, Stall
from tests.diagnosis.test_causes import OVERLOAD, create_holder, diagnose_holders

BLOCKED_LOOP = Stall(
    intervals=((0.0, 4.9),), blocker=Blocker("pdf.py:9 in render()"), is_event_loop=True
)


def test_holders_at_one_call_site_are_grouped_by_request():
    exports = [create_holder(request="GET /export", trace_id="ab" * 16) for _ in range(3)]
    diagnosis = diagnose_holders(create_holder(request="GET /me"), *exports)
    [finding] = diagnosis.findings
    assert finding.request == "GET /export"
    assert [line for line in finding.evidence if "serving" in line] == [
        f"  serving  GET /export, trace {'ab' * 16}",
        "  serving  GET /me",
    ]


def test_undersized_without_holder_request_names_waiters_request():
    diagnosis = diagnose_holders(healthy=OVERLOAD, waiter_requests=("GET /a", "GET /b", "GET /b"))
    assert "among the waiters is GET /b" in str(diagnosis)


def test_statement_loop_reports_count():
    holder = create_holder(sql_time=2, quiet=0.001, statement_count=4100, mean_statement_time=4e-4)
    diagnosis = diagnose_holders(holder)
    assert diagnosis.findings[0].variant == "statement_loop"
    assert "4,100 statements in one hold so far, 0.4 ms each" in str(diagnosis)


def test_loop_with_long_pauses_is_held_idle():
    holder = create_holder(sql_time=0.04, quiet=0.03, statement_count=99, mean_statement_time=4e-4)
    assert diagnose_holders(holder).cause == "held_idle"


@pytest.mark.parametrize(("running", "expected"), [(0.05, "network"), (4.0, None)])
def test_slow_round_trip_explains_only_short_statements(running, expected):
    diagnosis = diagnose_holders(create_holder(sql_time=5, running=running), round_trip=0.08)
    assert (diagnosis.cause, diagnosis.findings[0].variant) == ("slow_query", expected)


@pytest.mark.parametrize(("blocked_by", "expected"), [((2,), "queued_ddl"), ((2, 3), None)])
def test_cancelling_ddl_is_advised_only_if_that_unblocks_holders(blocked_by, expected):
    backends = [
        Backend(id=1, running=True, blocked_by=blocked_by),
        Backend(id=2, running=True, blocked_by=(3,), statement="ALTER TABLE orders ADD note text"),
        Backend(id=3, running=False),
    ]
    probe = ProbeResult(
        backends={each.id: each for each in backends}, terminate="END {id}", cancel="CANCEL {id}"
    )
    diagnosis = diagnose_holders(create_holder(running=5, backend=1), probe_result=probe)
    assert diagnosis.findings[0].variant == expected and "ALTER TABLE" in str(diagnosis)
    advice = [sql for sql in ("CANCEL 2", "END 2", "END 3") if sql in str(diagnosis)]
    assert advice == (["CANCEL 2"] if expected else ["END 3"])


def test_lock_owner_that_waits_for_the_pool_is_deadlock():
    owner = create_holder(backend=1, quiet=5, waiting_at="audit.py:3 in write()")
    blocked = [create_holder(backend=n, running=5, sql_time=5) for n in (2, 3)]
    backends = {n: Backend(id=n, running=n > 1, blocked_by=(1,) * (n > 1)) for n in (1, 2, 3)}
    [finding] = diagnose_holders(
        owner, *blocked, probe_result=ProbeResult(backends=backends)
    ).findings
    assert (finding.cause, finding.variant) == ("deadlock", "lock_owner")
    assert "  waits at audit.py:3 in write()" in finding.evidence


@pytest.mark.parametrize(("arrivals", "is_draining"), [(100, True), (1250, False)])
def test_draining_backlog_gets_no_advice_to_grow(arrivals, is_draining):
    recent = Usage(span=2.5, arrivals=arrivals, holds=1250, hold_time=25.0)
    diagnosis = diagnose_holders(healthy=OVERLOAD, recent=recent)
    assert diagnosis.cause == "undersized"
    assert (diagnosis.recommended_size is None) == is_draining
    assert ("raise max_size" not in str(diagnosis)) == is_draining


@pytest.mark.parametrize(("age", "expected"), [(0.008, "unknown"), (0.6, "unreachable")])
def test_recent_connection_attempt_is_not_unreachable(age, expected):
    state_machine = PoolStateMachine(Config(), Random(0), Slot)
    lane = state_machine.lanes["default"]
    state_machine.enqueue(Waiter(lane, 0.0, age), 0.0)
    diagnosis = diagnose(collect_evidence(state_machine, "shop", age, lane, 0.0)[0])
    assert diagnosis.cause == expected and f"for {age * 1000:.0f} ms" in str(diagnosis)
    assert "raise max_size" not in str(diagnosis)


def test_stall_is_not_charged_to_sql_or_to_the_network():
    diagnosis = diagnose_holders(create_holder(sql_time=5, running=2), stall=BLOCKED_LOOP)
    assert (diagnosis.cause, diagnosis.findings[0].site) == ("process_stalled", "pdf.py:9")
    assert "in SQL" not in str(diagnosis)
    unanswered = ConnectFailure("unreachable", "a connection attempt has had no answer for 5 s")
    assert diagnose_holders(failure=unanswered, stall=BLOCKED_LOOP).cause == "process_stalled"


def test_stall_hides_neither_leak_nor_refused_connection():
    assert diagnose_holders(create_holder(abandoned=True), stall=BLOCKED_LOOP).cause == "leak"
    refused = ConnectFailure("unreachable", "refused", ConnectionRefusedError())
    assert diagnose_holders(failure=refused, stall=BLOCKED_LOOP).cause == "unreachable"
