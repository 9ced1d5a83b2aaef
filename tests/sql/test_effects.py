import time
from random import Random

import pytest
import sqlalchemy as sa
from sqlalchemy.dialects import mysql, postgresql, sqlite

from harness.mariadb import MariaDB
from poolwarden.drivers.dbapi import GenericDialect
from poolwarden.drivers.mysql import grammar as mysql_grammar
from poolwarden.drivers.postgresql import grammar as postgres_grammar
from poolwarden.drivers.sqlite.dialect import SqliteDialect
from poolwarden.sql.effects import (
    ALTERS_SCHEMA,
    BEGINS,
    COMMITS_FIRST,
    NEEDS_RECONNECT,
    NEEDS_RESET,
    PINS_TRANSACTION,
    SESSION_SCOPED,
    WRITES,
    Classifier,
)
from tests.sql.fuzzing import EVERY_MODE, Writer, connect

GRAMMARS = {
    "postgresql": postgres_grammar.GRAMMAR,
    "mysql": mysql_grammar.GRAMMAR,
    "sqlite": SqliteDialect.grammar,
    "unknown": GenericDialect.grammar,
}
MARIADB_CHANGES = [
    "SELECT~§~/*M!100000 ,@x:=1*/",
    "SET~STATEMENT~max_statement_time = 9~FOR~SET time_zone = '+09:00'",
    "SET~STATEMENT~max_statement_time = 9~FOR~SELECT~§,~1f()",
    "ANALYZE~SELECT~§,~1f()",
    "BEGIN~NOT~ATOMIC~SET time_zone = '+09:00';~END",
]
MYSQL_CHANGES = [
    "SELECT~§~/*!80000 ,@x:=1*/",
    "EXPLAIN~ANALYZE~SELECT~1 FROM mysql.user WHERE~1f()",
    "EXPLAIN~FORMAT~=~JSON~INTO~@x~SELECT~§",
    "VALUES~ROW(§,~1f())",
    "VALUES~ROW(1)~INTO~@x",
    "(~SELECT~§,~1f()~)",
]
# For each server: set-up, a query of the session's state, a reset, and ways to change it.
SESSIONS = {
    "postgresql": (
        """CREATE FUNCTION "a b"() RETURNS text RETURN set_config('app.x', 'y', false);
        CREATE FUNCTION ran\N{KELVIN SIGN}() RETURNS text RETURN "a b"();
        CREATE FUNCTION as\N{NO-BREAK SPACE}f() RETURNS text RETURN "a b"();
        CREATE FUNCTION enter(integer) RETURNS text RETURN "a b"()""",
        """SELECT coalesce(current_setting('app.x', true), ''), current_setting('work_mem'),
        (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()),
        to_regclass('pg_temp.t'), (SELECT count(*) FROM pg_listening_channels())""",
        "ROLLBACK; RESET app.x; RESET work_mem; SELECT pg_advisory_unlock_all(); DISCARD TEMP;"
        "UNLISTEN *",
        [
            "SELECT~§,~set_config~('app.x', 'y', false),~§",
            "SELECT~§,~pg_catalog~.~\"set_config\"('app.x', 'y',~false)",
            "SELECT~§,~U&\"set\\005fconfig\"('app.x', 'y', false)",
            "SELECT 1 AS \"as \",~set_config('app.x', 'y', false) AS \"(\"",
            "SELECT set_config('app.x', \"a, true)\", false) FROM upper('y') AS \"a, true)\"",
            "WITH t AS (SELECT~§,~pg_advisory_lock(1)) SELECT~§,~* FROM t",
            "SELECT~§,~(1::bigint)~.~pg_advisory_lock",
            "SELECT~§,~g.pg_advisory_lock FROM generate_series(1::bigint, 1) g",
            "SELECT~§,~(1).enter",
            'SELECT~§,~"a b"~(),~§',
            "SELECT~§,~ran\N{KELVIN SIGN}()",
            "SELECT~§,~as\N{NO-BREAK SPACE}f()",
            "SELECT~§~INTO~TEMP~t",
            "SELECT~abs(1)~insert~INTO~TEMP~t",
            "WITH a AS (SELECT 1) SELECT~1 AS merge~INTO~pg_temp.t",
            "EXPLAIN~ANALYZE~SELECT~§~INTO~TEMP~t",
            "SELECT~§~;~SET~app.x = 'y';~SELECT~§",
            "~SELECT~§;LISTEN~news",
            "BEGIN;~SET~SESSION~work_mem = 777;~COMMIT",
            "UPDATE~pg_settings~SET setting = '777' WHERE name = 'work_mem' RETURNING~§",
        ],
    ),
    "mysql": (
        "CREATE FUNCTION `a b`() RETURNS int RETURN @x := 1;"
        "CREATE FUNCTION 1f() RETURNS int RETURN @x := 1",
        "SELECT @x, @@time_zone, is_used_lock(database()) IS NULL",
        "SET @x = NULL, time_zone = DEFAULT; DO release_all_locks()",
        [
            "SELECT~§,~@x~:=~1,~§",
            "SELECT~§,~@'x':=1",
            "SELECT~§~INTO~@`x`",
            "SELECT~§,~get_lock~(database(), 0),~§",
            "SELECT~§,~`a b`~(),~§",
            'SELECT~§,~"a b"(),~§',
            "SELECT~§,~1f()",
            "SELECT 1 AS `as `,~get_lock(database(), 0) AS `(`",
            "SELECT~§~/*!,@x:=1*/",
            "SELECT~§,~1--@x:=1",
            "WITH t AS (SELECT~§) SELECT @x:=1,~§ FROM t",
            "SELECT~§~;~SET~time_zone = '+09:00';~SELECT~§",
            "SHOW~VARIABLES~WHERE variable_name = 'port' AND~get_lock(database(), 0)",
            *(MYSQL_CHANGES if MariaDB.is_mysql else MARIADB_CHANGES),
        ],
    ),
    "sqlite": (
        "SELECT 1",
        """SELECT (SELECT * FROM pragma_foreign_keys), (SELECT count(*) FROM temp.sqlite_master),
        (SELECT count(*) FROM pragma_database_list WHERE name = 'more')""",
        "PRAGMA foreign_keys = 0; DROP TABLE IF EXISTS temp.t; DETACH more",
        [
            "SELECT~§;~PRAGMA~foreign_keys~=~1;~SELECT~§",
            "~PRAGMA~main~.~foreign_keys(1)",
            "EXPLAIN~PRAGMA~foreign_keys = 1",
            "CREATE~TEMP~TABLE~t AS SELECT~§",
            "SELECT~§;CREATE~TABLE~'temp'~.~t (n)",
            "CREATE~TABLE~[temp].t AS SELECT~§",
            "SELECT~§;~ATTACH~':memory:' AS more",
        ],
    ),
}


@pytest.mark.parametrize(("dialect", "mode"), EVERY_MODE)
def test_no_session_change_is_classified_as_plain(request, dialect, mode):
    set_up, state, reset, templates = SESSIONS[dialect]
    writer, changes, effective = Writer(dialect, Random(9)), 0, set()
    with connect(dialect, request) as run:
        assert run(set_up) is not None
        run(mode)
        run(reset, script=True)
        clean = run(state)
        for template in templates * (600 // len(templates)):
            sql = writer.fill(template)
            run(sql, script=True)
            if run(state) != clean:
                changes += 1
                effective.add(template)
                assert GRAMMARS[dialect].classify(sql) & NEEDS_RESET, sql
                assert GRAMMARS["unknown"].classify(sql) & NEEDS_RESET, sql
                run(reset, script=True)
                assert run(state) == clean
    assert changes > 200
    assert len(effective) >= len(templates) - 1  # one needs a mode, or is barred by one


def build_orm_statements(name):
    metadata = sa.MetaData()
    users = sa.Table(
        "user",
        metadata,
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("Full Name", sa.String(20), key="name"),
        sa.Column("data", sa.JSON),
        sa.Column("seen", sa.DateTime),
    )
    id, text, f = users.c.id, users.c.name, sa.func
    tree = sa.select(id).cte("tree", recursive=True)
    tree = tree.union_all(sa.select(id).join(tree, tree.c.id == id))
    yield sa.select(users).where(id.in_([1, 2]), ~sa.exists().where(id > 1)).limit(5).offset(2)
    yield sa.select(f.count(id.distinct()), f.coalesce(f.max(text), "")).group_by(id).having(id > 1)
    yield sa.select(users).where(text.ilike("a"), text.like("b", escape="\\"), text.contains("c"))
    yield sa.select(f.row_number().over(partition_by=text, order_by=id.desc()), f.now())
    yield sa.select(sa.cast(id, sa.Numeric(9, 2)), sa.extract("year", users.c.seen))
    yield sa.select(sa.case((id > 1, text + "a"), else_=f.lower(text))).with_for_update()
    yield sa.select(users.c.data["a"].as_string(), users.c.data["b"].as_integer())
    yield sa.select(tree).union(sa.select(sa.select(id).subquery()))
    yield sa.update(users).values(name="a", seen=f.current_timestamp()).where(id.between(1, 2))
    yield sa.delete(users).where(sa.tuple_(id, text).in_([(1, "a")]))
    insert = {"postgresql": postgresql, "mysql": mysql, "sqlite": sqlite}[name].insert(users)
    insert = insert.values([{"id": 1, "name": "a"}, {"id": 2, "name": "b"}])
    if name == "mysql":
        yield insert.on_duplicate_key_update(name=insert.inserted.name)
    else:
        yield insert.on_conflict_do_update(index_elements=[id], set_={"name": "c"}).returning(id)


@pytest.mark.parametrize(
    "driver",
    ["postgresql+psycopg", "postgresql+psycopg2", "postgresql+asyncpg", "mysql+pymysql", "sqlite"],
)
def test_sqlalchemy_statements_are_plain(driver):
    dialect = sa.make_url(f"{driver}://").get_dialect()()
    for statement in build_orm_statements(dialect.name):
        sql = str(statement.compile(dialect=dialect, compile_kwargs={"render_postcompile": True}))
        assert not GRAMMARS[dialect.name].classify(sql) & ~(WRITES | PINS_TRANSACTION), sql


@pytest.mark.parametrize(
    ("dialect", "sql"),
    [
        (
            "postgresql",
            'SELECT 1 AS "a" FROM "t" WHERE UPPER("t"."n"::text) LIKE UPPER(%s) LIMIT 1',
        ),
        (
            "postgresql",
            'INSERT INTO "t" ("a") SELECT * FROM UNNEST((%s)::varchar(9)[]) RETURNING "a"',
        ),
        ("postgresql", 'SELECT DATE_TRUNC(%s, "t"."at" AT TIME ZONE %s), ("d" #>> %s) FROM t'),
        ("postgresql", 'SAVEPOINT "s1_x1"; RELEASE SAVEPOINT "s1_x1"; ROLLBACK TO SAVEPOINT "s1"'),
        ("postgresql", "SELECT set_config('app.tenant', %s, true) /* a /* b */ c */"),
        ("postgresql", "SELECT * FROM t WHERE a LIKE %s ESCAPE '\\' AND b = 'c'"),
        ("mysql", "SELECT `t`.`a` FROM `t` USE INDEX (i) WHERE `b` LIKE BINARY %s FOR UPDATE"),
        ("mysql", "INSERT INTO `t` (`a`) VALUES ('it\\'s'), ('me@example.org'), (@@port)"),
        ("mysql", "SELECT CAST(DATE_FORMAT(CONVERT_TZ(a, %s, %s), '%%Y') AS DATETIME) FROM t"),
        ("sqlite", 'SELECT django_date_extract(?, "t"."at") FROM "t" WHERE a LIKE ? ESCAPE \'\\\''),
    ],
)
def test_common_statements_are_plain(dialect, sql):
    assert not GRAMMARS[dialect].classify(sql) & (NEEDS_RESET | NEEDS_RECONNECT | ALTERS_SCHEMA)


@pytest.mark.parametrize(
    ("sql", "effects"),
    [
        ("BEGIN", BEGINS | SESSION_SCOPED | COMMITS_FIRST),
        ("START TRANSACTION READ ONLY", BEGINS | SESSION_SCOPED | COMMITS_FIRST),
        ("/* why */ drop table t", COMMITS_FIRST),
        ("ANALYZE TABLE t", COMMITS_FIRST),
        ("DROP TEMPORARY TABLE t", 0),
        ("ANALYZE SELECT 1", 0),
        ("SELECT 'a\\'; SET @a = 1; --'", 0),
    ],
)
def test_mysql_statements_that_begin_or_commit_are_known(sql, effects):
    assert (
        GRAMMARS["mysql"].classify(sql)
        & (BEGINS | SESSION_SCOPED | COMMITS_FIRST | NEEDS_RECONNECT)
        == effects
    )


REPEATED = [
    *("(1, 'a'), ", "'", '"a" ', "/*", "/* ", "--\n", "$a", "$a$ ", "a.", "a", " ", "(", ";", "\\"),
    *("as ", "update ", "set_config(", "E''\n", "[", "1", ").", "@", "into ", "::", ":a", ". "),
]  # fmt: skip


@pytest.mark.parametrize("dialect", ["postgresql", "mysql", "unknown"])
@pytest.mark.parametrize("before", [0, 2, 3, 500, 501, 2000])
def test_call_is_found_anywhere_in_a_long_list_of_values(dialect, before):
    rows = ["(1, 'f(x)')"] * before
    insert = "INSERT INTO t VALUES {}".format
    assert GRAMMARS[dialect].classify(insert(", ".join([*rows, "(2, 'b')"]))) == WRITES
    assert (
        GRAMMARS[dialect].classify(insert(", ".join([*rows, "(2, f('b'))", *rows]))) & NEEDS_RESET
    )


@pytest.mark.parametrize("dialect", GRAMMARS)
def test_no_long_statement_takes_quadratic_time(dialect):
    # Linear time is about 20 ms of CPU for each, and quadratic time is many seconds.
    start = "SET STATEMENT " if dialect == "mysql" else "WITH "
    for piece in REPEATED:
        started = time.process_time()
        GRAMMARS[dialect].classify(start + piece * (30_000 // len(piece)))
        assert time.process_time() - started < 1, piece


def test_classifiers_memory_is_bounded():
    classifier = Classifier(GRAMMARS["postgresql"])
    for n in range(3000):
        assert not classifier[f"SELECT '{n:>5000}'"]
    assert 0 < sum(map(len, classifier)) <= 4_000_000
