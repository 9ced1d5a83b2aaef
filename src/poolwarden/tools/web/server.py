"""Serves the page and its JSON API on loopback."""

import contextlib
import hmac
import importlib.util
import json
import re
import secrets
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from socketserver import TCPServer, ThreadingMixIn
from typing import Any, Final, Protocol
from urllib.parse import quote

_HOST: Final = "127.0.0.1"
# Any port is allowed, for tunnels. Any other host name could be DNS rebinding.
_ALLOWED_HOSTS: Final = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]+)?", re.IGNORECASE)
_MAX_BODY_SIZE: Final = 9999
_CONTENT_TYPES: Final = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
# Plotly sets inline styles.
_CONTENT_SECURITY_POLICY: Final = (
    "default-src 'self'; style-src 'self' 'unsafe-inline'; frame-ancestors 'none'"
)


class PageBackend(Protocol):
    """Each method takes the request's JSON object, and raises ValueError if it is invalid."""

    def get_setup(self, request: dict[str, Any]) -> dict[str, Any]: ...

    def get_frame(self, request: dict[str, Any]) -> dict[str, Any]: ...

    def close_tab(self, request: dict[str, Any]) -> dict[str, Any]: ...


def find_chart_library() -> Path | None:
    """Return the path of plotly.js inside the plotly package, without importing the package."""
    spec = importlib.util.find_spec("plotly")
    if spec is None or spec.origin is None:
        return None
    return Path(spec.origin).parent / "package_data" / "plotly.min.js"


class PageServer(ThreadingMixIn, HTTPServer):
    """Every local user can reach loopback, so set `token` if the backend's data is private.

    The page keeps polling a stopped server's port, where another user could then listen. It
    therefore never sends `token`, only an HMAC of `nonce`, which is valid for this process alone.
    """

    daemon_threads = True
    request_queue_size = 64

    def __init__(self, backend: PageBackend, port: int, chart_library: Path) -> None:
        super().__init__((_HOST, port), _RequestHandler)
        self.port: int = self.server_address[1]
        self.token: str | None = None
        self.nonce = secrets.token_hex(16)
        self.backend_lock = threading.Lock()
        self.endpoints = {
            "/api/setup": backend.get_setup,
            "/api/frame": backend.get_frame,
            "/api/close": backend.close_tab,
        }
        static = Path(__file__).parent / "static"
        self.files = {
            f"/{path.name}": path for path in static.iterdir() if path.suffix in _CONTENT_TYPES
        }
        self.files |= {"/": static / "index.html", "/plotly.min.js": chart_library}

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # HTTPServer.server_bind does a reverse DNS lookup

    @property
    def url(self) -> str:
        # Browsers do not send the fragment, so the token reaches no log and no Referer header.
        return f"http://{_HOST}:{self.port}/" + (f"#{self.token}" if self.token else "")

    def is_authorized(self, header: str) -> bool:
        if self.token is None:
            return True
        signature = hmac.new(self.token.encode(), self.nonce.encode(), "sha256").hexdigest()
        return hmac.compare_digest(header.encode(), f"Bearer {signature}".encode())


class _RequestHandler(BaseHTTPRequestHandler):
    server: PageServer
    timeout = 30

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # the tab was closed
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing: the page polls several times a second."""

    def do_GET(self) -> None:
        if not self._check_host():
            return
        path, _, query = self.path.partition("?")
        if file := self.server.files.get(path):
            self._send_body(HTTPStatus.OK, _CONTENT_TYPES[file.suffix], file.read_bytes())
        elif "=" in path or "text/html" in self.headers.get("Accept", ""):
            # A URL typed without its "?". The page reports any parameter that it ignores.
            query = "&".join(filter(None, [path.strip("/"), query]))
            location = f"/?{quote(query, safe='=&%+')}"
            self._send_body(HTTPStatus.SEE_OTHER, "text/plain", b"", Location=location)
        else:
            self._send_error(HTTPStatus.NOT_FOUND, "no such page")

    def do_POST(self) -> None:
        if not self._check_host():
            return None
        length = self.headers.get("Content-Length", "")
        if not re.fullmatch(r"[0-9]{1,9}", length) or int(length) > _MAX_BODY_SIZE:
            return self._send_error(HTTPStatus.BAD_REQUEST, f"send at most {_MAX_BODY_SIZE} bytes")
        body, server = self.rfile.read(int(length)), self.server
        # A cross-origin request of this type needs a CORS preflight, which this server rejects.
        if self.headers.get_content_type() != "application/json":
            return self._send_error(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "send application/json")
        if self.path == "/api/nonce":
            return self._send_json(HTTPStatus.OK, {"nonce": server.nonce})
        if not server.is_authorized(self.headers.get("Authorization", "")):
            message = "Open the complete URL that the command printed, including the part after #."
            return self._send_error(HTTPStatus.FORBIDDEN, message)
        if (endpoint := server.endpoints.get(self.path)) is None:
            return self._send_error(HTTPStatus.NOT_FOUND, "no such endpoint")
        try:
            if not isinstance(request := json.loads(body), dict):
                raise ValueError("send a JSON object")
            with server.backend_lock:
                response = endpoint(request)
        except (ValueError, RecursionError) as error:
            return self._send_error(HTTPStatus.BAD_REQUEST, str(error))
        return self._send_json(HTTPStatus.OK, response)

    def _check_host(self) -> bool:
        if _ALLOWED_HOSTS.fullmatch(self.headers.get("Host", "")):
            return True
        self._send_error(HTTPStatus.FORBIDDEN, "the Host header must be localhost or loopback")
        return False

    def _send_error(self, status: HTTPStatus, message: str) -> None:
        self._send_json(status, {"error": message})

    def _send_json(self, status: HTTPStatus, value: dict[str, Any]) -> None:
        self._send_body(status, "application/json", json.dumps(value).encode())

    def _send_body(
        self, status: HTTPStatus, content_type: str, body: bytes, **headers: str
    ) -> None:
        self.send_response(status)
        self.send_header("Content-Type", f"{content_type}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Security-Policy", _CONTENT_SECURITY_POLICY)
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Cache-Control", "no-store")
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
