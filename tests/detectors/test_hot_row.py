"""Short holds that queue for one row look healthy to the pool. Only the server can tell."""

import pytest

from poolwarden.core.statistics import Usage
from poolwarden.diagnosis.causes import diagnose
from poolwarden.diagnosis.evidence import Backend, Evidence, ProbeResult
from poolwarden.snapshot import Holder


def diagnose_hot_row(probe_result):
    common_fields = {"site": "stock.py:7", "lane": "default", "statement": "UPDATE stock SET n = ?"}
    holders = (
        Holder(**common_fields, held=0.03, quiet=0.01, backend=1),
        Holder(**common_fields, held=0.01, running=0.01, backend=2),
    )
    healthy = Usage(span=1.0, arrivals=130, holds=50, hold_time=2.0, sql_time=1.1)
    fields = {"holders": holders, "healthy": healthy, "probe_result": probe_result}
    return diagnose(Evidence(pool="shop", size=2, open=2, window=1.0, is_contended=True, **fields))


@pytest.mark.parametrize(("blocker", "blocked"), [(1, 2), (2, 1)])
def test_hot_row_is_lock_wait_whichever_holder_has_lock(blocker, blocked):
    backends = {
        blocker: Backend(id=blocker, running=False),
        blocked: Backend(id=blocked, running=True, blocked_by=(blocker,)),
    }
    [finding] = diagnose_hot_row(ProbeResult(backends=backends)).findings
    assert (finding.cause, finding.site) == ("lock_wait", "stock.py:7")


def test_undersized_without_probe_warns_of_row_contention():
    assert "may be queueing for one row" in str(diagnose_hot_row(ProbeResult(presumed=True)))
    assert diagnose_hot_row(ProbeResult()).caveats == ()
