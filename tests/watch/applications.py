"""Applications for the watch tests: `python applications.py FUNCTION URL`."""

import asyncio
import os
import sys
import threading
import time

if sys.argv[1] == "blocked_hub":
    from gevent import monkey

    monkey.patch_all()

import poolwarden
from poolwarden import Pool, watch

watch.enable()
references = []


def wait_for_stdin():
    """Block the OS thread, even under gevent, until standard input closes."""
    print("ready", flush=True)
    os.read(0, 1)


def leak_connection(pool):
    references.append(pool.acquire())
    references[-1].cursor().execute("SELECT 'hunter2'")


def healthy(url):
    pool = Pool(url, name="shop")
    pool.query("SELECT 1")
    wait_for_stdin()


def leaking(url):
    pool = Pool(url, name="shop")
    leak_connection(pool)
    wait_for_stdin()


def drop_connection(pool):
    pool.acquire().execute("SELECT 1")  # dropped


def dropping(url):
    pool = Pool(url, name="shop")
    for _ in range(3):
        drop_connection(pool)
    while sum(pool.snapshot().counters.reclaimed.values()) < 3:
        time.sleep(0.01)
    wait_for_stdin()


def detaching(url):
    pool = Pool(url, name="shop", min_size=2, max_size=2)
    pool.open()  # a statement that precedes the catalog scan pins its checkout
    for _ in range(3):
        leak_connection(pool)
    with pool.acquire() as reattached, pool.acquire() as conn:
        conn.execute("SELECT 1")
        with pool.transaction() as first:
            first.execute("SELECT now()")  # which pins it
            pool.query("SELECT 1")
        reattached.execute("SELECT 1")
        wait_for_stdin()


def exhausted(url):
    pool = Pool(url, name="shop", max_size=1, timeout=None)

    def list_orders():
        pool.query("SELECT 1")

    with pool.transaction() as conn:
        conn.execute("SELECT 'hunter2'")
        for _ in range(3):
            threading.Thread(target=list_orders, daemon=True).start()
        while pool.snapshot().waiting < 3:
            time.sleep(0.01)
        wait_for_stdin()


def blocked_loop(url):
    async def handler():
        pool = poolwarden.AsyncPool(url, name="shop", max_size=1, timeout=None)
        async with pool.acquire():
            references.append(asyncio.create_task(pool.query("SELECT 1")))
            await asyncio.sleep(0.01)
            wait_for_stdin()

    asyncio.run(handler())


def blocked_hub(url):
    pool = Pool(url, name="shop", max_size=1)
    with pool.acquire():
        wait_for_stdin()


def busy(url):
    pool = Pool(url, name="shop", max_size=6)

    def run_queries():
        while True:
            pool.query("SELECT 1")
            conn = pool.acquire()
            conn.execute("SELECT 2")
            conn.close()

    pool.open()
    for _ in range(3):
        threading.Thread(target=run_queries, daemon=True).start()
    wait_for_stdin()


def forking(url):
    pool = Pool(url, name="shop")
    pool.query("SELECT 1")
    while not os.path.exists(directory := os.environ["POOLWARDEN_WATCH_DIR"]) or not os.listdir(
        directory
    ):
        time.sleep(0.01)
    if not (child_pid := os.fork()):
        sys.exit()
    os.waitpid(child_pid, 0)
    if not os.fork():
        leak_connection(pool)
        wait_for_stdin()
        os._exit(0)
    os.wait()


def markup(url):
    pool = Pool(url, name="<img src=x onerror=alert(1)> [bold]")
    code = (
        "references.append(pool.acquire()); references[-1].execute('SELECT 1 AS \"<b>\\x1b[2J\"')"
    )
    exec(compile(code, "<i>\x1b]0;title\x07.py", "exec"), {"references": references, "pool": pool})
    wait_for_stdin()


globals()[sys.argv[1]](sys.argv[2])
