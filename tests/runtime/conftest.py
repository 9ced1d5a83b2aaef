from tests.contract.fixtures import backend, db, outside, pool

__all__ = ["backend", "db", "outside", "pool"]
