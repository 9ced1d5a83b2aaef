"""The outcome that each transfer reported, checked against the database."""

import enum
import threading
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from random import Random
from typing import NamedTuple

from harness.postgres import Postgres

ACCOUNTS = 200
# A transfer's id is not unique here, so that a repeated write would be kept, and seen.
SCHEMA = f"""
CREATE TABLE accounts AS SELECT id, 0::bigint AS balance FROM generate_series(1, {ACCOUNTS}) id;
ALTER TABLE accounts ADD PRIMARY KEY (id);
CREATE TABLE transfers (id integer, source integer, target integer, amount integer);
"""
UNBALANCED = """
SELECT count(*) FROM accounts LEFT JOIN (
    SELECT account, sum(amount) FROM (
        SELECT target, amount FROM transfers UNION ALL SELECT source, -amount FROM transfers
    ) AS moves (account, amount) GROUP BY account
) AS net ON account = id WHERE balance <> coalesce(sum, 0)
"""


class Outcome(enum.IntEnum):
    ABANDONED = 0  # its block raised, so it must be absent
    IN_DOUBT = 1  # its commit raised, so it may be there, once
    ACKNOWLEDGED = 2


class ApplicationError(Exception):
    """The application's own error, after it has written everything."""


class Transfer(NamedTuple):
    id: int
    source: int
    target: int
    amount: int


class Ledger:
    def __init__(self, seed: int) -> None:
        self.outcomes = bytearray()  # a byte each, so that the pools' memory is what shows
        self.acknowledged: Counter[str] = Counter()  # by worker
        self.errors: Counter[tuple[str, str]] = Counter()  # by worker and type
        self._wrong_result_count = self._unexpected_error_count = 0
        self._random = Random(seed)
        self._lock = threading.Lock()

    @contextmanager
    def start_transfer(self, worker: str) -> Iterator[Transfer]:
        """It is acknowledged if the block ends without an error."""
        random = self._random
        with self._lock:
            source, target = random.sample(range(1, ACCOUNTS + 1), 2)
            transfer = Transfer(len(self.outcomes), source, target, random.randint(1, 1000))
            self.outcomes.append(Outcome.ABANDONED)
        yield transfer
        with self._lock:
            self.outcomes[transfer.id] = Outcome.ACKNOWLEDGED
            self.acknowledged[worker] += 1

    def record_commit_start(self, transfer: Transfer) -> None:
        with self._lock:
            self.outcomes[transfer.id] = Outcome.IN_DOUBT

    def check_result(self, actual: object, expected: object) -> None:
        with self._lock:
            self._wrong_result_count += actual != expected

    @contextmanager
    def record_errors(self, worker: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            with self._lock:
                self.errors[worker, type(error).__name__] += 1
                if type(error).__module__ == "builtins" and not isinstance(error, OSError):
                    self._unexpected_error_count += 1
                    traceback.print_exc()

    def audit(self, server: Postgres) -> dict[str, int]:
        """Return counts that must all be zero."""
        copies = Counter(id for (id,) in server.execute("SELECT id FROM transfers"))
        outcomes = self.outcomes
        return {
            "acknowledged transfers missing": sum(
                outcome == Outcome.ACKNOWLEDGED and id not in copies
                for id, outcome in enumerate(outcomes)
            ),
            "transfers present twice": sum(count > 1 for count in copies.values()),
            "abandoned transfers present": sum(outcomes[id] == Outcome.ABANDONED for id in copies),
            "accounts that disagree with the transfers": server.execute(UNBALANCED)[0][0],
            "results from another borrower's statement or session": self._wrong_result_count,
            "errors that no fault explains, such as AttributeError": self._unexpected_error_count,
        }
