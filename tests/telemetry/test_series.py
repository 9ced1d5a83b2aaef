import pytest
from hypothesis import given
from hypothesis import strategies as st

from poolwarden.core.statistics import HistogramBuilder
from poolwarden.telemetry.series import iter_observations


@given(st.lists(st.floats(0, 1000)))
def test_observations_reproduce_histogram_buckets_and_sum(values):
    real, replayed = HistogramBuilder(), HistogramBuilder()
    for value in values:
        real.add(value)
    for value, count in iter_observations([*real.counts, real.sum]):
        for _ in range(count):
            replayed.add(value)
    assert replayed.counts == real.counts
    assert replayed.sum == pytest.approx(real.sum, rel=1e-6, abs=1e-6)
