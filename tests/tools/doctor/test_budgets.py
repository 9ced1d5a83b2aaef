import pytest

from poolwarden.tools.doctor.collectors.budgets import combine_budget_samples
from poolwarden.tools.doctor.views import Budget


@pytest.mark.parametrize(
    ("held_counts", "demands", "expected"),
    [
        pytest.param("444444", "555555", True, id="constant demand"),
        pytest.param("444444", "454454", True, id="demand visible only during attempts"),
        pytest.param("444444", "554444", False, id="demand ended"),
        pytest.param("444555", "666666", False, id="pool is growing"),
        pytest.param("4", "5", False, id="one sample"),
    ],
)
def test_budget_is_exhausted_if_demand_persists_without_growth(held_counts, demands, expected):
    samples = [
        {(1, 1): Budget({100: 7}, {7: (int(held_count), int(demand))})}
        for held_count, demand in zip(held_counts, demands, strict=True)
    ]
    (budget,) = combine_budget_samples(samples)
    assert budget.is_exhausted == expected
