"""FastAPI dependencies that cannot deadlock, and a 503 for exhaustion, also in Starlette."""

from poolwarden.fastapi.connections import connection, transaction
from poolwarden.fastapi.middleware import handle_exhaustion
from poolwarden.fastapi.sessions import session

__all__ = ["connection", "handle_exhaustion", "session", "transaction"]
