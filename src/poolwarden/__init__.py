"""A database connection pool that prevents exhaustion, survives it, and names the cause."""

TYPE_CHECKING = False  # type checkers know the name, and `typing` is slow to import
if TYPE_CHECKING:
    from poolwarden.async_pool import AsyncPool
    from poolwarden.base_pool import pools, unwrap
    from poolwarden.config import Lane
    from poolwarden.errors import (
        ConnectFailed,
        ConnectionReleased,
        PoolClosed,
        PoolError,
        PoolExhausted,
        SessionStatementError,
        TransactionError,
    )
    from poolwarden.pool import Pool
    from poolwarden.repository import AsyncRepository, Repository
    from poolwarden.snapshot import Diagnosis, Holder, Snapshot
else:
    # Loaded at first use, so that the command line and the pytest plugin do not pay for the pool,
    # nor a threaded program for asyncio.
    _HOMES = {
        "async_pool": "AsyncPool",
        "base_pool": "pools unwrap",
        "config": "Lane",
        "pool": "Pool",
        "repository": "AsyncRepository Repository",
        "snapshot": "Diagnosis Holder Snapshot",
    }

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = next((home for home, names in _HOMES.items() if name in names.split()), "errors")
        globals()[name] = getattr(__import__(f"{__name__}.{home}", fromlist=[name]), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "AsyncPool",
    "AsyncRepository",
    "ConnectFailed",
    "ConnectionReleased",
    "Diagnosis",
    "Holder",
    "Lane",
    "Pool",
    "PoolClosed",
    "PoolError",
    "PoolExhausted",
    "Repository",
    "SessionStatementError",
    "Snapshot",
    "TransactionError",
    "pools",
    "unwrap",
]
