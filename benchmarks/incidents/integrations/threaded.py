"""An application with every fault, on threads, for any integration.

A comment marks where each request opens its connection. Its first query is on the next line.
"""

import time

from benchmarks.incidents.plan import PIN


def requests(integration, arguments, over):
    """The integration passes `given` to a view, and `request_id` selects its arguments."""
    block, take, sql, kept = integration.block, integration.take, integration.sql, []

    def browse(given: integration.Given, request_id: int):
        seconds, in_sql = arguments[request_id]
        with block(given) as db:
            db.execute(sql(f"SELECT pg_sleep({seconds * in_sql})"))
            time.sleep(seconds * (not in_sql))

    def remember(request_id: int):
        db = take()  # line: remember
        db.execute(sql(PIN))
        kept.append(db)

    def fail(request_id: int):
        db = take()  # line: fail
        db.execute(sql(PIN))
        db.execute(sql("SELECT 1 / 0"))
        integration.release(db)

    def report(given: integration.Given, request_id: int):
        with block(given) as db:  # line: report
            db.execute(sql(f"SELECT pg_sleep({arguments[request_id][0]})"))

    def pay(given: integration.Given, request_id: int):
        with block(given) as db:  # line: pay
            db.execute(sql(PIN))
            charge_card(*arguments[request_id])

    def ship(request_id: int):
        db = take()  # line: ship
        db.execute(sql(PIN))
        charge_card(*arguments[request_id])
        integration.release(db)

    def charge_card(seconds):
        over.wait(seconds)  # line: charge_card

    def restock(given: integration.Given, request_id: int):
        update, seconds = arguments[request_id]
        with integration.transaction(given) as db:  # line: restock
            db.execute(sql(update))
            charge_card(seconds)

    def sell(given: integration.Given, request_id: int):
        with block(given) as db:  # line: sell
            db.execute(sql(*arguments[request_id]))

    def transfer(given: integration.Given, request_id: int):
        with block(given) as db:  # line: transfer
            db.execute(sql(PIN))
            time.sleep(*arguments[request_id])
            audit()

    def refund(request_id: int):
        db = take()  # line: refund
        db.execute(sql(PIN))
        try:
            time.sleep(*arguments[request_id])
            audit()
        finally:
            integration.release(db)

    def audit():
        with integration.another() as db:  # line: audit
            db.execute(sql("SELECT 'audit'"))

    views = browse, remember, fail, report, pay, ship, restock, sell, transfer, refund
    return {view.__name__: view for view in views}
