"""SQL that changes a PostgreSQL session, and SQL that observes one."""

from contextlib import ExitStack

import psycopg

STATE = """
SELECT current_user::text, session_user::text, current_setting('work_mem'),
       current_setting('search_path'), current_setting('statement_timeout'),
       current_setting('TimeZone'), current_setting('default_transaction_read_only'),
       coalesce(current_setting('app.tenant', true), ''),
       (SELECT count(*) FROM pg_class WHERE relnamespace = pg_my_temp_schema()),
       (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()),
       (SELECT count(*) FROM pg_cursors WHERE is_holdable),
       (SELECT count(*) FROM pg_prepared_statements WHERE from_sql)
"""
# pg_listening_channels() is not a harmless function, so this query causes a reset of its own.
FULL_STATE = f"{STATE}, (SELECT count(*) FROM pg_listening_channels())"
TENANT = "SELECT coalesce(current_setting('app.tenant', true), '')"
SET_TENANT = "set_config('app.tenant', 'acme', false)"
DIRTYING_FUNCTION = (
    f"CREATE FUNCTION enter() RETURNS text LANGUAGE sql AS $$ SELECT {SET_TENANT} $$"
)
# Its dynamic SQL hides what it does from the catalog scan.
OPAQUE_FUNCTION = """
CREATE FUNCTION run(statement text) RETURNS void LANGUAGE plpgsql
AS $$ BEGIN EXECUTE statement; END $$
"""
SESSION_CHANGES = [
    "SET ROLE pg_monitor",
    "SET SESSION AUTHORIZATION pg_monitor",
    "SET work_mem = '77MB'",
    "  /* a /* nested */ comment */ -- and a line\n sEt search_path = pg_catalog",
    "SET statement_timeout = 0",
    "SET TIME ZONE 'Asia/Tokyo'",
    "SET SESSION CHARACTERISTICS AS TRANSACTION READ ONLY",
    f"SELECT {SET_TENANT}",
    f"SELECT pg_catalog.{SET_TENANT}",
    "SELECT \"set_config\" /* gap */ ('app.tenant', 'acme', false)",
    f"WITH t AS (SELECT {SET_TENANT}) SELECT * FROM t",
    f"SELECT E'\\'', {SET_TENANT} --'",
    f"SELECT $q$'$q$, {SET_TENANT} --'",
    f"INSERT INTO items VALUES (1, {SET_TENANT})",
    f"EXPLAIN ANALYZE SELECT {SET_TENANT}",
    f"DO $$ BEGIN PERFORM {SET_TENANT}; END $$",
    "SELECT enter()",
    "SELECT * FROM enter()",
    "UPDATE pg_settings SET setting = '77777' WHERE name = 'work_mem'",
    "CREATE TEMP TABLE scratch (n integer)",
    "SELECT 1 AS n INTO TEMP scratch",
    "SELECT 1 AS n INTO pg_temp.scratch",
    "SELECT pg_advisory_lock(1)",
    "SELECT pg_try_advisory_lock_shared(1)",
    "LISTEN news",
    "DECLARE kept CURSOR WITH HOLD FOR SELECT 1",
    "PREPARE mine AS SELECT 1",
]


def build_trigger(body):
    """Return DDL for a trigger that runs `body` before each write to `items`."""
    return (
        "CREATE FUNCTION on_write() RETURNS trigger LANGUAGE plpgsql"
        f" AS $$ BEGIN {body}; RETURN NEW; END $$;"
        "CREATE TRIGGER on_write BEFORE INSERT OR UPDATE ON items"
        " FOR EACH ROW EXECUTE FUNCTION on_write()"
    )


def read_backend_states(url, backend_count):
    """Take that many backends of a transaction-mode pooler at once, and return their states."""
    with ExitStack() as stack:
        clients = [stack.enter_context(psycopg.connect(url)) for _ in range(backend_count)]
        return [client.execute(FULL_STATE).fetchone() for client in clients]
