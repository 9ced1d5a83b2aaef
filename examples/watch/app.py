"""A WSGI application with a connection leak, for `poolwarden watch` to find.

DATABASE_URL=postgresql://app@db/shop gunicorn --workers 3 --chdir examples/watch app:app
curl localhost:8000/export
poolwarden watch
"""

import os

from poolwarden import Pool, watch

watch.enable()

pool = Pool(os.environ["DATABASE_URL"], name="shop", max_size=5)
exports = []


def start_export():
    conn = pool.acquire()  # the leak
    exports.append(conn)
    conn.execute("SELECT 'private' AS first_page")


def app(environ, start_response):
    if environ["PATH_INFO"] == "/export":
        start_export()
    else:
        pool.query("SELECT pg_sleep(0.02)")
    start_response("200 OK", [("Content-Type", "text/plain")])
    return [b"%d\n" % os.getpid()]
