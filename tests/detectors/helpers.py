"""Helpers of the diagnosis tests. A comment `# line: name` marks a line that a report must name."""

import sys
from pathlib import Path

import pytest

from harness.waiting import wait_until
from poolwarden import PoolExhausted

# Pins a PostgreSQL checkout, so that multiplexing cannot detach it.
PIN = "SELECT pg_advisory_lock_shared(1)"


def find_line(name):
    """Return `file:line` of the calling test module's line with this label."""
    path = Path(sys._getframe(1).f_code.co_filename)
    lines = path.read_text(encoding="utf-8").splitlines()
    [number] = [n for n, text in enumerate(lines, 1) if text.endswith(f"# line: {name}")]
    return f"{path.name}:{number}"


def expect_refusal(pool, timeout=0.3):
    with pytest.raises(PoolExhausted) as caught:
        pool.acquire(timeout=timeout)
    return caught.value


async def expect_async_refusal(pool, timeout=0.3):
    with pytest.raises(PoolExhausted) as caught:
        await pool.acquire(timeout=timeout)
    return caught.value


def wait_for_running(pool, count):
    """Wait until `count` holders have each been in one call for 20 ms."""
    wait_until(lambda: sum((h.running or 0) > 0.02 for h in pool.snapshot().holders) == count)
