"""What the applications share: their settings, their error log, and the code that misbehaves.

`execute` runs one statement on the request's connection and returns its rows.
"""

import asyncio
import json
import logging
import os
import time
from pathlib import Path

DATABASE_URL = os.environ["DATABASE_URL"]
POOL_SIZE = int(os.environ["POOL_SIZE"])
POOL_TIMEOUT = float(os.environ["POOL_TIMEOUT"])
STATE_DIRECTORY = Path(os.environ["STATE_DIRECTORY"])
ENGINE_OPTIONS = {
    "plugins": ["poolwarden"],
    "pool_size": POOL_SIZE,
    "max_overflow": 0,
    "poolwarden": {"timeout": POOL_TIMEOUT, "min_size": POOL_SIZE},
}

# The lock pins the checkout, so that multiplexing cannot relieve the pool.
AUTHENTICATE = "SELECT pg_advisory_xact_lock_shared(1), name FROM users WHERE id = 1"
SELECT_ITEM = "SELECT quantity FROM stock"
UPDATE_STOCK = "UPDATE stock SET quantity = quantity + 1"
LOCK_ACCOUNT = "SELECT pg_advisory_xact_lock(2)"
SELECT_EXPORT = (
    """SELECT '{"a": [1, 2, 3], "b": {"c": "d"}}'::json FROM generate_series(1, 90000)"""
)
leaked_sessions = []


def record_error(error):
    """Append a pool error to the file that the benchmark reads."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if diagnosis := getattr(error, "diagnosis", None):
        line = json.dumps({"message": str(error), "diagnosis": diagnosis.to_dict()})
        with open(STATE_DIRECTORY / "errors.jsonl", "ab", buffering=0) as file:
            file.write(f"{line}\n".encode())


def iter_ticks(seconds):
    """Yield until `seconds` have passed or the incident is over."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and (STATE_DIRECTORY / "active").exists():
        yield


def call_gateway(seconds):
    for _ in iter_ticks(seconds):
        time.sleep(0.05)


async def call_gateway_async(seconds):
    for _ in iter_ticks(seconds):
        await asyncio.sleep(0.05)


def generate_tokens(seconds):
    for _ in iter_ticks(seconds):
        time.sleep(0.1)
        yield b"token"


async def generate_tokens_async(seconds):
    for _ in iter_ticks(seconds):
        await asyncio.sleep(0.1)
        yield b"token"


def render_thumbnail(seconds):
    for _ in iter_ticks(seconds):
        total = 0
        for pixel in range(300_000):
            total += pixel * pixel


def list_items(execute):
    for _ in range(3):
        execute(SELECT_ITEM)


def load_each_item(execute, seconds):
    for _ in iter_ticks(seconds):
        execute(SELECT_ITEM)


def append_under_lock(execute, write_audit_row):
    execute(LOCK_ACCOUNT)
    time.sleep(0.2)
    write_audit_row()


class SlowHandler(logging.Handler):
    def emit(self, record):
        call_gateway(record.args[0])


audit_log = logging.getLogger("shop.audit")
audit_log.addHandler(SlowHandler())
audit_log.propagate = False
