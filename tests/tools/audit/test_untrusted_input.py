"""Repositories that name outside files, exceed a limit, or hold secrets and control characters."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from poolwarden.cli.main import main

APP = """
    import os
    from sqlalchemy import create_engine
    create_engine(os.environ["URL"], pool_size=int(os.getenv("POOL", 5)), max_overflow=0)
"""
IMAGE = "FROM python\nWORKDIR /app\nCOPY . .\nENV URL=postgresql://app:hunter2@db/shop\n"
SERVER = "CMD gunicorn -w 3 app:app\n"
PROJECT = {"app.py": APP, "Dockerfile": IMAGE + SERVER}
JUST_PROJECT = {"app.py": APP, "Dockerfile": IMAGE + "CMD just serve\n"}
CHART = PROJECT | {"shop/Chart.yaml": "name: shop", "shop/values.yaml": "password: hunter2"}
COMPOSE = "services:\n  web:\n    build: .\n"
OUTSIDE_FILES = {
    "private/.env": "URL=postgresql://confidential/shop",
    "private/compose.yml": "services:\n  confidential:\n    build: ../repo\n",
    "private/start.sh": "URL=postgresql://confidential/shop gunicorn app:app",
    "private/extra.conf": "max_connections = confidential",
    "private/Dockerfile": IMAGE.replace("@db", "@confidential") + SERVER,
}
POD = """
    apiVersion: v1
    kind: Pod
    metadata: {name: web}
    spec:
      containers:
      - image: shop
        command: [gunicorn, app:app]
        env:
        - {name: URL, value: "postgresql://app:PASSWORD@db/shop"}
"""


def add_prefix(files):
    return {f"repo/{name}": text for name, text in files.items()}


@pytest.mark.parametrize(
    "files",
    [
        {"compose.yml": COMPOSE + "    env_file: ../private/.env"},
        {"compose.yml": "include: [../private/compose.yml]\n" + COMPOSE},
        {"compose.yml": COMPOSE + "    command: sh ../private/start.sh"},
        {"compose.yml": COMPOSE.replace("build: .", "build: ../private")},
        {"postgresql.conf": "include '../private/extra.conf'"},
    ],
)
def test_file_outside_audited_directory_is_not_read(audit, files):
    result = audit(OUTSIDE_FILES | add_prefix(PROJECT | files), "repo")
    assert "confidential" not in json.dumps(result.report)
    assert "is outside the audited paths" in result.unknowns


@pytest.mark.parametrize("target", ["../private/.env", ".git/config"])
def test_symlink_to_outside_or_git_file_is_not_read(audit, target):
    files = PROJECT | {"compose.yml": COMPOSE + "    env_file: .env"}
    Path("repo").mkdir()
    Path("repo/.env").symlink_to(target)
    files[".git/config"] = OUTSIDE_FILES["private/.env"]
    result = audit(OUTSIDE_FILES | add_prefix(files), "repo")
    assert "confidential" not in json.dumps(result.report)
    assert "is outside the audited paths" in result.unknowns


def test_file_in_enclosing_git_repository_is_read(audit):
    files = add_prefix(PROJECT | {"compose.yml": COMPOSE + "    env_file: ../private/.env"})
    assert "confidential" in audit(OUTSIDE_FILES | files | {".git/HEAD": ""}, "repo").servers


def test_named_server_file_outside_repository_includes_any_file(audit):
    files = {"etc/postgresql.conf": "include '../a.conf'", "a.conf": "max_connections = 43"}
    result = audit(files | add_prefix(PROJECT), "repo", "etc/postgresql.conf")
    assert result.servers["db"][1] == 40


@pytest.mark.parametrize(
    ("header", "parameter"),
    [
        ('export POOL := "12"', ""),
        ("export POOL\t:=\t'12'\t# per worker", ""),
        ('set export\nPOOL := "12"', ""),
        ("", ' $POOL="12"'),
    ],
)
def test_justfile_exports_reach_recipe(audit, header, parameter):
    justfile = f"{header}\nserve{parameter}:\n  gunicorn -w 3 app:app\n"
    assert audit(JUST_PROJECT | {"justfile": justfile}).list_rows()[0][1:3] == (12, 3)


def create_loader(name, text, code):
    source = "import configparser, tomllib\nfrom sqlalchemy import create_engine\n"
    source += f'{code}\ncreate_engine("postgresql://db/shop", pool_size=int(c["db"]["size"]))'
    return PROJECT | {name: text, "app.py": source}


READ_INI = 'c = configparser.ConfigParser()\nc.read("a.ini")'
READ_TOML = 'c = tomllib.load(open("a.toml", "rb"))'
NESTED_REFERENCES = "".join(f"a{i + 1} = {f'%(a{i})s' * 20}\n" for i in range(8))
SELF_COPIES = "".join(f"COPY --from=s / /d{i}/\n" for i in range(40))
LIMIT_CASES = {
    "1,000 instructions": PROJECT | {"Dockerfile": IMAGE + "ENV A=1\n" * 1000},
    "100 stages": PROJECT | {"Dockerfile": IMAGE * 101},
    "200,000 characters": PROJECT | {"Dockerfile": IMAGE + "#" * 200_000},
    "1,000 variables": PROJECT | {"Dockerfile": IMAGE + "ENV " + "A=1 " * 1001},
    "not a list of NAME=value": PROJECT | {"Dockerfile": IMAGE + "ENV \n"},
    "2,000 copied paths": PROJECT | {"Dockerfile": "FROM python AS s\nCOPY . /a\n" + SELF_COPIES},
    "it has over 200,000 characters": JUST_PROJECT | {"justfile": "#" * 200_001},
    "500 sections": PROJECT
    | {"Dockerfile": IMAGE + "CMD gunicorn --paste a.ini", "a.ini": "[app:a]\n" * 501},
    "200,000 lines": CHART | {"shop/templates/a.yaml": "#\n" * 200_001},
    "50,000 actions": CHART | {"shop/templates/a.yaml": "{{1}}" * 50_001},
    "100 patterns": CHART
    | {"shop/templates/a.yaml": "{{range until 101}}{{$_ := $.Files.Glob (print .)}}{{end}}"},
    "a.toml is invalid": create_loader("a.toml", "a." * 20_000 + "b = 1", READ_TOML),
}


@pytest.mark.parametrize("expected", LIMIT_CASES)
def test_input_past_limit_is_reported(audit, expected):
    assert expected in audit(LIMIT_CASES[expected] | {"compose.yml": COMPOSE}).unknowns


@pytest.mark.parametrize(
    "text", ["a0 = x\n" + NESTED_REFERENCES, f"a{' ' * 40_000}b = 1"], ids=["references", "spaces"]
)
def test_ini_file_that_is_slow_to_parse_is_unresolved(audit, text):
    result = audit(create_loader("a.ini", f"[db]\nsize = 7\n{text}", READ_INI))
    assert "it comes from configparser.ConfigParser().db.size" in result.unknowns


def test_blank_lines_are_searched_in_linear_time(audit):
    text = "#\n" + "\n" * 300_000 + "#"
    files = dict.fromkeys(("a.conf", "a.cnf", "a.toml", "a.yml", "a.service"), text)
    assert audit(PROJECT | files).list_rows()[0][1:3] == (5, 3)


def test_repeated_template_parameter_is_truncated(audit):
    template = f"""
        apiVersion: v1
        kind: Template
        parameters: [{{name: A, value: {"x" * 1_000_000}}}]
        objects: [{{kind: ConfigMap, data: {{a: "{"${A}" * 10_000}"}}}}]
    """
    assert audit(PROJECT | {"template.yaml": template}).list_rows()[0][1:3] == (5, 3)


@pytest.mark.parametrize("escape", [r"\ud800", r"\u0000"])
def test_json_escape_in_dockerfile_command_is_accepted(audit, escape):
    command = f'CMD ["sh", "-c", "./a{escape}.sh; gunicorn -w 3 app:app"]'
    assert audit(PROJECT | {"Dockerfile": IMAGE + command}).list_rows()[0][1:3] == (5, 3)


@pytest.mark.parametrize("options", [[], ["--json"], ["--sarif"]])
@pytest.mark.parametrize(
    "files",
    [
        CHART
        | {
            "shop/templates/a.yaml": POD.replace("PASSWORD", "{{ .Values.password }}").replace(
                "name: web", r'name: "web\e[2J"'
            )
        },
        {
            "app.py": APP,
            "Dockerfile": IMAGE + "CMD supervisord -c a.conf",
            "a.conf": "[program:a\x1b[2J]\nenvironment=KEY=hunter2\ncommand=gunicorn app:app\n"
            "[program:b]\ncommand=python app.py --password hunter2\n"
            "[program:c]\ncommand=unknown $URL hunter2\n",
        },
        PROJECT
        | {
            "compose.yml": COMPOSE
            + '    profiles: ["a\\e[2J"]\n    command: gunicorn -w $$URL app:app'
        },
    ],
)
def test_output_has_no_password_or_escape_sequence(audit, files, options):
    audit(files)
    result = CliRunner().invoke(main, ["audit", ".", *options], color=True)
    assert result.exit_code in (0, 1)
    assert "app.py" in result.output or "--sarif" in options
    assert "hunter2" not in result.output
    assert "\x1b" not in result.output
