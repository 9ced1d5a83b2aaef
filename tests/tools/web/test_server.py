import hmac
import stat
import subprocess
import sys
from urllib.parse import urlsplit

import httpx2 as httpx
import pytest

from harness.browser import serve_page
from poolwarden.tools.simulation.presets import PRESETS
from poolwarden.tools.web.controls import get_default_settings

SETTINGS = get_default_settings(PRESETS["normal"])


@pytest.fixture(scope="module")
def client(playground_url):
    with httpx.Client(base_url=playground_url, trust_env=False) as client:
        yield client


def test_server_accepts_only_loopback_host_header(client):
    assert client.base_url.host == "127.0.0.1"
    assert client.get("/", headers={"Host": "localhost:9"}).status_code == 200
    assert client.get("/", headers={"Host": "localhost.example"}).status_code == 403


def test_server_rejects_unknown_file_and_non_json_body(client):
    assert client.get("/server.py").status_code == 404
    assert client.post("/api/setup", content="{}").status_code == 415


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/preset=leak", "/?preset=leak"),
        ("/preset=leak&leak=20%25/?speed=5", "/?preset=leak&leak=20%25&speed=5"),
        ("/leak", "/?leak"),
    ],
)
def test_url_without_question_mark_redirects_to_page(client, path, expected):
    response = client.get(path, headers={"Accept": "text/html"})
    assert (response.status_code, response.headers["Location"]) == (303, expected)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ([], "JSON object"),
        ({"settings": {"preset": []}}, "preset must be"),
        ({"settings": SETTINGS | {"rate": 10**9}}, "rate must be"),
        ({"settings": SETTINGS | {"min_size": 10, "max_size": 5}}, "above max_size"),
        ({"settings": SETTINGS, "seconds": "1"}, "seconds must be"),
        ({"padding": "x" * 10_000}, "at most"),
    ],
)
def test_invalid_request_returns_explanation(client, body, expected):
    response = client.post("/api/frame", json=body)
    assert response.status_code == 400
    assert expected in response.json()["error"]


def post_json(url, endpoint, credential=""):
    headers = {"Authorization": f"Bearer {credential}".strip()}
    endpoint_url = f"{url.partition('#')[0]}api/{endpoint}"
    return httpx.post(endpoint_url, json={}, headers=headers, trust_env=False)


def sign_nonce(url):
    token, nonce = url.partition("#")[2], post_json(url, "nonce").json()["nonce"]
    return hmac.new(token.encode(), nonce.encode(), "sha256").hexdigest()


def test_watch_keeps_url_across_restart_and_rejects_earlier_signature(watch_directory):
    with serve_page("watch", "--web") as url:
        signature = sign_nonce(url)
        statuses = [post_json(url, "frame", text).status_code for text in ("", "wrong", signature)]
        assert statuses == [403, 403, 200]
        with serve_page("watch", "--web") as concurrent_url:
            assert concurrent_url.partition("#")[2] != url.partition("#")[2]
    with serve_page("watch", "--web", "--port", urlsplit(url).port) as restarted_url:
        assert restarted_url == url
        assert post_json(url, "frame", signature).status_code == 403
        assert post_json(url, "frame", sign_nonce(url)).status_code == 200
    modes = [stat.S_IMODE(path.stat().st_mode) for path in watch_directory.glob("*/*.token")]
    assert modes == [0o600, 0o600]


def test_watch_saves_no_token_in_world_accessible_directory(watch_directory, capfd):
    token_directory = watch_directory / f"poolwarden-web-{watch_directory.stat().st_uid}"
    token_directory.mkdir()
    token_directory.chmod(0o755)
    with serve_page("watch", "--web") as url:
        assert post_json(url, "frame").status_code == 403
        assert post_json(url, "frame", sign_nonce(url)).status_code == 200
    assert list(token_directory.iterdir()) == []
    assert "The URL will change on restart" in capfd.readouterr().err


def get_startup_error(preamble, port):
    code = (
        f"{preamble}; from poolwarden.cli.main import main; main(['playground', '--port={port}'])"
    )
    command = [sys.executable, "-c", code]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 2
    return result.stderr


def test_missing_chart_library_error_names_extra():
    error = get_startup_error("import sys; sys.modules['plotly'] = None", 0)
    assert "poolwarden[playground]" in error


def test_port_in_use_error_suggests_free_port(playground_url):
    assert "try --port 0" in get_startup_error("pass", urlsplit(playground_url).port)
