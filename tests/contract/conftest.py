"""The contract also holds under `multiplex="always"`, which detaches a holder at every chance.

Every run includes a sample of it. `pytest tests/contract --multiplex=always` runs all of it.
"""

import pytest

from tests.contract.fixtures import backend, db, outside

__all__ = ["backend", "db", "outside"]

SAMPLED_MODULES = ("tests.contract.test_transactions", "tests.contract.test_proxy")
SAMPLED_BACKENDS = ("threads-psycopg", "asyncio-asyncpg")


def pytest_addoption(parser):
    parser.addoption("--multiplex", choices=["always"], help="for the pools in tests/contract")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "idle_holders: expects idle holders to stay attached, so never under 'always'"
    )


def pytest_generate_tests(metafunc):
    if "db" not in metafunc.fixturenames or metafunc.definition.get_closest_marker("idle_holders"):
        return
    if metafunc.config.getoption("--multiplex", None):
        metafunc.parametrize("multiplex", ["always"])
    elif metafunc.module.__name__ in SAMPLED_MODULES:
        metafunc.parametrize("multiplex", ["default", "always"])


def pytest_collection_modifyitems(config, items):
    def is_outside_sample(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        is_forced = params.get("multiplex") == "always" and item.module.__name__ in SAMPLED_MODULES
        return is_forced and params["backend"].name not in SAMPLED_BACKENDS

    if not config.getoption("--multiplex", None):
        items[:] = [item for item in items if not is_outside_sample(item)]


@pytest.fixture
def multiplex():
    return "default"


@pytest.fixture(autouse=True)
def apply_multiplex(request, multiplex):
    if multiplex == "always":
        request.getfixturevalue("db").default_options["multiplex"] = "always"


@pytest.fixture
def pool(db, multiplex):
    """A pool of one, so that each borrower follows the last; of two if it has to detach."""
    return db.pool(max_size=2 if multiplex == "always" else 1)
