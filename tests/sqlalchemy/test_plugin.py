import asyncio
from unittest.mock import Mock

import pytest
from sqlalchemy import NullPool, QueuePool, create_engine, engine_from_config, text
from sqlalchemy.ext.asyncio import create_async_engine

import poolwarden
from poolwarden.sqlalchemy import AsyncWardenPool, WardenPool

URL = "postgresql://app:secret@127.0.0.1/shop?plugin=poolwarden"  # never connected to


def test_plugin_replaces_queue_pool_and_leaves_any_other():
    assert type(create_engine(URL).pool) is WardenPool
    assert type(create_engine(URL, poolclass=QueuePool).pool) is WardenPool
    assert type(create_async_engine(URL).pool) is AsyncWardenPool
    assert type(create_engine(URL, poolclass=NullPool, poolwarden={"shed": True}).pool) is NullPool


def test_pool_is_listed_under_its_databases_name_and_opens_nothing():
    warden = create_engine(URL).pool.warden
    assert (warden.name, warden.snapshot().total) == ("shop", 0)
    assert warden in poolwarden.pools()
    assert create_engine(URL, pool_logging_name="orders").pool.warden.name == "orders"


def test_options_come_from_the_url_the_arguments_and_a_configuration_file():
    own = "&poolwarden_shed=True&poolwarden_leak_threshold=none&poolwarden_name=007"
    settings = {"sqlalchemy.url": URL + own, "sqlalchemy.pool_size": "3"}
    engine = engine_from_config(settings, pool_recycle=60, poolwarden={"max_waiting": 4})
    for _ in range(2):
        config = engine.pool.warden.config
        assert (config.shed, config.leak_threshold, config.name) == (True, None, "007")
        assert (config.max_size, config.max_lifetime, config.max_waiting) == (13, 60, 4)
        engine.dispose()
    assert not engine.url.query


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("poolwarden_leak_treshold=5", "unknown option leak_treshold"),
        ("poolwarden_timeout=soon", "poolwarden_timeout in the URL must be a number"),
        ("poolwarden_timeout=-1", "timeout must be above zero"),
        ("poolwarden_timeout=1&poolwarden_timeout=2", "more than once"),
        ("poolwarden_password=1", "do_connect"),
    ],
)
def test_bad_option_is_refused_by_create_engine(query, message):
    with pytest.raises(ValueError, match=message):
        create_engine(f"{URL}&{query}")


@pytest.mark.parametrize("url", ["sqlite://", "sqlite:///:memory:"])
@pytest.mark.parametrize("change", [{"plugins": ["poolwarden"]}, {"poolclass": WardenPool}])
def test_database_in_memory_keeps_sqlalchemys_own_pool(url, change):
    engine = create_engine(url, pool_size=2, **change)
    assert type(engine.pool) is type(create_engine(url).pool)
    with engine.begin() as first, engine.begin() as second:
        first.execute(text("CREATE TABLE notes (id integer)"))
        assert second.scalar(text("SELECT count(*) FROM notes")) == 0
    engine.dispose()


@pytest.mark.parametrize("argument", ["module", "creator"])
def test_mocked_driver_keeps_sqlalchemys_own_pool(argument):
    driver = Mock(paramstyle="qmark", sqlite_version_info=(3, 50), version_info=(3, 50))
    options = {argument: driver if argument == "module" else driver.connect}
    engine = create_engine("sqlite:///shop.db?plugin=poolwarden", _initialize=False, **options)
    with engine.begin():
        pass
    assert type(engine.pool).__name__ == "QueuePool"
    driver.connect.return_value.commit.assert_called_once()


def test_async_database_in_memory_keeps_sqlalchemys_own_pool():
    async def main():
        engine = create_async_engine("sqlite+aiosqlite://", poolclass=AsyncWardenPool)
        for statement in ("CREATE TABLE notes (id integer)", "SELECT * FROM notes"):
            async with engine.begin() as conn:
                await conn.execute(text(statement))
        await engine.dispose()
        return type(engine.pool).__name__

    assert asyncio.run(main()) == "StaticPool"


def test_url_accepts_keyword_values():
    url = (
        "postgresql+psycopg://?plugin=poolwarden&poolwarden_multiplex=always&poolwarden_reset=auto"
    )
    config = create_engine(url).pool.warden._runtime.state_machine.config
    assert (config.multiplex, config.reset) == ("always", "auto")
