"""Install the Debian packages that the tests need: `python -m harness.install`."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from glob import glob
from pathlib import Path

# Debian package -> an executable name or an absolute glob that exists if it is installed.
PACKAGES = {
    "postgresql": "initdb",
    "openssl": "openssl",
    "mariadb-server": "mariadb-install-db",
    "libmariadb-dev": "mariadb_config",
    "pgbouncer": "pgbouncer",
    "prometheus": "promtool",
    "default-jdk-headless": "javac",
    "libhikaricp-java": "/usr/share/java/HikariCP.jar",
    "libpostgresql-jdbc-java": "/usr/share/java/postgresql.jar",
    "chromium": "chromium",
    "firefox-esr": "firefox-esr",
}

SERVICE_POLICY = Path("/usr/sbin/policy-rc.d")


def find_executable(name: str) -> str | None:
    """Search PATH and the directories that Debian omits from it."""
    if os.path.isabs(name):
        return max(glob(name), default=None)
    newest_first = sorted(
        glob("/usr/lib/postgresql/*/bin"), key=lambda path: -float(Path(path).parent.name)
    )
    return shutil.which(
        name, path=os.pathsep.join([*newest_first, *os.get_exec_path(), "/usr/sbin"])
    )


def require_executable(name: str) -> str:
    if (path := find_executable(name)) is None:
        raise FileNotFoundError(f"{name} is not installed; run `python -m harness.install`")
    return path


def run_as_root(*command: str, check: bool = True) -> None:
    prefix = [] if os.geteuid() == 0 else ["sudo", "--non-interactive"]
    subprocess.run([*prefix, "env", "DEBIAN_FRONTEND=noninteractive", *command], check=check)


def can_install() -> bool:
    if not shutil.which("apt-get"):
        return False
    if os.geteuid() == 0:
        return True
    probe = ["sudo", "--non-interactive", "true"]
    return bool(shutil.which("sudo")) and subprocess.run(probe, capture_output=True).returncode == 0


@contextmanager
def prevent_service_start():
    """Prevent packages from starting their services, with Debian's policy-rc.d."""
    with ExitStack() as cleanup:
        if SERVICE_POLICY.exists():
            saved = f"{SERVICE_POLICY}.saved-{os.getpid()}"
            run_as_root("mv", str(SERVICE_POLICY), saved)
            cleanup.callback(run_as_root, "mv", saved, str(SERVICE_POLICY))
        with tempfile.NamedTemporaryFile("w") as policy:
            policy.write("#!/bin/sh\nexit 101\n")
            policy.flush()
            run_as_root("install", "--mode=755", policy.name, str(SERVICE_POLICY))
        cleanup.callback(run_as_root, "rm", str(SERVICE_POLICY))
        yield


def list_enabled_services() -> set[str]:
    return {unit.name for unit in Path("/etc/systemd/system").glob("*.wants/*.service")}


def main() -> None:
    missing = [package for package, marker in PACKAGES.items() if find_executable(marker) is None]
    if not missing:
        return
    if not can_install():
        sys.exit(f"The tests need these packages (Debian's names). Install: {' '.join(missing)}")
    enabled_before = list_enabled_services()
    run_as_root("apt-get", "update", "--quiet=2")
    with prevent_service_start():
        run_as_root("apt-get", "install", "--yes", "--quiet=2", "--no-install-recommends", *missing)
    # Otherwise they would start at the next boot.
    if (added := list_enabled_services() - enabled_before) and shutil.which("systemctl"):
        run_as_root("systemctl", "disable", *sorted(added), check=False)


if __name__ == "__main__":
    main()
