import subprocess
import sys

import pytest

from benchmarks.transfers.ledger import SCHEMA, ApplicationError, Ledger, Outcome
from benchmarks.transfers.resources import TOLERANCE, ResourceUsage, check_growth
from harness.postgres import Postgres


def test_soak_under_random_faults_loses_no_write_and_leaks_no_resource(pytestconfig):
    command = [sys.executable, "-m", "benchmarks.transfers", "--soak", "--duration", "6s"]
    command += ["--multiplex", "always"]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    checks = [line for line in result.stdout.splitlines() if line.startswith(("ok ", "FAILED"))]
    counts = [line for line in checks if "last third" not in line]  # too short to judge growth
    assert len(checks) - len(counts) == len(ResourceUsage._fields), result.stdout + result.stderr
    assert {line.split()[0] for line in counts} == {"ok"}, result.stdout + result.stderr


@pytest.mark.parametrize("leaking", ResourceUsage._fields)
def test_check_growth_detects_steady_growth_but_not_warm_up_or_spike(leaking):
    level = ResourceUsage(100, 500_000, 30, 80)
    healthy = (
        [ResourceUsage(50, 1000, 1, 1)] * 9
        + [level] * 19
        + [ResourceUsage(100, 900_000, 90, 200)] * 2
    )
    assert not any(check_growth(healthy).values())
    step = getattr(TOLERANCE, leaking) / 8
    samples = [level._replace(**{leaking: getattr(level, leaking) + n * step}) for n in range(30)]
    assert list(check_growth(samples).values()) == [
        name == leaking for name in ResourceUsage._fields
    ]


def test_audit_counts_lost_repeated_and_abandoned_writes_and_wrong_results():
    ledger = Ledger(seed=1)
    ledger.outcomes.extend(
        [Outcome.ACKNOWLEDGED, Outcome.ACKNOWLEDGED, Outcome.ABANDONED, Outcome.IN_DOUBT]
    )
    ledger.check_result("theirs", "mine")
    for error in (AttributeError, ConnectionResetError, ApplicationError):
        with ledger.record_errors("psycopg"):
            raise error
    with Postgres() as server:
        server.execute(SCHEMA)
        server.execute("INSERT INTO transfers SELECT unnest(ARRAY[1, 1, 2, 3]), 1, 2, 5")
        assert list(ledger.audit(server).values()) == [1, 1, 1, 2, 1, 1]
