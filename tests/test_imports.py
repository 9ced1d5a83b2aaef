"""Each script runs in a new interpreter, because pytest has already imported `asyncio`."""

import json
import subprocess
import sys
from pathlib import Path

import poolwarden

HEAVY_MODULES = {
    "asyncio",
    "concurrent.futures",
    "ctypes",
    "decimal",
    "email",
    "fractions",
    "http.server",
    "json",
    "pathlib",
    "socket",
    "sqlite3",
    "ssl",
    "statistics",
    "subprocess",
    "urllib.parse",
    "poolwarden.adapter_api",
    "poolwarden.async_pool",
    "poolwarden.cli",
    "poolwarden.drivers.mysql.dialect",
    "poolwarden.drivers.postgresql.dialect",
    "poolwarden.repository",
    "poolwarden.runtime.asynchronous",
    "poolwarden.telemetry",
    "poolwarden.tools",
    "poolwarden.watch",
}

EXHAUST_POOL = """
import json, sys, threading
from concurrent.futures import ThreadPoolExecutor
from poolwarden import Pool, PoolExhausted

def hold_connection():
    with pool.acquire() as conn:
        conn.execute("SELECT 1")
        acquired.set()
        diagnosed.wait()

acquired, diagnosed = threading.Event(), threading.Event()
with Pool(sys.argv[1], max_size=1) as pool, ThreadPoolExecutor() as executor:
    executor.submit(hold_connection)
    try:
        assert acquired.wait(30)
        pool.acquire(timeout=0.3)
    except PoolExhausted as error:
        (holder,) = error.diagnosis.holders
        print(json.dumps([holder.now_at, "asyncio" in sys.modules]))
    finally:
        diagnosed.set()
"""


def run_script(script, *arguments):
    """`-S` excludes third-party packages, and any module that a `.pth` file would import."""
    return subprocess.run(
        [sys.executable, "-S", "-c", script, *arguments],
        cwd=Path(poolwarden.__file__).parents[1],
        capture_output=True,
        check=True,
        text=True,
        timeout=60,
    )


def test_importing_pool_loads_no_heavy_module():
    result = run_script(
        "import logging, sys; before = set(sys.modules);"  # on 3.15, logging loads pathlib
        "from poolwarden import Pool; print(*sys.modules.keys() - before)"
    )
    loaded_modules = set(result.stdout.split())
    assert "poolwarden.pool" in loaded_modules
    assert loaded_modules & HEAVY_MODULES == set()


def test_threaded_pool_diagnoses_exhaustion_without_asyncio(tmp_path):
    result = run_script(EXHAUST_POOL, f"sqlite:///{tmp_path}/shop.db")
    position, is_asyncio_loaded = json.loads(result.stdout)
    assert position is not None
    assert not is_asyncio_loaded
    assert "Traceback" not in result.stderr


def test_event_loop_is_found_only_after_asyncio_is_fully_imported():
    script = """
import sys, threading
from poolwarden.callsites.execution_graph import ExecutionGraph

def count_tasks():
    return len(ExecutionGraph(threading.get_ident, list).tasks)

def inspect_during_import(event, arguments):
    if event == "import" and arguments[0].startswith("asyncio."):
        counts.add(count_tasks())

async def print_task_count():
    print(count_tasks())

counts = set()
sys.addaudithook(inspect_during_import)
import asyncio
print(*counts)
asyncio.run(print_task_count())
"""
    assert run_script(script).stdout.split() == ["0", "1"]
