"""An external call after a write holds a pinned connection. An outbox releases it first.

    python examples/outbox.py postgresql://app@db/shop

It creates the schema `outbox_example`, and drops it at the end.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

from poolwarden import Pool, PoolExhausted

ORDER_COUNT = 12

SCHEMA = """
CREATE SCHEMA outbox_example
    CREATE TABLE orders (id int PRIMARY KEY, status text NOT NULL)
    CREATE TABLE outbox (order_id int PRIMARY KEY, due timestamptz NOT NULL DEFAULT now())
"""

# Advancing `due` leases the row without holding a lock. If the worker dies, the lease expires.
CLAIM = """
UPDATE outbox_example.outbox SET due = now() + interval '1 minute'
WHERE order_id = (SELECT order_id FROM outbox_example.outbox WHERE due <= now()
                  ORDER BY due LIMIT 1 FOR UPDATE SKIP LOCKED)
RETURNING order_id
"""


def charge_card(idempotency_key):
    """Simulate an HTTP call. An outbox delivers at least once, so each call has a key."""
    time.sleep(1)


def pay_in_transaction(pool, order_id):
    with pool.transaction() as conn:
        conn.execute("INSERT INTO outbox_example.orders VALUES (%s, 'paid')", [order_id])
        charge_card(f"order-{order_id}")


def pay_via_outbox(pool, order_id):
    with pool.transaction() as conn:  # the order and its outbox row commit atomically
        conn.execute("INSERT INTO outbox_example.orders VALUES (%s, 'pending')", [order_id])
        conn.execute("INSERT INTO outbox_example.outbox VALUES (%s)", [order_id])


def process_outbox(pool):
    """Charge each order that is due. No connection is held during the call."""
    while row := pool.query_one(CLAIM):
        charge_card(f"order-{row[0]}")
        with pool.transaction() as conn:
            conn.execute("UPDATE outbox_example.orders SET status = 'paid' WHERE id = %s", row)
            conn.execute("DELETE FROM outbox_example.outbox WHERE order_id = %s", row)


def submit_orders(pool, pay):
    with ThreadPoolExecutor(ORDER_COUNT) as requests:
        futures = [requests.submit(pay, pool, order_id) for order_id in range(ORDER_COUNT)]
    timeouts = []
    for future in futures:
        try:
            future.result()
        except PoolExhausted as error:
            timeouts.append(error)
    print(f"{ORDER_COUNT - len(timeouts)} accepted, {len(timeouts)} refused")
    if timeouts:
        print(timeouts[0])


def main(url):
    with Pool(url, min_size=3, max_size=3, timeout=0.8) as pool:
        pool.execute(SCHEMA)
        try:
            print("With the call inside the transaction:")
            submit_orders(pool, pay_in_transaction)
            pool.execute("DELETE FROM outbox_example.orders")

            print("\nWith an outbox:")
            submit_orders(pool, pay_via_outbox)
            with ThreadPoolExecutor(ORDER_COUNT) as workers:
                list(workers.map(process_outbox, [pool] * ORDER_COUNT))
            paid = pool.query("SELECT id FROM outbox_example.orders WHERE status = 'paid'")
            print(f"{len(paid)} charged")
        finally:
            pool.execute("DROP SCHEMA outbox_example CASCADE")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
