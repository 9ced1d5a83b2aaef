"""Commands that are reached through generated files, here-documents and subprocesses."""

from pathlib import Path

import pytest

from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.environment import Environment
from poolwarden.tools.audit.parsers.dockerfile import read_dockerfile
from poolwarden.tools.audit.processes.commands import CommandResolver
from poolwarden.tools.audit.processes.groups import group_processes
from poolwarden.tools.audit.processes.launchers import read_process
from poolwarden.tools.audit.python.modules import ModuleIndex
from poolwarden.tools.audit.settings import Diagnostics, Location
from poolwarden.tools.audit.source_tree import SourceTree

WEB = "gunicorn -w 3 main:app"
WORKER = "celery -A main worker -c 3"
START = 'CMD ["/start"]'


class Container:
    def __init__(self, instructions, files):
        dockerfile = f"FROM python\nWORKDIR /app\nCOPY . .\n{instructions}\n"
        for name, text in {"Dockerfile": dockerfile, "main.py": "", **dict(files)}.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)
        self.image = image = read_dockerfile(Path("Dockerfile"), Path())
        self.diagnostics = Diagnostics()
        tree = SourceTree([Path()], self.diagnostics, ())
        self.resolver = resolver = CommandResolver(tree, Path(), None, image.files, "/app")
        environment = Environment().add_variables(image.variables)
        resolver.resolve_command([*image.entrypoint, *image.command], environment, None)
        index = ModuleIndex(tree)
        processes = [read_process(c, resolver, index, Path()) for c in resolver.commands]
        self.processes = [p for g in group_processes(processes, is_replaced=False) for p in g]
        self.workers = [(p.workers.value, not p.workers.uncertainty) for p in self.processes]
        self.unknowns = str(self.diagnostics.unknowns)


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda instructions, files=(): Container(instructions, files)


@pytest.mark.parametrize(
    "instructions",
    [
        f"COPY <<EOF /start\n{WEB}\nEOF",
        f'COPY --chmod=755 <<-"EOF" /start\n\t{WEB}\n\tEOF',
        f"COPY <<a <<start /\n{WORKER}0\na\n{WEB}\nstart",
        "RUN tee /start <<-'EOF'\nN=3\n\ngunicorn main:app \\\n -w $N\nEOF",
        "ARG N=3\nRUN true && \\\n cat <<EOF > /start\nM=$N\ngunicorn main:app -w \\$M\nEOF",
        f"RUN cat > /start <<EOF && chmod +x /start\n{WEB}\nEOF",
        f"RUN <<EOF\nset -e\necho '{WEB}' > /start\nEOF",
        f"RUN echo '#!/bin/sh\\n\\\n{WEB}' > /start && chmod +x /start",
        f"RUN echo '{WEB}' > /start && echo 'echo done' >> /start",
        f"RUN printf '%s\\n' '#!/bin/sh' \"{WEB}\" > /start",
        f"RUN {{ echo 'set -e'; echo '{WEB}'; }} > /start",
        "RUN cd ops && mv web /start",
        "RUN ln -s app/ops/web /start",
        "RUN cp -r ops /opt/ && cp /opt/ops/web /start",
        "RUN python <<EOF\nfrom os import path\nEOF\nCOPY ops/web /start",
    ],
)
def test_file_that_the_build_creates_is_read(start, instructions):
    assert start(f"{instructions}\n{START}", {"ops/web": WEB}).workers == [(3, True)]


def test_generated_script_is_located_in_the_dockerfile(start):
    (process,) = start(f"RUN cat > /start <<EOF\nset -e\n{WEB}\nEOF\n{START}").processes
    assert process.workers.location == Location("Dockerfile", 6)


def test_symbolic_link_target_is_relative_to_the_link(start):
    image = start("RUN ln -s a.docker site/a.py && echo x > b", {"site/a.docker": ""}).image
    assert image.copies["/app/site/a.py"] == Path("site/a.docker")
    assert isinstance(image.files["/app/b"], Entry)


@pytest.mark.parametrize(
    "script",
    [
        "cat <<EOF | su -s /bin/bash app\n  set -e\n  $@\nEOF",
        'exec bash <<EOF\nexec "$1" -A main worker -c 3\nEOF',
        "su app <<EOF\n$*\nEOF",
        f"gosu app sh -s <<'EOF'\n{WEB}\nEOF",
        f"cat <<EOF\n{WORKER}0\nEOF\n{WEB}",
        f'sh -c "if [ \\"a\\" = a ]; then {WEB}; else {WORKER}0; fi"',
        "web",
        "env A=1 web",
        "just serve 3",
        "consul-template -config consul.hcl",
        f"consul-template -exec '{WEB}'",
    ],
)
def test_entry_script_reaches_its_server(start, script):
    files = {
        "run.sh": script,
        "ops/web": WEB,
        "consul.hcl": f'exec {{\n  command = "{WEB}"\n}}',
        "justfile": 'app := "main:app"\nserve n="1":\n  @gunicorn -w {{ n }} {{app}}\n',
    }
    command = 'CMD ["./run.sh", "celery", "-A", "main", "worker", "-c", "3"]'
    assert start(f"ENV PATH=/app/ops:$PATH\n{command}", files).workers == [(3, True)]


@pytest.mark.parametrize(
    "code",
    [
        "os.execvp(sys.argv[1], sys.argv[1:])",
        "args = sys.argv[1:]\nos.execvp(args[0], args)",
        "sys.exit(subprocess.call(sys.argv[1:]))",
    ],
)
def test_python_entry_point_runs_its_arguments(start, code):
    command = f'CMD ["python", "entry.py", "sh", "-c", "python manage.py migrate; {WEB}"]'
    assert start(command, {"entry.py": code}).workers == [(3, True)]


@pytest.mark.parametrize(
    ("code", "expected_workers"),
    [
        (f"def handle():\n c = '{WORKER}'\n subprocess.call(shlex.split(c))", (3, True)),
        ("subprocess.run([sys.executable, '-m', 'gunicorn', '-w', '3', 'main:app'])", (3, True)),
        (f"if x:\n os.system('{WORKER}')", (1, False)),
        (f"c = 'pkill a'\nos.system(c)\nc = '{WORKER}'\nos.system(c)", (3, True)),
        (f"c = '{WEB}'\nif x:\n c = '{WORKER}'\nos.system(c)", (1, False)),
        ("subprocess.Popen(build_command())", (1, False)),
        ("subprocess.run(['ffmpeg', name])", (1, True)),
    ],
)
@pytest.mark.parametrize("command", ["manage.py work", "app/management/commands/work.py"])
def test_subprocess_is_followed_or_uncertain(start, command, code, expected_workers):
    files = {
        "app/management/commands/work.py": code,
        "manage.py": "import os\nos.environ.setdefault('DJANGO_SETTINGS_MODULE', 'settings')",
        "settings.py": "DATABASES = {}",
    }
    assert start(f"CMD python {command}", files).workers == [expected_workers]


@pytest.mark.parametrize(
    ("command", "is_idle"),
    [
        ('["bash"]', True),
        ("sleep infinity", True),
        ('["tail", "-f", "/dev/null"]', True),
        (f"{WEB} & sleep infinity", False),
        ("unrecognized & tail -f /dev/null", False),
    ],
)
def test_waiting_command_is_idle(start, command, is_idle):
    assert start(f"CMD {command}").resolver.is_idle == is_idle


def test_services_start_without_a_command_and_label_their_processes(start):
    container = start("COPY web /etc/service/api/run", {"web": f"exec chpst -uapp {WEB}"})
    assert [process.label for process in container.processes] == ["api"]


def test_label_has_the_executable_and_subcommand(start):
    container = start(f"CMD celery -A main beat & {WEB}")
    assert [process.label for process in container.processes] == ["celery beat", "gunicorn"]


def test_pythonpath_selects_the_entry_module(start):
    files = {"a/app.py": "", "b/c/app.py": ""}
    (process,) = start("ENV PYTHONPATH=b/c\nCMD gunicorn app:app", files).processes
    assert process.program.entry_paths == [Path("b/c/app.py")]


def test_uwsgi_option_with_one_dash_is_not_a_count(start):
    assert start("CMD uwsgi -psgi a.ini", {"a.ini": "[uwsgi]\nworkers = 8"}).workers == [(8, True)]


def test_pgbouncer_buildpack_is_reported(start):
    container = start(f"CMD bin/start-nginx bin/start-pgbouncer {WEB}")
    assert container.workers == [(3, True)]
    assert "its own PgBouncer" in container.unknowns


def test_binary_file_is_not_read_as_a_script(start):
    Path("tool").write_bytes(b"\x7fELF\0\xff\xfe")
    container = start(f"CMD ./tool {WEB}")
    assert (container.workers, container.diagnostics.unknowns) == (
        [(3, True)],
        Diagnostics().unknowns,
    )
