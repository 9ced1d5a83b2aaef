import math
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from poolwarden.diagnosis.erlang import recommend_size, wait_probability

# The worked examples in the README of Rodrigo Arenas's pyworkforce
# (https://github.com/rodrigo-arenas/pyworkforce): 100 calls in 30 minutes, of 3 minutes each.
PUBLISHED = {13: 0.285270453036493, 14: 0.1741319335950498, 15: 0.10204236700798798}


@pytest.mark.parametrize("size", PUBLISHED)
def test_wait_probability_matches_published_examples(size):
    assert wait_probability(100 / 30 * 3, size) == pytest.approx(PUBLISHED[size], rel=1e-12)


def compute_exact_probability(load, size):
    terms = [Fraction(1)]
    for k in range(1, size + 1):
        terms.append(terms[-1] * load / k)
    queued = terms.pop() * size / (size - load)
    return float(queued / (sum(terms) + queued))


@given(st.integers(1, 3000), st.integers(1, 40))
def test_wait_probability_equals_exact_formula(tenths, spare):
    load = Fraction(tenths, 10)
    size = int(load) + spare
    assert wait_probability(float(load), size) == pytest.approx(
        compute_exact_probability(load, size), rel=1e-9
    )


def test_wait_probability_is_stable_for_large_loads():
    assert wait_probability(3000, 3100) == pytest.approx(
        compute_exact_probability(3000, 3100), rel=1e-9
    )


@given(st.floats(0, 1e6), st.floats(1e-6, 1))
def test_recommended_size_is_the_smallest_under_the_target(load, target):
    size = recommend_size(load, target)
    assert wait_probability(load, size) < target <= wait_probability(load, size - 1)


def test_wait_probability_is_one_when_load_reaches_size():
    assert wait_probability(10, 10) == wait_probability(10, 3) == 1


@pytest.mark.parametrize("load", [-1, math.nan, math.inf])
def test_invalid_load_raises_value_error(load):
    with pytest.raises(ValueError, match="load"):
        recommend_size(load)
