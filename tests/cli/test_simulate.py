import csv
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "checkout.toml"
TRAFFIC = '[[traffic]]\nrate = 5\nhold = "1ms"\n'


def test_rate_and_hold_define_the_load(report):
    found = report(
        "simulate", "--rate", 500, "--hold", "20ms", "--max-size", 15, "--duration", "1min"
    )
    assert (found["status"], found["cause"], found["refused"]) == (0, None, 0)
    assert found["served"] == pytest.approx(30_000, rel=0.02)
    assert 0.07 < found["wait_probability"] < 0.14
    # The tail is exponential: ln(0.102 / 0.01) / (15 / 0.02 - 500).
    assert found["wait_p99"] == pytest.approx(0.0093, rel=0.3)


def test_options_override_preset(report):
    assert report("simulate", "leak")["status"] == 1
    assert report("simulate", "leak", "--leak", 0)["cause"] is None
    assert report("simulate", "idle-drop", "--max-size", 5)["peak_connections"] == 5


def test_writes_first_prevents_multiplexing(report):
    reading = report("simulate", "external-call")
    writing = report("simulate", "external-call", "--writes-first")
    assert (reading["status"], reading["refused"], reading["detaches"] > 0) == (0, 0, True)
    assert (writing["status"], writing["cause"], writing["detaches"]) == (1, "held_idle", 0)


@pytest.mark.parametrize(
    ("keys", "is_detached"),
    [
        ("", True),
        ("writes_first = true", False),
        ('statement = "UPDATE orders SET total = ?"', False),
        ('statement = "UPDATE orders SET total = ?"\nwrites_first = false', True),
    ],
)
def test_file_without_writes_first_takes_it_from_statement(report, tmp_path, keys, is_detached):
    file = tmp_path / "scenario.toml"
    file.write_text(f'duration = 10\n{TRAFFIC}outside = "5s"\n{keys}')
    assert bool(report("simulate", file)["detaches"]) == is_detached


def test_comparison_fits_80_columns(run):
    lines = run("simulate", "slow-query-storm", "--protections", "both").stdout.splitlines()
    assert ["Protections", "off", "Protections", "on"] in [line.split() for line in lines]
    assert any(line.startswith("Waiting") and "█" in line for line in lines)
    assert any("shop/reports.py:12" in line for line in lines)
    assert max(map(len, lines)) <= 80


def test_csv_has_time_series_of_both_modes(run):
    text = run("simulate", "idle-drop", "--protections", "both", "--csv").stdout
    last = {row["protections"]: row for row in csv.DictReader(text.splitlines())}
    assert (last["off"]["time"], last["off"]["cause"]) == ("480.0", "unreachable")
    assert (last["on"]["waiting"], last["on"]["cause"]) == ("0", "")


def test_progress_goes_to_stderr(run, monkeypatch):
    monkeypatch.setattr("poolwarden.cli.simulate.command._PROGRESS_DELAY", 0)
    result = run("simulate", "leak", "--json")
    assert "Simulating: 50.0%" in result.stderr
    assert "Simulating" not in result.stdout


def test_example_file_runs(report):
    found = report("simulate", EXAMPLE, "--protections", "both")
    assert found["cause"] == "held_idle"
    assert found["traffic"]["catalogue"]["refused"] == 0
    assert found["unprotected"]["traffic"]["catalogue"]["wait_mean"] > 0.1


def test_windows_encoded_file_gives_same_result(report, tmp_path):
    file = tmp_path / EXAMPLE.name
    file.write_text(EXAMPLE.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert report("simulate", file) == report("simulate", EXAMPLE)


def test_file_text_is_printed_literally(run, tmp_path):
    file = tmp_path / "odd.toml"
    file.write_text(
        f'description = "[red]\\u001b[2J"\n{TRAFFIC}leak = 1\nsite = "\\u001b[2J"\n'
        "statement = \"SELECT 'hunter2'\""
    )
    text = run("simulate", file).stdout
    assert "[red]" in text
    assert "SELECT ?" in text
    assert "\x1b" not in text


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("", "traffic is missing"),
        ("traffic = []", "traffic must have from 1"),
        ("traffic = 3", "traffic[1] must be a table"),
        ("[traffic]\nrate = 5", "traffic[1].hold is missing"),
        (f"{TRAFFIC}{TRAFFIC}rat = 1", "traffic[2].rat is not a key here; is it rate?"),
        (f"{TRAFFIC}leak = 20", "traffic[1].leak must be from 0 to 1"),
        (f"{TRAFFIC}leak = nan", "traffic[1].leak must be from 0 to 1"),
        (f'{TRAFFIC}writes_first = "no"', "traffic[1].writes_first must be true or false"),
        (f'{TRAFFIC}outside = "5"', "traffic[1].outside: '5' needs a unit"),
        (f'{TRAFFIC}quiet = "5s"', "traffic[1].quiet needs busy"),
        (f'{TRAFFIC}lane = "api"', "traffic[1].lane must be one of default"),
        (f"{TRAFFIC}distribution = [1]", "traffic[1].distribution must be text"),
        (f'{TRAFFIC}name = "a"\n{TRAFFIC}name = "a"', "traffic[2].name 'a' is used twice"),
        (f"{TRAFFIC}[pool]\nmax_size = 0", "pool.max_size must be at least 1"),
        (f"{TRAFFIC}[pool]\nmaxsize = 3", "pool.maxsize is not an option; is it max_size?"),
        (f"{TRAFFIC}[pool.lanes.a]\nreserved = -1", "pool.lanes.a.reserved must be at least 0"),
        (f"{TRAFFIC}[database]\nmax_connections = 1.5", "database.max_connections must be a whole"),
        (f"instances = true\n{TRAFFIC}", "instances must be a number"),
        (f"pool = 1\n{TRAFFIC}", "pool must be a table"),
        (f"{TRAFFIC}[pool]\nkeepalive = 0", "not 0; false turns it off"),
        (f"{TRAFFIC}[pool]\ntimeout = true", 'must be seconds, text such as "3s" or false'),
        (f"seed = -1\n{TRAFFIC}", "seed must be from 0 to 9,223,372,036,854,775,808,"),
        ("[traffic", "not valid TOML"),
    ],
)
def test_file_error_names_the_key(refusal, tmp_path, text, expected_text):
    file = tmp_path / "bad.toml"
    file.write_text(text)
    assert expected_text in refusal("simulate", file)


@pytest.mark.parametrize(
    ("args", "expected_text"),
    [
        (["leek"], "the presets are normal,"),
        (["absent.toml"], "cannot read absent.toml"),
        (["--rate", 5], "both --rate and --hold"),
        (["--leak", 20], "leak must be from 0 to 1"),
        (["--duration", 0], "duration must be from"),
        (["--min-size", 11], "min_size (11) is above max_size"),
        (["--max-size", 50_000], "at most 20,000"),
        (["--json", "--csv"], "choose one"),
    ],
)
def test_invalid_options_are_rejected(refusal, args, expected_text):
    assert expected_text in refusal("simulate", *args)


def test_queue_overflow_is_reported(refusal, monkeypatch):
    monkeypatch.setattr("poolwarden.tools.simulation.instance.MAX_WAITERS", 1000)
    assert "are waiting" in refusal("simulate", "--rate", 1000, "--hold", "1s", "--timeout", "1h")
