"""The options file and the variables of `poolwarden run`."""

import pytest

from poolwarden import Lane
from poolwarden.cli.run.options import read_options
from poolwarden.launcher.settings import Settings, decode_settings, encode_settings
from poolwarden.tools.common.errors import InputError


@pytest.fixture
def read(tmp_path):
    def read(text="", **environment):
        (tmp_path / "options.toml").write_bytes(text.encode())
        return read_options(tmp_path / "options.toml", environment)

    return read


@pytest.mark.parametrize("header", ["", "\ufeff", "[poolwarden]", "[tool.poolwarden]", "[pool]"])
def test_options_are_read_from_each_supported_table(read, header):
    text = f'{header}\r\nmin_size = 20\r\nmax_hold = "1min"\r\nkeepalive = false\r\n'
    assert read(text) == ({"min_size": 20, "max_hold": 60, "keepalive": None}, [])


def test_false_disables_a_switch_instead_of_removing_a_limit(read):
    options, _ = read("pooler = false\nmultiplex = false", POOLWARDEN_SHED="False")
    assert options == {"pooler": False, "multiplex": False, "shed": False}


def test_variables_override_the_file(read):
    options, _ = read(
        "max_size = 5\nbudget = 7",
        POOLWARDEN_MAX_SIZE=" 20 ",
        POOLWARDEN_BUDGET="",
        POOLWARDEN_TIMEOUT="500ms",
        POOLWARDEN_MAX_LIFETIME="none",
        POOLWARDEN_MULTIPLEX="always",
        POOLWARDEN_NAME="2024",
    )
    expected = {"max_size": 20, "budget": 7, "timeout": 0.5, "max_lifetime": None}
    assert options == expected | {"multiplex": "always", "name": "2024"}


def test_ignored_settings_get_a_notice_without_their_value(read):
    options, notices = read('password = "hunter2"', POOLWARDEN_MAXSIZE="3", POOLWARDEN_PORT="80")
    assert options == {}
    assert notices[0].endswith("options.toml: password is ignored")
    assert notices[1:] == ["POOLWARDEN_MAXSIZE is ignored; is it POOLWARDEN_MAX_SIZE?"]


@pytest.mark.parametrize(
    ("text", "environment", "expected"),
    [
        ("maxsize = 3", {}, "options.toml: maxsize is not an option; is it max_size"),
        ("max_size = ", {}, "not valid TOML"),
        ("[pools.a]\nmax_size = 3", {}, r"\[pools.NAME\] is not supported"),
        ("timeout = 1\n[poolwarden]\nmax_size = 3", {}, r"one table, not in \[poolwarden\], time"),
        ("", {"POOLWARDEN_MAX_SIZE": "many"}, "POOLWARDEN_MAX_SIZE: max_size must be a whole"),
        ("", {"POOLWARDEN_TIMEOUT": "-1"}, "POOLWARDEN_TIMEOUT: timeout must be above zero"),
        ("min_size = 5", {"POOLWARDEN_MAX_SIZE": "3"}, r"min_size \(5\) is above max_size \(3\)"),
    ],
)
def test_invalid_option_is_rejected_with_its_source(read, text, environment, expected):
    with pytest.raises(InputError, match=expected):
        read(text, **environment)


def test_lanes_survive_encoding(read):
    options, _ = read('[lanes.batch]\nmax_size = 2\ntimeout = "1min"\nstatement_timeout = false')
    decoded = decode_settings(encode_settings(Settings(False, options, "auto")))
    expected = Lane(max_size=2, timeout=60, statement_timeout=None)
    assert decoded.options == {"lanes": {"batch": expected}}
