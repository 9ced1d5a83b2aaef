"""Random SQL that is hard to read, and real servers to say what it means.

Quotes and comments are filled with no thought for escaping, so much of it is invalid, and some of
the rest means what nobody intended. Each test checks that enough of it ran.
"""

import sqlite3
from contextlib import closing, contextmanager

import psycopg
import pymysql
from pymysql.constants import CLIENT

NOISE = [
    *("'", "''", '"', '""', "`", "``", "\\", "\\\\", "\\'", '\\"', "$$", "$q$", "$", "[", "]"),
    *("--", "-- ", "#", "/*", "*/", "/*!", "/", "*", "\n", "\r", ";", "(", ")", ",", ".", " "),
    *("as ", "into ", "with ", "e", "1", "é", "\N{NO-BREAK SPACE}", "\N{HORIZONTAL ELLIPSIS}"),
]
SHAPES = {
    "postgresql": {
        "value": ["'{}'", "E'{}'", "e'{}'\n'{}'", "'{}' --{}\n '{}'", "$${}$$", "$q${}$q$",
                  "$é${}$é$", "U&'{}'", "N'{}'", "text'{}'", "name'{}'", "E'{}' --{}\n'{}'"],
        "name": ['"{}"', 'U&"{}"', "a$$", "a$q$", "é$$", "e"],
        "gap": ["/*{}*/", "/*{}/*{}*/{}*/", "--{}\n", "--{}\r"],
    },
    "mysql": {
        "value": ["'{}'", '"{}"', "N'{}'", "_utf8mb4'{}'", "'{}' \"{}\"", "1--'{}'"],
        "name": ["`{}`", '"{}"', "'{}'", "1a", "é$$"],
        "gap": ["/*{}*/", "/*{}/*{}*/", "-- {}\n", "#{}\n", "--\x7f{}\n", "/*!99999 {}*/"],
    },
    "sqlite": {
        "value": ["'{}'", '"{}"', "$a({})", ":a::b({})"],
        "name": ["`{}`", "[{}]", '"{}"', "'{}'", "a$b"],
        "gap": ["/*{}*/", "/*{}/*{}*/", "--{}\n"],
    },
}  # fmt: skip
MODES = {
    "postgresql": [f"SET standard_conforming_strings = {on}" for on in ("on", "off")],
    "mysql": [f"SET sql_mode = '{mode}'" for mode in ("", "NO_BACKSLASH_ESCAPES", "ANSI_QUOTES")],
    "sqlite": ["SELECT 1"],
}
EVERY_MODE = [(dialect, mode) for dialect, modes in MODES.items() for mode in modes]


class Writer:
    def __init__(self, dialect, chance, word=lambda: "x"):
        self.shapes, self.chance, self.word = SHAPES[dialect], chance, word

    def generate_token(self, kind):
        shape = self.chance.choice(self.shapes[kind])
        return shape.format(*(self._filling() for _ in range(shape.count("{}"))))

    def _filling(self):
        parts = [self.word(), *self.chance.choices(NOISE, k=self.chance.choice([0, 1, 1, 2]))]
        self.chance.shuffle(parts)
        return "".join(parts)

    def generate_separator(self):
        return (
            self.generate_token("gap")
            if self.chance.random() < 0.2
            else self.chance.choice(" \n\t")
        )

    def column(self):
        alias = f" AS {self.generate_token('name')}" if self.chance.random() < 0.4 else ""
        return self.generate_token("value") + alias

    def fill(self, template):
        """`~` is a gap, and `§` a column."""
        makers = {"~": self.generate_separator, "§": self.column}
        return "".join(makers[c]() if c in makers else c for c in template)


class NoParameters(dict):
    def __missing__(self, name):
        return None


@contextmanager
def connect(dialect, request):
    """A function that runs a string, and returns its rows, or None if the server refused it."""
    if dialect == "postgresql":
        url = request.getfixturevalue("pg_url")
        conn = psycopg.connect(url, autocommit=True, prepare_threshold=None, client_encoding="utf8")
        refusal = psycopg.Error
    elif dialect == "mysql":
        server, url = map(request.getfixturevalue, ["mariadb", "mysql_url"])
        conn = pymysql.connect(
            host=server.host,
            port=server.port,
            user="root",
            database=url.rpartition("/")[2],
            autocommit=True,
            client_flag=CLIENT.MULTI_STATEMENTS,
        )
        refusal = pymysql.Error
    else:
        conn, refusal = sqlite3.connect(":memory:", autocommit=True), sqlite3.Error

    def run(sql, *, script=False):
        try:
            with closing(conn.cursor()) as cursor:
                if dialect != "sqlite":
                    cursor.execute(sql)
                elif script:
                    cursor.executescript(sql)
                else:
                    cursor.execute(sql, NoParameters())
                return list(cursor.fetchall()) if cursor.description else []
        except refusal:
            return None

    with closing(conn):
        yield run
