"""Each library's private names are used in one module, and exist in the installed version."""

import ast
import pkgutil
from pathlib import Path

import pytest

import poolwarden
from poolwarden.drivers.sqlite.aiosqlite_internals import COMPOSED_CURSOR_MEMBERS
from tests.contract.backends import only

DRIVERS = Path(poolwarden.__file__).parent / "drivers"


def list_private_names(path):
    """Return the private attributes that a module uses on objects other than its own."""
    return {
        node.attr
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
        and node.attr.startswith("_")
        and not node.attr.startswith(("__", "_pw_"))
        and ast.unparse(node.value) not in ("self", "super()")
    }


@pytest.mark.parametrize("package", ["mysql", "sqlite"])
def test_private_names_appear_only_in_internals_modules(package):
    modules = [path for path in (DRIVERS / package).glob("*.py") if list_private_names(path)]
    assert modules
    assert [path.name for path in modules if not path.stem.endswith("_internals")] == []


@only("mysql")
async def test_mysql_driver_has_every_private_name(db):
    names = list_private_names(DRIVERS / "mysql" / f"{db.backend.driver}_internals.py")
    # Not a pooled connection, on which the pool has assigned some of these names.
    connect = pkgutil.resolve_name(f"{db.backend.driver}.connect")
    raw = await db.call(connect, host="127.0.0.1", port=db.outside.server.port, user="root")
    try:
        await db.call(raw.query, "DO 0")
        assert names
        assert {name for name in names if not hasattr(raw, name)} == set()
    finally:
        raw.close()


@only("aiosqlite")
async def test_aiosqlite_has_every_private_name(db):
    import aiosqlite

    names = list_private_names(DRIVERS / "sqlite" / "aiosqlite_internals.py")
    names |= set(COMPOSED_CURSOR_MEMBERS.split())
    async with aiosqlite.connect(db.outside.path) as raw, raw.cursor() as cursor:
        assert {name for name in names if not hasattr(raw, name) | hasattr(cursor, name)} == set()
