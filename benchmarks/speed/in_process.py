"""Whole requests, given straight to an application: a server would only dilute the difference."""

import asyncio
from wsgiref.util import setup_testing_defaults


def build_wsgi_requests(app, path: str):
    environ = {"PATH_INFO": path}
    setup_testing_defaults(environ)

    def start_response(status, headers):
        assert status == "200 OK", status

    def work(n):
        for _ in range(n):
            response = app(dict(environ), start_response)
            b"".join(response)
            response.close()

    return work


def build_asgi_requests(app, path: str):
    scope = {"type": "http", "method": "GET", "path": path, "query_string": b"", "headers": []}

    async def send(message):
        assert message.get("status", 200) == 200, message

    async def work(n):
        for _ in range(n):
            receive_queue = asyncio.Queue()
            receive_queue.put_nowait({"type": "http.request"})
            await app(dict(scope), receive_queue.get, send)

    return work
