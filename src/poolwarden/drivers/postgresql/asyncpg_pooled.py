"""Keeps asyncpg's own statements from changing a session that a pooler shares."""

import functools
from typing import Any


def introspect_in_transactions(raw: Any) -> None:
    base: Any = type(raw)
    raw.__class__ = _derive_pooled_class(base)


@functools.cache
def _derive_pooled_class(base: Any) -> type:
    class Pooled(base):  # type: ignore[misc]
        __slots__ = ()

        async def _introspect_types(self, oids: Any, timeout: Any) -> Any:
            # asyncpg turns `jit` off and on again around this, which must reach the same session.
            if self.is_in_transaction():
                return await super()._introspect_types(oids, timeout)
            await self.execute("BEGIN", timeout=timeout)
            try:
                return await super()._introspect_types(oids, timeout)
            finally:
                if not self.is_closed():
                    await self.execute("ROLLBACK", timeout=timeout)

    return Pooled
