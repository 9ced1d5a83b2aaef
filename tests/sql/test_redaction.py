import itertools
import re
from random import Random

import pytest

from poolwarden.sql.redaction import redact_sql
from poolwarden.text import redact_passwords
from tests.sql.fuzzing import EVERY_MODE, Writer, connect

TEMPLATES = ["SELECT~§,~§", "SELECT~§~", "WITH t AS (SELECT~§) SELECT *,~§ FROM t"]


@pytest.mark.parametrize(("dialect", "mode"), EVERY_MODE)
def test_every_literal_is_redacted(request, dialect, mode):
    numbers, chance = itertools.count(), Random(9)
    writer = Writer(dialect, chance, lambda: f"zq{next(numbers)}z")
    values = 0
    with connect(dialect, request) as run:
        run(mode)
        for _ in range(1200):
            sql = writer.fill(chance.choice(TEMPLATES))
            cut = sql[: chance.randrange(len(sql))]  # as a server's list of sessions has it
            shown = " ".join(
                redact_sql(text, kind) for text in (sql, cut) for kind in (dialect, "unknown")
            )
            for secret in re.findall(r"zq\d+z", str(run(sql))):
                values += 1
                assert secret not in shown, sql
    assert values > 400


@pytest.mark.parametrize("dialect", ["postgresql", "mysql", "sqlite", "unknown"])
@pytest.mark.parametrize("number", ["4111", "41.11", ".4111", "4e11", "4e-11", "0x4111", "4_111"])
def test_every_number_is_redacted(dialect, number):
    assert (
        redact_sql(f"SELECT a1 FROM t WHERE n=-{number}", dialect) == "SELECT a1 FROM t WHERE n=-?"
    )


def test_redaction_keeps_keywords_and_identifiers():
    sql = """SELECT "Odd 'name", $1 /* a /* b */ c */ FROM t -- d\nWHERE x IN (1, 2, 3, 4, 'e')"""
    assert redact_sql(sql) == """SELECT "Odd 'name", $1 FROM t WHERE x IN (?, ?, …)"""


def test_literal_past_read_limit_is_redacted():
    assert redact_sql(f"SELECT '{'secret ' * 100_000}'") == "SELECT …"


def test_passwords_are_hidden_in_urls_and_keywords():
    assert redact_passwords("mysql://a:b@c@d/e password='f g'") == "mysql://a:***@d/e password=***"
