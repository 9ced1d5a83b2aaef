"""`poolwarden:NAME:PROCESS/MAX_SIZE`: how a pool's sessions show who opened them."""

import re
from typing import Final, NamedTuple

PREFIX: Final = "poolwarden:"
# In the syntax that Python and PostgreSQL share.
PROCESS_PART: Final = ":([0-9a-f]{6})/([0-9]{1,9})$"
_LONGEST_NAME: Final = 36  # PostgreSQL keeps 63 bytes of the whole


class PoolIdentity(NamedTuple):
    application: str  # the same for all of a pool's processes
    process: str = ""
    max_size: int = 0


def build_application_prefix(pool: str) -> str:
    return PREFIX + pool.encode("ascii", "replace").decode()[:_LONGEST_NAME]


def build_application_name(pool: str, process: str, max_size: int) -> str:
    return f"{build_application_prefix(pool)}:{process}/{max_size}"


def parse_pool_identity(name: str) -> PoolIdentity:
    if name.startswith(PREFIX) and (found := re.search(PROCESS_PART, name)):
        return PoolIdentity(name[: found.start()], found[1], int(found[2]))
    return PoolIdentity(name)
