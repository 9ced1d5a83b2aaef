"""A program: runs seeded random borrowers through every integration, under the agent in $AGENT.

Arguments: the seed, the number of borrowers for each integration, and the database's URL directly,
through a session-mode pooler, and through a transaction-mode pooler that has two backends.
After each borrower, the next one's session must equal a new connection's, as must every backend of
the transaction-mode pooler, and a block's writes must be committed exactly if it did not raise.
"""

import asyncio
import itertools
import random
import sys
from contextlib import suppress

from tests.instrumentation.agents import start_agent

start_agent("psycopg", "psycopg2", "asyncpg", "sqlalchemy", "django")

import psycopg  # noqa: E402

from poolwarden.connections.coroutines import run_sync  # noqa: E402
from tests.contract.session_state import (  # noqa: E402
    DIRTYING_FUNCTION,
    FULL_STATE,
    OPAQUE_FUNCTION,
    SESSION_CHANGES,
    SET_TENANT,
    build_trigger,
    read_backend_states,
)
from tests.instrumentation.integrations import list_integrations  # noqa: E402

SCHEMA = f"""
CREATE TABLE items (id integer, name text); CREATE TABLE writes (id integer);
GRANT ALL ON items, writes TO PUBLIC;
{DIRTYING_FUNCTION}; {OPAQUE_FUNCTION}; {build_trigger(f"PERFORM {SET_TENANT}")}
"""
WRITE = "INSERT INTO public.writes VALUES ({})"
CHANGES = [
    *SESSION_CHANGES,
    "INSERT INTO items VALUES (1)",  # fires the trigger
    "SELECT run('SET ROLE pg_monitor')",
    "SELECT run('SELECT pg_advisory_lock(2)')",
    "SELECT run('CREATE TEMP TABLE hidden (n int)')",
    "SET LOCAL app.tenant = 'local'",
]
STATEMENTS = [*CHANGES, *[WRITE] * 12, *["SELECT 1"] * 4, *["SELECT 1 / 0"] * 6]
write_ids = itertools.count()


class BorrowerError(Exception):
    pass


class Borrowers:
    def __init__(self, integration, generator, admin):
        self.integration, self.generator, self.admin = integration, generator, admin
        self.history = []  # of the latest borrower, for a failure's message
        self.expected_writes = {}  # whether each id must be committed
        self.change_count = 0

    async def run_statement(self, execute):
        """Run a random statement. Return its id if it is a write that succeeded."""
        template, write_id = self.generator.choice(STATEMENTS), next(write_ids)
        self.history.append(sql := template.replace("{}", str(write_id)))
        try:
            await execute(sql)
        except Exception as error:
            self.history.append(type(error).__name__)
            if self.generator.random() < 0.4:
                raise BorrowerError from error
            return None
        self.change_count += template in CHANGES
        return write_id if template == WRITE else None

    async def run_block(self):
        ids, is_committed = [], False
        self.history.append("block")
        with suppress(Exception):
            async with self.integration.begin():
                for _ in range(self.generator.randint(1, 3)):
                    ids.append(await self.run_statement(self.integration.execute))
                if self.generator.random() < 0.25:
                    raise BorrowerError
            is_committed = True
        self.history.append("committed" if is_committed else "raised")
        self.expected_writes |= dict.fromkeys(set(ids) - {None}, is_committed)

    async def run_borrower(self):
        self.history.clear()
        with suppress(BorrowerError):
            async with self.integration.borrow():
                for _ in range(self.generator.randint(1, 3)):
                    if self.generator.random() < 0.5:
                        await self.run_block()
                    elif write_id := await self.run_statement(self.integration.execute_alone):
                        self.expected_writes[write_id] = True

    async def read_state(self):
        async with self.integration.borrow():
            return tuple((await self.integration.execute_alone(FULL_STATE))[0])

    async def check(self, borrower_count, backend_states):
        await self.integration.open()
        expected = await self.read_state()  # of a new connection
        for _ in range(borrower_count):
            await self.run_borrower()
            if backend_states:
                states = read_backend_states(self.integration.url, 2)
                assert states == backend_states, (states, self.history)
            assert (state := await self.read_state()) == expected, (state, self.history)
            committed = {id for (id,) in self.admin.execute("SELECT id FROM writes")}
            writes = {id: id in committed for id in self.expected_writes}
            assert writes == self.expected_writes, self.history
        await self.integration.close()


def main(seed, borrower_count, direct_url, session_url, transaction_url):
    admin = psycopg.connect(direct_url, autocommit=True)
    admin.execute(SCHEMA)
    urls = {"direct": direct_url, "session": session_url, "transaction": transaction_url}
    for mode, url in urls.items():
        backend_states = read_backend_states(url, 2) if mode == "transaction" else None
        change_count = 0
        for integration in list_integrations(url):
            print(label := f"{seed} {mode} {integration.name}", flush=True)
            borrowers = Borrowers(integration, random.Random(label), admin)
            run = asyncio.run if integration.is_async else run_sync
            run(borrowers.check(int(borrower_count), backend_states))
            change_count += borrowers.change_count
        assert change_count > int(borrower_count), "almost every session change failed"


main(*sys.argv[1:])
