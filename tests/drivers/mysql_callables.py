"""Pools whose source is a callable that uses a MySQL driver's `connect`."""

import pkgutil

from harness.server import HOST
from tests.contract.facade import AnyPool


def create_callable_pool(db, configure=None, **options):
    """Return a pool of one. The callable passes each new driver connection to `configure`."""
    connect = pkgutil.resolve_name(f"{db.backend.driver}.connect")
    address = {"host": HOST, "port": db.outside.server.port, "database": db.url.rpartition("/")[2]}
    options = address | {"user": "root"} | options

    def connect_blocking():
        raw = connect(**options)
        if configure:
            configure(raw)
        return raw

    async def connect_async():
        raw = await connect(**options)
        if configure:
            await configure(raw)
        return raw

    source = connect_async if db.backend.runtime == "asyncio" else connect_blocking
    db.pools.append(pool := AnyPool(db.backend.pool_class(source, max_size=1), db.backend))
    return pool
