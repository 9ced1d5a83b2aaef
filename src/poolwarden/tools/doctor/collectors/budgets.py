"""Reads every budget on a PostgreSQL server from its advisory locks."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import psycopg
from psycopg.rows import tuple_row

from poolwarden.drivers.postgresql.advisory_locks import (
    BUDGET_LOCKS_SQL,
    AdvisoryLockRow,
    build_member_table,
)
from poolwarden.tools.doctor.views import Budget

type BudgetSample = dict[tuple[int, int], Budget]
"""Budgets by database OID and lock key."""


def read_budgets(conn: psycopg.Connection[Any]) -> BudgetSample:
    cursor = conn.cursor(row_factory=tuple_row).execute(BUDGET_LOCKS_SQL)
    rows = [AdvisoryLockRow._make(row) for row in cursor]
    keys_by_row = [{(row.database, key) for key in row.keys} for row in rows]
    session_counts = Counter(key for keys in keys_by_row for key in keys)
    groups = defaultdict(list)
    for row, keys in zip(rows, keys_by_row, strict=True):
        if keys:  # an application's own lock can resemble a token, but fewer sessions hold it
            groups[max(keys, key=lambda key: (session_counts[key], key))].append(row)
    return {
        key: Budget({row.pid: row.member for row in group}, build_member_table(group, key[1]))
        for key, group in groups.items()
    }


def combine_budget_samples(samples: Sequence[BudgetSample]) -> tuple[Budget, ...]:
    """Return each budget of the last sample, marked if it is exhausted.

    The locks do not show a budget's size, so it counts as exhausted if demand exceeds the held
    count in both halves of the sampling and that count does not grow. No single sample decides: a
    process whose connections are all checked out publishes demand only during admission attempts.
    """
    budgets, middle = [], len(samples) // 2
    for key, latest in samples[-1].items():
        early, late = (
            [sample[key] for sample in half if key in sample and _has_unmet_demand(sample[key])]
            for half in (samples[:middle], samples[middle:])
        )
        if early and late and _count_held(latest) <= _count_held(early[0]):
            latest = Budget(late[-1].member_by_pid, late[-1].usage_by_member, is_exhausted=True)
        budgets.append(latest)
    return tuple(budgets)


def _count_held(budget: Budget) -> int:
    return sum(held_count for held_count, _ in budget.usage_by_member.values())


def _has_unmet_demand(budget: Budget) -> bool:
    return sum(demand for _, demand in budget.usage_by_member.values()) > _count_held(budget)
