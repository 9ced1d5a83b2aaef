"""The test's own view of each kind of database, from outside the pool."""

import sqlite3
from contextlib import closing


class PostgresDatabase:
    session_id = "SELECT pg_backend_pid()"
    sleep = "SELECT pg_sleep({})"

    def __init__(self, fixture):
        self.server, self.url, self._admin = map(fixture, ["postgres", "pg_url", "admin"])

    def run(self, sql):
        cursor = self._admin.execute(sql)
        return cursor.fetchall() if cursor.description else []

    def sessions(self, condition="true"):
        rows = self.run(
            "SELECT pid FROM pg_stat_activity WHERE datname = current_database()"
            f" AND backend_type = 'client backend' AND pid <> pg_backend_pid() AND {condition}"
        )
        return {pid for (pid,) in rows}

    def sleeping(self):
        return self.sessions("wait_event = 'PgSleep'")

    def terminate(self, session):
        self.run(f"SELECT pg_terminate_backend({session})")


class MariaDatabase:
    session_id = "SELECT connection_id()"
    # On MySQL, an interrupted `sleep` raises an error only if the query has a table.
    sleep = "SELECT sleep({}) FROM (SELECT 1 UNION SELECT 1) one_row"

    def __init__(self, fixture):
        self.server, self.url = map(fixture, ["mariadb", "mysql_url"])

    def run(self, sql):
        rows = self.server.execute(sql, database=self.url.rpartition("/")[2])
        return [tuple(int(text) if text.isdigit() else text for text in row) for row in rows]

    def sessions(self, condition="true"):
        rows = self.run(
            "SELECT id FROM information_schema.processlist"
            f" WHERE db = database() AND id <> connection_id() AND {condition}"
        )
        return {id for (id,) in rows}

    def sleeping(self):
        return self.sessions("state = 'User sleep'")

    def terminate(self, session):
        self.run(f"KILL {session}")


class SQLiteDatabase:
    def __init__(self, fixture):
        self.path = fixture("tmp_path") / "test.db"
        self.url = f"sqlite:///{self.path}"

    def run(self, sql):
        with closing(sqlite3.connect(self.path, autocommit=True)) as conn:
            return conn.execute(sql).fetchall()


DATABASES = {
    "postgres": PostgresDatabase,
    "mysql": MariaDatabase,
    "sqlite": SQLiteDatabase,
    "unknown": PostgresDatabase,
}
