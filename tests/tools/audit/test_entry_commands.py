"""Entry scripts and command lines in common styles, and servers that code starts."""

import pytest

from poolwarden.tools.audit.parsers.dockerfile import read_dockerfile, read_stages

APPLICATION = "from poolwarden import Pool\npool = Pool('postgresql://db/x')\n"
UNPOOLED_APPLICATION = (
    "from sqlalchemy import NullPool, create_engine\n"
    "engine = create_engine('postgresql://db/x', poolclass=NullPool)\n"
)
WEB = "gunicorn -w 3 main:app"
WORKER = "celery -A main worker -c 5"


@pytest.fixture
def audit_script(audit):
    def audit_entry_script(script, files=(), service="", **overrides):
        base = {
            "compose.yml": f"services:\n  api: {{build: ., {service}}}\n  db: {{image: postgres}}",
            "Dockerfile": 'FROM python\nWORKDIR /app\nENV MODE=web\nCOPY . .\nCMD ["./run.sh"]',
            "run.sh": f"#!/bin/bash\n{script}",
            "main.py": APPLICATION,
        }
        return audit(base | dict(files), **overrides)

    return audit_entry_script


def list_workers(result):
    return [row[2] for row in result.list_rows()]


@pytest.mark.parametrize(
    "script",
    [
        f'if [ "$MODE" = web ]; then {WEB}; else {WORKER}; fi',
        f'if ! test "$MODE" = web; then exec {WORKER}; fi; exec {WEB}',
        f'if [[ $MODE = a ]] || [ "${{ROLE:-b}}" = c ]; then {WORKER}; else {WEB}; fi',
        f'case "$MODE" in a) {WORKER};; w*) {WEB};; *) {WORKER};; esac',
        f'[ "$MODE" = all ] && {{ {WORKER} & }}; {WEB}',
        'if [ "$MODE" = web ]; then N=3; else N=9; fi; gunicorn -w $N main:app',
    ],
)
def test_replaceable_value_selects_its_branch_and_is_uncertain(audit_script, script):
    result = audit_script(script, service="env_file: .env")
    assert list_workers(result) == [3]
    assert not result.pools[0]["workers"]["certain"]
    assert "may be set by .env" in result.unknowns


@pytest.mark.parametrize(
    "script",
    [
        f'if [ "$MODE" = a ]; then python main.py; fi; {WEB}',
        f'[ "$MODE" = web ] && exit 1; {WEB}',
    ],
)
def test_server_that_every_branch_reaches_is_certain(audit_script, script):
    result = audit_script(script, service="env_file: .env")
    assert list_workers(result) == [3]
    assert result.pools[0]["workers"]["certain"]


def test_assumed_branch_is_reported_beside_other_uncertainty(audit_script):
    script = f'if [ "$MODE" = a ]; then {WORKER}; else gunicorn main:app; fi'
    unknowns = audit_script(script, service="env_file: .env").unknowns
    assert "WEB_CONCURRENCY may be set" in unknowns
    assert "branch was assumed, and MODE may be set" in unknowns


@pytest.mark.parametrize("condition", ['"$ROLE" = a', '-n "${ROLE:-}"', '-z "$(which x)"'])
def test_undecided_condition_keeps_both_branches(audit_script, condition):
    script = f"if [ {condition} ]; then {WORKER}; else {WEB}; fi"
    assert sorted(list_workers(audit_script(script, service="env_file: .env"))) == [3, 5]


@pytest.mark.parametrize(
    ("script", "expected_workers"),
    [
        ("B=$(which celery); exec $B -A main worker -c 5", [5]),
        ('exec "$(command -v gunicorn)" -w 3 main:app', [3]),
        ("celery -A main events --camera a.Camera", [1]),
        ("celery -A main worker -P solo -B", [2]),
        (f"{WORKER} --detach; exec {WEB}", [5, 3]),
        (f"{WEB} --daemon; exec {WORKER}", [3, 5]),
        (f"python seed_data.py & exec {WEB}", [3]),
        (f"python main.py & exec {WEB}", [1, 3]),
        (f"generate-docs -i /app/flask & exec {WEB}", [3]),
        ("exec gunicorn --workers=$((2 * $(nproc) + 1)) main:app", [5]),
        ("exec gunicorn main:app -w 3 2>&1 | tee /var/log/app.log", [3]),
        ("nohup celery -A main worker -c 5 > /tmp/log 2>&1 &\nexec gunicorn -w 3 main:app", [5, 3]),
        ('exec su -s /bin/sh app -c "gunicorn -w 3 main:app"', [3]),
        ('exec su app --command="gunicorn -w 3 main:app"', [3]),
        ("python <<END\nimport sys\nEND\nexec /venv/bin/gunicorn -w3 main:app", [3]),
        ("set -a; . ./conf.env; set +a; exec gunicorn -w $N main:app", [7]),
        ('export $(grep -v "^#" conf.env | xargs); exec gunicorn -w $N main:app', [7]),
        ("exec env -u X WEB_CONCURRENCY=3 uvicorn main:app", [3]),
        ("exec uv run --env-file conf.env gunicorn main:app", [6]),
        ("exec uvicorn main:app --env-file conf.env", [6]),
        ("exec dotenv -f conf.env run -- gunicorn main:app", [6]),
        ("exec conda run --no-capture-output -n app gunicorn -w 3 main:app", [3]),
        ("exec micromamba run -n base gunicorn -w 3 main:app", [3]),
        ("exec pixi run -e prod gunicorn -w 3 main:app", [3]),
        ("for q in a b; do celery -A main worker -Q $q -c 2 & done; wait -n", [2, 2]),
        ("QS=a,b; for q in ${QS//,/ }; do celery -A main worker -Q $q -c 2 & done; wait", [2, 2]),
        ("exec ${APM:+ddtrace-run} gunicorn -w 3 main:app", [3]),
        ("exec -a web gunicorn -w 3 main:app", [3]),
        ("exec tini -g -- gunicorn -w 3 main:app", [3]),
        ("exec tini -p SIGTERM gunicorn -w 3 main:app", [3]),
        ('exec gunicorn --worker-tmp-dir /dev/shm -w 3 "main:create_app()"', [3]),
        ("exec hypercorn main:app --config hypercorn.toml", [4]),
        ("exec hypercorn main:app -c file:hc.py", [4]),
        ("exec sanic main:app --workers=3", [3]),
        ("exec python -m sanic main.app --fast", [2]),
        ("exec uvicorn main:app --workers 3 --reload-dir x", [3]),
        ('npx concurrently "gunicorn -w 3 main:app" "celery -A main worker -c 5"', [3, 5]),
        ('exec multirun "gunicorn -w 3 main:app" "celery -A main worker -c 5"', [3, 5]),
        ("exec celery -A main worker -Ofair -c5", [5]),
        ("exec celery --app=main worker --autoscale 6,2", [6]),
        ("until celery -A main inspect ping; do sleep 1; done; exec gunicorn -w 3 main:app", [3]),
        ("gunicorn --check-config main:app && exec celery -A main worker -c 5", [5]),
        ("screen -dmS w celery -A main worker -c 5; exec gunicorn -w 3 main:app", [5, 3]),
        ("exec mod_wsgi-express start-server main.py --processes 3 --threads 2", [3]),
        ("W=`expr 1 + 2`; exec gunicorn -w $W main:app", [3]),
        ("exec gunicorn -w ${WORKERS:-$(( $(nproc) * 2 ))} main:app", [4]),
        ("exec rq worker-pool -n 3 -c main", [3]),
        ("exec sudo -E -u celery celery -A main worker -c 5", [5]),
        ("exec flask --app main run --with-threads", [1]),
        ('exec bash -lc "cd /app && exec gunicorn -w 3 main:app"', [3]),
    ],
)
def test_entry_script_gives_certain_worker_counts(audit_script, script, expected_workers):
    files = {
        "seed_data.py": "import main",
        "conf.env": "N=7\nWEB_CONCURRENCY=6",
        "hypercorn.toml": "workers = 4",
        "hc.py": "workers = 4",
    }
    result = audit_script(script, files, cpu_count=2)
    assert list_workers(result) == expected_workers
    assert all(pool["workers"]["certain"] for pool in result.pools)


@pytest.mark.parametrize(
    ("options", "expected_threads"),
    [("", 256), ("--backpressure 20", 10), ("--backlog 200", 50), ("--blocking-threads 7", 7)],
)
def test_granian_wsgi_threads_follow_backpressure(audit_script, options, expected_threads):
    script = f"granian --interface wsgi --workers 2 {options} main:app"
    result = audit_script(script, {"main.py": UNPOOLED_APPLICATION})
    assert result.list_rows() == [("api", expected_threads, 2, 1)]


@pytest.mark.parametrize(
    ("code", "expected_counts"),
    [
        (
            "from granian import Granian\nfrom granian.constants import Interfaces\n"
            "Granian(target='main:app', workers=4, interface=Interfaces.WSGI).serve()",
            (128, 4),
        ),
        ("import main, gunicorn.app.wsgiapp as g\ng.WSGIApplication().run()", (1, 1)),
        ("import main, waitress\nwaitress.serve(main.app, threads=9)", (9, 1)),
        ("import main, waitress\ndef start():\n    waitress.serve(main.app)", (4, 1)),
        ("import main\nfrom gevent.pywsgi import WSGIServer\nWSGIServer(a, b, spawn=8)", (8, 1)),
        ("import main\nfrom aiohttp import web\nweb.run_app(main.app)", ("unlimited", 1)),
        ("import main\nfrom hypercorn.asyncio import serve\nserve(main.app, c)", ("unlimited", 1)),
        ("import main, flask\napp = flask.Flask('a')\napp.run()", ("unlimited", 1)),
        ("import main, sanic\napp = sanic.Sanic('a')\napp.run(workers=3)", ("unlimited", 3)),
        (
            "import main, flask_socketio as s\nsocketio = s.SocketIO()\nsocketio.run(a)",
            ("unlimited", 1),
        ),
    ],
)
def test_server_started_from_code_is_read(audit_script, code, expected_counts):
    result = audit_script("python serve.py", {"main.py": UNPOOLED_APPLICATION, "serve.py": code})
    assert result.list_rows() == [("api", *expected_counts, 1)]
    assert not result.unknowns


def test_flask_group_run_is_development_server(audit_script):
    files = {"main.py": UNPOOLED_APPLICATION, "manage.py": "import main\ncli = FlaskGroup()"}
    assert audit_script("python manage.py run", files).list_rows() == [("api", "unlimited", 1, 1)]


def test_missing_uwsgi_include_makes_count_uncertain(audit_script):
    files = {"u.ini": "[uwsgi]\nmodule = main\nprocesses = 2\ninclude = /etc/base.ini"}
    assert "files is missing" in audit_script("uwsgi --ini u.ini", files).unknowns


def test_script_before_supervisord_is_not_added(audit_script):
    files = {
        "cli.py": "import main, uvicorn\nuvicorn.run('main:app', workers=2)",
        "s.conf": "[program:a]\ncommand=python cli.py start\n[program:b]\ncommand=/bin/mongod\n"
        "[program:c]\ncommand=redis_consumer\n[program:d]\ncommand=other",
    }
    result = audit_script("python cli.py init; exec supervisord -c s.conf", files)
    assert list_workers(result) == [2]
    assert [unknown["line"] for unknown in result.report["unknowns"]] == [6, 8]


def test_supervised_worker_is_counted_when_code_is_above_build_context(audit):
    files = {
        "compose.yml": "services:\n  api: {build: image}\n  db: {image: postgres}",
        "image/Dockerfile": "FROM python\nCOPY Procfile .\nCMD honcho start",
        "image/Procfile": "jobs: rq worker-pool --num-workers 2",
        "main.py": APPLICATION,
    }
    assert list_workers(audit(files)) == [2]


def test_argument_without_value_is_empty(tmp_path):
    path = tmp_path / "Dockerfile"
    path.write_text("ARG B=2\nFROM python\nARG A\nARG B\nENV X=a${A}b$B")
    assert [(v.text, v.uncertainty) for v in read_dockerfile(path, tmp_path).variables] == [
        ("ab2", "")
    ]


@pytest.mark.parametrize("reference", ["build", "0"])
def test_copy_from_stage_is_recorded_and_resolved(tmp_path, reference):
    path = tmp_path / "Dockerfile"
    path.write_text(
        "FROM python AS build\nCOPY . /src\n"
        f"FROM python AS final\nENV HOME=/app\nCOPY --from={reference} /src $HOME"
    )
    image = read_stages(path, tmp_path)["final"]
    assert (image.copied_stages, image.copies) == ({"build"}, {"/app": tmp_path})


def test_base_image_supplies_files_and_command(tmp_path):
    (tmp_path / "base").write_text('FROM python\nCOPY . /app\nCMD ["serve"]')
    (tmp_path / "derived").write_text("FROM shop/base:1")
    images = {"shop/base:1": read_dockerfile(tmp_path / "base", tmp_path)}
    image = read_dockerfile(tmp_path / "derived", tmp_path, read_base_image=images.get)
    assert (image.copies, image.command[0].text) == ({"/app": tmp_path}, "serve")
