import pytest

from tests.contract.fixtures import backend, db, outside

__all__ = ["backend", "db", "outside"]


@pytest.fixture
def pool(db):
    """Two connections, since a pool of one never detaches."""
    return db.pool(min_size=2, max_size=2, timeout=10)
