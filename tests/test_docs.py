"""Every `python` block of the README and the manual runs as a script, on a real database."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^ *```python\b[^\n]*\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
EXAMPLE_URL = re.compile(r"(?<=://)app@db/shop")  # after any scheme, `postgresql+asyncpg` included


def examples():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]:
        text = page.read_text(encoding="utf-8")
        for block in BLOCK.finditer(text):
            line = text.count("\n", 0, block.start()) + 1
            yield pytest.param(textwrap.dedent(block[1]), id=f"{page.relative_to(ROOT)}:{line}")


@pytest.mark.parametrize("code", list(examples()))
def test_example_runs(code, pg_url, tmp_path):
    script = tmp_path / "example.py"
    script.write_text(EXAMPLE_URL.sub(pg_url.partition("://")[2], code), encoding="utf-8")
    done = subprocess.run(
        [sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0, done.stdout + done.stderr
