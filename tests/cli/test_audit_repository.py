"""`poolwarden audit .`: the table, the exit status and SARIF."""

import json
from pathlib import Path

import pytest

FILES = {
    "compose.yml": "services:\n  api:\n    build: .\n    scale: 3\n  db:\n    image: postgres\n",
    "Dockerfile": "FROM python\nCMD gunicorn --workers 4 main:app\n",
    "main.py": "import poolwarden\n\npoolwarden.Pool('postgres://u:hunter2@db/x', max_size=20)\n",
}


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text)


def test_table_gives_verdict_product_and_location_of_each_number(run):
    result = run("audit", ".")
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert (result.exit_code, lines[0][:4]) == (1, "Yes:")
    assert {
        "api poolwarden 20 x 4 x 3 240 db",
        "main.py:3: max_size is 20",
        "Dockerfile:2: --workers is 4",
        "compose.yml:4: scale is 3",
        "Server db: a peak of 240 against 97 usable",
    } <= set(lines)
    assert max(map(len, result.stdout.splitlines())) <= 80
    assert "hunter2" not in result.stdout


def test_absolute_path_gives_same_numbers(report, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.parent)
    assert report("audit", tmp_path)["deployments"][0]["servers"][0]["peak"] == 240


def test_ignored_rule_passes_but_keeps_verdict(report, refusal):
    result = report("audit", ".", "--ignore", "oversubscribed")
    assert (result["status"], result["findings"], result["can_exhaust"]) == (0, [], True)
    assert [finding["rule"] for finding in result["suppressed"]] == ["oversubscribed"]
    assert "oversubscribed" in refusal("audit", ".", "--ignore", "oversubscibed")


@pytest.mark.parametrize(
    ("name", "text", "expected_status"),
    [
        ("README.md", "", 0),
        ("Dockerfile", "FROM python\nCMD celery -A main worker", 1),
        ("compose.yml", "services:\n  api:\n    build: .", 1),
    ],
)
def test_strict_fails_on_unknown_or_unchecked_limit(run, name, text, expected_status):
    Path(name).write_text(text)
    assert run("audit", ".", "--instances", 1).exit_code == 0
    assert run("audit", ".", "--instances", 1, "--strict").exit_code == expected_status


def test_strict_fails_on_empty_directory(run):
    Path("empty").mkdir()
    assert run("audit", "empty", "--strict").exit_code == 1


def test_sarif_has_rule_level_and_location(run):
    Path("my dir").mkdir()
    Path("my dir/Procfile").write_text("\nbroken")
    result = run("audit", ".", "--sarif")
    (sarif_run,) = json.loads(result.stdout)["runs"]
    rules = sarif_run["tool"]["driver"]["rules"]
    rows = [
        (
            rules[item["ruleIndex"]]["id"],
            item["level"],
            location["artifactLocation"]["uri"],
            location["region"]["startLine"],
        )
        for item in sarif_run["results"]
        for location in [item["locations"][0]["physicalLocation"]]
    ]
    assert rows == [
        ("oversubscribed", "error", "main.py", 3),
        ("unknown", "note", "my%20dir/Procfile", 2),
    ]
    assert result.exit_code == 1


@pytest.mark.parametrize("pattern", ["jobs", "jobs/", "seed*.py"])
def test_excluded_path_is_not_read(report, pattern):
    Path("jobs").mkdir()
    Path("jobs/seed.py").write_text(FILES["main.py"])
    assert len(report("audit", ".")["unknowns"]) == 1
    assert report("audit", ".", "--exclude", pattern)["unknowns"] == []


def test_table_names_each_process_of_a_container(run):
    Path("Dockerfile").write_text("FROM python\nCMD celery -A main beat & gunicorn main:app")
    output = run("audit", ".").stdout
    assert ("api/celery beat" in output, "api/gunicorn" in output) == (True, True)


def test_equal_unknowns_are_printed_once(run):
    Path("Procfile").write_text("web: gunicorn main:app\nadmin: gunicorn main:app")
    output = " ".join(run("audit", ".").stdout.split())
    assert output.count("a Procfile has no count") == 1
    assert "(also at Procfile:2)" in output


def test_server_peak_is_uncertain_beside_an_uncounted_process(run):
    Path("jobs.sh").write_text("celery -A main worker")
    assert "? against 97 usable" in run("audit", ".").stdout
