"""The PostgreSQL drivers' private names that the pool uses must exist in the installed releases."""

import ast
import importlib
import re
from pathlib import Path

import pytest

import poolwarden.drivers.postgresql

DRIVER_DIRECTORY = Path(poolwarden.drivers.postgresql.__file__).parent


def list_private_attributes(path):
    """Yield each `._name` on an object other than `self`, which would make it our own."""
    for node in ast.walk(ast.parse(path.read_text())):
        is_private = isinstance(node, ast.Attribute) and re.match(r"_(?!_|pw_|make$)", node.attr)
        if is_private and getattr(node.value, "id", None) != "self":
            yield node.attr


def test_private_names_appear_only_in_the_modules_of_their_library():
    modules = {
        path.stem for path in DRIVER_DIRECTORY.glob("*.py") if any(list_private_attributes(path))
    }
    assert {name.partition("_")[0] for name in modules} == {"asyncpg", "psycopg", "psycopg2"}


@pytest.mark.parametrize("library", ["psycopg", "asyncpg"])
def test_every_private_name_exists_in_the_library(library):
    package = Path(importlib.import_module(library).__file__).parent
    sources = (path for path in package.rglob("*") if path.suffix in (".py", ".pyx"))
    defined = {name for path in sources for name in re.findall(r"\w+", path.read_text())}
    modules = [DRIVER_DIRECTORY / f"{library}.py", *DRIVER_DIRECTORY.glob(f"{library}_*.py")]
    used = {name for path in modules for name in list_private_attributes(path)}
    assert len(used) > 10
    assert used <= defined
