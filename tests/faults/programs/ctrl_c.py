"""Get SIGINT in the middle of a slow query."""

import asyncio
import json
import signal
import sys
import threading

from tests.faults.programs import create_pool

pool = create_pool(max_size=1)
press = threading.Timer(0.3, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])
signal.signal(signal.SIGINT, signal.default_int_handler)


async def main():
    async with pool:
        press.start()
        await pool.query(sys.argv[3])


try:
    if sys.argv[1] == "AsyncPool":
        asyncio.run(main())
    else:
        with pool:
            press.start()
            pool.query(sys.argv[3])
except KeyboardInterrupt:
    print(json.dumps("interrupted"))
