"""The libraries that are built on SQLAlchemy. Flask-SQLAlchemy has an example of its own."""

import io

import pandas
import pytest
import sqlalchemy
import sqlmodel
from alembic import command
from alembic.config import Config

from poolwarden.sqlalchemy import WardenPool

ENV = """
from alembic import context
from sqlalchemy import engine_from_config

engine = engine_from_config(context.config.get_section("alembic"))
context.config.attributes["pool"] = type(engine.pool)
with engine.connect() as connection:
    context.configure(connection=connection)
    with context.begin_transaction():
        context.run_migrations()
engine.dispose()
"""
MIGRATION = """
import sqlalchemy as sa
from alembic import op

revision, down_revision = "one", None

def upgrade():
    op.create_table("orders", sa.Column("id", sa.Integer))
    with op.get_context().autocommit_block():
        op.execute("CREATE INDEX CONCURRENTLY by_id ON orders (id)")

def downgrade():
    op.drop_table("orders")
"""


@pytest.fixture(params=["psycopg", "psycopg2"])
def url(request, pg_url):
    return pg_url.replace("://", f"+{request.param}://") + "?plugin=poolwarden"


@pytest.fixture
def engine(url):
    yield (engine := sqlalchemy.create_engine(url))
    engine.dispose()


class Hero(sqlmodel.SQLModel, table=True):
    id: int | None = sqlmodel.Field(default=None, primary_key=True)
    name: str


def test_sqlmodel_inserts_and_selects(engine):
    sqlmodel.SQLModel.metadata.create_all(engine)
    with sqlmodel.Session(engine) as session:
        session.add(Hero(name="Ada"))
        session.commit()
        assert session.exec(sqlmodel.select(Hero)).one() == Hero(id=1, name="Ada")


def test_alembic_migrates_up_and_down(url, admin, tmp_path):
    (tmp_path / "versions").mkdir()
    (tmp_path / "env.py").write_text(ENV)
    (tmp_path / "versions" / "one.py").write_text(MIGRATION)
    config = Config()
    config.set_main_option("script_location", str(tmp_path))
    config.set_main_option("sqlalchemy.url", url)
    index = "SELECT to_regclass('by_id')::text"
    command.upgrade(config, "head")
    assert (admin.execute(index).fetchone(), config.attributes["pool"]) == (("by_id",), WardenPool)
    command.downgrade(config, "base")
    assert admin.execute(index).fetchone() == (None,)


def test_pandas_writes_and_reads_in_chunks(engine):
    frame = pandas.DataFrame({"id": range(10), "name": list("abcdefghij")})
    frame.to_sql("people", engine, index=False)
    chunks = pandas.read_sql("SELECT * FROM people ORDER BY id", engine, chunksize=3)
    pandas.testing.assert_frame_equal(pandas.concat(chunks, ignore_index=True), frame)
    assert engine.pool.checkedout() == 0


def test_pandas_loads_through_copy_on_the_raw_connection(engine):
    def copy(table, conn, keys, rows):
        sql, data = "COPY people FROM STDIN", "".join(f"{n}\n" for (n,) in rows)
        with conn.connection.cursor() as cursor:
            if engine.driver == "psycopg2":
                cursor.copy_expert(sql, io.StringIO(data))
            else:
                with cursor.copy(sql) as stream:
                    stream.write(data)

    pandas.DataFrame({"id": [1, 2]}).to_sql("people", engine, index=False, method=copy)
    assert pandas.read_sql_table("people", engine)["id"].tolist() == [1, 2]


def test_psycopg2s_helpers_accept_a_raw_cursor(pg_url):
    from psycopg2 import extras, sql

    engine = sqlalchemy.create_engine(pg_url.replace("://", "+psycopg2://"), poolclass=WardenPool)
    with engine.raw_connection() as raw:
        cursor = raw.cursor()
        query = sql.SQL("SELECT {} FROM (VALUES %s) AS t (n)").format(sql.Identifier("n"))
        assert extras.execute_values(cursor, query, [(1,), (2,)], fetch=True) == [(1,), (2,)]
        assert "VALUES" in engine.pool.warden.snapshot().holders[0].statement
        extras.register_uuid(conn_or_curs=raw.driver_connection)
    engine.dispose()
