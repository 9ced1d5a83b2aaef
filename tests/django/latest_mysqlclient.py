"""Django on mysqlclient, which has no wheel. Only `make test-latest` compiles it and runs these."""

import json
import subprocess
import sys

import pytest

from harness.latest import PROJECT_DIRECTORY
from harness.server import HOST

STATE = """
SELECT CONCAT_WS(' ', IFNULL(@tenant, 'none'), @region, DATABASE(), @@time_zone, @@sql_mode,
                 @@collation_connection, @@transaction_isolation, LAST_INSERT_ID(), 'é')
"""
WRITE = "INSERT INTO notes VALUES ()"
CHANGES = [
    WRITE,
    "SET @region = 'us', sql_mode = ''",
    "USE information_schema",
    "SET NAMES latin1",
    None,  # the program changes the driver's attributes
]


@pytest.fixture
def database(mariadb, mysql_url):
    """The settings of a user who may not read the trigger, which changes the session."""
    name = mysql_url.rpartition("/")[2]
    mariadb.execute(
        f"CREATE USER {name} IDENTIFIED BY 'secret'; GRANT SELECT, INSERT ON {name}.* TO {name};"
        "CREATE TABLE notes (id serial); CREATE TRIGGER on_write BEFORE INSERT ON notes"
        " FOR EACH ROW SET @tenant = 'acme', time_zone = '+09:00'",
        database=name,
    )
    options = {
        "init_command": "SET @region = 'eu'",
        "sql_mode": "ANSI_QUOTES",
        "collation": "utf8mb4_bin",
        "isolation_level": "serializable",
        "pool": {"max_size": 1},
    }
    login = {"USER": name, "PASSWORD": "secret", "HOST": HOST, "PORT": mariadb.port}
    return {"ENGINE": "django.db.backends.mysql", "NAME": name, "OPTIONS": options, **login}


def run_changes(database, changes):
    """Assert that no change reaches the next request. Return the number of connections opened."""
    requests = [STATE, *(sql for change in changes for sql in (change, STATE))]
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.django.mysqlclient_program"],
        input=json.dumps([database, requests]),
        cwd=PROJECT_DIRECTORY,
        text=True,
    )
    results, opened_count = json.loads(output)
    [state] = set(results[::2])
    assert state == f"none eu {database['NAME']} SYSTEM ANSI_QUOTES utf8mb4_bin SERIALIZABLE 0 é"
    return opened_count


def test_reset_keeps_connection_and_restores_session(database, mariadb):
    assert run_changes(database, CHANGES * 2) == 1
    assert mariadb.execute("SELECT count(*) FROM notes", database=database["NAME"]) == [("2",)]


def test_connection_is_replaced_if_password_is_in_option_file(database, tmp_path):
    (path := tmp_path / "my.cnf").write_text(f"[client]\npassword = {database.pop('PASSWORD')}\n")
    database["OPTIONS"]["read_default_file"] = str(path)
    assert run_changes(database, [WRITE] * 2) == 5


def test_connection_is_replaced_if_server_has_init_connect(database, mariadb):
    del database["OPTIONS"]["init_command"]
    mariadb.execute("""SET GLOBAL init_connect = "SET @region = 'eu'" """)
    try:
        assert run_changes(database, [WRITE] * 2) == 5
    finally:
        mariadb.execute("SET GLOBAL init_connect = ''")
