"""Faults that need a process of their own. Each takes a pool class and a URL, and prints JSON."""

import asyncio
import sys

import poolwarden


def execute(conn, sql):
    return (conn if hasattr(conn, "execute") else conn.cursor()).execute(sql)


def create_pool(**options):
    return getattr(poolwarden, sys.argv[1])(sys.argv[2], **options)


def create_runner():
    """A function that runs a method of either pool to completion, on one persistent event loop."""
    if sys.argv[1] == "Pool":
        return lambda method, *args: method(*args)
    loop = asyncio.new_event_loop()

    async def call(method, *args):
        return await method(*args)

    return lambda *job: loop.run_until_complete(call(*job))
