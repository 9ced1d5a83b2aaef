from random import Random

from poolwarden.drivers.postgresql.grammar import GRAMMAR
from poolwarden.sql.effects import PLAIN, WRITES
from poolwarden.sql.skeleton import build_skeleton
from tests.sql.fuzzing import Writer

EXPRESSIONS = ["log10(1)", "log11(1)", "md5('a')", "md7('a')", "0x1F", "1e5", "$1", "'now'", "42"]
EXPRESSIONS += ["now()", "set_config('a', f(1), true)", "(1).f", "1; SET a = 1", "lower('x')"]


def test_skeleton_never_hides_an_effect():
    chance, shortcut_count = Random(7), 0
    writer = Writer("postgresql", chance, lambda: chance.choice(EXPRESSIONS))
    for _ in range(4000):
        values = [
            writer.generate_token(chance.choice(["value", "name", "gap"]))
            if chance.random() < 0.3
            else chance.choice(EXPRESSIONS)
            for _ in range(2)
        ]
        rows = ["(1, 'a')"] * chance.choice([0, 0, 0, 300])
        rows.insert(chance.randint(0, len(rows)), f"({', '.join(values)})")
        sql = f"{chance.choice(['', 'INSERT INTO t1 '])}VALUES {', '.join(rows)}"
        assert GRAMMAR.classify(sql) == GRAMMAR.classify_exactly(sql), sql
        skeleton = build_skeleton(sql)
        shortcut_count += bool(skeleton) and GRAMMAR.classify_exactly(skeleton) in (PLAIN, WRITES)
    assert shortcut_count > 100


def test_statements_that_differ_in_literals_share_a_skeleton():
    sql = "SELECT \"a\" FROM t WHERE id = {} AND name = '{}'"
    assert build_skeleton(sql.format(12, "x")) == build_skeleton(sql.format(34, "y; SET z"))
