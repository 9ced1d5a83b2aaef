"""Supervisors, wrappers, PasteDeploy files and base images."""

import pytest

APPLICATION = "from poolwarden import Pool\npool = Pool('postgresql://db/x')\n"
OTHER_POOL = "from poolwarden import Pool\npool = Pool('postgresql://db/x', max_size=1)\n"
PROCFILE = "web: gunicorn -w 3 main:app\njobs: python main.py"


@pytest.fixture
def audit_image(audit):
    def audit_dockerfile(instructions, files=(), image="python", **overrides):
        base = {
            "compose.yml": "services:\n  api: {build: ., environment: {N: 6}}\n"
            "  db: {image: postgres}",
            "Dockerfile": f"FROM {image}\nWORKDIR /app\nCOPY . .\n{instructions}",
            "main.py": APPLICATION,
        }
        return audit(base | dict(files), **overrides)

    return audit_dockerfile


def list_workers(result):
    return [row[2] for row in result.list_rows()]


@pytest.mark.parametrize(
    ("instructions", "files", "expected_workers"),
    [
        (
            "CMD supervisord -c s.conf",
            {
                "s.conf": "[fcgi-program:a]\ncommand=uvicorn\n  main:app\nnumprocs=%(ENV_N)s ; all",
            },
            [6],
        ),
        (
            "CMD supervisord -c supervisor/s.conf",
            {
                "supervisor/s.conf": "[supervisord]\nenvironment=A=1,WEB_CONCURRENCY='4'\n"
                "[include]\nfiles = on/*.ini",
                "supervisor/on/a.ini": "[program:a]\ncommand: gunicorn main:app\n"
                '[program:b]\ncommand=gunicorn main:app\nenvironment=WEB_CONCURRENCY="%(ENV_N)s"',
                "supervisor/unused.conf": "[program:c]\ncommand=/opt/other",
            },
            [4, 6],
        ),
        (
            "COPY a.conf /etc/supervisor/conf.d/\nCMD supervisord -n",
            {
                "a.conf": "[program:a]\ndirectory=/app/web\ncommand=gunicorn main:app",
                "web/gunicorn.conf.py": "workers = 5",
            },
            [5],
        ),
        ("CMD honcho start -f jobs.txt -c jobs=2", {"jobs.txt": PROCFILE}, [3, 2]),
        ("CMD foreman start -f jobs.txt web", {"jobs.txt": PROCFILE}, [3]),
        (
            'COPY root /\nENTRYPOINT ["/init"]',
            {
                "root/etc/services.d/a/run": "exec s6-setuidgid app gunicorn -w 2 main:app",
                "root/etc/s6-overlay/s6-rc.d/init/type": "oneshot",
                "root/etc/s6-overlay/s6-rc.d/init/run": "python main.py",
                "root/etc/s6-overlay/s6-rc.d/b/run": "with-contenv\ncelery -A main worker -c 4",
            },
            [2, 4],
        ),
        ("CMD for i in 1 2; do python main.py & done; wait", {}, [1, 1]),
        ("CMD python -m debugpy --listen 5678 -m uvicorn main:app --workers 2", {}, [2]),
        ("CMD python -um gunicorn.app.wsgiapp -w 2 main:app", {}, [2]),
        ("CMD python retry.py 5 gunicorn -w 2 main:app", {"retry.py": ""}, [2]),
        ("CMD watchfiles --filter python 'celery -A main worker -c 3'", {}, [3]),
        (
            "CMD celery -A main worker --concurrency=${UNSET:-0}",
            {"celeryconfig.py": "worker_concurrency = 5"},
            [5],
        ),
        ("CMD python -m cli celery worker -c 4", {"cli.py": ""}, [4]),
        ("CMD huey_consumer.py main.huey -w 3 -k process", {}, [3]),
        (
            "COPY a.sh /usr/local/bin/serve\nCMD serve",
            {"a.sh": "gunicorn -w 2 main:app"},
            [2],
        ),
        (
            "COPY a.sh /build/\nFROM python\nCOPY --from=0 /build/a.sh /go\nCMD /go",
            {"a.sh": "gunicorn -w 2 main:app"},
            [2],
        ),
        (
            'CMD ["-w9"]\nFROM 0\nENTRYPOINT ["gunicorn", "main:app"]',
            {},
            [1],
        ),
        ('ENTRYPOINT gunicorn main:app\nCMD ["-w9"]', {}, [1]),
    ],
)
def test_command_gives_worker_counts(audit_image, instructions, files, expected_workers):
    result = audit_image(instructions, files)
    assert (list_workers(result), result.unknowns) == (expected_workers, "")


@pytest.mark.parametrize(
    ("instructions", "files"),
    [
        ("CMD python -m debugpy --listen 0.0.0.0:5678 main.py", {}),
        ("CMD python -X dev job", {"job/__main__.py": "import main"}),
        ("COPY job/*.py /job/\nCMD python /job", {"job/__main__.py": "import main"}),
        ("CMD python watch.py /data uv run python main.py", {"watch.py": ""}),
        ("CMD arq main.Settings", {}),
        ("CMD shop", {"bin/shop": 'cd "$(dirname "$0")"; cd ..; exec python -m main'}),
        ("CMD taskiq scheduler broker:app main", {"broker.py": ""}),
        ("CMD taskiq worker --workers 1 -fsd a:app", {"a.py": "", "b/tasks.py": "import main"}),
        ("CMD shop", {"setup.cfg": "[options.entry_points]\nconsole_scripts =\n  shop = main:f"}),
        ("ENV FLASK_APP=''\nCMD flask run", {"wsgi.py": "import main"}),
        ("CMD flask run", {".flaskenv": "FLASK_APP=main.py"}),
        ("CMD gunicorn --paste p.ini", {"p.ini": "[app:main]\nuse: call:main:create"}),
        (
            "CMD pserve p.ini",
            {
                "p.ini": "[app:main]\nuse = egg:shop\n[server:main]\nuse = egg:waitress#main",
                "pyproject.toml": '[project.entry-points."paste.app_factory"]\nmain = "main:f"',
            },
        ),
    ],
)
def test_command_gives_entry_module(audit_image, instructions, files):
    result = audit_image(instructions, files | {"other.py": OTHER_POOL})
    assert result.list_rows() == [("api", 10, 1, 1)]
    assert "entry module" not in result.unknowns


def test_unresolved_flask_application_with_one_pool_is_certain(audit_image):
    assert audit_image("ENV FLASK_APP=$UNSET\nCMD flask run").unknowns == ""


def test_waitress_module_gives_thread_count(audit_image):
    code = (
        "from sqlalchemy import create_engine, NullPool\n"
        "engine = create_engine('postgresql://db/x', poolclass=NullPool)"
    )
    result = audit_image("CMD python -m waitress --threads=8 main:app", {"main.py": code})
    assert result.list_rows() == [("api", 8, 1, 1)]


@pytest.mark.parametrize(("command", "is_certain"), [("pserve", True), ("gunicorn --paste", False)])
def test_paste_server_section_gives_worker_count(audit_image, command, is_certain):
    text = "[app:main]\nuse = call:main:f\n[server:main]\nuse = egg:gunicorn#main\nworkers = 4"
    workers = audit_image(f"CMD {command} p.ini", {"p.ini": text}).pools[0]["workers"]
    assert (workers["value"], workers["certain"]) == (4, is_certain)


@pytest.mark.parametrize(
    ("command", "files", "expected"),
    [
        ("(sh a.sh &); gunicorn main:app", {"a.sh": "crond -b\ntail -F log"}, "cron's jobs"),
        ("service cron start && gunicorn main:app", {}, "cron's jobs"),
        ("python -m vendor_server main:app", {}, "not in the source tree"),
        ("python a.py", {"a.py": "import main\napp.worker_main(['worker'])"}, "start processes"),
        ("for i in $(seq $(probe)); do python main.py & done", {}, "iteration count"),
        (". /vault/secrets/app; gunicorn main:app", {}, "WEB_CONCURRENCY may be set"),
        ("supervisord -c $(probe)", {}, "configuration file was not found"),
    ],
)
def test_process_count_that_files_do_not_give_is_unknown(audit_image, command, files, expected):
    result = audit_image(f"CMD {command}", files)
    assert expected in result.unknowns
    assert result.report["can_exhaust"] is None


@pytest.mark.parametrize(
    ("code", "is_certain"),
    [
        ("from vendor import run_service as go\ngo()", False),
        ("import vendor.pool\nvendor.pool.Worker().work()", False),
        ("from vendor.management.commands.consume import Command", False),
        ("import asyncio\nasyncio.run(f())", True),
        ("from main import run\nrun()", True),
    ],
)
def test_management_command_that_runs_library_loop_is_uncertain(audit_image, code, is_certain):
    files = {
        "manage.py": "import django",
        "settings.py": "DATABASES = {}",
        "shop/management/commands/consume.py": code,
    }
    result = audit_image("CMD python manage.py consume", files)
    assert result.pools[0]["workers"]["certain"] is is_certain


@pytest.mark.parametrize(
    ("image", "instructions", "cpu_count", "expected_workers"),
    [
        ("uvicorn-gunicorn-fastapi:python3.11", "", None, None),
        ("uvicorn-gunicorn-fastapi:python3.11", "", 1, 2),
        ("uvicorn-gunicorn", "ENV WORKERS_PER_CORE=0.5", 8, 4),
        ("uvicorn-gunicorn-starlette", "ENV MAX_WORKERS=1", None, 1),
        ("uvicorn-gunicorn", "ENV MAX_WORKERS=1 WEB_CONCURRENCY=5", None, 5),
        ("uvicorn-gunicorn", 'CMD ["/start-reload.sh"]', 8, 1),
        ("uvicorn-gunicorn", "COPY g.py gunicorn_conf.py\nCMD bash /start.sh", 8, 7),
        ("uvicorn-gunicorn", "COPY p.sh prestart.sh", 8, 9),
        ("uvicorn-gunicorn", 'ENTRYPOINT ["uvicorn", "main:app"]', 8, 1),
        ("meinheld-gunicorn-flask", "", 3, 6),
        ("uwsgi-nginx-flask:python3.12", "", None, 16),
        ("uwsgi-nginx", "ENV UWSGI_PROCESSES=4", None, 4),
    ],
)
def test_base_image_gives_worker_count(
    audit_image, image, instructions, cpu_count, expected_workers
):
    files = {"g.py": "workers = 7", "p.sh": "export WEB_CONCURRENCY=9", "other.py": OTHER_POOL}
    result = audit_image(instructions, files, f"tiangolo/{image}", cpu_count=cpu_count)
    assert result.list_rows() == [("api", 10, expected_workers, 1)]
    assert result.pools[0]["workers"]["certain"] is (expected_workers is not None)
