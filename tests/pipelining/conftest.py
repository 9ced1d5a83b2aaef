import pytest

from tests.contract.fixtures import backend, db, outside
from tests.pipelining.gate import GatedRelay

__all__ = ["backend", "db", "outside"]


@pytest.fixture
def gate(postgres):
    with GatedRelay(postgres.port) as relay:
        yield relay


@pytest.fixture
async def pool(db, gate):
    """One connection through `gate`, whose reset has run once."""
    pool = db.pool(gate.route(db.url), max_size=1, timeout=20, validation_timeout=20)
    await pool.execute("DELETE FROM items")
    yield pool
    gate.release_replies(keep_holding=False)
