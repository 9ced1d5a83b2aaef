"""The seeded set of incidents. Each one's label is the fault that it induces."""

import math
from dataclasses import dataclass, replace
from random import Random

UNTIL_THE_END = 20.0  # seconds: longer than any incident


@dataclass(frozen=True)
class Fault:
    endpoint: str  # whose requests hold the connections
    cause: str
    variant: str | None = None
    evidence: str = ""  # that the first finding must show
    can_recur: bool = False  # whether its holds may also be short enough to end during the wait
    hold_time: float | None = None  # roughly, if the endpoint determines it


FAULTS = {
    "external_call": Fault("pay", "held_idle", None, "in call_gateway", can_recur=True),
    "async_view": Fault("quote", "held_idle", None, "in call_gateway_async", can_recur=True),
    "stream": Fault("chat", "held_idle", "stream", "in generate_tokens", can_recur=True),
    "background_task": Fault("invite", "held_idle", "background_task", "in call_gateway"),
    "websocket": Fault("socket", "held_idle", "websocket", "in call_gateway_async"),
    "listen": Fault("events", "held_idle", "listen", "LISTEN orders"),
    "logging": Fault("audit", "held_idle", "logging", can_recur=True),
    "large_result": Fault("export", "held_idle", "decoding", hold_time=0.2),
    "slow_query": Fault("report", "slow_query", None, "pg_sleep(?)", can_recur=True),
    "statement_loop": Fault("catalog", "slow_query", "statement_loop", "counted", can_recur=True),
    "slow_commit": Fault("post", "slow_query", "commit", "running  COMMIT", can_recur=True),
    "slow_network": Fault("items", "slow_query", "network", "trivial query", hold_time=0.15),
    "row_lock": Fault("sell", "lock_wait", None, "pg_terminate_backend"),
    "queued_ddl": Fault("items", "lock_wait", "queued_ddl", "pg_cancel_backend"),
    "second_checkout": Fault("refund", "deadlock", None, "in write_audit_row"),
    "lock_owner": Fault("append", "deadlock", "lock_owner", "in write_audit_row"),
    "overload": Fault("report", "undersized", hold_time=0.04),
    "cpu_bound": Fault("items", "process_stalled", "gil", "in render_thumbnail", hold_time=0.1),
    "blocking_checkout": Fault("tool", "process_stalled", "blocking_checkout", "in call_tool"),
    "leak": Fault("webhook", "leak", None, "in receive_webhook"),
}
# On an event loop, the same code blocks every request.
_ON_EVENT_LOOP = {
    "logging": Fault("audit", "process_stalled", "logging", hold_time=0.2),
    "large_result": Fault("export", "process_stalled", "decoding", hold_time=0.2),
    "cpu_bound": replace(FAULTS["cpu_bound"], variant="event_loop"),
}


@dataclass(frozen=True)
class Application:
    server: str
    target: str
    label_format: str
    excluded_faults: frozenset[str]  # that it cannot have
    is_async: bool = False


_FASTAPI_ONLY = frozenset(["background_task", "websocket", "blocking_checkout"])
# A Django thread has one connection, which Django returns after each request.
_NOT_IN_DJANGO = _FASTAPI_ONLY | {"second_checkout", "lock_owner", "leak"}
_BRACES, _ANGLES = "GET /shops/{{shop}}/{}", "GET /shops/<shop>/{}"
APPLICATIONS = {
    "fastapi-sync": Application(
        "uvicorn", "fastapi_sync:app", _BRACES, frozenset(["async_view", "websocket"])
    ),
    "fastapi-async": Application(
        "uvicorn",
        "fastapi_async:app",
        _BRACES,
        frozenset(["async_view", "blocking_checkout"]),
        is_async=True,
    ),
    "flask": Application("gunicorn", "flask_app:app", _ANGLES, _FASTAPI_ONLY | {"async_view"}),
    "django-wsgi": Application("gunicorn", "django_app:wsgi", _ANGLES, _NOT_IN_DJANGO),
    "django-asgi": Application("uvicorn", "django_app:asgi", _ANGLES, _NOT_IN_DJANGO),
    "celery": Application(
        "celery",
        "celery_app:app",
        "task shop.{}",
        _FASTAPI_ONLY | {"async_view", "stream", "listen"},
    ),
}


@dataclass(frozen=True)
class Incident:
    name: str
    fault: Fault
    request: str  # the label that the report must show
    seconds: float  # that each faulty request lasts
    client_count: int


@dataclass(frozen=True)
class Deployment:
    """One server process, which has each of its incidents in turn."""

    application: str
    pool_size: int
    timeout: float
    incidents: tuple[Incident, ...]


def plan_deployments(seed, rounds, applications=APPLICATIONS, faults=FAULTS):
    random = Random(seed)
    return [_draw_deployment(random, name, faults) for _ in range(rounds) for name in applications]


def _draw_deployment(random, application_name, faults):
    application = APPLICATIONS[application_name]
    pool_size, timeout = random.randint(2, 4), round(random.uniform(0.8, 1.3), 2)
    names = [name for name in faults if name not in application.excluded_faults]
    random.shuffle(names)
    names.sort(key=lambda name: name == "leak")  # last, since the pool does not recover from it
    incidents = []
    for name in names:
        fault = (_ON_EVENT_LOOP.get(name) if application.is_async else None) or FAULTS[name]
        seconds = fault.hold_time
        if fault.can_recur and random.random() < 0.5:
            seconds = round(random.uniform(0.4, 0.9), 2)
        # Enough clients that one must wait for longer than the timeout.
        queue_depth = 1.4 * timeout / seconds + 2 if seconds else random.uniform(1.2, 3)
        request = application.label_format.format(fault.endpoint)
        if name == "websocket":
            request = request.replace("GET", "WEBSOCKET")
        client_count = math.ceil(pool_size * queue_depth)
        incidents.append(Incident(name, fault, request, seconds or UNTIL_THE_END, client_count))
    return Deployment(application_name, pool_size, timeout, tuple(incidents))
