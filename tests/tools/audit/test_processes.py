"""Worker counts from commands, entry scripts and server settings."""

import pytest

APPLICATION = "from poolwarden import Pool\npool = Pool('postgresql://db/x')\n"
COMPOSE = "services:\n  api: {build: ., environment: {N: 6}}\n  db: {image: postgres}"


@pytest.fixture
def audit_image(audit):
    def audit_dockerfile(instructions, files=(), **overrides):
        base = {"compose.yml": COMPOSE, "main.py": APPLICATION}
        dockerfile = f"FROM python\nWORKDIR /app\nCOPY . .\n{instructions}"
        return audit(base | {"Dockerfile": dockerfile} | dict(files), **overrides)

    return audit_dockerfile


@pytest.mark.parametrize(
    ("instructions", "expected_workers"),
    [
        ("CMD gunicorn main:app", 1),
        ("CMD gunicorn -w4 main:app", 4),
        ('CMD ["gunicorn", "--workers=5", "main:app"]', 5),
        ('ENTRYPOINT ["tini", "--"]\nCMD ["uvicorn", "main:app", "--workers", "3"]', 3),
        ("CMD poetry run python -m uvicorn main:app \\\n  --workers $N", 6),
        ('CMD gunicorn main:app --workers "${UNSET:-7}"', 7),
        ("ENV WEB_CONCURRENCY 8\nCMD gunicorn main:app", 8),
        ("ARG W=9\nENV WEB_CONCURRENCY=$W\nCMD fastapi run", 9),
        ('ENV GUNICORN_CMD_ARGS="-b :80 --workers=3"\nCMD gunicorn main:app', 3),
        ("ENV N=2\nCMD gunicorn main:app -w $N", 6),
        ("CMD gunicorn main:app -w $((2 * $(nproc) + 1))", 9),
        ("CMD alembic upgrade head && exec hypercorn main:app -w 2", 2),
        ("CMD celery -A main worker", 4),
        ("CMD celery -A main.app worker --autoscale=12,3", 12),
        ("CMD celery -A main.app worker --autoscale=1,15", 15),
        ("CMD celery --app=main worker -c 30 --pool gevent", 1),
        ("CMD dramatiq main --processes 3", 3),
        ("CMD uwsgi --module main:app --processes 5", 5),
        ("CMD gunicorn -w 2 main:app\nFROM python AS last\nCMD gunicorn -w 3 main:app", 3),
    ],
)
def test_command_gives_worker_count(audit_image, instructions, expected_workers):
    result = audit_image(instructions, cpu_count=4)
    assert (result.list_rows(), result.unknowns) == ([("api", 10, expected_workers, 1)], "")


@pytest.mark.parametrize(
    ("script", "expected_workers"),
    [
        ('W=${N:-1}\npython main.py\nexec gunicorn main:app \\\n  --workers "$W"', [6]),
        (': "${W:=3}"\nOPTS="-b :80 -w $W"\ngunicorn $OPTS main:app', [3]),
        ('ARGS=(-b :80)\nARGS+=(-w 4)\ngunicorn "${ARGS[@]}" main:app', [4]),
        ('case "$1" in\n jobs) celery -A main worker -c 9;;\n web) gunicorn main:app;;\nesac', [1]),
        (
            'if [ "$1" = a ]; then W=9; elif [[ $1 == web ]]; then W=2; fi\ngunicorn -w$W main:app',
            [2],
        ),
        ('web() { gunicorn -w "$1" main:app; }\nweb 5', [5]),
        ("celery -A main worker -c 2 &\ngunicorn -w 3 main:app", [2, 3]),
        ('shift\nexport WEB_CONCURRENCY=7\nset -- gunicorn main:app "$@"\nexec "$@"', [7]),
    ],
)
def test_entry_script_gives_worker_count(audit_image, script, expected_workers):
    result = audit_image('ENTRYPOINT ["./start"]\nCMD ["web"]', {"start": f"#!/bin/bash\n{script}"})
    assert ([row[2] for row in result.list_rows()], result.unknowns) == (expected_workers, "")


@pytest.mark.parametrize(
    "condition",
    [
        "while !</dev/tcp/db/5432",
        "while ! </dev/tcp/db/5432 2>/dev/null",
        "while ! 2>/dev/null >/dev/tcp/db/5432",
        "while ! exec 3<>/dev/tcp/db/5432",
        "while ! (</dev/tcp/db/5432)",
        "until </dev/tcp/db/5432",
        "while ! nc -z db 5432",
    ],
)
@pytest.mark.parametrize("separator", [";", " &&"])
def test_command_after_wait_loop_gives_worker_count(audit_image, condition, separator):
    command = f"bash -c '{condition}; do sleep 1; done{separator} /app/run.sh'"
    result = audit_image(f"CMD {command}", {"run.sh": "gunicorn -w 9 main:app &\nwait -n"})
    assert (result.list_rows(), result.unknowns) == ([("api", 10, 9, 1)], "")


@pytest.mark.parametrize(
    ("command", "files", "expected_location"),
    [
        ("gunicorn main:app", {"gunicorn.conf.py": "bind = 1\nworkers = 5"}, "gunicorn.conf.py:2"),
        ("gunicorn -c conf/g.py main:app", {"conf/g.py": "workers = 5"}, "conf/g.py:1"),
        ("gunicorn -c python:conf.g main:app", {"conf/g.py": "workers = 5"}, "conf/g.py:1"),
        ("gunicorn -w 5 main:app", {"gunicorn.conf.py": "workers = 9"}, "Dockerfile:4"),
        ("uwsgi u.ini", {"u.ini": "[uwsgi]\nmodule = main\nprocesses = 5  # web"}, "u.ini:3"),
        (
            "celery -A main worker",
            {"main.py": f"{APPLICATION}app.conf.worker_concurrency = 5"},
            "main.py:3",
        ),
        (
            "celery -A main worker",
            {"celeryconfig.py": "worker_concurrency = 5"},
            "celeryconfig.py:1",
        ),
        (
            "python main.py",
            {
                "main.py": f"{APPLICATION}import uvicorn\nif __name__ == '__main__':\n"
                "  uvicorn.run('main:app', workers=5)"
            },
            "main.py:5",
        ),
        (
            "shop",
            {
                "pyproject.toml": "[project.scripts]\nshop = 'cli:run'",
                "cli.py": "import uvicorn\ndef run():\n  uvicorn.run('main:app', workers=5)",
            },
            "cli.py:3",
        ),
        (
            "supervisord -c /app/s.conf",
            {"s.conf": "[program:jobs]\ncommand=python main.py\nnumprocs=5"},
            "s.conf:3",
        ),
    ],
)
def test_settings_file_gives_worker_count(audit_image, command, files, expected_location):
    result = audit_image(f"CMD {command}", files)
    assert result.list_rows() == [("api", 10, 5, 1)]
    assert result.get_location("workers") == expected_location


@pytest.mark.parametrize(
    "command",
    [
        "celery -A main worker",
        "gunicorn main:app -w $(cat /etc/workers)",
        "gunicorn main:app -c /etc/missing.py",
        "gunicorn main:app -w many",
        "/usr/bin/some-server",
    ],
)
def test_unresolved_worker_count_prevents_a_passing_verdict(audit_image, command):
    result = audit_image(f"CMD {command}")
    assert result.report["can_exhaust"] is None
    assert "Dockerfile:4" in result.unknowns


def test_recursive_script_terminates(audit_image):
    result = audit_image("CMD sh loop.sh", {"loop.sh": "sh loop.sh\n" * 30 + "gunicorn main:app"})
    assert result.report["can_exhaust"] is None


def test_gunicorn_workers_branch_with_none_is_not_counted_as_default(audit_image):
    files = {
        "compose.yml": "services:\n  api: {build: ., env_file: .env}\n  db: {image: postgres}",
        "gunicorn.conf.py": """
            import os
            override = os.getenv("WORKERS")
            workers = override if override else os.cpu_count() + 1
        """,
    }
    assert (
        "workers was counted as 2, but WORKERS may be set by .env, which is missing, "
        "and it depends on the CPU count"
    ) in audit_image("CMD gunicorn main:app", files).unknowns
    assert (
        audit_image("CMD gunicorn main:app", files, cpu_count=4).pools[0]["workers"]["value"] == 5
    )


def test_default_replicas_location_is_compose_file_not_dotenv(audit_image):
    compose = "services:\n  api:\n    container_name: ${NAME}\n    build: ."
    result = audit_image("CMD gunicorn main:app", {"compose.yml": compose, ".env": "NAME=api"})
    assert result.get_location("instances") == "compose.yml:4"


SUPERVISED_FILES = {
    "all.conf": "[program:web]\ncommand=gunicorn -w 4 main:app\n[program:jobs]\ncommand=rq worker",
    "jobs.conf": "[program:jobs]\ncommand=rq worker",
}


@pytest.mark.parametrize(
    ("script", "expected_process_count"),
    [
        ("if probe; then supervisord -c all.conf; else supervisord -c jobs.conf; $WEB; fi", 5),
        ("if probe; then exec supervisord -c all.conf; fi\nsupervisord -c jobs.conf\n$WEB", 5),
        ("if probe; then supervisord -c all.conf; fi\n$WEB", 8),
        ("case $(role) in\n a) $WEB & ;;\n b) supervisord -c all.conf;;\nesac\nwait", 5),
        ("if a; then $WEB & else rq worker & fi\nif b; then rq worker & else $WEB & fi", 6),
        ("(exec supervisord -c jobs.conf)\n$WEB", 4),
        ("if probe; then $WEB & fi\n" * 12, 36),
    ],
)
def test_processes_in_exclusive_branches_are_not_summed(
    audit_image, script, expected_process_count
):
    files = SUPERVISED_FILES | {"run.sh": f"WEB='gunicorn -w 3 main:app'\n{script}"}
    assert audit_image("CMD sh run.sh", files).servers["db"][0] == 10 * expected_process_count


def test_flask_command_before_server_is_not_an_alternative(audit_image):
    result = audit_image("CMD flask --app main deploy && gunicorn -w 3 main:app")
    assert result.list_rows() == [("api", 10, 3, 1)]


@pytest.mark.parametrize(
    ("command", "expected_peak"),
    [
        ("celery -A main flower", 10),
        ("flower -A main", 10),
        ("celery -A worker beat -c 3", 10),
        ("celery --broker redis://cache flower & gunicorn main:app", 10),
        ("celery -A main worker -c 3 --beat", 40),
    ],
)
def test_celery_process_that_imports_application_is_counted(audit_image, command, expected_peak):
    assert audit_image(f"CMD {command}").servers["db"][0] == expected_peak


@pytest.mark.parametrize(
    ("command", "setting", "expected_row"),
    [
        ("run_huey", "HUEY = {'consumer': {'workers': 3}}", (3, 1)),
        ("run_huey -w 5 -k process", "HUEY = {'consumer': {'workers': 3}}", (1, 5)),
        ("run_huey", "HUEY = {}", (1, 1)),
        ("qcluster", "Q_CLUSTER = {'workers': 4, 'orm': 'default'}", (1, 7)),
        ("qcluster", "Q_CLUSTER = {}", (1, None)),
    ],
)
def test_django_task_queue_setting_gives_worker_count(audit_image, command, setting, expected_row):
    files = {
        "main.py": "",
        "manage.py": "import django",
        "settings.py": "DATABASES = {'default': {'ENGINE': 'django.db.backends.postgresql', "
        f"'HOST': 'db'}}}}\n{setting}",
    }
    result = audit_image(f"CMD python manage.py {command}", files)
    assert result.list_rows() == [("api", *expected_row, 1)]


def test_image_built_on_proxy_is_not_a_database_client(audit_image):
    files = {
        "compose.yml": f"{COMPOSE}\n  edge: {{build: edge, depends_on: [db]}}",
        "edge/Dockerfile": "FROM python AS assets\nRUN pip install x\nFROM nginx:1.29",
    }
    result = audit_image("CMD gunicorn main:app", files)
    assert (result.list_rows(), result.unknowns) == ([("api", 10, 1, 1)], "")


@pytest.mark.parametrize(
    ("arguments", "expected_rules"), [("", []), (", pool_timeout=60", ["long_checkout_timeout"])]
)
def test_default_checkout_timeout_is_a_note_not_a_finding(audit_image, arguments, expected_rules):
    code = f"import sqlalchemy\nengine = sqlalchemy.create_engine('postgresql://db/x'{arguments})"
    result = audit_image("CMD gunicorn main:app", {"main.py": code})
    assert result.rules == expected_rules
    assert ("pool_timeout defaults to 30 s" in str(result.report["notes"])) == (not arguments)


MAKEFILE = """
WORKERS ?= 3 # for each container
APP := main:app
.PHONY: serve jobs
migrate:
\talembic upgrade head
serve: migrate ## the default
\t@echo $$HOME
\t-gunicorn $(APP) \\
\t\t-w ${WORKERS}

jobs:
\tcelery -A main worker -c $(N)
"""


@pytest.mark.parametrize(
    ("instructions", "expected_workers", "expected_location"),
    [
        ("CMD make serve", 3, "Makefile:9"),
        ("CMD make -s serve WORKERS=5", 5, "Makefile:9"),
        ("ENV WORKERS=7\nCMD exec make serve", 7, "Dockerfile:4"),
        ("CMD make jobs", 6, "compose.yml:2"),
        ("CMD make missing", None, "Dockerfile:4"),
    ],
)
def test_make_target_gives_worker_count(
    audit_image, instructions, expected_workers, expected_location
):
    result = audit_image(instructions, {"Makefile": MAKEFILE})
    assert result.list_rows() == [("api", 10, expected_workers, 1)]
    assert result.get_location("workers") == expected_location


@pytest.mark.parametrize(
    ("command", "expected_workers"),
    [
        ("uwsgi u.ini", [2]),
        ("uwsgi --ini u.ini:large", [8]),
        ("uwsgi --ini=u.ini:tasks", [3, 2]),
        ("celery multi start a b -A main -c4", [8]),
        ("celery multi start 3 -A main -c 2", [6]),
        ("supercronic /app/crontab", [None]),
    ],
)
def test_sections_daemons_and_nodes_give_worker_counts(audit_image, command, expected_workers):
    text = """
        [uwsgi]
        module = main
        processes = 2
        [large]
        ini = :uwsgi
        processes = 8
        [tasks]
        ini = :uwsgi
        smart-attach-daemon = /run/c.pid celery -A main worker -c 3
    """
    files = {"u.ini": text, "crontab": "0 * * * * python main.py"}
    rows = audit_image(f"CMD {command}", files).list_rows()
    assert [row[2] for row in rows] == expected_workers


def test_supervisor_programs_are_those_that_entry_script_copies(audit_image):
    script = """
        if [ X"$N" = X"6" ]; then cp web.conf /etc/supervisor/conf.d/; fi
        if [ X"$N" = X"7" ]; then cp jobs.conf /etc/supervisor/conf.d/; fi
        exec supervisord
    """
    files = {"run.sh": script, "web.conf": "[program:web]\ncommand=gunicorn -w 4 main:app"}
    result = audit_image("CMD sh run.sh", SUPERVISED_FILES | files)
    assert result.list_rows() == [("api", 10, 4, 1)]
    assert result.unknowns.splitlines() == [
        f"{location}: this supervisord program was not counted; add its file as an argument"
        for location in ("all.conf:2", "all.conf:4", "jobs.conf:2")
    ]


@pytest.mark.parametrize(
    "instructions",
    [
        "ENV A=1 \\\n  # comment\n  WEB_CONCURRENCY=5\nCMD gunicorn main:app",
        "CMD gunicorn main:app \\\n\n  -w 5",
        'CMD ["gunicorn", \\\n  "main:app", \\\n  "-w", "5"]',
        'CMD ["sh", "-c", "exec gunicorn \\\n  main:app \\\n  -w 5"]',
    ],
)
def test_count_in_continued_instruction_is_located_at_its_own_line(audit_image, instructions):
    result = audit_image(instructions)
    assert (result.list_rows(), result.get_location("workers")) == (
        [("api", 10, 5, 1)],
        "Dockerfile:6",
    )


@pytest.mark.parametrize(
    ("script", "expected_location"),
    [
        ('echo\nserve="exec gunicorn main:app -b :$N -w 5"\neval "$serve"', "run.sh:2"),
        ("su app -c 'gunicorn main:app -w 5'", "run.sh:1"),
        ("uv run -m uvicorn main:app --workers 5", "run.sh:1"),
        ("W=9\nif [[ -v N ]]; then W=5; fi\ngunicorn main:app -w $W", "run.sh:2"),
        ("GUNICORN_WORKERS=5 gunicorn -c names.py main:app", "run.sh:1"),
        ("gunicorn -c bounded.py main:app", "bounded.py:3"),
    ],
)
def test_indirect_command_gives_worker_count(audit_image, script, expected_location):
    files = {
        "run.sh": script,
        "names.py": "import os\nfor key, value in os.environ.items():\n"
        "  if key.startswith('GUNICORN_'):\n    globals()[key[9:].lower()] = value",
        "bounded.py": "def clamp(count):\n  return max(1, count)\nworkers = clamp(5)",
    }
    result = audit_image("CMD sh run.sh", files)
    assert (result.list_rows(), result.unknowns) == ([("api", 10, 5, 1)], "")
    assert result.get_location("workers") == expected_location


@pytest.mark.parametrize(("name", "is_certain"), [("consume", True), ("server", False)])
def test_process_count_of_library_management_command_is_uncertain(audit_image, name, is_certain):
    files = {
        "manage.py": "import django",
        "settings.py": "DATABASES = {}",
        "shop/management/commands/consume.py": "",
    }
    result = audit_image(f"CMD python manage.py {name}", files)
    assert result.pools[0]["workers"]["certain"] is is_certain


@pytest.mark.parametrize(
    "script",
    [
        "python main.py\nexec supervisord -c web.conf",
        "python main.py\ngunicorn -w 3 main:app &\nwait",
        "sh web.sh &\nwait",
        "watchmedo auto-restart -p '*.py' -- gunicorn -w 3 main:app",
        "python embedded.py",
    ],
)
def test_setup_script_is_not_added_to_server_that_follows_it(audit_image, script):
    files = {
        "run.sh": script,
        "web.sh": "python main.py\nexec gunicorn -w 3 main:app",
        "web.conf": "[program:web]\ncommand=sh web.sh",
        "embedded.py": "import main, gunicorn.app.base\nif __name__ == '__main__':\n"
        "  options = {'workers': 3}",
    }
    if "embedded" in script:
        del files["web.sh"]  # its gunicorn command would be reported as not counted
    result = audit_image("CMD sh run.sh", files)
    assert (result.list_rows(), result.unknowns) == ([("api", 10, 3, 1)], "")


@pytest.mark.parametrize(
    ("code", "factor"),
    [("ThreadPoolExecutor(size)", "pool_size"), ("multiprocessing.Pool(size)", "workers")],
)
def test_script_that_can_start_threads_or_processes_is_uncertain(audit_image, code, factor):
    files = {
        "manage.py": "import django",
        "settings.py": "DATABASES = {'default': {'ENGINE': 'postgresql', 'HOST': 'db'}}",
        "shop/management/commands/consume.py": "import runner",
        "runner.py": code,
    }
    result = audit_image("CMD python manage.py consume", files)
    assert result.pools[0][factor]["certain"] is False
    assert "runner.py may start" in result.unknowns


@pytest.mark.parametrize(("command", "is_unknown"), [("/opt/sync", True), ("memcached", False)])
def test_unrecognized_supervised_command_is_unknown(audit_image, command, is_unknown):
    text = f"[program:a]\ncommand={command}\n[program:web]\ncommand=gunicorn main:app"
    result = audit_image("CMD supervisord -c s.conf", {"s.conf": text})
    assert result.list_rows() == [("api", 10, 1, 1)]
    assert ("s.conf:2" in result.unknowns) == is_unknown


def test_whole_number_with_decimal_point_is_a_count(audit_image):
    files = {"compose.yml": "services:\n  api: {build: ., scale: 4.0}"}
    assert audit_image("CMD gunicorn main:app", files).list_rows() == [("api", 10, 1, 4)]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("poolwarden.toml", "```toml\nmax_size = 3\n```", "Markdown code fence"),
        ("poolwarden.toml", "timeout = 1\nmax_size =\xa03", "no-break space"),
        ("main.py", "import poolwarden\npool =\xa0poolwarden.Pool()", "no-break space"),
    ],
)
def test_syntax_error_names_paste_artifact(audit_image, name, text, expected):
    assert expected in audit_image("CMD gunicorn main:app", {name: text}).unknowns


@pytest.mark.parametrize(("variable", "expected_workers"), [("N", 6), ("UNSET", 2)])
def test_uwsgi_conditional_block_follows_environment(audit_image, variable, expected_workers):
    text = (
        f"[uwsgi]\nmodule = main\nif-env = {variable}\nprocesses = $({variable})\nendif =\n"
        f"if-not-env = {variable}\nprocesses = 2\nendif ="
    )
    assert audit_image("CMD uwsgi u.ini", {"u.ini": text}).list_rows()[0][2] == expected_workers


def test_equal_alternatives_are_one_row(audit_image):
    script = 'if probe; then exec gosu app "$@"; fi\nexec "$@"'
    result = audit_image('CMD ["sh", "run.sh", "gunicorn", "main:app"]', {"run.sh": script})
    assert result.list_rows() == [("api", 10, 1, 1)]


def test_unrecognized_runner_of_several_commands_is_unknown(audit_image):
    result = audit_image('CMD ["runner", "gunicorn", "main:app", "|||", "consumer"]')
    assert "runner may run several commands" in result.unknowns


def test_proxy_after_unrecognized_setup_command_is_not_a_client(audit_image):
    compose = f"{COMPOSE}\n  edge: {{build: ., command: sh -c 'configure; exec nginx'}}"
    rows = audit_image("CMD gunicorn main:app", {"compose.yml": compose}).list_rows()
    assert rows == [("api", 10, 1, 1)]


@pytest.mark.parametrize(
    "command",
    [
        '>\n  sh -c "\n    alembic upgrade head &&\n    gunicorn main:app -w 5\n  "',
        '>\n  sh -c "alembic upgrade head &&\n  gunicorn main:app\n  -w 5"',
        "[sh, -c, 'alembic upgrade head &&\n  gunicorn\n  main:app\n  -w 5']",
    ],
)
def test_count_in_folded_script_is_located_at_its_own_line(audit_image, command):
    compose = "services:\n  api:\n    build: .\n    command: " + command.replace("\n", "\n    ")
    result = audit_image("", {"compose.yml": compose})
    assert result.list_rows() == [("api", 10, 5, 1)]
    assert result.get_location("workers") == "compose.yml:7"


@pytest.mark.parametrize(
    "code",
    [
        "app = Celery(include=['shop.tasks'])",
        "app.conf.imports = ('shop.tasks',)",
        "app.autodiscover_tasks(['shop'])",
    ],
)
def test_celery_worker_counts_pools_of_included_task_modules(audit_image, code):
    files = {"queue_app.py": code, "shop/__init__.py": "", "shop/tasks.py": "import main"}
    result = audit_image("CMD celery -A queue_app worker -c 3", files)
    assert result.list_rows() == [("api", 10, 3, 1)]


def test_subclass_of_pool_class_is_counted(audit_image):
    code = "from flask_sqlalchemy import SQLAlchemy\nclass Store(SQLAlchemy): ...\ndb = Store()"
    result = audit_image("CMD gunicorn main:app", {"main.py": code})
    assert result.list_rows() == [("api", 15, 1, 1)]


def test_undecided_branch_with_development_server_is_unknown(audit_image):
    result = audit_image("CMD if probe; then flask run; else gunicorn -w 3 main:app; fi")
    assert result.list_rows() == [("api", 10, 3, 1)]
    assert "may run this development server" in result.unknowns


@pytest.mark.parametrize(("variable", "expected"), [("N", (6, True)), ("UNSET", (4, False))])
def test_uwsgi_option_that_missing_variable_may_override_is_uncertain(
    audit_image, variable, expected
):
    files = {
        "compose.yml": "services:\n  api: {build: ., env_file: .env, environment: {N: 6}}",
        "u.ini": f"[uwsgi]\nmodule = main\nworkers = 4\nif-env = {variable}\nworkers = %(_)",
    }
    workers = audit_image("CMD uwsgi u.ini", files).pools[0]["workers"]
    assert (workers["value"], workers["certain"]) == expected


@pytest.mark.parametrize(
    ("instructions", "expected_workers", "expected_location"),
    [
        ("CMD uwsgi --ini conf/web.conf", 4, "conf/web.conf:3"),
        ("RUN cp -f conf/s.conf /etc/\nCMD supervisord -c /etc/s.conf", 7, "conf/s.conf:2"),
        ('ENTRYPOINT ["sh", "run.sh"]\nCMD ["gunicorn", "-w3", "main:app"]', 3, "Dockerfile:5"),
        ("CMD other-server start-server main.py", None, "Dockerfile:4"),
    ],
)
def test_worker_count_comes_from_file_that_container_uses(
    audit_image, instructions, expected_workers, expected_location
):
    files = {
        "conf/web.conf": "[uwsgi]\nmodule = main\nprocesses = %k",
        "conf/s.conf": "[program:web]\ncommand=gunicorn -w 7 main:app",
        "s.conf": "[program:web]\ncommand=gunicorn -w 2 main:app",
        "run.sh": 'command="$@"\nexec $command',
    }
    result = audit_image(instructions, files, cpu_count=4)
    assert result.list_rows() == [("api", 10, expected_workers, 1)]
    assert result.get_location("workers") == expected_location


def test_pool_of_application_outside_source_tree_is_uncertain(audit_image):
    assert "entry module was not found" in audit_image("CMD uvicorn vendor.server:app").unknowns


def test_yaml_with_scalar_include_is_not_a_compose_file(audit_image):
    files = {"lints.yaml": "include: package:lints/core.yaml\nexclude: [build]"}
    assert audit_image("CMD gunicorn main:app", files).unknowns == ""


def test_uwsgi_module_may_have_inline_comment(audit_image):
    files = {"u.ini": "[uwsgi]\nmodule = main  # the API"}
    assert audit_image("CMD uwsgi u.ini", files).unknowns == ""


def test_shell_form_entrypoint_passes_command_on(audit_image):
    instructions = 'ENTRYPOINT sh run.sh $0 $@\nCMD ["gunicorn", "-w3", "main:app"]'
    result = audit_image(instructions, {"run.sh": 'PREFIX=()\nexec "${PREFIX[@]}" "$@"'})
    assert result.list_rows() == [("api", 10, 3, 1)]


def test_sqlite_url_with_computed_path_is_embedded(audit_image):
    code = "import sqlalchemy, site\nsqlalchemy.create_engine(f'sqlite:///{site.getdir()}/a.db')"
    assert audit_image("CMD gunicorn main:app", {"main.py": code}).servers["db"][0] == 0
