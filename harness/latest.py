"""Runs the tests on the newest Python and servers: `python -m harness.latest [PYTEST_ARGS]`.

Python comes from conda-forge. The servers come from Debian unstable, because conda-forge has no
MariaDB server and, for Arm, none of the others. They are unpacked with their own C library, so
nothing is installed on the machine. Delete the cache directory to get newer versions.

This module is also the pytest plugin that makes the harness start those servers.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PYTHON_VERSION = "3.15"
# Not under the home directory, which the servers' account cannot read when the tests run as root.
CACHE_DIRECTORY = Path(
    os.environ.get("POOLWARDEN_LATEST_CACHE")
    or Path(tempfile.gettempdir(), f"poolwarden-latest-{os.getuid()}")
)
PROJECT_DIRECTORY = Path(__file__).parent.parent

# Directory -> Debian packages. MySQL's packages conflict with MariaDB's.
PACKAGE_SETS = {
    "servers": ("postgresql", "pgbouncer", "mariadb-server", "patchelf"),
    "mysql": ("mysql-server-core", "patchelf"),
}
PROGRAM_PATTERNS = (
    "usr/lib/postgresql/*/bin/*",
    "usr/sbin/pgbouncer",
    "usr/sbin/mariadbd",
    "usr/sbin/mysqld",
    "usr/bin/mariadb",
    "usr/bin/mariadb-install-db",
    "usr/bin/my_print_defaults",
    "usr/bin/resolveip",
)
# The tests that run a second time, on MySQL.
MYSQL_TEST_PATTERN = re.compile("mysql|mariadb|asyncmy")
# Those whose own SQL or expected values are MariaDB's, by what they use.
MARIADB_ONLY_TESTS = {
    "sequences": "test_sequence_value_does_not_reach_next_borrower",
    "max_statement_time and idle_transaction_timeout": """
        test_default_timeouts_yield_to_account_settings
        test_idle_sessions_have_no_findings_and_missing_timeouts_are_advice
        test_idle_transaction_is_ended_and_block_raises
        test_server_timeout_stops_statement_and_keeps_connection
    """,
    "RETURNING": """
        test_uncommitted_write_with_returning_raises_on_release
        test_write_through_query_one_is_complete_though_one_row_is_read
    """,
    "a variable in a default": "test_column_default_that_sets_variable_forces_reset",
    "mysql_native_password": "test_login_error_is_reported_with_its_message",
    "lock mode X, which MySQL calls X,REC_NOT_GAP": "test_row_lock_chain_is_traced_to_root",
    "a server without TLS": "test_tls_follows_ssl_mode",
}


def run_command(*command, **options) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def download_packages(packages: tuple[str, ...], apt_directory: Path) -> list[Path]:
    """Download `packages` and all their dependencies, from the mirror that this machine uses."""
    mirrors = run_command(
        "apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"
    ).split()
    mirror = next((uri for uri in mirrors if uri.rstrip("/").endswith("/debian")), None)
    if mirror is None:
        sys.exit("make test-latest needs Debian: apt's sources list no Debian mirror")
    for name in ("lists/partial", "archives/partial", "sources.list.d"):
        (apt_directory / name).mkdir(parents=True)
    (apt_directory / "status").touch()
    keyring = "/usr/share/keyrings/debian-archive-keyring.gpg"
    (apt_directory / "sources.list").write_text(f"deb [signed-by={keyring}] {mirror} sid main\n")
    settings = {
        "Dir::State": apt_directory,
        "Dir::State::status": apt_directory / "status",
        "Dir::Cache": apt_directory,
        "Dir::Etc::sourcelist": apt_directory / "sources.list",
        "Dir::Etc::sourceparts": apt_directory / "sources.list.d",
    }
    apt = ["apt-get", "--quiet=2", *(f"--option={name}={path}" for name, path in settings.items())]
    run_command(*apt, "update")
    run_command(*apt, "install", "--download-only", "--no-install-recommends", *packages)
    return sorted(apt_directory.glob("archives/*.deb"))


def list_programs(root: Path) -> list[Path]:
    return [path for pattern in PROGRAM_PATTERNS for path in root.glob(pattern)]


def unpack_packages(packages: tuple[str, ...], root: Path) -> None:
    """Unpack `packages` under `root`, and link their programs to the libraries there."""
    if (marker := root / ".complete").exists():
        return
    shutil.rmtree(root, ignore_errors=True)
    with tempfile.TemporaryDirectory() as apt_directory:
        os.chmod(apt_directory, 0o755)  # apt downloads under an account of its own
        for archive in download_packages(packages, Path(apt_directory)):
            run_command("dpkg-deb", "--extract", archive, root)
    loader = next(root.glob("usr/lib/*-linux-gnu/ld-linux*"))
    library_path = f"{loader.parent}:{root}/usr/lib/mysql/private"
    patchelf = [loader, "--library-path", library_path, root / "usr/bin/patchelf"]
    for program in list_programs(root):
        with program.open("rb") as file:
            is_binary = file.read(4) == b"\x7fELF"
        if is_binary and not program.is_symlink():
            run_command(*patchelf, "--set-interpreter", loader, program)
            # Unlike RUNPATH, RPATH also applies to the libraries' own dependencies.
            run_command(*patchelf, "--force-rpath", "--set-rpath", library_path, program)
    marker.touch()


def install_python(prefix: Path) -> Path:
    """Return the interpreter of an environment that has this project and its test dependencies."""
    if not (python := prefix / "bin/python").exists():
        if shutil.which("micromamba") is None:
            sys.exit("make test-latest needs micromamba on PATH")
        run_command(
            *("micromamba", "create", "--yes", "--quiet", "--prefix", prefix),
            *("--channel", "conda-forge", f"python={PYTHON_VERSION}", "pip"),
        )
    run_command(
        *(python, "-m", "pip", "install", "--quiet", "--editable", ".[all]", "--group", "dev"),
        "mysqlclient",  # compiled, since it has no wheel
        cwd=PROJECT_DIRECTORY,
    )
    return python


def pytest_addoption(parser) -> None:
    parser.addoption("--mysql", action="store_true", help="start MySQL in place of MariaDB")


def pytest_configure(config) -> None:
    from harness import install, mariadb

    config.addinivalue_line("python_files", "latest_*.py")
    programs = {path.name: str(path) for path in list_programs(CACHE_DIRECTORY / "servers")}
    find_installed_program = install.find_executable
    install.find_executable = lambda name: programs.get(name) or find_installed_program(name)
    if config.getoption("--mysql"):
        _use_mysql(mariadb.MariaDB)
    else:
        mariadb.DEFAULTS["basedir"] = CACHE_DIRECTORY / "servers/usr"
        # MariaDB 11 offers TLS by default. A test's own `ssl_cert` turns it on again.
        mariadb.DEFAULTS["ssl"] = "OFF"


def pytest_collection_modifyitems(config, items) -> None:
    if not config.getoption("--mysql"):
        return
    excluded_names = set(" ".join(MARIADB_ONLY_TESTS.values()).split())
    selected, deselected = [], []
    for item in items:
        is_portable = item.name.partition("[")[0] not in excluded_names
        is_selected = is_portable and MYSQL_TEST_PATTERN.search(item.nodeid)
        (selected if is_selected else deselected).append(item)
    config.hook.pytest_deselected(items=deselected)
    items[:] = selected


def _use_mysql(server_class) -> None:
    """Change `server_class` in place, since test modules have imported it by name."""
    from harness.server import HOST

    base_directory = CACHE_DIRECTORY / "mysql/usr"

    def build_command(server) -> list:
        unknown_options = ("--debug-no-sync", "--innodb-log-file-size")
        options = [
            option for option in server._build_options() if not option.startswith(unknown_options)
        ]
        options += [f"--basedir={base_directory}", "--secure-file-priv=NULL", "--skip-log-bin"]
        return [base_directory / "sbin/mysqld", *options]

    def prepare(server) -> None:
        (server.work_directory / "init.sql").write_text(
            f"CREATE USER IF NOT EXISTS root@'{HOST}';\n"
            f"GRANT ALL ON *.* TO root@'{HOST}' WITH GRANT OPTION;\n"
        )
        server.run(*build_command(server), "--initialize-insecure")

    def build_start_command(server) -> list:
        files = [
            f"--init-file={server.work_directory}/init.sql",
            f"--socket={server.work_directory}/socket",
        ]
        return [*build_command(server), *files, f"--port={server.port}", "--mysqlx=OFF"]

    def drop_database(server, name: str) -> None:
        sessions = f"SELECT id FROM performance_schema.processlist WHERE db = '{name}'"
        for (session_id,) in server.execute(sessions):
            try:
                server.execute(f"KILL {session_id}")
            except RuntimeError as error:
                if "Unknown thread id" not in str(error):
                    raise
        server.execute(f"DROP DATABASE IF EXISTS `{name}`")

    server_class.prepare, server_class.build_command = prepare, build_start_command
    server_class.drop_database = drop_database
    server_class.is_mysql, server_class.isolation_variable = True, "transaction_isolation"


def main() -> None:
    CACHE_DIRECTORY.mkdir(mode=0o755, parents=True, exist_ok=True)
    if CACHE_DIRECTORY.lstat().st_uid != os.getuid():
        sys.exit(f"{CACHE_DIRECTORY} belongs to another user; set POOLWARDEN_LATEST_CACHE")
    for name, packages in PACKAGE_SETS.items():
        unpack_packages(packages, CACHE_DIRECTORY / name)
    python = install_python(CACHE_DIRECTORY / "python")
    pytest = [python, "-m", "pytest", "-p", "harness.latest"]
    path = f"{python.parent}{os.pathsep}{os.environ['PATH']}"
    exit_codes = [
        subprocess.run(
            [*pytest, *options, *sys.argv[1:]],
            cwd=PROJECT_DIRECTORY,
            env=os.environ | {"PATH": path},
        ).returncode
        for options in ([], ["--mysql"])
    ]
    no_tests_selected = 5
    sys.exit(exit_codes[0] or (0 if exit_codes[1] == no_tests_selected else exit_codes[1]))


if __name__ == "__main__":
    main()
