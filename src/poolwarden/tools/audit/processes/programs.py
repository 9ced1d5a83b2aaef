"""The executables that commands are classified by."""

import re

PYTHON = re.compile(r"(?:python|pypy)[\d.]*")
TASK_QUEUES = frozenset({"celery", "flower", "dramatiq", "rq", "arq", "taskiq", "huey_consumer"})
LAUNCHERS = frozenset(
    {"gunicorn", "uvicorn", "fastapi", "hypercorn", "granian", "daphne", "uwsgi", "waitress-serve"}
    | {"flask", "django-admin", "litestar", "java", "pserve", "sanic", "mod_wsgi-express"}
    | TASK_QUEUES
)
PROGRAM_ALIASES = {"gunicorn3": "gunicorn", "uwsgi_python3": "uwsgi", "uwsgi-core": "uwsgi"}
"""The names that Debian's packages install."""
MODULE_PROGRAMS = {
    **{
        name: name for name in (*LAUNCHERS, "honcho", "poetry", "pipenv", "uv", "pdm", "watchfiles")
    },
    "waitress": "waitress-serve",
    "django": "django-admin",
    "supervisor": "supervisord",
    "huey": "huey_consumer",
    "pyramid": "pserve",
    "watchdog": "watchmedo",
}
"""The executable that `python -m PACKAGE` is equivalent to."""
PYTHON_RUNNERS = ("debugpy", "ptvsd", "coverage", "cProfile", "pdb", "memray", "scalene")
WRAPPED_COMMAND = re.compile(
    r"(?:\S*/)?(?:python[\d.]* (?:-\w+ )*(?:-m |\S+\.py)|celery\b.* (?:worker|beat)\b|uwsgi -"
    r"|(?:gunicorn|uvicorn|hypercorn|granian|daphne)\b.* [A-Za-z_][\w.]*(?::[A-Za-z_]|[aw]sgi\b))"
)
SHELLS = ("sh", "bash", "ash", "dash", "zsh")
SUPPORT_PROGRAMS = re.compile(
    r"nginx.*|openresty|caddy|httpd.*|apache2?(?:ctl|-foreground)?|haproxy|traefik|envoy|varnishd"
    r"|(?:redis|valkey|keydb|rabbitmq|nats)-server|memcached|r?syslog.*|sshd|postgres|postmaster"
    r"|pg_ctl\w*|pgbouncer|mysqld\w*|mariadbd\S*|mongod|elasticsearch|opensearch|meilisearch|minio"
    r"|node|npm|npx|yarn|pnpm|bun|Xvfb|x11vnc|clamd|freshclam|postfix|fluent-bit|filebeat"
    r"|cloud[-_]sql[-_]proxy|cloudflared|tailscaled|\w+_exporter|tail|mkdocs|sphinx-\w+"
    r"|ruff|flake8|black|isort|mypy|pyright|pylint|bandit|pre-commit|locust"
    r"|webpack|vite|gulp|esbuild|tailwindcss|sass"
)
SCRIPT_RUNNERS = ("npm", "npx", "yarn", "pnpm", "bun")
"""Their scripts may run Python."""
DOTENV_OPTIONS = {
    "uv": ("--env-file",),
    "uvicorn": ("--env-file",),
    "dotenv": ("-f", "--file"),
}
DAEMON_OPTIONS = {
    "gunicorn": ("-D", "--daemon"),
    "celery": ("-D", "--detach", "multi"),
    "uwsgi": ("-d", "--daemonize", "--daemonize2"),
}
SCHEDULERS = ("cron", "crond", "supercronic", "yacron", "go-crond", "fcron")
USER_SWITCHERS = ("gosu", "su-exec", "s6-setuidgid", "setuidgid", "setuser")
WRAPPERS = re.compile(
    r"exec|env|nohup|time|nice|sudo|runuser|setpriv|chpst|tini.*|dumb-init|poetry|uv|pipenv|pdm"
    r"|hatch|rye|conda|ddtrace-run|newrelic-admin|opentelemetry-instrument|doppler|infisical|dotenv"
    r"|chamber|dockerize|wait-?for.*|wait|start-(?:pgbouncer|nginx).*|watchmedo|watchfiles|xvfb-run"
    r"|with-contenv|s6-(?:env\w*|notifyoncheck)|envdir|setsid|stdbuf|ionice|timeout|flock|watchgod"
)
UTILITIES = re.compile(
    r"echo|printf|set|unset|sleep|mkdir|chown|chmod|cp|mv|rm|ln|cat|touch|test|true|false|exit|:"
    r"|return|trap|wait|kill|nc|curl|wget|sed|grep|awk|pip3?|psql|pg_isready|mysql\w*|umask|ulimit"
    r"|which|command|find|ls|tail|read|envsubst|nginx|npm|yarn|apt.*|alembic|pytest|continue|break"
    r"|pkill|type|hash|id|getent|pgrep|egrep|cmp|tee|tr|cut|head|sort|xargs|date|printenv|pwd|ldconfig"
    r"|shopt|crontab|service|usermod|groupmod|chgrp|fdmove|s6-svc|sv"
)
IDLE_COMMAND = re.compile(
    r"sleep (?:inf\w*|\d+d|\d{4,})|tail (?:\S+ )*/dev/null(?: -\w+)?|cat|true"
)
SERVER_COMMAND = re.compile(
    r"(?:(?:uv|poetry|pipenv) run )?(?:\S*python\S* -m )?(?:\S*/)?"
    r"(?:celery .*\b(?:worker|beat)\b|(?:gunicorn|uvicorn|hypercorn|granian|daphne|uwsgi) )"
)
