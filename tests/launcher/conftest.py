import os
import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def run_program(tmp_path):
    """Run `source` under `poolwarden run`. Upper-case keywords are environment variables."""

    def run(source, *flags, before=(), after=(), status=0, **environment):
        (tmp_path / "program.py").write_text(textwrap.dedent(source))
        launcher = [sys.executable, "-m", "poolwarden", "run", *flags, "--"]
        process = subprocess.run(
            [*before, *launcher, *after, sys.executable, "program.py"],
            cwd=tmp_path,
            env=os.environ | {"POOLWARDEN_WATCH_DIR": str(tmp_path / "w")} | environment,
            capture_output=True,
            text=True,
            timeout=100,
        )
        assert process.returncode == status, process.stderr
        return process

    return run
