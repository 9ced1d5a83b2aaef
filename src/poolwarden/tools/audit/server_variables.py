"""Finds the database server that a container's variables name."""

import re
from collections.abc import Collection, Iterable

from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.settings import Target
from poolwarden.tools.audit.targets import create_target, parse_target

_DATABASE_VARIABLE = re.compile(r"(?:DB|DATABASE)_(?:NAME|USER|URL)")
_HOST_VARIABLE = re.compile(
    r"(?:\w*_)?(?:DB|DATABASE|POSTGRES(?:QL)?|PG(?:SQL)?|SQL|MYSQL)_*(?:HOST|SERVER)(?:NAME)?"
)
_ADDRESS_VARIABLE = re.compile(r"(?i)\w*(?:HOST|SERVER|SEEDS|ADDR)\w*")


def find_target(variables: Iterable[Entry], server_names: Collection[str]) -> Target | None:
    """None if the variables name no database, and no address if they name several or no host."""
    targets: dict[str, Target] = {}
    has_database = False
    for variable in variables:
        target = Target()
        if variable.location.path.startswith("$") or "TEST" in variable.name:
            continue  # the variable is from audit's own shell, or is for a test database
        if "://" in variable.text:
            target = parse_target(variable.text)
        elif _HOST_VARIABLE.fullmatch(variable.name) or (
            variable.text in server_names and _ADDRESS_VARIABLE.fullmatch(variable.name)
        ):
            target = create_target(None, variable.text)
        if _DATABASE_VARIABLE.fullmatch(variable.name):
            has_database |= target.kind not in ("embedded", "other")
        if target.addresses and (target.kind or target.addresses[0][0] not in targets):
            targets[target.addresses[0][0]] = target
            if variable.name == "DATABASE_URL":
                return target
    targets = {host: t for host, t in targets.items() if host in server_names} or targets
    if len(targets) == 1:
        return next(iter(targets.values()))
    return Target() if targets or has_database else None
