"""asyncpg's pool interface over poolwarden's pool. The exceptions are asyncpg's own."""

from poolwarden.asyncpg.pool import Pool, create_pool

__all__ = ["Pool", "create_pool"]
