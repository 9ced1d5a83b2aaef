"""The parsers of postgresql.conf and my.cnf, compared with the servers' own."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harness.install import require_executable
from poolwarden.tools.audit.parsers.mysql import read_mysql_files
from poolwarden.tools.audit.parsers.postgresql import read_postgresql_files
from poolwarden.tools.audit.settings import Diagnostics

SAMPLE = Path(__file__).parents[2] / "cli" / "samples" / "postgresql.conf"


def run_program(name, *arguments):
    command = [require_executable(name), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout


def query_postgresql(data_directory, name):
    return int(run_program("postgres", "-C", name, "-D", data_directory))


@pytest.mark.parametrize(
    "suffix",
    [
        "",
        "MAX_CONNECTIONS\t'70'#late\nstatement_timeout='1.5 min'",
        "include_dir 'conf.d'\ninclude_if_exists = 'absent.conf'",
        "include 'conf.d/2.conf'\nmax_connections = 80\nidle_session_timeout = 2h",
    ],
)
def test_postgresql_parser_agrees_with_server(tmp_path, suffix):
    (tmp_path / "conf.d").mkdir()
    (tmp_path / "conf.d" / "1.conf").write_text("max_connections = 111\nstatement_timeout = 250")
    (tmp_path / "conf.d" / "2.conf").write_text("max_connections = 222")
    path = Path(shutil.copy(SAMPLE, tmp_path))
    path.write_text(f"{path.read_text()}{suffix}\n")

    settings = read_postgresql_files([path], diagnostics := Diagnostics())
    assert diagnostics == Diagnostics()
    assert settings.max_connections.value == query_postgresql(tmp_path, "max_connections")
    for timeout in (settings.statement_timeout, settings.idle_session_timeout):
        milliseconds = query_postgresql(tmp_path, timeout.name)
        assert timeout.value == (milliseconds / 1000 or float("inf"))


def test_postgresql_parser_reads_file_from_initdb(postgres):
    settings = read_postgresql_files([postgres.data / "postgresql.conf"], Diagnostics())
    assert settings.max_connections.value == query_postgresql(postgres.data, "max_connections")


def test_only_misspelled_postgresql_settings_are_reported(tmp_path):
    names = re.findall(r"(?m)^\w+", run_program("postgres", "--describe-config"))
    assert len(names) > 200
    path = tmp_path / "postgresql.conf"
    path.write_text("".join(f"{name} = 1\n" for name in (*names, "max_conections")))
    read_postgresql_files([path], diagnostics := Diagnostics())
    assert [remedy for *_, remedy in diagnostics.ignored_settings] == [
        "Rename it to max_connections."
    ]


def query_mariadb(*arguments):
    output = run_program("mariadbd", *arguments, "--verbose", "--help")
    table = output.partition("Variables (--variable-name=value)")[2]
    return dict(re.findall(r"(?m)^([a-z][\w-]+) {2,}(\S*)", table))


@pytest.mark.parametrize(
    "text",
    [
        "[mysqld]\nskip-name-resolve",
        "[client]\nwait_timeout = 9\n[mysqld]\n  max-connections = '300' # peak\nwait_timeout=180",
        "[server]\nmax_connections = 20\n[mariadb]\nloose-max_connections = 1K",
        "[mysqld]\nmax_connections = 20\n!includedir {directory}",
    ],
)
def test_mysql_parser_agrees_with_server(tmp_path, text):
    (directory := tmp_path / "conf.d").mkdir()
    (directory / "a.cnf").write_text("[mysqld]\nmax_connections = 222\n")
    path = tmp_path / "my.cnf"
    path.write_text(text.format(directory=directory) + "\n")
    expected = query_mariadb(f"--defaults-file={path}")
    settings = read_mysql_files([path], Diagnostics())
    assert settings.max_connections.value == int(expected["max-connections"])
    assert settings.idle_session_timeout.value == int(expected["wait-timeout"])


def test_only_misspelled_mysql_settings_are_reported(tmp_path):
    names = query_mariadb("--no-defaults")
    assert len(names) > 200
    path = tmp_path / "my.cnf"
    path.write_text("[mysqld]\n" + "".join(f"{n} = 1\n" for n in (*names, "max_connection")))
    read_mysql_files([path], diagnostics := Diagnostics())
    assert [remedy for *_, remedy in diagnostics.ignored_settings] == [
        "Rename it to max_connections."
    ]


@pytest.mark.parametrize(
    ("options", "is_reported"),
    [("", True), ("pool_recycle=120", False), ("pool_pre_ping=True", False)],
)
def test_wait_timeout_is_compared_with_pool_recycle(audit, options, is_reported):
    code = f"import sqlalchemy\nsqlalchemy.create_engine('mysql://db/x', {options})"
    result = audit({"app.py": code, "my.cnf": "[mysqld]\nwait_timeout = 180"})
    assert ("outlives_idle_drop" in result.rules) == is_reported
