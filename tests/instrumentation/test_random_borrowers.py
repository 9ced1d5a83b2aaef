import pytest

from harness.pgbouncer import PgBouncer
from tests.instrumentation.agents import AGENTS, run_under_agent


@pytest.mark.parametrize("agent", ["", *AGENTS], ids=["no agent", *AGENTS])
def test_next_borrower_finds_the_state_of_a_new_connection(postgres, pg_url, pg_database, agent):
    with (
        PgBouncer(postgres, pool_mode="session") as session,
        PgBouncer(postgres, default_pool_size=2) as transaction,
    ):
        urls = pg_url, session.url(pg_database), transaction.url(pg_database)
        seed, borrower_count = agent, 4 if agent else 20
        run_under_agent(
            agent, "-m", "tests.instrumentation.random_borrowers", seed, borrower_count, *urls
        )
