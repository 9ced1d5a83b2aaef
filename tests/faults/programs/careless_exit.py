"""Reach the end of the program with a pool open, a connection held and the network stalled."""

import json
import sys
import time
from urllib.parse import urlsplit

from harness.relay import Relay
from tests.faults.programs import create_pool, create_runner, execute

relay = Relay(urlsplit(sys.argv[2]).port)
sys.argv[2] = relay.route(sys.argv[2])
pool = create_pool(min_size=2, keepalive=0.05, validation_timeout=60, connect_timeout=60)
finish = create_runner()
held = finish(pool.acquire)
finish(execute, held, "BEGIN")
finish(pool.query, "SELECT 1")
relay.stall()
pool.resize(min_size=4)
time.sleep(0.2)  # a ping and a connection attempt are now stuck
print(json.dumps(time.time()))
