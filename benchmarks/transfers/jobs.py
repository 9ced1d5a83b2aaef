"""What a client does with one checkout. Each job checks its results."""

from random import Random

from benchmarks.transfers.ledger import ACCOUNTS, ApplicationError, Ledger
from benchmarks.transfers.workers import LIMITS, Worker

LOOK_UP = "SELECT id FROM accounts WHERE id = %s"
MOVE = "UPDATE accounts SET balance = balance + %s WHERE id = %s RETURNING id"
RECORD = "INSERT INTO transfers VALUES (%s, %s, %s, %s) RETURNING id"
# Here too the accounts are locked in order, which cannot deadlock.
RECORD_AND_MOVE = """
WITH new AS (INSERT INTO transfers VALUES (%s, %s, %s, %s) RETURNING *),
locked AS (
    SELECT accounts.id FROM accounts, new WHERE accounts.id IN (source, target)
    ORDER BY 1 FOR UPDATE OF accounts
),
moved AS (
    UPDATE accounts SET balance = balance + CASE accounts.id WHEN target THEN 1 ELSE -1 END * amount
    FROM new, locked WHERE accounts.id = locked.id
)
SELECT id FROM new
"""


async def transfer(worker: Worker, ledger: Ledger, random: Random) -> None:
    with ledger.start_transfer(worker.name) as new:
        async with worker.transaction() as run:
            # After a plain read, multiplexing may detach the transaction.
            ledger.check_result(await run(LOOK_UP, (new.source,)), new.source)
            if random.random() < 0.2:
                await worker.runtime.sleep(0.03)
            for account, change in sorted([(new.source, -new.amount), (new.target, new.amount)]):
                ledger.check_result(await run(MOVE, (change, account)), account)
            ledger.check_result(await run(RECORD, tuple(new)), new.id)
            if random.random() < 0.02:
                raise ApplicationError
            ledger.record_commit_start(new)


async def transfer_in_one_statement(worker: Worker, ledger: Ledger, random: Random) -> None:
    with ledger.start_transfer(worker.name) as new:
        async with worker.autocommit() as run:
            ledger.record_commit_start(new)
            ledger.check_result(await run(RECORD_AND_MOVE, tuple(new)), new.id)


async def read_accounts(worker: Worker, ledger: Ledger, random: Random) -> None:
    last = random.randint(1, ACCOUNTS)  # in the text, so that statement caches turn over
    async with worker.autocommit() as run:
        ledger.check_result(
            await run(f"SELECT count(*) FROM accounts WHERE id <= {last}", ()), last
        )


async def change_session(worker: Worker, ledger: Ledger, random: Random) -> None:
    async with worker.transaction() as run:
        ledger.check_result(
            await run("SELECT coalesce(current_setting('app.user', true), '')", ()), ""
        )
        await run("SELECT set_config('app.user', %s, false)", (worker.name,))


async def run_report(worker: Worker, ledger: Ledger, random: Random) -> None:
    seconds = 2 * LIMITS["statement_timeout"] if random.random() < 0.03 else 0.15
    async with worker.autocommit(lane="batch") as run:
        await run("SELECT pg_sleep(%s)", (seconds,))


async def leak_connection(worker: Worker, ledger: Ledger, random: Random) -> None:
    await worker.leak()


# Each job's weight.
TRANSFERS = {transfer: 1}
MIXED = {
    transfer: 45,
    transfer_in_one_statement: 15,
    read_accounts: 28,
    change_session: 8,
    run_report: 3,
    leak_connection: 1,
}
