"""Runs a deployment's incidents, and compares the first error of each with its label."""

import asyncio
import contextlib
import json
import tempfile
import threading
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import psycopg

from benchmarks.incidents.applications.plan import APPLICATIONS, UNTIL_THE_END, Incident
from benchmarks.incidents.applications.servers import PATH_VALUE, create_server
from harness.relay import Relay
from harness.waiting import await_until

_SCHEMA = """
CREATE TABLE users AS SELECT 1 AS id, 'ada' AS name;
CREATE TABLE stock AS SELECT 0 AS quantity;
CREATE TABLE ledger (seconds float8);
CREATE FUNCTION check_ledger() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN PERFORM pg_sleep(NEW.seconds); RETURN NULL; END';
CREATE CONSTRAINT TRIGGER check_ledger AFTER INSERT ON ledger INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION check_ledger()
"""
_CANCEL_SLEEPS = """SELECT pg_cancel_backend(pid) FROM pg_stat_activity
WHERE datname = current_database() AND wait_event = 'PgSleep'"""
_LIST_LOCKS = """SELECT 1 FROM pg_locks JOIN pg_database ON database = oid
WHERE locktype = 'advisory' AND datname = current_database()"""
_LIST_SESSIONS = "SELECT state, query FROM pg_stat_activity WHERE datname = current_database()"
_NETWORK_LATENCY = 0.04
_ERROR_TIMEOUT = 10
_RECOVERY_TIMEOUT = 60


@dataclass(frozen=True)
class Outcome:
    application: str
    incident: Incident
    message: str  # of the first error
    has_cause: bool = False
    has_remedy: bool = False  # the variant, and the function or statement that goes with it
    has_request: bool = False
    is_false_leak: bool = False  # any error of the incident reported a leak that there was not

    @property
    def is_correct(self):
        return self.has_cause and self.has_remedy and self.has_request and not self.is_false_leak


def run_deployment(deployment, admin_url):
    """`admin_url` is a superuser's. The deployment gets a database of its own."""
    database = f"shop_{uuid.uuid4().hex}"
    url = urlsplit(admin_url)._replace(path=f"/{database}").geturl()
    with contextlib.ExitStack() as stack:
        with psycopg.connect(admin_url, autocommit=True) as conn:
            conn.execute(f"CREATE DATABASE {database}")
        admin = stack.enter_context(psycopg.connect(url, autocommit=True))
        admin.execute(_SCHEMA)
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        relay = stack.enter_context(Relay(urlsplit(url).port))
        server = create_server(
            APPLICATIONS[deployment.application],
            DATABASE_URL=relay.route(url),
            QUEUE_DATABASE_URL=url,
            POOL_SIZE=deployment.pool_size,
            POOL_TIMEOUT=deployment.timeout,
            STATE_DIRECTORY=directory,
        )
        runner = _Runner(stack.enter_context(server), directory, url, admin, relay)
        return [
            _score_incident(deployment.application, each, asyncio.run(runner.induce(each)))
            for each in deployment.incidents
        ]


def _score_incident(application, incident, errors):
    if not errors:
        return Outcome(application, incident, "no request was refused")
    fault, message = incident.fault, errors[0]["message"]
    finding = errors[0]["diagnosis"]["findings"][0]
    evidence = "\n".join(finding["evidence"])
    causes = {each["cause"] for error in errors for each in error["diagnosis"]["findings"]}
    labels = [incident.request]
    if incident.name == "cpu_bound":  # the stall may leave no holder, so its own route also counts
        labels.append(APPLICATIONS[application].label_format.format("thumbnail"))
    return Outcome(
        application,
        incident,
        message,
        has_cause=finding["cause"] == fault.cause,
        has_remedy=finding["variant"] == fault.variant and fault.evidence in evidence,
        has_request=any(label in evidence for label in labels)
        and PATH_VALUE not in json.dumps(errors),
        is_false_leak=fault.cause != "leak" and "leak" in causes,
    )


class _Runner:
    def __init__(self, server, directory, url, admin, relay):
        self._server, self._url, self._admin, self._relay = server, url, admin, relay
        self._active, self._errors = directory / "active", directory / "errors.jsonl"

    async def induce(self, incident):
        """Return the incident's errors, once the application has recovered."""
        self._errors.write_bytes(b"")
        self._active.touch()
        async with asyncio.TaskGroup() as group:
            with self._prepare_server(incident.name):
                requests = [(incident.fault.endpoint, incident.seconds)] * incident.client_count
                if incident.name == "cpu_bound":
                    requests[:0] = [("thumbnail", UNTIL_THE_END)] * 3
                clients = [group.create_task(self._run_client(*each)) for each in requests]
                clients.append(group.create_task(self._run_healthy_clients()))
                with contextlib.suppress(AssertionError):
                    await await_until(lambda: self._errors.stat().st_size, _ERROR_TIMEOUT)
                self._active.unlink()
            deadline = time.monotonic() + _RECOVERY_TIMEOUT
            while not all(client.done() for client in clients) or self._has_holders(incident):
                if time.monotonic() > deadline:
                    raise TimeoutError(self._describe_hang(incident, clients))
                self._admin.execute(_CANCEL_SLEEPS)
                await asyncio.sleep(0.05)
        return [json.loads(line) for line in self._errors.read_text().splitlines()]

    def _describe_hang(self, incident, clients):
        sessions = self._admin.execute(_LIST_SESSIONS).fetchall()
        return (
            f"{sum(not client.done() for client in clients)} clients are still waiting "
            f"{_RECOVERY_TIMEOUT} s after {incident.name}. Sessions: {sessions}. "
            f"The log ends:\n{self._server.log.read_text()[-1000:]}"
        )

    def _has_holders(self, incident):
        return incident.name != "leak" and self._admin.execute(_LIST_LOCKS).fetchall()

    async def _run_client(self, endpoint, seconds):
        while self._active.exists():
            await self._server.send_request(endpoint, seconds)
            if endpoint in ("invite", "webhook"):  # they respond at once
                await asyncio.sleep(0.2)

    async def _run_healthy_clients(self):
        async with asyncio.TaskGroup() as group:
            while self._active.exists():
                await asyncio.sleep(0.2)
                group.create_task(self._server.send_request("items", 0))

    @contextlib.contextmanager
    def _prepare_server(self, name):
        """Apply the part of a fault that is outside the application."""
        with contextlib.ExitStack() as stack:
            if name == "slow_network":
                self._relay.latency = _NETWORK_LATENCY
                stack.callback(setattr, self._relay, "latency", 0.0)
            elif name == "row_lock":
                stack.enter_context(psycopg.connect(self._url)).execute(
                    "UPDATE stock SET quantity = 0"
                )
            elif name == "queued_ddl":
                migration = stack.enter_context(psycopg.connect(self._url, autocommit=True))
                statement = "ALTER TABLE stock ALTER quantity SET DEFAULT 0"
                thread = threading.Thread(target=migration.execute, args=[statement])
                stack.callback(thread.join)
                backup = stack.enter_context(psycopg.connect(self._url, application_name="pg_dump"))
                backup.execute("LOCK TABLE stock IN ACCESS SHARE MODE")
                thread.start()
            yield
